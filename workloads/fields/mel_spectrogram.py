"""Audio: a log-mel front end, with its Fourier transform as a product."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 24
samples = 48000
window = 400
hop = 160
bands = 80


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(window // 2 + 1), torch.arange(window)) * (2 * torch.pi / window)
        self.register_buffer("basis", torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(window))
        self.register_buffer("filters", torch.rand(window // 2 + 1, bands))

    def forward(self, wave):
        real, imaginary = F.linear(wave.unfold(1, window, hop), self.basis).chunk(2, -1)
        mel = ((real**2 + imaginary**2) @ self.filters).clamp(min=1e-10).log10()
        return (torch.maximum(mel, mel.amax((1, 2), keepdim=True) - 8) + 4) / 4


def get_inputs():
    return [torch.randn(batch, samples)]
