"""Where a problem's time goes, and how far each part is from its floor."""

import collections
import contextlib
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from burnish.compiler.compile import Coverage
from burnish.device.ceilings import Ceilings
from burnish.device.lock import exclusive
from burnish.errors import BurnishError
from burnish.graph import source
from burnish.graph.floor import work_of
from burnish.graph.graph import Graph, Node, Ref
from burnish.graph.regions import Region
from burnish.judge import baselines, diagnosis
from burnish.judge.court import Court, Scope
from burnish.judge.foreign import tools, tracing
from burnish.judge.foreign.finding import Finding, sol_score
from burnish.judge.foreign.protocol import KernelFacts
from burnish.judge.judge import CHECK_SECONDS, Judge
from burnish.judge.verdict import Timing
from burnish.judge.workers import WorkerFailure
from burnish.problem.problem import Problem
from burnish.problem.submission import Submission
from burnish.search.checking import Checker, Rules

Bound = Literal["memory", "compute", "launches"]
LAUNCH_SECONDS = 2e-6
"""Roughly what one more small kernel adds to a CUDA graph, or one more operator to a run on the CPU."""


class RegionProfile(BaseModel):
    label: str
    modules: list[str]
    lines: list[str]
    repeats: int
    seconds: float  # for one of the repeats, in eager mode
    floor: float
    bound: Bound

    @property
    def above_floor(self) -> float:
        return self.repeats * (self.seconds - self.floor)


class Profile(BaseModel):
    problem: str
    device: str
    ceilings: Ceilings
    timings: dict[str, Timing]
    floor: float | None = None
    bound: Bound | None = None
    sol_scores: dict[str, float] = {}
    regions: list[RegionProfile] = []
    kernels: list[KernelFacts] = []  # the candidate's, or else eager mode's
    candidate: Finding | None = None
    notes: list[str] = []


def profile(checker: Checker, problem: Problem, submission: Submission | None, rules: Rules, ncu: bool) -> Profile:
    card, judge = checker.workshop.card, checker.judge(problem)
    if ncu:
        if card is None:
            raise BurnishError("--ncu needs a GPU.")
        if submission is not None and rules.sandbox:
            raise BurnishError(
                "Nsight Compute cannot read counters inside the sandbox. If you trust the candidate, pass --no-sandbox."
            )
        tools.find("ncu")
    survey, ceilings = judge.survey(), checker.ceilings(problem)
    result = Profile(problem=problem.name, device=checker.workshop.machine.device, ceilings=ceilings, timings={})
    if submission is not None:
        result.candidate = found = checker.check(problem, submission, rules)
        if found.timing:
            result.timings, result.kernels = found.baselines | {submission.name: found.timing}, found.kernels
    try:
        if not result.timings:
            names, result.notes = checker.rivals(problem, rules.against)
            checker.progress("timing the whole problem")
            result.timings = dict(zip(names, judge.race(None, names, 0.5)))
        if card and submission is None:
            result.kernels = judge.ask(_eager_kernels, seconds=CHECK_SECONDS)
    except WorkerFailure as failure:
        raise BurnishError(f"{problem.name} could not be timed: {failure}.") from failure
    if survey.graph is None:
        result.notes.append(f"There are no regions and no floor, because {survey.obstacle}.")
    else:
        result.floor, result.bound = work_of(survey.graph).floor(ceilings), bound_of(survey.graph, ceilings)
        best = min(
            timing.seconds for name, timing in result.timings.items() if not submission or name != submission.name
        )
        result.sol_scores = {name: sol_score(own.seconds, best, result.floor) for name, own in result.timings.items()}
        checker.progress("timing each region")
        result.regions = _regions(judge, survey.graph, ceilings, result.notes)
    if ncu and (result.candidate is None or result.candidate.accepted):
        checker.progress("reading counters with ncu")
        with checker.quarters(submission, rules) if submission else contextlib.nullcontext() as quarters:
            try:
                with exclusive(judge.lock):
                    result.kernels = tools.counters(checker.job(problem, submission, quarters, rules))
            except tools.ToolFailure as failure:
                result.notes.append(f"ncu could not read the counters: {failure}")
    diagnosis.annotate(result.kernels, card)
    return result


def bound_of(graph: Graph, ceilings: Ceilings) -> Bound:
    """Which takes longest in eager mode: the bytes that its operators move, its products, or its launches."""
    work, calls = work_of(graph), [node for node in graph.nodes if not node.is_view]
    moved = sum(work_of(region.graph).nbytes for node in calls if (region := _alone(graph, node)))
    costs: dict[Bound, float] = {
        "memory": ceilings.floor(moved, 0, 0),
        "compute": ceilings.floor(0, work.half_flops, work.float_flops),
        "launches": LAUNCH_SECONDS * len(calls),
    }
    return max(costs, key=costs.__getitem__)


def _eager_kernels(court: Court) -> list[KernelFacts]:
    with court.alone():
        call = court.whole.timed_call(court.runner(None, baselines.EAGER))
        call()
        return tracing.kernels_of(call)


def _alone(graph: Graph, node: Node) -> Region | None:
    """A call that the compiler leaves to PyTorch, as a region of its own."""
    names = (*node.reads, *node.outputs)
    if node.is_view or not node.reads or not node.outputs or not all(name in graph.metas for name in names):
        return None
    own = {name: f"value_{place}" for place, name in enumerate(names)}
    inner = Graph(
        inputs=tuple(own[name] for name in node.reads),
        weights={},
        state={},
        nodes=(replace(node.renamed(own), module="", line=""),),
        outputs=tuple(Ref(own[name]) for name in node.outputs),
        metas={own[name]: graph.metas[name] for name in names},
    )
    return Region(inner, {new: old for old, new in own.items()}, (node,))


def _regions(judge: Judge, graph: Graph, ceilings: Ceilings, notes: list[str]) -> list[RegionProfile]:
    layout = Coverage(graph).layout()
    alike = collections.defaultdict(list)
    for step in (*layout.prepared, *layout.steps):
        if (region := step if isinstance(step, Region) else _alone(graph, step)) and region.reads:
            alike[region.graph.digest].append(region)
    found = []
    for regions in alike.values():
        first, nodes = regions[0], [node for region in regions for node in region.nodes]
        try:
            (timing,) = judge.race(Scope(graph, first), [source.as_pytorch(first.graph)], 0.02)
        except WorkerFailure as failure:
            notes.append(f"{first.label} could not be run by itself: {failure}.")
            continue
        found.append(
            RegionProfile(
                label=first.label,
                modules=list(dict.fromkeys(node.module for node in nodes if node.module)),
                lines=list(dict.fromkeys(node.line for node in nodes if node.line)),
                repeats=len(regions),
                seconds=timing.seconds,
                floor=work_of(first.graph).floor(ceilings),
                bound=bound_of(first.graph, ceilings),
            )
        )
    return sorted(found, key=lambda region: -region.above_floor)
