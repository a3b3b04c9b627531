"""Each token goes through its own low-rank adapter."""

import torch
from torch import nn

tokens = 1001
width = 3000
rank = 24
adapters = 13
dtype = torch.float16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Parameter(torch.randn(adapters, width, rank, dtype=dtype) / 50)
        self.up = nn.Parameter(torch.randn(adapters, rank, width, dtype=dtype) / 5)

    def forward(self, x, which):
        return x + torch.bmm(torch.bmm(x[:, None], self.down[which]), self.up[which])[:, 0]


def get_inputs():
    return [torch.randn(tokens, width, dtype=dtype), torch.randint(adapters, (tokens,))]
