"""Attention without a softmax, written the obvious way: scores first, then values."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 2
heads = 4
length = 1024
width = 256


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.silu(q) @ F.silu(k).mT @ v / x.shape[1]
        return self.norm(x + mixed.transpose(1, 2).flatten(2))


def get_inputs():
    return [torch.randn(batch, length, width)]
