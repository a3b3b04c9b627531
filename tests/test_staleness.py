"""Whatever a model reads, a change to it reaches the fast module."""

import copy
import enum
import functools
import sys
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from subjects import DEVICE
from torch import nn

import burnish

pytestmark = pytest.mark.triton
HERE = sys.modules[__name__]
X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
SCALE, SHIFT, TABLE = 2.0, X[0].clone(), {"scale": 2.0}
Mode = enum.Enum("Mode", "SINE COSINE")


def squash(x):
    return x.sin()


class Base(nn.Module):
    gain = 3.0


class Reader(Base):
    def __init__(self):
        super().__init__()
        self.mode, self.nested, self.tags, self.part = Mode.SINE, {"a": {"b": [1.5]}}, {"a"}, slice(3)
        self.array, self.number = np.full(10**5, 2.0), np.float32(2)
        self.leak, self.rows = functools.partial(F.leaky_relu, negative_slope=0.1), {"k": [X[1].clone()]}
        self.helpers = [types.SimpleNamespace(row=X[2].clone(), factor=1.0)]
        power = 2
        self.raised = lambda x: x**power

    def forward(self, x):
        x = x * SCALE + SHIFT * TABLE["scale"] + self.gain * x.tanh()
        x = x.sin() if self.mode is Mode.SINE else x.cos()
        x = self.leak(self.raised(squash(x * self.nested["a"]["b"][0] * float(self.array[0] * self.number))) - 0.5)
        x = x * (3 if "a" in self.tags else 5) * x[:, self.part].mean(1, keepdim=True) + self.rows["k"][0]
        literal = torch.tensor([1.0, -2.0], device=x.device).repeat(32)
        return (x + self.helpers[0].row * self.helpers[0].factor + literal).softmax(-1)


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BURNISH_HOME", str(tmp_path_factory.mktemp("home")))
        return burnish.optimize(Reader(), X, budget=15, **{"target": "h100"} if DEVICE == "cpu" else {})


FALLS_BACK = {
    "a global": lambda own, patch: patch.setattr(HERE, "SCALE", 3.0),
    "a global's item": lambda own, patch: patch.setitem(TABLE, "scale", 3.0),
    "a function": lambda own, patch: patch.setattr(HERE, "squash", lambda x: x),
    "a closure": lambda own, patch: patch.setattr(own.raised.__closure__[0], "cell_contents", 3),
    "a base class": lambda own, patch: patch.setattr(Base, "gain", 1.0),
    "an enum": lambda own, patch: patch.setattr(own, "mode", Mode.COSINE),
    "a nested list": lambda own, patch: own.nested["a"]["b"].insert(0, 2.5),
    "a set": lambda own, patch: own.tags.clear(),
    "a slice": lambda own, patch: patch.setattr(own, "part", slice(5, 9)),
    "an array": lambda own, patch: own.array.fill(7),
    "a number": lambda own, patch: patch.setattr(own, "number", np.float32(3)),
    "a partial": lambda own, patch: patch.setattr(own, "leak", functools.partial(F.leaky_relu, negative_slope=0.9)),
    "a helper in a list": lambda own, patch: patch.setattr(own.helpers[0], "factor", 2.0),
    "a helper's shape": lambda own, patch: patch.setattr(own.helpers[0], "row", X),
}
REPACKS = {
    "a global tensor": lambda own, patch: patch.setattr(HERE, "SHIFT", X[3]),
    "a nested tensor": lambda own, patch: own.rows["k"].__setitem__(0, X[3]),
    "a helper's tensor": lambda own, patch: patch.setattr(own.helpers[0], "row", X[3]),
    "a helper's values": lambda own, patch: own.helpers[0].row.neg_(),
}


@pytest.mark.parametrize("change", [*FALLS_BACK, *REPACKS])
def test_a_change(optimized, monkeypatch, change):
    fast = copy.deepcopy(optimized)
    before = fast(X)
    assert burnish.result_of(optimized).winner == "plan" and not burnish.fallbacks(fast)
    (FALLS_BACK | REPACKS)[change](fast, monkeypatch)
    with warnings.catch_warnings(action="ignore", category=burnish.FallbackWarning):
        torch.testing.assert_close(after := fast(X), Reader.forward(fast, X), rtol=1e-3, atol=1e-4)
    assert burnish.fallbacks(fast) == (change in FALLS_BACK) and not torch.allclose(before, after, atol=1e-3)


def test_kernels_that_a_flag_allowed_follow_that_flag(optimized, monkeypatch):
    fast = copy.deepcopy(optimized)
    monkeypatch.setitem(fast._accelerator.kernels.interface, "tf32_by_flags", ["convolutions"])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    fast(X)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with pytest.warns(burnish.FallbackWarning, match="TF32"):
        fast(X)
    assert burnish.fallbacks(fast) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("through_backend", [False, True])
def test_turning_tf32_off_gives_fp32(through_backend, monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Mish()).to(DEVICE), torch.randn(32, 64, 96, 96, device=DEVICE)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    exact = copy.deepcopy(model).double()(x.double())
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=burnish.FallbackWarning):
        if through_backend:
            fast = torch.compile(model, backend="burnish", options={"budget": 10})
        else:
            fast = burnish.optimize(model, x, budget=10)
        assert (fast(x) - exact).norm() > 1e-5 * exact.norm()
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        assert (fast(x) - exact).norm() < 1e-5 * exact.norm()
