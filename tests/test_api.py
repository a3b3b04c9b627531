"""`burnish.optimize`, and the promises of the module that it returns."""

import collections
import copy
import io
import subprocess
import sys
import warnings

import pytest
import torch
from commands import NO_CPP, environment, write
from subjects import DEVICE
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import burnish
from burnish.runtime import binding

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::burnish.FallbackWarning")]
UNTIMED = {"target": "h100"} if DEVICE == "cpu" else {}
Pair = collections.namedtuple("Pair", ["first", "second"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.gain = nn.Linear(32, 48), nn.BatchNorm1d(48), 2.0
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, extras, *, target=None):
        self.calls += 1
        y = (self.norm(self.linear(x)) * self.gain + extras["shift"][0]).softmax(-1).tanh().sin().cumsum(-1)
        return {"pair": Pair(y, (y - target).square().sum()), "nothing": None}


def example():
    return (torch.randn(20, 32, device=DEVICE), {"shift": [torch.randn(48, device=DEVICE)]}), {
        "target": torch.randn(20, 48, device=DEVICE)
    }


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BURNISH_HOME", str(tmp_path_factory.mktemp("home")))
        model, (args, kwargs) = Block().to(DEVICE).eval(), example()
        fast = burnish.optimize(model, *args, **kwargs, burnish_options=burnish.Options(**UNTIMED))
        result = burnish.result_of(fast)
        assert result.winner == "plan" and result.candidate.modules and model.calls == 0
        assert burnish.result_of(
            burnish.optimize(model, *args, **kwargs, burnish_options=burnish.Options(**UNTIMED))
        ).from_store
        fast(*args, **kwargs)  # the first call shows how the results are nested
    return model, fast


@pytest.fixture
def pair(optimized):
    return copy.deepcopy(optimized)


def assert_agree(model, fast, call=None):
    args, kwargs = call or example()
    got, expected = fast(*args, **kwargs), model(*args, **kwargs)
    assert type(got["pair"]) is Pair
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    return got["pair"].first


def test_keyword_and_nested_inputs_and_outputs(pair):
    model, fast = pair
    assert not assert_agree(model, fast).requires_grad
    (x, extras), kwargs = example()
    assert_agree(model, fast, ((), kwargs | {"extras": extras, "x": x}))
    assert isinstance(fast, Block) and fast.calls == 3 and fast.state_dict().keys() == model.state_dict().keys()


def test_any_layout_of_an_input(pair):
    (x, extras), kwargs = example()
    for other in (x.T.contiguous().T, torch.randn(20, 33, device=DEVICE)[:, 1:], x[:1].expand(20, 32)):
        assert_agree(*pair, ((other, extras), kwargs))


def test_it_owns_its_weights_and_repacks_when_they_change(pair):
    model, fast = pair
    before = copy.deepcopy(model)
    nn.init.normal_(model.linear.weight, std=0.3)
    model.norm.running_var.uniform_(1, 2)
    assert_agree(before, fast)
    fast.load_state_dict(model.state_dict())
    assert_agree(model, fast)
    with torch.no_grad():
        for module in pair:
            module.norm.weight.mul_(-2)
            module.linear.bias = nn.Parameter(torch.ones(48, device=DEVICE))
    assert_agree(model, fast)


def test_an_output_is_never_overwritten(pair):
    first = assert_agree(*pair)
    kept = first.clone()
    assert_agree(*pair)
    assert torch.equal(first, kept)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "gain", 5.0),
        lambda module: module.train(),
        lambda module: module.linear.register_forward_hook(lambda _, __, y: y + 1),
        lambda module: setattr(module, "norm", nn.Identity()),
    ],
)
def test_a_changed_module_falls_back_with_one_warning(pair, change):
    assert_agree(*pair)
    for module in pair:
        change(module)
    with pytest.warns(burnish.FallbackWarning) as seen:
        assert_agree(*pair)
        assert_agree(*pair)
    assert len(seen) == 1 and pair[1].calls == 4


def test_an_input_that_needs_gradients_gets_them(pair):
    (x, extras), kwargs = example()
    with pytest.warns(burnish.FallbackWarning, match="gradients"):
        pair[1](x.requires_grad_(), extras, **kwargs)["pair"].second.backward()
    assert x.grad.abs().sum() > 0


def tangent(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(x, x.cos()))).tangent


def hooked(call, x):
    with nn.modules.module.register_module_forward_hook(lambda own, _, y: y * 2 if type(own) is nn.Linear else y):
        return call(x)


