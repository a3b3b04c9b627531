"""The rule for convolutions, each of which is a contraction over taps and channels.

The input is gathered where it lies, or first packed: padded, with its channels last, and with whatever comes before the
convolution fused into that pass. A row of taps is then one contiguous run, and a tile of pixels one box for TMA. When
channels are few, the taps of the leading dimensions are folded into them, so that runs are long enough.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.compiler.ir.expr import FLOAT, Expr, Tensor, inside, op
from burnish.compiler.ir.index import Index, flatten, unflatten
from burnish.compiler.lowering.context import Lowering, Packing, Unsupported, rule
from burnish.compiler.lowering.movement import At, padded
from burnish.compiler.lowering.products import contract
from burnish.compiler.lowering.reducing import per_dim
from burnish.compiler.tiling import ALIGNMENT, power_of_two
from burnish.graph.graph import Graph, Node
from burnish.problem.tensors import Meta

FEW_CHANNELS = 8
SMALL = 2**18
"""Elements of an input for which packing is not worth its launch."""
MAX_EXACT_DEPTH = 256
"""The tensor cores truncate as they add, which shows in longer fp32 sums."""


@dataclass(frozen=True)
class Span:
    """A convolution along one dimension."""

    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int

    @property
    def inputs(self) -> int:
        """Those that it reads, padding included."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def position(self, output: Index, tap: Index) -> Index:
        return output * self.stride + tap * self.dilation


@dataclass(frozen=True)
class Layer:
    x: Tensor
    spans: Sequence[Span]
    groups: int
    outputs: int  # in each group
    weight: Callable[[Index, Index, Index, At], Expr]  # of a group, an output, a channel and the taps

    @property
    def channels(self) -> int:
        return self.x.shape[1] // self.groups

    def input(self, image: Index, group: Index, channel: Index, positions: Sequence[Index]) -> Expr:
        moved = (position - span.padding for position, span in zip(positions, self.spans))
        return padded(self.x, (image, group * self.channels + channel, *moved), 0.0)


Factors = Callable[[Index, Index, Index, At, Index], tuple[Expr, Expr]]
"""The weight and the input, given an image, a group, an output, a pixel and a place along K."""


def packings(node: Node, graph: Graph, tf32: bool) -> list[Packing | None]:
    """The forms worth trying for a convolution, likeliest first."""
    x, weight = (graph.metas[ref.name] for ref in node.args[:2])
    groups = node.named["groups"]
    channels, depth = x.shape[1] // groups, weight.numel // weight.shape[0]
    if groups > 1 and (channels == 1 or weight.shape[0] == groups):  # each channel by itself, which is no contraction
        return [None]
    found: list[Packing | None] = []
    if x.dtype != FLOAT or tf32:
        found += [Packing(0), *[Packing(1)] * (channels <= FEW_CHANNELS)]
    if x.dtype == FLOAT and depth <= MAX_EXACT_DEPTH and (channels <= FEW_CHANNELS or not tf32):
        found.append(Packing(exact=True))  # with so few channels, cuDNN may not use TF32 even where it is allowed
    pointwise = math.prod(weight.shape[2:]) == 1
    return [None, *found] if x.numel <= SMALL or pointwise or not found else found


