"""Many problems, each beside every baseline."""

import re
import statistics
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel, ValidationError

from burnish.device.cards import cores
from burnish.errors import BurnishError
from burnish.judge import baselines
from burnish.problem.candidate import digest
from burnish.problem.python_file import FileProblem
from burnish.search.optimize import optimize
from burnish.search.result import Machine, Result
from burnish.search.workshop import Workshop

FORMAT = 1


class Record(BaseModel):
    """One line of a results file. Files merge by being joined end to end, and the last line for a key counts."""

    format: int = FORMAT
    key: str
    problem: str
    dtype: str
    machine: Machine
    result: Result | None = None
    failure: str | None = None
    alone: bool = False  # whether no other problem held memory meanwhile

    @property
    def ran_out_of_memory(self) -> bool:
        """In the problem itself, a baseline, a candidate or the oracle."""
        return re.search("out of memory|does not fit in memory", self.model_dump_json()) is not None

    @property
    def speedup(self) -> float:
        """A failure counts as no change."""
        return (self.result and self.result.speedup) or 1.0


class Summary(BaseModel):
    dtype: str
    problems: int
    geomean: float
    median: float
    median_seconds: float | None  # to a result
    generated_share: float  # of GPU time, averaged over problems
    losses: list[str]
    failures: list[str]


def summarise(records: Iterable[Record]) -> list[Summary]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record.dtype, []).append(record)
    return [_summary(dtype, group) for dtype, group in groups.items()]


def _summary(dtype: str, records: list[Record]) -> Summary:
    results = [record.result for record in records if record.result]
    return Summary(
        dtype=dtype,
        problems=len(records),
        geomean=statistics.geometric_mean(record.speedup for record in records),
        median=statistics.median(record.speedup for record in records),
        median_seconds=statistics.median(result.seconds for result in results) if results else None,
        generated_share=sum(result.generated_share or 0 for result in results) / len(records),
        losses=[record.problem for record in records if record.speedup < 1],
        failures=[record.problem for record in records if record.failure],
    )


def read_records(paths: Sequence[Path]) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for path in paths:
        try:
            lines = path.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise BurnishError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
        for number, line in enumerate(lines, 1):
            try:
                record = Record.model_validate_json(line) if line.strip() else None
            except ValidationError as error:
                first = error.errors()[0]
                if "EOF while parsing" in first["msg"] and line[:9] in '{"format"':
                    continue  # a run was killed while it wrote this line
                field = ".".join(map(str, first["loc"]))
                raise BurnishError(
                    f"{path}, line {number}, is not a result: {field} {first['msg']}".rstrip()
                ) from error
            if record and record.format > FORMAT:
                raise BurnishError(f"{path} was written by a newer Burnish.")
            if record:
                records[record.key] = record
    return records


class Bench:
    def __init__(
        self, workshop: Workshop, budget: float, files: Sequence[Path], every_baseline: bool, baseline_seconds: float
    ) -> None:
        """Results are read from all of `files`, and added to the first."""
        self.workshop, self.budget, self.every_baseline = workshop, budget, every_baseline
        self.file, self.baseline_seconds = files[0] if files else None, baseline_seconds
        self.known = read_records([path for path in files if path != self.file or path.exists()])
        self.lock = threading.Lock()
        self._append("")

    def _append(self, text: str) -> None:
        if self.file is None:
            return
        try:
            with self.lock, self.file.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                file.write((b"" if file.read() in (b"", b"\n") else b"\n") + text.encode())
        except OSError as error:
            raise BurnishError(f"Cannot write {self.file}: {error.strerror}.") from error

    def run(
        self, problems: Sequence[FileProblem], jobs: int | None, progress: Callable[[str, str | None], None]
    ) -> list[Record]:
        """`progress` gets a problem's name and what it is doing, or None when it is done.

        A problem that runs out of memory while others hold some is run again at the end, by itself.
        """
        jobs = min(jobs or (1 if self.workshop.device == "cpu" else max(cores() // 2, 1)), max(len(problems), 1))
        threads = ThreadPoolExecutor(jobs)
        try:
            records = list(threads.map(lambda problem: self._one(problem, progress, alone=jobs == 1), problems))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [
            self._one(problem, progress, alone=True) if record.ran_out_of_memory and not record.alone else record
            for problem, record in zip(problems, records)
        ]

    def _one(self, problem: FileProblem, progress: Callable[[str, str | None], None], alone: bool) -> Record:
        workshop, dtype = self.workshop, str(problem.settings.dtype or "as written").removeprefix("torch.")
        label = f"{problem.name} ({dtype})"
        key = digest(problem.path.name, problem.content_key(), workshop.machine)
        record = self.known.get(key)
        if record is None or record.failure or (record.ran_out_of_memory and not record.alone):
            record = Record(key=key, problem=problem.name, dtype=dtype, machine=workshop.machine, alone=alone)
            winner = None if self.every_baseline else workshop.store.fact(f"best baseline of {key}")
            against = [name for name in baselines.ALL if winner is None or name in (*baselines.CANDIDATES, winner)]
            try:
                profiled = workshop.device != "cpu"
                result, _ = optimize(
                    problem,
                    workshop,
                    self.budget,
                    lambda text: progress(label, text),
                    against,
                    profiled,
                    self.baseline_seconds,
                )
                record.result = result.model_copy(update={"candidate": None, "constants": None, "interface": {}})
                if result.best_baseline and not result.failures:
                    workshop.store.save_fact(f"best baseline of {key}", result.best_baseline)
            except BurnishError as error:
                record.failure = str(error)
            self._append(record.model_dump_json() + "\n")
        progress(label, None)
        return record
