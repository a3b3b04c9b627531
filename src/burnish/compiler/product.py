"""Recognising a contraction: a sum over a product, in which each factor has axes of its own."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from burnish.compiler.ir.expr import FLOAT, ROUNDINGS, Expr, Load, Op, Position, Reduce, const, rewrite, walk
from burnish.compiler.ir.index import Axis, Digit, Index, flatten, unflatten
from burnish.compiler.ir.stages import Stage

MIN_DEPTH = 10
"""Shorter sums are unrolled."""
LOW_SCALE = 2048.0
"""Of the low half of an fp32 value that is split into two fp16 ones."""


@dataclass(frozen=True)
class Pixels:
    """One of the stage's axes that make up N. With a period, N takes only `axis // period`, and M takes the rest."""

    axis: Axis
    period: int

    @property
    def cells(self) -> int:
        return math.ceil(self.axis.extent / self.period)


@dataclass(frozen=True)
class Estimate:
    """See `expr.estimated`."""

    exact: Expr
    used: Expr
    unscale: Expr
    floor: Expr

    @property
    def is_floored(self) -> bool:
        return self.floor is not const(0, FLOAT)


@dataclass(frozen=True)
class Product:
    """`total[batch, m, n] = sum over k of left[batch, m, k] * right[batch, n, k]`, within one stage."""

    stage: Stage
    batch: Axis
    m: Axis  # the phases of `pixels`, and then the left factor's own axes
    n: Axis
    k: Axis
    left: Expr
    right: Expr
    dtype: torch.dtype  # the narrowest that holds both factors
    tf32: bool  # whether they may be rounded to TF32
    at: tuple[Index, ...]  # the stage's own indices
    pixels: tuple[Pixels, ...]  # before any swap
    estimate: Estimate | None
    rows: int  # the length of the innermost axis in M, before any swap
    positions: Mapping[Axis, Index]  # batch, M and N, in the stage's axes

    def swapped(self) -> "Product":
        return replace(self, m=self.n, n=self.m, left=self.right, right=self.left)

    @property
    def phases(self) -> int:
        return math.prod(pixels.period for pixels in self.pixels)

    def finished(self, total: Expr, at: tuple[Index, ...]) -> Expr:
        """The stage's value at its indices `at`, given the sum."""
        axes = dict(zip(self.stage.axes, at))
        return rewrite(self.stage.value, axes, lambda node: total if isinstance(node, Reduce) else node)


def digits_in(root: Expr) -> Iterator[Digit]:
    """Those of every index in it, and those within them."""

    def within(index: Index) -> Iterator[Digit]:
        for atom, _ in index.terms:
            if isinstance(atom, Digit):
                yield atom
                yield from within(atom.base)

    for node in walk([root]):
        for index in node.indices if isinstance(node, Load) else [node.index] if isinstance(node, Position) else ():
            yield from within(index)


