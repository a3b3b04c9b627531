"""The steps of a coding agent that drives Burnish itself. The command line and the MCP server both offer these."""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.agent import prompts
from burnish.agent.sequel import campaign_on, finish
from burnish.errors import BurnishError
from burnish.keys import redacted
from burnish.problem.draft import Draft, OwnKernel
from burnish.problem.python_file import FileProblem
from burnish.search import budget
from burnish.search.attempts import Attempt
from burnish.search.campaign import Campaign
from burnish.search.checking import Rules
from burnish.search.conclusion import conclude
from burnish.search.optimize import key_of, reuse_or_optimize
from burnish.search.planning import Progress
from burnish.search.result import COMPILER, OURS, TUNER, USER, Result
from burnish.search.strategies import Step
from burnish.search.targets import WHOLE, Target
from burnish.search.variation import tune
from burnish.search.workshop import Workshop

_HEADER = re.compile(r"^(?:#|//) *Burnish region: *(\w+)(?:, from attempt (\d+))?.*\n?", re.M)
_IDEA = re.compile(r"^(?:#|//) *Idea: *(.+)", re.M)


@dataclass
class Desk:
    problem: FileProblem
    campaign: Campaign

    def profile(self) -> dict[str, Any]:
        """The compiler's result, and its regions: those with the most to gain first."""
        result = self.campaign.site.result
        return {
            "problem": result.problem,
            "device": result.machine.device,
            "winner": result.winner,
            "seconds": {"compiler" if name == OURS else name: own.seconds for name, own in result.timings.items()},
            "regions": [self._summary(target) for target in self.campaign.site.everything()],
        }

    def _summary(self, target: Target) -> dict[str, Any]:
        kinds, bottleneck = self.campaign.facts(target)
        lineage = self.campaign.lineage(target)
        facts = {name: getattr(target, name) for name in ("label", "repeats", "seconds", "floor")}
        best = {"attempts": sum(own.kind != "start" for own in lineage), "best": lineage.worth(lineage.ranked[0])}
        return {"region": target.name, **facts, "kinds": kinds, "bottleneck": bottleneck, **best}

    def targets(self, names: Sequence[str] | None) -> list[Target]:
        site = self.campaign.site
        return [site.target(name) for name in dict.fromkeys(names)] if names else site.likeliest()

    def fetch(self, target: Target, ending: str, attempt: int | None = None) -> dict[str, str]:
        """The files of a workspace, with the best kernel so far or with that attempt's."""
        lineage = self.campaign.lineage(target)
        chosen = lineage.ranked[0] if attempt is None else lineage.attempts.get(attempt)
        if chosen is None or chosen.draft is None:
            raise BurnishError(f"The region {target.name} has no attempt {attempt} with a kernel.")
        if not chosen.findings:  # for its profile
            self.campaign.judge(target, chosen)
        draft, task = chosen.draft, prompts.for_agent(self.campaign, target, Step(chosen), ending)
        header = f"{'//' if draft.is_cuda else '#'} Burnish region: {target.name}, from attempt {chosen.id}\n"
        files = draft.files | {draft.main: header + draft.files[draft.main]}
        return {"TASK.md": task, "problem.py": redacted(target.reference), **files}

    def target_of(self, draft: Draft, region: str | None) -> Target:
        """The one that is named, or that its header names."""
        header = _HEADER.search(draft.files[draft.main])
        if not (name := region or (header and header[1]) or (self.campaign.site.kernel and WHOLE)):
            raise BurnishError(f"Which region is {draft.main} for? Give one, or keep the first line that fetch wrote.")
        return self.campaign.site.target(name)

    def submit(
        self, target: Target, draft: Draft, author: str, idea: str = "", tuning: float = 0
    ) -> list[dict[str, Any]]:
        """Its verdict, and those on the settings of its knobs that were tried in `tuning` seconds."""
        if author in (COMPILER, TUNER, USER) or not author.strip():
            raise BurnishError(f"{author!r} cannot be an author. Give the name of the model or the agent.")
        draft = draft.in_place_of(target.start) if target.is_users else draft
        lineage, text = self.campaign.lineage(target), draft.files[draft.main]
        header, noted = _HEADER.search(text), _IDEA.search(text)
        parent = lineage.attempts.get(int(header[2] or 0), lineage.start) if header else lineage.start
        files = {name: redacted(own) for name, own in (draft.files | {draft.main: _HEADER.sub("", text, 1)}).items()}
        new = Attempt(kind="change", author=author, parent=parent.id, draft=draft.changed(files))
        new.idea = redacted(idea or (noted[1] if noted else ""))[:400]
        attempt = lineage.twin(new) or self.campaign.add(target, self.campaign.save(target, new))
        known = set(lineage.attempts)
        if target.is_users and not lineage.start.findings:  # which its gain is reckoned from
            self.campaign.judge(target, lineage.start)
        self.campaign.judge(target, attempt)
        if tuning:
            tune(self.campaign, target, tuning)
        tuned = (own for own in lineage if own.id not in known and own.findings)
        return [_entry(target, own, detailed=own is attempt) for own in (attempt, *tuned)]

    def history(self, names: Sequence[str] | None, exchanges: bool = False) -> dict[str, Any]:
        targets = self.targets(names) if names else self.campaign.worked_on()
        found = {"attempts": [_entry(target, own) for target in targets for own in self.campaign.lineage(target)]}
        if exchanges:
            recorded = (own for target in targets for own in self.campaign.journal.exchanges(target.task))
            found["exchanges"] = [own.model_dump() for own in recorded]
        return found

    def export(self) -> Result:
        """The compiler's result with whichever kernels pass and win again, as part of the whole model."""
        start, targets = time.monotonic(), self.campaign.worked_on()
        for target in targets:
            for attempt in self.campaign.lineage(target).unjudged:  # or judged on another machine
                self.campaign.judge(target, attempt)
        return finish(self.campaign, conclude(self.campaign, targets), start)


def _entry(target: Target, attempt: Attempt, detailed: bool = False) -> dict[str, Any]:
    finding = attempt.finding
    entry = {"region": target.name, "attempt": attempt.id, "parent": attempt.parent, "author": attempt.author}
    entry |= {"idea": attempt.idea, "outcome": None if finding is None else finding.outcome}
    entry |= {"speedup": attempt.score or None, "verdict": f"It {prompts.standing(target, attempt)}"}
    if finding is not None and detailed:
        return entry | finding.model_dump(mode="json", include={"timing", "error", "reference_error", "kernels"})
    return entry


@contextlib.contextmanager
def desk_for(
    problem: FileProblem, search: str, progress: Progress, sandbox: bool = True, kernel: OwnKernel | None = None
) -> Iterator[Desk]:
    """The compiler searches first, with the budget `search`, unless the store has its result."""
    seconds = budget.seconds(search)
    Rules(sandbox=sandbox).validate(problem.settings.device)
    with Workshop(problem.settings.device) as workshop:
        result = reuse_or_optimize(problem, key_of(problem), workshop, seconds, progress)
    with campaign_on(problem, problem.content_key(), result, progress, sandbox, kernel) as campaign:
        yield Desk(problem, campaign)
