"""One Triton program for each row. Check it as a module, or as `rmsnorm_triton.py:rmsnorm`."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def rmsnorm_kernel(x_ptr, weight_ptr, out_ptr, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / width + 1e-6)
    tl.store(out_ptr + offsets, x * scale * tl.load(weight_ptr + columns, inside), inside)


def rmsnorm(x, weight):
    x = x.contiguous()
    out, width = torch.empty_like(x), x.shape[-1]
    rmsnorm_kernel[(x.numel() // width,)](x, weight, out, width, BLOCK=triton.next_power_of_2(width))
    return out


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return rmsnorm(x, self.weight)
