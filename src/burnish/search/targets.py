"""The parts of a compiler's result that a model or an agent can work on, each as a problem of its own."""

import ast
import collections
import contextlib
import functools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from burnish.compiler.compile import Coverage, regions_of
from burnish.errors import BurnishError
from burnish.graph import classes, rewrites, source
from burnish.graph.execute import bind, values_of
from burnish.graph.floor import Work, work_of
from burnish.graph.graph import Graph, Node, Ref
from burnish.graph.regions import Layout, Region, region_of
from burnish.judge import baselines, domains, draws
from burnish.judge.court import Court, Scope
from burnish.judge.foreign.examiner import Rival
from burnish.judge.judge import CHECK_SECONDS, Judge
from burnish.judge.workers import WorkerFailure
from burnish.keys import redacted
from burnish.problem.candidate import Candidate, digest
from burnish.problem.draft import Draft, OwnKernel
from burnish.problem.problem import Domain, Problem
from burnish.problem.python_file import FileProblem
from burnish.problem.recorded import RecordedProblem
from burnish.runtime import trees
from burnish.search.carrying import Signature
from burnish.search.checking import Against, Checker
from burnish.search.result import OURS, Result
from burnish.torch_private import pytree

WHOLE = "whole"
EXAMPLE = "the example's sizes"
BEST = "the compiler's best"
MOST_REGIONS, SMALL_MODEL = 4, 60
"""A search works on so many regions; and on the whole model too, if it has at most so many calls."""


@dataclass(frozen=True)
class Shape:
    """A problem to judge on, and what an attempt must beat there."""

    problem: Problem
    rivals: Mapping[str, Rival]
    against: Against = "none"


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    label: str
    task: str  # what the store keeps its attempts under
    reference: str  # a problem file
    start: Draft
    graph: Graph | None
    signature: Signature | None  # None if no plan could call a kernel for it
    incumbent: str  # stands for what attempts are timed against
    seconds: float  # that the compiler's best takes
    work: Work | None
    floor: float | None
    recorder: Callable[[], dict[str, Shape]]
    repeats: int = 1
    is_users: bool = False  # whether it starts from the user's own kernel

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        return self.recorder()

    def gap(self, speedup: float = 1.0) -> float:
        """The seconds that could still be saved. The floor is rough, so some always could."""
        now = self.seconds / speedup
        return self.repeats * max(now - (self.floor or 0), 0.05 * now)


