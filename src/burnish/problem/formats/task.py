"""A task in any format, as the text of an ordinary problem file; and what the readers share."""

import builtins
import keyword
import re
import string
import symtable
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json

from burnish.errors import BurnishError
from burnish.problem.submission import M, validated

Format = Literal["kernelbench", "sol", "flashinfer", "gpumode", "robust-kbench", "tritonbench", "pt2"]


@dataclass(frozen=True, kw_only=True)
class Task:
    format: Format
    path: Path  # the file that it is recognised by
    name: str  # as its solutions refer to it
    category: str
    model: str = ""  # source that defines `Model`, the task's own lines first; empty if `path` is a problem file
    inputs: str = ""  # source that follows it, and defines `get_inputs`
    cases: int = 1  # the values that its constant `case` may take
    files: Mapping[str, str] = field(default_factory=dict, hash=False)  # the modules that it imports
    facts: Any = field(default=None, hash=False)  # what its solutions and traces need to know of it

    def sources(self, device: str) -> dict[str, str]:
        """`problem.py` and its neighbours. Tasks name the GPU outright, so here they are pointed at `device`."""
        files = {**self.files, "problem.py": f"{self.model}\n\n{self.inputs}"}
        return {name: retargeted(text, device) for name, text in files.items()}


def retargeted(source: str, device: str) -> str:
    kind = device.partition(":")[0]
    source = re.sub(r"""(["'])cuda(:0)?\1""", rf"\1{kind}\1", source)
    source = re.sub(r"\btorch\.cuda\.(synchronize|current_device)\(", rf"torch.{kind}.\1(", source)
    return re.sub(r"\.is_cuda\b", f".is_{kind}", source.replace(".cuda()", f".{kind}()"))


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise BurnishError(f"{path} is not UTF-8 text.") from error


def read_json(path: Path, model: type[M]) -> M:
    return validated(model, parsed_json(read_text(path), str(path)), str(path))


def json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value, with where it stands."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", parsed_json(line, f"{path}, line {number},")


def parsed_json(text: str, where: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise BurnishError(f"{where} is not valid JSON: {error}.") from error


def filled(template: str, **values: Any) -> str:
    """The values enter it only as literals."""
    text = resources.files("burnish.problem").joinpath(f"templates/{template}.py.txt").read_text("utf-8")
    return string.Template(text).substitute({name: ascii(value) for name, value in values.items()})


def names_in(source: str, where: str | Path) -> set[str]:
    """Those that it uses at the top level."""
    try:
        return set(symtable.symtable(source, str(where), "exec").get_identifiers())
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
        raise BurnishError(f"{where}{line}: syntax error: {error.args[0]}.") from error


def require(source: str, where: str | Path, *names: str) -> None:
    defined = names_in(source, where)
    if missing := [name for name in names if name not in defined]:
        raise BurnishError(f"{where} defines no {' and no '.join(missing)}.")


def making_room(source: str) -> str:
    """With any `Model` of its own renamed."""
    return re.sub(r"\bModel\b", "TaskModel", source).rstrip() + "\n\n\n"


def with_cases(cases: Sequence[Mapping[str, Any]], model: str, inputs: str) -> str:
    """`inputs`, after a constant for each key, which `--set` can replace. The dictionary `chosen` gathers them."""
    taken = {*names_in(model, "model"), *names_in(inputs, "inputs"), *dir(builtins), *keyword.kwlist, "case", "cases"}
    constants: dict[str, str] = {}
    for key in dict.fromkeys(key for case in cases for key in case):
        constant = re.sub(r"\W|^(?=\d)|^$", "_", key, flags=re.ASCII)
        while constant in taken or constant in ("inf", "nan", "chosen", *constants.values()):
            constant += "_"
        constants[key] = constant
    pairs = ", ".join(f"{key!a}: {constant}" for key, constant in constants.items())
    lines = [
        "from math import inf, nan\n",
        "cases = [",
        *(f"    {dict(case)!a}," for case in cases),
        "]",
        "case = 0",
        "if case not in range(len(cases)):",
        '    raise ValueError(f"case must be from 0 to {len(cases) - 1}")',
        *(f"{constant} = cases[case].get({key!a})" for key, constant in constants.items()),
        f"chosen = {{key: value for key, value in {{{pairs}}}.items() if key in cases[case]}}",
    ]
    return "\n".join(lines) + "\n\n\n" + inputs
