"""Rewrites that change a layer's weights, once."""

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import BATCH_NORM, CONVOLUTIONS, TRANSPOSED, Editor


def fold_batch_norm(editor: Editor, node: Node) -> Ref | None:
    """s (W x + b - mean) + beta = (s W) x + (s (b - mean) + beta), where s = gamma / sqrt(var + eps).

    The new weights are worked out in fp32 and rounded once.
    """
    layer = editor.private(node.args[0], (*CONVOLUTIONS, *TRANSPOSED, "linear")) if node.op == BATCH_NORM else None
    if layer is None or any(name in editor.readers for name in node.outputs[1:]):
        return None
    x, gamma, beta, mean, variance, _, eps = node.args
    source, weight, bias, *options = layer.named.values()
    transposed = layer.op in TRANSPOSED
    if transposed and layer.named["groups"] > 1:
        return None
    rank = len(editor.meta(weight).shape)
    if not editor.is_frozen(weight, bias, gamma, beta, mean, variance) or len(editor.meta(x).shape) != rank:
        return None
    dtype = editor.meta(weight).dtype
    wide = editor.wide
    scale = editor.add("rsqrt.default", editor.add("add.Tensor", wide(variance), eps))
    scale = editor.add("mul.Tensor", scale, wide(gamma)) if gamma else scale
    shift = editor.add("sub.Tensor", wide(bias), wide(mean)) if bias else editor.add("neg.default", wide(mean))
    shift = editor.add("mul.Tensor", shift, scale)
    shift = editor.add("add.Tensor", shift, wide(beta)) if beta else shift
    scaled = editor.add(
        "mul.Tensor", weight, editor.add("reshape.default", scale, [-1] + [1] * (rank - 1 - transposed))
    )
    return editor.again(layer, source, editor.cast(scaled, dtype), editor.cast(shift, dtype), *options)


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
