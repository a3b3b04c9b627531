"""The one loop for models, agents and the tuner: choose a step, have it written, judge it, tune what leads.

Writing goes on in other threads while this one judges.
"""

import itertools
import math
import queue
import random
import threading
import time
from dataclasses import dataclass, field
from typing import Protocol

from burnish.errors import BurnishError
from burnish.search import knobs
from burnish.search.attempts import NOTICEABLE, Attempt
from burnish.search.campaign import Campaign, verdict_of
from burnish.search.forecast import forecast
from burnish.search.result import COMPILER, TUNER
from burnish.search.strategies import Step, Strategy, beam, next_step
from burnish.search.targets import Target

GRACE_SECONDS = 30.0
"""How long after the deadline a reply that is on its way, and paid for, is waited for."""
SETTINGS_TRIED = 8
"""Of a leader's knobs."""
CLOSE = 0.9
"""A new kernel within this share of the lead is tuned too."""
PATIENCE = 0.9
"""Each fruitless attempt on a region leaves it this share of its claim on the next."""


class Finished(Exception):
    """A writer will write no more, for this reason."""


class Job(Protocol):
    def __call__(self, deadline: float) -> Attempt:
        """Runs in a thread of its own."""


class Writer(Protocol):
    """The variation step."""

    parallel: int
    overlaps: bool  # whether it may work while kernels are being timed

    def job(self, campaign: Campaign, target: Target, step: Step) -> Job: ...

    def status(self) -> str:
        """What it has used so far."""

    def close(self) -> None:
        """End whatever it still has running."""


