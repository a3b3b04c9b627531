"""Evaluating nested reductions on tiles of rows, with those that are products of two factors as dots."""

import functools
import math
from collections.abc import Sequence

import torch

from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.ir.expr import FLOAT, Expr, Load, Op, Reduce, cast, const, find, op, plain_load, rewrite, rounded
from burnish.compiler.ir.index import Axis
from burnish.compiler.product import LOW_SCALE, precision_of
from burnish.compiler.skeletons.blocks import blocks_of
from burnish.compiler.skeletons.operands import Operand
from burnish.compiler.skeletons.repairs import fails
from burnish.compiler.streams import factors_of, is_dot
from burnish.compiler.tiling import power_of_two
from burnish.problem.sizes import largest

MIN_DOT = 16
_WITHIN_ONE = ("tanh", "sigmoid", "sin", "cos")
Operands = dict[tuple[Expr, Axis], Operand]
"""Right factors as fp16 halves, by the factor and the axis of the sum."""


def dot_dtype(factors: tuple[Expr, Expr]) -> torch.dtype | None:
    """What the tensor cores may take them as, where fp32 stands for TF32. None if they need all their bits."""
    if all(isinstance(factor, Op) and factor.name == "to_tf32" for factor in factors):
        return FLOAT
    left, right = (precision_of(factor)[0] for factor in factors)
    return left if left == right != FLOAT else None


