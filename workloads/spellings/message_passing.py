"""Messages along the fixed edges of a graph, summed at their targets."""

import torch
from torch import nn

nodes = 90_001
edges = 1_300_003
width = 70


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ends", torch.randint(nodes, (2, edges)))
        self.register_buffer("strength", torch.rand(edges, 1))

    def forward(self, x):
        source, target = self.ends
        messages = self.strength * (x[source] - x[target]).tanh()
        return x.scatter_add(0, target[:, None].expand(-1, width), messages).relu()


def get_inputs():
    return [torch.randn(nodes, width)]
