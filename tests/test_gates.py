"""Random programs that read a product in slices, in every form, against eager."""

import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from subjects import SPECIAL, Subject, Then, launches
from torch import nn, randn

from burnish.compiler.form import Form
from burnish.graph import rewrites, source
from burnish.search.schedules import ScheduleProposer

pytestmark = pytest.mark.triton


class Siblings(nn.Module):
    def __init__(self, depth, width, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(depth, width, bias=bool(place % 2)) for place in range(count))

    def forward(self, x):
        return [layer(F.rms_norm(x, x.shape[-1:])) for layer in self.layers]


def sliced(choose):
    """A module that gives slices of one shape, and its input."""
    count, width, depth, rows = choose([2, 2, 3]), choose([6, 17, 40]), choose([12, 70]), choose([1, 5, 66])
    chunks = functools.partial(torch.chunk, chunks=count)
    return choose(
        [
            lambda: (Then(nn.Linear(depth, count * width), functools.partial(chunks, dim=-1)), randn(rows, depth)),
            lambda: (Then(nn.Linear(depth, width), functools.partial(chunks, dim=0)), randn(count * 2, rows, depth)),
            lambda: (Then(nn.Conv1d(8, count * width, 3), functools.partial(chunks, dim=1)), randn(2, 8, rows + 9)),
            lambda: (Then(nn.Identity(), lambda x: chunks(x.sum(1), dim=-1)), randn(rows, depth, count * width)),
            lambda: (Siblings(depth, width, count), randn(2, rows, depth)),
        ]
    )()


@pytest.mark.parametrize("seed", range(int(os.environ.get("BURNISH_TEST_PROGRAMS", "12"))))
@pytest.mark.sampled
def test_random_gates(seed):
    choose, dtype = random.Random(seed).choice, [torch.bfloat16, torch.float32][seed % 2]
    model, x = sliced(choose)
    gate = choose([torch.sigmoid, lambda y: y.flip(-1), lambda y: y.roll(1, 0), lambda y: y.softmax(-1)])
    end = choose([lambda y, parts: y, lambda y, parts: y.sum(-1), lambda y, parts: (y, parts[0] + 1)])
    subject = Subject(Then(model, lambda parts: end(sum(parts[1:]) * gate(parts[0]), parts)).to(dtype), x.to(dtype))
    if choose([True, False]) and rewrites.apply(subject.graph, rewrites.merge_siblings):
        subject.rewrite(rewrites.merge_siblings)
    firsts = {key: ScheduleProposer(compiler).first() for key, compiler in subject.compilers.items()}
    for place in range(2):
        chosen = {key: own[place % len(own)] for key, own in firsts.items()}
        subject.assert_right(source.plan(subject.layout, chosen, "random"))


def by_hand(x):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize(
    "norm", [by_hand, nn.RMSNorm(300), nn.LayerNorm(300), F.normalize], ids=["by hand", "rms", "layer", "unit length"]
)
def test_the_norm_of_one_token_needs_no_kernel(norm):
    model = nn.Sequential(nn.Linear(280, 300), nn.Tanh(), Then(nn.Linear(300, 540), F.glu, norm))
    subject = Subject(model.half(), randn(1, 280).half())
    assert len(launches(subject.assert_right(subject.tuned(None, Form(recomputes=True)), SPECIAL))) == 2


def test_a_pool_before_one_images_classifier_stays_with_its_convolution():
    model = nn.Sequential(Then(nn.Conv2d(8, 300, 3), lambda y: y.relu().mean((2, 3))), nn.Linear(300, 270))
    regions = Subject(model, randn(1, 8, 9, 9)).layout.regions
    assert [region.label for region in regions] == ["conv2d + relu + mean", "linear"]
