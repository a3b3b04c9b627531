"""The ways to store a convolution's input for the tensor cores, and which of them are worth trying."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal

import torch

from burnish.compiler.lowering.spans import Fold, Span
from burnish.compiler.tiling import ALIGNMENT, power_of_two
from burnish.problem.sizes import typical

Precision = Literal["own", "fp16", "exact"]
"""The input's own dtype, or TF32; scaled fp16, which has TF32's digits at twice its speed; or three such products."""

SMALL = 2**18
"""Elements of an input for which packing is not worth its launch."""
MAX_EXACT_DEPTH = 400
"""The tensor cores truncate as they add, which shows in longer fp32 sums."""
MIN_WALKED = 2**17
"""Pixels. With fewer, programs that each take many rows cannot fill the card."""
MAX_PHASES = 16
MOST = 3
CLOSE = 1.3
"""A packing whose estimate is within this factor of the best is worth a race."""


@dataclass(frozen=True)
class Packing:
    """The input is padded and stored with its channels last. Without a packing, it is read where it lies."""

    blocks: tuple[int, ...]
    folds: tuple[Fold, ...]
    precision: Precision = "own"


@dataclass(frozen=True)
class Geometry:
    images: int
    groups: int
    channels: int  # in each group
    outputs: int  # likewise
    spans: tuple[Span, ...]
    dtype: torch.dtype
    ready: bool  # whether the input is in memory already, with its channels last

    def packed(self, packing: Packing) -> "Geometry":
        spans = (
            replace(s, block=block, fold=fold) for s, block, fold in zip(self.spans, packing.blocks, packing.folds)
        )
        return replace(self, spans=tuple(spans), dtype=self.dtype if packing.precision == "own" else torch.float16)

    @property
    def parts(self) -> tuple[int, ...]:
        """What makes up the channels of a packed pixel."""
        return (*(span.folded for span in self.spans), self.channels)

    @property
    def width(self) -> int:
        unit = ALIGNMENT // self.dtype.itemsize
        return math.ceil(math.prod(self.parts) / unit) * unit

    @property
    def phases(self) -> int:
        return math.prod(span.period for span in self.spans)

    @property
    def pixels(self) -> int:
        """Cells, in all the images of the example."""
        return typical(self.images * math.prod(span.cells for span in self.spans))

    @property
    def is_depthwise(self) -> bool:
        """Each channel by itself, which is no contraction."""
        return (self.groups > 1 and 1 in (self.channels, self.outputs)) or self.channels == self.outputs == 1

    def microseconds(self, exact: bool, walks: bool) -> float:
        """A rough estimate for a Hopper card: the packing pass, then the slowest of the main loop's three limits."""
        size, last = self.dtype.itemsize, self.spans[-1]
        cells = self.groups * self.pixels
        run = self.width * (last.row_taps if last.gap == 1 else 1)
        runs = self.width * math.prod(span.row_taps for span in self.spans) // run * (3 if exact else 1)
        step = min((64, 32, 16), key=lambda step: math.ceil(run * size / 2 / step) * (step + 12)) * 2 // size
        steps = runs * math.ceil(run / step)
        wide = max(self.phases * power_of_two(self.outputs) if self.outputs < 64 else self.phases * self.outputs, 16)
        tile = min(power_of_two(wide), 128)
        tiles = cells * math.ceil(wide / tile)
        products = tiles * steps * step * (tile + 32) * size / 7e8
        copies = (
            tiles * steps * max(step * size + 32, 96) * (1 / self.spans[-2].row_taps if walks else 1 + tile / 256) / 7e6
        )
        stored = typical(self.images * math.prod(span.rows for span in self.spans)) * self.groups * self.width * size
        passes = (2 if exact else 1) * (last.advance // last.block if last.fold == "window" else 1)  # one for each tap
        return stored * passes / 1.2e6 + max(products, copies) + tiles * tile / 4e6


@functools.cache
def packings(geometry: Geometry, tf32: bool) -> list[Packing | None]:
    """The forms worth trying, likeliest first. `tf32` says whether the reference rounds fp32 operands."""
    if geometry.is_depthwise:
        return [None]
    spans, fp32 = geometry.spans, geometry.dtype == torch.float32
    small = geometry.pixels * geometry.groups * geometry.channels * math.prod(span.advance for span in spans) <= SMALL
    if not fp32:
        found = _likeliest(geometry, "own")
    elif tf32:
        halves, own = _likeliest(geometry, "fp16"), _likeliest(geometry, "own")[:1]
        found = own + halves[:1] if small else halves + own
    else:
        depth = geometry.channels * math.prod(span.taps for span in spans)
        return [*(_likeliest(geometry, "exact") if depth <= MAX_EXACT_DEPTH else ()), None]
    pointwise = all(span.kernel == span.stride == 1 for span in spans)
    return [None, *found[:2]] if small or pointwise or geometry.ready else [*found]


def walking_packings(geometry: Geometry, tf32: bool) -> list[Packing | None]:
    """Those worth trying with a walk down the rows, in which each row of taps must be one row further on."""
    usual = packings(geometry, tf32)
    precision = next((packing.precision for packing in usual if packing), None)
    if precision is None or len(geometry.spans) < 2 or geometry.pixels < MIN_WALKED:
        return []
    found = _likeliest(geometry, precision, walks=True)
    plain = [packing for packing in found if max(packing.blocks) == 1]  # only these can take a pool with them
    return list(dict.fromkeys([*[None] * (geometry.ready and geometry.dtype.itemsize == 2), *found[:1], *plain]))


def _likeliest(geometry: Geometry, precision: Precision, walks: bool = False) -> list[Packing]:
    options = list(map(_options, geometry.spans))
    if walks:
        options[-2] = [
            (1, fold) for block, fold in options[-2] if block == 1 and replace(geometry.spans[-2], fold=fold).rolls
        ]
    costs = {}
    for chosen in itertools.product(*options):
        packing = Packing(tuple(block for block, _ in chosen), tuple(fold for _, fold in chosen), precision)
        packed = geometry.packed(packing)
        if packed.phases <= max(MAX_PHASES, geometry.phases):
            costs[packing] = packed.microseconds(precision == "exact", walks)
    ranked = sorted(costs, key=costs.__getitem__)
    by_blocks = {packing.blocks: packing for packing in reversed(ranked)}
    return [
        packing for packing in ranked if packing in by_blocks.values() and costs[packing] <= CLOSE * costs[ranked[0]]
    ][:MOST]


def _options(span: Span) -> list[tuple[int, Fold]]:
    found: list[tuple[int, Fold]] = []
    for block in (1, 2, 4, 8) if span.dilation == 1 and span.period == power_of_two(span.period) else (1,):
        joined = replace(span, block=block)
        if block == 1 or joined.cells >= 4:
            found.append((block, "none"))
            found += [(block, "cell")] * (joined.gap == 1 and 1 < joined.advance < joined.taps)
            found += [(block, "window")] * (joined.taps > 1)
    return found
