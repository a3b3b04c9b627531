"""`burnish bench`"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.cli import shared
from burnish.errors import BurnishError
from burnish.search import budget as budgets

if TYPE_CHECKING:
    from burnish.problem.problem import Settings
    from burnish.problem.python_file import FileProblem


def bench(
    paths: Annotated[list[Path] | None, typer.Argument(help="Problem files, or folders of them.")] = None,
    results: Annotated[
        list[Path] | None, typer.Option(help="A results file to resume from. New results go into the first one given.")
    ] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run only the Ith of N equal shares.")] = "1/1",
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Problems in progress at once. Half the cores on a GPU.")
    ] = None,
    every_baseline: Annotated[
        bool, typer.Option("--every-baseline", help="Also those that lost an earlier run.")
    ] = False,
    baseline_limit: Annotated[str, typer.Option(help="How long each baseline may take to compile.")] = "10m",
    budget: shared.Budget = budgets.DEFAULT,
    overrides: shared.Overrides = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help="fp32, bf16, fp16, fp64 or as-written. Repeat for several.")
    ] = None,
    evaluate: shared.Eval = False,
    device: shared.Device = None,
    precision: shared.Precision = shared.PrecisionName.DEFAULT,
    as_json: shared.Json = False,
) -> None:
    """Optimize many problems, each beside every baseline. With only --results, summarise those files."""
    from burnish.report import tables
    from burnish.search.bench import Bench, read_records, summarise
    from burnish.search.workshop import Workshop

    if paths:
        variants = [shared.settings(device, name, evaluate, precision) for name in dtype or [None]]  # type: ignore[list-item]
        problems = _share(_problems(paths, shared.pairs("--set", overrides), variants), shard)
        with Workshop(variants[0].device) as workshop, shared.progress_display() as display:
            doing: dict[str, str | None] = {}

            def progress(problem: str, text: str | None) -> None:
                doing[problem] = text
                busy = [f"{name}: {what}" for name, what in list(doing.items()) if what]
                display("\n".join([f"{len(doing) - len(busy)} of {len(problems)} done: ", *busy]))

            limit = shared.seconds("--baseline-limit", baseline_limit)
            runner = Bench(workshop, budgets.seconds(budget), results or [], every_baseline, limit)
            records = runner.run(problems, jobs, progress)
    elif results:
        records = list(read_records(results).values())
        if not records:
            raise BurnishError(f"There are no results in {', '.join(map(str, results))}.")
    else:
        raise BurnishError("Name some problem files or folders, or results files with --results.")
    if as_json:
        rows = [
            r.model_dump(mode="json", exclude={"result"})
            | {"speedup": r.speedup, "result": r.result and r.result.summary()}
            for r in records
        ]
        shared.show_json({"problems": rows, "summaries": [summary.model_dump() for summary in summarise(records)]})
    else:
        shared.show(tables.bench_view(records))


def _problems(paths: list[Path], overrides: dict[str, str], variants: list["Settings"]) -> list["FileProblem"]:
    """Each file takes the overrides that it has constants for."""
    from burnish.problem.python_file import FileProblem, constants_of, parse_file, problem_files

    files = {file.resolve(): (name, file) for path in paths for name, file in problem_files(path)}
    problems = []
    used: set[str] = set()
    for name, file in files.values():
        try:
            own = {key: overrides[key] for key in overrides.keys() & constants_of(parse_file(file))}
        except BurnishError:  # it will be listed among the failures
            own = {}
        used.update(own)
        problems += [FileProblem(name=name, path=file, overrides=own, settings=settings) for settings in variants]
    for name in overrides.keys() - used:
        raise BurnishError(f"--set {name}: none of these problems has a module constant of that name.")
    return problems


def _share(problems: list["FileProblem"], shard: str) -> list["FileProblem"]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BurnishError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {shard!r}.")
    return problems[int(match[1]) - 1 :: int(match[2])]
