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
    several_dtypes = len({record.dtype for record in records}) > 1

    def row(record: Record) -> list[str]:
        result, timings = record.result, record.timings
        failed = result.failures if result else [OURS] * bool(record.fault)
        times = (
            duration(timings[n].seconds) if n in timings else "failed" * (n in failed) for n in (*baselines.ALL, OURS)
        )
        return [
            record.problem,
            Path(record.solution or "").name,
            record.dtype * several_dtypes,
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
    def row(name: str, summary: Summary, own: Figures) -> list[str]:
        shares = (_score(share) * (summary.timed or p == "0") for p, share in own.fast_p.items())
        speeds = (f"{value:.2f}x" * summary.timed for value in (own.geomean, own.median))
        dtype = summary.dtype * (len(summaries) > 1)
        return [name or "(none)", dtype, str(own.problems), *speeds, *shares, _score(own.sol_score)]

    rows = []
    for summary in summaries:
        parts = summary.categories.items() if len(summary.categories) > 1 else ()
        rows += [row(name, summary, own) for name, own in (*parts, ("all", summary))]
    shares = (f"fast_{p}" for summary in summaries[:1] for p in summary.fast_p)
    return ["category", "dtype", "problems", "geomean", "median", *shares, "SOL score"], rows


def bench_view(records: Sequence[Record]) -> RenderableType:
    lines = [f"{r.solution or r.problem}: {r.fault}" for r in records if r.fault]
    lines += [f"{r.problem}: {name} {why}" for r in records if r.result for name, why in r.result.failures.items()]
    for summary in (summaries := summarise(records)):
        speed = f"geomean {summary.geomean:.2f}x and median {summary.median:.2f}x the best PyTorch path"
        speed += f"; {summary.generated_share:.0%} of the time in generated kernels" * bool(summary.generated_share)
        lines.append(f"{summary.dtype}, {summary.problems} problems: {speed if summary.timed else 'none was timed'}.")
        lines += [
            f"  {what}: {', '.join(dict.fromkeys(names))}"
            for what, names in (("Lost", summary.losses), ("Failed", summary.failures))
            if names
        ]
    lines.append(f"On {', '.join(sorted({record.machine.device for record in records}))}.")
    return Group(table(*problem_rows(records), left=3), table(*category_rows(summaries), left=2), *map(Text, lines))
