"""A problem for a kernel that comes without one: the kernel is its own reference."""

import ast
from pathlib import Path

from burnish.errors import BurnishError
from burnish.problem.draft import Draft
from burnish.search import carrying

_NOT_TRACED = """        if torch.compiler.is_exporting():
            raise RuntimeError("the kernel is its own reference")"""
_OF_A_CLASS = f"""

import torch


class Model({{entry}}):
    @torch.compiler.disable
    def forward(self, *args, **kwargs):
{_NOT_TRACED}
        if hasattr(self, "prepare"):
            self.prepare()
        return super().forward(*args, **kwargs)
"""
_OF_A_FUNCTION = f"""

import torch


class Model(torch.nn.Module):
    @torch.compiler.disable
    def forward(self, {{parameters}}):
{_NOT_TRACED}
        return {{call}}
"""


def problem_file(kernel: Draft, home: Path) -> Path:
    """Written under `home`, with the files that it needs. One that defines `Model` already has a reference."""
    folder = home / "problems" / kernel.candidate.digest
    text = _of_cuda(kernel) if kernel.is_cuda else _of_python(kernel)
    path = folder / f"{Path(kernel.main).stem}_as_{kernel.entry}.py"
    if not path.exists():  # or the store would take it to have changed
        kernel.write(folder)
        path.write_text(text, "utf-8")
    return path


def _of_python(kernel: Draft) -> str:
    text = kernel.files[kernel.main]
    try:
        defined = {getattr(statement, "name", None): statement for statement in ast.parse(text).body}
    except (SyntaxError, ValueError) as error:
        raise BurnishError(f"{kernel.main} has a syntax error: {error}.") from error
    if "get_inputs" not in defined:
        raise BurnishError(f"With no problem file, {kernel.main} must define get_inputs(), to give examples.")
    if "Model" in defined:
        return text
    if kernel.entry not in defined:
        raise BurnishError(f"{kernel.main} defines no {kernel.entry}. For a function, write {kernel.main}:NAME.")
    if isinstance(defined[kernel.entry], ast.ClassDef):
        return text + _OF_A_CLASS.format(entry=kernel.entry)
    return text + _OF_A_FUNCTION.format(parameters="*args, **kwargs", call=f"{kernel.entry}(*args, **kwargs)")


def _of_cuda(kernel: Draft) -> str:
    description = kernel.submission().launches
    if description is None or not description.inputs or not all(map(str.isidentifier, description.inputs)):
        raise BurnishError(
            f"With no problem file, the launch description of {kernel.main} must give examples, by name: "
            '[inputs], and then lines such as x = "torch.randn(4096, 1024)".'
        )
    names = list(description.inputs)
    call = f"launch({', '.join([*names, *(f'{name}={name}' for name in names)])})"
    examples = "".join(f"    {name} = {value.strip()}\n" for name, value in description.inputs.items())
    model = _OF_A_FUNCTION.format(parameters=", ".join(names), call=call)
    launcher = carrying.as_python(kernel, names, "burnish.device")
    return f"{launcher}{model}\n\ndef get_inputs():\n{examples}    return [{', '.join(names)}]\n"
