"""Recommendation: documents ranked by each query token's best match."""

import torch
import torch.nn.functional as F
from torch import nn

documents = 1000
tokens = 180
query = 32
width = 128


class Model(nn.Module):
    def forward(self, q, d):
        return torch.einsum("qc,ntc->nqt", F.normalize(q, dim=-1), F.normalize(d, dim=-1)).max(-1).values.sum(-1)


def get_inputs():
    return [
        torch.randn(query, width, dtype=torch.float16),
        torch.randn(documents, tokens, width, dtype=torch.float16),
    ]
