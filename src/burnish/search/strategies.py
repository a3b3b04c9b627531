"""Which kernel to change next, and how. A strategy keeps no state: all it knows is in the lineage."""

import collections
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from burnish.search import traits
from burnish.search.attempts import NOTICEABLE, Attempt, Kind, Lineage
from burnish.search.result import USER

BEAM_WIDTH = 3
MOST_REPAIRS, MOST_IMPLEMENTATIONS = 2, 2
"""For one attempt, and for one idea."""
EXPLORATION = 0.3
FIRST_GUIDANCE = (
    "Move fewer bytes before anything else.",
    "Look for algebra that removes work before tuning what is there.",
    "Keep every part of the device busy.",
)


@dataclass(frozen=True)
class Step:
    parent: Attempt
    kind: Kind = "change"
    idea: str = ""  # to implement; otherwise the author chooses one
    hint: str = ""
    guidance: str = ""  # which the author is asked to improve on
    wants_ideas: bool = False


Strategy = Callable[[Lineage, Sequence[Step], random.Random], Step]
"""Takes the steps that are still under way, too."""


def _tries(lineage: Lineage, pending: Sequence[Step], attempt: Attempt) -> int:
    changes = sum(child.kind == "change" for child in lineage.children(attempt))
    return changes + sum(step.parent is attempt for step in pending)


def _distinct(lineage: Lineage) -> list[Attempt]:
    """Ranked, with only the best setting of each kernel's knobs."""
    best: dict[int, Attempt] = {}
    for attempt in lineage.ranked:
        origin = next((own for own in (attempt, *lineage.ancestors(attempt)) if own.kind != "knobs"), attempt)
        best.setdefault(origin.id, attempt)
    return list(best.values())


def beam(lineage: Lineage, pending: Sequence[Step], rng: random.Random) -> Step:
    """The few fastest take turns, the leader most often."""
    leaders = _distinct(lineage)[:BEAM_WIDTH]
    return Step(min(leaders, key=lambda own: (1 + _tries(lineage, pending, own)) / lineage.worth(own) ** 4))


def elites(lineage: Lineage, pending: Sequence[Step], rng: random.Random) -> Step:
    """MAP-Elites: the best kernel of each kind is a parent, and is nudged towards a kind that has none yet."""
    archive = {traits.cell_of(own.draft.text): own for own in reversed(lineage.ranked) if own.draft}
    weights = [lineage.worth(own) ** 2 / (1 + _tries(lineage, pending, own)) for own in archive.values()]
    (cell,) = rng.choices(list(archive), weights)
    empty = [what for near, what in traits.moves(cell).items() if near not in archive]
    hint = f"No kernel so far {rng.choice(empty)}. Try that, if it could pay here." if empty else ""
    return Step(archive[cell], hint=hint, guidance=_guidance(lineage, pending))


def _guidance(lineage: Lineage, pending: Sequence[Step]) -> str:
    """Each piece is judged by what was written under it. Only authors who gained may add new ones."""
    proposed = [own.new_guidance for own in lineage if own.new_guidance and lineage.gain(own) > NOTICEABLE]
    rewards: dict[str, list[float]] = {text: [] for text in (*reversed(proposed), *FIRST_GUIDANCE)}
    for attempt in lineage:
        if attempt.guidance in rewards and attempt.findings:
            rewards[attempt.guidance].append(min(lineage.gain(attempt), 2.0))
    for step in pending:
        rewards.get(step.guidance, []).append(1.0)
    total = sum(map(len, rewards.values()))
    return max(rewards, key=lambda text: _optimism(statistics.fmean(rewards[text] or [0]), len(rewards[text]), total))


def _optimism(value: float, visits: int, total: int) -> float:
    return value + EXPLORATION * math.sqrt(math.log(1 + total) / visits) if visits else math.inf


