"""The field's formats. Each task is recognised from its path, and written out as an ordinary problem file."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from burnish.errors import BurnishError
from burnish.problem.formats import definitions, exported, gpumode, kernelbench, robust, tritonbench
from burnish.problem.formats.task import Task

_BY_NAME: Mapping[str, Callable[[Path], Task]] = {
    "definition.json": definitions.read,
    "task.yml": gpumode.read,
    "func_forward.py": robust.read,
    "func_backward.py": robust.read,
}
_BY_SUFFIX = {".json": definitions.read, ".jsonl": definitions.read, ".yml": gpumode.read, ".pt2": exported.read}
_TASK_MARK = re.compile(rf"\bget_input(s|_groups)\b|{tritonbench.SEPARATOR}".encode())


def read_task(path: Path) -> Task:
    """`path` is a task's file or its folder."""
    if path.is_dir():
        own = [path / name for name in _BY_NAME if (path / name).is_file()]
        if len(found := own[:1] or [file for _, file in task_files(path)]) > 1:
            raise BurnishError(f"{path} holds {len(found)} tasks. Name one, such as {found[0]}, or use burnish bench.")
        path = found[0]
    try:
        if reader := _BY_NAME.get(path.name) or _BY_SUFFIX.get(path.suffix):
            return reader(path)
        content = path.read_bytes()
        tested = tritonbench.SEPARATOR.encode() in content and b"get_inputs" not in content
        return (tritonbench.read if tested else kernelbench.read)(path)
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}.") from error


def task_files(path: Path) -> list[tuple[str, Path]]:
    """A file, or the tasks under a folder, each with a name. Helpers and packages among them are passed over."""
    if not path.is_dir():
        if not path.is_file():
            raise BurnishError(f"Cannot read {path}: No such file or directory.")
        return [(name_of(path, path.parent), path)]
    found: list[Path] = []
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if not name.startswith(".")]
        if "manifest.json" not in names:
            files = (Path(folder, name) for name in names if not name.startswith("."))
            found += [Path(folder, name) for name in _BY_NAME if name in names] or filter(_is_task, files)
    if not found:
        raise BurnishError(f"{path} holds no problem files: none defines get_inputs(), or is in another known format.")
    return [(name_of(file, path), file) for file in sorted(found)]


def name_of(file: Path, root: Path) -> str:
    """A task with a folder of its own is named for that."""
    relative = file.relative_to(root)
    if file.name not in _BY_NAME:
        return relative.with_suffix("").as_posix()
    folder = relative.parent.as_posix() if relative.parent.parts else file.resolve().parent.name
    return f"{folder}/{file.stem.removeprefix('func_')}" if file.suffix == ".py" else folder


def _is_task(file: Path) -> bool:
    if file.suffix == ".py" and file.is_file():
        return _TASK_MARK.search(file.read_bytes()) is not None
    defines = file.suffix == ".json" and "definitions" in file.absolute().parts and b'"reference"' in file.read_bytes()
    return defines or file.suffix == ".pt2"
