"""One card, and the work that it can be given. A problem's candidates and baselines all run on the same one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from burnish.judge.foreign.finding import Finding
from burnish.problem.python_file import FileProblem
from burnish.problem.submission import Submission
from burnish.search import agreement
from burnish.search.checking import Checker, Rules
from burnish.search.optimize import optimize
from burnish.search.planning import Progress
from burnish.search.result import Machine, Result
from burnish.search.workshop import Workshop


@dataclass(frozen=True, kw_only=True)
class Search:
    """What is asked of one."""

    budget: float
    against: tuple[str, ...]
    baseline_seconds: float
    traced: bool = False  # whether to measure what a trace states


Found = tuple[Result, agreement.Agreement | None]


class StationLost(Exception):
    """Its process or its machine went away, through no known fault of the job's."""


class StationAbsent(StationLost):
    """It was gone before the job began."""


class Station(Protocol):
    machine: Machine
    seats: int  # how many searches it can have in progress

    def optimize(self, problem: FileProblem, search: Search, progress: Progress) -> Found: ...

    def check(self, problem: FileProblem, submission: Submission, rules: Rules) -> Finding:
        """For one thread at a time."""

    def successor(self, wanted: Callable[[], bool]) -> "Station | None":
        """To take its place once it is lost. It is waited for only while it is `wanted`."""

    def close(self) -> None: ...


class LocalStation:
    def __init__(self, device: str, cores: int, target: str | None = None) -> None:
        """`cores` is its share of the machine's."""
        self.workshop = Workshop(device, target, cores=cores)
        self.machine, self.seats = self.workshop.machine, 1 if device == "cpu" else max(cores // 2, 1)
        self.checker: Checker | None = None

    def _placed(self, problem: FileProblem) -> FileProblem:
        return replace(problem, settings=replace(problem.settings, device=self.workshop.device))

    def optimize(self, problem: FileProblem, search: Search, progress: Progress) -> Found:
        workshop, problem = self.workshop, self._placed(problem)
        profiled = workshop.device != "cpu"
        result, _ = optimize(
            problem, workshop, search.budget, progress, search.against, profiled, search.baseline_seconds
        )
        return result, agreement.measure(workshop, problem, result) if search.traced else None

    def check(self, problem: FileProblem, submission: Submission, rules: Rules) -> Finding:
        self.checker = self.checker or Checker(self.workshop.device)
        return self.checker.check(self._placed(problem), submission, rules)

    def successor(self, wanted: Callable[[], bool]) -> None:
        return None

    def close(self) -> None:
        self.workshop.close()
        if self.checker:
            self.checker.close()
