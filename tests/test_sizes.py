"""Kernels that take sizes at run time, against eager across their range."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from subjects import Subject, Then, every_opening
from torch import nn, randn
from torch.export import Dim

from burnish.graph import source
from burnish.judge.draws import EXAMPLE
from burnish.problem.sizes import Range, Size, least, most
from burnish.search.schedules import ScheduleProposer

pytestmark = pytest.mark.triton
BATCH, LENGTH = Dim("batch", max=3), Dim("length", max=70)
BOTH = {0: BATCH, 1: LENGTH}


@pytest.mark.parametrize("seed", range(20))
def test_arithmetic_on_sizes_is_that_of_integers(seed):
    choose, ranges = random.Random(seed).choice, (Range("size_a", 1, 9, 4), Range("size_b", 3, 40, 7))
    steps = [(choose("+-*") if choose((0, 1)) else choose(["//", "%"]), choose("ab348")) for _ in range(5)]
    text = "(" * 5 + "a" + "".join(f" {sign} {operand})" for sign, operand in steps)
    size = eval(text, {"a": ranges[0].size, "b": ranges[1].size})
    values = {(a, b): eval(text, {"a": a, "b": b}) for a in range(1, 10) for b in range(3, 41)}
    assert values == {(a, b): eval(repr(size), {"size_a": a, "size_b": b}) for a, b in values}
    assert (least(size), most(size)) == (min(values.values()), max(values.values()))
    assert isinstance(size, Size) == (len(set(values.values())) > 1)


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50, 24), nn.Parameter(randn(80, 24))

    def forward(self, ids):
        return self.tokens(ids) + self.places[: ids.shape[1]].tanh() + self.places[: ids.shape[1]].mean(0)


def attention(x, mask):
    q, k, v = x.unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool()).transpose(1, 2).flatten(2)


def causal(x):
    scores = (x @ x.mT / 5).masked_fill(torch.ones(x.shape[1], x.shape[1], device=x.device).triu(1) > 0, -math.inf)
    return scores.softmax(-1) @ x


def statistics(x):
    return x.mean(1), x.var((0, 1), correction=0), x.softmax(1), x.cumsum(1)[:, -1], x.amax(1) / x.shape[1]


def moves(x):
    return torch.cat([x[:, :1], x.flip(1), x.roll(3, 1)], 1).flatten(0, 1) * 2, F.pad(x, (0, 0, 2, 1)).mT.sin()


def block(dtype):
    return nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 300), nn.GELU(), nn.Linear(300, 24)).to(dtype)


PROGRAMS = {
    "embeddings": lambda: (Positioned(), torch.randint(50, (2, 33))),
    "a block": lambda: (block(torch.bfloat16), randn(2, 33, 24).bfloat16()),
    "a product in fp32": lambda: (Then(nn.Linear(24, 20), lambda y: y.relu().sum(1)), randn(1, 33, 24)),
    "a sum over rows": lambda: (lambda x: x.flatten(0, 1).T @ x.flatten(0, 1), randn(2, 33, 24).half()),
    "padded attention": lambda: (attention, randn(2, 33, 96).half(), torch.ones(2, 33, dtype=torch.long)),
    "causal attention": lambda: (causal, randn(2, 33, 24).half()),
    "statistics": lambda: (statistics, randn(2, 33, 6)),
    "moves": lambda: (moves, randn(2, 33, 6)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled
def test_one_plan_serves_every_batch_and_length(name):
    model, *inputs = PROGRAMS[name]()
    subject = Subject(model, *inputs, dynamic=[BOTH] * len(inputs))
    assert subject.left_to_pytorch == []
    assert "do_not_specialize" in subject.assert_right(subject.first(), [EXAMPLE]).modules["region_0"]


IMAGES = {
    "convolution": lambda: Then(nn.Conv2d(8, 16, 3, padding=1), lambda y: F.max_pool2d(y.relu(), 2)),
    "depthwise": lambda: Then(nn.Conv2d(8, 8, 3, groups=8), lambda y: F.group_norm(y, 2)),
}


@pytest.mark.parametrize("name", IMAGES)
def test_one_plan_serves_every_batch_of_images(name):
    subject = Subject(IMAGES[name]().half(), randn(2, 8, 12, 18).half(), dynamic=[{0: Dim("batch", max=5)}])
    assert subject.left_to_pytorch == []
    subject.assert_right(subject.first(), [EXAMPLE])


@pytest.mark.parametrize("seed", range(int(os.environ.get("BURNISH_TEST_PROGRAMS", "4"))))
def test_random_schedules_hold_across_the_range(seed):
    choose = random.Random(seed).choice
    model, *inputs = PROGRAMS[choose(list(PROGRAMS))]()
    subject = Subject(model, *inputs, dynamic=[BOTH] * len(inputs))
    chosen = {key: choose(every_opening(ScheduleProposer(own))) for key, own in subject.compilers.items()}
    subject.assert_right(source.plan(subject.layout, chosen, "random"), [EXAMPLE])
