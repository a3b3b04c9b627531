"""Graphs: RotatE's scores of every entity as the tail of a query."""

import torch
from torch import nn

entities = 14541
relations = 237
batch = 128
width = 250


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.entity, self.phase = nn.Embedding(entities, 2 * width), nn.Embedding(relations, width)

    def forward(self, head, relation):
        (real, imaginary), phase = self.entity(head).chunk(2, -1), self.phase(relation)
        real, imaginary = real * phase.cos() - imaginary * phase.sin(), real * phase.sin() + imaginary * phase.cos()
        tails = self.entity.weight.chunk(2, -1)
        return 9 - torch.sqrt((real[:, None] - tails[0]) ** 2 + (imaginary[:, None] - tails[1]) ** 2).sum(-1)


def get_inputs():
    return [torch.randint(entities, (batch,)), torch.randint(relations, (batch,))]
