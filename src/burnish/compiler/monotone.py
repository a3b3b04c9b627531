"""Taking a maximum or a minimum before the increasing functions that come ahead of it, which then have less to do."""

import math
from collections.abc import Iterator, Sequence

from burnish.compiler.ir.expr import FLOAT, ROUNDINGS, Const, Expr, Op, Reduce, const, find, op, rewriter, walk
from burnish.compiler.support import ALWAYS

_INCREASING = (
    "add",
    "maximum",
    "minimum",
    "tanh",
    "tanh_bfloat16",
    "sigmoid",
    "softplus",
    "exp",
    "erf",
    *ROUNDINGS.values(),
)


def extrema_first(source: Expr, results: Sequence[Expr]) -> Iterator[tuple[Reduce, Expr]]:
    """A reduction and its cheaper form, if the results see `source` only through it."""
    reduce = next(iter(find(Reduce, *results)), None)
    if reduce is not None and reduce.kind in ("max", "min"):
        without = rewriter({}, lambda node: const(0, node.dtype) if node is reduce else node)
        if source not in set(walk(map(without, results))):
            yield reduce, _taken_first(reduce, reduce.state[0], source)


def _taken_first(reduce: Reduce, value: Expr, source: Expr) -> Expr:
    args = value.args if isinstance(value, Op) and value is not source else ()
    varying = [place for place, arg in enumerate(args) if arg.axes & set(reduce.over)]
    if isinstance(value, Op) and len(varying) == 1 and _increases(value, varying[0]):
        return op(
            value.name, *(_taken_first(reduce, arg, source) if n in varying else arg for n, arg in enumerate(args))
        )
    return Reduce(reduce.kind, reduce.over, (value,), 0)


def maxima_first(value: Expr) -> Expr:
    """The same for maxima that are written out: max(f(a), f(b)) = f(max(a, b)), where a term may be padding."""
    if not isinstance(value, Op):
        return value
    args = tuple(map(maxima_first, value.args))
    return _maximum(*args) if value.name == "maximum" else Op(value.name, args, value.dtype)


def _maximum(first: Expr, second: Expr) -> Expr:
    (test, a), (other_test, b) = _unpadded(first), _unpadded(second)
    if isinstance(a, Op) and isinstance(b, Op) and a.name == b.name and ALWAYS in (test, other_test):
        places = [place for place, (x, y) in enumerate(zip(a.args, b.args)) if x is not y]
        if len(places) == 1 and _increases(a, place := places[0]) and a.args[place].dtype == FLOAT:
            inner = _maximum(*(op("where", own, x.args[place], -math.inf) for own, x in ((test, a), (other_test, b))))
            return op(a.name, *a.args[:place], inner, *a.args[place + 1 :])
    return op("maximum", first, second)


def _unpadded(value: Expr) -> tuple[Expr, Expr]:
    """Where it is no padding, and what it is there."""
    if isinstance(value, Op) and value.name == "where" and value.args[2] is const(-math.inf, FLOAT):
        return value.args[0], value.args[1]
    return ALWAYS, value


def _increases(node: Op, place: int) -> bool:
    if node.name == "mul" or (node.name == "div" and place == 0):
        return _is_positive(node.args[1 - place])
    return node.name in _INCREASING or (node.name == "sub" and place == 0)


def _is_positive(value: Expr) -> bool:
    if isinstance(value, Op):
        return value.name == "exact_inverse" or (value.name == "mul" and all(map(_is_positive, value.args)))
    return isinstance(value, Const) and value.value > 0
