"""Rules for operators that only move elements: each is a map of indices."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from burnish import torch_private
from burnish.compiler.ir.expr import Expr, Tensor, cast, in_bounds, inside, op, position
from burnish.compiler.ir.index import Index, Lookup
from burnish.compiler.ir.stages import Stage, axes_for, indices_of
from burnish.compiler.lowering.context import DECOMPOSITIONS, Lowering, Unsupported, broadcast, rule
from burnish.problem.tensors import Meta

At = tuple[Index, ...]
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
    if len(tensors) > 8:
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
def _roll(lowering: Lowering, out: Meta, x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if not dims:
        raise Unsupported("a roll of the flattened tensor")

    def value(at: At) -> Expr:
        for shift, dim in zip(shifts, dims):
            at = replaced(at, dim, (at[dim] - shift) % x.shape[dim])
        return x[at]

    return lowering.define(out, value)


@rule("repeat")
def _repeat(lowering: Lowering, out: Meta, x: Tensor, _: list[int]) -> Tensor:
    skipped = len(out.shape) - len(x.shape)
    return lowering.define(out, lambda at: x[[index % size for index, size in zip(at[skipped:], x.shape)]])


def _lookup(indices: Tensor, at: Sequence[Index], extent: int) -> Index:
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
        return _lookup(indices, at, extent)
    if (indices, extent) not in lowering.checked:
        meta = Meta.dense(indices.shape, torch.int32)
        lowering.checked[indices, extent] = lowering.pin(
            "valid", meta, lambda own: position(_lookup(indices, own, extent))
        )
    return Lookup(broadcast(lowering.checked[indices, extent], at, torch.int32), extent, False).index


@rule("gather")
def _gather(lowering: Lowering, out: Meta, x: Tensor, dim: int, indices: Tensor, _: bool) -> Tensor:
    if not x.shape:
        raise Unsupported("a gather from a scalar")
    return lowering.define(out, lambda at: x[replaced(at, dim, _lookup(indices, at, x.shape[dim]))])


@rule("index.Tensor", "_unsafe_index")
def _index(lowering: Lowering, out: Meta, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    chosen = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
    rank = max(len(tensor.shape) for tensor in chosen.values())
    first = min(chosen) if max(chosen) - min(chosen) + 1 == len(chosen) else 0  # apart, they move to the front

    def value(at: At) -> Expr:
        shared, others = at[first : first + rank], iter((*at[:first], *at[first + rank :]))
        return x[
            [
                _row_lookup(lowering, out, chosen[d], shared, size) if d in chosen else next(others)
                for d, size in enumerate(x.shape)
            ]
        ]

    return lowering.define(out, value)


@rule("index_select")
def _index_select(lowering: Lowering, out: Meta, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    if not x.shape:
        raise Unsupported("a selection from a scalar")
    return lowering.define(
        out, lambda at: x[replaced(at, dim, _row_lookup(lowering, out, indices, [at[dim]], x.shape[dim]))]
    )


def _indexed_store(lowering: Lowering, target: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Any) -> Tensor:
    """`alpha` is None for a copy, and scales what is added otherwise."""
    if not source.shape or len(source.shape) != len(target.shape):
        raise Unsupported("an indexed store of a scalar")
    if alpha is not None and target.meta.dtype not in (torch.float32, torch.int32, torch.int64):
        raise Unsupported("atomic addition in this dtype")
    axes = axes_for(source.shape)
    at = indices_of(axes)
    place = replaced(at, dim, _lookup(indices, [at[dim]], target.shape[dim]))
    lowering.stages.append(
        Stage(target, axes, source[at] if alpha is None else source[at] * alpha, place, alpha is not None)
    )
    return target


@rule("index_copy_", "index_add_")
def _store_in_place(
    lowering: Lowering, _: Meta, x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Any = None
) -> Tensor:
    if lowering.node is None or not lowering.node.writes:
        raise Unsupported("a decomposition writes to a tensor that others may see")
    return _indexed_store(lowering, x, dim, indices, source, alpha)


@rule("index_copy", "index_add")
def _store_in_copy(
    lowering: Lowering, out: Meta, x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Any = None
) -> Tensor:
    return _indexed_store(lowering, lowering.define(out, lambda at: x[at]), dim, indices, source, alpha)


def _grid_sample(x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, corners: bool) -> torch.Tensor:
    """Where PyTorch's kernel clamps to the border, a NaN lands on the first pixel. In its decomposition it does not."""
    grid = torch.where(grid != grid, -1.0, grid) if padding == BORDER else grid
    return torch_private.decompose(torch.ops.aten.grid_sampler_2d.default, (x, grid, mode, padding, corners), {})


DECOMPOSITIONS["grid_sampler_2d"] = _grid_sample
