"""Rules for reductions and scans."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from burnish.compiler.ir.expr import FLOAT, Expr, Reduce, Scan, Tensor, cast, computed_as, const, op, position
from burnish.compiler.ir.index import Axis, constant, unflatten
from burnish.compiler.ir.reductions import State, softmax_shift
from burnish.compiler.ir.stages import axes_for
from burnish.compiler.lowering.context import Lowering, broadcast, rule
from burnish.compiler.lowering.movement import At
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


def _scan(kind: str, lowering: Lowering, out: Meta, x: Tensor, dim: int, _: Any = None) -> Tensor:
    axes, dtype = axes_for(out.shape), _accumulated_as(out.dtype)
    if not axes or out.shape[dim] == 1:
        return lowering.define(out, lambda at: x[at])
    return lowering.define(out, lambda at: Scan(kind, axes[dim], cast(x[at], dtype)), axes)


rule("cumsum")(functools.partial(_scan, "sum"))
rule("cumprod")(functools.partial(_scan, "prod"))
rule("logcumsumexp")(functools.partial(_scan, "logsum"))
