"""Predictions of a Gaussian kernel machine: an all-pairs sum."""

import torch
from torch import nn

queries = 20_011
points = 15_013
features = 23
outputs = 19


class Model(nn.Module):
    def forward(self, x, centres, weights):
        squares = x.square().sum(1)[:, None] + centres.square().sum(1) - 2 * x @ centres.T
        return torch.exp(squares / -40) @ weights


def get_inputs():
    return [torch.randn(queries, features), torch.randn(points, features), torch.randn(points, outputs)]
