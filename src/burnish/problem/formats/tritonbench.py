"""TritonBench's tasks: an implementation, a line of #, and a test. Each call that the test makes is a case."""

import ast
import itertools
import re
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.problem.formats.task import Task, filled, making_room, names_in, read_text

SEPARATOR = "#" * 146


def read(path: Path) -> Task:
    names_in(whole := read_text(path), path)
    implementation, _, rest = whole.partition(SEPARATOR)
    rest = re.sub(r"(?<![\w.])__name__\b", '"__main__"', rest)  # the benchmark runs the file as a script
    model, test = making_room(implementation), ast.parse(making_room(rest))
    test.body = [node for node in test.body if getattr(node, "module", None) != path.stem]  # some import themselves
    tests = [node.name for node in test.body if isinstance(node, ast.FunctionDef)]
    noting, kept = _Noting(_defined(model)), (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
    statements = [node for node in test.body if not isinstance(node, kept)]
    runs = list(itertools.dropwhile(lambda node: not _calls(node, {*tests, *noting.defined}), statements))
    if not runs:
        raise BurnishError(f"{path}: no test is run after the line of #.")
    steps: Any = ast.parse("def run_the_test(): pass").body[0]
    steps.body, test.body = runs, [node for node in test.body if node not in runs] + [steps]
    inputs = ast.unparse(ast.fix_missing_locations(noting.visit(test)))
    if not noting.found:
        raise BurnishError(f"{path}: its test calls no function that is defined above the line of #.")
    return Task(
        format="tritonbench",
        path=path,
        name=path.stem,
        category=path.absolute().parent.name,
        model=model + filled("entry"),
        inputs=filled("noted_calls") + "\n\n" + inputs + "\n",
        facts=implementation,
    )


def _defined(source: str) -> set[str]:
    body = ast.parse(source).body
    assigned = (target for node in body if isinstance(node, ast.Assign) for target in node.targets)
    definitions = (node.name for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef)))
    return {*definitions, *(target.id for target in assigned if isinstance(target, ast.Name))}


def _calls(statement: ast.AST, names: set[str]) -> bool:
    return any(isinstance(node, ast.Call) and ast.unparse(node.func) in names for node in ast.walk(statement))


class _Noting(ast.NodeTransformer):
    """Sends `f(...)`, `F.apply(...)` and `kernel[grid](...)` through the template's `noted`."""

    def __init__(self, defined: set[str]) -> None:
        self.defined, self.found = defined, False

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        function, grid = (
            (node.func.value, [node.func.slice]) if isinstance(node.func, ast.Subscript) else (node.func, [])
        )
        match = re.fullmatch(r"(\w+)(\.apply|\.forward)?", ast.unparse(function))
        if match and match[1] in self.defined:
            node.func, self.found = ast.Call(ast.Name("noted"), [ast.Constant(match[0]), *grid], []), True
        return node
