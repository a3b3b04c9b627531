"""The contraction skeleton: prologue → dots → epilogue, where the epilogue may reduce along either side of the tile."""

import contextlib
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Emitter, plain_load
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.fusion import Member, ProductGroup
from burnish.compiler.ir.expr import FLOAT, Expr, Reduce, Stage, Tensor, cast, find, op, rewrite
from burnish.compiler.ir.index import Axis, Index, constant
from burnish.compiler.skeletons.operands import LOW_SCALE, Operand, Window, window
from burnish.compiler.skeletons.partials import Deferred, Running, divide, finishing, partial_tensors
from burnish.device.cards import Card
from burnish.graph.graph import Names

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


def lower(
    group: ProductGroup,
    operands: Sequence[Operand],
    schedule: ProductSchedule,
    card: Card,
    needed: Container[Tensor],
    name: str,
    names: Names,
) -> tuple[list[Kernel], list[Stage]]:
    """The kernel, and the stages that remain to finish what it starts. Later stages read the `needed` members."""
    product = group.product
    main = _Contraction(group, operands, schedule, card, name)
    if main.part.extent > 1:
        stage = product.stage
        assert isinstance(stage.reduction, Reduce)
        tensors = partial_tensors(stage.target.name, stage.reduction, stage.target.shape, main.part.extent, names)
        main.emit([Member(stage, tensors[0][(*product.at, main.part.index)], group.total)], Deferred(names))
        return [main.kernel], [finishing(stage, "sum", tensors, Axis("part", main.part.extent))]
    deferred, stored = divide(group, needed, lambda reduce: main.parts(reduce)[0], names)
    main.emit(stored, deferred)
    return [main.kernel], deferred.stages


