"""The one printer: tile IR to the Triton that a person would write."""

import ast
import collections
import functools
import json
import re
from collections.abc import Iterator, Sequence
from importlib import resources

from burnish.compiler.emit.tiles import Block, Define, Effect, Kernel, Step, Tile, Update, all_steps
from burnish.graph.graph import Names
from burnish.graph.source import wrapped
from burnish.problem.sizes import names_in_code

INLINE_WIDTH = 64
"""A longer expression gets a name."""


@functools.cache
def _intrinsics() -> dict[str, str]:
    text = resources.files(__package__).joinpath("intrinsics.py").read_text()
    lines, found = text.splitlines(), {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef):
            source = "\n".join(lines[node.decorator_list[0].lineno - 1 : node.end_lineno])
            found[node.name] = re.sub(r": tl\.(tensor|tuple)( \| None)?| -> [\w.]+", "", source)
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = lines[node.lineno - 1]
    return found


def reserved_names() -> list[str]:
    return [*_intrinsics(), "libdevice", "TensorDescriptor", "abs", "min", "max", "round", "pow", "sum"]


def intrinsics_for(code: str) -> list[str]:
    """The definitions that `code` needs, directly or through each other."""

    def mentioned(text: str) -> set[str]:
        return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)} & _intrinsics().keys()

    needed, fresh = set(), mentioned(code)
    while fresh:
        needed |= fresh
        fresh = {name for found in fresh for name in mentioned(_intrinsics()[found])} - needed
    return [source for name, source in _intrinsics().items() if name in needed]


def print_kernel(kernel: Kernel) -> str:
    """The kernel's source. Parameters that it turns out not to use are dropped from it."""
    body = _live(kernel.body, set())
    used = {word for step in all_steps(body) for tile in step.operands if tile.literal for word in tile.hint.split()}
    kernel.tensors = {name: tensor for name, tensor in kernel.tensors.items() if name in used}
    kernel.constants = {name: value for name, value in kernel.constants.items() if name in used}
    lines = [*_Printer(body, Names([*kernel.tensors, *kernel.constants, *reserved_names()])).lines(body, "    ")]
    kernel.sizes = names_in_code("\n".join(lines))
    parameters = [*kernel.tensors, *kernel.sizes, *(f"{name}: tl.constexpr" for name in kernel.constants)]
    lines[:0] = [f"def {kernel.name}({', '.join(parameters)}):", f'    """{kernel.summary}"""']
    once = f"(do_not_specialize={json.dumps(kernel.sizes)})" * bool(kernel.sizes)  # or some values would compile anew
    return "\n".join([f"@triton.jit{once}", *map(wrapped, lines)])


def _live(body: Sequence[Step], needed: set[Tile]) -> list[Step]:
    kept: list[Step] = []
    for step in reversed(body):
        if isinstance(step, Define) and step.result not in needed:
            continue
        if isinstance(step, Block):
            step = Block(step.form, step.operands, step.variable, _live(step.body, needed))
        needed.update(step.operands, step.targets if isinstance(step, Update) else ())
        kept.append(step)
    return kept[::-1]


class _Printer:
    def __init__(self, body: Sequence[Step], names: Names) -> None:
        self.names = names
        self.texts: dict[Tile, str] = {}
        self.uses: collections.Counter[Tile] = collections.Counter()
        for step in all_steps(body):
            repeats = step.form.count("{0}") if isinstance(step, Define) else 0
            self.uses.update([*step.operands, *step.operands[:1] * max(repeats - 1, 0)])
            self.uses.update(step.targets * 2 if isinstance(step, Update) else ())

    def _name(self, tile: Tile) -> str:
        self.texts[tile] = self.names.fresh(tile.hint)
        return self.texts[tile]

    def _text(self, form: str, operands: Sequence[Tile]) -> str:
        parts = (f"({tile.hint if tile.literal else self.texts[tile]})" for tile in operands)
        return ast.unparse(ast.parse(form.format(*parts))).replace("'", '"')

    def lines(self, body: Sequence[Step], indent: str) -> Iterator[str]:
        for place, step in enumerate(body):
            if isinstance(step, Define):
                text = self._text(step.form, step.operands)
                short = not step.named and len(text) <= INLINE_WIDTH and self.uses[step.result] == 1
                if (short and _used_at_once(step.result, body[place + 1 :])) or (step.form == "{}" and not step.named):
                    self.texts[step.result] = text
                else:
                    yield f"{indent}{self._name(step.result)} = {text}"
            elif isinstance(step, Update):
                values = ", ".join(self._text("{}", [value]) for value in step.operands)
                yield f"{indent}{', '.join(self.texts[target] for target in step.targets)} = {values}"
            elif isinstance(step, Effect):
                yield indent + (step.form if step.form.startswith("#") else self._text(step.form, step.operands))
            else:
                header = self._text(step.form, step.operands)
                yield (
                    f"{indent}for {self._name(step.variable)} in {header}:"
                    if step.variable
                    else f"{indent}if {header}:"
                )
                yield from self.lines(step.body, indent + "    ")


def _used_at_once(tile: Tile, later: Sequence[Step]) -> bool:
    """Whether it is read before any variable that it might depend on can change."""
    for step in later:
        if tile in step.operands:
            return True
        if isinstance(step, (Update, Block)):
            return False
    return False
