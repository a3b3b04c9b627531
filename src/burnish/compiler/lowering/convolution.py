"""The rule for convolutions, each of which is a contraction over taps and channels.

The input is gathered where it lies, or first packed: padded, with its channels last, and with whatever comes before the
convolution fused into that pass. A row of taps is then one contiguous run, and a tile of pixels one box for TMA.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish.compiler.ir.expr import FLOAT, Const, Expr, Reduce, Tensor, cast, const, estimated, inside, op, rounded
from burnish.compiler.ir.index import Axis, Index, flatten, unflatten
from burnish.compiler.lowering.context import Lowering, rule
from burnish.compiler.lowering.movement import At, padded
from burnish.compiler.lowering.packings import Geometry, Packing
from burnish.compiler.lowering.pooling import per_dim
from burnish.compiler.lowering.products import term
from burnish.compiler.lowering.reducing import reduce_over
from burnish.compiler.lowering.spans import Span
from burnish.compiler.product import LOW_SCALE
from burnish.problem.tensors import Meta

SAMPLES, SAMPLE_RUN = 8192, 32
"""Elements of each image from which its scale is taken, and how many of them are neighbours."""
HEADROOM = 32.0
"""With fp16's own factor of two, how far an element may exceed the largest sample."""


@dataclass(frozen=True)
class Place:
    """One element of the result."""

    image: Index
    group: Index
    output: Index
    cells: At
    phases: At


