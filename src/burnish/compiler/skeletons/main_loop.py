"""A contraction's main loop: the dots that make one tile of the product."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Emitter, plain_load
from burnish.compiler.emit.tiles import Tile
from burnish.compiler.ir.expr import FLOAT, Expr, Reduce, cast, op, rewrite
from burnish.compiler.ir.index import Axis
from burnish.compiler.product import Product
from burnish.compiler.skeletons.blocks import blocks_of
from burnish.compiler.skeletons.operands import LOW_SCALE, Operand
from burnish.compiler.tiling import Tiling
from burnish.device.cards import Card

MAX_UNROLLED_STEPS = 4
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
    sweep: int = 1  # how many tiles along N one program takes, keeping its left factor and its reductions
    lanes: bool = False  # see `Running`
    registers: bool = False  # whether a sweep keeps the left factor in registers
    persistent: bool = False
    tma_store: bool = False

    def depth(self, k: int) -> int:
        """How much of K one program covers."""
        return math.ceil(k / self.splits / self.k) * self.k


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
    ) -> None:
        self.emitter, self.product, self.tiling = emitter, product, tiling
        self.operands, self.schedule = operands, schedule
        self.dot_dtype = torch.float16 if schedule.scheme == "split" else product.dtype
        # Small tiles and plain fp32 gain nothing from TMA, whose descriptors cost the host time on every launch.
        on_warp_groups = schedule.m >= 64 and schedule.warps >= 4 and (self.dot_dtype != FLOAT or product.tf32)
        self.copies_blocks = schedule.tma and card.has_tma and on_warp_groups
        self.depth = schedule.depth(product.k.extent)
        self.part = Axis("part", math.ceil(product.k.extent / self.depth))
        self.sizes = (emitter.constant("BLOCK_M", schedule.m), emitter.constant("BLOCK_N", schedule.n))
        self.starts: dict[Axis, Tile] = {}

    def _zeros(self, name: str) -> Tile:
        return self.emitter.define(
            "tl.zeros(({}, {}), tl.float32)", *self.sizes, name=name, dims=frozenset([0, 1]), here=True
        )

    def _held(self, tile: Tile) -> Expr:
        return self.emitter.hold(tile, FLOAT, frozenset(strip.axis for strip in self.tiling.strips))

    def _k_range(self) -> tuple[Tile, Tile]:
        e, extent = self.emitter, self.product.k.extent
        if self.part.extent == 1:
            return literal(0), literal(extent)
        first = e.block_start(e.bindings[self.part].position, self.depth, extent, "first_k")
        end = e.define("{} + {}", first, self.depth, hint="end_k")
        return first, e.define("tl.minimum({}, {})", end, extent, name="end_k") if extent % self.depth else end

    def _block_of(self, value: Expr, side: int, start: Tile) -> Tile:
        """A factor's block, as [M, K] on the left and as [K, N] on the right."""
        e, k = self.emitter, self.tiling.run
        size = e.constant("BLOCK_K", self.schedule.k)
        value = rewrite(value, self.tiling.mapping)
        box = {strip.axis: strip.block for strip in self.tiling.sides[side] if strip.block > 1}
        if found := blocks_of(value, list(box), k, self.dot_dtype) if self.copies_blocks else None:
            descriptor, form, tiles = found.address(e, box | {k: self.schedule.k}, self.starts | {k: start})
            form, k_last = f"{{}}.load({form})", found.axes[-1] is k
            if found.rank > 2:
                form += ".reshape({}, {})"
                tiles += [self.sizes[side], size] if k_last else [size, self.sizes[side]]
            form += ".T" * (k_last == (side == 1))
            return e.define(form, descriptor, *tiles, name=found.load.tensor.name, dims=frozenset([0, 1]))
        assert len(box) == 1, "only TMA can copy a patch"
        own = Axis("k", k.extent)
        e.bind_block(own, 1 - side, size, start, k.extent % self.schedule.k != 0)
        value = rewrite(value, {k: own.index})
        if (mask := e.mask(own.axes)) is not None and plain_load(value) is None:
            value = op("where", e.hold(mask, torch.bool, own.axes), value, 0.0)
        return e.stored_as(value, self.dot_dtype)

    def _dot(self, left: Tile, right: Tile, total: Tile | None, name: str | None = None) -> Tile:
        precision = {True: ', input_precision="tf32"', False: ', input_precision="ieee"'}[self.product.tf32]
        form = f"tl.dot({{}}, {{}}{', {}' * (total is not None)}{precision * (self.dot_dtype == FLOAT)})"
        return self.emitter.define(form, left, right, *([total] if total else []), name=name, hint="total")

    def _factors(self, start: Tile) -> tuple[list[Tile], list[Tile]]:
        left, right = ([self._block_of(half, side, start) for half in self.operands[side].halves] for side in (0, 1))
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
        """For a split product, this is still in the factors' scaled units."""
        return self._unrolled_total() if self.schedule.sweep > 1 else self._looped_total()

    @contextlib.contextmanager
    def _along_k(self) -> Iterator[Tile]:
        """One loop over the taps and their runs together, since Triton pipelines only the innermost."""
        e, taps, size = self.emitter, self.tiling.taps, self.emitter.constant("BLOCK_K", self.schedule.k)
        if taps.extent == 1:
            with e.block("range({}, {}, {})", *self._k_range(), size, variable="start_k") as start:
                yield start
            return
        each = math.ceil(self.tiling.run.extent / self.schedule.k)
        with e.block("range({})", taps.extent * each, variable="step") as step:
            e.bind(taps, e.define("{} // {}", step, each, name="tap") if each > 1 else step)
            yield e.define("{} % {} * {}", step, each, size, name="start_k") if each > 1 else literal(0)

    def _looped_total(self) -> Tile:
        e, split = self.emitter, self.schedule.scheme == "split"
        variables = [self._zeros(name) for name in ("total", "correction")[: 1 + split]]
        with self._along_k() as start:
            (left, right), (total, *small) = self._factors(start), map(e.current, variables)
            if split:
                step = self._dot(left[0], right[0], None, "step")
                correction = self._small_terms(left, right, small[0])
                e.update(variables, [self._added(step, total), correction])
            else:
                e.update(variables, [self._dot(left[0], right[0], total)])
        large, *rest = (self._held(e.current(variable)) for variable in variables)
        return e.tile(large + rest[0] * (1 / LOW_SCALE) if split else large)

    def _unrolled_total(self) -> Tile:
        """Triton pipelines only the innermost loop, and that should be the sweep."""
        steps = [self._factors(literal(start)) for start in range(0, self.product.k.extent, self.schedule.k)]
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

    def exact_total(self) -> Tile:
        e, product, (first, end) = self.emitter, self.product, self._k_range()
        total = self._zeros("exact")
        with e.block("range({}, {}, {})", first, end, EXACT_CHUNK, variable="chunk") as chunk:
            subtotal = self._zeros("subtotal")
            with e.block(
                "tl.range({0}, tl.minimum({0} + {1}, {2}), num_stages=1)", chunk, EXACT_CHUNK, end, variable="k"
            ) as k:
                own = Axis("k", product.k.extent)
                e.bind(own, k)
                term = rewrite(product.left * product.right, {product.k: own.index})
                e.update([subtotal], [e.tile(self._held(e.current(subtotal)) + term)])
            e.update([total], [e.define("{} + {}", e.current(total), e.current(subtotal))])
        return e.current(total)

    def margin(self, scaled: Tile) -> Reduce:
        """For each row, how far its smallest result is above what the columns' lost bits could add up to."""
        return Reduce("min", (self.product.n,), (op("abs", self._held(scaled)) - self.operands[1].risk,), 0)

    def unscaled(self, scaled: Tile) -> Tile:
        return self.emitter.tile(self._held(scaled) * self.operands[0].unscale * self.operands[1].unscale)

    @contextlib.contextmanager
    def if_unsafe(self, margin: Expr | None) -> Iterator[None]:
        e = self.emitter
        unsafe = cast(op("not", op("ge", margin, self.operands[0].risk)), torch.int32)
        with e.block("{} > 0", e.tile(Reduce("max", (self.product.m,), (unsafe,), 0))):
            e.comment("Rare: an infinity, a NaN, or a range too wide for fp16 halves.")
            yield

    def total(self) -> Tile:
        e, total = self.emitter, self.fast_total()
        if self.schedule.scheme == "native":
            return total
        margin = self.margin(total)
        result = e.define("{}", self.unscaled(total), name="result", here=True)
        with self.if_unsafe(margin):
            e.update([result], [self.exact_total()])
        return e.current(result)
