"""Recommendation: DLRM's dot products between features, and its top layers."""

import torch
from torch import nn

batch = 4096
tables = 26
rows = 20000
width = 64


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, width), nn.ReLU())
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(tables))
        self.top = nn.Sequential(nn.Linear(width + tables * (tables + 1) // 2, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, dense, sparse):
        x = self.bottom(dense)
        features = torch.stack([x, *(table(sparse[:, n]) for n, table in enumerate(self.tables))], 1)
        i, j = torch.tril_indices(tables + 1, tables + 1, -1, device=x.device)
        return self.top(torch.cat([x, (features @ features.mT)[:, i, j]], 1)).sigmoid()


def get_inputs():
    return [torch.randn(batch, 13), torch.randint(rows, (batch, tables))]
