"""Convolutions in every form that the compiler offers, against eager."""

import os
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from subjects import SPECIAL, Subject, Then, every_opening, launches
from torch import nn, randn

from burnish.compiler.compile import Choice
from burnish.compiler.form import Form
from burnish.compiler.lowering.packings import Packing
from burnish.graph import source
from burnish.search.schedules import ScheduleProposer

pytestmark = pytest.mark.triton
PACKED = Choice(Form(packing=Packing((1, 1), ("none", "none"))))


EPILOGUES = {
    "activation": (F.mish, 2),
    "pooling": (lambda y: F.max_pool2d(y.relu(), 2), 2),
    "softmax over channels": (lambda y: y.softmax(1), 2),
    "minimum over channels": (lambda y: y.amin(1).tanh(), 2),
    "global mean": (lambda y: y.relu().mean((2, 3)), 3),
    "group norm": (lambda y: F.group_norm(y, 4), 3),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_prologue_and_epilogue_cost_no_pass_of_their_own(name):
    after, count = EPILOGUES[name]
    model = Then(nn.Conv2d(16, 16, 3), after, lambda x: F.interpolate(x / 2, scale_factor=2.0)).bfloat16()
    subject = Subject(model, randn(2, 16, 11, 16).bfloat16())
    candidate = subject.assert_right(subject.candidate(PACKED), SPECIAL)
    assert len(launches(candidate)) == count and "pixels_blocks" in candidate.modules["region_0"]


def test_fp32_keeps_its_accuracy_and_its_infinities_on_tensor_cores():
    subject = Subject(nn.Conv2d(3, 20, 3, padding=1), randn(2, 3, 19, 23))
    candidate = subject.assert_right(
        subject.candidate(Choice(Form(packing=Packing((1, 2), ("window", "cell"), "exact")))), SPECIAL
    )
    assert "torch.float16" in candidate.modules["region_0"]


@pytest.mark.parametrize("layer", [nn.Conv1d(16, 44, 3, dilation=2), nn.ConvTranspose1d(5, 44, 4, 2)], ids=repr)
def test_a_gate_over_channels_ends_in_the_epilogue(layer):
    subject = Subject(Then(layer, lambda y: F.glu(y, 1)).half(), randn(2, layer.in_channels, 150).half())
    ((key, compiler),) = subject.compilers.items()
    for candidate in ScheduleProposer(compiler).first():
        subject.assert_right(source.plan(subject.layout, {key: candidate}, "gated"), SPECIAL)
    assert not any("glu" in kernel for kernel in launches(subject.first()))


def random_layer(choose):
    rank, transposed, groups = choose([1, 2, 2, 3]), choose([False, False, True]), choose([1, 1, 1, 2])
    stride = [choose([1, 1, 2, 3]) for _ in range(rank)]
    kernel = [choose([1, 2, 3, 3, 4]) for _ in stride]
    dilation = [choose([1, 1, 1, 2]) for _ in stride]
    channels = groups * choose([2, 3, 8, 12, 33])
    options = {"output_padding": [choose(range(step)) for step in stride]} if transposed else {}
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(
        *(channels, groups * choose([2, 8, 17, 70]), kernel, stride, [choose([0, 1, 2]) for _ in range(rank)]),
        **{"groups": groups, "dilation": dilation, "bias": choose([True, False]), **options},
    )
    sides = [choose({1: [70, 131], 2: [9, 14, 20], 3: [7, 8]}[rank]) for _ in range(rank)]
    x = randn(choose([1, 2]), channels, *sides)
    return layer, x.movedim(1, -1).contiguous().movedim(-1, 1) if choose([False, False, True]) else x


@pytest.mark.parametrize("seed", range(int(os.environ.get("BURNISH_TEST_PROGRAMS", "9"))))
@pytest.mark.sampled
def test_random_convolutions(seed):
    choose, dtype = random.Random(seed).choice, [torch.bfloat16, torch.float16, torch.float32][seed % 3]
    layer, x = random_layer(choose)
    subject = Subject(
        Then(layer, choose([torch.tanh, *(after for after, _ in list(EPILOGUES.values())[2:4])])).to(dtype), x.to(dtype)
    )
    assert subject.left_to_pytorch == []
    ((key, compiler),) = subject.compilers.items()
    proposer = ScheduleProposer(compiler)
    for root in proposer.roots:
        others = [
            other for other in every_opening(proposer) if proposer.made[other.digest].choice.form == root.choice.form
        ]
        subject.assert_right(source.plan(subject.layout, {key: choose([root.candidate, *others])}, "random"))


POOLS = {
    "overlapping and padded": lambda y: F.max_pool2d(y.relu(), 3, 2, 1),
    "with a step of one": lambda y: F.avg_pool2d(y.tanh(), 3, 1, 1),
    "by threes": lambda y: F.max_pool2d(y, (2, 3)).sigmoid(),
}


def walk(subject, packing, **changes):
    return subject.tuned(lambda key, menu: replace(menu.chosen, **changes), Form(packing=packing, walks=True))


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.sampled
def test_a_walk_takes_a_pool_with_it(name):
    subject = Subject(Then(nn.Conv2d(3, 40, 5, 2, 2), POOLS[name]).half(), randn(1, 3, 19, 69).half())
    candidate = subject.assert_right(
        walk(subject, Packing((1, 1), ("cell", "cell")), n=32, swap=False, sweep=6), SPECIAL
    )
    assert not any("pool" in kernel for kernel in launches(candidate))


@pytest.mark.parametrize("name", ["softmax over channels", "group norm"])
@pytest.mark.sampled
def test_a_walk_loads_each_row_once_whatever_the_epilogue(name):
    subject = Subject(Then(nn.Conv2d(8, 16, 3), EPILOGUES[name][0]).bfloat16(), randn(1, 8, 21, 40).bfloat16())
    candidate = subject.assert_right(walk(subject, Packing((1, 2), ("none", "none")), sweep=11), SPECIAL)
    loop = candidate.modules["region_0"].split("for row in")[1].split("def ")[0]
    assert loop.count("pixels_blocks.load") == 1 and loop.count("tl.dot") == 3


def test_a_walk_through_volumes_reads_them_where_they_lie():
    x = randn(1, 3, 20, 33, 16).bfloat16().movedim(-1, 1)
    subject = Subject(nn.Conv3d(16, 24, (2, 3, 3), padding=(0, 1, 1)).bfloat16(), x)
    assert "for row in" in subject.assert_right(walk(subject, None)).modules["region_0"]
