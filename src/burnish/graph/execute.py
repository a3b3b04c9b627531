"""Running a graph with PyTorch's own operators."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from burnish.graph.graph import Graph, Node, Ref, map_refs, names_in, resolve
from burnish.problem.sizes import typical
from burnish.problem.tensors import Meta

Step = Callable[[Node, tuple[Any, ...], dict[str, Any]], Any]
"""Performs one call, given its evaluated arguments."""


def call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return resolve(node.target)(*args, **kwargs)


def bind(graph: Graph, tensors: Mapping[str, torch.Tensor], inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
    """The graph's starting values, given its weights and state by key."""
    keys = {**graph.weights, **graph.state}
    return {name: tensors[key] for name, key in keys.items()} | dict(zip(graph.inputs, inputs, strict=True))


def last_reads(nodes: Sequence[Node], kept: Iterable[str]) -> list[list[str]]:
    """For each node, the values that nothing needs after it."""
    needed, dead = set(kept), []
    for node in reversed(nodes):
        dead.append([name for name in (*node.reads, *node.outputs) if name not in needed])
        needed.update(node.reads)
    return dead[::-1]


def execute(graph: Graph, values: Mapping[str, Any], step: Step = call) -> Any:
    """The graph's outputs. Each value is dropped after its last use, as in eager mode."""
    live = dict(values)

    def closure(argument: Any) -> Any:
        if isinstance(argument, Graph):
            return lambda *inputs: execute(argument, dict(zip(argument.inputs, inputs)), step)
        return tuple(map(closure, argument)) if isinstance(argument, tuple) else argument

    for node, dead in zip(graph.nodes, last_reads(graph.nodes, names_in(graph.outputs))):
        args, kwargs = map_refs((node.args, dict(node.kwargs)), lambda ref: live[ref.name])
        result = step(node, closure(args), kwargs)
        live.update(zip(node.outputs, result if node.unpacks else [result]))
        del args, kwargs, result
        for name in dead:
            del live[name]
    return map_refs(graph.outputs, lambda ref: live[ref.name])


def observed(graph: Graph, values: Mapping[str, Any]) -> Graph:
    """The graph with the layouts that a real run gives, which capture's stand-in tensors only estimate."""
    metas = dict(graph.metas)

    def record(pairs: Iterable[tuple[str, Any]]) -> None:
        for name, value in pairs:
            if name in metas and value is not None:
                metas[name] = _laid_out_as(metas[name], Meta.of(value))

    def step(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = call(node, args, kwargs)
        record(zip(node.outputs, result if node.unpacks else [result]))
        return result

    record(values.items())
    execute(graph.at(), values, step)
    return replace(graph, metas=metas)


def _laid_out_as(estimate: Meta, real: Meta) -> Meta:
    """Where sizes vary, a run shows only the order of the dimensions."""
    if not estimate.varies:
        return real
    if all(size == 1 or typical(a) == b for size, a, b in zip(real.shape, estimate.strides, real.strides)):
        return estimate
    return estimate.in_order(sorted(range(len(real.shape)), key=lambda dim: (-real.strides[dim], real.shape[dim] == 1)))


def values_of(graph: Graph, values: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    """Run only as much of the graph as it takes to compute the named values."""
    end = max((place + 1 for place, node in enumerate(graph.nodes) if set(node.outputs) & set(names)), default=0)
    return list(execute(replace(graph, nodes=graph.nodes[:end], outputs=tuple(map(Ref, names))).pruned(), values))
