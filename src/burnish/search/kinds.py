"""What a region does and what limits it, in the few words by which notes and lessons are found."""

import re

import torch

from burnish.device.ceilings import Ceilings
from burnish.search.targets import Target

_OPERATORS = {
    "product": r"linear|matmul|b?mm|addmm|baddbmm|mv|addmv|dot|einsum|cdist",
    "convolution": r"conv.*",
    "attention": r".*attention.*",
    "norm": r".*norm.*|.*softmax|rsqrt|var.*|std.*",
    "reduction": r"sum|mean|a?max|a?min|arg(max|min)|prod|logsumexp|.*loss.*",
    "window": r".*pool.*|roll|.*pad.*|unfold",
    "scan": r"cum.*|logcumsumexp",
    "recurrence": r"lstm|gru|rnn.*",
    "indexing": r"index.*|gather|scatter.*|embedding.*",
    "sorting": r"sort|argsort|topk|kthvalue",
    "activation": r"tanh|sigmoid|gelu|silu|mish|erf|exp|softplus|sin|cos",
}
KINDS = (*_OPERATORS, "fp32", "quantised", "pointwise")
SHORT = 8e-6
"""Seconds. A call as short as this on a GPU is mostly its launches."""


def kinds_of(target: Target) -> list[str]:
    """With no graph, the words of its source stand for its operators."""
    graph = target.graph
    words = {node.op for node in graph.nodes} if graph else set(re.findall("[a-z]+", target.start.text.lower()))
    found = [kind for kind, pattern in _OPERATORS.items() if any(re.fullmatch(pattern, word) for word in words)]
    if graph and {"product", "convolution"}.intersection(found):
        found += ["fp32"] * bool(target.work and target.work.float_flops)
        narrow = (graph.metas[name].dtype for name in graph.weights if name in graph.metas)
        found += ["quantised"] * any(dtype.itemsize == 1 and dtype != torch.bool for dtype in narrow)
    return found or ["pointwise"]


def bottleneck_of(target: Target, ceilings: Ceilings, on_gpu: bool) -> str:
    work = target.work
    if on_gpu and target.seconds < SHORT:
        return "launches"
    computes = work and ceilings.floor(0, work.half_flops, work.float_flops) > ceilings.floor(work.nbytes, 0, 0)
    return "compute" if computes else "memory"
