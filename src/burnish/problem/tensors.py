"""A tensor's type, without its values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from burnish.problem.sizes import typical, varies

_SHORT = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}


@dataclass(frozen=True)
class Meta:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str = "cpu"

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Meta":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: torch.dtype, device: str = "cpu") -> "Meta":
        return cls(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), dtype, device)

    def resized(self, function: Callable[[Any], Any]) -> "Meta":
        return replace(self, shape=tuple(map(function, self.shape)), strides=tuple(map(function, self.strides)))

    def in_order(self, order: Sequence[int]) -> "Meta":
        """Dense, with its dimensions in that order in memory, the outermost first."""
        inner = (order[order.index(dim) + 1 :] for dim in range(len(order)))
        return replace(self, strides=tuple(math.prod(self.shape[dim] for dim in dims) for dims in inner))

    @property
    def varies(self) -> bool:
        return varies(*self.shape, *self.strides)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides)) if self.numel else 0

    @property
    def nbytes(self) -> int:
        return min(self.numel, self.span) * self.dtype.itemsize

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share an address, as after `expand` or `unfold`."""
        reach = 1
        for stride, size in sorted((stride, size) for size, stride in zip(self.shape, self.strides) if size > 1):
            if stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    def empty(self, device: str | torch.device = "meta") -> torch.Tensor:
        """At the example's sizes, if they vary."""
        fixed = self.resized(typical)
        return torch.empty_strided(fixed.shape, fixed.strides, dtype=self.dtype, device=device)

    @property
    def allocation(self) -> str:
        """The code that makes such a tensor on `device`."""
        options = f"dtype={self.dtype}, device=device"
        if self.strides == Meta.dense(self.shape, self.dtype).strides:
            return f"torch.empty({self.shape}, {options})"
        return f"torch.empty_strided({self.shape}, {self.strides}, {options})"

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{_SHORT.get(name, name)}{list(self.shape)}"


def tiled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cut short or repeated along each dimension."""
    for dim, (old, new) in enumerate(zip(tensor.shape, shape)):
        tensor = tensor if old == new else tensor.index_select(dim, torch.arange(new, device=tensor.device) % old)
    return tensor
