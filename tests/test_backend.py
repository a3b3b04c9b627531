"""`torch.compile(backend="burnish")`, and training."""

import contextlib
import copy
import pickle
import random
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from commands import DENSE, burnish_json, environment, write
from subjects import DEVICE
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import burnish
from burnish import backend
from burnish.backend import outcomes
from burnish.graph import gradients, source
from burnish.graph.attention import with_plain_attention
from burnish.graph.capture import capture, read_calls
from burnish.judge import draws
from burnish.judge.case import Case
from burnish.runtime import module

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::burnish.FallbackWarning")]
OPTIONS = {"target": "h100", "budget": 15} if DEVICE == "cpu" else {"budget": 10}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    outcomes.clear()


def compiled(model, **options):
    return torch.compile(model, backend="burnish", options=OPTIONS | options)


def generated():
    """The kinds of the graphs that have kernels."""
    return [own.kind for own in outcomes if own.result and own.result.candidate and own.result.candidate.modules]


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(24, 40)

    def forward(self, x):
        y = self.linear(x).softmax(-1) * torch.tensor([1.0, -2.0], device=x.device).repeat(20)
        torch.compiler.disable(lambda: None)()
        return y.T


def test_across_a_graph_break_under_autocast_with_live_weights():
    model, x = Broken().to(DEVICE), torch.randn(9, 24, device=DEVICE)
    fast = compiled(model)
    with torch.inference_mode(), torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        for _ in range(4):
            torch.testing.assert_close(fast(x), model(x), rtol=0.03, atol=1e-3, check_stride=True)
            model.linear.weight.data.neg_()
    assert generated() == ["inference"]


def test_parameters_among_the_inputs_are_drawn_as_weights(monkeypatch):
    given = []
    monkeypatch.setattr(backend, "search", lambda name, instance, *_: given.append(instance) or 1 / 0)
    model = nn.Sequential(nn.Linear(24, 40), nn.ReLU()).to(DEVICE)
    with pytest.raises(ZeroDivisionError):
        compiled(model)(torch.randn(9, 24, device=DEVICE))
    (instance,), large = given, next(trial for trial in draws.TRIALS if trial.name == "large")
    case = Case(capture(instance).graph, None, {}, [], instance.inputs, instance.settings.domains)
    growth = {new.shape: round(float(new.std() / old.std()) / 12) for new, old in zip(case._inputs(large), case.inputs)}
    assert growth == {(40, 24): 0, (40,): 0, (9, 24): 1}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 12, 3), nn.BatchNorm1d(12)
        self.head = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 5))

    def forward(self, x):
        return checkpoint(self.head, self.norm(self.conv(x)).relu().mean(-1), use_reentrant=False)


def test_an_existing_optimizer_trains_it():
    model, x, labels = Net().to(DEVICE), torch.randn(16, 3, 20, device=DEVICE), torch.arange(16, device=DEVICE) % 5
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    optimizers = [torch.optim.SGD(own.parameters(), 0.1) for own in (model, twin)]
    fast = burnish.optimize(model, x, train=True, **OPTIONS)
    assert generated() == ["forward", "backward"] and torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(fast.state_dict(), twin.state_dict(), rtol=0, atol=0)
    for _ in range(5):
        for own, optimizer in zip((fast, twin), optimizers):
            optimizer.zero_grad()
            F.cross_entropy(own(x), labels).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    assert len(outcomes) == 2 and type(model) is Net

    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        torch.autograd.grad(fast(x).square().sum(), model.conv.weight, create_graph=True)[0].sum().backward()
    model.eval()
    assert not fast.training


def test_one_tuning_serves_many_sizes_forward_and_backward():
    model = nn.Sequential(nn.Linear(12, 20), nn.SiLU(), nn.Flatten(0, 1), nn.LayerNorm(20)).to(DEVICE)
    fast = compiled(model)
    for length in (3, 2, 16, 7):
        x = torch.randn(2, length, 12, device=DEVICE)
        torch._dynamo.mark_dynamic(x, 1)
        got, expected = (torch.autograd.grad(own(x).sin().sum(), [*model.parameters()]) for own in (fast, model))
        torch.testing.assert_close(got, expected)
    assert generated() == ["forward", "backward"]


def test_a_size_that_outgrows_its_range_is_tuned_again():
    def scaled(x, count):
        return x.softmax(-1) / count + torch.arange(count, device=x.device).sum()

    fast = torch.compile(scaled, backend="burnish", dynamic=True, options=OPTIONS)
    for rows, count in ((2, 3), (8, 16), (9, 2), (30, 16), (4, 0)):
        x = torch.randn(rows, 5, device=DEVICE)
        torch.testing.assert_close(fast(x, count), scaled(x, count))
    assert [own.result.interface["sizes"][0]["high"] for own in outcomes[:2]] == [8, 64]


