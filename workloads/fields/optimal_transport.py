"""Science: Sinkhorn's iterations between two clouds, in the log domain."""

import torch
from torch import nn

points = 4000
steps = 4


class Model(nn.Module):
    def forward(self, x, y):
        cost = (x[:, None] - y[None]).square().sum(-1) / 0.5
        f, g = x.new_zeros(points), y.new_zeros(points)
        for _ in range(steps):
            f = -torch.logsumexp(g[None] - cost, 1)
            g = -torch.logsumexp(f[:, None] - cost, 0)
        return f, g


def get_inputs():
    return [torch.randn(points, 3), torch.randn(points, 3)]
