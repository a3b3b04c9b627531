"""Graphs: a layer of attention over a list of edges."""

import torch
import torch.nn.functional as F
from torch import nn

nodes = 50000
edges = 600000
heads = 4
width = 32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(heads * width, heads * width, bias=False)
        self.left, self.right = nn.Parameter(torch.randn(heads, width) / 6), nn.Parameter(torch.randn(heads, width) / 6)

    def forward(self, x, source, target):
        h = self.project(x).view(nodes, heads, width)
        weight = F.leaky_relu((h * self.left).sum(-1)[source] + (h * self.right).sum(-1)[target], 0.2).sigmoid()
        total = weight.new_zeros(nodes, heads).index_add_(0, target, weight)
        mixed = torch.zeros_like(h).index_add_(0, target, h[source] * weight[..., None])
        return F.elu(mixed / (total[..., None] + 1e-6)).flatten(1)


def get_inputs():
    return [torch.randn(nodes, heads * width), torch.randint(nodes, (edges,)), torch.randint(nodes, (edges,))]
