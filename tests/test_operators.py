"""Operators that order, scatter or pool unevenly, against eager."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from subjects import DEVICE, SPECIAL, Subject, launches
from torch import randint, randn, randperm

from burnish.compiler.skeletons.rows import RowsSchedule
from burnish.judge.draws import TRIALS

pytestmark = pytest.mark.triton


def distinct(rows, count, extent):
    return torch.stack([randperm(extent)[:count] for _ in range(rows)])


def assigned(x, at):
    y = x.sin()
    y[x > 0.5] = 2
    y[x[:, 0, 0] < 0] = -1
    y[:, at] = x[:, :3] * 2
    y[at[:, None], :, at] = x[0, :, 0]
    return y


def reduced(kind, keeps):
    return lambda x, y, at: x.scatter_reduce(0, at[:, None].expand_as(y), y, kind, include_self=keeps)


def bags(table, ids, offsets, weights):
    last = F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)
    return F.embedding_bag(ids, table, offsets, mode="mean").relu(), last


ONE_ROW = torch.linspace(0, 1, 21).view(3, 7), torch.arange(7) % 3
PROGRAMS = {
    "topk": lambda: (lambda x: x.softmax(-1).topk(3), randn(9, 70)),
    "the nearest, across memory": lambda: (lambda x: x.abs().topk(5, 0, largest=False)[0].sum(0), randn(40, 3, 7)),
    "topk of a few": lambda: (lambda x: x.topk(2), randn(33, 5)),
    "topk by sorting": lambda: (lambda x: x.topk(20)[0] * 2, randn(2, 24)),
    "a router": lambda: (lambda x: torch.zeros_like(x).scatter(1, *x.topk(2)[::-1]), randn(9, 20)),
    "sort": lambda: (lambda x: (x.sin().sort(descending=True)[0].cumsum(-1), x.argsort(0)), randn(3, 21)),
    "median": lambda: (lambda x: (*x.median(1), x.kthvalue(3, 0, True)[0]), randn(8, 9, 5)),
    "running best": lambda: (lambda x: (*x.cummax(1), x.cummin(0)[0]), randn(3, 20)),
    "running log sum": lambda: (lambda x: x.logcumsumexp(1) - x, randn(3, 20)),
    "search": lambda: (lambda a, x: torch.searchsorted(a, x), randn(4, 11).sort()[0], randn(4, 30)),
    "search from the right": lambda: (partial(torch.searchsorted, right=True), torch.arange(8), randint(9, (3, 9))),
    "assignments": lambda: (assigned, randn(6, 5, 7), torch.tensor([1, 2, 4])),
    "counts": lambda: (lambda x, at: x.index_put((at, at // 2), at, True), randint(9, (7, 4)), randint(7, (50,))),
    "scatter of a number": lambda: (lambda x, at: x.scatter(1, at, 0.1) * x, randn(5, 30), distinct(4, 12, 30)),
    "scatter_add of a few": lambda: (lambda x, at: x.scatter_add(0, at, x), randn(9, 8), randint(9, (3, 8))),
    "scatter_add": lambda: (lambda x, y, at: x.scatter_add(1, at, y), randn(3, 9), randn(3, 40), randint(9, (3, 40))),
    "all to one place": lambda: (lambda x, at: x.scatter_add(0, at.expand(20, 7), x.new_ones(20, 7)), *ONE_ROW),
    "largest of each": lambda: (reduced("amax", False), randn(12, 5), randn(20, 5), randint(12, (20,))),
    "smallest of each": lambda: (reduced("amin", True), randn(12, 5), randn(20, 5), randint(12, (20,))),
    "mean of each": lambda: (reduced("mean", False), randn(12, 5), randn(20, 5), randint(12, (20,))),
    "one_hot": lambda: (lambda x, at: (F.one_hot(at, 20) * x).sum(-1), randn(3, 4, 20), randint(20, (3, 4))),
    "bags of one size": lambda: (lambda w, ids: F.embedding_bag(ids, w).relu(), randn(30, 20), randint(30, (5, 17))),
    "bags": lambda: (bags, randn(30, 20), randint(30, (40,)), torch.tensor([0, 3, 3, 21, 40]), randn(40)),
    "pool without its padding": lambda: (lambda x: F.avg_pool2d(x, 3, 1, 1, False, False) - x, randn(2, 3, 9, 12)),
    "pool past the end": lambda: (lambda x: F.avg_pool2d(x, (3, 4), (2, 3), 1, True), randn(2, 3, 10, 12)),
    "uneven pool": lambda: (lambda x: F.adaptive_avg_pool2d(x, (3, 20)), randn(2, 3, 11, 14)),
    "fold": lambda: (lambda x: F.fold(x.tanh(), (8, 9), (3, 2), padding=(1, 0), stride=(2, 1)), randn(2, 12, 32)),
    "city blocks": lambda: (lambda a, b: (torch.cdist(a, b, 1), torch.cdist(a, b)), randn(2, 9, 20), randn(7, 20)),
    "many narrow pieces": lambda: (lambda x: torch.cat([(x * n).sin() for n in range(9)], -1), randn(9, 3)),
    "voxels": lambda: (lambda x, y: (x // 0.3, x // y, x.roll(5).fmax(y).copysign(y).fmin(x)), *randn(2, 9, 11)),
    "special functions": lambda: (lambda x: x.lgamma() + x.tanh().mul(0.9).erfinv().hypot(x), randn(99).abs()),
}  # fmt: skip
IN_HALVES = ["the nearest, across memory", "running best", "scatter_add of a few", "pool past the end", "bags"]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled
def test_it_needs_no_library_call(name):
    subject = Subject(*PROGRAMS[name]())
    assert subject.left_to_pytorch == []
    subject.assert_right(trials=SPECIAL)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_trial(name):
    model, *inputs = PROGRAMS[name]()
    dtype = torch.float16 if name in IN_HALVES else torch.float32
    Subject(model, *(x.to(dtype) if x.is_floating_point() else x for x in inputs)).assert_right(trials=TRIALS)


def test_equal_elements_keep_their_order_and_nan_comes_last():
    x = torch.tensor([[0.0, -0.0, torch.nan, 1, -torch.inf, -torch.nan, 1, 0, torch.inf, -torch.inf]], device=DEVICE)

    def ordered(x):
        return *x.sort(stable=True), *x.sort(stable=True, descending=True), *x.cummin(1), *x.flip(1).cummax(1)

    subject = Subject(ordered, x)
    for got, expected in zip(subject.run(subject.candidate()), ordered(x.cpu()), strict=True):
        torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("schedule", [RowsSchedule(1, 16, 1), RowsSchedule(2, 16, 1, 3)], ids=["looped", "shared"])
@pytest.mark.parametrize("name", ["topk", "running log sum"])
@pytest.mark.sampled
def test_rows_that_no_program_holds_whole(name, schedule):
    subject = Subject(PROGRAMS[name]()[0], randn(2, 40))
    subject.assert_right(subject.with_rows(schedule))


def test_what_a_router_chooses_starts_a_region():
    def routed(x, experts):
        shares, chosen = x.softmax(-1).topk(2)
        return (experts[chosen] * shares[..., None]).sum(1)

    subject = Subject(routed, randn(9, 20), randn(20, 30))
    assert [region.label for region in subject.layout.regions] == ["softmax + topk", "index + mul + sum"]
    assert len(launches(subject.assert_right())) == 2


def test_a_cache_is_assigned_in_place():
    def step(cache, new, at):
        cache[:, at] = new.tanh()
        return cache.sum(1)

    subject = Subject(step, randn(2, 30, 8), randn(2, 3, 8), torch.tensor([4, 5, 6]))
    assert subject.left_to_pytorch == [] and "copy_" not in [node.op for node in subject.graph.nodes]
    subject.assert_right()
