"""The search loop: propose, compile in parallel, prune, race. It does not care who writes the candidates."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field
from typing import Protocol

from burnish.graph.source import as_pytorch
from burnish.judge.builders import Builders, Built
from burnish.judge.court import Scope
from burnish.judge.judge import Judge
from burnish.judge.verdict import Verdict
from burnish.judge.workers import WorkerFailure
from burnish.problem.candidate import REPAIR, Candidate
from burnish.search.result import Trial
from burnish.store.store import Store

MAX_SPILLED_BYTES = 384
"""For each thread."""
MAX_ROUNDS = 4
WORTHWHILE = 0.985
"""A round that does not bring the best time below this share of what it was is the last."""
FINALISTS = 4
CLEARLY = 0.95


class Proposer(Protocol):
    def first(self) -> list[Candidate]:
        """The few likeliest candidates."""

    def propose(self, times: Mapping[str, float]) -> Iterable[Candidate]:
        """More to try, likeliest first, given the seconds of those that passed so far, by digest."""

    def parent(self, candidate: Candidate) -> str | None:
        """The digest of the candidate that it was made from."""


def screened(built: Built) -> Verdict | None:
    """Why a compiled candidate is not worth running, if it is not."""
    if isinstance(built, Verdict):
        return built
    for kernel in built:
        if kernel.spilled_bytes > MAX_SPILLED_BYTES and REPAIR not in kernel.kernel:
            return Verdict(outcome="pruned", reason=f"{kernel.kernel} spills {kernel.spilled_bytes} bytes of registers")
        if kernel.races:
            return Verdict(
                outcome="pruned", reason=f"{kernel.kernel} overwrites operands that a dot may still be reading"
            )
    return None


@dataclass
class Tuner:
    scope: Scope
    proposer: Proposer
    judge: Judge
    builders: Builders
    store: Store
    context: str  # what the store keeps this region's verdicts under
    on_trial: Callable[[Trial], None]
    whole: Callable[[Candidate], Verdict] | None = None  # a check within the model, where that can stand for its own
    tried: dict[str, tuple[Candidate, Verdict]] = field(default_factory=dict)
    building: dict[str, Future[Built]] = field(default_factory=dict)
    exhausted: bool = False

    @property
    def times(self) -> dict[str, float]:
        return {key: verdict.timing.seconds for key, (_, verdict) in self.tried.items() if verdict.timing}

    def start(self, candidates: Iterable[Candidate], rank: int = 0) -> list[Candidate]:
        """Begin compiling whatever the store has no verdict on, from `rank` on. Returns those still to be tried."""
        waiting: dict[str, Candidate] = {}
        for candidate in candidates:
            key = candidate.digest
            if key not in self.tried and key not in self.building:
                if known := self.store.verdict(self.context, candidate):
                    self._record(candidate, known)
                else:
                    self.building[key] = self.builders.submit(candidate, self.scope.region.graph, rank + len(waiting))
            if key not in self.tried:
                waiting[key] = candidate
        return list(waiting.values())

    def _record(self, candidate: Candidate, verdict: Verdict) -> None:
        self.tried[candidate.digest] = candidate, verdict
        self.on_trial(Trial.of(candidate, verdict, self.proposer.parent(candidate)))

    def _save(self, context: str, candidate: Candidate, verdict: Verdict) -> None:
        if "out of memory" not in verdict.reason:  # that depends on who else is using the card
            self.store.save_verdict(context, candidate, verdict)

    def _try(self, candidates: Iterable[Candidate], deadline: float | None) -> None:
        """Each goes to the GPU as soon as it has compiled."""
        waiting = {self.building[candidate.digest]: candidate for candidate in self.start(candidates)}
        try:
            for future in as_completed(waiting, deadline and max(deadline - time.monotonic(), 0)):
                candidate = waiting[future]
                bar = min(self.times.values(), default=math.inf)
                verdict = screened(future.result()) or self.judge.try_out(self.scope, candidate, bar=bar)
                self._save(self.context, candidate, verdict)
                self._record(candidate, verdict)
                if deadline and time.monotonic() > deadline:
                    raise TimeoutError
        except TimeoutError:
            self.exhausted = True
            self.stop()

    def stop(self) -> None:
        """Drop what has not begun to compile."""
        self.building = {key: future for key, future in self.building.items() if not future.cancel()}

    def search(self, deadline: float, insist: bool = True) -> None:
        """However late it is, the first candidates are tried: with `insist` until one passes, and without it if they
        have compiled by then."""
        first, best = self.proposer.first(), math.inf
        for number in range(MAX_ROUNDS):
            if time.monotonic() > deadline:
                self.exhausted = True
                break
            self._try(itertools.chain(first, self.proposer.propose(self.times if number else {})), deadline)
            best, before = min(self.times.values(), default=best), best
            if not self.times or best > WORTHWHILE * before:
                break
        self._try([c for c in first if insist or (c.digest in self.building and self.building[c.digest].done())], None)
        if insist and not self.times:
            self._try(itertools.islice(self.proposer.propose({}), FINALISTS), None)
        self.stop()

    def winner(self) -> tuple[Candidate, float] | None:
        """The fastest candidate that passes the whole accuracy rule and beats PyTorch's calls, with its seconds.

        The best of many short timings is partly luck, so the leaders are raced again.
        """
        ranked = [self.tried[key][0] for key in sorted(self.times, key=self.times.__getitem__)]
        plain = as_pytorch(self.scope.region.graph)
        for _ in range(3 if ranked else 0):
            # The best of each kind runs too: a kernel that is tuned cold may not hold its speed under load.
            kinds = {candidate.name: candidate for candidate in reversed(ranked)}
            leaders = list({c.digest: c for c in (*ranked[:FINALISTS], *kinds.values())}.values())
            try:
                bar, *timings = self.judge.race(self.scope, [plain, *leaders], 0.2)
            except WorkerFailure:
                ranked = ranked[1:]
                continue
            for seconds, _, candidate in sorted((t.seconds, n, c) for n, (t, c) in enumerate(zip(timings, leaders))):
                if seconds >= bar.seconds:
                    return None
                if self.passes(candidate):
                    return candidate, seconds
            ranked = [candidate for candidate in ranked if candidate.digest in self.times]
        return None

    def challenge(self, rival: Candidate, holder: Candidate | None) -> float | None:
        """The seconds of a candidate from elsewhere, if it is accurate and clearly beats the holder or plain calls."""
        self._record(rival, verdict := self.judge.try_out(self.scope, rival))
        with contextlib.suppress(WorkerFailure):
            if verdict.accepted:
                old, new = self.judge.race(self.scope, [holder or as_pytorch(self.scope.region.graph), rival], 0.1)
                return new.seconds if new.seconds < CLEARLY * old.seconds and self.passes(rival) else None
        return None

    def passes(self, candidate: Candidate) -> bool:
        """The whole accuracy rule."""
        context = f"{self.context}, thorough"
        if self.whole:
            verdict = self.whole(candidate)
        elif (verdict := self.store.verdict(context, candidate)) is None:  # type: ignore[assignment]
            self._save(context, candidate, verdict := self.judge.check(self.scope, candidate))
        if not verdict.accepted:
            self._record(candidate, verdict)
        return verdict.accepted
