"""A bench's rows and figures, for the terminal and the page alike."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from burnish.judge import baselines
from burnish.report.tables import duration, table
from burnish.search.records import Figures, Record, Summary, summarise
from burnish.search.result import OURS

Rows = tuple[list[str], list[list[str]]]
"""Headers, and the rows under them."""


def _score(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def problem_rows(records: Sequence[Record]) -> Rows:
    def row(record: Record) -> list[str]:
        result, timings = record.result, record.timings
        failed = result.failures if result else [OURS] * bool(record.fault)
        times = (
            duration(timings[n].seconds) if n in timings else "failed" * (n in failed) for n in (*baselines.ALL, OURS)
        )
        return [
            record.problem,
            Path(record.solution or "").name,
            record.dtype,
            *times,
            duration(record.floor),
            f"{record.speedup:.2f}x" if timings or record.fault else "untimed",
            _score(record.sol_score),
            f"{result.seconds:.0f} s" if result else "",
        ]

    ours = "its time" if any(record.solution is not None for record in records) else OURS
    headers = ["problem", "solution", "dtype", *baselines.ALL, ours, "floor", "speed-up", "SOL score", "found in"]
    return headers, [*map(row, records)]


def category_rows(summaries: Sequence[Summary]) -> Rows:
    def row(name: str, dtype: str, own: Figures) -> list[str]:
        speeds = f"{own.geomean:.2f}x", f"{own.median:.2f}x"
        return [name, dtype, str(own.problems), *speeds, *map(_score, (*own.fast_p.values(), own.sol_score))]

    rows = []
    for summary in summaries:
        parts = summary.categories.items() if len(summary.categories) > 1 else ()
        rows += [row(name or "(none)", summary.dtype, own) for name, own in (*parts, ("all", summary))]
    shares = (f"fast_{p}" for summary in summaries[:1] for p in summary.fast_p)
    return ["category", "dtype", "problems", "geomean", "median", *shares, "SOL score"], rows


def bench_view(records: Sequence[Record]) -> RenderableType:
    lines = [f"{r.solution or r.problem}: {r.fault}" for r in records if r.fault]
    lines += [f"{r.problem}: {name} {why}" for r in records if r.result for name, why in r.result.failures.items()]
    for summary in (summaries := summarise(records)):
        lines.append(
            f"{summary.dtype}, {summary.problems} problems: geomean {summary.geomean:.2f}x "
            f"and median {summary.median:.2f}x the best PyTorch path; "
            f"{summary.generated_share:.0%} of the time in generated kernels."
        )
        lines += [
            f"  {what}: {', '.join(names)}"
            for what, names in (("Lost", summary.losses), ("Failed", summary.failures))
            if names
        ]
    lines.append(f"On {', '.join(sorted({record.machine.device for record in records}))}.")
    return Group(table(*problem_rows(records), left=3), table(*category_rows(summaries), left=2), *map(Text, lines))