@pytest.mark.slow
def test_inductor_takes_a_marked_size_where_the_search_fails(monkeypatch):
    def search(*arguments):
        raise burnish.BurnishError("no room")

    def function(x):
        return x.flatten().sin() * 2

    monkeypatch.setattr("burnish.backend.search", search)
    fast = compiled(function)
    with pytest.warns(burnish.FallbackWarning, match="no room"):
        for x in (torch.randn(2, length, device=DEVICE) for length in (3, 50)):
            torch._dynamo.mark_dynamic(x, 1)
            torch.testing.assert_close(fast(x), function(x))


def test_a_huge_integer_that_changes_goes_to_inductor():
    fast = torch.compile(lambda x, seed: (x + seed) % 7, backend="burnish", dynamic=True, options={"strict": True})
    with pytest.raises(burnish.FallbackError, match="an integer among its inputs"):
        fast(torch.arange(5, device=DEVICE), 10**15)


def test_an_unknown_option_is_named():
    x = torch.randn(5, device=DEVICE)
    with pytest.raises(Exception, match="no option 'budgte'"):
        compiled(lambda x: x * 4, budgte=3)(x)


def test_a_graph_that_cannot_be_read_goes_to_inductor():
    def branching(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x = torch.rand(5, device=DEVICE)
    with pytest.warns(burnish.FallbackWarning, match="conditional"):
        torch.testing.assert_close([compiled(branching)(own) for own in (x, -x)], [x.sin(), x.cos()])
    torch.compiler.reset()
    with pytest.raises(Exception, match="Burnish cannot take a graph"):
        compiled(branching, strict=True)(x)


def test_pytorchs_own_containers_are_compiled_too():
    model, graphs = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    module.compile_in_place(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    model(torch.randn(2, 4))
    assert len(graphs) == 1 and type(pickle.loads(pickle.dumps(model))) is nn.Sequential


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("BURNISH_DISABLE", "1")
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    fast = burnish.optimize(model, x)
    assert type(fast) is nn.Sequential and torch.equal(fast(x), model(x))
    assert torch.equal(compiled(model)(x), model(x)) and not outcomes


RANK = """
    import os, sys, torch, torch.distributed as distributed
    from burnish.backend import outcomes

    rank = int(sys.argv[1])
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    torch.manual_seed(0)

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).tanh())

    model = Model(torch.nn.Linear(6, 8), torch.nn.Linear(8, 2))
    x = torch.randn(2, 4, 6)
    expected = torch.autograd.grad(model(x).square().sum() / 2, list(model.parameters()))
    fast = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="burnish")
    fast(x[rank].clone()).square().sum().backward()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))
    print(*(own.kind for own in outcomes if not own.result.from_store), flush=True)
    distributed.barrier()
    os._exit(0)  # gloo's threads sometimes abort a process whose interpreter is shutting down
"""


@pytest.mark.slow
def test_the_ranks_of_a_job_tune_each_graph_once(tmp_path):
    script, env = write(tmp_path / "rank.py", RANK), environment(GLOO_SOCKET_IFNAME="lo")
    commands = ([sys.executable, script, str(rank), tmp_path / "meeting"] for rank in range(2))
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) for command in commands]
    tuned = [word for rank in ranks for word in rank.communicate(timeout=300)[0].split()]
    assert [rank.returncode for rank in ranks] == [0, 0] and sorted(tuned) == ["backward", "forward"]


