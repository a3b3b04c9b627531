"""What the tests of rewrites share."""

import itertools

import pytest
import torch
from subjects import Subject
from torch import nn

from burnish.graph import rewrites, source
from burnish.graph.floor import CONTRACTIONS, work_of
from burnish.judge.draws import TRIALS


def normed(layer, norm):
    return nn.Sequential(layer, norm, nn.ReLU()).eval()


def upsampled(layer, factor, mode="nearest"):
    return nn.Sequential(nn.Upsample(scale_factor=factor, mode=mode), layer)


class With(nn.Module):
    """A function of some layers and frozen tensors, and then of the inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ParameterList(parts)
        self.eval()

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def subject_of(model, *inputs, dtype=torch.float32):
    return Subject(model.to(dtype) if isinstance(model, nn.Module) else model, *(x.to(dtype) for x in inputs))


def rewritten(subject, *names):
    """The graph after these rewrites, each of which must fit, once it has passed every trial."""
    graph = subject.graph
    for name in names:
        graph = rewrites.apply(graph, rewrites.REWRITES[name])
        assert graph is not None, name
    candidate = source.as_pytorch(graph)
    plan = candidate.load()

    def runner(tensors):
        return lambda inputs: plan.run(plan.prepare(tensors), tensors, inputs)

    with torch.no_grad():
        verdict = subject.case.check(runner, TRIALS, reordered=True)
        expected = subject.case.reference(subject.tensors)([x.clone() for x in subject.inputs])
    assert verdict.accepted, verdict.reason
    for ours, theirs in zip(subject.run(candidate, *(x.clone() for x in subject.inputs)), expected):
        assert ours.is_contiguous() or not theirs.is_contiguous()
    return graph


def calls(graph):
    """The operators that do work on each call."""
    live = {*graph.inputs, *graph.state}
    for node in graph.nodes:
        live.update(node.outputs if live.intersection(node.reads) else ())
    return [node.op for node in graph.nodes if live.intersection(node.reads) and not node.is_view]


def flops(graph):
    return work_of(graph).half_flops + work_of(graph).float_flops


def declines(name, model, *inputs):
    return rewrites.apply(Subject(model, *inputs).graph, rewrites.REWRITES[name]) is None


def cases(table, halves=(torch.bfloat16, torch.float16)):
    """Each entry in fp32, and in one of the 16-bit types."""
    pairs = [(name, dtype) for name, half in zip(table, itertools.cycle(halves)) for dtype in (torch.float32, half)]
    return pytest.mark.parametrize(("name", "dtype"), pairs, ids=[f"{name}, {dtype}" for name, dtype in pairs])


def products(graph):
    return [op for op in calls(graph) if op in CONTRACTIONS]
