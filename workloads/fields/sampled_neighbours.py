"""Graphs: GraphSAGE over a fixed number of sampled neighbours."""

import torch
import torch.nn.functional as F
from torch import nn

nodes = 200000
batch = 8192
fanout = 15
width = 100
hidden = 256


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.others = nn.Linear(width, hidden), nn.Linear(width, hidden, bias=False)

    def forward(self, features, seeds, neighbours):
        return F.normalize((self.own(features[seeds]) + self.others(features[neighbours].mean(1))).relu(), dim=-1)


def get_inputs():
    return [torch.randn(nodes, width), torch.randint(nodes, (batch,)), torch.randint(nodes, (batch, fanout))]
