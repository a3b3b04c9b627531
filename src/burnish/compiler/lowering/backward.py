"""Backward operators that PyTorch writes as scatters. Each element here gathers its own terms, and so they fuse."""

import functools
import itertools
import math
import operator
from typing import Any

import torch

from burnish.compiler.ir.expr import Expr, Tensor, cast, op, position
from burnish.compiler.ir.index import flatten
from burnish.compiler.lowering.context import DECOMPOSITIONS, Lowering, Unsupported, rule
from burnish.compiler.lowering.movement import At, padded
from burnish.compiler.lowering.pooling import per_dim
from burnish.problem.tensors import Meta

MAX_WINDOWS = 9
"""That one element may lie in."""
MEAN = 1


def _nll_loss_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    if x.dim() != 2:
        return NotImplemented
    share = (gradient / total_weight if reduction == MEAN else gradient).reshape(-1, 1)
    chosen = (torch.arange(x.shape[1], device=x.device) == target[:, None]) & (target != ignore_index)[:, None]
    return torch.where(chosen, -share if weight is None else -share * weight, 0.0)


def _softmax_backward(gradient: torch.Tensor, result: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    """PyTorch's decomposition multiplies this out, and so has NaN where its own kernel for the CPU has an infinity."""
    return (result * (gradient - (gradient * result).sum(dim, keepdim=True))).to(dtype)


DECOMPOSITIONS.update(nll_loss_backward=_nll_loss_backward, _softmax_backward_data=_softmax_backward)


def _max_pool_backward(rank: int, lowering: Lowering, out: Meta, gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    size, stride, padding, dilation, _, indices = options
    size, stride, padding, dilation = (per_dim(values, rank) for values in (size, stride or size, padding, dilation))
    counts = [math.ceil((gap * (taps - 1) + 1) / step) for taps, step, gap in zip(size, stride, dilation)]
    if math.prod(counts) > MAX_WINDOWS:
        raise Unsupported("an element lies in many windows")

    def value(at: At) -> Expr:
        own = cast(position(flatten(at[-rank:], out.shape[-rank:])), torch.int64)
        last = [(index + pad) // step for index, pad, step in zip(at[-rank:], padding, stride)]
        places = ((*at[:-rank], *map(operator.sub, last, back)) for back in itertools.product(*map(range, counts)))
        terms = (op("where", op("eq", padded(indices, w, 0), own), padded(gradient, w, 0.0), 0.0) for w in places)
        return functools.reduce(operator.add, terms)

    return lowering.define(out, value)


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
