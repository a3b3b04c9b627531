"""Recommendation: second-order interactions of a few active features."""

import torch
from torch import nn

batch = 16384
fields = 39
rows = 500000
width = 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.factors = nn.Embedding(rows, 1), nn.Embedding(rows, width)

    def forward(self, ids):
        v = self.factors(ids) / 8
        return torch.sigmoid(self.linear(ids).sum((1, 2)) + 0.5 * (v.sum(1).square() - v.square().sum(1)).sum(1))


def get_inputs():
    return [torch.randint(rows, (batch, fields))]
