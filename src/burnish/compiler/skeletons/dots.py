"""Evaluating nested reductions on tiles of rows, with those that are products of two factors as dots."""

import torch

from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.ir.expr import FLOAT, Expr, Load, Op, Reduce, find, op, plain_load, rewrite
from burnish.compiler.ir.index import Axis
from burnish.compiler.product import precision_of
from burnish.compiler.skeletons.blocks import blocks_of
from burnish.compiler.streams import factors_of
from burnish.compiler.tiling import power_of_two

MIN_DOT = 16


class DotEmitter(Emitter):
    """Rows lie along the first dimension and the `axes` along the second. A dot's right factor has two of those, so
    each has a twin along the first."""

    def __init__(self, kernel: Kernel, row: Axis, axes: frozenset[Axis], copies: bool) -> None:
        """With `copies`, blocks that a loop steps through come by TMA where they can."""
        super().__init__(kernel, 2)
        self.row, self.copies = row, copies
        self.twins = {axis: Axis(f"{axis.name}_down", axis.extent) for axis in axes}
        self.blocks: dict[Axis, tuple[int, Tile]] = {}  # the size and the start of each

    def bind_whole(self, axis: Axis) -> None:
        block = max(power_of_two(axis.extent), MIN_DOT)
        self._bind_twins(axis, block, self.constant(f"WIDTH_{axis.extent}", block), None)

    def bind_step(self, axis: Axis, block: int, start: Tile) -> None:
        self._bind_twins(axis, block, self.constant("BLOCK_N", block), start)

    def _bind_twins(self, axis: Axis, block: int, size: Tile, start: Tile | None) -> None:
        for dim, own in enumerate((self.twins[axis], axis)):
            self.bind_block(own, dim, size, start, axis.extent % block != 0)
            self.blocks[own] = block, start or literal(0)

    def _compute(self, expr: Expr) -> Tile:
        is_dot = isinstance(expr, Reduce) and expr.axes & self.twins.keys()
        return self._dot(expr, None) if is_dot else super()._compute(expr)  # type: ignore[arg-type]

    def accumulated(self, reduce: Reduce, before: Expr) -> Tile:
        """`before`, plus the sum over the current block."""
        return self._dot(reduce, self.tile(before)) if reduce.axes & self.twins.keys() else self.tile(before + reduce)

    def _dot(self, reduce: Reduce, before: Tile | None) -> Tile:
        factors, (k,), (other,) = factors_of(reduce, self.row), reduce.over, reduce.axes & self.twins.keys()
        assert factors is not None
        (left_dtype, left), (dtype, right) = map(precision_of, factors)
        tf32 = all(isinstance(factor, Op) and factor.name == "to_tf32" for factor in factors)
        if left_dtype != dtype or tf32:
            dtype, (left, right) = FLOAT, factors
        tiles = [self._left(left, k, dtype), self._right(right, k, other, dtype)]
        if dtype != FLOAT or tf32:
            form = "tl.dot({}, {}" + ", {}" * bool(before) + ', input_precision="tf32"' * tf32 + ")"
            tile = self.define(form, *tiles, *[before] * bool(before), name="product")  # type: ignore[list-item]
            # With no other dot in the loop, nothing else would wait for this one.
            return (
                self.define("settled({})", tile)
                if before and not find(Reduce, left) and not isinstance(left, Load)
                else tile
            )
        tile = self.define('tl.dot({}, {}, input_precision="tf32x3")', *tiles, name="product")
        return self.define("tl.fma({}, 1.0, {})", tile, before) if before else tile

    def _zero_beyond(self, value: Expr, k: Axis) -> Expr:
        mask = self.mask(k.axes)
        loaded = plain_load(value) is not None and self.recall(value) is None
        return value if mask is None or loaded else op("where", self.hold(mask, torch.bool, k.axes), value, 0.0)

    def _left(self, value: Expr, k: Axis, dtype: torch.dtype) -> Tile:
        tile = self.stored_as(self._zero_beyond(value, k), dtype)
        sizes = (self.bindings[self.row].size, self.bindings[k].size)
        return (
            tile
            if len(tile.dims) == 2
            else self.define("{}.broadcast_to({}, {})", tile, *sizes, dims=frozenset([0, 1]))
        )  # type: ignore[arg-type]

    def _right(self, value: Expr, k: Axis, other: Axis, dtype: torch.dtype) -> Tile:
        """It is loaded as it lies in memory, so that a block which two dots share is loaded once."""
        largest = max(find(Load, value), key=lambda load: load.tensor.meta.numel, default=None)
        along_k = largest and any(k in atom.axes and scale == 1 for atom, scale in largest.offset.terms)
        down, across = (self.twins[other], k) if along_k else (self.twins[k], other)
        value = rewrite(value, {other if along_k else k: down.index})
        (rows, first), (columns, second) = self.blocks[down], self.blocks[across]
        stepped = self.copies and not (first.literal and second.literal) and max(rows, columns) <= 256
        found = blocks_of(value, {down: rows, across: columns}, dtype) if stepped else None
        if found and found.sides[-1].axis is across:
            descriptor, form, tiles = found.address(self, {down: first, across: second}, {})
            form = f"{{}}.load({form})" + f".reshape({rows}, {columns})" * (len(found.sides) > 2)
            tile = self.define(form, descriptor, *tiles, name=found.load.tensor.name, dims=frozenset([0, 1]))
        else:
            tile = self.stored_as(self._zero_beyond(value, across if along_k else down), dtype)
        return self.define("{}.T", tile) if along_k else tile
