"""The table of reductions.

A reduction merges states, and a single element is a state too. So one formula serves to collapse a tile, to carry a
state along a loop, to merge the partial results of several programs, and to unroll a short axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from burnish.compiler.ir.expr import Const, Expr, Reduce, const, op
from burnish.problem.sizes import varies

State = tuple[Expr, ...]
Over = Callable[[str, Callable[..., Expr]], Expr]
"""`over("sum", f)` is the sum of `f(*state)` over all the states being merged."""

COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "logsum": "logaddexp"}
"""The simple kinds, which kernels do directly and the others are written in."""


def identity(kind: str, dtype: torch.dtype) -> Const:
    if kind in ("sum", "prod"):
        return const(kind == "prod", dtype)
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return const(low if kind in ("max", "logsum") else high, dtype)


def softmax_shift(peak: Expr) -> Expr:
    """What to subtract before exponentiating. While every value so far is -inf, that must not give NaN."""
    return op("where", op("eq", peak, -math.inf), 0.0, peak)


def _softmax(over: Over) -> State:
    """State: the largest value, and the sum of exp(value - largest)."""
    peak = over("max", lambda value, _: value)
    return peak, over("sum", lambda value, total: total * op("exp_of_difference", value, softmax_shift(peak)))


def _moments(over: Over) -> State:
    """State: the count, the mean, and the sum of squared deviations. Nothing cancels, however large the mean."""
    count = over("sum", lambda n, *_: n)
    divisor = count if isinstance(count, Const) else op("maximum", count, 1.0)
    mean = over("sum", lambda n, centre, _: n * centre) / divisor
    return count, mean, over("sum", lambda n, centre, squares: squares + n * ((centre - mean) * (centre - mean)))


def _arg(kind: str, over: Over) -> State:
    """State: the best value, and the first index that has it. NaN beats everything, as in PyTorch."""
    best = over(kind, lambda value, _: value)

    def candidate(value: Expr, index: Expr) -> Expr:
        matches = (
            op("eq", value, best) | op("ne", value, value) if value.dtype.is_floating_point else op("eq", value, best)
        )
        return op("where", matches, index, identity("min", index.dtype))

    return best, over("min", candidate)


def _arg_in_order(kind: str, earlier: State, later: State) -> State:
    """The same in half the instructions, when every index in `later` is the larger."""
    best = op(COMBINERS[kind], earlier[0], later[0])
    improves = op("ne", best, earlier[0]) & op("eq", earlier[0], earlier[0])
    return best, op("where", improves, later[1], earlier[1])


@dataclass(frozen=True)
class Reduction:
    names: tuple[str, ...]
    empty: tuple[str, ...]  # for each part, the simple kind whose identity it starts from
    merge: Callable[[Over], State]
    step: Callable[[State, State], State] | None = None


def _simple(kind: str, name: str) -> Reduction:
    return Reduction((name,), (kind,), lambda over: (over(kind, lambda value: value),))


REDUCTIONS = {
    "sum": _simple("sum", "total"),
    "prod": _simple("prod", "product"),
    "max": _simple("max", "largest"),
    "min": _simple("min", "smallest"),
    "logsum": _simple("logsum", "total"),
    "softmax": Reduction(("peak", "total"), ("max", "sum"), _softmax),
    "moments": Reduction(("count", "mean", "squares"), ("sum", "sum", "sum"), _moments),
    **{
        f"arg{kind}": Reduction(
            ("best", "best_at"), (kind, "sum"), functools.partial(_arg, kind), functools.partial(_arg_in_order, kind)
        )
        for kind in ("max", "min")
    },
}


def empty_state(reduce: Reduce) -> tuple[Const, ...]:
    return tuple(identity(kind, part.dtype) for kind, part in zip(REDUCTIONS[reduce.kind].empty, reduce.state))


def merged(kind: str, states: Sequence[State]) -> State:
    """Merge states that are written out one by one, in order."""
    reduction = REDUCTIONS[kind]
    if reduction.step:
        return functools.reduce(reduction.step, states)

    def over(simple: str, function: Callable[..., Expr]) -> Expr:
        values = [function(*state) for state in states]
        if simple == "sum" and all(isinstance(value, Const) for value in values):
            return const(sum(value.value for value in values), values[0].dtype)  # type: ignore[attr-defined]
        return functools.reduce(functools.partial(op, COMBINERS[simple]), values)

    return reduction.merge(over)


def in_simple_kinds(reduce: Reduce, count: int | None) -> State:
    """All the parts of `reduce`. `count` is the number of elements, where that is known."""

    def over(simple: str, function: Callable[..., Expr]) -> Expr:
        value = function(*reduce.state)
        if simple == "sum" and isinstance(value, Const) and count is not None:
            return const(count, value.dtype) * value if varies(count) else const(value.value * count, value.dtype)
        return Reduce(simple, reduce.over, (value,), 0)

    return REDUCTIONS[reduce.kind].merge(over)
