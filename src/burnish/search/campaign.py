"""Judging attempts on a result's regions, and keeping them. Every verdict comes from the sandboxed judge."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from burnish.errors import BurnishError
from burnish.judge.foreign.finding import Finding
from burnish.judge.verdict import Verdict
from burnish.keys import redacted
from burnish.problem.candidate import digest
from burnish.problem.screening import MODULES, objections
from burnish.problem.submission import Constraints
from burnish.search import kinds
from burnish.search.attempts import Attempt, Lineage
from burnish.search.checking import Rules
from burnish.search.result import COMPILER, USER, Trial
from burnish.search.targets import Site, Target
from burnish.store.journal import Journal
from burnish.store.lessons import Lessons

KEPT_PROBLEMS = 4
INSTRUCTIVE = 1.05
"""A gain over its parent that makes a lesson."""
_AS_GIVEN = Constraints(sizes="fixed", strides="example")


class _Judged(BaseModel):
    findings: list[Finding]
    at: float


class Campaign:
    def __init__(self, site: Site, rules: Rules, progress: Callable[[str], None]) -> None:
        self.site, self.checker, self.rules, self.progress = site, site.checker, rules, progress
        self.workshop = self.checker.workshop
        self.journal, self.lessons = Journal(self.workshop.store), Lessons(self.workshop.store)
        self.lineages: dict[Target, Lineage] = {}

    def _context(self, target: Target) -> str:
        return digest(self.workshop.identity, target.incumbent, target.graph and target.graph.sizes)

    def lineage(self, target: Target) -> Lineage:
        """With whatever earlier runs left."""
        if target not in self.lineages:
            attempts = {}
            for number, text, judged in self.journal.attempts(target.task, self._context(target)):
                found = dict(_Judged.model_validate_json(judged)) if judged else {}
                attempts[number] = Attempt.model_validate_json(text).model_copy(update={"id": number, **found})
            start = Attempt(kind="start", author=USER if target.is_users else COMPILER, draft=target.start)
            same = (own for own in attempts.values() if own.kind == "start" and own.draft == target.start)
            start = next(same, None) or self.save(target, start)
            self.lineages[target] = Lineage(start, attempts | {start.id: start})
        return self.lineages[target]

    def worked_on(self) -> list[Target]:
        return [own for own in self.site.everything() if any(attempt.parent for attempt in self.lineage(own))]

    def save(self, target: Target, attempt: Attempt) -> Attempt:
        """Any thread may call this."""
        attempt.id = self.journal.save_attempt(target.task, redacted(attempt.model_dump_json()))
        return attempt

    def add(self, target: Target, attempt: Attempt) -> Attempt:
        self.lineage(target).attempts[attempt.id] = attempt
        return attempt

    def facts(self, target: Target) -> tuple[list[str], str]:
        """The kinds of its operators, and its bottleneck."""
        ceilings = self.checker.ceilings(self.site.problem)
        return kinds.kinds_of(target), kinds.bottleneck_of(target, ceilings, self.workshop.card is not None)

    def dismissal(self, target: Target, attempt: Attempt) -> Finding | None:
        """Why it need not be run, if it need not."""
        if attempt.draft is None:
            return Finding(outcome="failed", reason=attempt.flaw)
        if attempt is self.lineage(target).start:
            return None
        if twin := self.lineage(target).twin(attempt):
            return Finding(outcome="pruned", reason=f"its code is that of attempt {twin.id}")
        if found := objections(attempt.draft) - objections(target.start):
            allowed = f"A kernel may only compute, and import only {', '.join(MODULES)}."
            return Finding(outcome="refused", reason=f"it {', and '.join(sorted(found)[:4])}", notes=(allowed,))
        return None

    def judge(self, target: Target, attempt: Attempt) -> Attempt:
        lineage, is_new = self.lineage(target), not self.journal.is_judged(attempt.id)
        dismissal = self.dismissal(target, attempt)
        attempt.findings, attempt.at = (
            self._findings(target, attempt) if dismissal is None else [dismissal],
            time.time(),
        )
        context, judged = self._context(target), _Judged(findings=attempt.findings, at=attempt.at)
        if not any("out of memory" in found.reason for found in attempt.findings):  # the card may be emptier later
            self.journal.save_findings(context, attempt.id, redacted(judged.model_dump_json()))
        if attempt.draft:  # where reports look for a trial's source
            candidate = attempt.draft.candidate
            candidate = candidate.model_validate_json(redacted(candidate.model_dump_json()))
            self.workshop.store.save_verdict(digest(target.task, context), candidate, verdict_of(attempt))
        if is_new and attempt.idea and attempt.kind != "knobs" and lineage.gain(attempt) > INSTRUCTIVE:
            self._learn(target, attempt.idea, lineage.gain(attempt))
        return attempt

    def _findings(self, target: Target, attempt: Attempt) -> list[Finding]:
        """What an attempt declares counts for nothing: it is held to what its start was."""
        assert attempt.draft is not None
        try:
            submission = attempt.draft.submission()
        except BurnishError as error:
            return [Finding(outcome="failed", reason=str(error).rstrip("."))]
        if attempt.draft.is_cuda and self.workshop.card is None:
            return [Finding(outcome="failed", reason="it is CUDA C++, and this machine has no GPU")]
        constraints = target.start.submission().constraints if target.is_users else _AS_GIVEN
        submission = dataclasses.replace(submission, name=f"attempt {attempt.id}", constraints=constraints)
        findings: list[Finding] = []
        for shape in target.shapes.values():
            rules = dataclasses.replace(self.rules, against=shape.against, held_out=target.is_users)
            findings.append(self.checker.check(shape.problem, submission, rules, shape.rivals))
            if not findings[-1].accepted:
                break
        return findings

    def _learn(self, target: Target, technique: str, gain: float) -> None:
        found, bottleneck = self.facts(target)
        where: dict[str, Any] = {"device": self.workshop.machine.device, "on_gpu": self.workshop.card is not None}
        self.lessons.add(technique=technique[:1000], bottleneck=bottleneck, kinds=found, gain=round(gain, 3), **where)

    def trials(self, target: Target) -> list[Trial]:
        lineage = self.lineage(target)
        digests = {own.id: own.draft.candidate.digest if own.draft else digest(own.id) for own in lineage}
        return [
            Trial(
                name=f"attempt {own.id}",
                knobs=own.knobs,
                verdict=verdict_of(own),
                digest=digests[own.id],
                parent=digests.get(own.parent or 0),
                author=own.author,
                idea=own.idea,
                at=own.at,
            )
            for own in lineage
            if own.finding is not None and own.finding.outcome != "pruned"
        ]


def verdict_of(judged: Attempt | Finding) -> Verdict:
    finding = judged.finding if isinstance(judged, Attempt) else judged
    return Verdict(**{name: getattr(finding, name) for name in Verdict.model_fields})
