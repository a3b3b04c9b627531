"""Library attention, in operators that the compiler takes."""

import math

import torch

from burnish.compiler.lowering.context import DECOMPOSITIONS, Unsupported

MAX_HEAD = 256
"""With wider heads the scores are stored, and so must take little more room than the queries."""


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """PyTorch's own decomposition takes the products in fp32."""
    if dropout_p or (max(query.shape[-1], value.shape[-1]) > MAX_HEAD and key.shape[-2] > 2 * query.shape[-1]):
        raise Unsupported("attention with dropout, or with very wide heads and many keys")
    if enable_gqa:
        key, value = (heads.repeat_interleave(query.shape[-3] // heads.shape[-3], -3) for heads in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    exact = query.dtype == torch.bfloat16 and math.frexp(scale)[0] == 0.5  # and then cheaper on the queries
    scores = (query * scale) @ key.mT if exact else query @ key.mT * scale
    if is_causal:
        rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(rows[:, None] < columns, -math.inf)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    scores = torch.where(attn_mask, scores, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return torch.ops.aten._safe_softmax(scores, -1) @ value


DECOMPOSITIONS["scaled_dot_product_attention"] = _attention