class _Contraction:
    def __init__(
        self, group: ProductGroup, operands: Sequence[Operand], schedule: ProductSchedule, card: Card, name: str
    ) -> None:
        self.group, self.operands, self.schedule = group, operands, schedule
        self.product = product = group.product
        self.axes = (product.m, product.n)
        self.blocks = (schedule.m, schedule.n)
        self.dot_dtype = torch.float16 if schedule.scheme == "split" else product.dtype
        # Small tiles and plain fp32 gain nothing from TMA, and Triton 3.6 has miscompiled such a kernel.
        on_warp_groups = schedule.m >= 64 and schedule.warps >= 4 and (self.dot_dtype != FLOAT or product.tf32)
        self.copies_blocks = schedule.tma and card.has_tma and on_warp_groups
        self.depth = math.ceil(product.k.extent / schedule.splits / schedule.k) * schedule.k  # of one program
        self.part = Axis("part", math.ceil(product.k.extent / self.depth))
        self.reach = (schedule.m, schedule.n * schedule.sweep)
        self.tiles = [Axis(f"tile_{a.name}", math.ceil(a.extent / reach)) for a, reach in zip(self.axes, self.reach)]
        self.count = math.prod(axis.extent for axis in (*self.tiles, self.part, product.batch))
        shape = " × ".join(str(axis.extent) for axis in (product.batch, *self.axes, product.k) if axis.extent > 1)
        scheme = {"split": "fp32 product as three fp16 ones", "native": "product"}[schedule.scheme]
        programs = min(self.count, card.processors) if schedule.persistent else self.count
        self.kernel = Kernel(name, f"A {shape} {scheme}, with its epilogue.", programs)
        self.kernel.options |= {"num_warps": schedule.warps, "num_stages": schedule.stages}
        self.emitter = e = Emitter(self.kernel, 2)
        self.sizes = (e.constant("BLOCK_M", schedule.m), e.constant("BLOCK_N", schedule.n))
        self.starts: dict[Axis, Tile] = {}

    def parts(self, reduce: Reduce) -> tuple[int, Index]:
        """How many programs share a reduction, and which of them this is."""
        count, index = 1, constant(0)
        for side in self.group.spanned_sides(reduce):
            count, index = count * self.tiles[side].extent, index * self.tiles[side].extent + self.tiles[side].index
        return count, index

    def _parts_of(self, reductions: Sequence[Reduce]) -> dict[Reduce, Index]:
        return {reduce: self.parts(reduce)[1] for reduce in reductions}

    def emit(self, stored: Sequence[Member], deferred: Deferred) -> None:
        e = self.emitter
        with self._each_tile():
            self._bind_side(0, self._first(0))
            if self.schedule.sweep == 1:
                self._bind_side(1, self._first(1))
                self._epilogue(self._total(), stored)
                deferred.store(e, self._parts_of(deferred.reductions))
            elif self.schedule.scheme == "native":
                self._sweep(stored, deferred, exact=False)
            else:
                margin = self._sweep(stored, deferred, exact=False)
                self.sizes = (self.sizes[0], e.constant("BLOCK_EXACT", 16))  # so that it needs no more registers
                self.schedule = replace(self.schedule, lanes=False, tma_store=False)
                with self._if_unsafe(margin):
                    self._sweep(stored, deferred, exact=True)

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[None]:
        e = self.emitter
        with contextlib.ExitStack() as stack:
            tile = e.define("tl.program_id(0)", name="tile")
            if self.schedule.persistent:
                loop = "tl.range({}, {}, {}, flatten=True)"
                tile = stack.enter_context(e.block(loop, tile, self.count, self.kernel.programs, variable="tile"))
            rows, columns = (axis.extent for axis in self.tiles)
            inner = rows * columns
            for axis in (self.part, self.product.batch):
                if axis.extent > 1:
                    e.bind(axis, e.define("{} // {} % {}", tile, inner, axis.extent, name=axis.name))
                    inner *= axis.extent
            if self.count > rows * columns:
                tile = e.define("{} % {}", tile, rows * columns, name="tile")
            # As many rows of tiles run together as can keep their left factor in the L2 cache.
            together = max(8, 2**24 // (self.schedule.m * self.depth * self.product.dtype.itemsize))
            if together < rows and columns > 1:
                tile = e.define("grouped_tile({}, {}, {}, {})", tile, rows, columns, together, name="tile")
            e.bind(self.tiles[0], e.define("{} % {}", tile, rows, name="tile_m"))
            e.bind(self.tiles[1], e.define("{} // {} % {}", tile, rows, columns, name="tile_n"))
            yield

    def _first(self, side: int) -> Tile:
        e, axis = self.emitter, self.axes[side]
        if self.tiles[side].extent == 1:
            return literal(0)
        size = self.sizes[side] if self.reach[side] == self.blocks[side] else self.reach[side]
        return e.block_start(e.bindings[self.tiles[side]].position, size, axis.extent, f"first_{axis.name}")

    def _bind_side(self, side: int, start: Tile) -> None:
        axis = self.axes[side]
        self.starts[axis] = start
        self.emitter.bind_block(axis, side, self.sizes[side], start, axis.extent % self.reach[side] != 0)

    def _zeros(self, name: str) -> Tile:
        return self.emitter.define(
            "tl.zeros(({}, {}), tl.float32)", *self.sizes, name=name, dims=frozenset([0, 1]), here=True
        )

    def _held(self, tile: Tile) -> Expr:
        return self.emitter.hold(tile, FLOAT, frozenset(self.axes))

    def _k_range(self) -> tuple[Tile, Tile]:
        e, extent = self.emitter, self.product.k.extent
        if self.part.extent == 1:
            return literal(0), literal(extent)
        first = e.block_start(e.bindings[self.part].position, self.depth, extent, "first_k")
        end = e.define("{} + {}", first, self.depth, hint="end_k")
        return first, e.define("tl.minimum({}, {})", end, extent, name="end_k") if extent % self.depth else end

    def _coordinates(self, found: Window, starts: dict[Axis, Tile]) -> tuple[str, list[Tile]]:
        e = self.emitter
        tiles = [*(e.index(index) for index, _ in found.outer), *(starts[axis] for axis in found.axes)]
        return f"[{', '.join(['{}'] * len(tiles))}]", tiles

    def _block_of(self, value: Expr, side: int, start: Tile) -> Tile:
        """A factor's block, as [M, K] on the left and as [K, N] on the right."""
        e, k, axis = self.emitter, self.product.k, self.axes[side]
        size = e.constant("BLOCK_K", self.schedule.k)
        found = window(value, axis, k, self.dot_dtype) if self.copies_blocks else None
        if found:
            descriptor = e.parameter(found.descriptor({axis: self.blocks[side], k: self.schedule.k}))
            form, tiles = self._coordinates(found, {axis: self.starts[axis], k: start})
            form = f"{{}}.load({form})"
            if found.outer:
                form, tiles = (
                    f"{form}.reshape({{}}, {{}})",
                    [*tiles, *(size if a is k else self.sizes[side] for a in found.axes)],
                )
            form += ".T" * ((found.axes[1] is k) == (side == 1))
            return e.define(form, descriptor, *tiles, name=found.load.tensor.name, dims=frozenset([0, 1]))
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

    def _fast_total(self) -> Tile:
        """For a split product, this is still in the factors' scaled units."""
        return self._unrolled_total() if self.schedule.sweep > 1 else self._looped_total()

    def _looped_total(self) -> Tile:
        e, split = self.emitter, self.schedule.scheme == "split"
        variables = [self._zeros(name) for name in ("total", "correction")[: 1 + split]]
        size = e.constant("BLOCK_K", self.schedule.k)
        with e.block("range({}, {}, {})", *self._k_range(), size, variable="start_k") as start:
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

    def _exact_total(self) -> Tile:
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

    def _margin(self, scaled: Tile) -> Reduce:
        """For each row, how far its smallest result is above what the columns' lost bits could add up to."""
        return Reduce("min", (self.product.n,), (op("abs", self._held(scaled)) - self.operands[1].risk,), 0)

    def _unscaled(self, scaled: Tile) -> Tile:
        return self.emitter.tile(self._held(scaled) * self.operands[0].unscale * self.operands[1].unscale)

    @contextlib.contextmanager
    def _if_unsafe(self, margin: Expr | None) -> Iterator[None]:
        e = self.emitter
        unsafe = cast(op("not", op("ge", margin, self.operands[0].risk)), torch.int32)
        with e.block("{} > 0", e.tile(Reduce("max", (self.product.m,), (unsafe,), 0))):
            e.comment("Rare: an infinity, a NaN, or a range too wide for fp16 halves.")
            yield

    def _total(self) -> Tile:
        e, total = self.emitter, self._fast_total()
        if self.schedule.scheme == "native":
            return total
        margin = self._margin(total)
        result = e.define("{}", self._unscaled(total), name="result", here=True)
        with self._if_unsafe(margin):
            e.update([result], [self._exact_total()])
        return e.current(result)

    def _sweep(self, stored: Sequence[Member], deferred: Deferred, exact: bool) -> Expr | None:
        """Returns the margin of a split product."""
        e, group, n = self.emitter, self.group, self.product.n
        final = [member for member in stored if n not in member.place.axes]
        within = [reduce for reduce in deferred.reductions if n not in reduce.over]
        along = [reduce for reduce in deferred.reductions if n in reduce.over]
        wanted = [*along, *(r.parts[0] for r in find(Reduce, *(m.value for m in final)) if n in r.over)]
        running = []
        for reduce in dict.fromkeys(wanted):
            by_lane = reduce.over == (n,) and self.schedule.lanes
            running.append(Running(e, reduce, (1, self.sizes[1]) if by_lane else None))
        checked = self.schedule.scheme == "split" and not exact
        if checked:
            margin = Running(e, Reduce("min", (n,), (group.total,), 0))
        first = self._first(1)
        with e.block(
            "range({}, {}, {})",
            first,
            e.define("{} + {}", first, self.reach[1], hint="end_n"),
            self.sizes[1],
            variable="start_n",
        ) as start:
            self._bind_side(1, start)
            total = self._exact_total() if exact else self._fast_total()
            if checked:
                margin.set((op("minimum", *margin.state(), self._margin(total)),))
                total = self._unscaled(total)
            self._epilogue(total, [member for member in stored if member not in final])
            deferred.store(e, self._parts_of(within))
            for state in running:
                state.advance()
        for state in running:
            state.finish()
        for member in final:
            e.store(member.place, member.value)
        deferred.store(e, self._parts_of(along))
        for state in running:  # the exact sweep must work them out afresh
            e.forget(state.reduce)
        return margin.state()[0] if checked else None

    def _epilogue(self, total: Tile, stored: Sequence[Member]) -> None:
        e, sides = self.emitter, self.group.sides
        if max(map(len, sides)) > 1:
            total = self._in_runs(total)
        e.remember(self.group.total, total)
        for member in stored:
            dtype = member.place.tensor.meta.dtype
            found = window(member.place, *self.axes, dtype) if self.schedule.tma_store and e.rank == 2 else None
            if (
                found is None
                or found.axes != self.axes
                or dtype.itemsize not in (2, 4)
                or len(e.tile(member.value).dims) < 2
            ):
                e.store(member.place, member.value)
                continue
            form, tiles = self._coordinates(found, self.starts)
            block = e.stored_as(member.value, dtype)
            if found.outer:
                block = e.define(f"{{}}.reshape({'1, ' * len(found.outer)}{{}}, {{}})", block, *self.sizes)
            e.effect(
                f"{{}}.store({form}, {{}})",
                e.parameter(found.descriptor(dict(zip(self.axes, self.blocks)))),
                *tiles,
                block,
            )
            self.kernel.writes.append(member.place.tensor)

    def _in_runs(self, total: Tile) -> Tile:
        """Reshape the tile so that the runs which a reduction covers lie along a dimension of their own."""
        e = self.emitter
        shape: list[Tile] = []
        e.reframe(3)
        for side, axes in enumerate(self.group.sides):
            start, masked = self.starts[self.axes[side]], self.axes[side].extent % self.blocks[side] != 0
            if len(axes) == 1:
                e.bind_block(axes[0], len(shape), self.sizes[side], start, masked)
                shape.append(self.sizes[side])
                continue
            run = e.constant("RUN", axes[1].extent)
            runs = e.constant("BLOCK_RUNS", self.blocks[side] // axes[1].extent)
            e.bind_block(axes[0], len(shape), runs, e.define("{} // {}", start, run), masked)
            e.bind_block(axes[1], len(shape) + 1, run, None, False)
            shape += [runs, run]
        return e.define("{}.reshape({}, {}, {})", total, *shape, name="runs", dims=frozenset(range(3)))
