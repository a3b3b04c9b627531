"""One problem, from start to result. The original and `torch.compile` are candidates too."""

import contextlib
import functools
import math
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from burnish.errors import BurnishError
from burnish.graph.attention import idle_seeds
from burnish.graph.floor import work_of
from burnish.graph.graph import Graph
from burnish.graph.source import as_pytorch, through_torch_compile
from burnish.judge import baselines
from burnish.judge.court import Contender
from burnish.judge.judge import Judge
from burnish.judge.verdict import Timing, Verdict
from burnish.judge.workers import WorkerFailure
from burnish.problem.candidate import Candidate, digest
from burnish.problem.problem import Problem
from burnish.problem.python_file import FileProblem
from burnish.search.planning import Planner, Progress
from burnish.search.result import OURS, Result, pack_constants
from burnish.search.workshop import Workshop

BASELINE_SECONDS = 600.0
RACE_SECONDS = 0.6
_INTERPRETED_BYTES, _INTERPRETED_FLOPS = 4e6, 4e9
"""What Triton's interpreter gets through in a second, at best."""


def key_of(problem: FileProblem) -> str:
    """Its folder decides what its imports mean."""
    return f"{problem.content_key()} {problem.path.resolve()}"


def stored(key: str | None, workshop: Workshop, budget: float) -> Result | None:
    """`key` stands for a problem's content. An earlier result serves unless a longer search could improve on it."""
    saved = workshop.store.run(digest(key, workshop.identity)) if key else None
    result = Result.model_validate_json(saved) if saved else None
    return result if result and (not result.exhausted or result.budget >= budget) else None


def reuse_or_optimize(
    problem: Problem, key: str | None, workshop: Workshop, budget: float, progress: Progress
) -> Result:
    if earlier := stored(key, workshop, budget):
        return earlier.model_copy(update={"from_store": True, "problem": problem.name})
    result, files = optimize(problem, workshop, budget, progress)
    if key and not any("out of memory" in note for note in result.notes):  # the card may be emptier next time
        others = set(files) - {str(problem.path.resolve())}  # its own content is in the key
        workshop.store.save_run(digest(key, workshop.identity), others, result.model_dump_json())
    return result


def optimize(
    problem: Problem,
    workshop: Workshop,
    budget: float,
    progress: Progress,
    against: Sequence[str] = baselines.CANDIDATES,
    profiled: bool = False,
    baseline_seconds: float = BASELINE_SECONDS,
) -> tuple[Result, tuple[str, ...]]:
    """The result, and the files that the problem read."""
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(1))
        judge = stack.enter_context(workshop.judge(problem))
        progress("loading and capturing")
        try:
            survey = judge.survey()
        except WorkerFailure as failure:
            raise BurnishError(f"{problem.name} could not be run across its sizes: {failure}.") from failure
        # On a GPU the baselines compile meanwhile, in a worker that no candidate can crash until it has been checked.
        # On the CPU that would disturb the timings.
        side_by_side = workshop.device != "cpu" and not survey.crowded
        referee = stack.enter_context(workshop.judge(problem)) if side_by_side else judge
        result = Result(
            problem=problem.name,
            machine=workshop.machine,
            winner="eager",
            interface=survey.interface,
            constants=pack_constants(survey.constants),
            budget=budget,
        )
        compile_all = functools.partial(_compile_baselines, result, referee, against, baseline_seconds)
        compiled = threads.submit(compile_all).result if side_by_side else compile_all
        if survey.graph is None:
            result.notes.append(f"No kernels were generated, because {survey.obstacle}.")
            if "DataDependent" in survey.obstacle:
                result.notes.append('Try torch.compile(model, backend="burnish"), which takes a model in pieces.')
        else:
            if workshop.timed:
                result.work, result.ceilings = work_of(survey.graph), workshop.ceilings(judge)
                result.floor = result.work.floor(result.ceilings)
            else:
                _refuse_if_too_large(survey.graph, budget)
            planner = Planner(workshop, judge, survey, survey.graph, start + budget, progress)
            planner.search()
            planner = planner.with_split_norms()
            progress("checking the whole model")
            result.candidate, result.verdict = _verified_plan(planner, math.inf if workshop.timed else budget)
            result.regions = [own.model_copy(update={"digest": key}) for key, own in reversed(planner.reports.items())]
            result.left_to_pytorch = planner.left_to_pytorch
            result.notes += planner.notes
            result.exhausted = planner.exhausted
        result.seconds, result.waited = time.monotonic() - start, judge.waited
        if not workshop.timed:
            result.winner = "plan" if result.candidate else "eager"
            return result, survey.files
        if side_by_side:
            judge.close()
        progress("compiling the baselines")
        compiled()
        progress("timing against the baselines")
        try:
            _decide(result, referee, [name for name in against if name not in result.failures], profiled, survey.graph)
        except WorkerFailure as failure:
            raise BurnishError(f"{problem.name} could not be timed: {failure}.") from failure
        return result, survey.files


def _refuse_if_too_large(graph: Graph, budget: float) -> None:
    work = work_of(graph)
    seconds = work.nbytes / _INTERPRETED_BYTES + (work.half_flops + work.float_flops) / _INTERPRETED_FLOPS
    if seconds > budget:
        raise BurnishError(
            f"Checking this problem once in Triton's interpreter would take over {seconds:.0f} s, and the budget is "
            f"{budget:.0f} s. Raise --budget, or make the problem smaller with --set."
        )


