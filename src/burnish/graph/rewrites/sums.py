"""Moving a sum, a mean or an average pool in front of the linear map that feeds it."""

import math
from typing import Any

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor
from burnish.graph.rewrites.layers import BATCH_NORM, CONVOLUTIONS, TRANSPOSED, Layer, affine_of, layer_of
from burnish.graph.rewrites.taps import AVERAGE_POOLS, Axis, axes_of, convolve, windows_of

_RESHAPES = ("unsqueeze", "squeeze", "reshape", "clone")
_LAYERS = ("linear", "matmul", "mm", "bmm", *CONVOLUTIONS, *TRANSPOSED)

Runs = dict[int, int]
"""For some dimensions, counted from the end: how many neighbouring elements become one."""


def sum_before_product(editor: Editor, node: Node) -> Ref | None:
    """sum(W x) = sum(W) x over outputs, and W sum(x) over rows or pixels. Sums also pass through additions, and
    through factors that do not vary along them. The smaller product runs in fp32, and is rounded once."""
    runs = _runs(editor, node)
    if not runs or not editor.meta(Ref(node.outputs[0])).dtype.is_floating_point:
        return None
    total = _Sums(editor).through(node.args[0], runs)
    if total is None:
        return None
    out = editor.meta(Ref(node.outputs[0]))
    total = total if node.op == "sum" else editor.add("div.Tensor", total, math.prod(runs.values()))
    return editor.add("reshape.default", editor.cast(total, out.dtype), list(out.shape))


def _runs(editor: Editor, node: Node) -> Runs:
    if node.op not in ("sum", "mean", *AVERAGE_POOLS):
        return {}
    shape, named = editor.shape(node.args[0]), node.named
    if node.op in ("sum", "mean"):
        runs = {dim % len(shape) - len(shape): shape[dim] for dim in named.get("dim") or range(len(shape)) if shape}
    else:
        windows = windows_of(editor, node) or []
        runs = {dim: length for dim, (length, _) in enumerate(windows, -len(windows))}
        tiled = all(shape[dim] == run * editor.shape(node)[dim] for dim, run in runs.items())
        if not tiled or any(length != stride for length, stride in windows) or named.get("divisor_override"):
            return {}
    return {dim: run for dim, run in runs.items() if run > 1}


