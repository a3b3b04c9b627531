"""Where values are known to be zero, or of no account, from their indices alone. Kernels skip such tiles."""

import functools
import math
from collections.abc import Mapping, Sequence

import torch

from burnish.compiler.ir.expr import ROUNDINGS, Const, Expr, Op, Position, Reduce, cast, const, op, position, walk
from burnish.compiler.ir.index import Axis, Digit, Index, constant

Ranges = Mapping[Axis, tuple[Index, Index]]
"""The first and the last value of some axes."""
Interval = tuple[Expr, Expr]

ALWAYS: Expr = const(True, torch.bool)
NEVER: Expr = const(False, torch.bool)
_KEEP_ZERO = ("cast", "neg", "abs", "to_tf32", *ROUNDINGS.values())


def nonzero_only_where(value: Expr) -> Expr:
    if isinstance(value, Const):
        return const(value.value != 0, torch.bool)
    if value.dtype == torch.bool:
        return value
    if not isinstance(value, Op):
        return ALWAYS
    if value.name == "where":
        return _chosen(value.args[0], *map(nonzero_only_where, value.args[1:]))
    if value.name in ("exp", "exp_of_difference"):
        return _above_minus_infinity_only_where(value.args[0])
    if value.name == "mul" or value.name in _KEEP_ZERO:
        return functools.reduce(Expr.__and__, map(nonzero_only_where, value.args))
    return ALWAYS


def _above_minus_infinity_only_where(value: Expr) -> Expr:
    if isinstance(value, Const):
        return const(value.value != -math.inf, torch.bool)
    if not isinstance(value, Op):
        return ALWAYS
    tests, last = map(_above_minus_infinity_only_where, value.args), value.args[-1]
    if value.name == "where":
        return _chosen(value.args[0], *list(tests)[1:])
    if value.name == "add":
        return functools.reduce(Expr.__and__, tests)
    scaled = value.name in ("mul", "div") and isinstance(last, Const) and last.value > 0
    return next(tests) if scaled or value.name in ("sub", *ROUNDINGS.values()) else ALWAYS


def counts_only_where(reduce: Reduce) -> Expr:
    """Elsewhere, an element leaves the reduction as it is."""
    test = {"sum": nonzero_only_where, "max": _above_minus_infinity_only_where}.get(reduce.kind)
    return test(reduce.state[0]) if test else ALWAYS


def matters_only_where(part: Expr, roots: Sequence[Expr]) -> Expr:
    """Elsewhere, no root depends on `part`."""
    found: dict[Expr, Expr] = {}
    for node in walk(roots):
        below = [found[child] for child in node.children]
        if isinstance(node, Op) and node.name == "where":
            below = [below[0], _chosen(node.args[0], *below[1:])]
        found[node] = ALWAYS if node is part else functools.reduce(Expr.__or__, below, NEVER)
    return functools.reduce(Expr.__or__, (found[root] for root in roots), NEVER)


def _chosen(test: Expr, first: Expr, second: Expr) -> Expr:
    return first if first is second else (test & first) | (op("not", test) & second)


def possibly(test: Expr, ranges: Ranges) -> Expr:
    """False only if the test is false throughout the ranges."""

    def indices(index: Index) -> tuple[Index, Index]:
        low = high = constant(index.constant)
        for atom, scale in index.terms:
            if isinstance(atom, Axis) and atom in ranges:
                ends = ranges[atom]
            elif not atom.axes & ranges.keys():
                ends = (Index(((atom, 1),), 0),) * 2
            elif isinstance(atom, Digit) and atom.modulus is None:
                first, last = indices(atom.base)
                ends = first // atom.divisor, last // atom.divisor
            else:
                ends = constant(atom.bounds[0]), constant(atom.bounds[1])
            low, high = low + ends[scale < 0] * scale, high + ends[scale > 0] * scale
        return low, high

    @functools.cache
    def bounds(node: Expr) -> Interval | None:
        if not node.axes & ranges.keys():
            return node, node
        if isinstance(node, Position):
            low, high = indices(node.index)
            return cast(position(low), node.dtype), cast(position(high), node.dtype)
        unknown = (NEVER, ALWAYS) if node.dtype == torch.bool else None
        args = [bounds(arg) for arg in node.args] if isinstance(node, Op) else [None]
        return (None not in args and _through(node, *args)) or unknown  # type: ignore[arg-type]

    return bounds(test)[1]  # type: ignore[index]


def _through(node: Op, a: Interval, *rest: Interval) -> Interval | None:
    """The bounds of an operation, given those of its arguments. False is below true."""
    name, b, last = node.name, rest[0] if rest else a, node.args[-1]
    positive = isinstance(last, Const) and last.value > 0
    if name in ROUNDINGS.values():
        return op(name, a[0]), op(name, a[1])
    if name == "cast" and node.dtype.itemsize >= min(last.dtype.itemsize, 4):
        return cast(a[0], node.dtype), cast(a[1], node.dtype)
    if (node.dtype == torch.bool and name in ("and", "or")) or name in ("add", "maximum", "minimum"):
        return op(name, a[0], b[0]), op(name, a[1], b[1])
    if name in ("mul", "div", "truncated_div") and positive:
        return op(name, a[0], last), op(name, a[1], last)
    if name in ("sub", "gt", "ge"):
        return op(name, a[0], b[1]), op(name, a[1], b[0])
    if name in ("lt", "le"):
        return op(name, a[1], b[0]), op(name, a[0], b[1])
    if name == "neg" or (name == "not" and node.dtype == torch.bool):
        return op(name, a[1]), op(name, a[0])
    if name == "abs":
        return op("maximum", op("maximum", a[0], op("neg", a[1])), 0), op("maximum", a[1], op("neg", a[0]))
    if name in ("eq", "ne") and last.dtype != torch.bool:
        equal = op("le", a[1], b[0]) & op("ge", a[0], b[1]), op("le", a[0], b[1]) & op("ge", a[1], b[0])
        return equal if name == "eq" else (op("not", equal[1]), op("not", equal[0]))
    if name == "where":  # its first argument is the test
        (must, may), (low, high), (other_low, other_high) = a, *rest
        either = ("and", "or") if node.dtype == torch.bool else ("minimum", "maximum")
        return (
            op("where", must, low, op("where", may, op(either[0], low, other_low), other_low)),
            op("where", must, high, op("where", may, op(either[1], high, other_high), other_high)),
        )
    return None
