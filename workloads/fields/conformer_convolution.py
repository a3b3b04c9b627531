"""Audio: the convolution module of a Conformer."""

import torch
from torch import nn

batch = 16
length = 750
width = 512


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.layers = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(1),
            nn.Conv1d(width, width, 31, padding=15, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )
        self.bfloat16()

    def forward(self, x):
        return x + self.layers(self.norm(x).transpose(1, 2)).transpose(1, 2)


def get_inputs():
    return [torch.randn(batch, length, width, dtype=torch.bfloat16)]