@dataclass
class Loop:
    campaign: Campaign
    targets: list[Target]
    writer: Writer | None
    strategy: Strategy
    deadline: float
    most_steps: float = math.inf
    tunes: bool = True
    ended: str = ""  # why no more steps are taken
    steps: int = 0
    pending: list[tuple[Target, Step]] = field(default_factory=list)
    arrivals: queue.Queue[tuple[Target, Step, Attempt | BaseException]] = field(default_factory=queue.Queue)
    tuned: set[int] = field(default_factory=set)

    def run(self) -> None:
        self.campaign.checker.progress = self._say
        try:
            while time.monotonic() < self.deadline:
                self._collect(0)
                waiting = self._waiting()
                self._ask(sum(hopeful and attempt.kind != "knobs" for _, attempt, hopeful in waiting))
                if waiting and not (self.pending and self.writer and not self.writer.overlaps):
                    self._judge(*waiting[0][:2])
                elif self.pending:
                    self._say("waiting for a kernel")
                    self._collect(min(1, self.deadline - time.monotonic()))
                else:
                    return
            self.ended = self.ended or "its time ran out"
            while self.pending and (left := self.deadline + GRACE_SECONDS + 1 - time.monotonic()) > 0:
                self._collect(left)
            paid_for = [entry[:2] for entry in self._waiting() if entry[1].kind in ("change", "repair")]
            for target, attempt in paid_for[: self.writer.parallel if self.writer else 0]:
                self._judge(target, attempt)
        finally:
            self.campaign.checker.progress = self.campaign.progress
            if self.writer:
                self.writer.close()

    def _say(self, text: str) -> None:
        """Whatever is going on, what has been spent stays in sight."""
        self.campaign.progress(f"{text}: {self.writer.status()}" if self.writer else text)

    def _waiting(self) -> list[tuple[Target, Attempt, bool]]:
        """Those still to be judged, the likeliest to save time first; each with whether it might take the lead."""
        found = []
        for target in self.targets:
            lineage = self.campaign.lineage(target)
            self._tune(target)
            waiting = lineage.unjudged
            if not lineage.start.findings and (waiting or target.is_users):  # or else not until a step on it is wanted
                waiting.insert(0, lineage.start)
            lead = lineage.worth(lineage.ranked[0])
            for attempt, guess in zip(waiting, forecast(lineage, waiting) if waiting else ()):
                free = attempt is lineage.start or self.campaign.dismissal(target, attempt) is not None
                saved = target.repeats * target.seconds * (1 / lead - 1 / guess.hope)
                found.append((math.inf if free else saved, target, attempt))
        return [(target, own, saved > 0) for saved, target, own in sorted(found, key=lambda entry: -entry[0])]

    def _tune(self, target: Target) -> None:
        """Queue the neighbours of each kernel that comes close to the lead, and of each setting that takes it."""
        lineage = self.campaign.lineage(target)
        lead = lineage.ranked[0]
        for attempt in lineage.ranked[:3] if self.tunes else ():
            if attempt.kind == "knobs":
                earned = attempt is lead and lineage.gain(attempt) > NOTICEABLE
            else:
                earned = attempt.author != COMPILER and attempt.score >= CLOSE * lead.score and attempt.score > 0
            if earned and attempt.draft and attempt.id not in self.tuned:
                self.tuned.add(attempt.id)
                for changed, draft in itertools.islice(knobs.neighbours(attempt.draft), SETTINGS_TRIED):
                    idea = ", ".join(f"{name} = {value}" for name, value in changed.items())
                    new = Attempt(kind="knobs", author=TUNER, parent=attempt.id, draft=draft, knobs=changed, idea=idea)
                    if not lineage.twin(new):
                        self.campaign.add(target, self.campaign.save(target, new))

    def _ask(self, backlog: int) -> None:
        """Keep the writer busy, unless the judge has fallen behind."""
        room = min(self.writer.parallel, self.writer.parallel + self.writer.overlaps - backlog) if self.writer else 0
        while self.writer and not self.ended and len(self.pending) < room:
            if self.steps >= self.most_steps:
                self.ended = "it had taken all its steps"
                return
            target = max(self.targets, key=self._claim)
            lineage = self.campaign.lineage(target)
            if not lineage.start.findings:  # whose kernels the prompt describes
                self._judge(target, lineage.start)
                continue
            under_way = [step for own, step in self.pending if own is target]
            rng = random.Random(f"{target.task} {len(lineage.attempts)} {len(under_way)}")
            step = next_step(self.strategy, lineage, under_way, rng)
            job, self.steps = self.writer.job(self.campaign, target, step), self.steps + 1
            self.pending.append((target, step))
            threading.Thread(target=self._write, args=(target, step, job), daemon=True).start()

    def _claim(self, target: Target) -> float:
        lineage = self.campaign.lineage(target)
        misses = lineage.fruitless + sum(own is target for own, _ in self.pending)
        return target.gap(lineage.worth(lineage.ranked[0])) * PATIENCE**misses

    def _write(self, target: Target, step: Step, job: Job) -> None:
        try:
            self.arrivals.put((target, step, self.campaign.save(target, job(self.deadline))))
        except BaseException as error:
            self.arrivals.put((target, step, error))

    def _collect(self, seconds: float) -> None:
        """Take in all that has arrived, waiting so long for the first."""
        while True:
            try:
                target, step, outcome = self.arrivals.get(timeout=max(seconds, 0))
            except queue.Empty:
                return
            self.pending, seconds = [own for own in self.pending if own[1] is not step], 0
            if isinstance(outcome, Attempt):
                self.campaign.add(target, outcome)
            elif isinstance(outcome, Finished):
                self.ended = self.ended or str(outcome)
            else:
                raise outcome

    def _judge(self, target: Target, attempt: Attempt) -> None:
        try:
            self.campaign.judge(target, attempt)
        except BurnishError as error:  # the region cannot be judged by itself, which costs only that region
            if len(self.targets) == 1:
                raise
            self.targets = [own for own in self.targets if own is not target]
            self.campaign.site.result.notes.append(f"{target.label} was left alone: {error}")
            return
        lineage = self.campaign.lineage(target)
        outcome = f"at {attempt.score:.2f}x" if attempt.score else verdict_of(attempt).outcome
        facts = [
            f"attempt {attempt.id} on {target.label} {outcome}",
            f"best {lineage.worth(lineage.ranked[0]):.2f}x",
        ]
        self.campaign.progress(", ".join([*facts, *([self.writer.status()] if self.writer else [])]))


def tune(campaign: Campaign, target: Target, seconds: float) -> None:
    """The loop with nobody to write."""
    Loop(campaign, [target], None, beam, time.monotonic() + seconds).run()
