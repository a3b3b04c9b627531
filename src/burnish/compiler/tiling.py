"""How a contraction's axes are cut into tiles.

Usually each side of the tile is one axis. When a factor is read through overlapping windows, as a convolution's input
is, its side is a patch: a box of several axes, which the tensor memory accelerator can copy whole. The other side then
holds the channels, and any phases. The epilogue sees the phases back in their place, between the cells of the patch.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from burnish.compiler.ir.expr import Expr, Load, plain_load, rewrite
from burnish.compiler.ir.index import Axis, Index, as_piece, flatten, unflatten
from burnish.compiler.product import Product, digits_in

ALIGNMENT = 16
"""Of addresses and strides, in bytes, for the tensor memory accelerator."""
MAX_PATCH_RANK = 3


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@dataclass(frozen=True)
class Windows:
    cells: tuple[int, ...]  # along each axis of the pixels
    periods: tuple[int, ...]
    channels: int
    taps: tuple[int, ...]  # with `run`, the pieces that make up K
    run: int
    boxed: bool  # whether a run is contiguous and aligned, and the pixels a box
    rolling: int | None  # which of the taps moves as the second last axis of the pixels does

    def phase_box(self, apart: bool) -> tuple[int, ...]:
        """The phases that one tile holds. Those of the last axis always share one, so that its stores are whole."""
        *leading, last = self.periods
        return (*(1 if apart or period != power_of_two(period) else period for period in leading), power_of_two(last))


def windows_of(product: Product) -> Windows | None:
    """Of the right factor, if it has phases, or is a load that takes more than one stride along N or K."""
    cells, periods = tuple(p.cells for p in product.pixels), tuple(p.period for p in product.pixels)
    channels, found = product.m.extent // product.phases, _runs(product, cells)
    (*taps, run), rolling = found or ([product.k.extent], None)
    load = plain_load(product.right)
    strided = found and load and sum(product.n in atom.axes for atom, _ in load.offset.terms) > 1
    wanted = taps or strided or product.phases > 1 or product.estimate
    return Windows(cells, periods, channels, tuple(taps), run, bool(found), rolling) if wanted else None


def _runs(product: Product, cells: Sequence[int]) -> tuple[list[int], int | None] | None:
    """The pieces of K, of which the last is contiguous in memory; and `Windows.rolling`."""
    k, load = product.k, plain_load(product.right)
    if load is None or load.children or load.tensor.meta.dtype != product.dtype:
        return None
    pieces = [piece for piece in map(as_piece, digits_in(load)) if piece and piece.axis is k]
    joints = sorted({1, k.extent, *(piece.divisor * step for piece in pieces for step in (1, piece.extent))})
    if any(upper % lower for lower, upper in itertools.pairwise(joints)):
        return None
    depth = [Axis("k", upper // lower) for lower, upper in itertools.pairwise(joints)][::-1]
    pixels = [Axis("pixel", extent) for extent in cells]
    apart: Expr = rewrite(load, {k: _flat(depth), product.n: _flat(pixels)})
    assert isinstance(apart, Load)
    strides = dict(apart.offset.terms)
    if any(not isinstance(atom, Axis) and atom.axes & {*pixels, depth[-1]} for atom in strides):
        return None
    sizes, padded = [axis.extent for axis in depth], load is not product.right
    if strides.pop(depth.pop(), 0) != 1:
        return None
    while depth and not padded and strides.get(depth[-1]) == sizes[-1]:
        del strides[depth.pop()]
        sizes[-2:] = [sizes[-2] * sizes[-1]]
    steps = (apart.offset.constant, sizes[-1], *strides.values())
    aligned = not any(step * product.dtype.itemsize % ALIGNMENT for step in steps)
    if not aligned or any(strides.get(axis, 0) <= 0 for axis in pixels):
        return None
    places = [index for index in apart.indices for row in pixels[-2:-1] if row in index.axes]
    rolls = [
        any(dict(index.terms).get(tap) == dict(index.terms).get(pixels[-2], 0) for index in places) for tap in depth
    ]
    return sizes, rolls.index(True) if any(rolls) and len(places) == 1 else None


def _flat(axes: Sequence[Axis]) -> Index:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


@functools.cache
def patch(
    size: int, shape: tuple[int, ...], least: tuple[int, ...], period: float, reduced: tuple[bool, ...]
) -> tuple[int, ...]:
    """The box of `size` cells that wastes least at the edges. Long last sides, of `period` a cell, store best, and long
    `reduced` sides leave fewest partial results."""

    def cost(box: tuple[int, ...]) -> float:
        covered = math.prod(math.ceil(extent / block) * block for extent, block in zip(shape, box))
        partials = 2 / math.prod(block for block, along in zip(box, reduced) if along) if any(reduced) else 0
        return (
            covered
            * (1 + 3 / box[-1] / period + partials)
            * (1 if all(block >= run for block, run in zip(box, least)) else 2)
        )

    sides = ([2**power for power in range(9) if 2**power <= power_of_two(extent)] for extent in shape[:-1])
    boxes = ((*box, size // math.prod(box)) for box in itertools.product(*sides) if math.prod(box) <= size)
    return min((box for box in boxes if sum(block > 1 for block in box) <= MAX_PATCH_RANK), key=cost)


@dataclass(frozen=True)
class Strip:
    """One axis of the tile, as the main loop sees it."""

    axis: Axis
    block: int  # how much of it a tile covers
    reach: int  # and a program

    @property
    def tiles(self) -> int:
        return math.ceil(self.axis.extent / self.reach)

    @functools.cached_property
    def tile(self) -> Axis:
        return Axis(f"tile_{self.axis.name}", self.tiles)

    @property
    def first(self) -> Index:
        return self.tile.index * self.reach


@dataclass(frozen=True)
class Edge:
    """One axis of the result, as the epilogue sees it: a strip; or a strip of cells, and then one of their phases."""

    axis: Axis
    strips: tuple[Strip, ...]

    @property
    def block(self) -> int:
        return math.prod(strip.block for strip in self.strips)

    @property
    def tiles(self) -> int:
        return math.prod(strip.tiles for strip in self.strips)

    @property
    def swept(self) -> bool:
        return self.strips[0].reach > self.strips[0].block

    @property
    def contiguous(self) -> bool:
        return all(phases.block == phases.axis.extent for phases in self.strips[1:])


@dataclass(frozen=True)
class Tiling:
    sides: tuple[tuple[Strip, ...], tuple[Strip, ...]]
    edges: tuple[Edge, ...]
    taps: tuple[Axis, ...]
    run: Axis
    mapping: Mapping[Axis, Index]  # the product's own axes, where they are not among these
    at: tuple[Index, ...]  # the stage's indices, in the axes of the edges
    patch_side: int | None = None
    rolling: Axis | None = None  # see `Windows.rolling`

    @property
    def strips(self) -> tuple[Strip, ...]:
        return (*self.sides[0], *self.sides[1])

    @functools.cached_property
    def lanes(self) -> dict[int, Axis]:
        """For each side on which the tile covers several axes, one that runs through them all."""
        boxes = ([strip.block for strip in side if strip.block > 1] for side in self.sides)
        return {dim: Axis("mn"[dim], math.prod(box)) for dim, box in enumerate(boxes) if len(box) > 1}

    def along_lanes(self, dim: int) -> dict[Axis, Index]:
        """The axes of one of those sides, given its lane and the tile."""
        within = unflatten(self.lanes[dim].index, [strip.block for strip in self.sides[dim]])
        return {strip.axis: strip.first + index for strip, index in zip(self.sides[dim], within)}

    @classmethod
    def plain(cls, product: Product, m: int, n: int, sweep: int = 1) -> "Tiling":
        rows, columns = Strip(product.m, m, m), Strip(product.n, n, n * sweep)
        edges = (Edge(product.m, (rows,)), Edge(product.n, (columns,)))
        return cls(((rows,), (columns,)), edges, (), product.k, {}, product.at)

    @classmethod
    def windowed(
        cls, product: Product, windows: Windows, side: int, block: int, box: Sequence[int], phase_box: Sequence[int]
    ) -> "Tiling":
        """The patches of `box` are on `side`. The other takes `block` channels, for each phase in `phase_box`."""
        pixel_axis, other_axis = (product.n, product.m) if side else (product.m, product.n)
        channels = Strip(Axis("channel", windows.channels), block, block)
        edges = []
        for dim, (pixels, cells, phases) in enumerate(zip(product.pixels, box, phase_box)):
            axis = Axis(f"pixel_{dim}", pixels.axis.extent)
            apart = (
                Strip(Axis(f"cell_{dim}", pixels.cells), cells, cells),
                Strip(Axis(f"phase_{dim}", pixels.period), phases, phases),
            )
            edges.append(Edge(axis, apart if pixels.period > 1 else (Strip(axis, cells, cells),)))
        patches, weights = tuple(e.strips[0] for e in edges), (*(s for e in edges for s in e.strips[1:]), channels)
        taps, run = tuple(Axis(f"tap_{dim}", extent) for dim, extent in enumerate(windows.taps)), Axis("k", windows.run)
        mapping = {
            pixel_axis: _flat([strip.axis for strip in patches]),
            other_axis: _flat([strip.axis for strip in weights]),
            product.k: _flat([*taps, run]),
        }
        own = {pixels.axis: edge.axis.index for pixels, edge in zip(product.pixels, edges)}
        at = tuple(own.get(axis) or index.substituted(mapping) for axis, index in zip(product.stage.axes, product.at))
        channel_edge = Edge(channels.axis, (channels,))
        ordered = (channel_edge, *edges) if side or product.phases > 1 else (*edges, channel_edge)
        rolling = None if windows.rolling is None else taps[windows.rolling]
        return cls((weights, patches) if side else (patches, weights), ordered, taps, run, mapping, at, side, rolling)
