"""Science: SchNet's continuous filters between all atoms of small molecules."""

import torch
from torch import nn

batch = 128
atoms = 29
basis = 50
width = 128


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, 5, basis))
        self.filter = nn.Sequential(nn.Linear(basis, width), nn.Softplus(), nn.Linear(width, width))

    def forward(self, positions, features):
        distance = ((positions[:, :, None] - positions[:, None]).square().sum(-1, keepdim=True) + 1e-8).sqrt()
        cutoff = 0.5 * (torch.cos(distance.clamp(max=5) * torch.pi / 5) + 1)
        return (self.filter(torch.exp(-10 * (distance - self.centres) ** 2)) * cutoff * features[:, None]).sum(2)


def get_inputs():
    return [torch.randn(batch, atoms, 3), torch.randn(batch, atoms, width)]
