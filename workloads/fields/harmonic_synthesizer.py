"""Audio: a bank of oscillators that follows a pitch."""

import torch
from torch import nn

batch = 8
samples = 64000
harmonics = 60


class Model(nn.Module):
    def forward(self, pitch, loudness, weights):
        phase = torch.cumsum(pitch / 50, 1)
        order = torch.arange(1, harmonics + 1, device=pitch.device)
        return loudness * (weights.softmax(-1) * torch.sin(phase[..., None] * order)).sum(-1)


def get_inputs():
    return [torch.rand(batch, samples), torch.rand(batch, samples), torch.randn(batch, samples, harmonics)]