def tree(lineage: Lineage, pending: Sequence[Step], rng: random.Random) -> Step:
    """UCT over edits. A node gets a new child while it has fewer than the square root of its visits."""
    visits, value = collections.Counter[int](), collections.defaultdict[int, float](float)
    below = collections.defaultdict[int, list[Attempt]](list)
    for attempt in (*lineage, *(step.parent for step in pending)):
        for own in (attempt, *lineage.ancestors(attempt)):
            visits[own.id] += attempt.kind != "knobs"
            value[own.id] = max(value[own.id], lineage.worth(attempt) / lineage.worth(lineage.ranked[0]))
    for attempt in lineage.ranked:
        if attempt is not lineage.start and (attempt.kind != "knobs" or lineage.gain(attempt) > NOTICEABLE):
            below[lineage.base(attempt).id].append(attempt)
    node = lineage.start
    while below[node.id] and (1 + _tries(lineage, pending, node)) ** 2 > visits[node.id]:
        total = visits[node.id]
        node = max(below[node.id], key=lambda own: _optimism(value[own.id], max(visits[own.id], 1), total))
    return Step(node, hint="Make one small change, and give it as edits.")


def ideas(lineage: Lineage, pending: Sequence[Step], rng: random.Random) -> Step:
    """A tree of ideas. Only a kernel that is right and slow refutes one; after a bug it is implemented afresh."""
    tried = collections.defaultdict[tuple[int, str], list[Attempt]](list)
    for attempt in lineage:
        if attempt.kind in ("change", "repair") and attempt.idea:
            tried[lineage.base(attempt).id, attempt.idea].append(attempt)
    for base in lineage.ranked[: 2 * BEAM_WIDTH]:
        if base is not lineage.start and base is not lineage.ranked[0] and lineage.gain(base) < 1 / NOTICEABLE:
            continue
        suggested = [idea for own in (base, *lineage.children(base)) for idea in own.next_ideas]
        suggested += lineage.base(base).next_ideas * (base.kind == "knobs")
        for idea in dict.fromkeys([*(idea for place, idea in tried if place == base.id), *suggested]):
            earlier = tried.get((base.id, idea), [])
            under_way = any(step.idea == idea for step in pending)
            buggy = all(own.failed for own in earlier)
            if buggy and not under_way and sum(own.kind == "change" for own in earlier) < MOST_IMPLEMENTATIONS:
                hint = "An earlier kernel for this idea had a bug. Write it afresh, and simply." * bool(earlier)
                return Step(base, idea=idea, hint=hint, wants_ideas=True)
    return Step(lineage.ranked[0], wants_ideas=True)


def pareto(lineage: Lineage, pending: Sequence[Step], rng: random.Random) -> Step:
    """Whichever is fastest on some shape is a parent, the more often the more shapes it wins."""
    timed = [own for own in lineage.ranked if own.speedups]
    if not timed:
        return Step(lineage.start)
    shapes = range(len(timed[0].speedups))
    best = [max(own.speedups[shape] for own in timed) for shape in shapes]
    front = [own for own in timed if not any(_dominates(other, own) for other in timed)]
    wins = [sum(NOTICEABLE * own.speedups[shape] >= best[shape] for shape in shapes) for own in front]
    (parent,) = rng.choices(front, wins)
    lags = any(NOTICEABLE * parent.speedups[shape] < best[shape] for shape in shapes)
    return Step(parent, hint="It wins at some sizes and loses at others. Keep the wins, and mend the losses." * lags)


def _dominates(one: Attempt, other: Attempt) -> bool:
    return one.speedups != other.speedups and all(a >= b for a, b in zip(one.speedups, other.speedups))


STRATEGIES: dict[str, Strategy] = {rule.__name__: rule for rule in (beam, elites, tree, ideas, pareto)}


def next_step(strategy: Strategy, lineage: Lineage, pending: Sequence[Step], rng: random.Random) -> Step:
    """Under any strategy, what has just failed is repaired first, and steps that run together are kept apart."""
    for attempt in reversed(list(lineage)):
        mendable = attempt.failed and (attempt.kind in ("change", "repair") or attempt.author == USER)
        untouched = not lineage.children(attempt) and all(step.parent is not attempt for step in pending)
        if mendable and untouched and lineage.repairs(attempt) < MOST_REPAIRS:
            return Step(attempt, "repair", idea=attempt.idea, guidance=attempt.guidance)
    step = strategy(lineage, pending, rng)
    if not step.idea and (alike := sum(own.parent is step.parent and not own.idea for own in pending)):
        apart = f"Others are working on this kernel now. Rank your ideas, and take number {alike + 1}."
        return replace(step, hint=f"{step.hint} {apart}".lstrip())
    return step
