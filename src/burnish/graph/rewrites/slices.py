"""Computing only the part of a product that is kept."""

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor


def slice_before_product(editor: Editor, node: Node) -> Ref | None:
    """(x W)[rows] = x[rows] W, and (x W)[columns] = x W[columns], through steps that take each element by itself."""
    if node.op not in ("slice", "select"):
        return None
    named = node.named
    steps: list[Node] = []
    value, shape = named["self"], editor.meta(named["self"]).shape
    while (step := editor.private(value)) and _is_elementwise(step):
        value, steps = Ref(step.reads[0]), [step, *steps]
    product = editor.private(value, ("linear", "matmul", "mm"))
    if product is None or editor.meta(Ref(node.outputs[0])).shape == shape:
        return None
    (x, weight), bias = product.args[:2], product.named.get("bias")
    dim = named["dim"] % len(shape) - len(shape)
    if len(editor.meta(weight).shape) != 2 or len(shape) < 2 or (dim == -1 and node.op == "select"):
        return None

    def part(whole: Ref, along: int) -> Ref:
        return editor.again(node, whole, along, *list(named.values())[2:])

    if dim != -1:
        result = editor.add(
            "linear.default" if product.op == "linear" else "matmul.default", part(x, dim), *product.args[1:]
        )
    elif product.op == "linear":
        result = editor.add("linear.default", x, part(weight, 0), bias and part(bias, -1))
    else:
        result = editor.add("matmul.default", x, part(weight, 1))
    for step in steps:
        moved = step.renamed({step.reads[0]: result.name})
        result = editor.again(step, *moved.args, **moved.kwargs)
    return result


def _is_elementwise(node: Node) -> bool:
    pointwise = node.overload is not None and torch.Tag.pointwise in node.overload.tags
    return node.is_pure and len(node.reads) == 1 and not node.unpacks and (pointwise or node.op == "_to_copy")
