"""Rules for operators that write to places which are read from data."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from burnish.compiler.ir.expr import FLOAT, Expr, Tensor, cast, const, op, position
from burnish.compiler.ir.index import constant
from burnish.compiler.ir.reductions import identity
from burnish.compiler.ir.stages import Stage, axes_for, indices_of
from burnish.compiler.lowering.context import Lowering, Unsupported, broadcast, rule
from burnish.compiler.lowering.movement import At, Indexing, lookup, replaced
from burnish.problem.sizes import varies
from burnish.problem.tensors import Meta

MAX_COMPARED = 8
"""With so few places in each row, every element asks whether it is one, and the scatter fuses like pointwise work."""
_KINDS = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}


def _store(
    lowering: Lowering,
    target: Tensor,
    shape: Sequence[int],
    place: Callable[[At], At],
    value: Callable[[At], Expr],
    merges: str | None = None,
) -> Tensor:
    """For each index into `shape`. `merges` is the kind of reduction that joins a value to what is there."""
    if not shape or not target.shape:
        raise Unsupported("an indexed store of a scalar")
    if merges and target.meta.dtype not in (torch.float32, torch.int32, torch.int64):
        raise Unsupported("atomic operations in this dtype")
    at = indices_of(axes := axes_for(shape))
    lowering.stages.append(Stage(target, axes, _winning(value(at), merges), place(at), merges))
    return target


def _winning(value: Expr, merges: str | None) -> Expr:
    """An atomic maximum compares bits, and so keeps only a NaN of the right sign."""
    return op(f"with_{merges}_nan", value) if merges in ("max", "min") and value.dtype == FLOAT else value


def _destination(lowering: Lowering, x: Tensor, merges: str | None = None) -> Tensor:
    """`x` itself if the graph's call writes to it, or else a copy."""
    assert lowering.node is not None
    return x if lowering.node.writes else lowering.define(x.meta, lambda at: _winning(x[at], merges))


def _in_place_only_as_written(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(lowering: Lowering, *args: Any) -> Any:
        if lowering.node is None or not lowering.node.writes:
            raise Unsupported("a decomposition writes to a tensor that others may see")
        return function(lowering, *args)

    return checked


@rule("index_copy", "index_add")
def _along(
    lowering: Lowering, _: Meta, x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Any = None
) -> Tensor:
    """`alpha` is None for a copy, and scales what is added otherwise."""
    if len(source.shape) != len(x.shape):
        raise Unsupported("an indexed store of a scalar")

    def place(at: At) -> At:
        return replaced(at, dim, lookup(indices, [at[dim]], x.shape[dim]))

    scale, merges = (1, None) if alpha is None else (alpha, "sum")
    return _store(lowering, _destination(lowering, x), source.shape, place, lambda at: source[at] * scale, merges)


@rule("index_put")
def _put(lowering: Lowering, out: Meta, x: Tensor, indices: list[Tensor | None], source: Tensor, adds: bool) -> Tensor:
    (first, mask), *others = ((dim, own) for dim, own in enumerate(indices) if own is not None)
    if mask.meta.dtype == torch.bool and not others and source.meta.numel == 1 and not adds:
        if lowering.node and lowering.node.writes:
            raise Unsupported("a write in place through a mask")
        fill = cast(source[[constant(0)] * len(source.shape)], out.dtype)
        return lowering.define(out, lambda at: op("where", mask[at[first : first + len(mask.shape)]], fill, x[at]))
    if adds and x.meta.dtype.is_floating_point:
        raise Unsupported("PyTorch sorts the places first, and so always adds in the same order")
    indexing = Indexing(x, indices)
    if len(source.shape) > len(indexing.shape):
        raise Unsupported("values with more dimensions than their places")
    return _store(
        lowering,
        _destination(lowering, x),
        indexing.shape,
        lambda at: indexing.place(at, lookup),
        lambda at: broadcast(source, at, out.dtype),
        "sum" if adds else None,
    )


rule("index_copy_", "index_add_")(_in_place_only_as_written(_along))
rule("index_put_")(_in_place_only_as_written(_put))


def _scattered(
    lowering: Lowering, x: Tensor, dim: int, indices: Tensor, source: Any, merges: str | None, keeps: bool = True
) -> Tensor:
    """Without `keeps`, what a place held before takes no part in its result."""
    if not x.shape or len(indices.shape) != len(x.shape):
        raise Unsupported("a scatter of a scalar")
    dtype, count = x.meta.dtype, indices.shape[dim]

    def place(at: At) -> At:
        return replaced(at, dim, lookup(indices, at, x.shape[dim]))

    def value(at: At) -> Expr:
        return source[at] if isinstance(source, Tensor) else const(torch.tensor(source, dtype=dtype).item(), dtype)

    def compared(at: At) -> Expr:
        result: Expr = x[at]
        for own in (replaced(at, dim, constant(number)) for number in range(count)):
            is_mine = op("eq", position(place(own)[dim]), position(at[dim]))
            result = op("where", is_mine, result + value(own) if merges else value(own), result)
        return result

    spans = all(size == x.shape[own] for own, size in enumerate(indices.shape) if own != dim % len(x.shape))
    is_few = count <= MAX_COMPARED and not varies(count)
    if spans and is_few and keeps and merges in (None, "sum") and dtype != torch.bool:
        return lowering.define(x.meta, compared)
    target = _destination(lowering, x, merges)
    if merges and not keeps:
        _store(lowering, target, indices.shape, place, lambda _: identity(merges, dtype))
    return _store(lowering, target, indices.shape, place, value, merges)


@rule("scatter.src", "scatter.value")
def _scatter(lowering: Lowering, _: Meta, x: Tensor, dim: int, indices: Tensor, source: Any) -> Tensor:
    return _scattered(lowering, x, dim, indices, source, None)


@rule("scatter_add")
def _scatter_add(lowering: Lowering, _: Meta, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return _scattered(lowering, x, dim, indices, source, "sum")


@rule("scatter_reduce")
def _scatter_reduce(
    lowering: Lowering, out: Meta, x: Tensor, dim: int, indices: Tensor, source: Tensor, kind: str, keeps: bool
) -> Tensor:
    if kind not in _KINDS or (kind == "mean" and not out.dtype.is_floating_point):
        raise Unsupported(f"no atomic operation takes a {kind}")
    total = _scattered(lowering, x, dim, indices, source, _KINDS[kind], keeps)
    if kind != "mean":
        return total
    start = lowering.define(Meta.dense(x.shape, torch.int32), lambda _: const(keeps, torch.int32))
    counts = _scattered(lowering, start, dim, indices, 1, "sum")
    return lowering.define(out, lambda at: total[at] / cast(op("maximum", counts[at], 1), FLOAT))


@rule("one_hot")
def _one_hot(lowering: Lowering, out: Meta, x: Tensor, _: int) -> Tensor:
    return lowering.define(out, lambda at: op("eq", position(lookup(x, at[:-1], out.shape[-1])), position(at[-1])))
