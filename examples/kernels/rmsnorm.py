"""A problem: RMSNorm with a learned scale. The other files here are model-written candidates for it."""

import torch
from torch import nn

rows = 4096
width = 1024


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def get_inputs():
    return [torch.randn(rows, width)]


def get_init_inputs():
    return [width]
