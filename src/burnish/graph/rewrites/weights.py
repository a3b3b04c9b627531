"""Rewrites that change a layer's weights, once. New weights are worked out in fp32 and rounded once."""

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor
from burnish.graph.rewrites.layers import BATCH_NORM, folded


def fold_batch_norm(editor: Editor, node: Node) -> Ref | None:
    """s (W x + b - mean) + beta = (s W) x + (s (b - mean) + beta), where s = gamma / sqrt(var + eps)."""
    layer = folded(editor, node) if node.op == BATCH_NORM else None
    return layer.write(editor) if layer else None


def channels_last(editor: Editor, node: Node) -> Ref | None:
    """A convolution gives the same values in any layout. Libraries follow the weight's, and prefer channels last."""
    if node.op not in ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"):
        return None
    x, weight, *options = node.args
    layout = torch.channels_last if node.op.endswith("2d") else torch.channels_last_3d
    if not editor.is_frozen(weight) or len(editor.meta(x).shape) != len(editor.meta(weight).shape):
        return None
    weight = editor.add("clone.default", weight, memory_format=layout)
    return editor.again(node, x, weight, *options, **node.kwargs)
