"""Rules for operators that compare a row's elements with each other.

An element's key holds its rank among all floats, above its position. So no two keys are equal, the first of two equal
elements comes first, and both are read back from the key.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from burnish.compiler.ir.expr import Expr, Scan, Tensor, cast, const, op, position
from burnish.compiler.ir.index import Index, Lookup, constant
from burnish.compiler.ir.reductions import identity
from burnish.compiler.ir.stages import axes_for
from burnish.compiler.lowering.context import Lowering, Unsupported, broadcast, rule
from burnish.compiler.lowering.movement import At, replaced
from burnish.compiler.lowering.reducing import Along, reduce_over
from burnish.problem.sizes import varies
from burnish.problem.tensors import Meta

KEY = torch.int64
MAX_PICKED = 16
"""So many are picked one after another. For more, the row is sorted."""
MAX_SORTED = 1024


def _key(value: Expr, place: Index, descending: bool = False) -> Expr:
    rank = op("rank_of", value)
    return op("shift_left", cast(op("not", rank) if descending else rank, KEY), 32) | cast(position(place), KEY)


def _value(key: Expr, descending: bool = False) -> Expr:
    rank = cast(op("shift_right", key, 32), torch.int32)
    return op("ranked", op("not", rank) if descending else rank)


def _place(key: Expr) -> Expr:
    return key & (2**31 - 1)


def _check(x: Tensor, dim: int) -> None:
    if not x.meta.dtype.is_floating_point or not x.shape or not 1 < x.shape[dim] < 2**31:
        raise Unsupported("only rows of floats are ordered")


def _in_order(lowering: Lowering, x: Tensor, dim: int, count: int, descending: bool) -> Callable[[At], Expr]:
    """The first `count` keys along `dim`."""
    _check(x, dim)
    if varies(count) or count > MAX_PICKED:
        if x.shape[dim] > MAX_SORTED:
            raise Unsupported("a row that is too long for one program to sort")
        axes = axes_for(x.shape)
        keys = lowering.define(
            Meta.dense(x.shape, KEY), lambda at: Scan("sort", axes[dim], _key(x[at], at[dim], descending)), axes
        )
        return keys.__getitem__
    picked: list[Tensor] = []

    def remaining(at: At, within: At) -> tuple[Expr]:
        key = _key(x[replaced(at, dim, within[0])], within[0], descending)
        return (op("where", op("gt", key, picked[-1][at]), key, identity("min", KEY)) if picked else key,)

    shape = [1 if own == dim % len(x.shape) else size for own, size in enumerate(x.shape)]
    for _ in range(count):
        picked += reduce_over(lowering, "min", shape, [x.shape[dim]], remaining)

    def element(at: At) -> Expr:
        found, *earlier = (own[replaced(at, dim, constant(0))] for own in reversed(picked))
        for number, key in enumerate(earlier):
            found = op("where", op("eq", position(at[dim]), count - 2 - number), key, found)  # type: ignore[assignment]
        return found

    return element


def _unpacked(lowering: Lowering, out: Sequence[Meta], keys: Callable[[At], Expr], descending: bool) -> list[Tensor]:
    values, places = out
    return [
        lowering.define(values, lambda at: _value(keys(at), descending)),
        lowering.define(places, lambda at: _place(keys(at))),
    ]


@rule("topk")
def _topk(lowering: Lowering, out: list[Meta], x: Tensor, count: int, dim: int, largest: bool, _: bool) -> list[Tensor]:
    return _unpacked(lowering, out, _in_order(lowering, x, dim, count, largest), largest)


@rule("sort.default", "sort.stable")
def _sort(lowering: Lowering, out: list[Meta], x: Tensor, *options: Any) -> list[Tensor]:
    dim, descending = options[-2:]
    _check(x, dim)
    return _unpacked(lowering, out, _in_order(lowering, x, dim, x.shape[dim], descending), descending)


def _kth(lowering: Lowering, x: Tensor, dim: int, k: int) -> Tensor:
    """Its key, with the dimension kept."""
    keys, shape = _in_order(lowering, x, dim, k, False), [*x.shape]
    shape[dim] = 1
    return lowering.define(Meta.dense((*shape,), KEY), lambda at: keys(replaced(at, dim, constant(k - 1))))


def _chosen(lowering: Lowering, out: list[Meta], along: Along, keys: list[Tensor], choose: Any) -> list[Tensor]:
    values = along.finish(lowering, out[0], keys, lambda *own: _value(choose(*own)))
    return [values, along.finish(lowering, out[1], keys, lambda *own: _place(choose(*own)))]


@rule("kthvalue")
def _kthvalue(lowering: Lowering, out: list[Meta], x: Tensor, k: int, dim: int, _: bool) -> list[Tensor]:
    return _chosen(lowering, out, Along(x, dim), [_kth(lowering, x, dim, k)], lambda key: key)


@rule("median.dim")
def _median(lowering: Lowering, out: list[Meta], x: Tensor, dim: int, _: bool) -> list[Tensor]:
    """The lower of the middle two; or a NaN, which is the largest if there is one."""
    _check(x, dim)
    along = Along(x, dim)
    last = along.reduce(lowering, "max", lambda value, within: (_key(value, within[0]),))

    def choose(middle: Expr, last: Expr) -> Expr:
        return op("where", op("ne", _value(last), _value(last)), last, middle)

    return _chosen(lowering, out, along, [_kth(lowering, x, dim, (x.shape[dim] + 1) // 2), *last], choose)


def _running_best(sign: int, lowering: Lowering, out: list[Meta], x: Tensor, dim: int) -> list[Tensor]:
    """The last of equal elements counts."""
    _check(x, dim)
    axes, again = axes_for(x.shape), axes_for(x.shape)
    kind = "max" if sign > 0 else "min"
    values = lowering.define(out[0], lambda at: Scan(kind, axes[dim], x[at]), axes)
    keys = lowering.define(out[1], lambda at: Scan("max", again[dim], _key(x[at] * sign, at[dim])), again)
    return [values, lowering.define(out[1], lambda at: _place(keys[at]))]


rule("cummax")(functools.partial(_running_best, 1))
rule("cummin")(functools.partial(_running_best, -1))


@rule("searchsorted.Tensor")
def _search(lowering: Lowering, out: Meta, sequence: Tensor, x: Tensor, *options: Any) -> Tensor:
    """The same halving as PyTorch's, so that a sequence which is not sorted gives the same too."""
    _, right, side, sorter = options
    length, dtype = sequence.shape[-1], torch.promote_types(sequence.meta.dtype, x.meta.dtype)
    if sorter or varies(length) or not x.shape or (dtype.is_floating_point and sequence.meta.dtype != x.meta.dtype):
        raise Unsupported("a search through a sorter, in a sequence of varying length, or for another dtype")

    def value(at: At) -> Expr:
        start: Expr = const(0, torch.int32)
        end: Expr = const(length, torch.int32)
        for _ in range(length.bit_length()):
            middle = op("shift_right", start + end, 1)
            probe = Lookup(op("minimum", middle, length - 1), length, False).index
            seen = broadcast(sequence, (*at[:-1], probe), dtype)
            stops = op("gt" if right or side == "right" else "ge", seen, cast(x[at], dtype)) | op("ge", start, end)
            start, end = op("where", stops, start, middle + 1), op("where", stops, middle, end)
        return start

    return lowering.define(out, value)
