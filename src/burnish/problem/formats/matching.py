"""Finding whose solution each file in a folder is, by the names that each project gives them."""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from pydantic import BaseModel

from burnish.errors import BurnishError
from burnish.problem.fences import python_in
from burnish.problem.formats import robust, solutions
from burnish.problem.formats.task import Task, json_lines, parsed_json, read_text
from burnish.problem.python_file import FileProblem
from burnish.problem.submission import Submission, validated

Offer = tuple[str, Callable[[FileProblem], Submission]]
"""A solution's name, and how to read it."""


class _Prediction(BaseModel):
    """A line of TritonBench's. It names its task by the task's own implementation."""

    predict: str
    label: str


def batch_name(task_file: Path) -> str | None:
    """What KernelBench's scripts call a task, such as level_2_problem_7."""
    level = re.fullmatch(r"level_?(\d+)", task_file.absolute().parent.name)
    number = re.match(r"(\d+)_", task_file.name)
    return f"level_{level[1]}_problem_{number[1]}" if level and number else None


def solutions_for(tasks: Collection[Task], path: Path) -> dict[Path, list[Offer]]:
    """By the task's path. Among tasks of one name, a solution that lies in a category's folder is for that one."""
    if not path.exists():
        raise BurnishError(f"Cannot read {path}: No such file or directory.")
    named: dict[str, list[Task]] = {}
    for task in tasks:
        label = _squeezed(task.facts) if task.format == "tritonbench" else None
        for name in filter(None, (task.name, batch_name(task.path), label)):
            named.setdefault(name, []).append(task)
    found: dict[Path, list[Offer]] = {}
    own = {task.path.resolve() for task in tasks}
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.resolve() not in own and not any(part.startswith(".") for part in file.relative_to(path).parts):
            for name, offer in _offers(file):
                namesakes = named.get(name, [])
                for task in [task for task in namesakes if task.category in file.parts] or namesakes:
                    found.setdefault(task.path, []).append(offer)
    return found


def _squeezed(source: str) -> str:
    return "".join(source.split())


def _offers(file: Path) -> Iterator[tuple[str, Offer]]:
    """Each with the name of its task."""
    offer, folder = (str(file), functools.partial(solutions.read_solution, file)), file.absolute().parent.name
    if file.is_dir():
        yield from [(file.name, offer)] * os.path.exists(file / "manifest.json")
    elif file.suffix == ".json" and b'"sources"' in file.read_bytes():
        fields = parsed_json(read_text(file), str(file))
        yield str(fields.get("definition")) if isinstance(fields, dict) else "", offer
    elif file.suffix == ".jsonl" and b'"predict"' in file.read_bytes():
        for where, line in json_lines(file):
            prediction = validated(_Prediction, line, where)
            source = python_in(prediction.predict)
            yield _squeezed(prediction.label), (where, functools.partial(solutions.of_text, where, source))
    elif file.name == "submission.py":
        yield folder, offer
    elif file.suffix in solutions.NATIVE and file.stem in robust.WAYS:
        yield f"{folder}/{file.stem}", offer
    elif file.suffix in solutions.NATIVE and folder in robust.WAYS:
        yield f"{file.absolute().parents[1].name}/{folder}", offer
    elif file.suffix in (".py", ".txt", ".cu") and not (file.suffix == ".txt" and file.with_suffix(".py").exists()):
        yield re.sub(r"_sample_\d+_kernel$", "", file.stem), offer
