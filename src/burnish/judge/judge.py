"""The judge, as the rest of Burnish sees it. Whatever a candidate does to its worker, a verdict comes back."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from burnish.device.cards import Card
from burnish.device.ceilings import Ceilings
from burnish.errors import BurnishError
from burnish.graph.graph import Graph
from burnish.judge import court
from burnish.judge.court import Contender, Court, Scope, Survey
from burnish.judge.verdict import Timing, Verdict
from burnish.judge.workers import Nursery, Worker, WorkerFailure
from burnish.problem.problem import Problem

LOADING_SECONDS = 900.0
TRIAL_SECONDS = 60.0
CHECK_SECONDS = 300.0


class Judge:
    def __init__(self, problem: Problem, card: Card | None, nursery: Nursery, home: Path) -> None:
        """`card` is the one that candidates are meant for, and `home` holds the lock on the problem's device."""
        self.problem, self.card, self.nursery = problem, card, nursery
        index = problem.settings.device.partition(":")[2] or "0"
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self.lock = home / f"gpu-{visible.split(',')[int(index)].replace('/', '-') if visible else index}.lock"
        self.worker: Worker | None = None
        self.waited = 0.0  # seconds spent queueing for the GPU

    def ask(self, function: Callable[..., Any], *args: Any, seconds: float, handles: Sequence[int] = ()) -> Any:
        """`function(court, *args)` in the worker. For `handles`, see `Worker.call`."""
        if self.worker is None or not self.worker.alive:
            self.worker = self.nursery.spawn()
            try:
                self._call(court.convene, self.problem, self.card, self.lock, seconds=LOADING_SECONDS)
            except WorkerFailure as failure:
                self.close()
                memory = " The system may have killed it for lack of memory." * ("no message" in str(failure))
                raise BurnishError(f"{self.problem.name} could not be run: {failure}.{memory}") from failure
            except BurnishError:
                self.close()
                raise
        try:
            return self._call(court.hear, function, *args, seconds=seconds, handles=handles)
        except WorkerFailure as failure:
            if "CUDA" in str(failure) or "AcceleratorError" in str(failure):  # a fault spoils the whole context
                self.close()
            raise

    def _call(self, function: Callable[..., Any], *args: Any, seconds: float, handles: Sequence[int] = ()) -> Any:
        assert self.worker is not None
        try:
            return self.worker.call(function, *args, seconds=seconds, handles=handles)
        finally:
            self.waited, self.worker.waited = self.waited + self.worker.waited, 0.0

    def survey(self) -> Survey:
        return self.ask(Court.survey, seconds=CHECK_SECONDS)

    def observe(self, graph: Graph) -> Graph:
        """The graph with the layouts of a real run."""
        return self.ask(Court.observe, graph, seconds=CHECK_SECONDS)

    def ceilings(self) -> Ceilings:
        return self.ask(Court.ceilings, seconds=CHECK_SECONDS)

    def compile_baseline(self, name: str, seconds: float) -> Verdict | None:
        """Why the baseline cannot be had, if it cannot."""
        try:
            self.ask(Court.compile_baseline, name, seconds=seconds)
        except WorkerFailure as failure:
            return Verdict(outcome=failure.outcome, reason=str(failure))
        return None

    def try_out(
        self, scope: Scope | None, contender: Contender, seconds: float = TRIAL_SECONDS, bar: float = math.inf
    ) -> Verdict:
        """A quick timing and, if it beats `bar`, a check on the example: enough to rank, not to accept."""
        return self._verdict(Court.try_out, scope, contender, bar, seconds=seconds)

    def check(self, scope: Scope | None, contender: Contender, patience: float = math.inf) -> Verdict:
        """The whole accuracy rule. A scope of None is the whole problem.

        `patience` is for the interpreter: trials that would not end within that many seconds are left out.
        """
        return self._verdict(
            Court.check, scope, contender, patience, seconds=CHECK_SECONDS + (patience < math.inf and patience)
        )

    def _verdict(self, *args: Any, seconds: float) -> Verdict:
        try:
            return self.ask(*args, seconds=seconds)
        except WorkerFailure as failure:
            return Verdict(outcome=failure.outcome, reason=str(failure))

    def race(self, scope: Scope | None, contenders: Sequence[Contender], seconds: float) -> list[Timing]:
        """Time contenders that have already run, interleaved, for about `seconds`."""
        return self.ask(Court.race, scope, contenders, seconds, seconds=CHECK_SECONDS)

    def kernel_times(self, scope: Scope | None, contender: Contender) -> dict[str, float]:
        return self.ask(Court.kernel_times, scope, contender, seconds=CHECK_SECONDS)

    def close(self) -> None:
        if self.worker is not None:
            self.worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
