"""One self-contained HTML page for a run or a bench. It holds no script, and users' text in it stays text."""

import collections
import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer

from burnish.judge import baselines
from burnish.problem.candidate import Candidate
from burnish.report import benches, charts, tables
from burnish.report.lineage import Lineage, Sources, seconds_of
from burnish.search.records import Record, summarise
from burnish.search.result import OURS, RegionResult, Result, Trial

MAX_BARS = 40
"""Of a bench's speed-ups. With more problems, the best and the worst are drawn."""


@dataclass(frozen=True)
class Step:
    """One candidate in the line that led to a region's best."""

    number: int
    trial: Trial
    knobs: list[str]  # those that it changed
    diff: list[str]


def run_page(result: Result, sources: Sources) -> str:
    return _render("run.html", sources, result=result)


def bench_page(title: str, records: Sequence[Record], sources: Sources) -> str:
    """A record's result shows its kernels if it is whole."""
    summaries, ranked = summarise(records), sorted(records, key=lambda record: -record.speedup)
    cards: dict[str, list[Result]] = {}
    for result in (record.result for record in records if record.result and record.result.ceilings):
        cards.setdefault(result.machine.device, []).append(result)
    return _render(
        "bench.html",
        sources,
        title=title,
        records=records,
        summaries=summaries,
        ranked=ranked if len(ranked) <= MAX_BARS else ranked[: MAX_BARS // 2] + ranked[-MAX_BARS // 2 :],
        rooflines={card: _roofline(results[-1], [*map(_whole, results)]) for card, results in cards.items()},
        problem_rows=benches.problem_rows(records),
        category_rows=benches.category_rows(summaries),
    )


def _render(template: str, sources: Sources, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": tables.duration, "highlighted": _highlighted, "seconds": seconds_of}
    environment.filters["costliest_first"] = lambda them: sorted(them, key=lambda own: -own.repeats * (own.before or 0))
    environment.globals |= {
        "OURS": OURS,
        "BASELINES": baselines.ALL,
        "charts": charts,
        "headline": tables.headline,
        "sequel_remarks": tables.sequel_remarks,
        "Lineage": Lineage,
        "line_of_best": lambda lineage: _line_of_best(lineage, sources),
        "roofline_of": _roofline_of,
        "rejections": _rejections,
        "fallbacks": _fallbacks,
    }
    return environment.get_template(template).render(values)


def _highlighted(source: str) -> Markup:
    return Markup(pygments.highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)))  # which escapes the text


def _whole(result: Result) -> charts.Placed | None:
    if not (result.work and result.best_baseline):
        return None
    return charts.Placed(
        result.problem, result.work, *(result.timings[n].seconds for n in (result.best_baseline, OURS))
    )


def _roofline(result: Result, items: Sequence[charts.Placed | None]) -> charts.Chart | None:
    return charts.roofline(result.ceilings, [*filter(None, items)]) if result.ceilings else None


def _roofline_of(result: Result) -> charts.Chart | None:
    regions = [charts.Placed(own.label, own.work, own.before, own.after) for own in result.regions if own.work]
    return _roofline(result, [_whole(result), *regions * (len(result.regions) > 1)])


def _flat(knobs: dict[str, Any]) -> dict[str, Any]:
    nested = (own.items() if isinstance(own, dict) else [("", own)] for own in knobs.values())
    return {f"{kernel} {name}".strip(): value for kernel, own in zip(knobs, nested) for name, value in own}


def _line_of_best(lineage: Lineage, sources: Sources) -> list[Step]:
    steps: list[Step] = []
    previous: Candidate | None = None
    for key in (key for leader in lineage.leaders()[:1] for key in lineage.ancestry(leader)):
        trial, candidate = lineage.trials[key], sources(key)
        old = _flat(steps[-1].trial.knobs) if steps else {}
        knobs = [
            f"{name}: {old[name]} → {new}" for name, new in _flat(trial.knobs).items() if old.get(name, new) != new
        ]
        texts = [own.source.splitlines() for own in (previous, candidate) if own]
        diff = list(difflib.unified_diff(texts[0], texts[1], n=2, lineterm=""))[2:] if len(texts) == 2 else []
        steps.append(Step(lineage.numbers[key], trial, knobs, diff))
        previous = candidate
    return steps


def _rejections(result: Result) -> list[list[str]]:
    counts = collections.Counter(
        (region.label, trial.verdict.outcome, trial.verdict.reason)
        for region in result.regions
        for trial in region.trials
        if trial.verdict.outcome not in ("accepted", "slower")
    )
    return [[*key, str(count)] for key, count in counts.most_common()]


def _why_not_replaced(region: RegionResult, result: Result) -> str:
    if notes := [note for note in result.notes if region.label in note]:
        return " ".join(notes)
    if not region.trials:
        return "The budget ran out before its turn." if result.exhausted else "No candidate for it is on record."
    if leaders := (lineage := Lineage(region)).leaders():
        best, before = seconds_of(lineage.trials[leaders[0]]), region.before
        return f"No candidate was kept. The best took {tables.duration(best)}, and PyTorch {tables.duration(before)}."
    return f"None of its {len(region.trials)} candidates passed."


def _fallbacks(result: Result) -> list[list[str]]:
    """What runs as PyTorch does it, or could not be had; and why."""
    rows = [["The whole model", tables.headline(result)]] * (result.winner != "plan")
    rows += [[region.label, _why_not_replaced(region, result)] for region in result.regions if not region.chosen]
    rows += [[name, "The compiler does not take this operator as it is used here."] for name in result.left_to_pytorch]
    rows += [[f"The baseline {name}", reason] for name, reason in result.failures.items()]
    said = " ".join(reason for _, reason in rows)
    rows += [["Note", note] for note in result.notes if note not in said]
    return rows + [["The search", "The budget ran out, so a larger --budget may find more."]] * result.exhausted
