"""Recommendation: a user's history, weighed by its likeness to an item."""

import torch
from torch import nn

batch = 2048
history = 100
items = 100000
width = 36


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(items, width)
        self.score = nn.Sequential(
            nn.Linear(4 * width, 80), nn.Sigmoid(), nn.Linear(80, 40), nn.Sigmoid(), nn.Linear(40, 1)
        )

    def forward(self, item, seen, lengths):
        keys = self.items(seen)
        query = self.items(item)[:, None].expand_as(keys)
        scores = self.score(torch.cat([query, keys, query - keys, query * keys], -1)).squeeze(-1)
        hidden = torch.arange(history, device=seen.device) >= lengths[:, None]
        return torch.bmm(scores.masked_fill(hidden, -1e9).softmax(-1)[:, None], keys).squeeze(1)


def get_inputs():
    return [
        torch.randint(items, (batch,)),
        torch.randint(items, (batch, history)),
        torch.randint(1, history + 1, (batch,)),
    ]
