"""What a kernel has no use for. Accepted code ends up in the user's own process, so it may only compute.

This reads the text, which code can be written to get past. It is the sandbox that confines a candidate.
"""

import ast
import contextlib
import tomllib
from collections.abc import Iterator
from typing import Any

from burnish.problem.draft import Draft

MODULES = "torch triton cuda numpy math operator functools itertools collections dataclasses typing".split()
_BUILT_INS = "eval exec compile open input breakpoint globals locals vars getattr setattr delattr".split()
_ATTRIBUTES = """sys os gc subprocess ctypes ctypeslib inspect importlib builtins hub save tofile attrgetter
methodcaller f_back f_globals gi_frame tb_frame manual_seed set_default_dtype set_default_device set_num_threads
set_float32_matmul_precision set_flush_denormal use_deterministic_algorithms""".split()
_HARMLESS = ("__init__", "__name__", "__file__", "__future__")


def objections(draft: Draft) -> set[str]:
    own = {name.partition("/")[0].removesuffix(".py") for name in draft.files}
    found: set[str] = set()
    for name, text in draft.files.items():
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):  # the judge reports those
            for code in _strings(tomllib.loads(text)) if name.endswith(".toml") else [text] * name.endswith(".py"):
                with contextlib.suppress(SyntaxError):
                    found.update(_objections(ast.parse(code.lstrip(" \t")), own))
    return found


def _strings(value: Any) -> list[str]:
    if isinstance(value, (dict, list)):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _is_barred(name: str) -> bool:
    return name in _ATTRIBUTES or (name.startswith("__") and name.endswith("__") and name not in _HARMLESS)


def _objections(tree: ast.Module, own: set[str]) -> Iterator[str]:
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                parts = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
                imported.add(alias.asname or alias.name.partition(".")[0])
                if parts[0] not in (*MODULES, *own, "__future__") or any(map(_is_barred, parts)):
                    yield f"imports {'.'.join(parts)}"
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and (node.id in _BUILT_INS or (node.id[0] == "_" and _is_barred(node.id))):
            yield from [f"uses {node.id}"] * isinstance(node.ctx, ast.Load)
        elif isinstance(node, ast.Attribute):
            if _is_barred(node.attr):
                yield f"uses .{node.attr}"
            elif not isinstance(node.ctx, ast.Load) and ast.unparse(node).partition(".")[0] in imported:
                yield f"changes {ast.unparse(node)}"
