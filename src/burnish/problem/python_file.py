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
from burnish.problem import varying
from burnish.problem.candidate import digest
from burnish.problem.problem import Instance, Problem, blamed_on
from burnish.runtime import trees


@dataclass(frozen=True, kw_only=True)
class FileProblem(Problem):
    overrides: Mapping[str, str] = field(default_factory=dict)
    dynamic: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the ranges of constants that are sizes

    def parse(self) -> ast.Module:
        """The file's syntax tree, with the overrides in place. Runs none of its code."""
        tree = parse_file(self.path)
        constants = constants_of(tree)
        for option, name in [*(("--set", name) for name in self.overrides), *(("--dynamic", n) for n in self.dynamic)]:
            if name in constants:
                continue
            close = difflib.get_close_matches(name, constants, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(sorted(constants)) or 'none'}."
            raise BurnishError(f"{option} {name}: {self.path} has no module constant of that name. {hint}")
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
        return digest(self.path.read_bytes(), options, self.settings.anywhere)

    def _run(self, name: str) -> Any:
        """The file, as a module of that name."""
        tree, file = self.parse(), str(self.path.resolve())
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = file
        with blamed_on(f"{self.path}: running the file", file):
            exec(compile(tree, file, "exec"), vars(module))
        for name in ("Model", "get_inputs"):
            if not callable(getattr(module, name, None)):
                raise BurnishError(f"{self.path} defines no {name}. A problem file defines Model and get_inputs().")
        return module

    def read(self) -> Instance:
        sys.path.insert(0, str(self.path.resolve().parent))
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
            with blamed_on(f"{self.path}: get_inputs() with another {name}", module.__file__):
                second = trees.tensors_in(_as_call(other._run("burnish_resized_problem").get_inputs()))
            shapes = varying.with_constant(shapes, inputs, second, own)
        return shapes

    def _build(self, module: Any) -> tuple[nn.Module, Any, Any]:
        with blamed_on(f"{self.path}: building Model", module.__file__):
            args, kwargs = _as_call(getattr(module, "get_init_inputs", tuple)())
            model = module.Model(*args, **kwargs)
        if not isinstance(model, nn.Module):
            raise BurnishError(f"{self.path}: Model must be a torch.nn.Module, not {type(model).__name__}.")
        with blamed_on(f"{self.path}: get_inputs()", module.__file__):
            inputs = module.get_inputs()
        if inputs is None:
            raise BurnishError(f"{self.path}: get_inputs() returned nothing. It should return a list of inputs.")
        return model, (args, kwargs), inputs


def problem_files(path: Path) -> list[tuple[str, Path]]:
    """A file, or the problems under a folder, each with a name. Helpers and packages among them are passed over."""
    if not path.is_dir():
        if not path.is_file():
            raise BurnishError(f"Cannot read {path}: No such file or directory.")
        return [(path.stem, path)]
    found = [
        (file.relative_to(path).with_suffix("").as_posix(), file)
        for file in sorted(path.rglob("*.py"))
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not (file.parent / "manifest.json").exists()
        and b"get_inputs" in file.read_bytes()
    ]
    if not found:
        raise BurnishError(f"{path} holds no problem files: none defines get_inputs().")
    return found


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
