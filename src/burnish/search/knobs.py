"""The numbers in anyone's kernel that are worth tuning, and the kernels that lie one step from it."""

import ast
import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from burnish.problem.draft import Draft
from burnish.problem.submission import CUDA_CONSTANT

_TUNABLE = re.compile(r"(?i:\w*(BLOCK|TILE|CHUNK|THREAD|WARPS|STAGES|UNROLL|VEC|GROUP_|SPLIT|_PER_)\w*)|B[MNK]")
_BLOCK = re.compile(r"^\s*block\s*=\s*\[\s*(\d+)\s*\]", re.M)
_DEFAULT_WARPS = 4


@dataclass(frozen=True)
class Place:
    file: str
    start: int
    end: int
    form: str = "{}"


@dataclass
class Knob:
    value: int
    places: list[Place]
    options: list[int]


def knobs_of(draft: Draft) -> dict[str, Knob]:
    """Those that its `KNOBS` lists; or, if it has none, the numbers whose names suggest it."""
    found: dict[str, Knob] = {}
    declared = _declared(draft)
    for file, text in draft.files.items():
        for name, value, place in _in_python(file, text, declared) if file.endswith(".py") else _in_cuda(file, text):
            own = name.rpartition(".")[2]
            options = declared.get(own, []) if declared else _steps(own, value) * bool(_TUNABLE.fullmatch(own))
            if options and found.setdefault(name, Knob(value, [], options)).value == value:
                found[name].places.append(place)
    launches = [
        (file, match) for file, text in draft.files.items() if file.endswith(".toml") for match in _BLOCK.finditer(text)
    ]
    for number, (file, match) in enumerate(launches):  # a block's size goes with the constant that states it
        threads = int(match[1])
        same = (name for name, knob in found.items() if knob.value == threads and re.search("THREAD|BLOCK", name, re.I))
        name = next(same, f"block {number + 1}" if number else "block")
        found.setdefault(name, Knob(threads, [], _steps("THREADS", threads))).places.append(Place(file, *match.span(1)))
    return found


def neighbours(draft: Draft) -> Iterator[tuple[dict[str, int], Draft]]:
    """Each knob's nearest other value, then each one's second nearest, and so on."""
    knobs = knobs_of(draft)
    columns = (
        [(name, value) for value in sorted(set(knob.options) - {knob.value}, key=lambda v: _distance(v, knob.value))]
        for name, knob in knobs.items()
    )
    for name, value in filter(None, itertools.chain(*itertools.zip_longest(*columns))):
        files = dict(draft.files)
        for place in sorted(knobs[name].places, key=lambda place: -place.start):
            text = files[place.file]
            files[place.file] = text[: place.start] + place.form.format(value) + text[place.end :]
        yield {name: value}, draft.changed(files)


def _distance(value: int, start: int) -> tuple[float, int]:
    return max(value, start, 1) / max(min(value, start), 0.5), -value


def _steps(name: str, value: int) -> list[int]:
    if "stages" in name.lower():
        return [own for own in (value + 1, value - 1) if 1 <= own <= 8]
    low, high = (1, 16) if "warps" in name.lower() else (32, 1024) if "thread" in name.lower() else (1, 2**20)
    return [own for own in (2 * value, value // 2, 4 * value, value // 4) if low <= own <= high]


def _parsed(text: str) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(text)
    return ast.Module([], [])


def _declared(draft: Draft) -> dict[str, list[int]]:
    for statement in _parsed(draft.files[draft.main]).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "KNOBS":
            with contextlib.suppress(ValueError, TypeError):
                listed = dict(ast.literal_eval(statement.value))
                return {name: [own for own in values if type(own) is int] for name, values in listed.items()}
    return {}


def _in_cuda(file: str, text: str) -> Iterator[tuple[str, int, Place]]:
    for match in CUDA_CONSTANT.finditer(text):
        yield match[1], int(match[2]), Place(file, *match.span(2))


def _in_python(file: str, text: str, declared: Collection[str]) -> Iterator[tuple[str, int, Place]]:
    lines = text.split("\n")
    starts = [0, *itertools.accumulate(len(line) + 1 for line in lines)]

    def span(node: ast.expr) -> tuple[int, int]:
        ends = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
        start, end = (starts[row - 1] + len(lines[row - 1].encode()[:column].decode()) for row, column in ends)
        return start, end

    def number(name: str, node: ast.expr | None) -> Iterator[tuple[str, int, Place]]:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "tl.constexpr" and node.args:
            node = node.args[0]
        if isinstance(node, ast.Constant) and type(node.value) is int:
            yield name, node.value, Place(file, *span(node))

    for node in ast.walk(_parsed(text)):
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            for left, right in zip(getattr(target, "elts", [target]), getattr(node.value, "elts", [node.value])):
                yield from number(left.id, right) if isinstance(left, ast.Name) else ()
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "__global__" in node.value:
            start, end = span(node)
            yield from (found for found in _in_cuda(file, text) if start <= found[2].start < end)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript) and "triton" in text:
            kernel, given = ast.unparse(node.func.value), {keyword.arg: keyword.value for keyword in node.keywords}
            follows = any(isinstance(own, ast.Lambda) for own in ast.walk(node.func.slice)) or "grid = lambda" in text
            for name, value in given.items():  # a tile can change alone only if the grid follows it
                if name and (follows or name in declared or name.startswith("num_") or name.endswith(("_K", "BK"))):
                    yield from number(f"{kernel}.{name}", value)
            if node.args and not given.keys() & {"num_warps", None} and "autotune" not in text:
                _, end = max(span(own) for own in (*node.args, *given.values()))
                yield f"{kernel}.num_warps", _DEFAULT_WARPS, Place(file, end, end, ", num_warps={}")
