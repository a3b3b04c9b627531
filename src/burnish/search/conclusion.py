"""From attempts to a result, which replaces the compiler's only if it passes as a whole and wins a race of its own.

No verdict in the store counts here: whatever goes into the result is judged again, in the sandbox.
"""

import dataclasses
from dataclasses import dataclass

from burnish.errors import BurnishError
from burnish.graph import source
from burnish.judge import baselines
from burnish.judge.foreign.examiner import Rival
from burnish.judge.foreign.finding import Finding
from burnish.judge.verdict import Timing
from burnish.problem.candidate import Candidate
from burnish.problem.draft import OwnKernel, difference
from burnish.problem.submission import Submission
from burnish.search import carrying
from burnish.search.attempts import NOTICEABLE, Attempt
from burnish.search.campaign import Campaign, verdict_of
from burnish.search.result import COMPILER, OURS, TUNER, USER, RegionResult, Result, Sequel
from burnish.search.targets import BEST, WHOLE, Target

FINALISTS, CLOSE = 3, 0.93
MOST_GUARD_SECONDS = 100e-6
_BARE = "without guards"


@dataclass(frozen=True)
class _Winner:
    target: Target
    attempt: Attempt
    candidate: Candidate
    authors: list[str]


@dataclass(frozen=True)
class _Outcome:
    winners: list[_Winner]
    plan: Candidate
    finding: Finding
    timing: Timing | None
    gain: float


def conclude(campaign: Campaign, targets: list[Target]) -> Result:
    result, sequel = campaign.site.result.model_copy(deep=True), Sequel()
    result.sequel, winners = sequel, []
    for target in targets:
        lineage = campaign.lineage(target)
        judged = [own for own in lineage if own.findings and own.kind != "start"]
        leader = _leader(campaign, target)
        sequel.attempts += len(judged)
        sequel.accepted += sum(own.finding is not None and own.finding.accepted for own in judged)
        if campaign.site.kernel:
            _patch(campaign, target, leader, campaign.site.kernel, sequel)
        if leader and leader.score > NOTICEABLE and not sequel.alone:
            try:
                winners.append(_winner(campaign, target, leader))
            except BurnishError as error:
                result.notes.append(f"The best kernel for {target.label} is not part of the result: {error}.")
    outcomes = _outcomes(campaign, winners, result.notes)
    if (best := max(outcomes, key=lambda own: own.gain, default=None)) and best.gain > NOTICEABLE:
        best = _tried(campaign, best.winners)  # it was chosen in one race, and is reported from another
    won = best.winners if best and best.gain > NOTICEABLE else []
    if best and won:
        _adopt(result, best)
    elif best:
        result.notes.append(f"With the new kernels the whole model ran at {best.gain:.2f}x, so they were left out.")
    if sequel.alone:  # what the compiler could not do with the user's kernel is no news
        result.notes, result.failures = [], {}
    for target in targets:
        _report(campaign, target, result, next((own for own in won if own.target is target), None))
    return result


def _leader(campaign: Campaign, target: Target) -> Attempt | None:
    """The best of many timings is partly luck, so those close to it are judged and timed again."""
    lineage, again = campaign.lineage(target), list[Attempt]()
    least = 0 if target.is_users else NOTICEABLE
    for _ in range(2 * FINALISTS):
        ranked = [own for own in lineage.ranked if own.score > least and own.author != COMPILER]
        close = [own for own in ranked[:FINALISTS] if own.score >= CLOSE * ranked[0].score]
        if (attempt := next((own for own in close if all(own is not done for done in again)), None)) is None:
            break
        campaign.progress(f"timing the leaders again: attempt {attempt.id}")
        again.append(campaign.judge(target, attempt))
    return max((own for own in again if own.score), key=lambda own: own.score, default=None)


def _patch(campaign: Campaign, target: Target, leader: Attempt | None, kernel: OwnKernel, sequel: Sequel) -> None:
    start = campaign.lineage(target).start
    if leader is not start:
        campaign.judge(target, start)
    sequel.start, sequel.alone = verdict_of(start), target.signature is None
    if leader and leader.draft and (leader.score > NOTICEABLE * start.score > 0 or start.failed):
        sequel.patch, sequel.patch_folder = difference(target.start, leader.draft, kernel.saved), str(kernel.folder)
        sequel.patched, sequel.patch_gain = leader.draft.files, leader.score / start.score if start.score else None


