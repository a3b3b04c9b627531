"""Graphs: a point cloud's edge features, pooled over given neighbours."""

import torch
from torch import nn

batch = 16
points = 2048
nearest = 20
width = 64


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(2 * width, width), nn.LeakyReLU(0.2), nn.Linear(width, width))

    def forward(self, x, neighbours):
        others = x[torch.arange(batch, device=x.device)[:, None, None], neighbours]
        own = x[:, :, None].expand_as(others)
        return self.mix(torch.cat([others - own, own], -1)).amax(2)


def get_inputs():
    return [torch.randn(batch, points, width), torch.randint(points, (batch, points, nearest))]
