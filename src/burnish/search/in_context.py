"""Choices that only a race of whole plans can make. Short kernels overlap their neighbours, and find their inputs in
the cache, so the one that is fastest by itself may not be so in its place."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from burnish.problem.candidate import Candidate
from burnish.search.schedules import ScheduleProposer
from burnish.search.tuner import Tuner, screened

RIVALS, CLOSE = 5, 1.3
"""How many of a region's candidates are raced in place, and how much slower each may be by itself."""
MIN_SHARE = 0.04
"""Of a plan's time, for a region to be worth those races."""

Chosen = dict[str, Candidate]


@dataclass
class InContext:
    tuners: Mapping[str, Tuner]
    proposers: Mapping[str, ScheduleProposer]
    race: Callable[[Sequence[Chosen]], list[float]]  # the seconds of whole plans
    can_overlap: bool = field(default=False, init=False)
    overlaps: bool = field(default=False, init=False)

    def overlapped(self, chosen: Chosen) -> Chosen:
        """With dependent launch, if that is faster."""
        self.can_overlap = True
        changed = chosen | {key: new for key, _, new in self._launched([*chosen.items()], True)}
        before, after = self.race([chosen, changed])
        self.overlaps = after < 0.99 * before
        return changed if self.overlaps else chosen

    def refined(self, chosen: Chosen, seconds: Mapping[str, float], deadline: float) -> Chosen:
        """One region at a time, the longest first. `seconds` counts all the repeats of each."""
        for key in sorted(chosen, key=seconds.__getitem__, reverse=True):
            if seconds[key] < MIN_SHARE * sum(seconds.values()) or time.monotonic() > deadline:
                break
            close = self._close(key)
            launched = self._launched(close, self.overlaps)
            if self.can_overlap:  # the best of them is also tried the other way
                launched += self._launched(close[:1], not self.overlaps)
            rivals = list({own[2].digest: own for own in launched if own[2].digest != chosen[key].digest}.values())
            held, *times = self.race([chosen, *(chosen | {key: new} for *_, new in rivals)]) if rivals else [0.0]
            for time_taken, (_, plain, new) in sorted(zip(times, rivals), key=lambda pair: pair[0]):
                if time_taken < 0.995 * held and self.tuners[key].passes(plain):
                    chosen = chosen | {key: new}
                    break
        return chosen

    def _close(self, key: str) -> list[tuple[str, Candidate]]:
        tuner = self.tuners[key]
        times = {digest: seconds for digest, seconds in tuner.times.items() if digest in self.proposers[key].made}
        ranked = sorted(times, key=times.__getitem__)[: RIVALS + 1]
        return [(key, tuner.tried[digest][0]) for digest in ranked if times[digest] <= CLOSE * times[ranked[0]]]

    def _launched(
        self, candidates: Sequence[tuple[str, Candidate]], overlaps: bool
    ) -> list[tuple[str, Candidate, Candidate]]:
        """Each with its key, and with the form that it takes in the plan. Those that have none are left out."""
        if not overlaps:
            return [(key, plain, plain) for key, plain in candidates]
        found = [(key, plain, self.proposers[key].overlapping(plain)) for key, plain in candidates if plain.launches]
        building = [self.tuners[key].builders.submit(new, self.tuners[key].scope.region.graph) for key, _, new in found]
        return [own for own, built in zip(found, building) if not screened(built.result())]
