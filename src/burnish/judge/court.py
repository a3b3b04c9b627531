"""The worker's side of the judge: it holds the problem on the device, and runs what it is sent."""

import contextlib
import functools
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from burnish import torch_private
from burnish.device import ceilings, offline
from burnish.device.cards import Card
from burnish.errors import BurnishError, describe
from burnish.graph.capture import NotCapturable, capture, ignores_mode
from burnish.graph.execute import bind, observed, values_of
from burnish.graph.floor import activation_bytes
from burnish.graph.graph import Graph
from burnish.graph.regions import Region
from burnish.judge import across, baselines, domains, draws, runners, timing
from burnish.judge.case import Case, Runner
from burnish.judge.helpers import settings_read
from burnish.judge.turns import Turns
from burnish.judge.verdict import Timing, Verdict
from burnish.problem import fp8, memory, varying
from burnish.problem.candidate import Candidate
from burnish.problem.problem import Domain, Instance, Problem, Settings, blamed_on, files_read
from burnish.problem.sizes import typical
from burnish.runtime import binding
from burnish.runtime.guards import Kernels
from burnish.runtime.module import interface_of

NEGLIGIBLE = 1 / 6
"""Weights of this share of the activations may be kept twice: fusion saves more than that."""
CHECK_COPIES = 12
"""How many times a graph's inputs and activations a check may hold."""

Contender = Candidate | str
"""A candidate, or the name of a baseline."""


@dataclass(frozen=True)
class Scope:
    """A region, and the graph whose run supplies its activations."""

    graph: Graph
    region: Region

    @property
    def keys(self) -> dict[str, str]:
        """What the whole problem calls each of the region's inputs and weights."""
        inner, outer = self.region.graph, self.region.outer
        return {name: self.graph.weights.get(outer[name], outer[name]) for name in (*inner.inputs, *inner.weights)}

    @functools.cached_property
    def _pickled(self) -> tuple[bytes, bytes]:
        return pickle.dumps(self.graph), pickle.dumps(self.region)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is sent with every candidate, and a model's graph takes longer to pickle than a kernel to time."""
        return _received, self._pickled


@functools.lru_cache(2)
def _received(graph: bytes, region: bytes) -> Scope:
    return Scope(pickle.loads(graph), pickle.loads(region))


@dataclass(frozen=True)
class Survey:
    """What the search needs to know of a problem."""

    graph: Graph | None
    obstacle: str  # why there is no graph
    interface: dict[str, Any]  # see `runtime.guards.Kernels`
    constants: dict[str, torch.Tensor]
    tf32: tuple[bool, bool]  # whether fp32 matrix products, and fp32 convolutions, may use TF32
    files: tuple[str, ...]
    crowded: bool  # whether the card has no room for a second copy of the weights


