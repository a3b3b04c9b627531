"""Ways to run a model, a graph or a candidate on given weights."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from burnish.graph.execute import bind, execute
from burnish.graph.graph import Graph
from burnish.judge.case import Call, Runner
from burnish.problem.candidate import Candidate
from burnish.problem.problem import Instance
from burnish.runtime import binding, results
from burnish.runtime.guards import Kernels
from burnish.runtime.module import accelerate


def of_graph(graph: Graph) -> Runner:
    return lambda tensors: lambda inputs: execute(graph, bind(graph, tensors, inputs))


def of_region_candidate(candidate: Candidate, sizes: Mapping[str, int]) -> Runner:
    plan = candidate.load()

    def runner(tensors: Mapping[str, torch.Tensor]) -> Call:
        packed = plan.prepare(dict(tensors))
        return lambda inputs: plan.run(packed, sizes, inputs)

    return runner


def of_model(instance: Instance, state: Sequence[str], forward: Callable[[list[torch.Tensor]], Any]) -> Runner:
    """`forward` uses the model's own tensors, so for each call they are pointed at the given values."""
    own = binding.named_tensors(instance.model)

    def call(inputs: list[torch.Tensor]) -> Sequence[Any]:
        try:
            return results.flatten(forward(inputs))[0]
        finally:
            for key in state:
                undo_reassignment(instance.model, key, own[key])

    return lambda tensors: swapped(own, tensors, call)


def swapped(own: Mapping[str, torch.Tensor], tensors: Mapping[str, torch.Tensor], inner: Call) -> Call:
    """`inner`, during which each of `own` holds the values of its namesake in `tensors`."""
    swaps = [(own[key], new) for key, new in tensors.items() if key in own and new.data_ptr() != own[key].data_ptr()]

    def call(inputs: list[torch.Tensor]) -> Sequence[Any]:
        before = [tensor.data for tensor, _ in swaps]
        for tensor, new in swaps:
            tensor.data = new
        try:
            return inner(inputs)
        finally:
            for (tensor, _), old in zip(swaps, before):
                tensor.data = old

    return call if swaps else inner


def undo_reassignment(model: torch.nn.Module, key: str, tensor: torch.Tensor) -> None:
    """`self.count = self.count + 1` is a write to the buffer, as far as anyone can tell afterwards."""
    path, _, name = key.rpartition(".")
    owner = model.get_submodule(path)
    if (now := getattr(owner, name)) is not tensor:
        tensor.data.copy_(now)
        setattr(owner, name, tensor)


def of_plan(instance: Instance, state: Sequence[str], kernels: Kernels) -> Runner:
    """A plan for the whole model, behind the same guards and at the same cost as users will call it."""

    def runner(tensors: Mapping[str, torch.Tensor]) -> Call:
        fast = accelerate(copy.copy(instance.model), kernels)
        accelerator: Any = vars(fast)["_accelerator"]

        def forward(inputs: list[torch.Tensor]) -> Any:
            args, kwargs = instance.arguments(inputs)
            if accelerator.saved is None and not accelerator.shown:
                spare = copy.deepcopy(instance.model) if state else instance.model
                with torch.random.fork_rng():
                    example = instance.call([own.clone() for own in inputs], spare)
                accelerator.shown[accelerator.device_of(inputs)] = results.flatten(example)[1]
            result = instance.naming_holders(fast)(*args, **kwargs)
            if accelerator.fallbacks:
                raise RuntimeError(f"the call fell back to the original, which tests nothing: {accelerator.reason}")
            return result

        return of_model(instance, state, forward)(tensors)

    return runner