class DotEmitter(Emitter):
    """Rows lie along the first dimension and the `axes` along the second. A dot's right factor has two of those, so
    each has a twin along the first."""

    def __init__(self, kernel: Kernel, row: Axis, axes: frozenset[Axis], copies: bool, operands: Operands) -> None:
        """With `copies`, stepped blocks come by TMA where they can. A plain fp32 dot is three
        in fp16 if `operands` has its right factor, and else three in TF32."""
        super().__init__(kernel, 2)
        self.row, self.copies, self.operands = row, copies, operands
        self.one_row = False  # whether dots do without the tensor cores
        self.failures: Tile | None = None  # for each row, whether fp16 has failed it
        self.anchor = literal(0)
        self.twins = {axis: Axis(f"{axis.name}_down", axis.extent) for axis in axes}
        self.blocks: dict[Axis, tuple[int, Tile]] = {}  # the size and the start of each

    def begin_tile(self) -> None:
        self.anchor = Tile("0", depth=self.depth, literal=True)
        if self.operands:
            rows = self.bindings[self.row].size or literal(1)
            self.failures = self.define(
                "tl.zeros(({}, 1), tl.int32)", rows, name="failures", dims=frozenset([0]), here=True
            )

    def turn_rows(self, values: Sequence[Expr]) -> None:
        """A tile whose rows are neighbours in memory has each row spread over all the warps. If it is to be normalised,
        it first takes the layout of a dot's result, where four threads hold a row."""
        for reduce in find(Reduce, *values):
            for load in find(Load, *reduce.state) if reduce.axes <= self.bindings.keys() - self.twins.keys() else ():
                across = any(scale == 1 and self.row in atom.axes for atom, scale in load.offset.terms)
                whole = reduce.over[0] in load.axes and load.axes <= self.bindings.keys() and load.dtype == FLOAT
                if across and whole and not find(Reduce, *reduce.state) and self.recall(load) is None:
                    self.remember(load, self.define("by_rows({})", self.tile(load), name=load.tensor.name))

    def address(self, load: Load) -> tuple[Tile, Tile | None]:
        """Vectors are read again for each tile. Kept from one to the next, like weights, they would fill registers."""
        pointer, mask = super().address(load)
        moves = pointer.dims == {1} and pointer.depth < self.anchor.depth
        return self.define("{0}", pointer, self.anchor, hint="address") if moves else pointer, mask

    def bind_whole(self, axis: Axis, least: int = MIN_DOT) -> None:
        block = max(power_of_two(axis.extent), least)
        self._bind_twins(axis, block, self.constant(f"WIDTH_{largest(axis.extent)}", block), None)

    def bind_step(self, axis: Axis, block: int, start: Tile) -> None:
        self._bind_twins(axis, block, self.constant("BLOCK_N", block), start)

    def _bind_twins(self, axis: Axis, block: int, size: Tile, start: Tile | None) -> None:
        for dim, own in enumerate((self.twins[axis], axis)):
            self.bind_block(own, dim, size, start, axis.extent % block != 0)
            self.blocks[own] = block, start or literal(0)

    def _compute(self, expr: Expr) -> Tile:
        if not isinstance(expr, Reduce) or expr.over[0] not in self.twins or not expr.axes & self.twins.keys():
            return super()._compute(expr)
        (other,) = expr.axes & self.twins.keys()
        return self._dot(expr, None) if is_dot(expr, self.row, other) else self._over_pairs(expr, other)

    def _over_pairs(self, reduce: Reduce, other: Axis) -> Tile:
        """With one row, the first dimension is free for the axis that is reduced."""
        assert self.one_row
        (k,), down = reduce.over, self.twins[reduce.over[0]]

        @functools.cache
        def turned(value: Expr) -> Expr:
            if k not in value.axes:
                return value
            if isinstance(value, Op) and other in value.axes:
                return Op(value.name, tuple(map(turned, value.args)), value.dtype)
            if other in value.axes:
                return rewrite(value, {k: down.index})
            tile = self.define("{}.T", self.tile(value), hint="down", dims=frozenset([0]))
            return self.hold(tile, value.dtype, value.axes - {k} | {down})

        return self.tile(Reduce(reduce.kind, (down,), tuple(map(turned, reduce.state)), reduce.part))

    def accumulated(self, reduce: Reduce, before: Expr) -> Tile:
        """`before`, plus the sum over the current block."""
        return self._dot(reduce, self.tile(before)) if reduce.axes & self.twins.keys() else self.tile(before + reduce)

    def _dot(self, reduce: Reduce, before: Tile | None) -> Tile:
        factors, (k,), (other,) = factors_of(reduce, self.row), reduce.over, reduce.axes & self.twins.keys()
        assert factors is not None
        if self.one_row:
            tiles = self.tile(self._zero_beyond(factors[0], k)), self._right(factors[1], k, other, FLOAT)
            tile = self.define("tl.sum({}.T * {}, 0)[None, :]", *tiles, name="product")
        elif operand := self.operands.get((factors[1], k)):
            tile = self._split_dot(factors[0], operand, k, other)
        elif (dtype := dot_dtype(factors)) is None:
            tiles = self._left(self._zero_beyond(factors[0], k), k, FLOAT), self._right(factors[1], k, other, FLOAT)
            tile = self.define('tl.dot({}, {}, input_precision="tf32x3")', *tiles, name="product")
        else:
            left, right = factors if dtype == FLOAT else (precision_of(factor)[1] for factor in factors)
            form = "tl.dot({}, {}" + ", {}" * bool(before) + ', input_precision="tf32"' * (dtype == FLOAT) + ")"
            tiles = self._left(self._zero_beyond(left, k), k, dtype), self._right(right, k, other, dtype)
            tile = self.define(form, *tiles, *([before] if before else []), name="product")
            # With no other dot in the loop, nothing else would wait for this one.
            alone = before and not find(Reduce, left) and not isinstance(left, Load)
            return self.define("settled({})", tile) if alone else tile
        return self.define("tl.fma({}, 1.0, {})", tile, before) if before else tile  # the tensor cores would truncate

    def _split_dot(self, left: Expr, right: Operand, k: Axis, other: Axis) -> Tile:
        """Each row is scaled by its largest element, unless it is known to lie within one."""
        value, weighs = self._zero_beyond(left, k), isinstance(left, Op) and left.name == "exp_of_difference"
        bounded = weighs or (isinstance(left, Op) and left.name in _WITHIN_ONE)
        scale = const(2.0**14, FLOAT) if bounded else op("float16_scale", Reduce("max", (k,), (op("abs", value),), 0))
        scaled = value * scale
        high = self._left(scaled, k, torch.float16)
        low = self._left((scaled - rounded(scaled, torch.float16)) * LOW_SCALE, k, torch.float16)
        right_high, right_low = (self._right(half, k, other, torch.float16) for half in right.halves)
        small = self.define("tl.dot({}, {}, tl.dot({}, {}))", high, right_low, low, right_high, name="small_terms")
        total = self.define(
            "tl.dot({}, {}, {} * (1 / {}))", high, right_high, small, literal(LOW_SCALE), name="product"
        )
        peak = self.hold(self.collapse(self.define("tl.abs({})", total), [1], "max", FLOAT), FLOAT, self.row.axes)
        failed = cast(fails(peak, None if weighs else const(8 * math.sqrt(largest(k.extent)), FLOAT)), torch.int32)
        assert self.failures is not None
        self.update([self.failures], [self.define("{} | {}", self.current(self.failures), self.tile(failed))])
        unscale = const(2.0**-14, FLOAT) if bounded else op("exact_inverse", scale)
        return self.tile(self.hold(total, FLOAT, frozenset([self.row, other])) * unscale * right.unscale)

    def _zero_beyond(self, value: Expr, k: Axis) -> Expr:
        mask = self.mask(k.axes)
        loaded = plain_load(value) is not None and self.recall(value) is None
        return value if mask is None or loaded else op("where", self.hold(mask, torch.bool, k.axes), value, 0.0)

    def _left(self, value: Expr, k: Axis, dtype: torch.dtype) -> Tile:
        tile = self.stored_as(value, dtype)
        sizes = (self.bindings[self.row].size, self.bindings[k].size)
        if len(tile.dims) == 2:
            return tile
        return self.define("{}.broadcast_to({}, {})", tile, *filter(None, sizes), dims=frozenset([0, 1]))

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
