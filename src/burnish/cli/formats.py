"""`--format`: a result for one of the field's homes, in place of a package."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.errors import BurnishError

if TYPE_CHECKING:
    from burnish.problem.python_file import FileProblem
    from burnish.search.bench import Entry
    from burnish.search.records import Record
    from burnish.search.result import Result
    from burnish.search.workshop import Workshop


class Home(StrEnum):
    KERNELBENCH = "kernelbench"
    SOL = "sol"
    FLASHINFER = "flashinfer"
    GPUMODE = "gpumode"
    HF_KERNELS = "hf-kernels"


Format = Annotated[Home | None, typer.Option("--format", help="Write the result under -o as that project takes it.")]


def admit(home: Home, output: Path | None, problems: list["FileProblem"]) -> Path:
    """Refuses, before any search, what could not be written after it. Returns the output folder."""
    from burnish.export import homes
    from burnish.export.folder import Folder

    if output is None:
        raise BurnishError("--format needs -o, the folder to write to.")
    for problem in problems:
        homes.admit(home, problem)
    return Folder(output).path


def write(home: Home, output: Path, problem: "FileProblem", result: "Result", workshop: "Workshop") -> list[Path]:
    """The files that it wrote. The workshop must still be open."""
    from burnish.export import homes
    from burnish.export.folder import Folder
    from burnish.search import agreement

    agreed = agreement.measure(workshop, problem, result) if homes.has_traces(home) else None
    return Folder(output).write(homes.files_for(home, [homes.Solved(problem, result, agreed)]))


def write_bench(home: Home, output: Path, entries: list["Entry"], records: list["Record"]) -> list[Path]:
    """A task's cases go into one solution."""
    from burnish.export import homes
    from burnish.export.folder import Folder
    from burnish.search.bench import whole_result
    from burnish.store.store import Store

    tasks: dict[Path, list[tuple[Entry, Record]]] = {}
    for entry, record in zip(entries, records):
        tasks.setdefault(entry.problem.origin, []).append((entry, record))
    store, folder = Store(), Folder(output)
    written: dict[Path, Path] = {}
    for origin, own in tasks.items():
        cases = [homes.Solved(e.problem, whole, r.agreement) for e, r in own if (whole := whole_result(r, store))]
        files = homes.files_for(home, cases) if cases else {}
        for taken in (output / name for name in files if output / name in written):
            raise BurnishError(f"{written[taken]} and {origin} would both be written to {taken}. Bench them apart.")
        written |= dict.fromkeys(folder.write(files), origin)
    return list(written)
