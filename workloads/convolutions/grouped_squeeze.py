"""A grouped, strided convolution with squeeze-and-excitation."""

import torch
from torch import nn

batch = 45
channels = 216
side = 57
dtype = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=9)
        self.norm = nn.BatchNorm2d(channels)
        self.squeeze, self.excite = nn.Linear(channels, 27), nn.Linear(27, channels)
        self.to(dtype)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        return x * self.excite(self.squeeze(x.mean((2, 3))).relu()).sigmoid()[..., None, None]


def get_inputs():
    return [torch.randn(batch, channels, side, side, dtype=dtype)]