def _compile_baselines(result: Result, judge: Judge, names: Sequence[str], seconds: float) -> None:
    for name in names:
        start = time.monotonic() - judge.waited
        if result.failures.get(baselines.COMPILE, "").startswith("timed out"):
            result.failures[name] = f"not tried: it does more than {baselines.COMPILE}, which timed out"
        elif verdict := judge.compile_baseline(name, seconds):
            result.failures[name] = f"{verdict.outcome}: {verdict.reason}"
        elif name != baselines.EAGER:
            result.compile_seconds[name] = time.monotonic() - judge.waited - start


def _verified_plan(planner: Planner, patience: float) -> tuple[Candidate | None, Verdict | None]:
    """Regions that are each accurate enough may not be so together. Then as many are kept as pass."""
    if not (planner.chosen or planner.used or planner.layout.prepared):
        return None, None
    kept: list[str] = []
    best: tuple[Candidate | None, Verdict | None] = (None, None)
    groups = [list(planner.chosen)]
    while groups:
        keys = groups.pop()
        candidate = planner.plan(kept + keys)
        verdict = planner.verdict(candidate, patience)
        if verdict.accepted:
            kept, best = kept + keys, (candidate, verdict)
        elif len(keys) > 1 and verdict.outcome != "timed out":
            groups += [keys[len(keys) // 2 :], keys[: len(keys) // 2]]
        else:
            what = ", ".join(planner.reports[key].label for key in keys) or "The plan"
            planner.notes.append(f"{what} was rejected as part of the whole model: {verdict.reason}.")
            for key in keys:
                planner.reports[key].chosen = planner.reports[key].after = None
            if keys and not groups and not kept and planner.used:
                groups.append([])
    return best


def _decide(result: Result, judge: Judge, names: list[str], profiled: bool, graph: Graph | None) -> None:
    """Choose among the plan and the baselines that are candidates. Then time the choice afresh, beside them all."""
    options: dict[str, Contender] = {name: name for name in names if name in baselines.CANDIDATES}
    if result.candidate:
        options["plan"], fixed = result.candidate, not result.interface["sizes"]  # or each size would compile anew
        if result.candidate.rewrites and not result.candidate.modules and baselines.COMPILE in names and fixed:
            compiled = through_torch_compile(result.candidate)
            if judge.try_out(None, compiled, BASELINE_SECONDS).accepted:
                options["compiled plan"] = compiled
    first = dict(zip(options, judge.race(None, list(options.values()), RACE_SECONDS / 2)))
    seconds = {name: timing.seconds for name, timing in first.items()}
    seconds[baselines.EAGER] *= 0.98  # anything else must win by more than the noise
    for name in sorted(seconds, key=seconds.__getitem__):
        winner = options[name]
        if name in (baselines.EAGER, "plan"):
            break
        verdict = judge.check(None, winner)
        if verdict.accepted:
            if isinstance(winner, Candidate):
                result.candidate, result.verdict = winner, verdict
            break
        result.notes.append(f"{name} was faster, but did not pass: {verdict.reason}.")
    if graph and _is_all_on_the_gpu(graph):
        with contextlib.suppress(WorkerFailure):
            winner = _replayed_if_faster(result, winner, first[name], graph, judge)
    result.winner = "plan" if isinstance(winner, Candidate) else winner  # type: ignore[assignment]
    timings = judge.race(None, [*names, *[winner] * isinstance(winner, Candidate)], RACE_SECONDS)
    result.timings = dict(zip(names, timings)) | {OURS: timings[names.index(winner) if isinstance(winner, str) else -1]}
    if profiled and isinstance(winner, Candidate) and winner.modules:
        ours = {name for text in winner.modules.values() for name in re.findall(r"^def (\w+)", text, re.MULTILINE)}
        with contextlib.suppress(WorkerFailure):  # some systems let nobody trace the GPU
            times = judge.kernel_times(None, winner)
            result.generated_share = sum(times[name] for name in times.keys() & ours) / (sum(times.values()) or 1)


def _is_all_on_the_gpu(graph: Graph) -> bool:
    idle = idle_seeds(graph)
    return replace(graph, metas={name: own for name, own in graph.metas.items() if name not in idle}).devices == {
        "cuda"
    }


def _replayed_if_faster(result: Result, winner: Contender, timing: Timing, graph: Graph, judge: Judge) -> Contender:
    """The same kernels from a CUDA graph, if that spares the host more than the copies cost. A baseline that won
    inside a graph needs this as much as a plan does, and becomes one."""
    if not (timing.plain and timing.in_graph) or timing.plain < 1.1 * timing.in_graph:
        return winner
    plan, verdict = winner, result.verdict
    if isinstance(plan, str):
        if plan == baselines.COMPILE and graph.sizes:  # each size would compile anew
            return winner
        plan = as_pytorch(graph) if plan == baselines.EAGER else through_torch_compile(as_pytorch(graph))
        if not (verdict := judge.check(None, plan)).accepted:
            return winner
    note = "# Calls are replayed from a CUDA graph, which the runtime records."
    replayed = plan.followed_by(f"{note}\nREPLAY = True")
    before, after = judge.race(None, [winner, replayed], RACE_SECONDS / 4)
    held = plan is winner or after.seconds < 1.03 * before.seconds
    if not (held and after.plain and before.plain and after.plain < 0.97 * before.plain):
        return winner
    if plan is not winner:
        result.notes.append(f"No kernels beat {winner} inside a CUDA graph, so the result replays that from one.")
        for region in result.regions:
            region.chosen = region.after = None
    result.candidate, result.verdict = replayed, verdict
    return replayed
