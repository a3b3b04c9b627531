"""Rules for reductions over windows, and over runs of rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from burnish.compiler.ir.expr import FLOAT, Expr, Tensor, cast, inside, op, position
from burnish.compiler.ir.index import Index, Lookup, flatten
from burnish.compiler.ir.reductions import State, identity
from burnish.compiler.lowering.context import Lowering, Unsupported, rule
from burnish.compiler.lowering.movement import At, lookup, padded, replaced
from burnish.compiler.lowering.reducing import reduce_over
from burnish.problem.sizes import varies
from burnish.problem.tensors import Meta

SUM, MEAN = 0, 1
Bounds = Callable[[Index], tuple[Expr, Expr]]
Term = Callable[[Index, At], Expr]


def per_dim(values: int | Sequence[int], rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def _pool(lowering: Lowering, kind: str, out: Meta, x: Tensor, rank: int, geometry: Sequence[Any]) -> Tensor:
    kernel, stride, padding, dilation = (
        per_dim(values or geometry[0], rank) if place == 1 else per_dim(values, rank)
        for place, values in enumerate(geometry)
    )

    def along(source: Tensor, dims: Sequence[int]) -> Tensor:
        def state(at: At, taps: At) -> State:
            for dim, tap in zip(dims, taps):
                at = replaced(at, dim, at[dim] * stride[dim] + tap * dilation[dim] - padding[dim])
            return (padded(source, at, identity(kind, FLOAT)),)

        shape = [(out if dim in dims else source).shape[dim] for dim in range(-len(out.shape), 0)]
        return reduce_over(lowering, kind, shape, [kernel[dim] for dim in dims], state)[0]

    if not x.meta.dtype.is_floating_point:
        raise Unsupported("pooling of integers")
    dims = range(-rank, 0)
    return functools.reduce(along, [[dim] for dim in dims], x) if lowering.separates else along(x, dims)


def _max_pool(rank: int, lowering: Lowering, out: Meta, x: Tensor, *geometry: Any) -> Tensor:
    largest = _pool(lowering, "max", out, x, rank, geometry[:4])
    return lowering.define(out, lambda at: largest[at])


def _average_pool(
    rank: int, lowering: Lowering, out: Meta, x: Tensor, kernel: Any, stride: Any, padding: Any, *options: Any
) -> Tensor:
    ceil_mode, count_padding, divisor = (*options, None)[:3]
    total = _pool(lowering, "sum", out, x, rank, (kernel, stride, padding, 1))
    sides = list(zip(range(-rank, 0), *(per_dim(own, rank) for own in (kernel, stride or kernel, padding))))

    def covered(index: Index, extent: int, size: int, step: int, pad: int) -> Expr:
        """Along one dimension, how many places of the window count."""
        first, margin = index * step - pad, pad if count_padding else 0
        end = op("minimum", position(first + size), extent + margin)
        return cast(end - op("maximum", position(first), -margin), FLOAT)

    def value(at: At) -> Expr:
        if divisor or not (ceil_mode or (not count_padding and any(per_dim(padding, rank)))):
            return total[at] / (divisor or math.prod(per_dim(kernel, rank)))
        return total[at] / functools.reduce(Expr.__mul__, (covered(at[d], x.shape[d], *own) for d, *own in sides))

    return lowering.define(out, value)


def _adaptive_pool(rank: int, lowering: Lowering, out: Meta, x: Tensor, _: Any) -> Tensor:
    sizes = list(zip(x.shape[-rank:], out.shape[-rank:]))
    if not any(size % count for size, count in sizes):
        return _average_pool(rank, lowering, out, x, [size // count for size, count in sizes], [], 0, False, True)
    if varies(*x.shape[-rank:]) or not x.meta.dtype.is_floating_point:
        raise Unsupported("uneven windows over integers, or over a size that varies")

    def spans(at: At) -> list[tuple[Index, Index]]:
        """The start and the length of the window, along each dimension."""
        ends = (
            (i * size // count, ((i + 1) * size + (count - 1)) // count) for i, (size, count) in zip(at[-rank:], sizes)
        )
        return [(first, end - first) for first, end in ends]

    def state(at: At, taps: At) -> State:
        used = (op("lt", position(tap), position(length)) for tap, (_, length) in zip(taps, spans(at)))
        element = x[(*at[:-rank], *(first + tap for tap, (first, _) in zip(taps, spans(at))))]
        return (op("where", functools.reduce(Expr.__and__, used), element, 0.0),)

    def value(at: At) -> Expr:
        return total[at] / functools.reduce(Expr.__mul__, (cast(position(length), FLOAT) for _, length in spans(at)))

    longest = [max(-(-(i + 1) * size // count) - i * size // count for i in range(count)) for size, count in sizes]
    (total,) = reduce_over(lowering, "sum", out.shape, longest, state)
    return lowering.define(out, value)


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d")(functools.partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_pool, _rank))


@rule("col2im")
def _fold(lowering: Lowering, out: Meta, x: Tensor, _: Any, *geometry: Any) -> Tensor:
    """Each pixel sums the patches that cover it."""
    kernel, dilation, padding, stride = (per_dim(own, 2) for own in geometry)
    if dilation != [1, 1]:
        raise Unsupported("dilated patches")
    counts = [(size + 2 * pad - k) // step + 1 for size, pad, k, step in zip(out.shape[-2:], padding, kernel, stride)]

    def state(at: At, back: At) -> State:
        pixel = [index + pad for index, pad in zip(at[-2:], padding)]
        patch = [index // step - own for index, step, own in zip(pixel, stride, back)]
        tap = [index % step + own * step for index, step, own in zip(pixel, stride, back)]
        covers = functools.reduce(Expr.__and__, map(inside, (*patch, *tap), (*counts, *kernel)))
        element = x[(*at[:-3], at[-3] * math.prod(kernel) + flatten(tap, kernel), flatten(patch, counts))]
        return (op("where", covers, element, 0),)

    (total,) = reduce_over(lowering, "sum", out.shape, [-(-k // step) for k, step in zip(kernel, stride)], state)
    return lowering.define(out, lambda at: total[at])


def _sum_between(lowering: Lowering, out: Meta, count: int, bounds: Bounds, term: Term) -> Tensor:
    """For each row of the result, the sum of a run of the `count` terms."""

    def state(at: At, within: At) -> State:
        first, end = bounds(at[0])
        used = op("lt", position(within[0]), end - first)
        place = op("minimum", first + op("where", used, position(within[0]), 0), count - 1)
        return (op("where", used, term(Lookup(place, count, False).index, at[1:]), 0.0),)

    return reduce_over(lowering, "sum", out.shape, [count], state)[0]


@rule("segment_reduce")
def _segment_sum(lowering: Lowering, out: Meta, x: Tensor, kind: str, *options: Any) -> Tensor:
    _, _, offsets, dim, unchecked, initial = options
    if kind != "sum" or offsets is None or dim or not unchecked or initial:
        raise Unsupported("only sums between trusted offsets")

    def bounds(row: Index) -> tuple[Expr, Expr]:
        return cast(offsets[(row,)], torch.int32), cast(offsets[(row + 1,)], torch.int32)

    total = _sum_between(lowering, out, x.shape[0], bounds, lambda place, rest: x[(place, *rest)])
    return lowering.define(out, lambda at: total[at])


@rule("embedding_bag")
def _bags(lowering: Lowering, outs: list[Meta], table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
    node, out, (count,) = lowering.node, outs[0], ids.shape
    _, mode, _, weights, _, padding = (*options, None)[:6]
    assert node is not None
    if mode not in (SUM, MEAN) or padding is not None or lowering.readers.keys() & node.outputs[1:]:
        raise Unsupported("a maximum, a padding index, or what only a backward pass reads")

    def term(place: Index, rest: At) -> Expr:
        return table[(lookup(ids, [place], table.shape[0]), *rest)] * (weights[(place,)] if weights else 1)

    def start(at: At) -> Expr:
        return cast(op("minimum", op("maximum", padded(offsets, at, count), 0), count), torch.int32)

    starts = lowering.pin("starts", Meta.dense((out.shape[0] + 1,), torch.int32), start)
    total = _sum_between(lowering, out, count, lambda row: (starts[(row,)], starts[(row + 1,)]), term)

    def value(at: At) -> Expr:
        length = cast(op("maximum", starts[(at[0] + 1,)] - starts[at[:1]], 1), FLOAT)
        return total[at] / length if mode == MEAN else total[at]

    return [lowering.define(out, value)] * len(outs)
