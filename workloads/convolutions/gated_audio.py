"""A WaveNet layer: a dilated causal convolution, a gate and a pointwise residual."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 7
channels = 72
length = 47_999
dtype = torch.float16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.dilated = nn.Conv1d(channels, 2 * channels, 3, dilation=9, dtype=dtype)
        self.mix = nn.Conv1d(channels, channels, 1, dtype=dtype)

    def forward(self, x):
        value, gate = self.dilated(F.pad(x, (18, 0))).chunk(2, dim=1)
        return x + self.mix(value.tanh() * gate.sigmoid())


def get_inputs():
    return [torch.randn(batch, channels, length, dtype=dtype)]