@dataclass(frozen=True)
class Layer:
    x: Tensor
    kernel: Tensor
    geometry: Geometry

    def place(self, at: At) -> Place:
        outputs, pixel = self.geometry.outputs, list(zip(at[2:], self.geometry.spans))
        cells, phases = zip(*((index // span.period, index % span.period) for index, span in pixel))
        return Place(at[0], at[1] // outputs, at[1] % outputs, cells, phases)

    def element(self, group: Index, output: Index, channel: Index, at: Sequence[Index]) -> Expr:
        """Of the kernel."""
        shape = self.geometry
        if shape.spans[0].transposed:
            return self.kernel[(group * shape.channels + channel, output, *at)]
        return self.kernel[(group * shape.outputs + output, channel, *at)]

    def weight(self, group: Index, output: Index, channel: Index, phases: At, taps: At) -> tuple[Expr, Expr]:
        """The weight, and whether the phases use these taps."""
        at, used = zip(*(span.source(phase, tap) for span, phase, tap in zip(self.geometry.spans, phases, taps)))
        return self.element(group, output, channel, at), functools.reduce(Expr.__and__, used)

    def input(self, image: Index, group: Index, channel: Index, positions: Sequence[Index]) -> Expr:
        return padded(self.x, (image, group * self.geometry.channels + channel, *positions), 0.0)

    def factors(self, place: Place, channel: Index, taps: At) -> tuple[Expr, Expr, Expr]:
        """The weight, the input, and whether their product is a term of the sum."""
        weight, used = self.weight(place.group, place.output, channel, place.phases, taps)
        positions = [span.position(cell, tap) for span, cell, tap in zip(self.geometry.spans, place.cells, taps)]
        return weight, self.input(place.image, place.group, channel, positions), used


Term = Callable[[Place, Index], Expr]
"""Given a place along K."""


@rule("convolution")
def _convolution(
    lowering: Lowering, out: Meta, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    stride, padding, dilation = (per_dim(values, len(x.shape) - 2) for values in options[:3])
    transposed, _, groups = options[3:]
    sizes = zip(out.shape[2:], weight.shape[2:], stride, dilation, padding)
    spans = tuple(Span(*numbers, transposed) for numbers in sizes)
    ready = x.meta.strides[1] == 1 and all(stage.target is not x for stage in lowering.stages)
    geometry = Geometry(x.shape[0], groups, x.shape[1] // groups, out.shape[1] // groups, spans, x.meta.dtype, ready)
    lowering.convolutions.append(geometry)
    packing = lowering.packing
    if geometry.is_depthwise and not transposed and x.meta.strides[1] == 1 and groups > 1:  # threads run along channels
        weight = lowering.pin("filters", weight.meta.in_order([*range(1, len(x.shape)), 0]), weight.__getitem__, False)
    layer = Layer(x, weight, geometry.packed(packing) if packing else geometry)
    depth, summand = _packed(lowering, layer, packing) if packing else _gathered(layer, out, lowering.tf32_convolutions)

    def value(at: At) -> Expr:
        k = Axis("k", depth)
        return Reduce("sum", (k,), (summand(layer.place(at), k.index),), 0) + (bias[at[1:2]] if bias else 0)

    return lowering.define(out, value)


def _gathered(layer: Layer, out: Meta, tf32: bool) -> tuple[int, Term]:
    sizes = (*(span.taps for span in layer.geometry.spans), layer.geometry.channels)

    def summand(place: Place, k: Index) -> Expr:
        *taps, channel = unflatten(k, sizes)
        weight, x, used = layer.factors(place, channel, tuple(taps))
        exact = op("where", used, weight * x, 0.0)
        if layer.geometry.is_depthwise:
            return exact
        fast = term(out, tf32, op("where", used, weight, 0.0), x)
        return fast if isinstance(used, Const) else estimated(fast, exact, used)

    return math.prod(sizes), summand


def _packed(lowering: Lowering, layer: Layer, packing: Packing) -> tuple[int, Term]:
    shape, spans = layer.geometry, layer.geometry.spans
    scales = _Scales(lowering, layer, packing.precision == "exact") if packing.precision != "own" else None
    periods, exact = [span.period for span in spans], packing.precision == "exact"
    depths = (3 if exact else 1, *(span.row_taps for span in spans), shape.width)

    def image(at: At) -> Expr:
        number, group, plane, *rows, wide = at
        *parts, channel = unflatten(wide, shape.parts)
        positions = [span.packed_position(row, part) for span, row, part in zip(spans, rows, parts)]
        value = op("where", inside(wide, math.prod(shape.parts)), layer.input(number, group, channel, positions), 0.0)
        return scales.input(value, number, plane) if scales else value

    def taps_of(k: Index) -> tuple[Index, At, Expr]:
        """The channel and the taps, and whether there are any or it is padding."""
        _, *rows, wide = unflatten(k, depths)
        *parts, channel = unflatten(wide, shape.parts)
        taps = tuple(row * span.folded + part for span, row, part in zip(spans, rows, parts))
        return channel, taps, inside(wide, math.prod(shape.parts))

    def filters(at: At) -> Expr:
        group, phase, output, k = at
        channel, taps, real = taps_of(k)
        weight, used = layer.weight(group, output, channel, unflatten(phase, periods), taps)
        value = op("where", real & used, weight, 0.0)
        return scales.weight(value, group, output, unflatten(k, depths)[0]) if scales else value

    sides = (shape.images, shape.groups, 1 + exact, *(span.rows for span in spans), shape.width)
    pixels = lowering.pin("pixels", Meta.dense(sides, shape.dtype), image)
    sides = (shape.groups, shape.phases, shape.outputs, math.prod(depths))
    weights = lowering.pin("filters", Meta.dense(sides, shape.dtype), filters)

    def summand(place: Place, k: Index) -> Expr:
        copy, *row_taps, wide = unflatten(k, depths)
        rows = [span.row(cell, tap) for span, cell, tap in zip(spans, place.cells, row_taps)]
        left = weights[(place.group, flatten(place.phases, periods), place.output, k)]
        fast = term(pixels.meta, True, left, pixels[(place.image, place.group, (copy + 1) // 2, *rows, wide)])
        channel, taps, real = taps_of(k)
        weight, x, used = layer.factors(place, channel, taps)
        truth = op("where", used & real & inside(copy, 1), weight * x, 0.0)
        if scales:
            return estimated(fast, truth, used, *scales.undoing(place, math.prod(depths)))
        return fast if isinstance(used, Const) else estimated(fast, truth, used)

    return math.prod(depths), summand


class _Scales:
    """Powers of two that bring fp32 operands into fp16's range: one for each image, and one for each filter.

    An image's is taken from a sample. An element that overflows leaves an infinity in its tile, and elements that
    underflow matter only to results below a floor. Either way the tile is redone in fp32.

    With `exact`, x w = low high + high low + high high, added in that order, since small terms truncate least.
    """

    def __init__(self, lowering: Lowering, layer: Layer, exact: bool) -> None:
        self.exact = exact
        images, *sides = layer.x.shape
        shape, size = layer.geometry, math.prod(sides)
        runs = min(SAMPLES, size) // SAMPLE_RUN
        window = (runs, SAMPLE_RUN) if size > 2 * SAMPLES else (1, size)
        step = (size // window[0] - 1) | 1  # odd, so that it visits all columns

        def sample(at: At, within: At) -> tuple[Expr]:
            value = op("abs", layer.x[(*at, *unflatten(within[0] * step + within[1], sides))])
            return (op("where", op("lt", value, math.inf), value, 0.0),)

        def over_filters(kind: str, value: Callable[[Expr, At], Expr]) -> Tensor:
            def state(at: At, within: At) -> tuple[Expr]:
                return (value(op("abs", layer.element(at[0], at[1], within[0], within[1:])), at),)

            taps = (shape.channels, *layer.kernel.shape[2:])
            return reduce_over(lowering, kind, (shape.groups, shape.outputs), taps, state)[0]

        def inexact(size: Expr, at: At) -> Expr:
            return cast(op("gt", size, 0.0) & op("lt", size * self._of_filter(*at), 2.0**-3), FLOAT)

        (self.largest_input,) = reduce_over(lowering, "max", (images,), window, sample)
        self.largest_weight = over_filters("max", lambda size, _: size)
        self.inexact_weights = over_filters("sum", inexact) if exact else None

    def _of_image(self, image: Index) -> Expr:
        largest = self.largest_input[(image,)]
        return op("float16_scale", op("where", op("eq", largest, 0.0), 1.0, largest) * HEADROOM)

    def _of_filter(self, group: Index, output: Index) -> Expr:
        return op("float16_scale", self.largest_weight[(group, output)])

    def input(self, value: Expr, image: Index, plane: Index) -> Expr:
        scaled = op("never_flushed", value, self._of_image(image))
        low = (scaled - rounded(scaled, torch.float16)) * LOW_SCALE
        return op("where", inside(plane, 1), low, scaled) if self.exact else scaled

    def weight(self, value: Expr, group: Index, output: Index, copy: Index) -> Expr:
        scaled = op("never_flushed", value, self._of_filter(group, output))
        high = rounded(scaled, torch.float16)
        small = op("where", inside(copy, 1), high * (1 / LOW_SCALE), scaled - high)
        return op("where", inside(copy, 2), small, scaled) if self.exact else scaled

    def undoing(self, place: Place, depth: int) -> tuple[Expr, Expr]:
        """The factor that undoes the scales, and the floor. An element that underflows is off by 2^-24 at most, and
        meets a factor below 2^15."""
        at = (place.group, place.output)
        floor: Expr = const(8 * math.sqrt(depth), FLOAT)
        if self.inexact_weights:
            floor += 2**11 * op("sqrt", self.inexact_weights[at])
        return op("exact_inverse", self._of_image(place.image)) * op("exact_inverse", self._of_filter(*at)), floor
