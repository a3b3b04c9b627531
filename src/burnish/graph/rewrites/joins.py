"""Concatenations that grow, as in a dense block or a history of states."""

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import CALLER, Editor

_FIXED_DIMS = {"vstack": 0, "row_stack": 0, "hstack": 1, "column_stack": 1, "dstack": 2}


def extend_concatenation(editor: Editor, node: Node) -> Ref | None:
    """cat(a, b, c) = cat(cat(a, b), c), where the inner one has been made already."""
    if (dim := _joined_dim(editor, node)) is None:
        return None
    pieces = list(node.named["tensors"])
    starts = {len(own): start for start, own in _joined(editor, pieces[0], dim) if own == pieces[:-1][: len(own)]}
    if (count := max(starts, default=0)) < 2 or editor.meta(starts[count]).dtype != editor.meta(node).dtype:
        return None
    return editor.add("cat.default", [starts[count], *pieces[count:]], dim)


def _joined_dim(editor: Editor, node: Node) -> int | None:
    """None unless it is a concatenation, however spelled, that adds no dimension to its pieces."""
    if node.op not in ("cat", "concat", "concatenate", *_FIXED_DIMS):
        return None
    rank = len(editor.shape(node))
    if any(len(editor.shape(piece)) != rank for piece in node.named["tensors"]):
        return None
    return (_FIXED_DIMS[node.op] if node.op in _FIXED_DIMS else node.named["dim"]) % rank


def _joined(editor: Editor, first: Ref, dim: int) -> list[tuple[Ref, list[Ref]]]:
    """The concatenations so far that begin with `first`, however deeply, each with its pieces."""
    found, stack = [], [(first, [first])]
    while stack:
        head, pieces = stack.pop()
        for place in editor.readers.get(head.name, set()) - editor.ahead - {CALLER}:
            node = editor.call_at(place)
            if node and _joined_dim(editor, node) == dim and node.named["tensors"][0] == head:
                stack.append((Ref(node.outputs[0]), [*pieces, *node.named["tensors"][1:]]))
                found.append(stack[-1])
    return found
