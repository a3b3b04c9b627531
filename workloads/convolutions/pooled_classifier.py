"""A wide pointwise convolution and a norm, of which only the average is kept."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 99
channels = 300
side = 29
classes = 1001


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.norm = nn.Conv2d(channels, 1100, 1), nn.BatchNorm2d(1100)
        self.classify = nn.Linear(1100, classes)

    def forward(self, x):
        return self.classify(F.adaptive_avg_pool2d(self.norm(self.widen(x)), 1).flatten(1)).log_softmax(-1)


def get_inputs():
    return [torch.randn(batch, channels, side, side)]
