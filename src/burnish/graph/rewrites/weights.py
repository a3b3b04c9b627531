"""Rewrites that change a layer's weights, once. New weights are worked out in fp32 and rounded once."""

from dataclasses import replace

import torch

from burnish.graph.floor import CONTRACTIONS
from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor
from burnish.graph.rewrites.layers import (
    ARITHMETIC,
    BATCH_NORM,
    Affine,
    Layer,
    affine_of,
    folded,
    layer_of,
    per_channel,
    plus,
    times,
)


def fold_batch_norm(editor: Editor, node: Node) -> Ref | None:
    """s (W x + b - mean) + beta = (s W) x + (s (b - mean) + beta), where s = gamma / sqrt(var + eps)."""
    layer = folded(editor, node) if node.op == BATCH_NORM else None
    return layer.write(editor) if layer else None


def fold_scales(editor: Editor, node: Node) -> Ref | None:
    """s (W x + b) + t = (s W) x + (s b + t), where s and t are scalars or vary only with the output channel."""
    layer = folded(editor, node) if node.op in ARITHMETIC else None
    return layer.write(editor) if layer else None


def fold_input_scales(editor: Editor, node: Node) -> Ref | None:
    """W (s x + t) + b = (W s) x + (W t + b), for a norm's weight and bias, or a scale for each input channel.

    Only a norm's shift moves. Any other may be there to cancel a large offset, which the product should never see.
    """
    layer = layer_of(editor, node)
    if layer is None or layer.rank or not editor.is_frozen(layer.weight, layer.bias) or editor.is_frozen(layer.x):
        return None
    bare = without_input_scales(editor, layer)
    return bare.write(editor) if bare is not layer else None


def without_input_scales(editor: Editor, layer: Layer) -> Layer:
    while step := _input_step(editor, editor.private(layer.x)):
        weight, bias = editor.wide(layer.weight), editor.wide(layer.bias)
        if step.shift:  # not as a product, which may take TF32
            bias = plus(editor, bias, editor.add("sum.dim_IntList", times(editor, weight, step.shift), [1]))
        layer = replace(layer, x=step.x, weight=times(editor, weight, step.scale), bias=bias)
    return layer


def _input_step(editor: Editor, node: Node | None) -> Affine | None:
    if node is None or node.op not in ("layer_norm", "rms_norm"):
        step = affine_of(editor, node)
        return per_channel(editor, step, -1) if step and step.scale is not None and step.shift is None else None
    named = node.named
    scale, shift = named["weight"], named.get("bias")
    if len(named["normalized_shape"]) > 1 or not (scale or shift) or not editor.is_frozen(scale, shift):
        return None
    bare = editor.again(node, *(None if key in ("weight", "bias") else value for key, value in named.items()))
    return Affine(bare, editor.wide(scale), editor.wide(shift))


def channels_last(editor: Editor, node: Node) -> Ref | None:
    """A convolution gives the same values in any layout. Libraries prefer channels last, and use it if either
    operand has it."""
    if not node.op.startswith("conv") or node.op not in CONTRACTIONS:
        return None
    x, weight, *options = node.args
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(editor.shape(weight)))
    if layout is None or len(editor.shape(x)) != len(editor.shape(weight)):
        return None
    if editor.is_frozen(weight):
        weight = editor.add("clone.default", weight, memory_format=layout)
    else:
        x = editor.add("contiguous.default", x, memory_format=layout)
    return editor.again(node, x, weight, *options, **node.kwargs)
