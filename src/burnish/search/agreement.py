"""How far a result lies from the reference, element by element, which is how other projects' traces state it."""

import math

import torch
from pydantic import BaseModel

from burnish.errors import BurnishError
from burnish.judge import baselines
from burnish.judge.court import Contender, Court
from burnish.judge.workers import WorkerFailure
from burnish.problem.formats.definitions import Tolerance
from burnish.problem.python_file import FileProblem
from burnish.search.optimize import BASELINE_SECONDS
from burnish.search.result import Result
from burnish.search.workshop import Workshop


class Agreement(BaseModel):
    """On the example inputs, over all outputs."""

    absolute: float = 0.0  # the largest error
    relative: float = 0.0  # the same, over the reference's size or the absolute tolerance, whichever is larger
    within_sum: float = 1.0  # the least share of an output that is within the sum of both tolerances
    within_either: float = 1.0  # the same, for one of them
    finite: bool = True  # but for where both sides have -inf
    negative_infinity: bool = False  # whether there is such a place


def measure(workshop: Workshop, problem: FileProblem, result: Result) -> Agreement | None:
    """At its workload's tolerances. None unless the result was timed, and on a workload of the task's own."""
    if problem.task is None or problem.own_case is None or not result.timings:
        return None
    tolerance = problem.task.facts.workloads[problem.own_case].tolerance or Tolerance()
    winner = result.candidate if result.winner == "plan" and result.candidate else result.winner
    with workshop.judge(problem) as judge:
        try:
            return judge.ask(_compare, winner, tolerance.max_atol, tolerance.max_rtol, seconds=BASELINE_SECONDS)
        except WorkerFailure as failure:
            raise BurnishError(f"{problem.name} could not be compared with its reference: {failure}.") from failure


def _compare(court: Court, contender: Contender, atol: float, rtol: float) -> Agreement:
    runners, found = [court.runner(None, own) for own in (contender, baselines.EAGER)], Agreement()
    with court.alone():
        for pair in zip(*(court.whole.timed_call(runner)() for runner in runners), strict=True):
            ours, theirs = (torch.as_tensor(value).float() for value in pair)
            masked = (ours == -math.inf) & (theirs == -math.inf)
            error, size = (ours - theirs).abs()[~masked], theirs.abs()[~masked]
            found.negative_infinity |= bool(masked.any())
            if not bool(error.isfinite().all()):
                found.finite = False
            elif count := error.numel():
                found.absolute = max(found.absolute, float(error.max()))
                found.relative = max(found.relative, float((error / size.clamp(min=atol or 1e-8)).max()))
                found.within_sum = min(found.within_sum, int((error <= atol + rtol * size).sum()) / count)
                either = (error <= atol) | (error <= rtol * size)
                found.within_either = min(found.within_either, int(either.sum()) / count)
    return found
