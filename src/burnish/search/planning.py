"""From a captured graph to the best plan for it: rewrites first, then kernels region by region."""

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from burnish.compiler.compile import RegionCompiler, regions_of
from burnish.device.cards import cores
from burnish.errors import BurnishError, describe
from burnish.graph import rewrites, source
from burnish.graph.floor import contraction_seconds, work_of
from burnish.graph.graph import Graph
from burnish.graph.regions import Layout, Region, cut
from burnish.judge.court import Scope, Survey
from burnish.judge.judge import Judge
from burnish.judge.verdict import Verdict
from burnish.judge.workers import WorkerFailure
from burnish.problem.candidate import Candidate, digest
from burnish.search.in_context import InContext
from burnish.search.result import RegionResult, Trial
from burnish.search.schedules import ScheduleProposer
from burnish.search.tuner import Tuner, screened
from burnish.search.workshop import Workshop

Progress = Callable[[str], None]
FP32_ERROR = 2e-6
"""A convolution that is further off than this, relative to its result, has used TF32."""
SHORT_KERNEL = 100e-6
"""Seconds. Between longer kernels the gaps do not count."""
LONG_PLAN, MAX_FOR_INDUCTOR = 8, 3
"""Regions."""


@dataclass(frozen=True)
class _Begun:
    """By the digest of each region's graph."""

    proposers: dict[str, tuple[Region, ScheduleProposer]]
    tuners: dict[str, Tuner]


