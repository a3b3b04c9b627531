"""A contraction's main loop: the dots that make one tile of the product."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from burnish.compiler import support
from burnish.compiler.codes import WORD_BITS
from burnish.compiler.emit import maths
from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Tile
from burnish.compiler.ir.expr import FLOAT, Const, Expr, Load, Op, Reduce, cast, op, plain_load, rewrite
from burnish.compiler.ir.index import Axis, Index, constant
from burnish.compiler.product import LOW_SCALE, Product
from burnish.compiler.skeletons.blocks import blocks_of
from burnish.compiler.skeletons.operands import Operand, Words
from burnish.compiler.skeletons.skipping import live_steps
from burnish.compiler.tiling import Tiling
from burnish.device.cards import Card
from burnish.problem.sizes import largest

EXACT_CHUNK = 128
"""The fp32 path adds this many terms at a time, which keeps a long sum as accurate as the library's."""


@dataclass(frozen=True)
class ProductSchedule:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    scheme: Literal["native", "split"] = "native"  # the factors' own dtype, or fp32 as fp16 halves
    pack: bool = True  # whether to store a factor first, if blocks of it cannot be copied as it is
    tma: bool = True
    swap: bool = False  # whether the second factor goes on the left, as suits weights when tokens are few
    splits: int = 1  # how many programs share K
    sweep: int = 1  # how many tiles along N, or patches, one program takes while it keeps the other factor
    lanes: bool = False  # see `Running`
    registers: bool = False  # whether a sweep keeps the left factor in registers
    persistent: int = 0  # how many programs on each multiprocessor loop over all the tiles
    tma_store: bool = False
    apart: bool = False  # whether leading phases get tiles of their own, which skip the taps that they do not use
    wide: bool = False  # whether patches keep long rows, which store best, at the cost of more waste at the edges
    fields: int = 1  # how many blocks of K one word of quantised weights holds
    rolls: bool = False  # whether a sweep walks down the rows of a convolution, and loads each just once

    def depth(self, k: int) -> int:
        """How much of K one program covers."""
        return math.ceil(k / self.splits / (self.k * self.fields)) * self.k * self.fields