@rule("convolution")
def _convolution(
    lowering: Lowering, out: Meta, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    stride, padding, dilation = (per_dim(values, len(x.shape) - 2) for values in options[:3])
    transposed, _, groups = options[3:]
    spans = [Span(*numbers) for numbers in zip(out.shape[2:], weight.shape[2:], stride, dilation, padding)]
    outputs = out.shape[1] // groups
    if not transposed:
        layer = Layer(x, spans, groups, outputs, lambda g, o, c, taps: weight[(g * outputs + o, c, *taps)])
        result = _contraction(lowering, out, layer, lambda g, o: bias and bias[(g * outputs + o,)])
        return lowering.define(out, lambda at: result[(at[0], at[1] // outputs, at[1] % outputs, *at[2:])])

    # Outputs that are equal modulo the stride form a phase, and each phase is a plain convolution with its own taps.
    if any(span.taps % span.stride or (span.stride > 1 and span.dilation > 1) for span in spans):
        raise Unsupported("a transposed convolution whose phases have different numbers of taps")
    crops = [span.padding if span.stride > 1 else 0 for span in spans]
    phased = [
        Span(
            math.ceil((span.outputs + crop) / span.stride),
            taps,
            1,
            span.dilation,
            span.dilation * (taps - 1) - span.padding + crop,
        )
        for span, crop, taps in ((span, crop, span.taps // span.stride) for span, crop in zip(spans, crops))
    ]
    channels, phases = x.shape[1] // groups, math.prod(stride)

    def phase_weight(group: Index, output: Index, channel: Index, taps: At) -> Expr:
        own, *phase = unflatten(output, (outputs, *stride))
        at = ((tap * -1 + (span.taps - 1)) * step + r for tap, span, step, r in zip(taps, phased, stride, phase))
        return weight[(group * channels + channel, own, *at)]

    layer = Layer(x, phased, groups, outputs * phases, phase_weight)
    result = _contraction(lowering, out, layer, lambda g, o: bias and bias[(g * outputs + o // phases,)])

    def interleaved(at: At) -> Expr:
        shifted = [index + crop for index, crop in zip(at[2:], crops)]
        output = flatten((at[1] % outputs, *(index % step for index, step in zip(shifted, stride))), (outputs, *stride))
        return result[(at[0], at[1] // outputs, output, *(index // step for index, step in zip(shifted, stride)))]

    return lowering.define(out, interleaved)


def _contraction(lowering: Lowering, out: Meta, layer: Layer, bias: Callable[[Index, Index], Expr | None]) -> Tensor:
    """The result, as [image, group, output, pixel…]."""
    packing = lowering.packing
    depth, factors = _packed(lowering, layer, packing) if packing else _gathered(layer)

    def value(at: At) -> Expr:
        image, group, output = at[:3]
        tf32 = lowering.tf32_convolutions or packing is not None
        total = contract(out, depth, tf32, lambda k: factors(image, group, output, at[3:], k))
        return total + (bias(group, output) or 0)

    shape = (out.shape[0], layer.groups, layer.outputs, *(span.outputs for span in layer.spans))
    return lowering.define(Meta.dense(shape, out.dtype), value)


def _gathered(layer: Layer) -> tuple[int, Factors]:
    sizes = (*(span.taps for span in layer.spans), layer.channels)

    def factors(image: Index, group: Index, output: Index, pixel: At, k: Index) -> tuple[Expr, Expr]:
        *taps, channel = unflatten(k, sizes)
        positions = [span.position(index, tap) for span, index, tap in zip(layer.spans, pixel, taps)]
        return layer.weight(group, output, channel, tuple(taps)), layer.input(image, group, channel, positions)

    return math.prod(sizes), factors


def _packed(lowering: Lowering, layer: Layer, packing: Packing) -> tuple[int, Factors]:
    spans, dtype = layer.spans, layer.x.meta.dtype
    copies, unit = 3 if packing.exact else 1, ALIGNMENT // dtype.itemsize

    def layout(folded: int) -> tuple[tuple[int, ...], int, list[int], list[int]]:
        """What makes up a packed channel, how many there are, the packed image's sides, and the taps that remain."""
        parts = (copies, *(span.taps for span in spans[:folded]), layer.channels)
        sides = [span.outputs if dim < folded else span.inputs for dim, span in enumerate(spans)]
        return parts, math.ceil(math.prod(parts) / unit) * unit, sides, [span.taps for span in spans[folded:]]

    def traffic(folded: int) -> float:
        """The packed image goes to memory and back. Its windows come from the L2 cache, about 2.5 times as fast."""
        _, width, sides, taps = layout(folded)
        run = width * (taps[-1] if taps and spans[-1].dilation == 1 else 1)
        fetched = math.prod(taps) * width / run * max(power_of_two(run) if run < 64 else run, 16)
        return 2 * math.prod(sides) * width + math.prod(span.outputs for span in spans) * fetched / 2.5

    folded = sorted(range(len(spans) + 1), key=traffic)[packing.rank]
    parts, width, sides, taps = layout(folded)

    def filled(channel: Index, second_high: int, value: Callable[[At, Index], Expr]) -> Expr:
        copy, *own_taps, own = unflatten(channel, parts)
        element = value(tuple(own_taps), own)
        return op(
            "where",
            inside(channel, math.prod(parts)),
            _part(element, copy, second_high) if packing.exact else element,
            0.0,
        )

    def image(at: At) -> Expr:
        def value(own_taps: At, channel: Index) -> Expr:
            moved = [span.position(index, tap) for span, index, tap in zip(spans, at[2:], own_taps)]
            return layer.input(at[0], at[1], channel, [*moved, *at[2 + folded : -1]])

        return filled(at[-1], 2, value)

    def filters(at: At) -> Expr:
        return filled(at[-1], 1, lambda own_taps, channel: layer.weight(at[0], at[1], channel, (*own_taps, *at[2:-1])))

    pixels = lowering.pin("pixels", Meta.dense((layer.x.shape[0], layer.groups, *sides, width), dtype), image)
    weights = lowering.pin("filters", Meta.dense((layer.groups, layer.outputs, *taps, width), dtype), filters)

    def factors(image: Index, group: Index, output: Index, pixel: At, k: Index) -> tuple[Expr, Expr]:
        *rest, channel = unflatten(k, (*taps, width))
        moved = [span.position(index, tap) for span, index, tap in zip(spans[folded:], pixel[folded:], rest)]
        return weights[(group, output, *rest, channel)], pixels[(image, group, *pixel[:folded], *moved, channel)]

    return math.prod(taps) * width, factors


def _part(value: Expr, copy: Index, second_high: int) -> Expr:
    """x w = high high + low high + high low. An infinity goes into the first product alone, where it cannot meet a
    zero or a low part of the other sign."""
    high = op("to_tf32", value)
    rest = op("where", inside(copy - second_high, 1), high, value - high)
    return op("where", inside(copy, 1), value, op("where", op("lt", op("abs", high), math.inf), rest, 0.0))