@functools.lru_cache(1024)
def as_product(stage: Stage) -> Product | None:
    """Which factor uses an axis makes it M, N or batch. With no M or no N, the stage is a plain reduction."""
    total = stage.reduction
    if not isinstance(total, Reduce) or total.kind != "sum" or total.dtype != FLOAT or total.extent < MIN_DEPTH:
        return None
    (k,), (term,) = total.over, total.state
    term, *rest = term.args if isinstance(term, Op) and term.name == "estimated" else (term,)
    if not isinstance(term, Op) or term.name != "mul" or not all(k in factor.axes for factor in term.args):
        return None
    roles: dict[str, list[Axis]] = {"batch": [], "m": [], "n": []}
    phases, pixels, apart = [], [], {}
    factors = term.args
    for axis in stage.axes:
        if found := _in_cells(axis, *factors):
            cell, phase = found
            apart[axis] = cell.index * phase.extent + phase.index
            roles["n"].append(cell)
            phases.append(phase)
            pixels.append(Pixels(axis, phase.extent))
            continue
        left, right = (axis in factor.axes for factor in factors)
        if left and right and (found := _in_groups(axis, *factors)):
            group, own = found
            apart[axis] = group.index * own.extent + own.index
            roles["batch"].append(group)
            roles["m"].append(own)
            continue
        roles["batch" if left == right else "m" if left else "n"].append(axis)
        pixels += [Pixels(axis, 1)] * (right and not left)
    roles["m"][:0] = phases
    if not roles["m"] or not roles["n"]:
        return None
    flat = {role: Axis(role, math.prod(axis.extent for axis in axes)) for role, axes in roles.items()}
    mapping: dict[Axis, Index] = {}
    for role, axes in roles.items():
        mapping.update(zip(axes, unflatten(flat[role].index, [axis.extent for axis in axes])))
    mapping |= {axis: index.substituted(mapping) for axis, index in apart.items()}
    factors = tuple(rewrite(factor, mapping) for factor in factors)
    (left_dtype, left_value), (right_dtype, right_value) = map(precision_of, factors)
    dtype = left_dtype if left_dtype == right_dtype else FLOAT
    values = (left_value, right_value) if left_dtype == right_dtype else factors
    tf32 = all(isinstance(factor, Op) and factor.name == "to_tf32" for factor in factors)
    at = tuple(axis.index.substituted(mapping) for axis in stage.axes)
    estimate = Estimate(*(rewrite(part, mapping) for part in rest)) if rest else None
    (batch, m, n), (left_value, right_value) = flat.values(), values
    whole = {
        part: axis.index // scale % part.extent
        for axis, index in apart.items()
        for part, scale in index.terms
        if isinstance(part, Axis)
    }
    positions = {
        flat[role]: flatten([whole.get(axis, axis.index) for axis in axes], [axis.extent for axis in axes])
        for role, axes in roles.items()
    }
    rows = roles["m"][-1].extent
    return Product(
        stage, batch, m, n, k, left_value, right_value, dtype, tf32, at, tuple(pixels), estimate, rows, positions
    )


def _cuts(axis: Axis, left: Expr, right: Expr) -> Iterator[tuple[Axis, Axis, list[frozenset[Axis]]]]:
    """For each way in which the right factor divides the axis: the quotient, the remainder, and each factor's axes."""
    for divisor in sorted({d.divisor for d in digits_in(right) if d.base.atom is axis and d.divisor > 1}):
        outer, inner = Axis("outer", math.ceil(axis.extent / divisor)), Axis("inner", divisor)
        cut = {axis: outer.index * divisor + inner.index}
        yield outer, inner, [rewrite(factor, cut).axes for factor in (left, right)]


def _in_cells(axis: Axis, left: Expr, right: Expr) -> tuple[Axis, Axis] | None:
    """If the right factor takes only a quotient of the axis and the left only its remainder, as with phases."""
    cuts = _cuts(axis, left, right) if axis in left.axes else ()
    return next(((outer, inner) for outer, inner, (a, b) in cuts if outer not in a and inner not in b), None)


def _in_groups(axis: Axis, left: Expr, right: Expr) -> tuple[Axis, Axis] | None:
    """If runs of the axis share the right factor, as a group's outputs share their channels."""
    cuts = _cuts(axis, left, right)
    return next(((o, i) for o, i, (_, b) in cuts if i not in b and o.extent * i.extent == axis.extent), None)


def precision_of(factor: Expr) -> tuple[torch.dtype, Expr]:
    """The dtype that a factor is known to fit, and the factor without the rounding that says so."""
    if isinstance(factor, Op) and factor.name == "to_tf32":
        return FLOAT, factor.args[0]
    for dtype, name in ROUNDINGS.items():
        if isinstance(factor, Op) and factor.name == name:
            return dtype, factor.args[0]
        if isinstance(factor, Load) and factor.tensor.meta.dtype == dtype:
            return dtype, factor
    return FLOAT, factor
