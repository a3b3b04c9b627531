"""Six leapfrog steps of the wave equation, with a speed that varies and fixed edges."""

import torch
import torch.nn.functional as F
from torch import nn

rows = 4099
columns = 3001
steps = 6


class Model(nn.Module):
    def forward(self, now, before, speed):
        for _ in range(steps):
            u = F.pad(now, (1, 1, 1, 1))
            curvature = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * now
            now, before = 2 * now - before + 0.2 * speed * curvature, now
        return now, before


def get_inputs():
    return [torch.randn(rows, columns), torch.randn(rows, columns), torch.rand(rows, columns)]
