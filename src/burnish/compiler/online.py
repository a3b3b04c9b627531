"""Making one pass of a softmax and the sums that it weights.

sum(exp(x - max x) f) need not wait for the maximum. It is taken against the largest value so far, and rescaled whenever
that grows. Factors that do not vary along the sum, such as one over the softmax's total, move outside it.
"""

import functools
from collections.abc import Container, Iterator, Sequence

from burnish.compiler.ir.expr import FLOAT, ROUNDINGS, Expr, Held, Op, Reduce, const, find, op, rewriter
from burnish.compiler.ir.index import Axis
from burnish.compiler.ir.reductions import in_simple_kinds, softmax_shift
from burnish.compiler.streams import factors_of

_PRECISIONS = (*ROUNDINGS.values(), "to_tf32")


def so_far(peak: Reduce) -> Held:
    """Within a sum's terms, the part of the maximum that has been seen."""
    return Held(peak, FLOAT, peak.axes)


def peak_of(reduce: Reduce) -> Reduce | None:
    """The maximum that the sum is relative to, if it is online."""
    tokens = (held.token for held in find(Held, *reduce.state))
    return next(
        (
            token
            for token in tokens
            if isinstance(token, Reduce) and token.over == reduce.over and _is_own(reduce, token)
        ),
        None,
    )


def _is_own(reduce: Reduce, peak: Reduce) -> bool:
    weight = op("exp_of_difference", peak.state[0], softmax_shift(so_far(peak)))
    return reduce.kind == "sum" and (weight, 1) in _factors(reduce.state[0])


def in_one_pass(roots: Sequence[Expr], row: Axis, streamed: Container[Axis]) -> list[Expr]:
    def leaf(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or node.over[0] not in streamed:
            return node
        if node.kind == "softmax":
            return leaf(in_simple_kinds(node, None)[node.part])
        return _early(node, row) if node.kind == "sum" and node.dtype == FLOAT else node

    return list(map(rewriter({}, leaf), roots))


def _factors(value: Expr, power: int = 1) -> Iterator[tuple[Expr, int]]:
    if isinstance(value, Op) and value.name in ("mul", "div", *_PRECISIONS):
        for place, arg in enumerate(value.args):
            yield from _factors(arg, -power if place and value.name == "div" else power)
    else:
        yield value, power


def _product(factors: Sequence[tuple[Expr, int]], start: Expr) -> Expr:
    return functools.reduce(lambda a, b: a * b[0] if b[1] > 0 else a / b[0], factors, start)


def _early(reduce: Reduce, row: Axis) -> Expr:
    (k,) = reduce.over
    left, right = factors_of(reduce, row) or (reduce.state[0], None)

    def waits(value: Expr) -> bool:
        return any(inner.over == (k,) for inner in find(Reduce, value))

    if not waits(left):
        return reduce
    outside = [factor for factor in _factors(left) if k not in factor[0].axes and waits(factor[0])]
    within = [factor for factor in _factors(left) if factor not in outside]
    waiting = [factor for factor in within if waits(factor[0])]
    if len(waiting) == 1 and waiting[0][1] == 1 and (peak := _peak_in(waiting[0][0], k)):
        within[within.index(waiting[0])] = op("exp_of_difference", peak.state[0], softmax_shift(so_far(peak))), 1
    elif waiting:
        return reduce
    term = _product(within, const(1, FLOAT))
    if right is not None:
        term = (op(left.name, term) if isinstance(left, Op) and left.name in _PRECISIONS else term) * right
    return _product(outside, Reduce("sum", (k,), (term,), 0))


def _peak_in(weight: Expr, k: Axis) -> Reduce | None:
    """If the weight is exp(x - max x)."""
    if not isinstance(weight, Op) or weight.name not in ("exp", "exp_of_difference"):
        return None
    x = weight.args[0].children[0] if weight.name == "exp" and weight.args[0].children else weight.args[0]
    peak = Reduce("max", (k,), (x,), 0)
    return peak if weight in (op("exp", x - peak), op("exp_of_difference", x, softmax_shift(peak))) else None
