"""A search beyond the compiler's result, from start to end."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

from burnish.agent.client import Client
from burnish.agent.writers import AgentWriter, ModelWriter
from burnish.errors import BurnishError
from burnish.keys import redacted
from burnish.problem.candidate import digest
from burnish.problem.draft import OwnKernel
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
    problem: Problem, key: str, result: Result, progress: Progress, sandbox: bool, kernel: OwnKernel | None
) -> Iterator[Campaign]:
    """`result` is the compiler's, and `key` stands for the problem's content."""
    with Checker(problem.settings.device, progress, KEPT_PROBLEMS) as checker:
        site = Site(problem, result.model_copy(deep=True), checker, key, kernel)
        with site.folder:
            yield Campaign(site, Rules(sandbox=sandbox, timeout=ATTEMPT_SECONDS), progress)


def finish(campaign: Campaign, result: Result, start: float) -> Result:
    """Kept for reports, under a key that no search asks for."""
    result.seconds = result.seconds * (not result.from_store) + time.monotonic() - start
    result.from_store = False
    key = digest(campaign.site.key, campaign.workshop.identity, "sequel")
    campaign.workshop.store.save_run(key, [], redacted(result.model_dump_json()))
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
        self.kernel = OwnKernel.read(kernel, device) if kernel else None

    def run(self, problem: Problem, key: str, result: Result, progress: Progress) -> Result:
        options, client, start = self.options, self.client, time.monotonic()
        with campaign_on(problem, key, result, progress, options.sandbox, self.kernel) as campaign:
            try:
                targets = campaign.site.likeliest()
            except BurnishError as error:
                return result.model_copy(update={"notes": [*result.notes, str(error)]})
            # What earlier runs and agents found counts too, though it be on other regions.
            targets = _recorded(campaign) if options.replay else list(dict.fromkeys(targets + campaign.worked_on()))
            deadline = time.monotonic() + budget.seconds(options.budget)
            strategy, steps = STRATEGIES[options.strategy], options.max_steps or math.inf
            loop = Loop(campaign, targets, self.writer, strategy, deadline, steps, tunes=not options.replay)
            loop.run()
            if client and client.refusal and not client.meter.requests:
                raise BurnishError(f"{str(client.refusal).rstrip('.')}. The compiler's result is in the store.")
            result = conclude(campaign, loop.targets)
            if client and result.sequel:
                result.sequel = result.sequel.model_copy(update=client.meter.totals())
            result.notes += [f"The search ended because {loop.ended.rstrip('.')}."] * bool(loop.ended)
            if waiting := sum(len(campaign.lineage(target).unjudged) for target in loop.targets):
                result.notes.append(f"Attempts left to judge when this is run again: {waiting}.")
            return finish(campaign, result, start)


def _recorded(campaign: Campaign) -> list[Target]:
    """Those that have attempts, with the verdicts forgotten."""
    targets = campaign.worked_on()
    if not targets:
        raise BurnishError(f"There is nothing to replay: the store has no attempts for {campaign.site.problem.name}.")
    for target in targets:
        for attempt in campaign.lineage(target):
            attempt.findings = []
    return targets