@dataclass
class Site:
    """A result, taken apart again."""

    problem: Problem
    result: Result
    checker: Checker
    key: str  # stands for the problem's content
    kernel: OwnKernel | None = None
    folder: tempfile.TemporaryDirectory[str] = field(
        default_factory=lambda: tempfile.TemporaryDirectory(prefix="burnish-")
    )

    @property
    def judge(self) -> Judge:
        return self.checker.judge(self.problem)

    @functools.cached_property
    def captured(self) -> Graph | None:
        return self.judge.survey().graph

    @functools.cached_property
    def rewritten(self) -> Graph:
        assert self.captured is not None
        graph, rules = self.captured, rewrites.REWRITES | {rewrites.split_norm.__name__: rewrites.split_norm}
        for name in self.rewrites:
            graph = self.judge.observe(rewrites.apply(graph, rules[name]) or graph)
        return graph

    @property
    def rewrites(self) -> tuple[str, ...]:
        return self.result.candidate.rewrites if self.result.candidate else ()

    @functools.cached_property
    def layout(self) -> Layout:
        """The compiler's, but that each call which it leaves to PyTorch is a region too."""
        graph = self.rewritten
        layout = regions_of(graph) if self.checker.workshop.generates else Coverage(graph).layout()
        graph, readers = layout.graph, layout.graph.readers()
        frozen = {*graph.weights, *(name for node in layout.prepared for name in node.outputs)}

        def alone(node: Node) -> Node | Region:
            fits = node.is_pure and not node.is_view and all(n in graph.metas for n in (*node.reads, *node.outputs))
            return region_of(graph, [node], frozen, readers) if fits and node not in layout.joined else node

        return replace(layout, steps=tuple(alone(step) if isinstance(step, Node) else step for step in layout.steps))

    @functools.cached_property
    def chosen(self) -> dict[str, Candidate]:
        """The compiler's kernels, by the digests of their regions' graphs."""
        names, plan = {own.digest: own.chosen for own in self.result.regions if own.chosen}, self.result.candidate
        keys = [key for key in dict.fromkeys(region.graph.digest for region in self.layout.regions) if key in names]
        if plan is None or len(keys) != len(plan.modules):
            return {}
        return {
            key: Candidate(name=names[key], source=text, knobs=plan.knobs.get(module, {}))
            for key, (module, text) in zip(keys, plan.modules.items())
        }

    @functools.cached_property
    def regions(self) -> list[Target]:
        """Those furthest above their floor first."""
        alike = collections.defaultdict(list)
        for region in self.layout.regions if self.captured else ():
            if region.graph.inputs and (region.outputs or region.graph.written):
                alike[region.graph.digest].append(region)
        found = []
        for first, *others in alike.values():
            self.checker.progress(f"timing the regions: {first.label}")
            with contextlib.suppress(WorkerFailure):  # it cannot be run by itself
                found.append(self._region(first, 1 + len(others)))
        return sorted(found, key=lambda target: -target.gap())

    def _region(self, region: Region, repeats: int) -> Target:
        graph, scope, compiled = region.graph, Scope(self.rewritten, region), self.chosen.get(region.graph.digest)
        best, work = compiled or source.as_pytorch(graph), work_of(graph)
        (timing,) = self.judge.race(scope, [best], 0.02)
        known = self.judge.ask(_domains, scope, seconds=CHECK_SECONDS)
        reference = classes.problem_file(graph, known)
        return Target(
            name=graph.digest[:6],
            label=region.label,
            task=digest(graph.digest, self.problem.settings.precision),
            reference=reference,
            start=Draft.of(classes.presented(compiled, graph) if compiled else classes.as_model_new(graph)),
            graph=graph,
            signature=Signature.of_region(graph),
            incumbent=best.digest,
            seconds=timing.seconds,
            work=work,
            floor=work.floor(self.checker.ceilings(self.problem)),
            recorder=functools.partial(self._recorded, scope, reference, known, best),
            repeats=repeats,
        )

    def _recorded(self, scope: Scope, text: str, known: dict[str, Domain], best: Candidate) -> dict[str, Shape]:
        folder = Path(tempfile.mkdtemp(dir=self.folder.name))
        (path := folder / "problem.py").write_text(text, "utf-8")
        precision: Any = "default" if self.problem.settings.precision == "default" else "tf32"  # casts are in the graph
        settings = replace(self.problem.settings, dtype=None, precision=precision, domains=known, inplace=False)
        try:
            recorded = self.judge.ask(_record, scope, folder, seconds=CHECK_SECONDS)
        except WorkerFailure as failure:
            raise BurnishError(f"The inputs of {scope.region.label} could not be recorded: {failure}.") from failure
        problem = functools.partial(RecordedProblem, name=scope.region.label, path=path, settings=settings)
        return {name: Shape(problem(values=file), {BEST: Rival(best, sizes)}) for name, file, sizes in recorded}

    @functools.cached_property
    def whole(self) -> Target:
        """The problem as the user wrote it. A kernel for it may fuse across regions."""
        graph, result = self.captured, self.result
        signature = self.judge.ask(_signature, seconds=CHECK_SECONDS)
        plan = result.candidate or (graph and source.as_pytorch(graph))
        if self.kernel is not None:
            start = self.kernel.draft
        elif graph and plan and signature:
            start = Draft.of(classes.presented(plan, graph, "*args, **kwargs"))
        else:
            why = "its arguments cannot be written as Python literals" if graph else self.judge.survey().obstacle
            raise BurnishError(f"There is no kernel to start from for the whole model, because {why}.")
        if isinstance(self.problem, FileProblem):
            reference = redacted(f"{ast.unparse(self.problem.parse())}\n")
        else:
            reference = classes.problem_file(graph, {}) if graph else ""
        shape = Shape(self.problem, {}, "compile" if result.winner == baselines.COMPILE else "eager")
        if result.winner == "plan" and plan:
            shape = Shape(self.problem, {BEST: Rival(plan)})
        return Target(
            name=WHOLE,
            label="your kernel" if self.kernel else "the whole model",
            task=digest(self.key, self.kernel and (start.candidate.digest, start.entry)),
            reference=reference,
            start=start,
            graph=graph,
            signature=signature,
            incumbent=plan.digest if result.winner == "plan" and plan else result.winner,
            seconds=result.timings[OURS].seconds,
            work=result.work,
            floor=result.floor,
            recorder=lambda: {EXAMPLE: shape},
            is_users=self.kernel is not None,
        )

    def everything(self) -> list[Target]:
        if self.kernel is not None or not self.regions:
            return [self.whole]
        with contextlib.suppress(BurnishError):
            return [*self.regions, self.whole]
        return self.regions

    def likeliest(self) -> list[Target]:
        """Those that a search works on."""
        targets = self.everything()
        if targets[0].name == WHOLE:
            return targets
        small = len(self.rewritten.nodes) <= SMALL_MODEL and len(self.layout.regions) > 1
        return self.regions[:MOST_REGIONS] + [own for own in targets if own.name == WHOLE and small]

    def target(self, name: str) -> Target:
        if name == WHOLE:
            return self.whole
        if (found := next((own for own in self.everything() if own.name == name), None)) is None:
            names = ", ".join(own.name for own in self.everything())
            raise BurnishError(f"{self.problem.name} has no region {name}. It has: {names}.")
        return found


