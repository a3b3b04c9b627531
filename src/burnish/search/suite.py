"""From paths to the entries of a bench. A task or a solution that cannot be read costs only itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from burnish.errors import BurnishError
from burnish.problem import formats
from burnish.problem.formats import matching
from burnish.problem.problem import Settings
from burnish.problem.python_file import FileProblem, constants_of, parse_file
from burnish.search.bench import Entry
from burnish.store.store import Store


def entries(paths: Sequence[Path], overrides: Mapping[str, str], variants: Sequence[Settings]) -> list[Entry]:
    """One for each case of each task, in each variant. A task takes the overrides that it has constants for."""
    files = {file.resolve(): (name, file) for path in paths for name, file in formats.task_files(path)}
    home, found = Store().home, []
    for name, file in files.values():
        try:
            task = formats.read_task(file)
            first = FileProblem.of(task, name, variants[0], home)
            own = {key: overrides[key] for key in sorted(overrides.keys() & constants_of(parse_file(first.path)))}
        except BurnishError as error:
            broken = (FileProblem(name=name, path=file, settings=settings) for settings in variants)
            found += [Entry(problem=one, category=file.absolute().parent.name, fault=str(error)) for one in broken]
            continue
        cases = [{"case": str(case)} for case in range(task.cases)] if task.cases > 1 and "case" not in own else [{}]
        for chosen in (own | case for case in cases):
            label = f"{name}[case={chosen['case']}]" if task.cases > 1 else name
            problems = (replace(first, name=label, overrides=chosen, settings=settings) for settings in variants)
            found += [Entry(problem=problem, category=task.category) for problem in problems]
    for name in overrides.keys() - {key for entry in found for key in entry.problem.overrides}:
        raise BurnishError(f"--set {name}: none of these problems has a module constant of that name.")
    return found


def with_solutions(entries: Sequence[Entry], path: Path) -> Iterator[Entry]:
    """Each entry once for every solution that it has under `path`, or else once, as a failure."""
    offered = matching.solutions_for({entry.problem.task for entry in entries if entry.problem.task}, path)
    if not offered:
        raise BurnishError(f"{path} holds no solution that is named for one of these problems.")
    for entry in entries:
        if not (own := offered.get(entry.problem.origin)):
            yield replace(entry, solution="", fault=entry.fault or "It has no solution.")
        for name, read in own or ():
            try:
                yield replace(entry, solution=name, submission=read(entry.problem))
            except BurnishError as error:
                yield replace(entry, solution=name, fault=str(error))
