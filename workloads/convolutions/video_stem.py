"""A strided 3D convolution of three channels, then pooling."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 9
frames = 17
side = 151
dtype = torch.float16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(3, 45, (3, 5, 5), stride=(1, 2, 2), padding=(1, 2, 2), dtype=dtype)

    def forward(self, clip):
        return F.avg_pool3d(F.gelu(self.conv(clip)), (1, 2, 2))


def get_inputs():
    return [torch.randn(batch, 3, frames, side, side, dtype=dtype)]