@dataclass
class Planner:
    workshop: Workshop
    judge: Judge
    survey: Survey
    graph: Graph
    deadline: float
    progress: Progress
    used: tuple[str, ...] = ()  # rewrites
    chosen: dict[str, Candidate] = field(default_factory=dict)  # by the digest of a region's graph
    reports: dict[str, RegionResult] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # on whole plans
    exhausted: bool = False
    layout: Layout = field(init=False)

    def search(self) -> None:
        """Rewrites that are accurate and worth it are kept. They are checked together, or else one by one."""
        if self.workshop.card and not self.workshop.generates:
            self.notes.append(
                "No kernels were generated: that needs Triton, and NVIDIA compute capability 8.0 or more."
            )
        original, notes = self.graph, list(self.notes)
        self._rewrite_each(checked=False)
        begun = self._begin() if self.workshop.timed else None  # rewrites seldom fail, so builders need not wait
        if self.used and not (verdict := self._rewritten_verdict(self.graph, self.used)).accepted:
            for tuner in begun.tuners.values() if begun else ():
                tuner.stop()
            self.graph, tried, self.used, self.notes, begun = original, self.used, (), notes, None
            if len(tried) == 1:
                self.notes.append(f"The rewrite {tried[0]} was left out: {verdict.reason}.")
            self._rewrite_each(checked=True, without=tried * (len(tried) == 1))
        self._choose_kernels(begun or self._begin())

    def with_split_norms(self) -> "Planner":
        """This plan, or one with its norms split, if that is faster. Only tuned kernels can show whether it is, so it
        is searched for in the time that is left. Regions that it leaves alone have their verdicts in the store."""
        if not (self.chosen and self.workshop.timed) or self.exhausted or time.monotonic() > self.deadline:
            return self
        try:
            if (graph := rewrites.apply(self.graph, rewrites.split_norm)) is None:
                return self
            used = (*self.used, rewrites.split_norm.__name__)
            rival = replace(
                self, graph=self.judge.observe(graph), used=used, chosen={}, reports={}, notes=[*self.notes]
            )
            rival._choose_kernels(rival._begin())
            return rival if self._is_beaten_by(rival.plan()) else self
        except BurnishError:
            raise
        except Exception as error:
            self.notes.append(f"The rewrite {rewrites.split_norm.__name__} was left out: {describe(error)}.")
            return self

    def _is_beaten_by(self, plan: Candidate) -> bool:
        ours, theirs = self.judge.race(None, [self.plan(), plan], 0.1)
        return theirs.seconds < 0.99 * ours.seconds and self.verdict(plan).accepted

    def _choose_kernels(self, begun: _Begun) -> None:
        self._tune(begun) if self.workshop.timed else self._choose_untimed(begun.proposers)

    def _begin(self) -> _Begun:
        """Cut the graph, and have each region's first candidates compiled."""
        self.reports = {}
        self.layout = regions_of(self.graph) if self.workshop.generates else cut(self.graph, lambda node: False)
        repeats = collections.Counter(region.graph.digest for region in self.layout.regions)
        regions = {region.graph.digest: region for region in reversed(self.layout.regions) if region.reads}
        with ThreadPoolExecutor(cores()) as threads:
            begun = {key: threads.submit(self._proposer, region, self._tf32(region)) for key, region in regions.items()}
        proposers: dict[str, tuple[Region, ScheduleProposer]] = {}
        for key, region in regions.items():
            where = next((node.module or node.line for node in region.nodes if node.module or node.line), "")
            self.reports[key] = RegionResult(label=region.label, where=where, repeats=repeats[key])
            try:
                proposers[key] = region, begun[key].result()
            except Exception as error:  # a gap in the compiler costs one region, not the run
                self.notes.append(f"The compiler failed on {region.label}, which stays with PyTorch: {describe(error)}")
        tuners = {key: self._tuner(key, *own) for key, own in proposers.items() if self.workshop.timed}
        return _Begun(proposers, tuners)

    def _tuner(self, key: str, region: Region, proposer: ScheduleProposer) -> Tuner:
        workshop, scope, note = self.workshop, Scope(self.graph, region), self._noting(self.reports[key])
        assert workshop.builders is not None
        context = digest(workshop.identity, key, self.survey.tf32)
        tuner = Tuner(scope, proposer, self.judge, workshop.builders, workshop.store, context, note)
        if len(self.layout.regions) == 1:
            tuner.whole = lambda candidate: self.verdict(self._plan({key: candidate}))
        tuner.start(proposer.first())
        return tuner

    def _proposer(self, region: Region, tf32: tuple[bool, bool]) -> ScheduleProposer:
        card, builders, advice = self.workshop.card, self.workshop.builders, self.workshop.experience.advice
        assert card is not None and builders is not None
        hurried = self.workshop.timed and len(self.layout.regions) >= LONG_PLAN
        return ScheduleProposer(RegionCompiler(region.graph, card, tf32), builders.map, advice(region.graph), hurried)

    def plan(self, keys: list[str] | None = None) -> Candidate:
        """With only the regions in `keys` replaced, if that is given."""
        return self._plan(self.chosen if keys is None else {key: self.chosen[key] for key in keys})

    def verdict(self, plan: Candidate, patience: float = math.inf) -> Verdict:
        if plan.digest not in self.verdicts:
            self.verdicts[plan.digest] = self.judge.check(None, plan, patience)
        return self.verdicts[plan.digest]

    def _plan(self, chosen: dict[str, Candidate]) -> Candidate:
        return source.plan(self.layout, chosen, "generated kernels" if chosen else "PyTorch calls", self.used)

    @property
    def left_to_pytorch(self) -> list[str]:
        plain = (node for node in self.layout.calls if node.outputs and not node.is_view)
        return sorted({node.op for node in plain}) if self.workshop.generates else []

    def _rewrite_each(self, checked: bool, without: tuple[str, ...] = ()) -> None:
        for name, rule in rewrites.REWRITES.items():
            try:
                if name not in without and (changed := rewrites.apply(self.graph, rule)) and self._pays(name, changed):
                    if checked and not (verdict := self._rewritten_verdict(changed, (*self.used, name))).accepted:
                        self.notes.append(f"The rewrite {name} was left out: {verdict.reason}.")
                    else:
                        self.graph, self.used = self.judge.observe(changed), (*self.used, name)
            except BurnishError:
                raise
            except Exception as error:
                self.notes.append(f"The rewrite {name} was left out: {describe(error)}.")

    def _rewritten_verdict(self, graph: Graph, used: tuple[str, ...]) -> Verdict:
        self.progress(f"checking the rewrite {used[-1]}")
        return self.verdict(source.as_pytorch(graph, rewrites=used))

    def _pays(self, name: str, changed: Graph) -> bool:
        """Fused kernels gain by smaller contractions, and by a few other rewrites. Other gains are raced."""
        workshop, layout = self.workshop, name == rewrites.channels_last.__name__
        if not workshop.timed:
            return self._has_time() and not layout  # only a race can choose a layout
        if workshop.generates:
            if layout and sum(node.op.startswith("conv") for node in changed.nodes) == 1:
                return False  # it converts its own input, and no other is there to gain
            if name in rewrites.ALWAYS_PAY:
                return True
            ceilings = workshop.ceilings(self.judge)
            before, after = (
                contraction_seconds(cut(g, lambda _: False).calls, g, ceilings) for g in (self.graph, changed)
            )
            if after < 0.9 * before:
                return True
        if not self._has_time():
            return False
        self.progress(f"trying the rewrite {name}")
        old, new = self.judge.race(None, [source.as_pytorch(self.graph), source.as_pytorch(changed)], 0.05)
        return new.seconds < 0.98 * old.seconds

    def _has_time(self) -> bool:
        self.exhausted |= (late := time.monotonic() > self.deadline)
        return not late

    def _tf32(self, region: Region) -> tuple[bool, bool]:
        """cuDNN may not use TF32 where it is allowed, as with few channels or with groups. Nor may a kernel, then."""
        if not self.workshop.timed:  # nor does the reference on a CPU
            return False, False
        products, convolutions = self.survey.tf32
        if convolutions and region.graph.has_fp32_for_cudnn:
            error = self.judge.try_out(Scope(self.graph, region), source.as_pytorch(region.graph)).reference_error
            convolutions = error is None or error > FP32_ERROR
        return products, convolutions

    def _tune(self, begun: _Begun) -> None:
        workshop, proposers, tuners = self.workshop, begun.proposers, begun.tuners
        gaps = {}
        for key, tuner in tuners.items():
            report, graph = self.reports[key], tuner.scope.region.graph
            report.work = work_of(graph)
            report.floor = report.work.floor(workshop.ceilings(self.judge))
            try:
                report.before = self.judge.race(tuner.scope, [source.as_pytorch(graph)], 0.005)[0].seconds
                gaps[key] = report.repeats * max(report.before - report.floor, 0.05 * report.before)
            except WorkerFailure as failure:
                self.notes.append(
                    f"{report.label} stays with PyTorch, because it could not be run by itself: {failure}."
                )
        order = sorted(gaps, key=gaps.__getitem__, reverse=True)
        spare = (
            0.2 * max(self.deadline - time.monotonic(), 0) * (len(self.layout.regions) >= LONG_PLAN)
        )  # for whole plans
        for place, key in enumerate(order):
            tuner, report, now = tuners[key], self.reports[key], time.monotonic()
            try:
                for ahead, other in enumerate(order[place : place + 2] * (now < self.deadline)):  # so no core idles
                    tuners[other].start(tuners[other].proposer.propose({}), 1 + ahead * cores())
                share = 0.9 * (self.deadline - spare - now) * gaps[key] / sum(gaps.values())
                tuner.search(now + share, insist=not place or now < self.deadline)
            except BurnishError:
                raise
            except Exception as error:
                self.notes.append(f"The compiler failed on a schedule for {report.label}: {describe(error)}")
            self.exhausted |= tuner.exhausted
            self.progress(f"{report.label}: checking the leaders")
            if winner := tuner.winner():
                self.chosen[key], report.after = winner
                report.chosen = winner[0].name
            elif tuner.tried and not tuner.times:
                _, first = next(iter(tuner.tried.values()))
                self.notes.append(
                    f"No kernel for {report.label} passed. The first was {first.outcome}: {first.reason}."
                )
            workshop.experience.learn(tuner.scope.region.graph, proposers[key][1].race(tuner.times))
            del gaps[key]
        self._ask_inductor(tuners)
        self._settle_in_context(InContext(tuners, {key: own for key, (_, own) in proposers.items()}, self._race))

    def _ask_inductor(self, tuners: dict[str, Tuner]) -> None:
        """For the few regions that are still furthest above their floor. A short plan meets it whole, as a baseline."""
        reports = {key: self.reports[key] for key in tuners if self.reports[key].before}
        seconds = {key: report.after or report.before or 0 for key, report in reports.items()}
        gaps = {key: own.repeats * (seconds[key] - 2 * (own.floor or 0)) for key, own in reports.items()}
        total = sum(own.repeats * seconds[key] for key, own in reports.items())
        for key in sorted(gaps, key=gaps.__getitem__, reverse=True)[:MAX_FOR_INDUCTOR]:
            long = len(self.layout.regions) >= LONG_PLAN and not self.graph.sizes
            if long and gaps[key] > total / 10 and time.monotonic() < self.deadline:
                self.progress(f"{reports[key].label}: trying Inductor")
                rival = source.through_torch_compile(source.as_pytorch(tuners[key].scope.region.graph))
                if after := tuners[key].challenge(rival, self.chosen.get(key)):
                    self.chosen[key], reports[key].after, reports[key].chosen = rival, after, rival.name

    def _settle_in_context(self, context: InContext) -> None:
        seconds = {key: self.reports[key].repeats * (self.reports[key].after or 0) for key in self.chosen}
        launches = sum(self.reports[key].repeats * candidate.launches for key, candidate in self.chosen.items())
        if not self.workshop.card or launches < 2 or sum(seconds.values()) > SHORT_KERNEL * launches:
            return
        self.progress("racing whole plans")
        with contextlib.suppress(WorkerFailure):
            chosen = context.overlapped(self.chosen) if self.workshop.card.has_tma else self.chosen
            if len(self.layout.regions) >= LONG_PLAN:
                chosen = context.refined(chosen, seconds, self.deadline)
            if chosen is not self.chosen and self.verdict(self._plan(chosen)).accepted:
                self.chosen = chosen
                for key, candidate in chosen.items():
                    self.reports[key].chosen = candidate.name

    def _race(self, plans: Sequence[dict[str, Candidate]]) -> list[float]:
        timings = self.judge.race(None, [*map(self._plan, plans)], 0.05 * len(plans))
        return [timing.seconds for timing in timings]

    def _noting(self, report: RegionResult) -> Callable[[Trial], None]:
        def note(trial: Trial) -> None:
            report.trials.append(trial)
            times = [t.verdict.timing.seconds for t in report.trials if t.verdict.timing]
            best = f", best {report.before / min(times):.2f}x eager" if times and report.before else ""
            self.progress(f"{report.label}: {len(report.trials)} candidates{best}")

        return note

    def _choose_untimed(self, proposers: dict[str, tuple[Region, ScheduleProposer]]) -> None:
        """With no card to race on, take the likeliest schedule that compiles within the target's limits."""
        builders = self.workshop.builders
        assert builders is not None
        started = {key: builders.submit(p.first()[0], region.graph) for key, (region, p) in proposers.items()}
        for key, (region, proposer) in proposers.items():
            report, choice = self.reports[key], proposer.first()[0]
            self.progress(f"compiling {report.label} for {builders.card.name}")
            refusal = screened(started[key].result())
            others = [*itertools.islice(proposer.propose({}), 12), *proposer.first()[1:]] if refusal else []
            while refusal and others:
                refusal = screened(builders.submit(choice := others.pop(0), region.graph).result())
            if refusal is None:
                self.chosen[key], report.chosen = choice, choice.name
            else:
                self.notes.append(f"{report.label} stays with PyTorch: {refusal.reason}.")
