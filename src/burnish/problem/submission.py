"""A foreign candidate as it was handed in: its files and what it declares. Reading one runs none of its code."""

import ast
import functools
import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from burnish.errors import BurnishError
from burnish.problem.candidate import Candidate, digest

_SOURCES = (".py", ".cu", ".cuh", ".h", ".hpp", ".cpp", ".cc", ".c", ".inl", ".ptx", ".cubin")
CUDA_CONSTANT = re.compile(
    r"(?:#\s*define\s+|\bconst(?:expr)?\s(?:[\w ]{1,40}?\s)?)(\w+)(?:\s*=\s*|[ \t]+)(\d+)(?=[ \t]*(?:;|//|$))", re.M
)


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class SizeRange(_Strict):
    min: int = Field(1, ge=1)
    max: int | None = Field(None, ge=1)
    multiple_of: int = Field(1, ge=1)

    def holds(self, size: int) -> bool:
        return self.min <= size <= (self.max or size) and size % self.multiple_of == 0


class Constraints(_Strict):
    """The inputs that a candidate claims to handle."""

    sizes: Literal["fixed"] | dict[str, SizeRange] | None = None  # keys such as "x.0"; other dimensions are fixed
    strides: Literal["example", "any"] | None = None
    finite: bool = False  # it is never given NaN or infinity
    files: list[str] = []  # further files that it needs, as patterns relative to its folder


class Launch(_Strict):
    """Every string but `kernel` is a Python expression over the inputs, weights and buffers."""

    kernel: str
    grid: list[int | str] = Field(min_length=1, max_length=3)
    block: list[int | str] = Field(min_length=1, max_length=3)
    arguments: list[str]
    shared_bytes: int | str = 0


class LaunchDescription(_Strict):
    inputs: dict[str, str] = {}  # examples, for when the kernel is its own reference
    buffers: dict[str, str] = {}
    launch: list[Launch] = Field(min_length=1)
    returns: list[str]
    constraints: Constraints = Constraints()


@dataclass(frozen=True, kw_only=True)
class Submission:
    name: str
    form: Literal["python", "cuda", "package", "plan", "object"]
    files: dict[str, bytes] = field(default_factory=dict)  # by relative path
    main: str = ""  # the file to load
    entry: str = "ModelNew"
    launches: LaunchDescription | None = None
    payload: bytes = b""  # a pickled object or plan
    constraints: Constraints = field(default_factory=Constraints)

    @functools.cached_property
    def digest(self) -> str:
        return digest(sorted(self.files.items()), self.main, self.entry, self.payload)

    @classmethod
    def of_plan(cls, plan: Candidate) -> "Submission":
        fixed = Constraints(sizes="fixed", strides="example")
        return cls(name=plan.name, form="plan", payload=plan.model_dump_json().encode(), constraints=fixed)


def read_submission(given: str | Path) -> Submission:
    """`file.py`, `file.py:name`, `file.cu`, or the folder of a package."""
    name = str(given)
    match = re.fullmatch(r"(.+\.py):(\w+)", name)
    path, entry = (Path(match[1]), match[2]) if match else (Path(name), "ModelNew")
    if path.is_dir():
        return _package(name, path)
    source = _read(path)
    if path.suffix == ".cu":
        if not (beside := path.with_suffix(".toml")).is_file():
            raise BurnishError(f"{path} needs a launch description in {beside}.")
        try:
            launches = validated(LaunchDescription, tomllib.loads(_read(beside).decode()), str(beside))
        except ValueError as error:
            raise BurnishError(f"{beside} is not valid TOML: {error}.") from error
        launches, files = _with_constants(launches, source), _with_siblings(path, launches.constraints)
        return Submission(
            name=name, form="cuda", files=files, main=path.name, launches=launches, constraints=launches.constraints
        )
    if path.suffix != ".py":
        raise BurnishError(f"{path} is no candidate. Give file.py, file.py:function, file.cu or a package's folder.")
    constraints = _declared(source, path)
    files = _with_siblings(path, constraints)
    return Submission(name=name, form="python", files=files, main=path.name, entry=entry, constraints=constraints)


