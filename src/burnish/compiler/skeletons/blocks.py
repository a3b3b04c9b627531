"""Copying whole blocks with the tensor memory accelerator (TMA)."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Descriptor, Tile
from burnish.compiler.ir.expr import Const, Expr, Load, in_bounds, plain_load
from burnish.compiler.ir.index import Axis, Index, constant
from burnish.compiler.tiling import ALIGNMENT
from burnish.problem.sizes import gcd

MAX_RANK = 5


@dataclass(frozen=True)
class Side:
    """One dimension of a descriptor."""

    extent: int
    stride: int
    block: int
    axis: Axis | None  # the one that the block runs along
    shift: Index  # added to that axis's start


@dataclass(frozen=True)
class Blocks:
    """A load, seen as a box that moves over its tensor. Boxes may overlap, and read zeros beyond the tensor."""

    load: Load
    offset: int
    sides: tuple[Side, ...]  # the contiguous one last

    def address(
        self, emitter: Emitter, starts: Mapping[Axis, Tile], fixed: Mapping[Axis, Index]
    ) -> tuple[Tile, str, list[Tile]]:
        """The descriptor, and the form and operands of a block's coordinates."""
        coordinates = []
        for side in self.sides:
            start, shift = starts[side.axis] if side.axis else literal(0), emitter.index(side.shift.substituted(fixed))
            alone = shift if start.hint == "0" else start if shift.hint == "0" else None
            coordinates.append(alone or emitter.define("{} + {}", start, shift))
        shape, strides, block = zip(*((side.extent, side.stride, side.block) for side in self.sides))
        descriptor = Descriptor(self.load.tensor, self.offset, shape, strides, block)
        return emitter.parameter(descriptor), f"[{', '.join(['{}'] * len(self.sides))}]", coordinates


def blocks_of(value: Expr, box: Mapping[Axis, int], dtype: torch.dtype) -> Blocks | None:
    """It takes a plain load, contiguous along the last axis of the box or the one before, and aligned along the rest.

    The last axis becomes the first if it is not the contiguous one.
    """
    load = plain_load(value)
    if load is None or load.tensor.meta.dtype != dtype or load.children:
        return None
    *others, across = box
    axes = [*others, across] if dict(load.offset.terms).get(across) == 1 else [across, *others]
    unpadded = isinstance(in_bounds(load), Const)
    sides = (_by_strides if unpadded else _by_dimensions)(load, {axis: box[axis] for axis in axes})
    if sides is None or len(sides) > MAX_RANK or sides[-1].stride != 1 or max(s.extent for s in sides) >= 2**30:
        return None
    offset, last = load.offset.constant * unpadded, sides[-1].shift
    steps = [side.stride for side in sides[:-1]]
    aligned = (*steps, offset, last.constant, *(scale for _, scale in last.terms))
    if min(steps, default=1) <= 0 or any(step * dtype.itemsize % ALIGNMENT for step in aligned):
        return None
    return Blocks(load, offset, tuple(sides))


def _by_strides(load: Load, box: Mapping[Axis, int]) -> list[Side] | None:
    """A side for each axis of the box, and one for where it lies along everything else."""
    strides = dict(load.offset.terms)
    sides = [Side(axis.extent, strides.pop(axis, 0), block, axis, constant(0)) for axis, block in box.items()]
    if any(atom.axes & box.keys() or stride < 0 for atom, stride in strides.items()):
        return None
    if not strides:
        return sides
    step = gcd(*strides.values())
    outer = Index(tuple((atom, stride // step) for atom, stride in strides.items()), 0)
    return [Side(outer.bounds[1] + 1, step, 1, None, outer), *sides]


def _by_dimensions(load: Load, box: Mapping[Axis, int]) -> list[Side] | None:
    """A side for each dimension of the tensor, so that what lies outside it reads as zero."""
    sides: dict[Axis | None, list[Side]] = {None: []} | {axis: [] for axis in box}
    for index, extent, stride in zip(load.indices, load.tensor.shape, load.tensor.meta.strides):
        axis = next(iter(index.axes & box.keys()), None)
        shift = index - axis.index if axis else index
        if shift.axes & box.keys():
            return None
        if extent > 1 or not index.within(1):
            sides[axis].append(Side(extent, stride, box[axis] if axis else 1, axis, shift))
    ordered = [side for found in sides.values() for side in found]
    whole_run = all(len(sides[axis]) == 1 for axis in box) and ordered[-1].extent == ordered[-1].axis.extent  # type: ignore[union-attr]
    return ordered if whole_run else None
