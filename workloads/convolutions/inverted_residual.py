"""A MobileNet block: expand, 5 × 5 depthwise, project."""

import torch
from torch import nn

batch = 50
channels = 40
side = 75
dtype = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        wide = 6 * channels
        self.layers = nn.Sequential(
            nn.Conv2d(channels, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.Hardswish(),
            nn.Conv2d(wide, wide, 5, padding=2, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.Hardswish(),
            nn.Conv2d(wide, channels, 1, bias=False), nn.BatchNorm2d(channels),
        ).to(dtype)

    def forward(self, x):
        return x + self.layers(x)


def get_inputs():
    return [torch.randn(batch, channels, side, side, dtype=dtype)]
