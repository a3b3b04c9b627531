"""Science: Asian options, priced on simulated paths."""

import torch
from torch import nn

paths = 200000
days = 252


class Model(nn.Module):
    def forward(self, noise, volatility):
        prices = 100 * torch.exp(torch.cumsum((0.05 - volatility**2 / 2) / days + volatility * noise / days**0.5, 1))
        return (prices.mean(1) - 100).relu(), prices.amax(1)


def get_inputs():
    return [torch.randn(paths, days), torch.rand(paths, 1) / 2]
