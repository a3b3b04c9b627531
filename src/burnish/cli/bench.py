"""`burnish bench`"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from burnish.cli import formats, shared
from burnish.cli.check import Against, NoSandbox, Timeout
from burnish.errors import BurnishError
from burnish.search import budget as budgets

if TYPE_CHECKING:
    from burnish.search.bench import Entry
    from burnish.search.records import Record


def bench(
    paths: Annotated[list[Path] | None, typer.Argument(help="Tasks in any known format, or folders of them.")] = None,
    results: Annotated[
        list[Path] | None, typer.Option(help="A results file to resume from. New results go into the first one given.")
    ] = None,
    solutions: Annotated[Path | None, typer.Option(help="Score the solutions in this folder, and search none.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The folder that --format writes to.")] = None,
    home: formats.Format = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run only the Ith of N equal shares.")] = "1/1",
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Problems in progress at once on each card. Half its share of the cores.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N, or all of this machine's GPUs.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use the GPUs of a running Ray cluster.")] = None,
    target: Annotated[str | None, typer.Option(help="With no GPU, write untimed kernels for that card.")] = None,
    against: Annotated[Against, typer.Option(help="The baselines. none is for --solutions only.")] = Against.ALL,
    every_baseline: Annotated[
        bool, typer.Option("--every-baseline", help="Also those that lost an earlier run.")
    ] = False,
    baseline_limit: Annotated[str, typer.Option(help="How long each baseline may take to compile.")] = "10m",
    budget: shared.Budget = budgets.DEFAULT,
    timeout: Timeout = "5m",
    no_sandbox: NoSandbox = False,
    overrides: shared.Overrides = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help="fp32, bf16, fp16, fp64 or as-written. Repeat for several.")
    ] = None,
    evaluate: shared.Eval = False,
    precision: shared.Precision = shared.PrecisionName.DEFAULT,
    domains: shared.Domains = None,
    as_json: shared.Json = False,
) -> None:
    """Optimize many problems, or score solutions to them, beside every baseline. With only --results, summarise."""
    from burnish.export import homes
    from burnish.search import fleet, suite
    from burnish.search.bench import Bench
    from burnish.search.checking import BASELINES, Rules
    from burnish.search.station import Search

    if not paths:
        return _show(_earlier(results), as_json)
    refusals = {
        "-o needs --format.": output and not home,
        "--format takes one --dtype.": home and len(dtype or ()) > 1,
        "--solutions takes neither --format nor --target.": solutions and (home or target),
        "--against none needs --solutions: a search has to beat something.": against == "none" and not solutions,
    }
    for refusal in filter(refusals.__getitem__, refusals):
        raise BurnishError(refusal)
    device = device or ("cpu" if target else None)
    kind, names = fleet.kind_of(device, ray), dtype or [None]  # type: ignore[list-item]
    variants = [replace(shared.settings("cpu", name, evaluate, precision, domains), device=kind) for name in names]
    entries = suite.entries(paths, shared.pairs("--set", overrides), variants)
    entries = _share(list(suite.with_solutions(entries, solutions)) if solutions else entries, shard)
    baselines: Any = against.value
    rules = Rules(against=baselines, held_out=False, fixed_sizes=True, finite=True, sandbox=not no_sandbox)
    rules = replace(rules, timeout=shared.seconds("--timeout", timeout))
    if solutions and not ray:
        rules.validate(kind)
    if home:
        output = formats.admit(home, output, [entry.problem for entry in entries if not entry.fault])
    search = Search(
        budget=budgets.seconds(budget),
        against=BASELINES[against],
        baseline_seconds=shared.seconds("--baseline-limit", baseline_limit),
        traced=bool(home and homes.has_traces(home)),
    )
    with fleet.Fleet.of(device, ray, target) as cards, _progress(len(entries)) as progress:
        options = {"every_baseline": every_baseline, "needs_source": bool(home)}
        runner = Bench(fleet=cards, search=search, rules=rules, progress=progress, **options)
        records = runner.run(entries, results or [], jobs)
    _show(records, as_json)
    if home and output:
        written = formats.write_bench(home, output, entries, records)
        typer.echo(f"Wrote {len(written)} files under {output}.", err=True)


def _earlier(results: list[Path] | None) -> list["Record"]:
    from burnish.search.records import read_records

    if not results:
        raise BurnishError("Name some problem files or folders, or results files with --results.")
    if not (records := list(read_records(results).values())):
        raise BurnishError(f"There are no results in {', '.join(map(str, results))}.")
    return records


def _show(records: list["Record"], as_json: bool) -> None:
    from burnish.report.benches import bench_view
    from burnish.search.records import summarise

    if not as_json:
        return shared.show(bench_view(records))
    rows = [
        r.model_dump(mode="json", exclude={"result"})
        | {"speedup": r.speedup, "sol_score": r.sol_score, "result": r.result and r.result.summary()}
        for r in records
    ]
    shared.show_json({"problems": rows, "summaries": [summary.model_dump() for summary in summarise(records)]})


@contextlib.contextmanager
def _progress(count: int) -> Iterator[Callable[[str, str | None], None]]:
    busy: dict[str, str] = {}
    done: set[str] = set()
    lock = threading.Lock()

    def progress(problem: str, text: str | None) -> None:
        with lock:
            if text is None:
                busy.pop(problem, None)
                done.add(problem)
            else:
                busy[problem] = text
            display("\n".join([f"{len(done)} of {count} done: ", *(f"{name}: {what}" for name, what in busy.items())]))

    with shared.progress_display() as display:
        yield progress


def _share(entries: list["Entry"], shard: str) -> list["Entry"]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BurnishError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {shard!r}.")
    return entries[int(match[1]) - 1 :: int(match[2])]
