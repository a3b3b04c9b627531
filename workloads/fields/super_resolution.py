"""Vision: a small network that doubles one frame."""

import torch
import torch.nn.functional as F
from torch import nn

height = 360
width = 640
features = 32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, features, 5, padding=2),
            nn.PReLU(features),
            nn.Conv2d(features, features, 3, padding=1),
            nn.PReLU(features),
            nn.Conv2d(features, 12, 3, padding=1),
            nn.PixelShuffle(2),
        ).half()

    def forward(self, frame):
        return (self.body(frame) + F.interpolate(frame, scale_factor=2, mode="bilinear")).clamp(0, 1)


def get_inputs():
    return [torch.rand(1, 3, height, width, dtype=torch.float16)]
