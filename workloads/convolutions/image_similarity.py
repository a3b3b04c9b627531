"""The structural similarity of two images, with a separable window."""

import torch
import torch.nn.functional as F
from torch import nn

batch = 5
rows = 1081
columns = 1441


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        window = torch.exp(-torch.arange(-5.0, 6.0).square() / 4.5)
        self.register_buffer("window", (window / window.sum()).repeat(3, 1, 1, 1))

    def blur(self, x):
        return F.conv2d(F.conv2d(x, self.window, groups=3), self.window.mT, groups=3)

    def forward(self, x, y):
        mean_x, mean_y = self.blur(x), self.blur(y)
        spread = self.blur(x * x + y * y) - mean_x**2 - mean_y**2
        shared = self.blur(x * y) - mean_x * mean_y
        brightness = (2 * mean_x * mean_y + 1e-4) / (mean_x**2 + mean_y**2 + 1e-4)
        return brightness * (2 * shared + 9e-4) / (spread + 9e-4)


def get_inputs():
    return [torch.rand(batch, 3, rows, columns), torch.rand(batch, 3, rows, columns)]
