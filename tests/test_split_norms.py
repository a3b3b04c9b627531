"""A norm that is split across the epilogues of two products."""

import time
from types import SimpleNamespace

import pytest
import torch
from subjects import DEVICE, Subject, launches
from torch import nn, randn

from burnish.graph import rewrites
from burnish.judge.verdict import Timing, Verdict
from burnish.search.planning import Planner

pytestmark = pytest.mark.triton
WIDTH = 270


class SpelledOut(nn.RMSNorm):
    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


class Between(nn.Module):
    def __init__(self, norm, width=WIDTH):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(width, width), norm(width, eps=1e-5), nn.Linear(width, 290)

    def forward(self, x):
        x = x + self.first(x)
        return x, self.second(self.norm(x)).tanh()


@pytest.mark.parametrize(
    ("norm", "dtype"), [(nn.LayerNorm, torch.float32), (nn.RMSNorm, torch.float16), (SpelledOut, torch.bfloat16)]
)
def test_no_kernel_stores_the_normalised_rows(norm, dtype):
    subject = Subject(Between(norm).to(dtype), randn(2, 20, WIDTH).to(dtype))
    subject.rewrite(rewrites.split_norm)
    candidate = subject.assert_right()
    first, second = subject.layout.regions
    assert sorted(first.graph.metas[out.name].numel for out in first.graph.outputs) == [40, 40 * WIDTH]
    assert second.nodes[-1].op == "tanh" and not any("norm" in kernel for kernel in launches(candidate))


def test_thin_layers_and_norms_that_others_read_stay():
    assert rewrites.apply(Subject(Between(nn.LayerNorm, 64), randn(9, 64)).graph, rewrites.split_norm) is None
    model = Between(nn.LayerNorm).to(DEVICE)
    shared = Subject(lambda x: (model.second(y := model.norm(x)), y), randn(9, WIDTH))
    assert rewrites.apply(shared.graph, rewrites.split_norm) is None


@pytest.mark.parametrize(
    ("seconds", "outcome", "kept"), [(0.9, "accepted", True), (1, "accepted", False), (0.9, "wrong", False)]
)
def test_it_is_kept_only_if_the_whole_model_gains_and_passes(seconds, outcome, kept, monkeypatch):
    subject = Subject(Between(nn.RMSNorm), randn(9, WIDTH))

    def choose(planner, begun=None):
        subject.cut(planner.graph)
        planner.layout = subject.layout
        planner.chosen |= {key: own.compile(next(own.starts())).candidate for key, own in subject.compilers.items()}

    monkeypatch.setattr(Planner, "_choose_kernels", choose)
    monkeypatch.setattr(Planner, "_begin", lambda planner: None)
    judge = SimpleNamespace(
        observe=lambda graph: graph,
        race=lambda *_: [Timing(plain=1), Timing(plain=seconds)],
        check=lambda *_: Verdict(outcome=outcome),
    )
    planner = Planner(SimpleNamespace(timed=True), judge, None, subject.graph, time.monotonic() + 600, print)
    planner._choose_kernels()
    before = planner.plan()
    assert planner.with_split_norms().plan().rewrites == ("split_norm",) * kept and planner.plan() == before