def _winner(campaign: Campaign, target: Target, attempt: Attempt) -> _Winner:
    assert attempt.draft is not None and attempt.finding is not None
    if target.signature is None:
        raise BurnishError("no plan can call it, as the model has no graph or its arguments are not plain values")
    chain = [attempt, *campaign.lineage(target).ancestors(attempt)]
    authors = list(dict.fromkeys(own.author for own in reversed(chain) if own.author != COMPILER))
    writers = [name for name in authors if name not in (USER, TUNER)]
    credit = f"model-written, by {' and '.join(writers)}" if writers else "your kernel" + ", tuned" * (TUNER in authors)
    return _Winner(
        target, attempt, carrying.carried(attempt.draft, target.signature, attempt.finding.fitting, credit), authors
    )


def _outcomes(campaign: Campaign, winners: list[_Winner], notes: list[str]) -> list[_Outcome]:
    """Of the kernel for the whole model; and of all those for regions, or else of as many as pass together."""
    regions = [own for own in winners if own.target.name != WHOLE]
    found = [_tried(campaign, [own]) for own in winners if own.target.name == WHOLE]
    if regions:
        found.append(_tried(campaign, regions))
    if len(regions) > 1 and not found[-1].finding.accepted:
        kept: list[_Winner] = []
        found.pop()
        for winner in regions:
            found.append(_tried(campaign, [*kept, winner]))
            kept += [winner] * found[-1].finding.accepted
    for outcome in found:
        if not outcome.finding.accepted:
            what = outcome.winners[-1].target.label
            notes.append(
                f"The new kernel for {what} was rejected as part of the whole model: {outcome.finding.reason}."
            )
    return [outcome for outcome in found if outcome.timing]


def _tried(campaign: Campaign, winners: list[_Winner]) -> _Outcome:
    site, result = campaign.site, campaign.site.result
    assert site.captured is not None
    if winners[0].target.name == WHOLE:
        layout = carrying.as_one_region(site.captured)
        plan = carrying.plan_of(layout, {layout.regions[0].graph.digest: winners[0].candidate}, ())
    else:
        new = {own.target.graph.digest: own.candidate for own in winners if own.target.graph}
        plan = carrying.plan_of(site.layout, site.chosen | new, site.rewrites)
    old = result.candidate if result.winner == "plan" and result.candidate else source.as_pytorch(site.captured)
    against = "compile" if baselines.COMPILE in result.timings else "eager"
    rules = dataclasses.replace(campaign.rules, against=against, held_out=False)  # type: ignore[arg-type]
    submission = dataclasses.replace(Submission.of_plan(plan), name="the whole model with the new kernels")
    rivals = {BEST: Rival(old, guarded=True), _BARE: Rival(old)}
    finding = campaign.checker.check(site.problem, submission, rules, rivals)
    if finding.timing is None or finding.timing.plain is None:
        return _Outcome(winners, plan, finding, None, 0.0)
    # In the sandbox a plan runs bare, so it is charged what the guards cost the compiler's.
    times = finding.baselines
    guards = min(max((times[BEST].plain or 0) - (times[_BARE].plain or 0), 0), MOST_GUARD_SECONDS)
    timing = finding.timing.model_copy(update={"plain": finding.timing.plain + guards})
    if timing.in_graph and old.source.rstrip().endswith("REPLAY = True"):
        plan = plan.followed_by(old.source.rstrip().rpartition("\n\n")[2])
    bar = min(
        own.seconds for name, own in times.items() if name in baselines.ALL or (name, result.winner) == (BEST, "plan")
    )
    return _Outcome(winners, plan, finding, timing, bar / timing.seconds)


def _adopt(result: Result, outcome: _Outcome) -> None:
    assert result.sequel is not None and outcome.timing is not None
    if outcome.winners[0].target.name == WHOLE:
        result.left_to_pytorch = []
        for report in result.regions:
            report.chosen = report.after = None
    result.winner, result.candidate, result.verdict = "plan", outcome.plan, verdict_of(outcome.finding)
    result.timings = {name: own for name, own in outcome.finding.baselines.items() if name in baselines.ALL}
    result.timings[OURS], result.generated_share = outcome.timing, outcome.finding.custom_share
    result.sequel.gain = outcome.gain
    result.sequel.authors = list(dict.fromkeys(name for own in outcome.winners for name in own.authors))


def _report(campaign: Campaign, target: Target, result: Result, winner: _Winner | None) -> None:
    if not (trials := campaign.trials(target)):
        return
    key = target.graph.digest if target.graph and target.name != WHOLE else WHOLE
    if (report := next((own for own in result.regions if own.digest == key), None)) is None:
        report = RegionResult(label=target.label, digest=key, where="", repeats=target.repeats, before=target.seconds)
        result.regions.append(report)
    report.reference, report.work, report.floor = target.reference, target.work, target.floor
    report.trials += trials
    if winner:
        report.chosen, report.after = winner.candidate.name, target.seconds / winner.attempt.speedups[0]
