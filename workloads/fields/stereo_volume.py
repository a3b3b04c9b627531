"""Vision: disparity from a volume of correlations."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 2
channels = 32
height = 135
width = 240
shifts = 48


class Model(nn.Module):
    def forward(self, left, right):
        volume = [(left * F.pad(right, (shift, 0))[..., :width]).mean(1) for shift in range(shifts)]
        weights = torch.stack(volume, 1).softmax(1)
        return (weights * torch.arange(shifts, device=left.device).view(1, -1, 1, 1)).sum(1)


def get_inputs():
    return [torch.randn(batch, channels, height, width), torch.randn(batch, channels, height, width)]