@pytest.mark.parametrize(
    "way",
    [tangent, hooked, lambda call, x: make_fx(lambda x: call(x))(x)(x * 2), lambda call, x: call(torch._neg_view(x))],
)
def test_what_follows_pytorchs_own_calls_gets_the_original(pair, way):
    (x, extras), kwargs = example()
    with pytest.warns(burnish.FallbackWarning):
        expected, got = (way(lambda x, own=own: own(x, extras, **kwargs)["pair"].first, x) for own in pair)
    torch.testing.assert_close(got, expected)


def test_within_a_compiled_function_it_still_runs_its_kernels(pair):
    assert_agree(pair[0], torch.compile(lambda *args, **kwargs: pair[1](*args, **kwargs), backend="eager"))
    assert not burnish.fallbacks(pair[1])


def test_pickled_it_is_the_original_again(pair):
    torch.save(pair[1], file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded) is Block
    assert_agree(pair[0], loaded)


def test_a_function_follows_the_tensors_that_it_captures():
    weight = torch.randn(300, device=DEVICE)

    def function(x):
        x.mul_(2)
        return (x * weight).tanh().softmax(-1)

    x = torch.randn(5, 300, device=DEVICE)
    given = x.clone()
    fast = burnish.optimize(function, given, **UNTIMED)
    assert torch.equal(given, x)
    weight.neg_()
    torch.testing.assert_close(fast(given), function(x))
    assert torch.equal(given, x)


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(3, 8))
        self.register_buffer("filled", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.cache.index_copy_(0, self.filled, x.tanh())
        self.filled += 1
        return self.cache.sum(0)


def test_timing_does_not_fill_a_cache_past_its_end(monkeypatch):
    monkeypatch.setenv("CXX", NO_CPP["CXX"])
    fast = burnish.optimize(Ring().to(DEVICE), torch.randn(1, 8, device=DEVICE), budget=5)
    assert burnish.result_of(fast).timings and fast.filled == 0


def test_a_global_that_shares_its_name_with_an_attribute_is_no_part_of_the_model():
    exec("def function(x):\n    return x.to(x.dtype) * scale", scope := {"dtype": torch.half, "scale": 2})
    read = [key for key in binding.fingerprint(binding.as_module(scope["function"])) if " in " in key]
    assert read == ["forward in model", "the code of forward in model", "scale in model"]


def test_backward_through_an_inference_result_raises(pair):
    with pytest.raises(RuntimeError, match="does not require grad"):
        assert_agree(*pair).sum().backward()


def test_from_an_unguarded_script_with_a_model_that_cannot_be_exported(tmp_path):
    script = """
        import torch, burnish
        class Model(torch.nn.Module):
            def forward(self, x):
                return x + 1 if x.sum() > 0 else x - 1
        print("started")
        fast = burnish.optimize(Model(), torch.ones(4))
        print(fast(-torch.ones(4)).tolist(), burnish.result_of(fast).winner, burnish.result_of(fast).notes[0])
    """
    done = subprocess.run(
        [sys.executable, write(tmp_path / "s.py", script)], capture_output=True, text=True, env=environment()
    )
    assert done.stdout.startswith("started\n[-2.0, -2.0, -2.0, -2.0] eager No kernels were generated"), done.stderr


def test_bad_input(monkeypatch):
    monkeypatch.setenv("CXX", NO_CPP["CXX"])
    with pytest.raises(burnish.BurnishError, match="a module or a function"):
        burnish.optimize(nn.Linear, torch.ones(3))
    with pytest.raises(burnish.BurnishError, match="Unknown precision"):
        burnish.optimize(torch.relu, torch.ones(3), precision="low")
    with pytest.raises(burnish.BurnishError, match="shapes cannot be multiplied"), warnings.catch_warnings():
        burnish.optimize(nn.Linear(4, 4), torch.ones(2, 3))


def test_the_callers_defaults_for_new_tensors_count():
    def model(x):
        return (x + torch.ones(64) * torch.arange(64) / 8).softmax(-1)

    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(DEVICE):
            fast = burnish.optimize(model, x := torch.randn(16, 64), strict=True, budget=10, **UNTIMED)
            assert burnish.result_of(fast).candidate
            torch.testing.assert_close(fast(x), model(x), atol=0.01, rtol=0.05)
    finally:
        torch.set_default_dtype(torch.float32)
    with pytest.raises(burnish.FallbackError, match="default dtype"):
        fast(x)


@pytest.mark.slow
def test_the_callers_flags_are_read_in_any_spelling_and_deterministic_sums_stay_so(monkeypatch, request):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    inputs = torch.randn(3000, 64, device=DEVICE), torch.randint(9, (3000,), device=DEVICE)
    with torch.autocast(torch.device(DEVICE).type):
        fast = burnish.optimize(lambda x, at: x[:9].index_add(0, at, x.sin()) @ x[:64], *inputs, budget=10, **UNTIMED)
    fast(*inputs)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.warns(burnish.FallbackWarning, match="deterministic"):
        fast(*inputs)
