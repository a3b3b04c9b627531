"""The window skeleton, against eager."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from subjects import SPECIAL, Subject, Then, launches
from torch import nn, randn

from burnish.compiler.compile import Choice
from burnish.compiler.form import Form
from burnish.compiler.skeletons.window import WindowSchedule

pytestmark = pytest.mark.triton


def periodic(u):
    return u + 0.2 * (u.roll(1, -2) + u.roll(-1, -2) + u.roll(1, -1) + u.roll(-1, -1) - 4 * u)


def shrinking(u):
    return 0.25 * (u[..., :-2, 1:-1] + u[..., 2:, 1:-1] + u[..., 1:-1, :-2] + u[..., 1:-1, 2:])


def fixed_edges(u):
    u = u.clone()
    u[..., 1:-1, 1:-1] = shrinking(u)
    return u


def padded(mode):
    return lambda u: shrinking(F.pad(u, (1, 1, 1, 1), mode)).tanh()


def steps(step, count):
    def run(u):
        for _ in range(count):
            u = step(u)
        return u

    return run


STENCILS = {
    "periodic": periodic,
    "shrinking": shrinking,
    "fixed edges": fixed_edges,
    "zero padding": padded("constant"),
    "circular padding": padded("circular"),
    "erosion": lambda u: -F.max_pool2d(-u, 3, 1, 1),
}


def with_window(subject, schedule):
    return subject.candidate(Choice().changed({key: schedule for key in subject.menus if "window" in key}))


@pytest.mark.parametrize("name", STENCILS)
@pytest.mark.sampled
def test_steps_of_a_stencil_share_one_pass(name):
    subject = Subject(steps(STENCILS[name], 3), randn(2, 19, 44 + len(name) % 2))
    assert subject.left_to_pytorch == []
    assert len(launches(subject.assert_right(with_window(subject, WindowSchedule(4, 10)), SPECIAL))) == 1


def test_coupled_fields_share_one_pass():
    def wave(u, v):
        for _ in range(3):
            v = v + 0.1 * (periodic(u) - u)
            u = u + 0.1 * v
        return u, v

    subject = Subject(wave, randn(21, 36), randn(21, 36))
    assert len(launches(subject.assert_right(with_window(subject, WindowSchedule(2, 21))))) == 1


def test_a_long_run_of_steps_takes_several_passes():
    subject = Subject(steps(periodic, 5), randn(12, 20))
    assert len(launches(subject.assert_right(with_window(subject, WindowSchedule(2, 12, windows=2))))) == 2


def test_a_depthwise_convolution_loads_each_row_once():
    subject = Subject(Then(nn.Conv2d(3, 3, 5, padding=2, groups=3), F.gelu).bfloat16(), randn(2, 3, 9, 24).bfloat16())
    candidate = subject.assert_right(with_window(subject, WindowSchedule(4, 9)), SPECIAL)
    assert candidate.modules["region_0"].count("tl.load(x_ptr") == 3
    subject.assert_right(subject.candidate(Choice(Form(slides=False))))


def random_window(choose, rank, channels):
    kernel = [choose([2, 3, 3, 5] if rank < 3 else [2, 3]) + (rank == 1) for _ in range(rank)]
    stride, padding = [choose([1, 1, 2]) for _ in range(rank)], [choose([0, size // 2]) for size in kernel]
    kind = choose(["Conv", "Conv", "ConvTranspose", "MaxPool", "AvgPool"])
    if "Pool" in kind:
        return getattr(nn, f"{kind}{rank}d")(kernel, stride, padding)
    mode = choose(["zeros", "zeros", "reflect", "replicate", "circular"]) if kind == "Conv" else "zeros"
    options = {"groups": channels, "dilation": choose([1, 1, 2]), "padding_mode": mode}
    return getattr(nn, f"{kind}{rank}d")(channels, channels, kernel, stride, padding, **options)


@pytest.mark.parametrize("seed", range(int(os.environ.get("BURNISH_TEST_PROGRAMS", "16"))))
def test_random_windows(seed):
    choose = random.Random(seed).choice
    rank, channels = choose([1, 2, 2, 2, 3]), choose([2, 3])
    dtype = choose([torch.float32, torch.bfloat16]) if rank < 3 else torch.float32
    layers = [random_window(choose, rank, channels), choose([nn.SiLU(), nn.Identity()])]
    layers += [random_window(choose, rank, channels)] * choose([0, rank < 3])
    x = randn(choose([1, 2]), channels, *(choose({1: [64, 77], 2: [27, 32], 3: [7, 8]}[rank]) for _ in range(rank)))
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if choose([False, False, True]) else x
    subject = Subject(nn.Sequential(*layers).to(dtype), x.to(dtype))
    assert subject.left_to_pytorch == []
    schedule = WindowSchedule(choose([1, 2, 4, 8]), choose([5, 16, 64]), choose([1, 4]), choose([1, 3]), choose([1, 2]))
    subject.assert_right(subject.tuned(lambda key, menu: schedule if "window" in key else menu.chosen), SPECIAL)


@pytest.mark.parametrize("seed", range(int(os.environ.get("BURNISH_TEST_PROGRAMS", "8"))))
def test_a_window_adds_up_its_own_results(seed):
    choose = random.Random(seed).choice
    channels, size = choose([6, 8, 12]), choose([3, 5])
    pool = choose([lambda y: y.mean((2, 3), keepdim=True), lambda y: y.square().sum((2, 3)), nn.AdaptiveAvgPool2d(1)])
    layer = nn.Conv2d(channels, channels, size, choose([1, 2]), size // 2, groups=channels)
    x = randn(choose([1, 3]), channels, choose([7, 14]), choose([9, 12]))
    x = x.contiguous(memory_format=torch.channels_last) if seed % 4 else x
    dtype = choose([torch.float32, torch.bfloat16])
    subject = Subject(Then(layer, lambda y: (z := F.silu(y), pool(z))).to(dtype), x.to(dtype))
    candidate = subject.assert_right(subject.tuned(lambda key, menu: choose(menu.seeds)), SPECIAL)
    assert "tl.load(silu_ptr" not in candidate.modules["region_0"]
