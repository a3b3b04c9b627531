"""The compiler as a proposer: it walks a region's schedules, one kernel at a time."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from burnish.compiler.compile import Choice, Compiled, RegionCompiler
from burnish.compiler.form import Form
from burnish.compiler.scheduling import Schedule
from burnish.compiler.skeletons.rows import RowsSchedule
from burnish.problem.candidate import Candidate
from burnish.search.costs import Advice, Race, Situation, label

FORMS = "forms"
ROWS_SEEDS = 8
OTHER_FORMS_SEEDS = 5
NOTICEABLE = 2e10
"""Bytes for each second of the whole call. Less takes about a hundredth of that time."""
CLOSE = 1.15
"""A candidate within this factor of the best is worth refining."""
PROMISING = 2.0
"""A form whose first candidate is within this factor of the best gets its other seeds tried."""

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""`map`, or the same over other processes."""


def _starts(compiler: RegionCompiler) -> list[Choice]:
    return list(compiler.starts())


def _compile(compiler: RegionCompiler, choice: Choice) -> Compiled:
    """Another tile can regroup what follows the contraction, and a rows schedule suits only its own group."""
    compiled = compiler.compile(choice)
    menus = compiled.menus.items()
    if stale := {key for key, menu in menus if isinstance(menu.chosen, RowsSchedule) and not menu.offers(menu.chosen)}:
        return _compile(compiler, Choice(choice.form, tuple(pair for pair in choice.schedules if pair[0] not in stale)))
    return compiled


def _main(choice: Choice, situation: Situation) -> str | None:
    """The key of the one kernel that decides the time, if there is such. A situation describes one contraction, which
    says too little of any stream but attention's."""
    if choice.form.library or (choice.form.streams and not situation.family.startswith("attention")):
        return None
    larger = [key for key, schedule in choice.schedules if not isinstance(schedule, RowsSchedule)]
    keys = larger or [key for key, _ in choice.schedules]
    return keys[0] if len(keys) == 1 else None


def _is_ranked(form: Form) -> bool:
    """The library's form costs little, and passes where kernels may not. What a stream gains depends on its chain."""
    return not (form.library or form.streams)


def race_of(situation: Situation, timed: Iterable[tuple[Choice, float]]) -> Race:
    """The first time of each option counts, since only the leaders are refined."""
    times: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for choice, seconds in timed:
        if _is_ranked(choice.form):
            times[FORMS].setdefault(label(choice.form), seconds)
        if key := _main(choice, situation):
            times[label(choice.form)].setdefault(label(dict(choice.schedules)[key]), seconds)
    return Race(situation, {kind: own for kind, own in times.items() if len(own) > 1})


