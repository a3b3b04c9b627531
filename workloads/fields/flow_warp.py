"""Vision: an image warped by optical flow, and how far it is from the next."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 4
channels = 32
height = 218
width = 512


class Model(nn.Module):
    def forward(self, image, following, flow):
        ys, xs = (torch.linspace(-1, 1, size, device=flow.device) for size in (height, width))
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1) + flow.permute(0, 2, 3, 1) / 50
        warped = F.grid_sample(following, grid, align_corners=True, padding_mode="border")
        return ((warped - image).pow(2) + 1e-6).sqrt().mean(1)


def get_inputs():
    return [
        torch.randn(batch, channels, height, width),
        torch.randn(batch, channels, height, width),
        torch.randn(batch, 2, height, width),
    ]