@pytest.mark.slow
def test_the_command_line_tunes_for_training_ahead_of_time(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # as in the command's own process
    problem = write(tmp_path / "dense.py", DENSE)
    options = [text for name, value in OPTIONS.items() for text in (f"--{name}", value)]
    assert [own["kind"] for own in burnish_json("optimize", problem, "--train", *options)["graphs"]] == [
        "forward",
        "backward",
    ]
    scope = runpy.run_path(problem)
    compiled(scope["Model"](24).to(DEVICE))(scope["get_inputs"]()[0].to(DEVICE)).square().sum().backward()
    assert [own.result.from_store for own in outcomes] == [True, True]


@pytest.mark.parametrize("seed", range(40))
def test_the_gradients_of_a_convolution_are_the_same_when_spelled_out(seed):
    draw = random.Random(seed)
    rank, groups = draw.randint(1, 3), draw.randint(1, 3)
    inner, outer = draw.choice([(1, 1), (1, 2), (3, 2)])
    taps, stride, padding, dilation = ([draw.randint(low, low + 1) for _ in range(rank)] for low in (2, 1, 0, 1))
    x = torch.randn(2, groups * inner, *(draw.randint(5, 8) for _ in range(rank)), dtype=torch.float64)
    weight = torch.randn(groups * outer, inner, *taps, dtype=torch.float64)
    options = [1] * rank if seed % 2 else stride, [3 * pad for pad in padding], dilation, False, [0] * rank, groups
    given = torch.randn_like(torch.convolution(x, weight, None, *options)), x, weight, [len(weight)], *options
    expected = torch.ops.aten.convolution_backward(*given, [True] * 3)
    torch.testing.assert_close(gradients.convolution_backward(*given, [True] * 3), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_seeds_of_the_librarys_attention_cost_no_graph_its_kernels(dtype):
    def attend(x):
        y = x.tanh() * 2
        return F.scaled_dot_product_attention(y, y, y).sin() * x

    x = torch.randn(4, 8, 250, 64, dtype=dtype, device=DEVICE, requires_grad=True)
    compiled(attend, strict=True)(x).sum().backward()
    assert [own.kind for own in outcomes if own.result.candidate] == ["forward", "backward"]


@pytest.mark.sampled
@pytest.mark.parametrize("causal", [False, True])
def test_the_librarys_attention_is_compiled_for_inference(causal):
    def attend(q, k, mask):
        options = {"is_causal": True, "enable_gqa": True} if causal else {"attn_mask": mask, "scale": 0.3}
        k = k if causal else k.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, k.cos(), **options).transpose(1, 2).reshape(2, 24, -1).sin()

    q, k, mask = (torch.randn(2, *shape, device=DEVICE) for shape in ((4, 24, 16), (2, 24, 16), (1, 24, 24)))
    torch.testing.assert_close(compiled(attend)(q, k, mask), attend(q, k, mask), rtol=1e-4, atol=1e-5)
    assert generated() == ["inference"] and not outcomes[0].result.left_to_pytorch


KERNELS = {
    "flash": lambda op, q, mask: op(q, q, q, 0.0, True, scale=0.3),
    "efficient": lambda op, q, mask: op(q, q, q, mask, False, scale=0.3),
    "cudnn": lambda op, q, mask: op(q, q, q, mask, False, scale=0.3),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("kept", [1, 2])
def test_each_kernel_for_attention_becomes_the_operator_unless_more_of_it_is_read(name, kept):
    def attend(q, mask):
        return KERNELS[name](getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention"), q, mask)[:kept]

    q, mask = torch.randn(2, 4, 16, 16), torch.randn(2, 4, 16, 16)
    calls = make_fx(attend, tracing_mode="fake")(q.to("meta"), mask.to("meta"))
    calls.graph.eliminate_dead_code()
    graph = with_plain_attention(read_calls(calls, {})[0])
    assert (graph.nodes[0].op == "scaled_dot_product_attention") == (kept == 1)
    if kept == 1:
        options = {"is_causal": True} if name == "flash" else {"attn_mask": mask}
        expected = F.scaled_dot_product_attention(q, q, q, scale=0.3, **options)
        torch.testing.assert_close(source.as_function(graph)(q, mask)[0], expected)


@pytest.mark.gpu
def test_a_replayed_training_step_has_eagers_gradients_however_it_is_called(monkeypatch):
    monkeypatch.setattr("torch._functorch.config.donated_buffer", False)  # or no graph may be retained
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 96, 0.0, "gelu", batch_first=True) for _ in range(2)))
    model = model.to(DEVICE).append(nn.BatchNorm1d(20, device=DEVICE)).append(nn.Dropout(0.2))
    twin, batches = copy.deepcopy(model), torch.randn(5, 6, 20, 64, device=DEVICE)
    fast = burnish.optimize(model, batches[0].clone(), train=True, strict=True, budget=10)
    for step in range(40):
        for own in (fast, twin):
            torch.manual_seed(step)
            with torch.autograd.graph.save_on_cpu() if step == 25 else contextlib.nullcontext():
                results = [own(batches[(step + extra) % 5].clone()) for extra in range(1 + (step % 7 == 6))]
            loss = sum((result * batches[0]).sum() for result in results)
            for again in [True] * (step == 30) + [False]:
                loss.backward(retain_graph=again)
        gradients = ([weight.grad for weight in own.parameters()] for own in (model, twin))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-3)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
        for own in (model, twin):
            own[0].linear1.weight.data.mul_(0.99)
            own.zero_grad(set_to_none=step % 3 > 0) if step % 4 else None
    assert len(set(replays[-8:])) == 2 and len(replays) > 30
