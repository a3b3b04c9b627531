"""`torch.compile(model, backend="burnish")`.

AOTAutograd turns each of Dynamo's graphs into functions of tensors alone: a forward one and, in training, a backward
one. Each is a problem of its own, and is tuned when it first meets real values. The weights are among its inputs, so
nothing that follows from them is kept between calls.
"""

import functools
import itertools
import math
import operator
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from burnish import torch_private
from burnish.compiler.tiling import power_of_two
from burnish.errors import BurnishError
from burnish.graph import source
from burnish.graph.attention import idle_seeds, with_plain_attention
from burnish.graph.capture import Captured, NotCapturable, read_calls
from burnish.graph.gradients import DECOMPOSITIONS
from burnish.graph.graph import Graph
from burnish.graph.groups import MAX_NODES
from burnish.problem.candidate import digest
from burnish.problem.problem import Domain, Instance
from burnish.problem.sizes import PREFIX, Range
from burnish.runtime import binding, guards, module
from burnish.runtime.replay import Pass, Run
from burnish.search.live import Options, kernels_of, search, settings_for
from burnish.search.result import Result

OPTIONS = ("budget", "strict", "target", "progress")
MAX_NUMBER = 2**20
"""An integer that no shape shows travels as the length of a vector."""
MAX_GROWTH = 64
"""A bound on a size that is further off than this factor is a library's limit, and not the user's range."""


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
    if any(isinstance(example, torch.SymFloat) for example in examples):
        _fall_back("whole", "a float among its inputs changes from call to call", chosen)
        return torch_private.inductor(graph, examples)
    return torch_private.split_by_autograd(graph, examples, functools.partial(_Tuned, options=chosen), DECOMPOSITIONS)


def _fall_back(kind: str, reason: str, options: Options) -> None:
    outcomes.append(Outcome(kind, fallback=reason))
    if options.strict:
        raise guards.FallbackError(f"Burnish cannot take a graph: {reason}.")
    warnings.warn(f"A graph goes to Inductor: {reason}.", guards.FallbackWarning, stacklevel=2)


@dataclass(frozen=True)
class _Symbol:
    """A size that Dynamo lets vary, and where a call shows it."""

    name: str
    place: int
    dim: int | None  # None if the input is the size itself
    low: float
    high: float

    def value(self, inputs: list[Any]) -> int:
        return inputs[self.place] if self.dim is None else inputs[self.place].shape[self.dim]

    def range_around(self, value: int, generous: bool) -> Range:
        """Dynamo seldom knows how far it goes. Models' limits tend to be powers of two, and seldom below 256."""
        high = power_of_two(value)
        if generous:
            high = self.high if self.high <= MAX_GROWTH * value else max(high, min(4 * high, 256))  # type: ignore[assignment]
        return Range(PREFIX + self.name, int(max(self.low, 1)), int(min(high, self.high)), value)


