"""Attempts on one region, by models, agents and the tuner, and how they descend from each other."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, Field

from burnish.judge.foreign.finding import Finding
from burnish.problem.draft import Draft
from burnish.search.result import COMPILER

Kind = Literal["start", "change", "repair", "knobs"]
NOTICEABLE = 1.02
"""A smaller gain may be noise."""


class Attempt(BaseModel):
    id: int = Field(default=0, exclude=True)
    kind: Kind
    author: str
    parent: int | None = None
    draft: Draft | None = None
    flaw: str = ""  # why there is no draft
    diagnosis: str = ""
    idea: str = ""
    next_ideas: list[str] = []  # which its author would try on top of it
    guidance: str = ""  # that its prompt carried
    new_guidance: str = ""  # that its author would put in its place
    knobs: dict[str, int] = {}  # those that the tuner changed
    findings: list[Finding] = Field(default=[], exclude=True)  # one for each shape, up to the first that it failed
    at: float | None = Field(default=None, exclude=True)

    @property
    def finding(self) -> Finding | None:
        """The example's, or the one that it failed. None until it has been judged."""
        return next(
            (found for found in self.findings if not found.accepted), self.findings[0] if self.findings else None
        )

    @property
    def failed(self) -> bool:
        return self.finding is not None and self.finding.outcome not in ("accepted", "pruned")

    @property
    def speedups(self) -> list[float]:
        """Over the compiler's best, for each shape. Empty unless it passed and was timed on all."""
        found = [finding.speedup for finding in self.findings if finding.accepted and finding.speedup]
        return found if len(found) == len(self.findings) else []

    @property
    def score(self) -> float:
        return statistics.geometric_mean(self.speedups) if self.speedups else 0.0


@dataclass
class Lineage:
    start: Attempt
    attempts: dict[int, Attempt] = field(default_factory=dict)  # in order, the start among them

    def __iter__(self) -> Iterator[Attempt]:
        return iter(list(self.attempts.values()))

    @property
    def ranked(self) -> list[Attempt]:
        """Those to build on, the fastest first. The start always is."""
        return sorted((own for own in self if own.score or own is self.start), key=lambda own: -self.worth(own))

    @property
    def unjudged(self) -> list[Attempt]:
        return [own for own in self if not own.findings and own.kind != "start"]

    def worth(self, attempt: Attempt) -> float:
        """The compiler's own kernel is what scores are relative to, whatever the sandbox's stricter trials say."""
        return 1.0 if attempt is self.start and (attempt.author == COMPILER or not attempt.score) else attempt.score

    def children(self, attempt: Attempt) -> list[Attempt]:
        return [own for own in self if own.parent == attempt.id]

    def ancestors(self, attempt: Attempt) -> Iterator[Attempt]:
        """The nearest first."""
        while attempt.parent in self.attempts:
            yield (attempt := self.attempts[attempt.parent])

    def base(self, attempt: Attempt) -> Attempt:
        """The last working kernel before it."""
        return next((own for own in self.ancestors(attempt) if own.score), self.start)

    def gain(self, attempt: Attempt) -> float:
        return attempt.score / self.worth(self.base(attempt))

    def repairs(self, attempt: Attempt) -> int:
        """How many in a row have led to it."""
        return next(n for n, own in enumerate([attempt, *self.ancestors(attempt), self.start]) if own.kind != "repair")

    def twin(self, attempt: Attempt) -> Attempt | None:
        """An earlier one with the same code."""
        earlier = (own for own in self if own is not attempt and not 0 < attempt.id < own.id)
        code = attempt.draft and attempt.draft.fingerprint
        return next((own for own in earlier if own.draft and own.draft.fingerprint == code), None)

    @property
    def fruitless(self) -> int:
        """Judged attempts by a model or an agent since the lead last changed."""
        count, best = 0, -math.inf
        for own in self:
            if self.worth(own) > NOTICEABLE * best:
                count, best = 0, self.worth(own)
            elif own.findings and own.kind != "knobs":
                count += 1
        return count
