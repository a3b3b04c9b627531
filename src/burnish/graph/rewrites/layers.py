"""Linear layers and convolutions in one form, and the affine steps that can become part of their weights."""

from dataclasses import dataclass, replace
from typing import Any

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
BATCH_NORM = "_native_batch_norm_legit_no_training"
ARITHMETIC = ("neg", "mul", "div", "add", "sub", "rsub")


@dataclass(frozen=True)
class Layer:
    """`node`, with these operands. The weight and the bias may be wider than `x` until the layer is written."""

    node: Node
    x: Ref
    weight: Ref  # of a matrix product, as `linear` takes it
    bias: Ref | None
    groups: int = 1

    @property
    def rank(self) -> int:
        """The number of spatial dimensions."""
        return int(self.node.op[-2]) if self.node.op in (*CONVOLUTIONS, *TRANSPOSED) else 0

    @property
    def is_transposed(self) -> bool:
        return self.node.op in TRANSPOSED

    @property
    def options(self) -> list[Any]:
        return list(self.node.named.values())[3:]

    def operands(self, editor: Editor) -> tuple[Ref, Ref, Ref | None]:
        dtype = editor.meta(self.x).dtype
        return self.x, editor.cast(self.weight, dtype), self.bias and editor.cast(self.bias, dtype)

    def write(self, editor: Editor) -> Ref:
        if self.rank:
            return editor.again(self.node, *self.operands(editor), *self.options)
        return editor.add("linear.default", *self.operands(editor))


def layer_of(editor: Editor, node: Node | None) -> Layer | None:
    if node is None or not editor.meta(node).dtype.is_floating_point or not editor.meta(node).numel:
        return None
    if node.op in ("matmul", "mm") and len(editor.shape(node.args[1])) == 2:
        layer = Layer(node, node.args[0], editor.transposed(node.args[1]), None)
    elif node.op in ("linear", *CONVOLUTIONS, *TRANSPOSED) and len(editor.shape(node.args[1])) > 1:
        layer = Layer(node, node.args[0], node.args[1], node.named["bias"], node.named.get("groups", 1))
    else:
        return None
    plain = layer.bias is None or editor.shape(layer.bias) == (editor.shape(node)[-1 - layer.rank],)
    return layer if plain and editor.meta(layer.x).dtype == editor.meta(node).dtype else None


@dataclass(frozen=True)
class Affine:
    """`scale * x + shift`. Each is None, a number, or a frozen fp32 tensor that broadcasts to the shape of `x`."""

    x: Ref
    scale: Any = None
    shift: Any = None


def affine_of(editor: Editor, node: Node | None) -> Affine | None:
    if node is None or node.op not in (BATCH_NORM, "clone", *ARITHMETIC):
        return None
    add, wide, out = editor.add, editor.wide, editor.meta(node)
    if node.op == BATCH_NORM:
        x, gamma, beta, mean, variance, _, eps = node.args
        if not editor.is_frozen(gamma, beta, mean, variance):
            return None
        scale = times(editor, add("rsqrt.default", add("add.Tensor", wide(variance), eps)), wide(gamma))
        shift = plus(editor, times(editor, add("neg.default", wide(mean)), scale), wide(beta))
        return Affine(x, *(editor.reshaped(part, [-1] + [1] * (len(out.shape) - 2)) for part in (scale, shift)))
    if node.op in ("clone", "neg"):
        return Affine(node.args[0], -1 if node.op == "neg" else None)
    if node.named.get("alpha", 1) != 1 or node.named.get("rounding_mode") or not out.dtype.is_floating_point:
        return None
    for place in (0,) if node.op == "div" else (0, 1):
        x, other = node.args[place], node.args[1 - place]
        if not isinstance(x, Ref) or (editor.shape(x), editor.meta(x).dtype) != (out.shape, out.dtype):
            continue
        constant: Any = editor.number(other)
        if constant is None and isinstance(other, Ref) and editor.is_frozen(other):
            constant = wide(other)
        if constant is None or (node.op == "div" and constant == 0):
            continue
        if node.op == "div":
            return Affine(x, add("reciprocal.default", constant) if isinstance(constant, Ref) else 1 / constant)
        if node.op in ("mul", "add"):
            return Affine(x, constant) if node.op == "mul" else Affine(x, None, constant)
        subtracted = (node.op == "rsub") != bool(place)
        return Affine(x, -1, constant) if subtracted else Affine(x, None, times(editor, constant, -1))
    return None


def folded(editor: Editor, node: Node | None) -> Layer | None:
    """The frozen layer that gives the result of `node` by itself: s (W x + b) + t = (s W) x + (s b + t)."""
    if layer := layer_of(editor, node):
        return layer if editor.is_frozen(layer.weight, layer.bias) else None
    step = affine_of(editor, node)
    layer = folded(editor, editor.private(step.x)) if step else None
    step = per_channel(editor, step, -1 - layer.rank) if step and layer else None
    if not (step and layer):
        return None
    weight, channels = layer.weight, editor.shape(step.x)[-1 - layer.rank]
    if step.scale is not None:
        shape, scale = editor.shape(weight), step.scale
        if isinstance(scale, Ref):
            grouped = [layer.groups, 1, -1] if layer.is_transposed else [layer.groups, -1, 1]
            scale = editor.reshaped(scale, grouped + [1] * layer.rank)
            weight = editor.reshaped(editor.wide(weight), [layer.groups, -1, *shape[1:]])
        weight = editor.reshaped(times(editor, editor.wide(weight), scale), shape)
    bias = plus(editor, layer.bias and times(editor, editor.wide(layer.bias), step.scale), step.shift)
    if bias is not None and not isinstance(bias, Ref):
        bias = editor.add("new_full.default", weight, [channels], bias, dtype=editor.meta(editor.wide(weight)).dtype)
    return replace(layer, weight=weight, bias=bias)


def per_channel(editor: Editor, step: Affine, dim: int) -> Affine | None:
    """With its tensors as vectors along `dim`, which counts from the end, if they vary along no other."""
    parts, channels = [], editor.shape(step.x)[dim]
    for part in (step.scale, step.shift):
        if isinstance(part, Ref):
            if any(size > 1 for axis, size in enumerate(reversed(editor.shape(part))) if axis != -1 - dim):
                return None
            part = editor.reshaped(part, [editor.meta(part).numel])
            part = part if editor.shape(part) == (channels,) else editor.add("repeat.default", part, [channels])
        parts.append(part)
    return Affine(step.x, *parts)


def times(editor: Editor, first: Any, second: Any) -> Any:
    """Of tensors and numbers. None stands for one."""
    if first is None or second is None:
        return second if first is None else first
    first, second = sorted((first, second), key=lambda part: not isinstance(part, Ref))
    return editor.add("mul.Tensor", first, second) if isinstance(first, Ref) else first * second


def plus(editor: Editor, tensor: Ref | None, other: Any) -> Any:
    """None stands for zero."""
    return other if tensor is None else tensor if other is None else editor.add("add.Tensor", tensor, other)
