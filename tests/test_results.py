"""Results that come in objects."""

import dataclasses
import threading
import types

import pytest
import torch
from subjects import DEVICE, Subject
from torch import nn

import burnish
from burnish.graph.capture import NotCapturable
from burnish.runtime import results


@dataclasses.dataclass(frozen=True, slots=True)
class Part:
    total: torch.Tensor
    shape: torch.Size


@dataclasses.dataclass
class Whole:
    scores: torch.Tensor
    parts: list
    dtype: torch.dtype
    rows: int


def scored(x):
    y = x.sin() * 2
    return Whole(y.softmax(-1), [Part(y.sum(1), y.shape), types.SimpleNamespace(twice=y)], x.dtype, len(x)), None


def test_objects_are_taken_apart_and_put_together():
    leaves, nesting = results.flatten(scored(torch.ones(3, 4)))
    assert [getattr(leaf, "shape", leaf) for leaf in leaves] == [(3, 4), (3,), 3, 4, (3, 4), 3, None]
    assert str(nesting.unflatten(leaves)) == str(scored(torch.ones(3, 4))) and "0x" not in str(nesting)


def test_an_object_with_more_to_it_than_attributes_stays_whole():
    circle, lock, named = types.SimpleNamespace(), threading.Lock(), Part(torch.ones(1), torch.Size())
    circle.next = circle
    assert results.flatten([lock, named, circle], {id(named)})[0] == [lock, named, circle]


def test_an_object_that_the_model_keeps_is_not_copied():
    class Keeping(nn.Module):
        def __init__(self):
            super().__init__()
            self.notes = types.SimpleNamespace(count=1)

        def forward(self, x):
            return x.sin(), self.notes

    with pytest.raises(NotCapturable, match="keeps"):
        Subject(Keeping(), torch.ones(4))


@pytest.mark.triton
def test_a_distribution_may_be_used_and_returned(monkeypatch):
    def policy(mean, action):
        normal = torch.distributions.Normal(mean, mean.sigmoid())
        return normal.log_prob(action).sum(-1), normal

    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    subject = Subject(policy, torch.randn(8, 4), torch.randn(8, 4))
    assert subject.left_to_pytorch == [] and torch.distributions.Distribution._validate_args
    subject.assert_right()


@pytest.mark.slow
@pytest.mark.triton
def test_the_kernels_fill_the_users_own_classes(monkeypatch):
    x = torch.randn(16, 64, device=DEVICE)
    fast = burnish.optimize(scored, x, strict=True, budget=10, **{"target": "h100"} if DEVICE == "cpu" else {})
    fast(x)
    plan, calls = fast._accelerator.kernels.plan, []
    monkeypatch.setattr(plan, "run", lambda *given, run=plan.run: calls.append(1) or run(*given))
    (got, nesting), (expected, same) = (results.flatten(own(x + 1)) for own in (fast, scored))
    assert calls and nesting == same
    torch.testing.assert_close(got, expected)


@pytest.mark.slow
def test_a_candidates_objects_are_judged_by_what_they_hold():
    x = torch.randn(16, 64, device=DEVICE)
    assert burnish.check(scored, lambda x: scored(x), x)
    assert not burnish.check(scored, lambda x: (dataclasses.replace(scored(x)[0], scores=x.softmax(-1)), None), x)