class _Sums:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.add, self.wide = editor, editor.add, editor.wide

    def size(self, value: Any, dim: int) -> int:
        shape = self.editor.meta(value).shape if isinstance(value, Ref) else ()
        return shape[dim] if -dim <= len(shape) else 1

    def plain(self, value: Any, runs: Runs) -> Any:
        """The sums, taken directly. A value that is broadcast along a dimension is counted that many times."""
        value, repeats = self.wide(value), 1
        for dim, run in runs.items():
            if self.size(value, dim) == 1:
                repeats *= run
                continue
            shape = list(self.editor.meta(value).shape)
            place = len(shape) + dim
            cut = self.add("reshape.default", value, [*shape[:place], -1, run, *shape[place + 1 :]])
            value = self.add("sum.dim_IntList", cut, [place + 1])
        if repeats == 1:
            return value
        return self.add("mul.Tensor", value, repeats) if isinstance(value, Ref) else value * repeats

    def through(self, value: Any, runs: Runs) -> Ref | None:
        """The sums, if taking them earlier shrinks a product."""
        node = self.editor.private(value, ("add", "sub", "mul", "div", BATCH_NORM, *_RESHAPES, *_LAYERS))
        if node is None or any(self.size(value, dim) == 1 for dim in runs):
            return None
        if node.op in _RESHAPES:
            return self._reshaped(node, runs)
        if node.op in _LAYERS:
            return self._convolution(node, runs) if "conv" in node.op else self._product(node, runs)
        if node.op == BATCH_NORM:
            return self._normed(node, runs)
        if len(node.args) != 2 or node.kwargs:
            return None
        for place in (0,) if node.op == "div" else (0, 1):
            other = node.args[1 - place]
            scales = node.op in ("mul", "div")
            steady = all(self.size(other, dim) == 1 for dim in runs)
            if (steady or not scales) and (total := self.through(node.args[place], runs)):
                other = self.wide(other) if scales else self.through(other, runs) or self.plain(other, runs)
                return self.add(f"{node.op}.Tensor", *((other, total) if place else (total, other)))
        return None

    def _normed(self, node: Node, runs: Runs) -> Ref | None:
        step = affine_of(self.editor, node)
        if step is None or any(self.size(step.scale, dim) > 1 for dim in runs):
            return None
        total = self.through(step.x, runs)
        return total and self.add("add.Tensor", self.add("mul.Tensor", total, step.scale), self.plain(step.shift, runs))

    def _reshaped(self, node: Node, runs: Runs) -> Ref | None:
        """Through a view that only adds or drops dimensions of size one."""
        shapes = [self.editor.meta(value).shape for value in (Ref(node.outputs[0]), node.args[0])]
        after, before = ([dim for dim in range(-len(shape), 0) if shape[dim] > 1] for shape in shapes)
        if [shapes[0][dim] for dim in after] != [shapes[1][dim] for dim in before]:
            return None
        total = self.through(node.args[0], {before[after.index(dim)]: run for dim, run in runs.items()})
        shape = [size // runs.get(dim - len(shapes[0]), 1) for dim, size in enumerate(shapes[0])]
        return total and self.add("reshape.default", total, shape)

    def _product(self, node: Node, runs: Runs) -> Ref | None:
        (x, weight), bias = node.args[:2], node.named.get("bias")
        ranks = [len(self.editor.meta(value).shape) for value in (x, weight)]
        rows = {dim: run for dim, run in runs.items() if dim != -1}
        if (
            ranks[1] < 2
            or (node.op != "linear" and ranks[0] < 2)
            or any(self.size(weight, dim) > 1 for dim in rows if dim < -2)
        ):
            return None
        x = self.plain(x, rows)
        if node.op != "linear":
            return self.add("matmul.default", x, self.plain(weight, {-1: runs[-1]} if -1 in runs else {}))
        total = self.add("linear.default", x, self.plain(weight, {-2: runs[-1]} if -1 in runs else {}))
        return self.add("add.Tensor", total, self.plain(bias, runs)) if bias else total

    def _convolution(self, node: Node, runs: Runs) -> Ref | None:
        """Summed over a whole dimension, each tap meets the sum of the inputs that it ever touches, as one more input
        channel. Summed over channels, the weights are."""
        editor, out, layer = self.editor, self.editor.shape(node), layer_of(self.editor, node)
        if layer is None or len(out) != layer.rank + 2:
            return None
        axes = dict(enumerate(axes_of(editor, layer), -layer.rank))
        x, weight, groups, channel = self.wide(layer.x), self.wide(layer.weight), layer.groups, -1 - layer.rank
        early = {}
        for dim, run in sorted(runs.items(), reverse=True):
            if dim < channel or (axes.get(dim) == Axis(out[dim]) and self.size(x, dim) == out[dim]):
                x = self.plain(x, {dim: run})
                axes |= {dim: Axis(out[dim] // run)} if dim in axes else {}
            elif run < out[dim]:
                continue
            elif dim in axes:
                x, axes[dim] = self._touched(x, dim, axes[dim]), Axis(1)
                weight = self._into_channels(weight, dim, 0 if layer.is_transposed else 1)
            elif layer.is_transposed:
                weight, groups = self.add("sum.dim_IntList", weight, [1], True), 1
            else:
                shape = editor.shape(weight)
                weight = self.add("sum.dim_IntList", editor.reshaped(weight, [groups, -1, *shape[1:]]), [1])
                weight, groups = editor.reshaped(weight, [1, -1, *shape[2:]]), 1
            early[dim] = run
        if not early:
            return None
        bias = layer.bias and self.plain(editor.reshaped(layer.bias, [-1] + [1] * layer.rank), early)
        bias = bias and editor.reshaped(bias, editor.shape(bias)[:1])
        if groups == 1 and all(axis == Axis(1) and self.size(x, dim) == 1 for dim, axis in axes.items()):
            x, weight = (editor.reshaped(value, editor.shape(value)[:2]) for value in (x, weight))
            total = self.add("linear.default", x, editor.transposed(weight) if layer.is_transposed else weight, bias)
            result: Ref | None = editor.reshaped(total, [*editor.shape(total), *[1] * layer.rank])
        else:
            result = convolve(editor, Layer(node, x, weight, bias, groups), list(axes.values()))
        return result and self.plain(result, {dim: run for dim, run in runs.items() if dim not in early})

    def _touched(self, x: Ref, dim: int, axis: Axis) -> Ref:
        """For each channel and each tap, the sum along `dim` of the inputs that the tap touches."""
        add, device, inner = self.add, torch.device(self.editor.meta(x).device), [1] * (-1 - dim)
        first, step = axis.taps[0][0], axis.dilation if axis.taps[0] <= axis.taps[-1] else -axis.dilation
        inputs = add("arange.start_step", 0, self.size(x, dim) * axis.up, axis.up, device=device)
        offsets = add("arange.start_step", first, first + step * len(axis.taps), step, device=device)
        reached = add("sub.Tensor", inputs, add("unsqueeze.default", offsets, 1))
        within = add("mul.Tensor", add("ge.Scalar", reached, 0), add("lt.Scalar", reached, axis.size * axis.down))
        touches = add("mul.Tensor", within, add("eq.Scalar", add("remainder.Scalar", reached, axis.down), 0))
        touches = self.editor.reshaped(touches, [*self.editor.shape(touches), *inner])
        terms = add("where.ScalarOther", touches, add("unsqueeze.default", x, dim - 1), 0.0)
        return self._into_channels(add("sum.dim_IntList", terms, [dim]), dim, 1)

    def _into_channels(self, value: Ref, dim: int, channels: int) -> Ref:
        """With `dim` as the inner part of the dimension `channels`, which keeps groups together."""
        shape = list(self.editor.shape(value))
        order = list(range(len(shape)))
        order.insert(channels + 1, order.pop(dim))
        shape[channels], shape[dim] = shape[channels] * shape[dim], 1
        return self.add("reshape.default", self.editor.permuted(value, order), shape)
