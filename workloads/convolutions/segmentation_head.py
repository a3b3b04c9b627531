"""Upsampling, a skip connection, two convolutions and a softmax over classes."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 6
channels = 40
side = 177
classes = 21
dtype = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fuse = nn.Conv2d(2 * channels, channels, 3, padding=1, dtype=dtype)
        self.classify = nn.Conv2d(channels, classes, 1, dtype=dtype)

    def forward(self, coarse, skip):
        x = torch.cat([F.interpolate(coarse, scale_factor=2.0), skip], 1)
        return self.classify(self.fuse(x).relu()).softmax(1)


def get_inputs():
    return [torch.randn(batch, channels, n * side, n * side, dtype=dtype) for n in (1, 2)]