class Court:
    def __init__(self, problem: Problem, card: Card | None, lock: Path) -> None:
        self.device, self.check_bytes = problem.settings.device, math.inf
        self.turns = Turns(self.device, lock)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        if self.device != "cpu":
            torch.cuda.set_device(self.device)
            torch.cuda.synchronize()  # starting CUDA is slow, and disturbs nobody
        with files_read() as files, contextlib.ExitStack() as stack:
            self.instance = instance = problem.load()  # mostly imports, so it does not queue for the card
            self._start_libraries(instance)
            stack.enter_context(self.alone())
            own = {key: tensor.detach() for key, tensor in binding.named_tensors(instance.model).items()}
            buffers = [key for key, _ in instance.model.named_buffers()]
            with (
                blamed_on(f"{problem.name}: the model's forward pass", instance.file),
                settings_read(instance.model) as settings,
            ):
                results: list[Any] = []
                trial = runners.of_model(instance, buffers, lambda inputs: results.append(instance.call(inputs)))
                trial({key: own[key].clone() for key in buffers})([draws.duplicate(t) for t in instance.inputs])
                self._synchronize()
            interface = interface_of(instance.model, instance.args, instance.kwargs, results.pop()) | {
                "settings": settings
            }

        try:
            captured = capture(instance)
            graph, self.constants, obstacle = captured.graph, captured.constants, ""
        except NotCapturable as error:
            graph, self.constants, obstacle = None, {}, str(error)
        if graph is not None and ignores_mode(instance, graph):
            interface["model"] |= {key: "" for key in interface["model"] if key.endswith(".training")}
        self.state = list(graph.state.values()) if graph else buffers
        keys = [*graph.weights.values(), *self.state] if graph else own
        self.tensors = {key: (self.constants | own)[key] for key in keys}
        self.compiled: dict[str, Any] = {baselines.EAGER: instance.model, baselines.FP8: fp8.products(instance.model)}
        self.regions: dict[str, Case] = {}
        self.loaded: set[str] = set()  # the digests of candidates
        weights = memory.bytes_of(self.tensors.values())
        crowded = memory.is_crowded(self.device, weights, held=1)
        if graph and (crowded or (problem.settings.inplace and weights > NEGLIGIBLE * activation_bytes(graph))):
            graph = replace(graph, lean=True)
        if graph:
            self.check_bytes = _check_bytes(graph)
        with self.untimed():
            if graph is not None:
                try:
                    graph = self.observe(graph)
                except Exception as error:
                    graph, obstacle = None, f"the captured graph fails with {describe(error)}"
            overrides: dict[str, Domain] = {**problem.settings.domains, **dict.fromkeys(self.constants, "fixed")}
            if graph is not None and not instance.from_backend and self._drifts(graph.at(), overrides, crowded):
                graph, obstacle = (
                    None,
                    "the model's results change from call to call in a way that its graph cannot hold",
                )
            eager = self.runner(None, baselines.FP8 if problem.settings.precision == "fp8" else baselines.EAGER)
            self.whole = Case(graph and graph.at(), eager, self.tensors, self.state, instance.inputs, overrides)
            self.whole.draws_weights, self.whole.give_way = not crowded, self.turns.give_way

        tf32 = (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32)
        interface |= {
            "weights": list(graph.weights.values()) if graph else [],
            "state": self.state,
            "written": [place for place, name in enumerate(graph.inputs) if name in graph.written] if graph else [],
            "device": "cuda" if card else "cpu",
            "card": card.name if card else "the CPU",
            "capability": list(card.capability) if card else None,
            "tf32": tf32[0],
            "tf32_by_flags": _tf32_by_flags(problem.settings, graph) if graph and self.device != "cpu" else [],
            "default_dtype": str(torch.get_default_dtype()) if graph and graph.takes_default_dtype else None,
            "holders": instance.holders,
            "sizes": varying.for_guards(instance.shapes),
        } | ({"training": asdict(instance.training)} if instance.training else {})
        constants = {key: value.cpu() for key, value in self.constants.items()}
        self.found = Survey(graph, obstacle, interface, constants, tf32, tuple(sorted(files)), crowded)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Have the GPU to ourselves."""
        return self.turns.alone()

    def untimed(self, scope: Scope | None = None) -> contextlib.AbstractContextManager[None]:
        """Have the GPU for a check, or for work that needs no more memory than one."""
        return self.turns.among_others(self.check_bytes if scope is None else _check_bytes(scope.region.graph))

    def _start_libraries(self, instance: Instance) -> None:
        """Loading cuBLAS and cuDNN takes seconds, and disturbs nobody."""
        if self.device != "cpu":
            ones = torch.ones(1, 8, 8, 8, device=self.device)
            torch.conv2d(ones @ ones, ones) if any(p.dim() > 2 for p in instance.model.parameters()) else ones @ ones

    def _drifts(self, graph: Graph, overrides: Mapping[str, Domain], crowded: bool) -> bool:
        case = Case(graph, runners.of_graph(graph), self.tensors, self.state, self.instance.inputs, overrides)
        case.draws_weights = not crowded
        return case.drifts(self.runner(None, baselines.EAGER))

    def _synchronize(self) -> None:
        if self.device != "cpu":
            torch.cuda.synchronize()

    def _values(self, graph: Graph) -> dict[str, Any]:
        values = bind(graph, self.tensors, self.instance.inputs)
        return values | {name: draws.duplicate(values[name]) for name in graph.written if name in values}

    def _case(self, scope: Scope | None) -> Case:
        if scope is None:
            self.regions.clear()
            return self.whole
        if (key := scope.region.graph.digest) not in self.regions:
            self.regions.clear()  # one at a time, for the sake of memory
            with self.turns.among_others(2 * self.check_bytes / CHECK_COPIES):
                self.regions[key] = self._recorded(scope)
        return self.regions[key]

    def _recorded(self, scope: Scope) -> Case:
        inner = scope.region.graph.at()
        recorded = values_of(scope.graph.at(), self._values(scope.graph), scope.region.reads)
        values = {
            name: binding.conform(value, inner.metas[name].strides)
            for name, value in zip((*inner.inputs, *inner.weights), recorded)
        }
        known = domains.of_region(scope.keys, self.whole.domains)
        weights = {name: values[name] for name in inner.weights}
        case = Case(inner, runners.of_graph(inner), weights, [], [values[name] for name in inner.inputs], known)
        case.give_way = self.turns.give_way
        return case

    def runner(self, scope: Scope | None, contender: Contender) -> Runner:
        if isinstance(contender, str):
            self.compile_baseline(contender)
            forward = functools.partial(self.instance.call, model=self.compiled[contender])
            return runners.of_model(self.instance, self.state, forward)
        if scope is not None:
            runner = runners.of_region_candidate(contender, scope.region.graph.example_sizes)
        else:
            kernels = Kernels(contender.load(), self.found.interface, self.constants)
            runner = runners.of_plan(self.instance, self.state, kernels)
        if self.device != "cpu" and contender.digest not in self.loaded:
            self.loaded.add(contender.digest)
            self._load_ahead(scope, contender, runner)
        return runner

    def _load_ahead(self, scope: Scope | None, candidate: Candidate, runner: Runner) -> None:
        """Do the host's share of a first call, for which nobody should have to wait."""
        graph = scope.region.graph if scope else self.found.graph
        if any("torch.compile(" in text for text in (candidate.source, *candidate.modules.values())):
            self._compile(self._case(scope), runner)
        elif graph and (candidate.launches or candidate.modules):
            with contextlib.suppress(Exception):  # whatever stops this will show when it runs, or needs real values
                offline.load_ahead(candidate, *graph.arguments)
        if scope is None and "aten.conv" in candidate.source:  # cuDNN times its algorithms on the first call
            with self.alone():
                self.whole.timed_call(runner)()

    def _compile(self, case: Case, runner: Runner) -> None:
        """Most of this is the CPU's work, so the GPU is held only while Inductor times kernels."""
        with torch_private.autotuning_inside(self.alone):
            case.timed_call(runner)()

    @functools.cached_property
    def calls(self) -> list[across.Call]:
        """Those across the range. Dynamo's guards keep a graph of the backend from the sizes that it cannot take."""
        found = []
        for call in across.calls(self.found.graph, self.whole, self.instance.examples) if self.found.graph else ():
            with (
                contextlib.suppress(*[BurnishError] * self.instance.from_backend),
                blamed_on(f"The model, with {call.name},", self.instance.file),
                self.untimed(),
            ):
                self.whole.reference(self.whole.with_own_state(self.tensors))(call.inputs())
                found.append(call)
        return found

    def survey(self) -> Survey:
        self.calls  # noqa: B018  # a range that the model cannot take is reported before the search
        return self.found

    def observe(self, graph: Graph) -> Graph:
        with self.alone() if _convolves(graph) else self.untimed():
            return observed(graph, self._values(graph))

    def ceilings(self) -> ceilings.Ceilings:
        with self.alone():
            return ceilings.measure(self.device)

    def compile_baseline(self, name: str) -> None:
        if name in self.compiled:
            return
        options = baselines.INDUCTOR_OPTIONS[name]
        model = torch.compile(self.instance.model, dynamic=False, options=options or None)
        runner = runners.of_model(self.instance, self.state, functools.partial(self.instance.call, model=model))
        with torch_private.inductor_options(options):
            self._compile(self.whole, runner)
        self.compiled[name] = model

    def check(self, scope: Scope | None, contender: Contender, patience: float) -> Verdict:
        """Every trial that fits in `patience` seconds."""
        runner, case = self.runner(scope, contender), self._case(scope)
        with self.untimed(scope):
            reordered = isinstance(contender, Candidate) and bool(contender.rewrites)
            verdict = case.check(runner, draws.TRIALS, reordered, patience)
            if scope is None and isinstance(contender, Candidate):
                return across.check(verdict, self.whole, runner, self.calls, reordered)
            return verdict

    def try_out(self, scope: Scope | None, contender: Contender, bar: float) -> Verdict:
        """A short timing; and, unless that is above `bar`, the example as a trial, which takes far longer."""
        (brief,) = self.race(scope, [contender], 0.008, both_ways=False)
        if brief.seconds > bar:
            return Verdict(outcome="slower", reason="it was timed, and not checked", timing=brief)
        runner, case = self.runner(scope, contender), self._case(scope)
        with self.untimed(scope):
            verdict = case.check(runner, [draws.EXAMPLE])
        return verdict.model_copy(update={"timing": brief}) if verdict.accepted else verdict

    def race(
        self, scope: Scope | None, contenders: Sequence[Contender], seconds: float, both_ways: bool = True
    ) -> list[Timing]:
        """A region's times only rank its candidates, so they are taken beside other work if that leaves them clear."""
        chosen, case = [self.runner(scope, contender) for contender in contenders], self._case(scope)
        with self.untimed(scope):
            race = timing.Race(self.device, both_ways and scope is None)
            for runner in chosen:
                race.enter(case.timed_call(runner))
                self.turns.give_way()
            if scope and self.turns.is_shared and (timings := race.beside_others(seconds)):
                return timings
            with self.alone():
                return race.run(seconds)

    def kernel_times(self, scope: Scope | None, contender: Contender) -> dict[str, float]:
        runner = self.runner(scope, contender)
        with self.alone():
            return timing.kernel_times(self._case(scope).timed_call(runner))


