"""Problem files: Python that defines `Model`, `get_inputs()` and, optionally, `get_init_inputs()`."""

import ast
import difflib
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from burnish.errors import BurnishError
from burnish.files import replace_file
from burnish.problem import varying
from burnish.problem.candidate import digest
from burnish.problem.formats.task import Task
from burnish.problem.problem import Instance, Problem, Settings, blamed_on
from burnish.runtime import trees


@dataclass(frozen=True, kw_only=True)
class FileProblem(Problem):
    overrides: Mapping[str, str] = field(default_factory=dict)
    dynamic: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the ranges of constants that are sizes
    task: Task | None = None  # what the file was written from

    @classmethod
    def of(cls, task: Task, name: str, settings: Settings, home: Path, **options: Any) -> "FileProblem":
        """A task in another format gets its problem file under `home`."""
        path = stage(task.sources(settings.device), home) / "problem.py" if task.model else task.path
        return cls(name=name, path=path, settings=settings, task=task, **options)

    @property
    def origin(self) -> Path:
        """The file that the user knows it by."""
        return self.task.path if self.task else self.path

    @property
    def own_case(self) -> int | None:
        """Which of its task's cases it is. None if `--set` or `--dtype` has made it another."""
        case = self.overrides.get("case", "0").strip()
        return None if self.overrides.keys() - {"case"} or self.settings.dtype or not case.isdecimal() else int(case)

    def parse(self) -> ast.Module:
        """The file's syntax tree, with the overrides in place. Runs none of its code."""
        tree = parse_file(self.path)
        constants = constants_of(tree)
        for option, name in [*(("--set", name) for name in self.overrides), *(("--dynamic", n) for n in self.dynamic)]:
            if name in constants:
                continue
            close = difflib.get_close_matches(name, constants, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(sorted(constants)) or 'none'}."
            raise BurnishError(f"{option} {name}: {self.origin} has no module constant of that name. {hint}")
        body: list[ast.stmt] = []
        for statement in tree.body:
            body.append(statement)
            for name in _assigned(statement) & self.overrides.keys():
                again = ast.Assign([ast.Name(name, ast.Store())], _value(self.overrides[name]))
                body.append(ast.fix_missing_locations(ast.copy_location(again, statement)))
        return ast.Module(body, [])

    def content_key(self) -> str:
        """The same wherever the file lies, and on whichever GPU of a machine it runs."""
        options = [*sorted(self.overrides.items()), *sorted(self.dynamic.items())]
        options += sorted(self.task.files.items()) if self.task else []
        return digest(self.path.read_bytes(), options, self.settings.anywhere)

    def _run(self, name: str) -> Any:
        """The file, as a module of that name."""
        tree, file = self.parse(), str(self.path.resolve())
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = file
        with blamed_on(f"{self.origin}: running the file", file):
            exec(compile(tree, file, "exec"), vars(module))
        for name in ("Model", "get_inputs"):
            if not callable(getattr(module, name, None)):
                raise BurnishError(f"{self.origin} defines no {name}. A problem file defines Model and get_inputs().")
        return module

    def read(self) -> Instance:
        sys.path[:0] = dict.fromkeys(str(path.resolve().parent) for path in (self.path, self.origin))
        module = self._run("burnish_problem")
        try:
            with torch.device(self.settings.device):  # far quicker for large weights
                model, init, inputs = self._build(module)
        except BurnishError:
            if self.settings.device == "cpu":
                raise
            model, init, inputs = self._build(module)  # code that needs its tensors on the CPU, for NumPy say
        instance = Instance(model, *_as_call(inputs), self.settings, module.__file__, init)
        return replace(instance, shapes=self._shapes(module, instance.inputs))

    def _shapes(self, module: Any, inputs: list[torch.Tensor]) -> varying.Shapes:
        """The dimensions that a constant gives are those that change with it."""
        shapes = tuple(tuple(tensor.shape) for tensor in inputs)
        for name, (low, high) in self.dynamic.items():
            if type(value := getattr(module, name)) is not int:
                raise BurnishError(f"--dynamic {name}: it is {value!r}, which is no size.")
            own = varying.checked_range(name, low, high, value)
            other = replace(self, overrides={**self.overrides, name: str(varying.another_value(own))})
            with blamed_on(f"{self.origin}: get_inputs() with another {name}", module.__file__):
                second = trees.tensors_in(_as_call(other._run("burnish_resized_problem").get_inputs()))
            shapes = varying.with_constant(shapes, inputs, second, own)
        return shapes

    def _build(self, module: Any) -> tuple[nn.Module, Any, Any]:
        with blamed_on(f"{self.origin}: building Model", module.__file__):
            args, kwargs = _as_call(getattr(module, "get_init_inputs", tuple)())
            model = module.Model(*args, **kwargs)
        if not isinstance(model, nn.Module):
            raise BurnishError(f"{self.origin}: Model must be a torch.nn.Module, not {type(model).__name__}.")
        with blamed_on(f"{self.origin}: get_inputs()", module.__file__):
            inputs = module.get_inputs()
        if inputs is None:
            raise BurnishError(f"{self.origin}: get_inputs() returned nothing. It should return a list of inputs.")
        return model, (args, kwargs), inputs


def stage(files: Mapping[str, str | bytes], home: Path) -> Path:
    """A folder under `home` that holds these files."""
    folder = home / "problems" / digest(sorted(files.items()))
    for name, text in files.items():
        path, content = folder / name, text.encode() if isinstance(text, str) else text
        if not path.exists() or path.read_bytes() != content:
            replace_file(path, content)
    return folder


def parse_file(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}.") from error
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
        raise BurnishError(f"{path}{line}: syntax error: {error.args[0]}.") from error


def constants_of(tree: ast.Module) -> set[str]:
    return {name for statement in tree.body for name in _assigned(statement)}


def _assigned(statement: ast.AST) -> set[str]:
    """The module-level names that a statement assigns."""
    if isinstance(statement, ast.Name):
        return {statement.id} if isinstance(statement.ctx, ast.Store) else set()
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)):
        return set()
    return {name for child in ast.iter_child_nodes(statement) for name in _assigned(child)}


def _value(text: str) -> ast.expr:
    """A Python expression, such as `(3, 5)` or `torch.float16`. A bare word, or anything else, is a string."""
    try:
        value = ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        return ast.Constant(text)
    return ast.Constant(text) if isinstance(value, ast.Name) else value


def _as_call(value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(value, Mapping):
        return (), dict(value)
    if isinstance(value, (list, tuple)):
        return tuple(value), {}
    return (() if value is None else (value,)), {}
