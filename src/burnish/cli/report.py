"""`burnish report`"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.errors import BurnishError
from burnish.files import replace_file

if TYPE_CHECKING:
    from burnish.search.records import Record
    from burnish.search.result import Result
    from burnish.store.store import Store

_SIGNATURES = (b'<meta name="generator" content="Burnish">', b'{"format": 1, "problem": ')
"""Near the start of a page, and of a file of examples."""


def report(
    results: Annotated[
        list[Path] | None, typer.Argument(help="A bench's results files. With none, the store's latest run.")
    ] = None,
    problem: Annotated[str | None, typer.Option(help="Only the latest run of the problem with this name.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, report.html.")] = None,
    examples: Annotated[
        bool, typer.Option("--examples", help="Write training examples from every run, to examples.jsonl by default.")
    ] = False,
) -> None:
    """Write one HTML page on a run or a bench."""
    from burnish.report import page
    from burnish.rl.examples import examples_in
    from burnish.store.store import Store

    store, output = Store(), output or Path("examples.jsonl" if examples else "report.html")
    _refuse_to_replace(output)
    records = _records(results, problem, store) if results else []
    runs = (record.result for record in records if record.result) if results else _runs(problem, store)
    if examples:
        lines = dict.fromkeys(json.dumps(own) + "\n" for run in runs for own in examples_in(run, store.candidate))
        if not lines:
            raise BurnishError("These runs hold no examples: the store has no accepted kernels of theirs.")
        text = "".join(lines)
    elif results and not (problem and len(records) == 1 and records[0].result):
        text = page.bench_page(", ".join(path.stem for path in results), records, store.candidate)
    elif latest := next(runs, None):
        text = page.run_page(latest, store.candidate)
    else:
        raise BurnishError(f"The store in {store.home} holds no run{f' of {problem}' * bool(problem)}.")
    try:
        replace_file(output, text.encode(errors="replace"))
    except OSError as error:
        raise BurnishError(f"Cannot write {output}: {error.strerror}.") from error
    print(f"Wrote {output}{f', with {len(lines)} examples' if examples else ''}.")


def _refuse_to_replace(path: Path) -> None:
    start = b"?" * os.path.lexists(path)
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            start = file.read(400)
    if start and not any(signature in start for signature in _SIGNATURES):
        raise BurnishError(f"{path} is not a report of Burnish's. Move it away, or choose another with -o.")


def _records(files: list[Path], problem: str | None, store: "Store") -> list["Record"]:
    from burnish.search.bench import whole_result
    from burnish.search.records import read_records

    records = [record for record in read_records(files).values() if problem in (None, record.problem)]
    if not records:
        raise BurnishError(f"There are no results{f' of {problem}' * bool(problem)} in {', '.join(map(str, files))}.")
    return [record.model_copy(update={"result": whole_result(record, store) or record.result}) for record in records]


def _runs(problem: str | None, store: "Store") -> Iterator["Result"]:
    from burnish.search.result import Result

    return (run for run in map(Result.model_validate_json, store.runs()) if problem in (None, run.problem))
