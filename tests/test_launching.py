"""Dependent launch, and calls that are replayed from CUDA graphs."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from subjects import DEVICE, Subject
from torch import nn

from burnish.compiler.compile import Choice
from burnish.compiler.form import Form
from burnish.runtime import guards, module, replay

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::burnish.FallbackWarning")]


class Step(nn.Module):
    """One token through a few layers, with a cache."""

    def __init__(self, width=300):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.register_buffer("cache", torch.zeros(8, width))

    def forward(self, x, place):
        for layer in self.layers:
            x = x + layer(F.rms_norm(x, x.shape[-1:])).tanh()
        self.cache.index_copy_(0, place, x)
        return x + self.cache.sum(0)


def call(place=0, width=300):
    return torch.randn(1, width, device=DEVICE), torch.tensor([place % 8], device=DEVICE)


def test_before_it_waits_a_kernel_reads_only_weights():
    subject = Subject(Step(), *call())
    candidate = subject.assert_right(subject.candidate(Choice(Form(overlaps=True))))
    texts = [text.partition("def prepare(")[0] for text in candidate.modules.values()]
    starts = [
        part.partition("wait_for_earlier")[0] for t in texts for part in t.split("    let_next_kernel_start()")[1:]
    ]
    assert starts and any("tl.load(weight" in start for start in starts)
    assert not any("tl.store" in start or "tl.load(x" in start for start in starts)


@pytest.fixture
def replayed():
    model = Step().to(DEVICE)
    subject = Subject(copy.deepcopy(model), *call())
    plan = subject.candidate(Choice(Form(overlaps=True))).followed_by("REPLAY = True")
    interface = module.interface_of(model, call(), {}, torch.ones(1)) | {
        "weights": list(subject.graph.weights.values()),
        "state": ["cache"],
        "written": [],
        "sizes": [],
        "holders": [],
        "device": "cuda",
        "capability": list(subject.card.capability),
        "tf32": False,
    }
    with torch.no_grad():
        yield model, module.finish(model, "plan", guards.Kernels(plan.load(), interface), inplace=False)


def recordings(fast):
    return sum(len(replayer.recordings) for replayer in fast._accelerator.replayers.values())


def test_warming_up_changes_nothing(replayed):
    model, fast = replayed
    state = torch.get_rng_state()
    assert module.warmup(fast)._accelerator.packed
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(fast.cache, model.cache)


@pytest.mark.gpu
def test_replayed_calls_keep_their_outputs_and_follow_the_weights(replayed):
    model, fast = replayed
    pairs = []
    for step in range(200):
        if step == 100:
            for own in replayed:
                own.layers[1].weight.neg_()
        inputs = call(step)
        with torch.inference_mode(step % 3 == 1):
            pairs.append((fast(*inputs), model(*inputs)))
    torch.testing.assert_close(*zip(*pairs), rtol=1e-4, atol=1e-4)
    assert recordings(fast) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_inside_the_callers_own_graph(replayed, warm):
    model, fast = replayed
    inputs, graph = call(), torch.cuda.CUDAGraph()
    module.warmup(fast if warm else copy.deepcopy(fast))
    with torch.cuda.graph(graph):
        output = fast(*inputs)
    torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(output, model(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_from_two_threads_on_streams_of_their_own(replayed):
    _, fast = replayed
    inputs = call()
    expected, results = fast(*inputs), []

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.extend([fast(*inputs) for _ in range(50)])

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert len(results) == 100 and recordings(fast) == 2 and all(torch.equal(own, expected) for own in results)


@pytest.mark.gpu
def test_a_call_that_keeps_coming_takes_the_place_of_an_idle_graph():
    replayer = replay.Replayer(lambda inputs: [inputs[0].add_(1) * 2], [0], [])
    caches = torch.zeros(replay.MAX_GRAPHS + 1, 4, device=DEVICE)
    for cache in caches:
        outputs = [replayer([cache])[0] for _ in range(replay.PATIENCE + 2)]
        assert [int(output[0]) for output in outputs] == list(range(2, 2 * len(outputs) + 1, 2))
    assert [key[1][0][0] for key in replayer.recordings] == [cache.data_ptr() for cache in caches[1:]]


@pytest.mark.gpu
def test_many_graphs_keep_one_workspace_for_the_library():
    weight, stream = torch.randn(64, 64, device=DEVICE), torch.cuda.Stream()
    replayers = [replay.Replayer(lambda inputs: [inputs[0] @ inputs[0]], [], []) for _ in range(4)]
    torch.cuda.synchronize()
    held = []
    with torch.cuda.stream(stream):
        for replayer in replayers:
            assert torch.equal(replayer([weight])[0], replayer([weight])[0]) and replayer.recordings
            held.append(torch.cuda.memory_allocated())
    assert held[-1] - held[0] < 2**20
