"""How a region's candidates descend from each other."""

from collections.abc import Callable, Iterator

from burnish.problem.candidate import Candidate
from burnish.search.result import RegionResult, Trial

Sources = Callable[[str], Candidate | None]
"""A candidate by its digest, if it is still known."""


def seconds_of(trial: Trial) -> float | None:
    return trial.verdict.timing.seconds if trial.verdict.timing else None


class Lineage:
    """A candidate that was judged more than once counts by its last verdict."""

    def __init__(self, region: RegionResult) -> None:
        self.trials = {trial.digest or f"trial {place}": trial for place, trial in enumerate(region.trials)}
        self.numbers = {key: number for number, key in enumerate(self.trials, 1)}

    def parent(self, key: str) -> str | None:
        """Only an earlier one, since an edit can lead back to a candidate that was met before."""
        parent = self.trials[key].parent
        return parent if parent in self.numbers and self.numbers[parent] < self.numbers[key] else None

    def leaders(self) -> list[str]:
        """The accepted candidates that were timed, the fastest first."""
        timed = (key for key, trial in self.trials.items() if trial.verdict.accepted and trial.verdict.timing)
        return sorted(timed, key=lambda key: seconds_of(self.trials[key]) or 0)

    def ancestry(self, key: str) -> list[str]:
        """From the first of its line to itself."""
        line = [key]
        while parent := self.parent(line[-1]):
            line.append(parent)
        return line[::-1]

    def tree(self) -> Iterator[tuple[str, int]]:
        """Each with its depth, and after its parent."""
        children: dict[str | None, list[str]] = {}
        for key in self.trials:
            children.setdefault(self.parent(key), []).append(key)
        waiting = [(key, 0) for key in reversed(children.get(None, []))]
        while waiting:
            yield (current := waiting.pop())
            waiting += [(key, current[1] + 1) for key in reversed(children.get(current[0], []))]
