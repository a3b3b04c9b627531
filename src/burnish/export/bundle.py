"""Kernels and their guards in one Python file, for homes that take no more."""

import json
from collections.abc import Sequence
from importlib import resources

from burnish.search.result import Result


def bundled(results: Sequence[Result]) -> str:
    """Source that defines `burnish_bundle`: the module in `templates/bundle.py.txt`, with a case for each result.

    Each file stands in a string, so that the text which runs is exactly the text that was verified.
    """
    files: dict[str, str] = {}
    cases = []
    for number, result in enumerate(results):
        if result.winner == "plan" and result.candidate:
            sources = result.candidate.modules | {"plan": result.candidate.source}
            files |= {f"case_{number}.{name}": source for name, source in sources.items()}
        cases.append(
            json.dumps({"winner": result.winner, "interface": result.interface, "constants": result.constants})
        )
    files["cases"] = "[\n" + ",\n".join(cases) + "\n]\n"
    runtime = sorted(resources.files("burnish.runtime").iterdir(), key=lambda file: file.name)
    for file in (file for file in runtime if file.name.endswith(".py") and file.name != "__init__.py"):
        files[f"runtime.{file.name.removesuffix('.py')}"] = file.read_text("utf-8")
    files["bundle"] = template("bundle")
    listing = "".join(f"    {name!r}: {_quoted(source)},\n" for name, source in files.items())
    heading = "# Made by Burnish: the kernels and plans, what each was verified for, and the guards."
    return f"{heading}\nBURNISH_FILES = {{\n{listing}}}\n\n\n{template('importer')}"


def template(name: str) -> str:
    return resources.files(__package__).joinpath(f"templates/{name}.py.txt").read_text("utf-8")


def _quoted(text: str) -> str:
    readable = "'''" not in text and "\r" not in text and "\0" not in text and text.endswith("\n")
    return f"r'''{text}'''" if readable else repr(text)
