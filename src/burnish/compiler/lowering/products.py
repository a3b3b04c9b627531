"""Rules for matrix products. `linear`, `matmul` and `einsum` decompose into these and views."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from burnish.compiler.ir.expr import FLOAT, Expr, Reduce, Tensor, op, rounded
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.lowering.context import Lowering, Unsupported, broadcast, rule
from burnish.compiler.lowering.movement import At
from burnish.compiler.lowering.reducing import Along
from burnish.problem.tensors import Meta


def term(out: Meta, tf32: bool, *factors: Expr) -> Expr:
    """Each factor is marked with the precision that the tensor cores may take it in."""
    if not out.dtype.is_floating_point:
        raise Unsupported("a product of integers")
    left, right = (op("to_tf32", x) if tf32 and out.dtype == FLOAT else rounded(x, out.dtype) for x in factors)
    return left * right


def contract(out: Meta, extent: int, tf32: bool, factors: Callable[[Index], tuple[Expr, Expr]]) -> Expr:
    k = Axis("k", extent)
    return Reduce("sum", (k,), (term(out, tf32, *factors(k.index)),), 0)


@rule("addmm.default", "baddbmm.default")
def _add_product(
    lowering: Lowering, out: Meta, bias: Tensor | None, a: Tensor, b: Tensor, beta: Any, alpha: Any
) -> Tensor:
    def value(at: At) -> Expr:
        *batch, m, n = at
        product = contract(out, a.shape[-1], lowering.tf32_products, lambda k: (a[(*batch, m, k)], b[(*batch, k, n)]))
        return product * alpha + broadcast(bias, at, FLOAT) * beta if beta else product * alpha

    return lowering.define(out, value)


@rule("mm.default", "bmm.default")
def _product(lowering: Lowering, out: Meta, a: Tensor, b: Tensor) -> Tensor:
    return _add_product(lowering, out, None, a, b, 0, 1)


def _by_differences(p: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@rule("cdist")
def _distances(lowering: Lowering, out: Meta, x: Tensor, y: Tensor, p: float, mode: int | None) -> Tensor:
    """|x - y|² = |x|² + |y|² - 2 x·y, wherever PyTorch itself uses that form, which cancels for close points."""
    by_product = mode == 1 or (not mode and max(x.shape[-2], y.shape[-2]) > 25)
    if p != 2 or not by_product:
        return lowering.apply(functools.partial(_by_differences, p), x, y)

    def squares(points: Tensor) -> Tensor:
        return Along(points, -1).reduce(lowering, "sum", lambda value, _: (value * value,))[0]

    def dots(at: At) -> Expr:
        def factors(k: Index) -> tuple[Expr, Expr]:
            return broadcast(x, (*at[:-1], k), FLOAT), broadcast(y, (*at[:-2], at[-1], k), FLOAT)

        return contract(out, x.shape[-1], lowering.tf32_products, factors)

    xx, yy, xy = squares(x), squares(y), lowering.define(Meta.dense(out.shape, FLOAT), dots)

    def value(at: At) -> Expr:
        lengths = broadcast(xx, at, FLOAT) + broadcast(yy, (*at[:-2], at[-1], at[-2]), FLOAT)
        return op("sqrt", op("maximum", lengths - 2 * xy[at], 0.0))

    return lowering.define(out, value)
