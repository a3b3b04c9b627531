"""Science: a few steps of the Gray-Scott equations on a torus."""

import torch
from torch import nn

side = 1500
steps = 6


class Model(nn.Module):
    def forward(self, u, v):
        def laplacian(z):
            return z.roll(1, 0) + z.roll(-1, 0) + z.roll(1, 1) + z.roll(-1, 1) - 4 * z

        for _ in range(steps):
            reaction = u * v * v
            u, v = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u), v + 0.08 * laplacian(v) + reaction - 0.1 * v
        return u, v


def get_inputs():
    return [torch.rand(side, side), torch.rand(side, side) / 4]
