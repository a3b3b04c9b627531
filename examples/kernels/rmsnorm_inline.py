"""The kernel of rmsnorm.cu, built with `load_inline`."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

LAUNCHER = """
#include <c10/cuda/CUDAStream.h>

torch::Tensor run(torch::Tensor x, torch::Tensor weight) {
  auto out = torch::empty_like(x);
  rmsnorm<<<x.size(0), 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), weight.data_ptr<float>(), out.data_ptr<float>(), x.size(1));
  return out;
}
"""

extension = load_inline(
    name="rmsnorm_inline",
    cpp_sources="torch::Tensor run(torch::Tensor x, torch::Tensor weight);",
    cuda_sources=Path(__file__).with_name("rmsnorm.cu").read_text() + LAUNCHER,
    functions=["run"],
)


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return extension.run(x.contiguous(), self.weight)
