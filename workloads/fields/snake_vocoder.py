"""Audio: a vocoder's residual block, with periodic activations."""

import torch
from torch import nn

batch = 4
channels = 192
length = 12000


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(2, channels, 1) + 0.5)
        self.wide = nn.Conv1d(channels, channels, 7, padding=9, dilation=3)
        self.narrow = nn.Conv1d(channels, channels, 1)

    def forward(self, x):
        y = x
        for alpha, layer in zip(self.alpha, (self.wide, self.narrow)):
            y = layer(y + torch.sin(alpha * y).pow(2) / (alpha + 1e-9))
        return x + y


def get_inputs():
    return [torch.randn(batch, channels, length)]