def _values(court: Court, scope: Scope, inputs: list[torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
    """What a region reads in a call on these inputs, and the sizes of that call."""
    sizes = {name: inputs[place].shape[dim] for name, (place, dim) in scope.graph.size_places.items()}
    inner, values = scope.region.graph.at(sizes), bind(scope.graph, court.tensors, inputs)
    values |= {name: draws.duplicate(values[name]) for name in scope.graph.written if name in values}
    recorded = zip((*inner.inputs, *inner.weights), values_of(scope.graph.at(sizes), values, scope.region.reads))
    return {name: inner.metas[name].empty(value.device).copy_(value) for name, value in recorded}, sizes


def _domains(court: Court, scope: Scope) -> dict[str, Domain]:
    with court.alone():
        values, _ = _values(court, scope, court.whole.inputs)
        return domains.infer(scope.region.graph.at(), values, domains.of_region(scope.keys, court.whole.domains))


def _record(court: Court, scope: Scope, folder: Path) -> list[tuple[str, Path, dict[str, int]]]:
    """For the example; and, where sizes vary, for the smallest call and the largest."""
    graph, found = scope.region.graph, list[tuple[str, Path, dict[str, int]]]()
    calls = sorted(court.calls, key=lambda call: work_of(call.graph).nbytes) if graph.sizes else []
    with court.alone():
        for call in [None, *calls[:1], *calls[-1:]]:
            values, sizes = _values(court, scope, call.inputs() if call else court.whole.inputs)
            if all(sizes != earlier for *_, earlier in found):
                inputs, hidden = (
                    {n: values[n] for n in graph.inputs},
                    {n: sizes[n] for n in classes.hidden_sizes(graph)},
                )
                arguments = ((), inputs | hidden) if hidden else (tuple(inputs.values()), {})
                found.append((call.name if call else EXAMPLE, folder / f"{len(found)}.pt", sizes))
                torch.save(({name: values[name] for name in graph.weights}, *arguments), found[-1][1])
    return found


def _signature(court: Court) -> Signature | None:
    graph, instance = court.found.graph, court.instance
    if graph is None or not all(name in graph.metas for name in (*graph.inputs, *graph.weights, *graph.state)):
        return None
    names = iter(graph.inputs)
    call = trees.map_tensors(lambda _: Ref(next(names)), (instance.args, instance.kwargs))
    init = instance.init or ((), {})
    if instance.holders or not _is_plain([init, pytree.tree_map_only(Ref, lambda _: None, call)]):
        return None
    return Signature(graph, call, init, instance.model.training, instance.settings.dtype)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    return isinstance(value, trees.PLAIN) or (isinstance(value, (list, tuple)) and all(map(_is_plain, value)))