def _check_bytes(graph: Graph) -> float:
    """The oracle never holds all the weights in fp64."""
    inputs, weights = (
        sum(typical(graph.metas[name].nbytes) for name in names if name in graph.metas)
        for names in ([*graph.inputs, *graph.state], graph.weights)
    )
    return CHECK_COPIES * (weights / 4 + inputs + activation_bytes(graph))


def _tf32_by_flags(settings: Settings, graph: Graph) -> list[str]:
    """Where kernels may use TF32 only as long as PyTorch's flags allow it."""
    products = settings.tf32_by_flag and any(meta.dtype == torch.float32 for meta in graph.metas.values())
    is_asked_for = settings.precision != "default" and not settings.tf32_by_flag
    convolutions = settings.tf32_convolutions and graph.has_fp32_for_cudnn and not is_asked_for
    return ["products"] * products + ["convolutions"] * convolutions


def _convolves(graph: Graph) -> bool:
    """If so, cuDNN times its algorithms when it first runs."""
    return any(node.op.startswith("conv") for node in graph.nodes)


_court: Court | None = None


def convene(problem: Problem, card: Card | None, lock: Path) -> None:
    global _court
    _court = Court(problem, card, lock)


def hear(method: Callable[..., Any], *args: Any) -> Any:
    """Call a method of this worker's `Court`."""
    result = method(_court, *args)
    if _court is not None:
        _court.turns.free_memory()  # of what the method itself still held when it gave up the GPU
    return result
