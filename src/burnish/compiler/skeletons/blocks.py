"""Copying whole blocks with the tensor memory accelerator (TMA)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Descriptor, Tile
from burnish.compiler.ir.expr import Const, Expr, Load, in_bounds
from burnish.compiler.ir.index import Axis, Index, Lookup
from burnish.compiler.tiling import ALIGNMENT


@dataclass(frozen=True)
class Blocks:
    """A load, seen as a box that moves over its tensor. Boxes may overlap."""

    load: Load
    axes: tuple[Axis, ...]  # of the box, the contiguous one last
    strides: tuple[int, ...]
    outer: Index  # where the box lies along everything else, in steps of `step`
    step: int

    def address(
        self, emitter: Emitter, sizes: Mapping[Axis, int], starts: Mapping[Axis, Tile]
    ) -> tuple[Tile, str, list[Tile]]:
        """The descriptor, and the form and operands of a block's coordinates."""
        dims = [(axis.extent, stride, sizes[axis], starts[axis]) for axis, stride in zip(self.axes, self.strides)]
        if self.outer.terms:
            dims.insert(0, (self.outer.bounds[1] + 1, self.step, 1, emitter.index(self.outer)))
        shape, strides, block, coordinates = zip(*dims)
        descriptor = Descriptor(self.load.tensor, self.load.offset.constant, shape, strides, block)
        return emitter.parameter(descriptor), f"[{', '.join(['{}'] * len(dims))}]", list(coordinates)

    @property
    def rank(self) -> int:
        return len(self.axes) + bool(self.outer.terms)


def blocks_of(value: Expr, side: Sequence[Axis], across: Axis, dtype: torch.dtype) -> Blocks | None:
    """It takes a plain load, contiguous along `across` or the last of `side`, and aligned along every other axis."""
    if not isinstance(value, Load) or value.tensor.meta.dtype != dtype or not isinstance(in_bounds(value), Const):
        return None
    strides = dict(value.offset.terms)
    axes = (*side, across) if strides.get(across) == 1 else (across, *side)
    own = tuple(strides.pop(axis, 0) for axis in axes)
    if own[-1] != 1 or any(isinstance(atom, Lookup) or atom.axes.intersection(axes) for atom in strides):
        return None
    steps = (*own[:-1], *strides.values())
    if min(steps) <= 0 or any(step * dtype.itemsize % ALIGNMENT for step in (*steps, value.offset.constant)):
        return None
    step = math.gcd(*strides.values())
    outer = Index(tuple((atom, stride // step) for atom, stride in strides.items()), 0)
    fits = max(outer.bounds[1], *(axis.extent for axis in axes)) < 2**30
    return Blocks(value, axes, own, outer, step) if fits else None
