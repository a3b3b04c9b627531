"""Rules for operators that only move elements: each is a map of indices."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from burnish import torch_private
from burnish.compiler.ir.expr import Expr, Tensor, cast, in_bounds, inside, op, position
from burnish.compiler.ir.index import Index, Lookup
from burnish.compiler.lowering.context import DECOMPOSITIONS, Lowering, Unsupported, broadcast, rule
from burnish.graph.concatenation import MIN_RUN
from burnish.problem.tensors import Meta

At = tuple[Index, ...]
MAX_PIECES, MAX_NARROW_PIECES = 8, 32
"""Of a concatenation. Narrow ones cannot be written in place instead."""
MIN_FETCHED = 1024
BORDER = 1


def replaced(at: Sequence[Index], dim: int, index: Index) -> At:
    dim %= len(at)
    return (*at[:dim], index, *at[dim + 1 :])


def padded(x: Tensor, at: Sequence[Index], fill: Any) -> Expr:
    """An element of `x`, or `fill` outside it."""
    return op("where", in_bounds(x[at]), x[at], fill)


@rule("cat")
def _cat(lowering: Lowering, out: Meta, tensors: list[Tensor], dim: int) -> Tensor:
    are_narrow = max(math.prod(own.shape[dim:]) for own in tensors) * out.dtype.itemsize < MIN_RUN
    if len(tensors) > (MAX_NARROW_PIECES if are_narrow else MAX_PIECES):
        raise Unsupported("every element would test every piece")
    starts = list(itertools.accumulate((tensor.shape[dim] for tensor in tensors), initial=0))

    def value(at: At) -> Expr:
        pieces = [broadcast(t, replaced(at, dim, at[dim] - start), out.dtype) for t, start in zip(tensors, starts)]
        result = pieces[-1]
        for piece, end in zip(pieces[-2::-1], starts[-2::-1]):
            result = op("where", inside(at[dim], end), piece, result)
        return result

    return lowering.define(out, value)


def _unpadded(at: At, widths: list[int]) -> list[Index]:
    return [index - width for index, width in zip(at, [0] * (len(at) - len(widths) // 2) + widths[-2::-2])]


@rule("constant_pad_nd")
def _pad(lowering: Lowering, out: Meta, x: Tensor, widths: list[int], fill: Any) -> Tensor:
    return lowering.define(out, lambda at: padded(x, _unpadded(at, widths), fill))


@rule("pad")
def _pad_in_any_mode(lowering: Lowering, out: Meta, x: Tensor, widths: list[int], mode: str, fill: Any) -> Tensor:
    if mode == "constant":
        return _pad(lowering, out, x, widths, fill or 0)

    def source(index: Index, extent: int) -> Index:
        if mode == "circular" or index.within(extent):
            return index % extent
        place = position(index)
        if mode == "reflect":
            place = extent - 1 - op("abs", extent - 1 - op("abs", place))
        return Lookup(op("minimum", op("maximum", place, 0), extent - 1), extent, False).index

    return lowering.define(out, lambda at: x[list(map(source, _unpadded(at, widths), x.shape))])


@rule("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec")
def _upsample(lowering: Lowering, out: Meta, x: Tensor, _: Any, factors: list[float] | None) -> Any:
    if any(size % old for size, old in zip(out.shape, x.shape)) or any(factor % 1 for factor in factors or ()):
        return NotImplemented
    return lowering.define(out, lambda at: x[[i // (size // old) for i, size, old in zip(at, out.shape, x.shape)]])


@rule("slice_scatter")
def _slice_scatter(lowering: Lowering, out: Meta, x: Tensor, part: Tensor, dim: int, *bounds: Any) -> Tensor:
    places = range(x.shape[dim])[slice(*bounds)]

    def value(at: At) -> Expr:
        index = at[dim] - places.start
        within = inside(index // places.step, len(places)) & inside(index % places.step, 1)
        return op("where", within, cast(part[replaced(at, dim, index // places.step)], out.dtype), x[at])

    return lowering.define(out, value)


@rule("flip", "prims.rev")
def _flip(lowering: Lowering, out: Meta, x: Tensor, dims: list[int]) -> Tensor:
    def value(at: At) -> Expr:
        for dim in dims if at else ():
            at = replaced(at, dim, at[dim] * -1 + (x.shape[dim] - 1))
        return x[at]

    return lowering.define(out, value)


@rule("roll")
def _roll(lowering: Lowering, out: Meta, x: Tensor, shifts: list[int], dims: list[int]) -> Any:
    if not dims:
        return NotImplemented

    def value(at: At) -> Expr:
        for shift, dim in zip(shifts, dims):
            at = replaced(at, dim, (at[dim] - shift) % x.shape[dim])
        return x[at]

    return lowering.define(out, value)


@rule("repeat")
def _repeat(lowering: Lowering, out: Meta, x: Tensor, _: list[int]) -> Tensor:
    skipped = len(out.shape) - len(x.shape)
    return lowering.define(out, lambda at: x[[index % size for index, size in zip(at[skipped:], x.shape)]])


def lookup(indices: Tensor, at: Sequence[Index], extent: int) -> Index:
    if indices.meta.dtype not in (torch.int32, torch.int64):
        raise Unsupported("indexing with a mask")
    return Lookup(broadcast(indices, at, indices.meta.dtype), extent, True).index


def _is_positional(lowering: Lowering, tensor: Tensor) -> bool:
    """Whether it follows from `arange` alone, so that its bounds may be known without a check."""
    stage = next((stage for stage in lowering.stages if stage.target is tensor), None)
    return stage is not None and all(_is_positional(lowering, load.tensor) for load in stage.loads)


def _row_lookup(lowering: Lowering, out: Meta, indices: Tensor, at: Sequence[Index], extent: int) -> Index:
    """Indices that are frozen, or that each fetch much, are checked beforehand. A loop with checks in it is slow."""
    fetches, frozen = out.numel // indices.meta.numel, indices.name in lowering.graph.weights
    if fetches < (2 if frozen else MIN_FETCHED) or _is_positional(lowering, indices):
        return lookup(indices, at, extent)
    if (indices, extent) not in lowering.checked:
        meta = Meta.dense(indices.shape, torch.int32)
        lowering.checked[indices, extent] = lowering.pin(
            "valid", meta, lambda own: position(lookup(indices, own, extent))
        )
    return Lookup(broadcast(lowering.checked[indices, extent], at, torch.int32), extent, False).index


@rule("gather")
def _gather(lowering: Lowering, out: Meta, x: Tensor, dim: int, indices: Tensor, _: bool) -> Tensor:
    if not x.shape:
        raise Unsupported("a gather from a scalar")
    return lowering.define(out, lambda at: x[replaced(at, dim, lookup(indices, at, x.shape[dim]))])


class Indexing:
    """`x[indices]`, where each is a tensor of integers or None."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.extents, self.chosen = x.shape, {dim: own for dim, own in enumerate(indices) if own is not None}
        shapes = itertools.zip_longest(*(own.shape[::-1] for own in self.chosen.values()), fillvalue=1)
        shared = [next((size for size in sizes if size != 1), 1) for sizes in shapes][::-1]
        are_adjacent = max(self.chosen) - min(self.chosen) + 1 == len(self.chosen)
        self.first, self.rank = min(self.chosen) if are_adjacent else 0, len(shared)  # apart, they move to the front
        others = [size for dim, size in enumerate(x.shape) if dim not in self.chosen]
        self.shape = (*others[: self.first], *shared, *others[self.first :])

    def place(self, at: At, look_up: Callable[[Tensor, At, int], Index]) -> At:
        """In `x`, for an element of the result."""
        end = self.first + self.rank
        shared, others = at[self.first : end], iter((*at[: self.first], *at[end:]))
        dims = enumerate(self.extents)
        return tuple(look_up(self.chosen[d], shared, size) if d in self.chosen else next(others) for d, size in dims)


@rule("index.Tensor", "_unsafe_index")
def _index(lowering: Lowering, out: Meta, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    look_up = functools.partial(_row_lookup, lowering, out)
    return lowering.define(out, lambda at: x[Indexing(x, indices).place(at, look_up)])


@rule("index_select")
def _index_select(lowering: Lowering, out: Meta, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    if not x.shape:
        raise Unsupported("a selection from a scalar")
    return lowering.define(
        out, lambda at: x[replaced(at, dim, _row_lookup(lowering, out, indices, [at[dim]], x.shape[dim]))]
    )


def _grid_sample(x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, corners: bool) -> torch.Tensor:
    """Where PyTorch's kernel clamps to the border, a NaN lands on the first pixel. In its decomposition it does not."""
    grid = torch.where(grid != grid, -1.0, grid) if padding == BORDER else grid
    return torch_private.decompose(torch.ops.aten.grid_sampler_2d.default, (x, grid, mode, padding, corners), {})


DECOMPOSITIONS["grid_sampler_2d"] = _grid_sample
