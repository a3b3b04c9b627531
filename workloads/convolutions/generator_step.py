"""A DCGAN step: a transposed convolution, instance norm and a leaky ReLU."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 30
channels = 100
side = 61


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(channels, channels // 2, 4, stride=2, padding=1)
        self.norm = nn.InstanceNorm2d(channels // 2, affine=True)

    def forward(self, x):
        return F.leaky_relu(self.norm(self.up(x)), 0.2)


def get_inputs():
    return [torch.randn(batch, channels, side, side)]
