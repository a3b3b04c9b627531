"""Getting a contraction's factors ready for the tensor cores.

An fp32 product runs as three fp16 ones. Each row is scaled by a power of two and split as `high + low / 2048`, which
keeps 22 bits of every element within 2^28 of the row's largest. Smaller elements lose bits, so each row also carries a
`risk`, and a tile whose result is small beside that risk is redone in plain fp32. Infinities and NaN leave NaN in the
result, which fails the same test.
"""

import math
from dataclasses import dataclass

import torch

from burnish.compiler.emit.tiles import Descriptor
from burnish.compiler.ir.expr import (
    FLOAT,
    Const,
    Expr,
    Load,
    Reduce,
    Stage,
    Tensor,
    cast,
    const,
    find,
    in_bounds,
    op,
    rewrite,
    rounded,
)
from burnish.compiler.ir.index import Axis, Index, Lookup
from burnish.compiler.product import Product
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta

LOW_SCALE = 2048.0
ALIGNMENT = 16


@dataclass(frozen=True)
class Operand:
    """One factor, in the product's axes."""

    halves: tuple[Expr, ...]  # the factor itself, or its high and low halves
    unscale: Expr | None = None
    risk: Expr | None = None

    @property
    def tensors(self) -> set[Tensor]:
        return {load.tensor for load in find(Load, *filter(None, (*self.halves, self.unscale, self.risk)))}


@dataclass(frozen=True)
class Window:
    """How the tensor memory accelerator can reach the blocks of a load."""

    load: Load
    outer: tuple[tuple[Index, int], ...]  # coordinates that are constant within a block, with their strides
    axes: tuple[Axis, Axis]  # the block's, the contiguous one last
    stride: int

    def descriptor(self, sizes: dict[Axis, int]) -> Descriptor:
        shape = (*(index.bounds[1] + 1 for index, _ in self.outer), *(axis.extent for axis in self.axes))
        strides = (*(stride for _, stride in self.outer), self.stride, 1)
        block = (*(1 for _ in self.outer), *(sizes[axis] for axis in self.axes))
        return Descriptor(self.load.tensor, self.load.offset.constant, shape, strides, block)


def window(value: Expr, first: Axis, second: Axis, dtype: torch.dtype) -> Window | None:
    """It takes a plain load, contiguous along one of the two axes and aligned along every other."""
    if not isinstance(value, Load) or value.tensor.meta.dtype != dtype or not isinstance(in_bounds(value), Const):
        return None
    strides, outer = {}, []
    for atom, stride in value.offset.terms:
        if atom is first or atom is second:
            strides[atom] = stride
        elif atom.axes & {first, second} or isinstance(atom, Lookup):
            return None
        else:
            outer.append((Index(((atom, 1),), 0), stride))
    if len(strides) < 2 or len(outer) > 3 or min(strides.values()) != 1 or max(first.extent, second.extent) >= 2**31:
        return None
    slow, fast = (first, second) if strides[second] == 1 else (second, first)
    steps = (strides[slow], *(stride for _, stride in outer))
    if min(steps) <= 0 or any(step * dtype.itemsize % ALIGNMENT for step in (*steps, value.offset.constant)):
        return None
    return Window(value, tuple(sorted(outer, key=lambda term: -term[1])), (slow, fast), strides[slow])


def can_pack(product: Product, value: Expr, side: Axis) -> bool:
    """Not a factor that would grow by being stored, as an unpacked weight or a convolution's windows would."""
    sources = sum(tensor.meta.nbytes for tensor in {load.tensor for load in find(Load, value)})
    return product.batch.extent * side.extent * product.k.extent * product.dtype.itemsize <= 2 * sources


class Packer:
    """Writes the stages that store factors, with rows aligned and contiguous along K."""

    def __init__(self, product: Product, names: Names) -> None:
        self.product, self.names = product, names
        self.stages: list[Stage] = []

    def _store(self, name: str, value: Expr, axes: tuple[Axis, ...], dtype: torch.dtype) -> Load:
        shape = tuple(axis.extent for axis in axes)
        step = 128 // dtype.itemsize if len(axes) == 3 and shape[-1] > 64 else ALIGNMENT // dtype.itemsize
        strides = Meta.dense((*shape[:-1], math.ceil(shape[-1] / step) * step), dtype).strides
        target = Tensor(self.names.fresh(name), Meta(shape, strides, dtype))
        own = {axis: Axis(axis.name, axis.extent) for axis in (*axes, self.product.k)}
        value = rewrite(value, {old: new.index for old, new in own.items()})
        self.stages.append(Stage(target, tuple(own[axis] for axis in axes), value))
        return target[[axis.index for axis in axes]]

    def plain(self, value: Expr, side: Axis, pack: bool) -> Operand:
        product = self.product
        found = window(value, side, product.k, product.dtype)
        if product.tf32:
            value, found = op("to_tf32", value), None
        if found or not pack or not can_pack(product, value, side):
            return Operand((value,))
        return Operand((self._store(f"{_name(value)}_packed", value, (product.batch, side, product.k), product.dtype),))

    def split(self, value: Expr, side: Axis) -> Operand:
        name, k, rows = _name(value), self.product.k, (self.product.batch, side)
        largest = self._store(f"{name}_largest", Reduce("max", (k,), (op("abs", value),), 0), rows, FLOAT)
        scale = op("float16_scale", largest)
        scaled = value * scale
        high = self._store(f"{name}_high", scaled, (*rows, k), torch.float16)
        low = self._store(
            f"{name}_low", (scaled - rounded(scaled, torch.float16)) * LOW_SCALE, (*rows, k), torch.float16
        )
        # Each such element may be off by 2^-36, and meets factors below 2^15. The result should keep 22 bits.
        loses_bits = op("ne", value, 0) & op("lt", op("abs", scaled), 2.0**-14)
        count = self._store(f"{name}_inexact", Reduce("sum", (k,), (cast(loses_bits, FLOAT),), 0), rows, FLOAT)
        risk = op("where", op("eq", largest, 0), -math.inf, 2 * op("sqrt", count))  # a row of zeros is exact
        unscale = op("divide_exactly", const(1, FLOAT), scale)
        return Operand(
            (high, low),
            self._store(f"{name}_unscale", unscale, rows, FLOAT),
            self._store(f"{name}_risk", risk, rows, FLOAT),
        )


def _name(value: Expr) -> str:
    loads = find(Load, value)
    return max(loads, key=lambda load: load.tensor.meta.numel).tensor.name if loads else "factor"
