"""Vision: each anchor's best generalised overlap with the boxes of its image."""

import torch
from torch import nn

batch = 8
anchors = 22743
boxes = 60


class Model(nn.Module):
    def forward(self, first, second):
        a, b = (torch.cat([box[..., :2], box[..., :2] + box[..., 2:].exp()], -1) for box in (first, second))
        a, b = a[:, :, None], b[:, None]
        shared = (torch.min(a[..., 2:], b[..., 2:]) - torch.max(a[..., :2], b[..., :2])).clamp(min=0).prod(-1)
        hull = (torch.max(a[..., 2:], b[..., 2:]) - torch.min(a[..., :2], b[..., :2])).prod(-1)
        union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
        return (shared / union - (hull - union) / hull).amax(-1)


def get_inputs():
    return [torch.rand(batch, anchors, 4), torch.rand(batch, boxes, 4)]
