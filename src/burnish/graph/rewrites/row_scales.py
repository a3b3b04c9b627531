"""Moving a norm's scale past the product that follows it. The norm then needs no pass of its own: its statistics end
the kernel before it, and the scale ends the one after."""

from dataclasses import replace

import torch

from burnish.graph.affinities import MAX_THIN
from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor
from burnish.graph.rewrites.layers import Layer, layer_of, plus
from burnish.graph.rewrites.weights import without_input_scales


def split_norm(editor: Editor, node: Node) -> Ref | None:
    """W (r x) = r (W x), where r is one number for each row; and W (x - mean x) = (W - its rows' means) x."""
    layer = layer_of(editor, node)
    if layer is None or layer.rank or not editor.is_frozen(layer.weight, layer.bias):
        return None
    if min(editor.shape(layer.weight)) <= MAX_THIN:  # one program holds such rows whole, norm and all
        return None
    found = _row_scale(editor, without_input_scales(editor, layer))
    if found is None:
        return None
    layer, scale = found
    scaled = editor.add("mul.Tensor", editor.wide(replace(layer, bias=None).write(editor)), scale)
    return editor.cast(plus(editor, scaled, editor.wide(layer.bias)), editor.meta(node).dtype)


def _row_scale(editor: Editor, layer: Layer) -> tuple[Layer, Ref] | None:
    """The layer on the rows as they were before they were scaled, and their scales."""
    add, rows = editor.add, editor.meta(layer.x)
    node = editor.private(layer.x)
    if node and node.op == "_to_copy":
        node = editor.private(node.args[0])
    if node and node.op in ("layer_norm", "rms_norm"):
        named, x = node.named, node.args[0]
        if len(named["normalized_shape"]) > 1 or named["weight"] or named.get("bias") or named["eps"] is None:
            return None
        if node.op == "layer_norm":
            weight = editor.wide(layer.weight)
            layer = replace(layer, weight=add("sub.Tensor", weight, add("mean.dim", weight, [1], True)))
            spread = add("var.correction", editor.wide(x), [-1], correction=0, keepdim=True)
        else:
            spread = add("mean.dim", add("square.default", editor.wide(x)), [-1], True)
        scale = add("rsqrt.default", add("add.Tensor", spread, named["eps"]))
    elif node and node.op == "mul" and all(isinstance(arg, Ref) for arg in node.args):
        scale, x = sorted(node.args, key=lambda arg: editor.shape(arg)[-1:] != (1,))
        if editor.shape(scale)[-1:] != (1,) or editor.shape(x) != rows.shape:
            return None
    else:
        return None
    if (widened := editor.producer(x)) and widened.op == "_to_copy" and editor.meta(x).dtype == torch.float32:
        x = widened.args[0] if editor.meta(widened.args[0]).dtype == rows.dtype else x
    same = (editor.meta(x).dtype, editor.meta(x).device) == (rows.dtype, rows.device)
    return (replace(layer, x=x), scale) if same else None