def _with_constants(launches: LaunchDescription, source: bytes) -> LaunchDescription:
    """Its expressions may name the file's constants, so that a grid follows a tile when the tuner changes it."""
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", source.decode(errors="replace").replace("\r", ""))
    used = set(re.findall(r"\w+", launches.model_dump_json())) - launches.buffers.keys()
    constants = {name: value for name, value in CUDA_CONSTANT.findall(code) if name.isupper() and name in used}
    return launches.model_copy(update={"buffers": constants | launches.buffers})


M = TypeVar("M", bound=BaseModel)


def validated(model: type[M], value: Any, where: str) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        worst = max(error.errors(), key=lambda found: len(found["loc"]))
        place = " ".join(str(part) for part in worst["loc"] if "[" not in str(part))
        raise BurnishError(f"{where}: {place or 'its value'}: {worst['msg']}.") from error


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}.") from error


def _parsed(source: bytes) -> ast.Module:
    """A syntax error is the candidate's failure, and is reported when its cell imports it."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _declared(source: bytes, path: Path) -> Constraints:
    for statement in _parsed(source).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "CONSTRAINTS":
            try:
                return validated(Constraints, ast.literal_eval(statement.value), f"{path}: CONSTRAINTS")
            except (ValueError, TypeError) as error:
                raise BurnishError(f"{path}: CONSTRAINTS must be a literal, as it is read and not run.") from error
    return Constraints()


def _package(name: str, folder: Path) -> Submission:
    try:
        names = list(json.loads((folder / "manifest.json").read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BurnishError(f"{folder} is a folder, but not a package that Burnish wrote.") from error
    paths = [folder / str(file) for file in (*names, "manifest.json")]
    files = {path.relative_to(folder).as_posix(): _read(path) for path in paths if _is_within(path, folder)}
    fixed = Constraints(sizes="fixed", strides="any")
    return Submission(name=name, form="package", files=files, main="__init__.py", constraints=fixed)


def _is_within(path: Path, folder: Path) -> bool:
    """Hidden files, and links that lead out of the folder, are never handed to a candidate."""
    try:
        routes = (path.relative_to(folder), path.resolve().relative_to(folder.resolve()))
        return path.is_file() and not any(part.startswith(".") for route in routes for part in route.parts)
    except (OSError, ValueError):
        return False


def _with_siblings(main: Path, constraints: Constraints) -> dict[str, bytes]:
    """The file and the sources that it imports, includes or names. The rest of its folder stays out of reach."""
    folder, files = main.parent, {main.name: _read(main)}
    waiting = list(_mentioned(main, files[main.name], folder))
    for pattern in constraints.files:
        relative = pattern and not Path(pattern).is_absolute()
        if not relative or not (found := [path for path in folder.glob(pattern) if _is_within(path, folder)]):
            raise BurnishError(f"{main} declares the files {pattern!r}, and its folder has none.")
        for path in found:  # the declaration is the candidate's own word, so it opens no more than an import would
            if path.suffix not in _SOURCES:
                raise BurnishError(f"{main} declares {path}, but only source files are handed to a candidate.")
        waiting += found
    while waiting:
        path = waiting.pop()
        if _is_within(path, folder) and (key := path.relative_to(folder).as_posix()) not in files:
            files[key] = _read(path)
            waiting += _mentioned(path, files[key], folder)
    return files


def _mentioned(path: Path, source: bytes, folder: Path) -> Iterator[Path]:
    for quoted in re.findall(r"""["']([\w./-]+)["']""", source.decode(errors="replace")):
        if quoted.endswith(_SOURCES):
            yield from (path.parent / quoted, folder / quoted)
    for node in ast.walk(_parsed(source)) if path.suffix == ".py" else ():
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            level, stem = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                here = [*path.parents, folder][min(level - 1, len(path.parents))] if level else folder
                for part in filter(None, f"{stem}.{alias.name}".split(".")):
                    yield from (here / f"{part}.py", here / part / "__init__.py")
                    here /= part
