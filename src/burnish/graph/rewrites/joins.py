"""Concatenations that grow, as in a dense block or a history of states."""

from burnish.graph.concatenation import joined_dim
from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import CALLER, Editor


def extend_concatenation(editor: Editor, node: Node) -> Ref | None:
    """cat(a, b, c) = cat(cat(a, b), c), where the inner one has been made already."""
    if (dim := joined_dim(node, editor.shape)) is None:
        return None
    pieces = list(node.named["tensors"])
    starts = {len(own): start for start, own in _joined(editor, pieces[0], dim) if own == pieces[:-1][: len(own)]}
    if (count := max(starts, default=0)) < 2 or editor.meta(starts[count]).dtype != editor.meta(node).dtype:
        return None
    return editor.add("cat.default", [starts[count], *pieces[count:]], dim)


def _joined(editor: Editor, first: Ref, dim: int) -> list[tuple[Ref, list[Ref]]]:
    """The concatenations so far that begin with `first`, however deeply, each with its pieces."""
    found, stack = [], [(first, [first])]
    while stack:
        head, pieces = stack.pop()
        for place in editor.readers.get(head.name, set()) - editor.ahead - {CALLER}:
            node = editor.call_at(place)
            if node and joined_dim(node, editor.shape) == dim and node.named["tensors"][0] == head:
                stack.append((Ref(node.outputs[0]), [*pieces, *node.named["tensors"][1:]]))
                found.append(stack[-1])
    return found
