"""Complex numbers as pairs of real ones, which kernels can take."""

from typing import Any

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor

Parts = tuple[Any, Any]
"""The real part and the imaginary one, each a value or a number."""
_ARITHMETIC = ("add", "sub", "rsub", "mul", "exp")
_FROM_REALS, _TO_REALS = ("polar", "complex"), ("abs", "angle", "view_as_real")


def complex_as_pairs(editor: Editor, node: Node) -> Ref | None:
    """(a + bi)(c + di) = (ac - bd) + (ad + bc)i, and the like. A lone call between two of the library's gains nothing,
    and stays."""
    values = [own for own in node.args if isinstance(own, Ref)]
    dtypes = {editor.meta(own).dtype for own in (Ref(node.outputs[0]), *values)}
    if node.op not in (*_ARITHMETIC, *_FROM_REALS, *_TO_REALS) or node.kwargs or len(node.args) > 2 or node.varies:
        return None
    if torch.complex64 not in dtypes or not dtypes <= {torch.complex64, torch.float32}:
        return None
    if len({editor.meta(own).device for own in values}) > 1:
        return None
    if node.op == "view_as_real":
        return pairs.args[0] if (pairs := _viewed(editor, node.args[0])) else None
    if node.op in _TO_REALS:
        real, imaginary = _parts(editor, node.args[0])
        return editor.add("hypot.default" if node.op == "abs" else "atan2.default", imaginary, real)
    follows = any(editor.meta(own).dtype == torch.float32 or _viewed(editor, own) for own in values)
    if not follows and not any(use and use.op in (*_ARITHMETIC, *_TO_REALS) for use in editor.uses(node)):
        return None
    shape = list(editor.shape(node))
    parts = [_filled(editor, own, values[0], shape) for own in _result(editor, node)]
    return editor.add("view_as_complex.default", editor.add("stack.default", parts, -1))


def _viewed(editor: Editor, value: Ref) -> Node | None:
    made = editor.producer(value)
    return made if made and made.op == "view_as_complex" else None


def _parts(editor: Editor, value: Any) -> Parts:
    if not isinstance(value, Ref):
        return complex(value).real, complex(value).imag
    if not editor.meta(value).dtype.is_complex:
        return value, 0
    made = editor.producer(value)
    if made and made.op == "clone":
        return _parts(editor, made.args[0])
    if made and made.op == "_conj":
        real, imaginary = _parts(editor, made.args[0])
        return real, editor.add("neg.default", imaginary)
    if made and made.is_view and _is_conjugate(editor, made):
        value = editor.add("clone.default", value)
    pairs = made.args[0] if made and made.op == "view_as_complex" else editor.add("view_as_real.default", value)
    stack = editor.producer(pairs)
    if stack and stack.op == "stack" and stack.named["dim"] == -1:
        return editor.cast(stack.args[0][0], torch.float32), editor.cast(stack.args[0][1], torch.float32)
    return editor.add("select.int", pairs, -1, 0), editor.add("select.int", pairs, -1, 1)


def _is_conjugate(editor: Editor, view: Node | None) -> bool:
    """Such a view only notes that the sign is to change, so its memory cannot be read as pairs."""
    return bool(view and view.is_view and (view.op == "_conj" or _is_conjugate(editor, editor.producer(view.args[0]))))


def _result(editor: Editor, node: Node) -> Parts:
    def times(x: Any, y: Any) -> Any:
        x, y = (x, y) if isinstance(x, Ref) else (y, x)
        return editor.add("mul.Tensor", x, y) if isinstance(x, Ref) and y != 0 else 0

    def plus(x: Any, y: Any, sign: int = 1) -> Any:
        if not isinstance(x, Ref):
            x, y, sign = times(y, sign) if isinstance(y, Ref) else sign * y, x, 1
        return editor.add("add.Tensor", x, y, alpha=sign) if isinstance(x, Ref) else x + y

    if node.op == "complex":
        return node.args[0], node.args[1]
    if node.op in ("polar", "exp"):
        length, angle = node.args if node.op == "polar" else _parts(editor, node.args[0])
        length = length if node.op == "polar" else editor.add("exp.default", length)
        return times(length, editor.add("cos.default", angle)), times(length, editor.add("sin.default", angle))
    (a, b), (c, d) = (_parts(editor, own) for own in node.args[:: -1 if node.op == "rsub" else 1])
    if node.op == "mul":
        return plus(times(a, c), times(b, d), -1), plus(times(a, d), times(b, c))
    sign = 1 if node.op == "add" else -1
    return plus(a, c, sign), plus(b, d, sign)


def _filled(editor: Editor, part: Any, like: Ref, shape: list[int]) -> Ref:
    if not isinstance(part, Ref):
        return editor.add(
            "full.default", shape, part, dtype=torch.float32, device=torch.device(editor.meta(like).device)
        )
    return part if [*editor.shape(part)] == shape else editor.add("expand.default", part, shape)
