"""How a contraction's axes are cut into tiles.

Usually each side of the tile is one axis. When a factor is read through overlapping windows, as a convolution's input
is, its side is a patch: a box of several axes, which the tensor memory accelerator can copy whole.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from burnish.compiler.ir.expr import Const, Load, in_bounds
from burnish.compiler.ir.index import Axis, Index, as_piece, missing_pieces, weighted
from burnish.compiler.product import Product

ALIGNMENT = 16
"""Of addresses and strides, in bytes, for the tensor memory accelerator."""
MAX_PATCH_RANK = 3


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@dataclass(frozen=True)
class Windows:
    shape: tuple[int, ...]  # of the pixels: the pieces that make up N
    run: int  # how much of K is contiguous. The rest counts the taps.


def windows_of(product: Product) -> Windows | None:
    """Of the right factor, if it is a plain load that takes more than one stride to describe along N or K."""
    load = product.right
    if not isinstance(load, Load) or load.children or not isinstance(in_bounds(load), Const):
        return None
    strides = {as_piece(atom): stride for atom, stride in load.offset.terms}
    pieces = sorted((piece for piece in strides if piece), key=lambda piece: -piece.divisor)
    pixels, depth = ([piece for piece in pieces if piece.axis is axis] for axis in (product.n, product.k))
    whole = missing_pieces(product.n, pixels) == [] and missing_pieces(product.k, depth) == []
    if None in strides or not whole or strides[depth[-1]] != 1 or len(pixels) == len(depth) == 1:
        return None
    steps = [load.offset.constant, depth[-1].extent, *(step for piece, step in strides.items() if piece != depth[-1])]
    if load.tensor.meta.dtype != product.dtype or any(s < 0 or s * product.dtype.itemsize % ALIGNMENT for s in steps):
        return None
    # Where memory allows axes to merge, an epilogue may still want them apart.
    joints = {math.prod(product.pixels[dim:]) for dim in range(len(product.pixels) + 1)}
    apart = joints.issuperset(piece.divisor for piece in pixels)
    return Windows(product.pixels if apart else tuple(piece.extent for piece in pixels), depth[-1].extent)


@functools.cache
def patch(size: int, shape: tuple[int, ...], least: tuple[int, ...]) -> tuple[int, ...] | None:
    """The box of `size` pixels that wastes least at the edges. Long last sides store best."""

    def cost(box: tuple[int, ...]) -> float:
        covered = math.prod(math.ceil(extent / block) * block for extent, block in zip(shape, box))
        return covered * (1 + 2 / box[-1]) * (1 if all(block >= run for block, run in zip(box, least)) else 2)

    sides = ([2**power for power in range(9) if 2**power <= power_of_two(extent)] for extent in shape)
    boxes = (box for box in itertools.product(*sides) if math.prod(box) == size)
    return min((box for box in boxes if sum(block > 1 for block in box) <= MAX_PATCH_RANK), key=cost, default=None)


@dataclass(frozen=True)
class Strip:
    """One axis of the result."""

    axis: Axis
    block: int  # how much of it a tile covers
    reach: int  # and a program

    @property
    def tiles(self) -> int:
        return math.ceil(self.axis.extent / self.reach)


@dataclass(frozen=True)
class Tiling:
    sides: tuple[tuple[Strip, ...], tuple[Strip, ...]]
    taps: Axis
    run: Axis
    mapping: Mapping[Axis, Index]  # the product's own axes, where they are not among these

    @property
    def strips(self) -> tuple[Strip, ...]:
        return (*self.sides[0], *self.sides[1])

    @classmethod
    def plain(cls, product: Product, m: int, n: int, sweep: int = 1) -> "Tiling":
        return cls(((Strip(product.m, m, m),), (Strip(product.n, n, n * sweep),)), Axis("tap", 1), product.k, {})

    @classmethod
    def windowed(cls, product: Product, windows: Windows, side: int, block: int, box: Sequence[int]) -> "Tiling":
        """The pixels are on `side`, in patches of `box`. A tile takes `block` of the other side."""
        pixels, other = (product.n, product.m) if side else (product.m, product.n)
        axes = [Axis(f"pixel_{dim}", extent) for dim, extent in enumerate(windows.shape)]
        strides = [math.prod(windows.shape[dim + 1 :]) for dim in range(len(axes))]
        taps, run = Axis("tap", product.k.extent // windows.run), Axis("k", windows.run)
        mapping = {pixels: weighted([a.index for a in axes], strides), product.k: taps.index * run.extent + run.index}
        strips, channels = tuple(Strip(a, b, b) for a, b in zip(axes, box)), (Strip(other, block, block),)
        return cls((channels, strips) if side else (strips, channels), taps, run, mapping)
