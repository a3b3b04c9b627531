"""Tensors that a loop fills one slice at a time, as in `out[:, t] = h`. Captured, each assignment copies all of it."""

import itertools
from collections.abc import Iterator
from typing import Any

from burnish.graph.graph import Node, Ref
from burnish.graph.loops import MIN_STEPS
from burnish.graph.rewrites.editor import Editor
from burnish.problem.sizes import varies


def stack_assignments(editor: Editor, node: Node) -> Ref | None:
    """A slice holds what was last assigned to it, and so the tensor is a stack of those."""
    if (place := _place(editor, node)) is None:
        return None
    dim, index = place
    if node.op.endswith("_scatter"):
        return None if _next(editor, node, dim) else _stacked(editor, node, dim)
    last = editor.producer(node.args[0])
    only_overwritten = all(
        own and own.op == "copy" and own.args[1] != Ref(node.outputs[0]) for own in editor.uses(node)
    )
    if last is None or only_overwritten or not _is_in_loop(editor, last, dim):
        return None
    for assignment, own in _earlier(editor, last, dim):
        if own == index:
            return editor.cast(_value(editor, assignment, editor.shape(node)), editor.meta(node).dtype)
    return editor.again(node, assignment.args[0], *node.args[1:], **node.kwargs)


def _place(editor: Editor, node: Node | None) -> tuple[int, int] | None:
    """The dimension and the index of the one slice that it reads or assigns."""
    if node is None or node.op.removesuffix("_scatter") not in ("select", "slice"):
        return None
    named, shape = node.named, editor.shape(node.args[0])
    dim, bounds = named["dim"] % len(shape), [named.get(key) for key in ("start", "end", "step")]
    if node.varies or varies(shape[dim]):
        return None
    indices = [named["index"] % shape[dim]] if "index" in named else range(shape[dim])[slice(*bounds)]
    return (dim, indices[0]) if len(indices) == 1 else None


def _index(editor: Editor, node: Node | None, dim: int) -> int | None:
    """None unless it is an assignment along `dim`."""
    place = _place(editor, node) if node and node.op.endswith("_scatter") else None
    return place[1] if place and place[0] == dim else None


def _next(editor: Editor, node: Node, dim: int) -> Node | None:
    uses = (use for use in editor.uses(node) if use and _index(editor, use, dim) is not None)
    return next((use for use in uses if use.args[0] == Ref(node.outputs[0])), None)


def _earlier(editor: Editor, node: Node | None, dim: int) -> Iterator[tuple[Node, int]]:
    """This assignment and those before it, each with its index."""
    while node and (index := _index(editor, node, dim)) is not None:
        yield node, index
        node = editor.producer(node.args[0])


def _is_in_loop(editor: Editor, node: Node, dim: int) -> bool:
    count, later = len([*itertools.islice(_earlier(editor, node, dim), MIN_STEPS)]), node
    while 0 < count < MIN_STEPS and (following := _next(editor, later, dim)):
        count, later = count + 1, following
    return count >= MIN_STEPS


def _value(editor: Editor, assignment: Node, shape: Any) -> Ref:
    """What it assigns, in the dtype that it had before."""
    value = assignment.args[1]
    if (copy := editor.producer(value)) and copy.op == "copy":
        source, meta = editor.meta(copy.args[1]), editor.meta(copy)
        is_float = source.dtype.is_floating_point and meta.dtype.is_floating_point
        if (source.numel, source.device) == (meta.numel, meta.device) and (is_float or source.dtype == meta.dtype):
            value = copy.args[1]
    return editor.reshaped(value, shape)


def _stacked(editor: Editor, last: Node, dim: int) -> Ref | None:
    assignments, whole = [*_earlier(editor, last, dim)], editor.meta(last)
    latest = {index: assignment for assignment, index in reversed(assignments)}
    if len(assignments) < MIN_STEPS or 2 * len(latest) < whole.shape[dim]:
        return None
    base, shape = assignments[-1][0].args[0], (*whole.shape[:dim], *whole.shape[dim + 1 :])
    pieces = [
        _value(editor, latest[index], shape) if index in latest else editor.add("select.int", base, dim, index)
        for index in range(whole.shape[dim])
    ]
    return editor.cast(editor.add("stack.default", pieces, dim), whole.dtype)
