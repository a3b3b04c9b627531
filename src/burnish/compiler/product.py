"""Recognising a contraction: a sum over a product, in which each factor has axes of its own."""

import math
from dataclasses import dataclass, replace

import torch

from burnish.compiler.ir.expr import FLOAT, ROUNDINGS, Expr, Load, Op, Reduce, Stage, rewrite
from burnish.compiler.ir.index import Axis, Index, unflatten

MIN_DEPTH = 10
"""Shorter sums are unrolled."""


@dataclass(frozen=True)
class Product:
    """`total[batch, m, n] = sum over k of left[batch, m, k] * right[batch, n, k]`, within one stage."""

    stage: Stage
    batch: Axis
    m: Axis
    n: Axis
    k: Axis
    left: Expr
    right: Expr
    dtype: torch.dtype  # the narrowest that holds both factors
    tf32: bool  # whether they may be rounded to TF32
    at: tuple[Index, ...]  # the stage's own indices
    pixels: tuple[int, ...]  # the sizes of the stage's axes that make up N, before any swap

    def swapped(self) -> "Product":
        return replace(self, m=self.n, n=self.m, left=self.right, right=self.left)

    def finished(self, total: Expr) -> Expr:
        """The stage's value, given the sum."""
        axes = dict(zip(self.stage.axes, self.at))
        return rewrite(self.stage.value, axes, lambda node: total if isinstance(node, Reduce) else node)


def as_product(stage: Stage) -> Product | None:
    """Which factor uses an axis makes it M, N or batch. With no M or no N, the stage is a plain reduction."""
    total = stage.reduction
    if not isinstance(total, Reduce) or total.kind != "sum" or total.dtype != FLOAT or total.extent < MIN_DEPTH:
        return None
    (k,), (term,) = total.over, total.state
    if not isinstance(term, Op) or term.name != "mul" or not all(k in factor.axes for factor in term.args):
        return None
    roles: dict[str, list[Axis]] = {"batch": [], "m": [], "n": []}
    for axis in stage.axes:
        left, right = (axis in factor.axes for factor in term.args)
        roles["batch" if left == right else "m" if left else "n"].append(axis)
    if not roles["m"] or not roles["n"]:
        return None
    flat = {role: Axis(role, math.prod(axis.extent for axis in axes)) for role, axes in roles.items()}
    mapping: dict[Axis, Index] = {}
    for role, axes in roles.items():
        mapping.update(zip(axes, unflatten(flat[role].index, [axis.extent for axis in axes])))
    (left_dtype, left_value), (right_dtype, right_value) = (_precision(rewrite(f, mapping)) for f in term.args)
    dtype = left_dtype if left_dtype == right_dtype else FLOAT
    if dtype == FLOAT and left_dtype != right_dtype:
        left_value, right_value = (rewrite(factor, mapping) for factor in term.args)
    tf32 = all(isinstance(factor, Op) and factor.name == "to_tf32" for factor in term.args)
    at = tuple(axis.index.substituted(mapping) for axis in stage.axes)
    return Product(
        stage,
        flat["batch"],
        flat["m"],
        flat["n"],
        k,
        left_value,
        right_value,
        dtype,
        tf32,
        at,
        tuple(a.extent for a in roles["n"]),
    )


def _precision(factor: Expr) -> tuple[torch.dtype, Expr]:
    """The dtype that a factor is known to fit, and the factor without the rounding that says so."""
    if isinstance(factor, Op) and factor.name == "to_tf32":
        return FLOAT, factor.args[0]
    for dtype, name in ROUNDINGS.items():
        if isinstance(factor, Op) and factor.name == name:
            return dtype, factor.args[0]
        if isinstance(factor, Load) and factor.tensor.meta.dtype == dtype:
            return dtype, factor
    return FLOAT, factor
