"""Many problems, each beside every baseline: searched by Burnish, or scored on someone else's solutions."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from burnish.errors import BurnishError
from burnish.judge import baselines
from burnish.problem.candidate import digest
from burnish.problem.python_file import FileProblem
from burnish.problem.submission import Submission
from burnish.search.checking import Rules
from burnish.search.fleet import Fleet
from burnish.search.records import Record, Results
from burnish.search.result import Machine, Result
from burnish.search.station import Search, Station
from burnish.search.workshop import source_digest
from burnish.store.store import Store

LAST = "last-bench.jsonl"
"""In the store's folder: the results of the last bench that was given no file for them."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A problem and, if it is to be scored, one solution."""

    problem: FileProblem
    category: str
    solution: str | None = None  # its name; empty if the problem has none
    submission: Submission | None = None
    fault: str | None = None  # why it cannot be run

    @functools.cached_property
    def identity(self) -> tuple[str, ...]:
        own = (
            ()
            if self.solution is None
            else (Path(self.solution).name, self.submission.digest if self.submission else "")
        )
        written = self.problem.path != self.problem.origin or self.fault  # such files all have the same few names
        return self.problem.name if written else self.problem.path.name, self.problem.content_key(), *own


def whole_result(record: Record, store: Store) -> Result | None:
    """With its source, which a results file leaves to the store."""
    saved = store.run(digest("bench", record.key)) if record.result else None
    result = Result.model_validate_json(saved) if saved else None
    return result if result and record.result and result.seconds == record.result.seconds else None


@dataclass(kw_only=True)
class Bench:
    fleet: Fleet
    search: Search
    rules: Rules  # for solutions
    every_baseline: bool = False
    needs_source: bool = False  # a record will not do without its whole result
    progress: Callable[[str, str | None], None] = lambda name, doing: None  # None once the problem is done

    def run(self, entries: Sequence[Entry], files: Sequence[Path], jobs: int | None = None) -> list[Record]:
        """With no `files`, results are kept in the store's folder, from where an interrupted run resumes.

        A problem that runs out of memory while others hold some is run again at the end, by itself.
        """
        self.store = Store()
        terms = digest([entry.identity for entry in entries], self.search, self.rules, source_digest())
        journal = self.store.home / f"bench-{terms}.jsonl"
        self.results = Results(files or [journal])
        seats = 1 if any(entry.solution is not None for entry in entries) or len(entries) == 1 else jobs
        records = self._all(entries, seats)
        again = [number for number, record in enumerate(records) if record.ran_out_of_memory and not record.alone]
        for number, record in zip(again, self._all([entries[number] for number in again], 1)):
            records[number] = record
        with contextlib.suppress(FileNotFoundError):
            if not files:
                journal.replace(self.store.home / LAST)
        return records

    def _all(self, entries: Sequence[Entry], seats: int | None) -> list[Record]:
        def work(station: Station, entry: Entry, failure: str | None = None) -> Record:
            label = f"{entry.problem.name} ({_dtype(entry)})" + f" {entry.solution}" * bool(entry.solution)
            record = self._known(entry)
            if record is None:
                record = self._blank(entry, station.machine, alone=(seats or station.seats) == 1)
                record.failure = failure or entry.fault
                try:
                    if not record.failure:
                        self._fill(record, station, entry, functools.partial(self.progress, label))
                except BurnishError as error:
                    record.failure = str(error)
                self.results.add(record)
            self.progress(label, None)
            return record

        return self.fleet.map(work, entries, work, seats)

    def _key(self, entry: Entry, machine: Machine) -> str:
        against = self.search.against if entry.solution is None else self.rules.against
        return digest(*entry.identity[:2], machine, *entry.identity[2:], *[against] * (against != baselines.ALL))

    def _known(self, entry: Entry) -> Record | None:
        """From any of the fleet's kinds of card."""
        machines = {repr(station.machine): station.machine for station in self.fleet.stations}
        for record in filter(None, (self.results.known.get(self._key(entry, own)) for own in machines.values())):
            spoiled = record.failure or (record.ran_out_of_memory and not record.alone)
            untraced = self.search.traced and record.timings and entry.problem.own_case is not None
            incomplete = self.needs_source and not (
                whole_result(record, self.store) and (record.agreement or not untraced)
            )
            if not spoiled and not incomplete:
                return record
        return None

    def _blank(self, entry: Entry, machine: Machine, alone: bool) -> Record:
        return Record(
            key=self._key(entry, machine),
            problem=entry.problem.name,
            category=entry.category,
            dtype=_dtype(entry),
            machine=machine,
            solution=entry.solution,
            alone=alone,
        )

    def _fill(self, record: Record, station: Station, entry: Entry, progress: Callable[[str], None]) -> None:
        if entry.submission:
            progress("checking")
            record.finding = station.check(entry.problem, entry.submission, self.rules)
            return
        winner = None if self.every_baseline else self.store.fact(f"best baseline of {record.key}")
        against = tuple(
            name for name in self.search.against if winner is None or name in (*baselines.CANDIDATES, winner)
        )
        result, record.agreement = station.optimize(entry.problem, replace(self.search, against=against), progress)
        record.result = result.model_copy(update={"candidate": None, "constants": None, "interface": {}})
        self.store.save_run(digest("bench", record.key), [], result.model_dump_json())
        if result.best_baseline and not result.failures:
            self.store.save_fact(f"best baseline of {record.key}", result.best_baseline)


def _dtype(entry: Entry) -> str:
    return str(entry.problem.settings.dtype or "as written").removeprefix("torch.")
