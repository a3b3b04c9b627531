"""`torch.compile(model, backend="burnish")`.

AOTAutograd turns each of Dynamo's graphs into functions of tensors alone: a forward one and, in training, a backward
one. Each is a problem of its own, and is tuned when it first meets real values. The weights are among its inputs, so
nothing that follows from them is kept between calls.
"""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from burnish import torch_private
from burnish.errors import BurnishError
from burnish.graph import source
from burnish.graph.capture import NotCapturable, read_calls
from burnish.problem.candidate import digest
from burnish.problem.problem import Domain, Instance
from burnish.runtime import binding, guards, module
from burnish.runtime.replay import Run
from burnish.search.live import Options, kernels_of, search, settings_for
from burnish.search.result import Result

OPTIONS = ("budget", "strict", "target", "progress")


@dataclass(frozen=True)
class Outcome:
    """What became of one graph."""

    kind: str  # "inference", "forward" or "backward"; or "whole", if it was never split
    result: Result | None = None
    fallback: str | None = None  # why it went to Inductor without a search


outcomes: list[Outcome] = []
"""Of every graph so far in this process."""


def backend(
    graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` is ignored: whether to replay from CUDA graphs is measured."""
    if unknown := set(options or ()) - set(OPTIONS):
        raise BurnishError(f"The backend has no option {unknown.pop()!r}. Choose from: {', '.join(OPTIONS)}.")
    chosen = Options(**options or {})
    if module.disabled():
        return graph.forward
    if any(isinstance(example, torch.SymInt | torch.SymFloat) for example in examples):
        _fall_back("whole", "its sizes change from call to call, and kernels are made for fixed ones", chosen)
        return torch_private.inductor(graph, examples)
    return torch_private.split_by_autograd(graph, examples, lambda kind, calls: _Tuned(kind, calls, chosen))


def _fall_back(kind: str, reason: str, options: Options) -> None:
    outcomes.append(Outcome(kind, fallback=reason))
    if options.strict:
        raise guards.FallbackError(f"Burnish cannot take a graph: {reason}.")
    warnings.warn(f"A graph goes to Inductor: {reason}.", guards.FallbackWarning, stacklevel=2)


class _Tuned:
    """A graph of ATen calls, which is tuned on its first call."""

    def __init__(self, kind: str, calls: fx.GraphModule, options: Options) -> None:
        self.kind, self.calls, self.options = kind, calls, options
        self.run: Run | None = None
        self.lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self.run is None:
            with self.lock, torch_private.outside_dispatch_modes():
                self.run = self.run or self._tune(inputs)
        return self.run(inputs)

    def _tune(self, inputs: list[Any]) -> Run:
        try:
            run = self._searched(inputs)
        except (NotCapturable, BurnishError) as error:
            _fall_back(self.kind, str(error).rstrip("."), self.options)
            run = None
        if run is None:
            compiled = torch_private.inductor_of_calls(self.calls, inputs)
            return lambda inputs: compiled(*inputs)
        return run

    def _searched(self, inputs: list[Any]) -> Run | None:
        """None where Inductor does best."""
        graph, constants = read_calls(self.calls)
        function, tensors = source.as_function(graph), [tensor.detach() for tensor in (*inputs, *constants)]
        if not any(t.numel() for t in tensors) or sum(not node.is_view for node in graph.nodes) < 2:
            return lambda inputs: function(*inputs, *constants)  # nothing to fuse, as between many graph breaks
        if len({tensor.device for tensor in tensors}) > 1:
            raise NotCapturable("its inputs are on several devices")
        fixed: dict[str, Domain] = dict.fromkeys(graph.inputs[len(inputs) :], "fixed")
        model = binding.Function(function)
        instance = Instance(model, tuple(tensors), {}, settings_for(model, tensors, self.options.precision, fixed))
        key = digest(graph.digest, [tensor.tolist() for tensor in constants], instance.settings.anywhere)
        result = search(f"the {self.kind} graph", instance, key, self.options)
        outcomes.append(Outcome(self.kind, result))
        kernels = kernels_of(result)
        if kernels and kernels.runs_on(tensors[0].device):
            run = module.unguarded(model, kernels, tensors[0].device)
            return lambda inputs: run([*inputs, *constants])
        return None if result.winner == "torch.compile" else lambda inputs: function(*inputs, *constants)
