"""Four-bit weights, eight to a word along the inputs, with zero points and a bias."""

import torch
from torch import nn

tokens = 7
width = 5120
outputs = 13_000
group = 64
dtype = torch.float16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("words", torch.randint(-(2**31), 2**31, (width // 8, outputs), dtype=torch.int32))
        self.register_buffer("zeros", torch.randint(16, (width // group, 1, outputs), dtype=torch.uint8))
        self.register_buffer("scales", 0.01 * torch.rand(width // group, 1, outputs, dtype=dtype))
        self.bias = nn.Parameter(torch.randn(outputs, dtype=dtype))

    def forward(self, x):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)[:, None]
        codes = ((self.words[:, None] >> shifts) & 15).view(-1, group, outputs)
        return torch.addmm(self.bias, x, ((codes - self.zeros) * self.scales).flatten(0, 1))


def get_inputs():
    return [torch.randn(tokens, width, dtype=dtype)]
