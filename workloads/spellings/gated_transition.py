"""A pair representation's transition: a norm, one gated projection in halves, and another back."""

import torch
import torch.nn.functional as F
from torch import nn

length = 601
width = 72
dtype = torch.float16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(width), nn.Linear(width, 6 * width), nn.Linear(3 * width, width)
        self.to(dtype)

    def forward(self, pair):
        value, gate = self.up(self.norm(pair)).chunk(2, dim=-1)
        return pair + self.down(value * F.gelu(gate, approximate="tanh"))


def get_inputs():
    return [torch.randn(length, length, width, dtype=dtype)]
