"""Concatenations whose pieces are written in place."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from subjects import Subject, launches
from torch import nn, randn

from burnish.graph import rewrites, source

pytestmark = pytest.mark.triton


class Branches(nn.Module):
    def __init__(self, after, widths=(8, 24), dim=1):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(8, width, size, padding=size // 2) for width, size in zip(widths, (1, 3)))
        self.after, self.dim = after, dim

    def forward(self, x):
        pieces = [layer(x).relu() for layer in self.layers]
        return self.after(torch.cat(pieces, self.dim), *pieces)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(8 * max(count, 1), 8, 3, padding=1) for count in range(4))

    def forward(self, x):
        features = [self.layers[0](x)]
        for layer in self.layers[1:]:
            features.append(layer(torch.cat(features, 1).tanh()))
        return torch.cat(features, 1)


def test_kernels_write_their_pieces_in_place_and_calls_have_theirs_copied():
    subject = Subject(Branches(lambda whole, *_: whole), randn(2, 8, 6, 10))
    assert subject.layout.joined and not subject.left_to_pytorch
    plan = subject.assert_right()
    assert "aten.cat" not in plan.source and not any("cat" in name for name in launches(plan))
    module, place = plan.load().region_0, torch.zeros(2, 32, 6, 10, device=subject.inputs[0].device)[:, :8]
    packed = plan.load().prepare(subject.tensors)["step_0"]
    assert module.run(packed, {"relu": place}, subject.inputs)[0] is place and place.any()
    key, compiler = next(iter(subject.compilers.items()))
    subject.assert_right(source.plan(subject.layout, {key: compiler.compile(next(compiler.starts())).candidate}, "one"))


def test_a_result_is_joined_in_the_layout_that_the_caller_gets():
    subject = Subject(Branches(lambda whole, *_: whole), randn(2, 8, 6, 10))
    subject.rewrite(rewrites.channels_last)
    assert len(subject.layout.regions) == 2
    for plan in (subject.assert_right(), source.plan(subject.layout, {}, "calls")):
        assert subject.run(plan)[0].is_contiguous()


def test_a_growing_concatenation_is_never_copied():
    subject = Subject(Dense(), randn(2, 8, 9))
    subject.rewrite(rewrites.REWRITES["extend_concatenation"])
    assert len(subject.layout.joined) == 3
    assert subject.assert_right().source.partition("def run(")[2].count("torch.empty") == 1


@pytest.mark.parametrize("join", [torch.hstack, lambda pieces: torch.concatenate(pieces, -3)])
def test_other_spellings(join):
    subject = Subject(Branches(lambda _, *pieces: join(pieces)), randn(2, 8, 3, 4))
    assert subject.layout.joined
    subject.assert_right()


def test_a_stack_of_many_pieces():
    subject = Subject(lambda x: torch.stack([(x * count).sin() for count in range(2, 12)], 1), randn(5, 12))
    assert not subject.left_to_pytorch
    subject.assert_right()


@pytest.mark.parametrize(
    "model",
    [
        Branches(lambda whole, first, _: (whole, first[1:])),
        Branches(lambda whole, first, _: whole.sum() + first.as_strided((5,), (70,))),
        Branches(lambda whole, *_: whole, widths=(8, 8), dim=3),
    ],
    ids=["a piece is returned", "strides are read", "misaligned"],
)
def test_some_must_be_copied(model):
    assert not Subject(model, randn(2, 8, 6, 10)).layout.joined


AFTER = [
    lambda whole, first, second: (whole * 2, F.max_pool2d(first, 2)),
    lambda whole, first, second: whole.mean((2, 3)) + second.flatten(1).cumsum(1)[:, -1:],
    lambda whole, first, second: (torch.cat([second, first], 1), whole.softmax(1)),
    lambda whole, first, second: (F.conv2d(whole, whole[:, :, :3, :3]), torch.fft.rfft(first.float()).real),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("BURNISH_TEST_PROGRAMS", "2"))))
def test_pieces_that_others_read_too_in_any_layout(seed):
    rng = random.Random(seed)
    dim, dtype = rng.choice([0, 1, 1, 2]), rng.choice([torch.float32, torch.bfloat16])
    model = Branches(AFTER[seed % len(AFTER)], (16, rng.choice([16, 48]) if dim == 1 else 16), dim)
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x = randn(2, 8, rng.randint(3, 9), 8).to(dtype, memory_format=layout)
    subject = Subject(model.to(dtype), x)
    assert subject.layout.joined
    subject.assert_right(subject.first())
