"""A banded matrix times a chain of two, written in the costly order."""

import torch
from torch import nn

size = 5003
band = 200
inner = 1501
columns = 333
dtype = torch.float16


class Model(nn.Module):
    def forward(self, a, b, c):
        return a.tril(band).triu(-band) @ b @ c


def get_inputs():
    return [torch.randn(m, n, dtype=dtype) / 20 for m, n in ((size, size), (size, inner), (inner, columns))]