class ScheduleProposer:
    def __init__(
        self, compiler: RegionCompiler, spread: Spread = map, advice: Advice | None = None, hurried: bool = False
    ) -> None:
        """The advice orders schedules. Only a `hurried` search also leaves out what it advises against."""
        self.compiler, self.spread, self.advice, self.hurried = compiler, spread, advice or Advice(), hurried
        self.made: dict[str, Compiled] = {}
        self.results: dict[Choice, Compiled] = {}
        self.variations: dict[str, tuple[Compiled, str]] = {}  # for a digest: its parent, and the kernel that differs
        self.roots = [self._started(root) for root in self._all(self._likely(next(spread(_starts, [compiler]))))]

    def _likely(self, starts: list[Choice]) -> list[Choice]:
        own = [choice for choice in starts if _is_ranked(choice.form)]
        if not (self.hurried and own):
            return starts
        order = self.advice.ranked(FORMS, [label(choice.form) for choice in own]).order
        streams, library = ([c for c in starts if getattr(c.form, way)] for way in ("streams", "library"))
        return [*streams, *(own[place] for place in order), *library]

    def _started(self, root: Compiled) -> Compiled:
        key = _main(root.choice, self.advice.situation)
        if key is None or (start := self._seeds(root, key)[0]) == root.menus[key].chosen:
            return root
        return self.compiled(root.choice.changed({key: start}))

    def _seeds(self, root: Compiled, key: str) -> list[Schedule]:
        seeds = list(root.menus[key].seeds)
        if key != _main(root.choice, self.advice.situation):
            return seeds
        start, *others = self.advice.ranked(label(root.choice.form), [*map(label, seeds)]).order
        places = [start, *others] if self.hurried else [start, 0, *others, *range(len(seeds))]
        return [seeds[place] for place in dict.fromkeys(places)]

    def race(self, times: Mapping[str, float]) -> Race:
        """What there is to learn from these, which are by digest."""
        timed = [(self.made[key].choice, seconds) for key, seconds in times.items() if key in self.made]
        return race_of(self.advice.situation, timed)

    def compiled(self, choice: Choice) -> Compiled:
        return next(self._all([choice]))

    def overlapping(self, candidate: Candidate) -> Candidate:
        """The same kernels, launched so that each starts before the last has ended."""
        choice = self.made[candidate.digest].choice
        return self.compiled(replace(choice, form=replace(choice.form, overlaps=True))).candidate

    def _all(self, choices: list[Choice]) -> Iterator[Compiled]:
        new = [choice for choice in dict.fromkeys(choices) if choice not in self.results]
        written = zip(new, self.spread(functools.partial(_compile, self.compiler), new))
        for choice in choices:
            while choice not in self.results:
                own, compiled = next(written)
                self.results[own] = self.made.setdefault(compiled.candidate.digest, compiled)
            yield self.results[choice]

    def _varied(self, parent: Compiled, options: Mapping[str, list[Schedule]]) -> Iterator[Candidate]:
        """Each kernel's first option, then each one's second, and so on."""
        columns = ([(key, schedule) for schedule in schedules] for key, schedules in options.items())
        changes = list(filter(None, itertools.chain(*itertools.zip_longest(*columns))))
        for (key, _), child in zip(changes, self._all([parent.choice.changed(dict([pair])) for pair in changes])):
            if child is not parent:
                self.variations[child.candidate.digest] = parent, key
                yield child.candidate

    def first(self) -> list[Candidate]:
        return [root.candidate for root in self.roots]

    def parent(self, candidate: Candidate) -> str | None:
        found = self.variations.get(candidate.digest)
        return found[0].candidate.digest if found else None

    def propose(self, times: Mapping[str, float]) -> Iterator[Candidate]:
        best = min(times.values(), default=0.0)
        for root in self.roots:
            if root is self.roots[0] or (times and times.get(root.candidate.digest, 0.0) <= PROMISING * best):
                yield from self._varied(root, self._opening(root))
        ranked = [self.made[key] for key in sorted(times, key=times.__getitem__) if key in self.made]
        for form in (root.choice.form for root in self.roots):
            own = [c for c in ranked if c.choice.form == form and times[c.candidate.digest] <= CLOSE * best]
            leaders = {self._contractions(compiled): compiled for compiled in reversed(own)}
            for place, leader in enumerate(sorted(leaders.values(), key=own.index)[:2]):
                merged = self.compiled(leader.choice.changed(self._gains(leader, times)))
                options = {
                    key: list(menu.neighbours)[: 5 if place else None]
                    for key, menu in merged.menus.items()
                    if not isinstance(menu.chosen, RowsSchedule) or menu.traffic >= NOTICEABLE * best
                }
                unexplored = {} if place else self._unexplored(merged, best)
                yield merged.candidate
                yield from self._varied(merged, options | unexplored)

    def _opening(self, root: Compiled) -> dict[str, list[Schedule]]:
        """Where there is a contraction, the small kernels around it wait until it is settled."""
        most = None if root is self.roots[0] else OTHER_FORMS_SEEDS
        options = {
            key: self._seeds(root, key)[:most]
            for key, menu in root.menus.items()
            if not isinstance(menu.chosen, RowsSchedule)
        }
        rows = {key: self._seeds(root, key)[:ROWS_SEEDS] for key in root.menus}
        return options if options or root.choice.form.library else rows

    def _unexplored(self, compiled: Compiled, seconds: float) -> dict[str, list[Schedule]]:
        """Schedules for the rows kernels that have had none tried, and that could matter in a call of this length."""
        explored = {key for parent, key in self.variations.values() if parent.choice.form == compiled.choice.form}
        return {
            key: list(menu.seeds)[:ROWS_SEEDS]
            for key, menu in compiled.menus.items()
            if isinstance(menu.chosen, RowsSchedule) and key not in explored and menu.traffic >= NOTICEABLE * seconds
        }

    def _contractions(self, compiled: Compiled) -> tuple[Schedule, ...]:
        return tuple(schedule for _, schedule in compiled.choice.schedules if not isinstance(schedule, RowsSchedule))

    def _gains(self, leader: Compiled, times: Mapping[str, float]) -> dict[str, Schedule]:
        """For each of the leader's rows kernels, the schedule that did best when it alone was varied. Where it has
        several larger kernels, the same goes for those."""
        several = len(self._contractions(leader)) > 1
        best: dict[str, tuple[float, Schedule]] = {}
        for digest, (parent, key) in self.variations.items():
            before, after = times.get(parent.candidate.digest, float("inf")), times.get(digest)
            chosen = self.made[digest].menus[key].chosen
            fits = (
                key in leader.menus
                and (several or isinstance(chosen, RowsSchedule))
                and parent.choice.form == leader.choice.form
            )
            if fits and after is not None and after < min(before, best.get(key, (before,))[0]):
                best[key] = after, chosen
        return {key: schedule for key, (_, schedule) in best.items()}
