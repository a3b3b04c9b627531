"""The IRs can say attention, convolution and a cache write, with nothing left to PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from subjects import Subject, launches
from torch import nn, randn

pytestmark = pytest.mark.triton


def test_attention():
    def attention(q, k, v):
        k, v = (t.repeat_interleave(2, dim=1) for t in (k, v))
        position = torch.arange(q.shape[2], device=q.device)
        scores = (q @ k.mT / 4).masked_fill(position[:, None] < position, -torch.inf)
        return scores.softmax(-1) @ v

    subject = Subject(attention, randn(2, 4, 37, 16), randn(2, 2, 37, 16), randn(2, 2, 37, 24))
    assert subject.left_to_pytorch == []
    subject.assert_right()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(5, 20, 3, stride=2, padding=1), (2, 5, 13, 11)),
        (lambda: nn.Conv1d(8, 6, 5, padding=4, dilation=2, groups=2), (3, 8, 30)),
        (lambda: nn.Conv3d(3, 17, (2, 3, 2), bias=False), (1, 3, 5, 6, 7)),
        (lambda: nn.Conv2d(6, 6, 3, padding=1, groups=6), (2, 6, 9, 9)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolution_with_its_activation(layer, shape, dtype):
    subject = Subject(nn.Sequential(layer(), nn.SiLU()).to(dtype), randn(shape).to(dtype))
    assert subject.left_to_pytorch == []
    assert len(launches(subject.assert_right())) == 1


class Caches(nn.Module):
    def __init__(self, peeks):
        super().__init__()
        self.project, self.peeks = nn.Linear(24, 64), peeks
        for name in ("keys", "values"):
            self.register_buffer(name, randn(2, 50, 16))

    def forward(self, x, position):
        key, value = self.project(x).view(1, 2, 2, 16).permute(1, 2, 0, 3)
        before = self.values[:, 7] * key.sum() if self.peeks else 0
        self.keys.index_copy_(1, position, key.roll(8, -1) * position.cos())
        self.values.index_copy_(1, position, value)
        return (self.keys * self.values).sum(1) + before


@pytest.mark.parametrize("peeks", [False, True])
def test_keys_and_values_are_written_by_one_kernel_unless_the_old_ones_are_read(peeks):
    subject = Subject(Caches(peeks), randn(1, 24), torch.tensor([7]))
    candidate = subject.assert_right()
    assert max(len(region.graph.written) for region in subject.layout.regions) == 2 - peeks
    assert peeks or len(launches(candidate)) == 3


def test_cache_write_touches_only_its_rows():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", randn(2, 50, 16))

        def forward(self, key, position):
            self.keys.index_copy_(1, position, F.normalize(key, dim=-1))
            return self.keys.sum(1)

    subject = Subject(Cache(), randn(2, 3, 16), torch.tensor([7, 41, 8]))
    assert subject.left_to_pytorch == []
    candidate = subject.assert_right()
    assert not any("torch.empty((2, 50, 16)" in text for text in candidate.modules.values())
