"""Reordering chains of matrix products."""

import functools
import math

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor

_PRODUCTS = ("matmul", "mm", "bmm")


def reorder_products(editor: Editor, node: Node) -> Ref | None:
    """(A B) C = A (B C), in whichever order does least work on each call. Only the rounding changes."""
    if node.op not in _PRODUCTS:
        return None

    def factors(product: Node) -> list[Ref]:
        inner = [editor.private(value, _PRODUCTS) for value in product.args]
        return [ref for value, part in zip(product.args, inner) for ref in (factors(part) if part else [value])]

    def cost(first: int, middle: int, last: int) -> int:
        if editor.is_frozen(*chain[first : last + 1]):
            return 0
        batch = math.prod(torch.broadcast_shapes(*(shape[:-2] for shape in shapes[first : last + 1])))
        return batch * shapes[first][-2] * shapes[middle][-1] * shapes[last][-1]

    def written(product: Node, first: int) -> tuple[int, int]:
        """The cost of the order as written, and the place of its last factor."""
        left, right = (editor.private(value, _PRODUCTS) for value in product.args)
        left_cost, middle = written(left, first) if left else (0, first)
        right_cost, last = written(right, middle + 1) if right else (0, middle + 1)
        return left_cost + right_cost + cost(first, middle, last), last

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

    chain = factors(node)
    shapes = [editor.meta(value).shape for value in chain]
    if not 3 <= len(chain) <= 16 or min(map(len, shapes)) < 2:
        return None
    return build(0, len(chain) - 1) if best(0, len(chain) - 1)[0] < 0.8 * written(node, 0)[0] else None
