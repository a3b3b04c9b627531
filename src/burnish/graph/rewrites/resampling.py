"""Merging a convolution with the average pool after it, or with the upsampling before it."""

import math
from dataclasses import replace

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor
from burnish.graph.rewrites.layers import Layer, folded, times
from burnish.graph.rewrites.taps import AVERAGE_POOLS, Axis, axes_of, convolve, windows_of


def pool_into_convolution(editor: Editor, node: Node) -> Ref | None:
    """The mean of neighbouring outputs of a convolution is one convolution, by the mean of shifted copies of its taps.
    With one tap, the pool goes first instead.

    Windows that hang over the edge hold fewer outputs than the rest, so no one set of weights serves a padded pool.
    """
    windows = windows_of(editor, node) if node.op in AVERAGE_POOLS else None
    layer = folded(editor, editor.private(node.args[0])) if windows else None
    if not (windows and layer) or layer.rank < len(windows):
        return None
    windows = [(1, 1)] * (layer.rank - len(windows)) + windows
    before = axes_of(editor, layer)
    if all(length in (1, axis.size) for axis, (length, _) in zip(before, windows)):  # sum_before_product saves more
        return None
    if _is_pointwise(editor, layer, before) and not node.named.get("divisor_override"):
        pooled = editor.again(node, layer.x, *node.args[1:], **node.kwargs)
        sizes = editor.shape(node)[-layer.rank :]
        return convolve(editor, replace(layer, x=pooled), [replace(axis, size=n) for axis, n in zip(before, sizes)])
    after = [
        replace(axis.spread(range(0, axis.down * length, axis.down)), size=size, down=axis.down * stride)
        for axis, (length, stride), size in zip(before, windows, editor.shape(node)[-layer.rank :])
    ]
    count = math.prod(length for length, _ in windows)
    divisor = node.named.get("divisor_override") or count
    bias = layer.bias and times(editor, editor.wide(layer.bias), count / divisor)
    layer = replace(layer, weight=times(editor, editor.wide(layer.weight), 1 / divisor), bias=bias)
    return _unless_dearer(editor, layer, before, after)


def _is_pointwise(editor: Editor, layer: Layer, axes: list[Axis]) -> bool:
    sizes = editor.shape(layer.x)[-layer.rank :]
    return all((axis.size, axis.up, axis.down, list(axis.offsets)) == (n, 1, 1, [0]) for axis, n in zip(axes, sizes))


def upsample_into_convolution(editor: Editor, node: Node) -> Ref | None:
    """After nearest upsampling, the taps that meet copies of one pixel can be summed: a transposed convolution."""
    layer = folded(editor, node) if node.op.startswith("conv") else None
    if layer is None:
        return None
    x = layer.x
    while (step := editor.producer(x)) and _repeats_pixels(editor, step, layer.rank):
        x = step.args[0]
    if editor.shape(x) == editor.shape(layer.x):
        return None
    before, after = axes_of(editor, layer), []
    for dim, axis in enumerate(before, -layer.rank):
        factor = editor.shape(layer.x)[dim] // editor.shape(x)[dim]
        after.append(replace(axis.spread(range(0, -axis.up * factor, -axis.up)), up=axis.up * factor))
    return _unless_dearer(editor, replace(layer, x=x), before, after)


def _repeats_pixels(editor: Editor, node: Node, rank: int) -> bool:
    """Whether it repeats each element a whole number of times, along the last `rank` dimensions only."""
    if not (node.op.lstrip("_").startswith("upsample_nearest") or node.target.endswith("repeat_interleave.self_int")):
        return False
    small, large, named = editor.shape(node.args[0]), editor.shape(node), node.named
    scales = named.get("scale_factors") or [scale for key, scale in named.items() if key.startswith("scales")]
    return (
        len(small) == len(large)
        and small[:-rank] == large[:-rank]
        and all(before and after % before == 0 for before, after in zip(small, large))
        and all(scale in (None, after // before) for scale, before, after in zip(scales, small[2:], large[2:]))
    )


def _unless_dearer(editor: Editor, layer: Layer, before: list[Axis], after: list[Axis]) -> Ref | None:
    def work(axes: list[Axis]) -> float:
        return math.prod(axis.size * len(axis.offsets) / axis.up for axis in map(Axis.reduced, axes))

    return convolve(editor, layer, after) if work(after) <= work(before) else None
