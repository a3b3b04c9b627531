"""What the replayer records, copies and lends, against graphs that are mimicked on the CPU."""

import contextlib
import ctypes
import random
from unittest import mock

import pytest
import torch

from burnish.runtime import replay


def by_address(tensor):
    """A CUDA graph keeps nothing alive."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


class Graph:
    recording, replays = None, 0

    def replay(self):
        Graph.replays += 1
        for old, new in zip(self.outputs, self.function(*self.inputs)):
            old.copy_(new)

    def pool(self):
        return None


def replayer(function, *training):
    def run(inputs):
        outputs = function(*inputs)
        if graph := Graph.recording:
            graph.function, graph.inputs, graph.outputs = function, *([*map(by_address, x)] for x in (inputs, outputs))
        return outputs

    return replay.Replayer(run, [], [], replay.Pass(*training) if training else None)


@pytest.fixture(autouse=True)
def mimicked(monkeypatch):
    stream = mock.Mock()
    monkeypatch.setattr(Graph, "replays", 0)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None, raising=False)
    stand_ins = {
        "CUDAGraph": Graph,
        "graph": lambda graph, *_, **__: mock.patch.object(Graph, "recording", graph),
        "stream": contextlib.nullcontext,
        "Stream": lambda device: stream,
        "current_stream": lambda: stream,
        "is_current_stream_capturing": lambda: False,
    }
    with mock.patch.multiple(torch.cuda, **stand_ins):
        yield


def test_training_has_the_right_gradients_in_any_order_of_passes():
    forward = replayer(lambda x, w: [(x * w).sin(), (x * w).cos(), x, w], [1], 1)
    backward = replayer(lambda slope, x, w, g: [g * slope * w, g * slope * x], [0, 1, 2])

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            y, *saved = forward([x, w])
            context.save_for_backward(*saved)
            return y

        @staticmethod
        def backward(context, g):
            return tuple(backward([*context.saved_tensors, g]))

    rng, w, waiting, checked = random.Random(0), torch.randn(8, requires_grad=True), [], []
    for _ in range(150):
        for _ in range(rng.choice([1, 1, 1, 3])):
            x = torch.randn(8, requires_grad=True)
            waiting.append((x, Layer.apply(x, w), (x * w).sin()))
        rng.shuffle(waiting)
        while waiting:
            (x, *results), g = waiting.pop(), torch.randn(8)
            checked.append([(y.detach(), *torch.autograd.grad(y, (x, w), g)) for y in results])
        w.data.normal_()
    torch.testing.assert_close(*zip(*checked))
    assert Graph.replays > 200 and len(forward.recordings) == len(backward.recordings) == 1


def test_nothing_is_lent_to_a_hook_on_saved_tensors():
    forward, x = replayer(lambda x: [x + 1, x + 2], [], 1), torch.ones(3)
    with torch.autograd.graph.save_on_cpu():
        assert all(forward([x])[1].sum() == 9 for _ in range(4))
    assert not Graph.replays


def test_results_that_share_memory_are_never_replayed():
    shared, x = replayer(lambda x: [(y := x + 1), y]), torch.ones(3)
    assert all(first is second for first, second in (shared([x]) for _ in range(4)))


def test_a_call_that_keeps_coming_takes_the_place_of_the_idlest():
    own = replayer(lambda x: [x * 2, x + 1])
    inputs = [torch.randn(size) for size in range(1, replay.MAX_GRAPHS + 2)]
    for x in inputs:
        assert all(torch.equal(own([x])[0], x * 2) for _ in range(replay.PATIENCE + 2))
    assert [key[-1] for key in own.recordings] == [x.shape for x in inputs[1:]]


def test_a_recording_is_busy_while_any_view_of_what_it_lent_is_alive():
    weight, graph = torch.ones(3), mock.Mock()
    outputs = [torch.ones(2), torch.ones(4), None, *torch.ones(2, 5), weight[1:], 7]
    recording = replay._Recording(graph, {}, outputs, 3, {weight.data_ptr()})
    first, second, _, saved, other, of_weight, number = recording.replay([])
    assert first.data_ptr() != outputs[0].data_ptr() and torch.equal(second, outputs[1]) and number == 7
    assert saved.data_ptr() == outputs[3].data_ptr() and of_weight.data_ptr() == weight[1:].data_ptr()
    saved = saved.data[2:]
    del other
    assert not recording.is_free()
    del saved
    assert recording.is_free()
