"""Causal attention with slopes and a sink for each head, spelled with einsum and exp."""

import torch
from torch import nn

batch = 3
heads = 10
length = 2050
size = 80
dtype = torch.float16


class Model(nn.Module):
    def forward(self, q, k, v, sink):
        place = torch.arange(length, device=q.device)
        behind = place[:, None] - place
        slope = 2.0 ** -torch.arange(1, heads + 1, device=q.device)[:, None, None]
        scores = torch.einsum("bihd,bjhd->bhij", q, k).float() / size**0.5 - slope * behind
        scores = torch.where(behind >= 0, scores, float("-inf"))
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak).exp()
        weights = weights / (weights.sum(-1, keepdim=True) + (sink[:, None, None] - peak).exp())
        return torch.einsum("bhij,bjhd->bihd", weights.to(v.dtype), v)


def get_inputs():
    return [*(torch.randn(batch, length, heads, size, dtype=dtype) for _ in range(3)), torch.randn(heads)]
