"""A search beyond the compiler's result, from start to end."""

import contextlib
import math
import re
import time
from collections.abc import Iterator
from pathlib import Path

from burnish.agent.client import Client
from burnish.agent.writers import AgentWriter, ModelWriter
from burnish.errors import BurnishError
from burnish.keys import redacted
from burnish.problem.candidate import digest
from burnish.problem.draft import Draft
from burnish.problem.problem import Problem
from burnish.search import budget
from burnish.search.campaign import KEPT_PROBLEMS, Campaign
from burnish.search.checking import Checker, Rules
from burnish.search.conclusion import conclude
from burnish.search.llm import LLM
from burnish.search.planning import Progress
from burnish.search.result import Result
from burnish.search.strategies import STRATEGIES
from burnish.search.targets import Site, Target
from burnish.search.variation import Loop

ATTEMPT_SECONDS = 150.0


@contextlib.contextmanager
def campaign_on(
    problem: Problem, key: str, result: Result, progress: Progress, sandbox: bool = True, kernel: Draft | None = None
) -> Iterator[Campaign]:
    with Checker(problem.settings.device, progress, KEPT_PROBLEMS) as checker:
        site = Site(problem, result.model_copy(deep=True), checker, key, kernel)
        with site.folder:
            yield Campaign(site, Rules(sandbox=sandbox, timeout=ATTEMPT_SECONDS), progress)


def finish(campaign: Campaign, result: Result) -> Result:
    """Kept for reports, under a key that no search asks for."""
    workshop = campaign.workshop
    key = digest(campaign.site.key, workshop.identity, "sequel")
    workshop.store.save_run(key, [], redacted(result.model_dump_json()))
    return result


class Continuation:
    """Made before the compiler's search, so that what is wrong with the options shows at once."""

    def __init__(self, options: LLM, device: str, kernel: str | Path | None = None) -> None:
        options.validate()
        Rules(sandbox=options.sandbox).validate(device)
        self.options, self.client = options, Client(options) if options.name else None
        self.writer: ModelWriter | AgentWriter | None = AgentWriter(options.agent) if options.agent else None
        if self.client:
            self.writer = ModelWriter(self.client, options.parallel)
        self.kernel = Draft.read(kernel) if kernel else None
        self.kernel_folder = Path(kernel).parent if kernel else None
        if self.kernel and device == "cpu" and (self.kernel.is_cuda or re.search(r"@triton\.", self.kernel.text)):
            raise BurnishError(f"{kernel} can be timed only on a GPU. `burnish check` checks Triton without one.")

    def run(self, problem: Problem, key: str, result: Result, progress: Progress) -> Result:
        """`result` is the compiler's, and `key` stands for the problem's content."""
        options, start = self.options, time.monotonic()
        with campaign_on(problem, key, result, progress, options.sandbox, self.kernel) as campaign:
            try:
                targets = campaign.site.likeliest()
            except BurnishError as error:
                return result.model_copy(update={"notes": [*result.notes, str(error)]})
            if options.replay:
                targets = _recorded(campaign)
            deadline = time.monotonic() + budget.seconds(options.budget)
            strategy, steps = STRATEGIES[options.strategy], options.max_steps or math.inf
            loop = Loop(campaign, targets, self.writer, strategy, deadline, steps, tunes=not options.replay)
            loop.run()
            if self.client and self.client.refusal and not self.client.meter.requests:
                raise BurnishError(f"{self.client.refusal}. The compiler's result is in the store.")
            result = conclude(campaign, loop.targets, self.kernel_folder)
            assert result.sequel is not None
            if self.client:
                meter = self.client.meter
                result.sequel.requests, result.sequel.tokens, result.sequel.cost = (
                    meter.requests,
                    meter.tokens,
                    meter.cost,
                )
            result.notes += [f"The search ended because {loop.ended.rstrip('.')}."] * bool(loop.ended)
            if waiting := sum(
                not own.findings and own.kind != "start" for t in loop.targets for own in campaign.lineage(t)
            ):
                result.notes.append(f"{waiting} attempts are in the store, and will be judged when this is run again.")
            result.seconds = result.seconds * (not result.from_store) + time.monotonic() - start
            result.from_store = False
            return finish(campaign, result)


def _recorded(campaign: Campaign) -> list[Target]:
    """Those that have attempts, with the verdicts forgotten."""
    targets = campaign.worked_on()
    if not targets:
        raise BurnishError(f"There is nothing to replay: the store has no attempts for {campaign.site.problem.name}.")
    for target in targets:
        for attempt in campaign.lineage(target):
            attempt.findings = []
    return targets
