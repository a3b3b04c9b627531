"""The geometry of convolutions and pools: which inputs each output reads, and through which taps."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor
from burnish.graph.rewrites.layers import Layer

AVERAGE_POOLS = tuple(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3))
MAX_POOLS = tuple(name.replace("avg", "max") for name in AVERAGE_POOLS)


@dataclass(frozen=True)
class Axis:
    """Output `o`, of `size`, reads input `i` through tap `k` where `up * i == down * o + offset`, for each of `taps`.

    A convolution has `up == 1` and a transposed one `down == 1`. Inputs beyond the ends are zero.
    """

    size: int
    up: int = 1
    down: int = 1
    taps: tuple[tuple[int, int], ...] = ((0, 0),)  # pairs of an offset and `k`

    def spread(self, shifts: Sequence[int]) -> "Axis":
        """The sum of copies of itself, each shifted."""
        return replace(self, taps=tuple((offset + shift, k) for offset, k in self.taps for shift in shifts))

    def reduced(self) -> "Axis":
        """In lowest terms, without the taps that then never meet an input."""
        unit = math.gcd(self.up, self.down)
        taps = tuple((offset // unit, k) for offset, k in self.taps if offset % unit == 0)
        return Axis(self.size, self.up // unit, self.down // unit, taps)

    @property
    def offsets(self) -> list[int]:
        return sorted({offset for offset, _ in self.taps})

    @property
    def dilation(self) -> int:
        return math.gcd(*(offset - self.offsets[0] for offset in self.offsets)) or 1


def at(values: int | Sequence[int], dim: int) -> int:
    """An option's value for a dimension counted from the end. One value may stand for all."""
    return values if isinstance(values, int) else values[dim if len(values) > 1 else 0]


def axes_of(editor: Editor, layer: Layer) -> list[Axis]:
    named, axes = layer.node.named, []
    for dim in range(-layer.rank, 0):
        size, kernel = editor.shape(layer.node)[dim], editor.shape(layer.weight)[dim]
        stride, dilation, padding = at(named["stride"], dim), at(named["dilation"], dim), named["padding"]
        padding = dilation * (kernel - 1) // 2 * (padding == "same") if isinstance(padding, str) else at(padding, dim)
        sign, up, down = (-1, stride, 1) if layer.is_transposed else (1, 1, stride)
        axes.append(Axis(size, up, down, tuple((sign * (dilation * k - padding), k) for k in range(kernel))))
    return axes


def windows_of(editor: Editor, pool: Node) -> list[tuple[int, int]] | None:
    """The length and stride of a pool's windows in each dimension, if all are alike and lie within its input."""
    named, windows = pool.named, []
    for dim in range(-int(pool.op[-2]), 0):
        size, count = editor.shape(pool.args[0])[dim], editor.shape(pool)[dim]
        if "kernel_size" in named:
            length, stride = at(named["kernel_size"], dim), at(named["stride"] or named["kernel_size"], dim)
            if at(named["padding"], dim) or at(named.get("dilation", 1), dim) > 1:
                return None
        elif not count or size % count:
            return None
        else:
            length = stride = size // count
        if (count - 1) * stride + length > size:
            return None
        windows.append((length, stride))
    return windows


def convolve(editor: Editor, layer: Layer, axes: Sequence[Axis]) -> Ref | None:
    """One convolution with this geometry, in which the layer's taps that share an offset are summed.

    None if there is no such one, or if it would need taps of weight zero, which would turn infinities into NaN.
    """
    axes = [axis.reduced() for axis in axes]
    transposed = any(axis.up > 1 for axis in axes)
    for axis in axes:
        if not axis.taps or axis.offsets[-1] - axis.offsets[0] != axis.dilation * (len(axis.offsets) - 1):
            return None
        if transposed and axis.down > 1:
            return None
    x, weight, bias = replace(layer, weight=_summed(editor, layer, axes, transposed)).operands(editor)
    sizes, dilation = editor.shape(x)[-layer.rank :], [axis.dilation for axis in axes]
    if transposed:
        borders = [_transposed_border(axis, size) for axis, size in zip(axes, sizes)]
        if None in borders:
            return None
        padding, extra = ([border[side] for border in borders if border] for side in (0, 1))
        options = [axis.up for axis in axes], padding, extra, layer.groups, dilation
        result = editor.add(
            f"conv_transpose{layer.rank}d.{'input' if layer.rank > 1 else 'default'}", x, weight, bias, *options
        )
        for dim, axis, cut in zip(range(-layer.rank, 0), axes, padding):
            result = editor.sliced(result, dim, axis.offsets[-1] - cut, axis.size)
        return result
    padding, uneven = [], list[int]()
    for axis, size in zip(axes, sizes):
        before, after = -axis.offsets[0], axis.down * (axis.size - 1) + axis.offsets[-1] + 1 - size
        if min(before, after, before + after) <= -size:
            return None
        even = before >= 0 and 0 <= before - after < axis.down
        padding.append(before if even else max(min(before, after), 0))
        uneven = ([0, 0] if even else [before - padding[-1], after - padding[-1]]) + uneven
    x = editor.add("constant_pad_nd.default", x, uneven) if any(uneven) else x
    strides = [axis.down for axis in axes]
    return editor.add(f"conv{layer.rank}d.default", x, weight, bias, strides, padding, dilation, layer.groups)


def _transposed_border(axis: Axis, inputs: int) -> tuple[int, int] | None:
    """The padding and output padding of the shortest result that holds the wanted one."""
    first, last = axis.offsets[0], axis.offsets[-1]
    missing = axis.size - ((inputs - 1) * axis.up + 1 - first)  # at the end, with no padding
    padding = min(last, axis.up - 1 - missing)
    return (padding, max(missing + padding, 0)) if padding >= 0 else None


def _summed(editor: Editor, layer: Layer, axes: Sequence[Axis], transposed: bool) -> Ref:
    weight = editor.wide(layer.weight)
    for dim, axis in enumerate(axes, 2):
        sources = [[k for at, k in axis.taps if at == offset] for offset in axis.offsets[:: -1 if transposed else 1]]
        if sources != [[k] for k in range(editor.shape(weight)[dim])]:
            parts = ([editor.sliced(weight, dim, k, 1) for k in taps] for taps in sources)
            sums = [functools.reduce(functools.partial(editor.add, "add.Tensor"), part) for part in parts]
            weight = editor.add("cat.default", sums, dim)
    if transposed != layer.is_transposed:  # inputs and outputs change places, within each group
        _, inner, *kernel = editor.shape(weight)
        weight = editor.add("transpose.int", editor.reshaped(weight, [layer.groups, -1, inner, *kernel]), 1, 2)
        weight = editor.reshaped(weight, [layer.groups * inner, -1, *kernel])
    if editor.meta(weight).empty().is_contiguous():  # the result follows the weight's layout
        return weight
    return editor.add("clone.default", weight, memory_format=torch.contiguous_format)