class MainLoop:
    """The skeleton binds the tile's axes, says in `starts` where its blocks begin, and then asks for a total."""

    def __init__(
        self,
        emitter: Emitter,
        product: Product,
        tiling: Tiling,
        operands: Sequence[Operand],
        schedule: ProductSchedule,
        card: Card,
        part: Axis,
    ) -> None:
        self.emitter, self.product, self.tiling = emitter, product, tiling
        self.operands, self.schedule = operands, schedule
        self.dot_dtype = torch.float16 if schedule.scheme == "split" else product.dtype
        # Small tiles and plain fp32 gain nothing from TMA, whose descriptors cost the host time on every launch.
        large = schedule.m >= 64 and schedule.warps >= 4 and (self.dot_dtype != FLOAT or product.tf32)
        self.on_warp_groups = large and card.has_tma
        self.copies_blocks = schedule.tma and self.on_warp_groups
        self.depth = schedule.depth(product.k.extent)
        self.part = part  # which share of K
        self.sizes = (emitter.constant("BLOCK_M", schedule.m), emitter.constant("BLOCK_N", schedule.n))
        self.starts: dict[Axis, Tile] = dict.fromkeys(tiling.lanes.values(), literal(0))
        self.left_in_registers = False
        self.needed: Expr = support.ALWAYS  # where the epilogue uses the total

    @property
    def can_fail(self) -> bool:
        """Whether a tile may have to be redone in plain fp32."""
        return self.schedule.scheme == "split" or self.product.estimate is not None

    def _zeros(self, name: str) -> Tile:
        return self.emitter.define(
            "tl.zeros(({}, {}), tl.float32)", *self.sizes, name=name, dims=frozenset([0, 1]), here=True
        )

    def _held(self, tile: Tile) -> Expr:
        return self.emitter.hold(tile, FLOAT, frozenset(strip.axis for strip in self.tiling.strips))

    def _on_tile(self, value: Expr) -> Expr:
        """A value in the product's axes, with each side of several axes laid along one dimension."""
        value = rewrite(value, self.tiling.mapping)
        for dim, lane in self.tiling.lanes.items():
            self.emitter.bind_block(lane, dim, self.sizes[dim], None, False)
            value = rewrite(value, self.tiling.along_lanes(dim))
        return value

    def _k_range(self) -> tuple[Tile, Tile]:
        """This program's share of K, without the steps whose terms are all zero or unused."""
        e, product, extent = self.emitter, self.product, self.product.k.extent
        first, end = literal(0), literal(extent)
        if self.part.extent > 1:
            first = e.block_start(e.bindings[self.part].position, self.depth, extent, "first_k")
            end = e.define("{} + {}", first, self.depth, hint="end_k")
            end = e.define("tl.minimum({}, {})", end, extent, name="end_k") if extent % self.depth else end
        if self.tiling.mapping or self.schedule.sweep > 1:
            return first, end
        test = support.nonzero_only_where(product.left * product.right) & self.needed
        if live := live_steps(e, test, product.k, self.schedule.k, self.tiling.strips, [product.batch]):
            first = e.define("tl.maximum({}, {} * {})", first, live[0], self.schedule.k, name="first_k")
            end = e.define("tl.minimum({}, {} * {})", end, live[1], self.schedule.k, name="end_k")
        return first, end

    def _block_of(
        self, value: Expr, side: int, start: Tile, taps: Mapping[Axis, Index], overhangs: bool = False
    ) -> Tile:
        """A factor's block, as [M, K] on the left and as [K, N] on the right."""
        e, k = self.emitter, self.tiling.run
        size = e.constant("BLOCK_K", self.schedule.k)
        box = {strip.axis: strip.block for strip in self.tiling.sides[side] if strip.block > 1}
        if (lane := self.tiling.lanes.get(side)) in value.axes:
            box = {lane: lane.extent}
        rounds = side == 0 and isinstance(value, Op) and value.name == "to_tf32"  # on its way through the registers
        boxed = rewrite(value.children[0] if rounds else value, self.tiling.mapping)
        if found := blocks_of(boxed, box | {k: self.schedule.k}, self.dot_dtype) if self.copies_blocks else None:
            self.left_in_registers |= side == 0 and (len(box) > 1 or rounds)
            descriptor, form, tiles = found.address(e, self.starts | {k: start}, taps)
            form, k_last = f"{{}}.load({form})", found.sides[-1].axis is k
            if len(found.sides) > 2:
                form += ".reshape({}, {})"
                tiles += [self.sizes[side], size] if k_last else [size, self.sizes[side]]
            form += ".T" * (k_last == (side == 1))
            form = f"nudged({form})" if rounds else form
            return e.define(form, descriptor, *tiles, name=found.load.tensor.name, dims=frozenset([0, 1]))
        own = Axis("k", k.extent)
        e.bind_block(own, 1 - side, size, start, overhangs or k.extent % self.schedule.k != 0)
        value = rewrite(self._on_tile(value), {**taps, k: own.index})
        if (mask := e.mask(own.axes)) is not None and plain_load(value) is None:
            value = op("where", e.hold(mask, torch.bool, own.axes), value, 0.0)
        self.left_in_registers |= side == 0 and (
            not isinstance(value, Load) or value.tensor.meta.dtype != self.dot_dtype
        )
        tile = e.stored_as(value, self.dot_dtype)
        shape = (size, self.sizes[1]) if side else (self.sizes[0], size)
        return (
            tile if len(tile.dims) == 2 else e.define("{}.broadcast_to({}, {})", tile, *shape, dims=frozenset([0, 1]))
        )

    def _dot(self, left: Tile, right: Tile, total: Tile | None, name: str | None = None) -> Tile:
        precision = {True: ', input_precision="tf32"', False: ', input_precision="ieee"'}[self.product.tf32]
        form = f"tl.dot({{}}, {{}}{', {}' * (total is not None)}{precision * (self.dot_dtype == FLOAT)})"
        return self.emitter.define(form, left, right, *([total] if total else []), name=name, hint="total")

    def _factors(self, start: Tile, taps: Mapping[Axis, Index]) -> tuple[list[Tile], list[Tile]]:
        left, right = (
            [self._block_of(half, side, start, taps) for half in self.operands[side].halves] for side in (0, 1)
        )
        if self.schedule.registers:
            left = [self.emitter.define("in_registers({})", half, name=half.hint) for half in left]
        return left, right

    def _small_terms(self, left: Sequence[Tile], right: Sequence[Tile], earlier: Tile | None) -> Tile:
        return self._dot(left[0], right[1], self._dot(left[1], right[0], earlier), "small_terms")

    def _added(self, step: Tile, total: Tile) -> Tile:
        """The tensor cores truncate as they add, so each step of the large product starts from zero and is added
        here. A plain sum would be folded back into the dot."""
        return self.emitter.define("tl.fma({}, 1.0, {})", step, total, hint="total")

    def fast_total(self) -> Tile:
        """This is still in the factors' scaled units."""
        if words := self.operands[0].words:
            return self._coded_total(words)
        return self._unrolled_total() if self.schedule.sweep > 1 else self._looped_total()

    @contextlib.contextmanager
    def _along_k(self) -> Iterator[Tile]:
        """One loop over the taps and their runs together, since Triton pipelines only the innermost."""
        e, tiling, size = self.emitter, self.tiling, self.emitter.constant("BLOCK_K", self.schedule.k)
        if not tiling.taps:
            with e.block("range({}, {}, {})", *self._k_range(), size, variable="start_k") as start:
                yield start
            return
        skips = self.schedule.apart and self.product.estimate
        used = rewrite(skips.used, tiling.mapping) if skips else support.ALWAYS
        each = Axis("step_k", math.ceil(tiling.run.extent / self.schedule.k))
        firsts: dict[Axis, Tile] = {}
        counts: dict[Axis, Tile | int] = {axis: axis.extent for axis in (*tiling.taps, each) if axis.extent > 1}
        for tap in tiling.taps:
            if live := live_steps(e, used, tap, 1, tiling.strips, [self.product.batch]):
                firsts[tap] = live[0]
                counts[tap] = e.define("tl.maximum({} - {}, 0)", live[1], live[0], name=f"{tap.name}_count")
        with e.block(f"range({' * '.join(['{}'] * len(counts))})", *counts.values(), variable="step") as step:
            for place, (axis, count) in reversed(list(enumerate(counts.items()))):
                digit = e.define("{} % {}", step, count, hint=axis.name) if place else step
                e.bind(axis, e.define("{} + {}", firsts[axis], digit, name=axis.name) if axis in firsts else digit)
                step = e.define("{} // {}", step, count, hint="step")
            yield e.define("{} * {}", e.index(each.index), size, name="start_k") if each.extent > 1 else literal(0)

    def _looped_total(self) -> Tile:
        e, split = self.emitter, self.schedule.scheme == "split"
        variables = [self._zeros(name) for name in ("total", "correction")[: 1 + split]]
        with self._along_k() as start:
            (left, right), (total, *small) = self._factors(start, {}), map(e.current, variables)
            if split:
                step = self._dot(left[0], right[0], None, "step")
                correction = self._small_terms(left, right, small[0])
                e.update(variables, [self._added(step, total), correction])
            else:
                total = self._dot(left[0], right[0], total)
                waits = self.left_in_registers and self.on_warp_groups
                e.update(variables, [e.define("settled({})", total) if waits else total])
        large, *rest = (self._held(e.current(variable)) for variable in variables)
        return e.tile(large + rest[0] * (1 / LOW_SCALE) if split else large)

    def _coded_total(self, words: Words) -> Tile:
        """Each step loads one block of words, and takes a dot with each field."""
        e, (weights, tokens), variable = self.emitter, self.operands, self._zeros("total")
        size, span = e.constant("BLOCK_K", self.schedule.k), self.schedule.k * self.schedule.fields
        with e.block("range({}, {}, {})", *self._k_range(), span, variable="start_k") as start:
            e.bind(words.step, e.define("{} // {}", start, span, name="step"))
            e.bind_block(words.place, 1, size, None, False)
            e.remember(words.token, e.define("{}", e.tile(words.load), here=True))
            total = e.current(variable)
            for number, field in enumerate(weights.halves):
                first = e.define("{} + {}", start, number * self.schedule.k, hint="start_k")
                right = self._block_of(tokens.halves[0], 1, first, {}, self.product.k.extent % span != 0)
                left = self._decoded(words, number) if words.affine else e.stored_as(field, self.dot_dtype)
                if words.scales:
                    step = self._dot(left, right, None, "product")
                    total = e.define("tl.fma({}, {}, {})", step, e.tile(words.scales[number]), total, name="total")
                else:
                    total = self._dot(left, right, total, "total")
            waits = self.on_warp_groups and not words.scales
            e.update([variable], [e.define("settled({})", total) if waits else total])
        return e.current(variable)

    def _decoded(self, words: Words, field: int) -> Tile:
        """In 16-bit arithmetic, which takes two weights at a time and converts nothing."""
        e, dtype, form = self.emitter, self.dot_dtype, words.affine[field]
        shift, known = field * WORD_BITS // len(words.affine), isinstance(form.zero, Const)
        zero = e.value(form.zero) if known else literal(0)
        call = f"field_as_half({{}}, {shift}, {words.bits}, {{}}, {maths.triton_type(dtype)})"
        tile = e.define(call, e.tile(words.token), zero, name="code")
        if all(isinstance(part, Const) for part in (form.zero, form.scale, form.bias)):
            return tile
        tile = tile if known else e.define("half_fma({}, 1, -{})", tile, e.stored_as(form.zero, dtype), hint="code")
        scale, bias = (e.value(x) if isinstance(x, Const) else e.stored_as(x, dtype) for x in (form.scale, form.bias))
        return e.define("half_fma({}, {}, {})", tile, scale, bias, name="weights")

    def _steps(self, taps: Sequence[Axis]) -> list[tuple[Tile, dict[Axis, Index]]]:
        """The start of each block along the runs, at each place along these taps."""
        points = itertools.product(*(map(constant, range(tap.extent)) for tap in taps))
        starts = range(0, largest(self.tiling.run.extent), self.schedule.k)
        return [(literal(start), dict(zip(taps, point))) for point in points for start in starts]

    def rolled(self, sums: Sequence[Tile]) -> list[Tile]:
        """Each of the sums has met one more row of the input than the one before it, and the last is that of the row
        that is bound. They all take the next, which also starts a new one."""
        rolling, side = self.tiling.rolling, self.tiling.patch_side
        assert rolling is not None and side is not None

        def block(own: int, start: Tile, taps: Mapping[Axis, Index], row: int) -> Tile:
            at = {**taps, rolling: constant(len(sums) if own == side else row)}
            return self._block_of(self.operands[own].halves[0], own, start, at)

        totals: list[Tile | None] = [None, *sums]
        for row in reversed(range(len(totals))):
            for start, taps in self._steps([tap for tap in self.tiling.taps if tap is not rolling]):
                totals[row] = self._dot(block(0, start, taps, row), block(1, start, taps, row), totals[row], "total")
        return list(filter(None, totals))

    def _unrolled_total(self) -> Tile:
        """Triton pipelines only the innermost loop, and that should be the sweep."""
        steps = [self._factors(start, taps) for start, taps in self._steps(self.tiling.taps)]
        total = None
        if self.schedule.scheme == "split":  # the small terms seed the first step, which saves a tile of registers
            for left, right in steps:
                total = self._small_terms(left, right, total)
            assert total is not None
            total = self.emitter.tile(self._held(total) * (1 / LOW_SCALE))
        for number, (left, right) in enumerate(steps):
            if number and total and self.schedule.scheme == "split":
                total = self._added(self._dot(left[0], right[0], None, "step"), total)
            else:
                total = self._dot(left[0], right[0], total, "total")
        assert total is not None
        return total

    def _plain_sum(self, name: str, first: Tile, end: Tile) -> Tile:
        e, product, total = self.emitter, self.product, self._zeros(name)
        with e.block("tl.range({}, {}, num_stages=1)", first, end, variable="k") as k:
            own = Axis("k", product.k.extent)
            e.bind(own, k)
            term = product.estimate.exact if product.estimate else product.left * product.right
            e.update(
                [total], [e.tile(self._held(e.current(total)) + self._on_tile(rewrite(term, {product.k: own.index})))]
            )
        return e.current(total)

    def exact_total(self) -> Tile:
        e, (first, end) = self.emitter, self._k_range()
        if self.schedule.scheme == "native":
            return self._plain_sum("exact", first, end)
        total = self._zeros("exact")
        with e.block("range({}, {}, {})", first, end, EXACT_CHUNK, variable="chunk") as chunk:
            subtotal = self._plain_sum("subtotal", chunk, e.define("tl.minimum({} + {}, {})", chunk, EXACT_CHUNK, end))
            e.update([total], [e.define("{} + {}", e.current(total), subtotal)])
        return e.current(total)

    def checked(self, scaled: Tile) -> tuple[Tile, Tile]:
        """A split product's total, and for each row whether its lost bits could add up to its smallest result."""
        e, (left, right), total = self.emitter, self.operands, self._held(scaled)
        margin = Reduce("min", (self.product.n,), (op("abs", total) - right.risk,), 0)
        failures = e.tile(cast(op("not", op("ge", margin, left.risk)), torch.int32))
        return e.tile(total * left.unscale * right.unscale), failures
