"""Doing less work in matrix products: reordering chains of them, and scaling in place of a diagonal factor."""

import functools
import math

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor


def factors_of(editor: Editor, node: Node | None) -> tuple[Ref, Ref] | None:
    """The two sides of a product that adds no bias, as `matmul` takes them."""
    if node is not None and node.op in ("matmul", "mm", "bmm"):
        return node.args[0], node.args[1]
    if node is not None and node.op == "linear" and not node.named["bias"] and len(editor.shape(node.args[1])) == 2:
        return node.args[0], editor.transposed(node.args[1])
    return None


def private_factors(editor: Editor, value: Ref) -> tuple[Ref, Ref] | None:
    """Those of a product of matrices that nothing else needs, even one that was transposed: (A B)' = B' A'."""
    inner = editor.untransposed(value) if editor.private(value) else None
    pair = private_factors(editor, inner) if inner else factors_of(editor, editor.private(value))
    if pair is None or min(len(editor.shape(side)) for side in pair) < 2:
        return None
    return (editor.transposed(pair[1]), editor.transposed(pair[0])) if inner else pair


def reorder_products(editor: Editor, node: Node) -> Ref | None:
    """(A B) C = A (B C), in whichever order does least work on each call. Only the rounding changes."""
    sides = factors_of(editor, node)
    if sides is None:
        return None
    chain: list[Ref] = []
    written: list[tuple[int, int, int]] = []  # of each product, the places of its first, middle and last factor

    def gather(pair: tuple[Ref, Ref]) -> None:
        first, ends = len(chain), []
        for side in pair:
            if inner := private_factors(editor, side):
                gather(inner)
            else:
                chain.append(side)
            ends.append(len(chain) - 1)
        written.append((first, ends[0], ends[1]))

    def cost(first: int, middle: int, last: int) -> int:
        if editor.is_frozen(*chain[first : last + 1]):
            return 0
        batch = math.prod(torch.broadcast_shapes(*(shape[:-2] for shape in shapes[first : last + 1])))
        return batch * shapes[first][-2] * shapes[middle][-1] * shapes[last][-1]

    @functools.cache
    def best(first: int, last: int) -> tuple[int, int]:
        splits = range(first, last)
        return min(
            ((best(first, m)[0] + best(m + 1, last)[0] + cost(first, m, last), m) for m in splits), default=(0, 0)
        )

    def build(first: int, last: int) -> Ref:
        if first == last:
            return chain[first]
        middle = best(first, last)[1]
        return editor.add("matmul.default", build(first, middle), build(middle + 1, last))

    gather(sides)
    shapes = [editor.shape(value) for value in chain]
    if not 3 <= len(chain) <= 16 or min(map(len, shapes)) < 2:
        return None
    cheaper = best(0, len(chain) - 1)[0] < 0.8 * sum(cost(*product) for product in written)
    return build(0, len(chain) - 1) if cheaper else None


def diagonal_as_scale(editor: Editor, node: Node) -> Ref | None:
    """diag(d) B scales the rows of B, and B diag(d) its columns. The zeros are a mask, so they spread no NaN."""
    sides = factors_of(editor, node) or ()
    for place, side in enumerate(sides):
        maker, other = editor.producer(editor.untransposed(side) or side), sides[1 - place]
        if maker is None or maker.op not in ("diag", "diag_embed") or min(len(editor.shape(s)) for s in sides) < 2:
            continue
        shape, named, rank = editor.shape(maker.args[0]), maker.named, len(editor.shape(side))
        last_two = {named.get("dim1", -2) % rank, named.get("dim2", -1) % rank} == {rank - 2, rank - 1}
        if last_two and editor.shape(side) == (*shape, shape[-1]):
            return editor.add("mul.Tensor", other, editor.add("unsqueeze.default", maker.args[0], -1 - place))
    return None
