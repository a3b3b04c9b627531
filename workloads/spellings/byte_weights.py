"""A layer whose weights are int8, with a scale for each output channel, for a few tokens."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 11
width = 7168
outputs = 18500
dtype = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (outputs, width), dtype=torch.int8))
        self.register_buffer("scales", (torch.rand(outputs) / 5000).to(dtype))

    def forward(self, x):
        return F.silu(F.linear(x, self.codes.to(x.dtype)) * self.scales)


def get_inputs():
    return [torch.randn(tokens, width, dtype=dtype)]


def get_init_inputs():
    return []