class _Tuned:
    """A graph of ATen calls, which is tuned on its first call, and again whenever a size outgrows its range."""

    def __init__(self, kind: str, calls: fx.GraphModule, results: int | None, options: Options) -> None:
        self.kind, self.calls, self.results, self.options = kind, calls, results, options
        given = enumerate(node.meta.get("val") for node in calls.graph.find_nodes(op="placeholder"))
        found = ((place, *pair) for place, value in given for pair in torch_private.symbols_in(value).items())
        self.symbols = list({name: _Symbol(name, place, *facts) for place, name, facts in found}.values())
        self.tuned: tuple[list[float], Run] | None = None  # with the largest value of each symbol that it takes
        self.lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        values = [symbol.value(inputs) for symbol in self.symbols]
        if min(values, default=1) < 1:  # an integer that is no size
            return self.calls(*inputs)
        if (run := self._for(values)) is None:
            with self.lock, torch_private.outside_dispatch_modes():
                if (run := self._for(values)) is None:
                    _, run = self.tuned = self._tune(inputs, values)
        return run(inputs)

    def _for(self, values: list[int]) -> Run | None:
        tuned = self.tuned
        return tuned[1] if tuned and all(map(operator.le, values, tuned[0])) else None

    def _tune(self, inputs: list[Any], values: list[int]) -> tuple[list[float], Run]:
        """If the model cannot take a generous range, it gets a tight one."""
        run, reason = None, ""
        for ranges in dict.fromkeys(self._ranges(values, generous) for generous in (True, False)):
            try:
                run, reason = self._searched(inputs, ranges), ""
                break
            except (NotCapturable, BurnishError) as error:
                reason = str(error).rstrip(".")
        if reason:
            _fall_back(self.kind, reason, self.options)
        if run is not None:
            return [own.high for own in ranges], run
        return [math.inf] * len(values), self._by_inductor(inputs)

    def _by_inductor(self, inputs: list[Any]) -> Run:
        """Dynamo has closed its guards, so kernels for sizes that vary need their own. For those, tensors must shed
        what `mark_dynamic` left on them."""
        if not self.symbols:
            fixed = torch_private.inductor_of_calls(self.calls, inputs)
            return lambda inputs: fixed(*inputs)
        guarded = torch.compile(self.calls)
        return lambda inputs: guarded(*(x.detach() if isinstance(x, torch.Tensor) else x for x in inputs))

    def _ranges(self, values: list[int], generous: bool) -> tuple[Range, ...]:
        """None shrinks."""
        ranges = (symbol.range_around(value, generous) for symbol, value in zip(self.symbols, values))
        before = self.tuned[0] if self.tuned else values
        return tuple(replace(own, high=int(max(own.high, high))) for own, high in zip(ranges, before))

    def _domains(self, inputs: list[Any]) -> list[Domain | None]:
        """What a long backward pass is given must belong together, or its gradients overflow."""
        if self.kind == "backward" and len(self.calls.graph.nodes) > MAX_NODES:
            return ["saved" if steady else None for steady in self._steady(inputs)]
        return ["weight" if isinstance(own, torch.nn.Parameter) else None for own in inputs]

    def _steady(self, inputs: list[Any]) -> list[bool]:
        """Which inputs lie where they did at the last step: weights, and what a replayed forward graph saved."""
        if self.kind != "backward":
            return [isinstance(own, torch.nn.Parameter) for own in inputs]
        given = zip(self.calls.graph.find_nodes(op="placeholder"), inputs)
        return [isinstance(x, torch.Tensor) and "tangent" not in own.name for own, x in given]

    def _searched(self, inputs: list[Any], ranges: Sequence[Range]) -> Run | None:
        """None where Inductor does best."""
        graph, constants = read_calls(self.calls, {own.name: span.size for own, span in zip(self.symbols, ranges)})
        domains = {name: own for name, own in zip(graph.inputs, self._domains(inputs)) if own}
        steady = set(itertools.compress(graph.inputs, self._steady(inputs)))
        graph, tensors_of = _on_tensors(with_plain_attention(graph), inputs, constants)
        function, tensors = source.as_function(graph), [tensor.detach() for tensor in tensors_of(inputs)]
        if not any(t.numel() for t in tensors) or sum(not node.is_view for node in graph.nodes) < 2:
            return lambda inputs: self.calls(*inputs)  # nothing to fuse, as between many graph breaks
        if len({tensor.device for tensor in tensors}) > 1:
            raise NotCapturable("its inputs are on several devices")
        seeds = sorted(idle_seeds(graph).intersection(graph.inputs))
        domains |= dict.fromkeys([*graph.inputs[len(tensors) - len(constants) :], *seeds], "fixed")
        model, device = binding.Function(function), tensors[0].device
        settings = settings_for(model, tensors, self.options.precision, domains)
        instance = Instance(model, tuple(tensors), {}, settings, captured=Captured(graph, {}, ""), from_backend=True)
        instance.shapes = tuple(graph.metas[name].shape for name in graph.inputs if graph.sizes)
        if self.kind != "inference":
            instance.training = Pass([place for place, name in enumerate(graph.inputs) if name in steady], self.results)
        key = digest(graph.digest, [tensor.tolist() for tensor in constants], settings.anywhere, instance.training)
        result = search(f"the {self.kind} graph", instance, key, self.options)
        outcomes.append(Outcome(self.kind, result))
        kernels = kernels_of(result)
        if kernels and kernels.runs_on(device) and not kernels.is_too_random():
            run = module.unguarded(model, kernels, device)  # Dynamo has no guard on cuDNN's flag for TF32
            return lambda inputs: function(*tensors_of(inputs)) if kernels.is_too_coarse() else run(tensors_of(inputs))
        return None if result.winner == "torch.compile" else lambda inputs: function(*tensors_of(inputs))


def _on_tensors(
    graph: Graph, inputs: list[Any], constants: list[torch.Tensor]
) -> tuple[Graph, Callable[[list[Any]], list[torch.Tensor]]]:
    """The graph without the integer inputs that its tensors' shapes show, and what makes its inputs of a call's.
    Seeds that nothing reads are replaced by some on the device."""
    numbers = {name for name, value in zip(graph.inputs, inputs) if not isinstance(value, torch.Tensor)}
    idle = idle_seeds(graph).intersection(graph.inputs)
    if not numbers and not idle:
        return graph, lambda inputs: [*inputs, *constants]
    shown = replace(graph, inputs=tuple(name for name in graph.inputs if name not in numbers)).size_places
    hidden = {(own.size,) for own in graph.sizes if own.name not in shown}
    if any(size > MAX_NUMBER for (size,) in hidden):
        raise NotCapturable(f"an integer among its inputs changes from call to call, and can exceed {MAX_NUMBER}")
    kept = [name for name in graph.inputs if name not in numbers or graph.metas[name].shape in hidden]
    places = [place for place, name in enumerate(graph.inputs[: len(inputs)]) if name in kept]
    placed = (value for name, value in zip(graph.inputs, inputs) if name not in numbers and name not in idle)
    device = next((value.device for value in placed), "cpu")
    seeds = {at: torch.zeros_like(inputs[at], device=device) for at in places if graph.inputs[at] in idle}

    def tensors_of(inputs: list[Any]) -> list[torch.Tensor]:
        values = (seeds[at] if at in seeds else inputs[at] for at in places)
        own = (x if isinstance(x, torch.Tensor) else torch.zeros(x, dtype=torch.bool, device=device) for x in values)
        return [*own, *constants]

    return replace(graph, inputs=tuple(kept)), tensors_of
