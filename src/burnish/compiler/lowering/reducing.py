"""Rules for reductions, scans and pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from burnish.compiler.ir.expr import FLOAT, Expr, Reduce, Scan, Tensor, cast, computed_as, const, op, position
from burnish.compiler.ir.index import Axis, Lookup, constant, unflatten
from burnish.compiler.ir.reductions import State, identity, softmax_shift
from burnish.compiler.ir.stages import axes_for
from burnish.compiler.lowering.context import Lowering, Unsupported, broadcast, rule
from burnish.compiler.lowering.movement import At, padded, replaced
from burnish.problem.sizes import varies
from burnish.problem.tensors import Meta


def reduce_over(
    lowering: Lowering, kind: str, shape: Sequence[int], window: Sequence[int], state: Callable[[At, At], State]
) -> list[Tensor]:
    """A tensor of `shape` for each part of the state. `state` takes an index into that, and one into `window`."""
    axes, over = axes_for(shape), Axis("k", math.prod(window))
    elements = state(tuple(axis.index for axis in axes), unflatten(over.index, window))
    parts = Reduce(kind, (over,), elements, 0).parts
    return [lowering.define(Meta.dense(tuple(shape), part.dtype), lambda _, part=part: part, axes) for part in parts]  # type: ignore[misc]


class Along:
    """Some dimensions of a tensor, to be reduced. As in PyTorch, none means all."""

    def __init__(self, x: Tensor, dims: int | Sequence[int] | None) -> None:
        rank = len(x.shape)
        chosen = [dims] if isinstance(dims, int) else dims or range(rank)
        self.x, self.dims = x, sorted({dim % rank for dim in chosen}) if rank else []
        self.count = math.prod(x.shape[dim] for dim in self.dims)

    def reduce(self, lowering: Lowering, kind: str, state: Callable[[Expr, At], State]) -> list[Tensor]:
        """The parts keep the reduced dimensions, with size one."""

        def element(at: At, within: At) -> State:
            inner = dict(zip(self.dims, within))
            return state(self.x[[inner.get(dim, index) for dim, index in enumerate(at)]], within)

        shape = [1 if dim in self.dims else size for dim, size in enumerate(self.x.shape)]
        return reduce_over(lowering, kind, shape, [self.x.shape[dim] for dim in self.dims], element)

    def finish(self, lowering: Lowering, out: Meta, parts: Sequence[Tensor], value: Callable[..., Expr]) -> Tensor:
        def element(at: At) -> Expr:
            if len(at) < len(self.x.shape):
                kept = iter(at)
                at = tuple(constant(0) if dim in self.dims else next(kept) for dim in range(len(self.x.shape)))
            return value(*(part[at] for part in parts))

        return lowering.define(out, element)


def _accumulated_as(dtype: torch.dtype) -> torch.dtype:
    return computed_as(dtype) if dtype.is_floating_point or dtype == torch.int64 else torch.int32


def _simple(
    kind: str, lowering: Lowering, out: Meta, x: Tensor, dims: Any = None, *_: Any, mean: bool = False
) -> Tensor:
    along = Along(x, None if isinstance(dims, torch.dtype) else dims)
    parts = along.reduce(lowering, kind, lambda value, _: (cast(cast(value, out.dtype), _accumulated_as(out.dtype)),))
    return along.finish(lowering, out, parts, lambda total: total / along.count if mean else total)


for _names, _kind in {
    "sum prims.sum": "sum",
    "prod": "prod",
    "amax max.default any": "max",
    "amin min.default all": "min",
}.items():
    rule(*_names.split())(functools.partial(_simple, _kind))
rule("mean")(functools.partial(_simple, "sum", mean=True))


def _arg(kind: str, lowering: Lowering, out: Meta | Sequence[Meta], x: Tensor, dim: int | None, _: bool) -> Any:
    node = lowering.node
    if node and node.op == kind[3:] and node.outputs[1] not in lowering.readers:  # nothing reads the indices
        return [_simple(kind[3:], lowering, out[0], x, dim)] * 2  # type: ignore[index]
    along = Along(x, dim)
    sizes = [x.shape[dim] for dim in along.dims]

    def state(value: Expr, within: At) -> State:
        number = sum((index * math.prod(sizes[dim + 1 :]) for dim, index in enumerate(within)), constant(0))
        return cast(value, _accumulated_as(value.dtype)), position(number)

    parts = along.reduce(lowering, kind, state)
    if isinstance(out, Meta):
        return along.finish(lowering, out, parts, lambda _, index: index)
    return [along.finish(lowering, meta, [part], lambda value: value) for meta, part in zip(out, parts)]


rule("argmax", "max.dim")(functools.partial(_arg, "argmax"))
rule("argmin", "min.dim")(functools.partial(_arg, "argmin"))


@rule("var.correction", "var_mean.correction")
def _variance(lowering: Lowering, out: Any, x: Tensor, dims: Any, correction: float | None, _: bool) -> Any:
    along = Along(x, dims)
    _, mean, squares = along.reduce(lowering, "moments", lambda value, _: (const(1, FLOAT), value, const(0, FLOAT)))  # type: ignore[assignment]
    lost = 1 if correction is None else correction
    freedom = op("maximum", const(along.count, FLOAT) - lost, 0) if varies(along.count) else max(along.count - lost, 0)
    variance = along.finish(
        lowering, out if isinstance(out, Meta) else out[0], [squares], lambda total: total / freedom
    )
    return (
        variance if isinstance(out, Meta) else [variance, along.finish(lowering, out[1], [mean], lambda value: value)]
    )


def _softmax_parts(lowering: Lowering, along: Along) -> list[Tensor]:
    return along.reduce(lowering, "softmax", lambda value, _: (cast(value, FLOAT), const(1, FLOAT)))


def _normalised(kind: str, lowering: Lowering, out: Meta, x: Tensor, dim: int, _: Any) -> Tensor:
    parts = _softmax_parts(lowering, Along(x, dim))

    def value(at: At) -> Expr:
        peak, total = (broadcast(part, at, FLOAT) for part in parts)
        if kind == "log":
            return x[at] - peak - op("log", total)
        scale = const(1, FLOAT) / total
        scale = op("where", op("eq", total, 0), 0.0, scale) if kind == "safe" else scale  # a row that is all masked
        return op("exp_of_difference", x[at], softmax_shift(peak)) * scale

    return lowering.define(out, value)


rule("_softmax")(functools.partial(_normalised, "plain"))
rule("_safe_softmax")(functools.partial(_normalised, "safe"))
rule("_log_softmax")(functools.partial(_normalised, "log"))


@rule("logsumexp")
def _logsumexp(lowering: Lowering, out: Meta, x: Tensor, dims: list[int], _: bool) -> Tensor:
    def value(peak: Expr, total: Expr) -> Expr:
        return op("where", op("eq", peak, math.inf), peak, peak + op("log", total))

    along = Along(x, dims)
    return along.finish(lowering, out, _softmax_parts(lowering, along), value)


@rule("segment_reduce")
def _segment_sum(lowering: Lowering, out: Meta, x: Tensor, kind: str, *options: Any) -> Tensor:
    _, _, offsets, dim, unchecked, initial = options
    if kind != "sum" or offsets is None or dim or not unchecked or initial:
        raise Unsupported("only sums between trusted offsets")

    def state(at: At, within: At) -> State:
        first, end = (cast(offsets[(at[0] + step,)], torch.int32) for step in (0, 1))
        used = op("lt", position(within[0]), end - first)
        place = op("minimum", first + op("where", used, position(within[0]), 0), x.shape[0] - 1)
        return (op("where", used, x[(Lookup(place, x.shape[0], False).index, *at[1:])], 0.0),)

    (total,) = reduce_over(lowering, "sum", out.shape, x.shape[:1], state)
    return lowering.define(out, lambda at: total[at])


def _scan(kind: str, lowering: Lowering, out: Meta, x: Tensor, dim: int, _: Any) -> Tensor:
    axes, dtype = axes_for(out.shape), _accumulated_as(out.dtype)
    if not axes or out.shape[dim] == 1:
        return lowering.define(out, lambda at: x[at])
    return lowering.define(out, lambda at: Scan(kind, axes[dim], cast(x[at], dtype)), axes)


rule("cumsum")(functools.partial(_scan, "sum"))
rule("cumprod")(functools.partial(_scan, "prod"))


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
    if ceil_mode or (not count_padding and any(per_dim(padding, rank))):
        raise Unsupported("windows of different sizes")
    total = _pool(lowering, "sum", out, x, rank, (kernel, stride, padding, 1))
    return lowering.define(out, lambda at: total[at] / (divisor or math.prod(per_dim(kernel, rank))))


def _adaptive_pool(rank: int, lowering: Lowering, out: Meta, x: Tensor, _: Any) -> Tensor:
    sizes = list(zip(x.shape[-rank:], out.shape[-rank:]))
    if any(size % count for size, count in sizes):
        raise Unsupported("windows of different sizes")
    return _average_pool(rank, lowering, out, x, [size // count for size, count in sizes], [], 0, False, True)


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d")(functools.partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_pool, _rank))
