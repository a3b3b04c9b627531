"""Results files, and the figures that follow from them."""

import codecs
import re
import statistics
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from burnish.errors import BurnishError
from burnish.judge.foreign.finding import Finding, sol_score
from burnish.judge.verdict import Timing
from burnish.search.agreement import Agreement
from burnish.search.checking import fast_p
from burnish.search.result import OURS, Machine, Result

FORMAT = 1


class Record(BaseModel):
    """One line of a results file. Files merge by being joined end to end, and the last line for a key counts."""

    format: int = FORMAT
    key: str
    problem: str
    category: str = ""
    dtype: str
    machine: Machine
    result: Result | None = None
    agreement: Agreement | None = None
    solution: str | None = None  # someone else's, which was scored in place of a search; empty if there was none
    finding: Finding | None = None  # on that
    failure: str | None = None
    alone: bool = False  # whether no other problem held memory meanwhile

    @property
    def ran_out_of_memory(self) -> bool:
        """In the problem itself, a baseline, a candidate or the oracle."""
        return re.search("out of memory|does not fit in memory", self.model_dump_json()) is not None

    @property
    def accepted(self) -> bool:
        return bool(self.result or self.finding)

    @property
    def fault(self) -> str | None:
        """Why it counts as a failure."""
        found = self.finding
        return f"{found.outcome}: {found.reason}" if found is not None and not found else self.failure

    @property
    def timings(self) -> dict[str, Timing]:
        """A solution's stands under `OURS`."""
        if self.finding and self.finding.timing:
            return self.finding.baselines | {OURS: self.finding.timing}
        return self.result.timings if self.result else {}

    @property
    def floor(self) -> float | None:
        found = self.result or self.finding
        return found.floor if found else None

    @property
    def speedup(self) -> float:
        """A failure counts as no change."""
        found = self.result or self.finding
        return (found.speedup if found else None) or 1.0

    @property
    def sol_score(self) -> float | None:
        """A failure scores nothing."""
        if not self.accepted:
            return 0.0
        ours = self.timings.get(OURS)
        return sol_score(ours.seconds, ours.seconds * self.speedup, self.floor) if ours and self.floor else None


class Figures(BaseModel):
    """Each problem weighs the same, however many solutions it has."""

    problems: int
    geomean: float
    median: float
    fast_p: dict[str, float]
    sol_score: float | None  # the mean, over the problems that failed or have a floor


class Summary(Figures):
    dtype: str
    timed: bool  # whether any of them was
    median_seconds: float | None  # to a result
    generated_share: float  # of GPU time, averaged over problems
    losses: list[str]
    failures: list[str]
    categories: dict[str, Figures]


def _grouped(records: Iterable[Record], key: Callable[[Record], str]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def summarise(records: Iterable[Record]) -> list[Summary]:
    return [_summary(dtype, group) for dtype, group in _grouped(records, lambda record: record.dtype).items()]


def _figures(records: list[Record]) -> Figures:
    problems = _grouped(records, lambda r: r.key if r.solution is None else f"{r.category}/{r.problem}").values()
    speedups = [statistics.geometric_mean(record.speedup for record in own) for own in problems]
    shares = [fast_p(own) for own in problems]  # type: ignore[arg-type]
    known = ([score for record in own if (score := record.sol_score) is not None] for own in problems)
    scores = [statistics.fmean(own) for own in known if own]
    return Figures(
        problems=len(problems),
        geomean=statistics.geometric_mean(speedups),
        median=statistics.median(speedups),
        fast_p={p: statistics.fmean(share[p] for share in shares) for p in shares[0]},
        sol_score=statistics.fmean(scores) if any(record.timings and record.floor for record in records) else None,
    )


def _summary(dtype: str, records: list[Record]) -> Summary:
    results = [record.result for record in records if record.result]
    shares = [r.result.generated_share if r.result else r.finding.custom_share if r.finding else 0 for r in records]
    categories = _grouped(records, lambda record: record.category or record.problem.rpartition("/")[0])
    return Summary(
        **dict(_figures(records)),
        dtype=dtype,
        timed=any(record.timings for record in records),
        median_seconds=statistics.median(result.seconds for result in results) if results else None,
        generated_share=sum(share or 0 for share in shares) / len(records),
        losses=[record.problem for record in records if record.speedup < 1],
        failures=[record.problem for record in records if record.fault],
        categories={name: _figures(own) for name, own in sorted(categories.items())},
    )


def read_records(paths: Sequence[Path]) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for path in paths:
        try:
            lines = path.read_bytes().splitlines()
        except OSError as error:
            raise BurnishError(f"Cannot read {path}: {error.strerror}.") from error
        for number, line in enumerate((line.removeprefix(codecs.BOM_UTF8) for line in lines), 1):
            try:
                record = Record.model_validate_json(line) if line.strip() else None
            except ValidationError as error:
                first = error.errors()[0]
                if "EOF while parsing" in first["msg"] and line[:9] in b'{"format"':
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


class Results:
    """Records are read from all of the files, and each new one is added to the first at once."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.file, self.lock = files[0], threading.Lock()
        self.known = read_records([path for path in files if path != self.file or path.exists()])
        self._append("")

    def add(self, record: Record) -> None:
        self._append(record.model_dump_json() + "\n")

    def _append(self, text: str) -> None:
        try:
            with self.lock, self.file.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                file.write((b"" if file.read() in (b"", b"\n") else b"\n") + text.encode())
        except OSError as error:
            raise BurnishError(f"Cannot write {self.file}: {error.strerror}.") from error
