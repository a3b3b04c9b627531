"""Moving a sum, a mean or an average pool in front of the linear map that feeds it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import CONVOLUTIONS, TRANSPOSED, Editor

_POOLS = {f"{kind}avg_pool{rank}d": rank for kind in ("", "adaptive_") for rank in (1, 2, 3)}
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
    if node.op not in ("sum", "mean", *_POOLS):
        return {}
    shape, named = editor.meta(node.args[0]).shape, node.named
    if node.op in ("sum", "mean"):
        runs = {dim % len(shape) - len(shape): shape[dim] for dim in named.get("dim") or range(len(shape)) if shape}
    else:
        dims, out = range(-_POOLS[node.op], 0), editor.meta(Ref(node.outputs[0])).shape
        runs = {dim: shape[dim] // out[dim] for dim in dims}
        windows = [
            _at(named[key] or named["kernel_size"], dim)
            for key in ("kernel_size", "stride")
            if key in named
            for dim in dims
        ]
        tiled = all(shape[dim] % out[dim] == 0 for dim in dims) and windows in ([], 2 * list(runs.values()))
        if not tiled or any(_at(named.get("padding", 0), dim) for dim in dims) or named.get("divisor_override"):
            return {}
    return {dim: run for dim, run in runs.items() if run > 1}


def _at(values: int | Sequence[int], dim: int) -> int:
    return values if isinstance(values, int) else values[dim if len(values) > 1 else 0]


class _Sums:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.add = editor, editor.add

    def size(self, value: Any, dim: int) -> int:
        shape = self.editor.meta(value).shape if isinstance(value, Ref) else ()
        return shape[dim] if -dim <= len(shape) else 1

    def wide(self, value: Any) -> Any:
        return self.editor.wide(value) if isinstance(value, Ref) else value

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
        node = self.editor.private(value, ("add", "sub", "mul", "div", *_RESHAPES, *_LAYERS))
        if node is None or any(self.size(value, dim) == 1 for dim in runs):
            return None
        if node.op in _RESHAPES:
            return self._reshaped(node, runs)
        if node.op in _LAYERS:
            return self._convolution(node, runs) if "conv" in node.op else self._product(node, runs)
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
        x, weight, bias = (*node.named.values(), None)[:3]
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
        """Over the whole image, each tap meets the sum of the inputs that it ever touches."""
        named, transposed = node.named, node.op in TRANSPOSED
        x, weight, bias = list(named.values())[:3]
        out, kernel = self.editor.meta(Ref(node.outputs[0])), self.editor.meta(weight).shape
        spatial = range(2 - len(kernel), 0)
        whole = all(runs.get(dim, 1) == out.shape[dim] for dim in spatial)
        if not whole or named["groups"] > 1 or isinstance(named["padding"], str) or len(out.shape) != len(kernel):
            return None
        x, device = self.wide(x), torch.device(out.device)
        for dim in reversed(spatial):  # each turn sums the last dimension, and puts its taps after the channels
            stride, padding, dilation = (_at(named[key], dim) for key in ("stride", "padding", "dilation"))
            inputs = self.add("unsqueeze.default", self.add("arange.default", self.size(x, -1), device=device), 1)
            taps = self.add("arange.start_step", -padding, kernel[dim] * dilation - padding, dilation, device=device)
            if transposed:
                reached, step = self.add("add.Tensor", taps, self.add("mul.Tensor", inputs, stride)), 1
            else:
                reached, step = self.add("sub.Tensor", inputs, taps), stride
            within = self.add(
                "mul.Tensor", self.add("ge.Scalar", reached, 0), self.add("lt.Scalar", reached, out.shape[dim] * step)
            )
            touches = self.add(
                "mul.Tensor", within, self.add("eq.Scalar", self.add("remainder.Scalar", reached, step), 0)
            )
            terms = self.add(
                "where.ScalarOther", self.add("t.default", touches), self.add("unsqueeze.default", x, -2), 0.0
            )
            x = self.add(
                "permute.default", self.add("sum.dim_IntList", terms, [-1]), [0, 1, -1, *range(2, len(kernel) - 1)]
            )
        weight = self.add("transpose.int", self.wide(weight), 0, 1) if transposed else self.wide(weight)
        total = self.add(
            "linear.default",
            *(self.add("reshape.default", value, [self.editor.meta(value).shape[0], -1]) for value in (x, weight)),
        )
        if bias:
            total = self.add("add.Tensor", total, self.plain(bias, {-2: math.prod(out.shape[2:])}))
        total = self.add("reshape.default", total, [*out.shape[:2], *[1] * len(spatial)])
        return self.plain(total, {dim: run for dim, run in runs.items() if dim not in spatial})
