"""The contraction skeleton: prologue → dots → epilogue, where the epilogue may reduce along either side of the tile."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import torch

from burnish.compiler import support
from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.fusion import Member, ProductGroup
from burnish.compiler.ir.expr import FLOAT, Load, Reduce, Tensor, cast, find
from burnish.compiler.ir.index import Axis, Index, constant
from burnish.compiler.ir.stages import Stage
from burnish.compiler.monotone import extrema_first
from burnish.compiler.skeletons import repairs
from burnish.compiler.skeletons.blocks import blocks_of
from burnish.compiler.skeletons.main_loop import MainLoop, ProductSchedule
from burnish.compiler.skeletons.operands import Operand
from burnish.compiler.skeletons.partials import Deferred, Running, divide, finishing, partial_tensors
from burnish.compiler.skeletons.unfolding import unfolded
from burnish.compiler.tiling import Strip
from burnish.device.cards import Card
from burnish.graph.graph import Names
from burnish.problem.candidate import REPAIR


def lower(
    skeleton: Callable[..., "Contraction"],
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
    main = skeleton(
        group,
        operands,
        schedule,
        card,
        name,
        Axis("part", math.ceil(product.k.extent / schedule.depth(product.k.extent))),
    )
    if main.loop.part.extent > 1:
        stage, deferred = product.stage, Deferred(names)
        assert isinstance(stage.reduction, Reduce)
        tensors = partial_tensors(stage.target.name, stage.reduction, stage.target.shape, main.loop.part.extent, names)
        stored = [Member(stage, tensors[0][(*product.at, main.loop.part.index)], group.total)]
        stages = [finishing(stage, "sum", tensors, Axis("part", main.loop.part.extent))]
    else:
        deferred, stored = divide(group, needed, lambda reduce: main.parts(reduce)[0], names)
        stages = deferred.stages
    if not main.loop.can_fail:
        return [main.emit(stored, deferred, None)], stages
    failed = repairs.flags_for(main.count, names)
    plain = replace(
        schedule, persistent=0, lanes=False, tma_store=False, warps=max(schedule.warps, 8 * (schedule.m > 64))
    )
    repair = skeleton(group, operands, plain, card, names.fresh(f"{name}{REPAIR}"), main.loop.part)
    return [main.emit(stored, deferred, failed), repair.emit_repair(stored, deferred, failed)], stages


def _is_swept(load: Load, k: Axis) -> bool:
    """Not a table that is gathered from, nor a vector."""
    return k in load.axes and len(load.axes) > 1 and not load.children


class Contraction:
    def __init__(
        self,
        group: ProductGroup,
        operands: Sequence[Operand],
        schedule: ProductSchedule,
        card: Card,
        name: str,
        part: Axis,
    ) -> None:
        self.group, self.schedule, self.tiling = group, schedule, group.tiling
        self.product = product = group.product
        shape = " × ".join(str(a.extent) for a in (product.batch, product.m, product.n, product.k) if a.extent > 1)
        scheme = {"split": "fp32 product as three fp16 ones", "native": "product"}[schedule.scheme]
        self.kernel = Kernel(name, f"A {shape} {scheme}, with its epilogue.", 0)
        self.kernel.options |= {"num_warps": schedule.warps, "num_stages": schedule.stages}
        loads = find(Load, *(half for operand in operands for half in operand.halves))
        self.kernel.swept = [*dict.fromkeys(load.tensor for load in loads if _is_swept(load, product.k))]
        self.emitter = Emitter(self.kernel, 2)
        self.loop = MainLoop(self.emitter, product, self.tiling, operands, schedule, card, part)
        self.card, self.exact = card, False
        self.patches = self._swept()
        self.sweep, self.sides = self._grid()
        self.count = math.prod(
            a.extent for a in (*self.sides[0], *self.sides[1], self.sweep, self.loop.part, product.batch)
        )
        self.kernel.programs = min(self.count, card.processors * schedule.persistent or self.count)

    def _swept(self) -> tuple[Strip, ...]:
        """The strips of the patches that a program goes along."""
        side = self.tiling.patch_side
        return self.tiling.sides[side] if side is not None and self.schedule.sweep > 1 else ()

    def _grid(self) -> tuple[Axis, list[list[Axis]]]:
        """Which sweep a program takes, and which tile along the other strips of each side."""
        sweep = Axis("sweep", math.ceil(math.prod(strip.tiles for strip in self.patches) / self.schedule.sweep))
        return sweep, [[strip.tile for strip in side if strip not in self.patches] for side in self.tiling.sides]

    def parts(self, reduce: Reduce) -> tuple[int, Index]:
        """How many tiles share a reduction, and which of them this is."""
        count, index = 1, constant(0)
        for strip in self.group.spanned(reduce):
            count, index = count * strip.tiles, index * strip.tiles + strip.tile.index
        return count, index

    def _parts_of(self, reductions: Sequence[Reduce]) -> dict[Reduce, Index]:
        return {reduce: self.parts(reduce)[1] for reduce in reductions}

    def emit(self, stored: Sequence[Member], deferred: Deferred, failed: Tensor | None) -> Kernel:
        """Each tile says in `failed` whether its results cannot be trusted."""
        e = self.emitter
        with e.each_tile(self.count, ", flatten=True") as tile:
            failures = self._tile(tile, stored, deferred)
            if failed and failures:
                repairs.report(e, failed, tile, failures)
        return self.kernel

    def emit_repair(self, stored: Sequence[Member], deferred: Deferred, failed: Tensor) -> Kernel:
        self.exact = True
        with repairs.each_failed_tile(self.emitter, failed, self.card) as tile:
            self._tile(tile, stored, deferred)
        return self.kernel

    def _tile(self, tile: Tile, stored: Sequence[Member], deferred: Deferred) -> Tile | None:
        """Returns its failures, if it can have any."""
        results = [*deferred.reductions, *(member.value for member in stored)]
        self.loop.needed = support.matters_only_where(self.group.total, results)
        self._locate(tile)
        if self.schedule.sweep > 1:
            return (self._sweep_patches if self.patches else self._sweep_columns)(stored, deferred)
        self._bind_tile()
        return self._results(stored, deferred, deferred.reductions)

    def _total(self) -> Tile:
        return self.loop.exact_total() if self.exact else self.loop.fast_total()

    def _results(self, stored: Sequence[Member], deferred: Deferred, reductions: Sequence[Reduce]) -> Tile | None:
        """The main loop and the epilogue, which stores those members and reductions. Returns any failures."""
        e, group, loop, failures = self.emitter, self.group, self.loop, None
        total = self._total()
        if self.schedule.scheme == "split" and not self.exact:
            total, failures = loop.checked(total)
        total = unfolded(e, group, total, {strip: self._size(strip) for strip in self.tiling.strips}, loop.starts)
        e.remember(group.unscaled if self.exact else group.total, total)
        if self.product.estimate and not self.exact:
            failures = self._failure_of_estimate(total)
        if self.tiling.mapping:
            results = [*reductions, *(member.value for member in stored)]
            for reduce, value in extrema_first(group.unscaled if self.exact else group.total, results):
                e.remember(reduce, e.tile(value))
        for member in stored:
            if not (self.schedule.tma_store and self._store_block(member)):
                e.store(member.place, member.value)
        deferred.store(e, self._parts_of(reductions))
        return failures

    def _failure_of_estimate(self, total: Tile) -> Tile:
        """Each channel's largest result in the tile must be finite, and zero or above its floor."""
        e, floor = self.emitter, self.group.floor
        if floor is None:
            return e.define(
                "(~(tl.abs({}) < float('inf'))).to(tl.int32)",
                e.collapse(total, self._pooled(total), "sum", FLOAT),
                name="failure",
            )
        peak = e.hold(e.collapse(e.define("tl.abs({})", total), e.patch, "max", FLOAT), FLOAT, floor.axes)
        flags = e.tile(cast(repairs.fails(peak, floor), torch.int32))
        return e.collapse(flags, self._pooled(flags), "max", torch.int32)

    def _pooled(self, tile: Tile) -> frozenset[int]:
        """The dimensions along which failures are merged at once."""
        return tile.dims

    def _locate(self, tile: Tile) -> None:
        e, sides = self.emitter, self.sides
        rows, columns = (math.prod(axis.extent for axis in side) for side in sides)
        e.bind_digits(tile, (self.sweep, self.loop.part, self.product.batch), rows * columns)
        if self.count > rows * columns:
            tile = e.define("{} % {}", tile, rows * columns, name="tile")
        # As many rows of tiles run together as can keep their left factor in the L2 cache.
        together = max(8, 2**24 // (self.schedule.m * self.loop.depth * self.product.dtype.itemsize))
        if self.tiling.mapping:  # tiles that read the same pixels, or neighbouring ones, run together
            sides = sides[::-1] if self.schedule.swap else sides
        elif together < rows and columns > 1:
            tile = e.define("grouped_tile({}, {}, {}, {})", tile, rows, columns, together, name="tile")
        e.bind_digits(tile, [axis for side in sides for axis in reversed(side)])

    def _side(self, strip: Strip) -> int:
        return int(strip in self.tiling.sides[1])

    def _size(self, strip: Strip) -> Tile:
        side = self._side(strip)
        whole = strip.block == (self.schedule.m, self.schedule.n)[side]
        return (
            self.loop.sizes[side] if whole else self.emitter.constant(f"BLOCK_{strip.axis.name.upper()}", strip.block)
        )

    def _first(self, strip: Strip) -> Tile:
        e, axis = self.emitter, strip.axis
        if strip.tiles == 1:
            return literal(0)
        number = e.bindings[strip.tile].position
        size = self._size(strip) if strip.reach == strip.block else strip.reach
        return e.block_start(number, size, axis.extent, f"first_{axis.name}") if strip.reach > 1 else number

    def _bind(self, strip: Strip, start: Tile) -> None:
        self.loop.starts[strip.axis] = start
        if strip.block == 1:
            self.emitter.bind(strip.axis, start)
        else:
            masked = strip.axis.extent % strip.reach != 0
            self.emitter.bind_block(strip.axis, self._side(strip), self._size(strip), start, masked)

    def _bind_tile(self) -> None:
        for strip in self.tiling.strips:
            if strip.reach == strip.block:
                self._bind(strip, self._first(strip))

    def _failures(self, by_row: bool) -> Tile | None:
        """A variable to gather them in, along a sweep."""
        if self.exact or not self.loop.can_fail:
            return None
        if not by_row:
            return self.emitter.define("tl.full((), 0, tl.int32)", name="failures", here=True)
        rows = self.loop.sizes[0]
        return self.emitter.define("tl.zeros(({}, 1), tl.int32)", rows, name="failures", dims=frozenset([0]), here=True)

    def _gather(self, gathered: Tile | None, failures: Tile | None) -> None:
        if gathered and failures:
            self.emitter.update([gathered], [self.emitter.define("{} | {}", self.emitter.current(gathered), failures)])

    def _sweep_patches(self, stored: Sequence[Member], deferred: Deferred) -> Tile | None:
        """The weights stay on chip while the patches go by."""
        e, count, failures = self.emitter, math.prod(strip.tiles for strip in self.patches), self._failures(False)
        first = e.define("{} * {}", e.index(self.sweep.index), self.schedule.sweep, name="first_patch")
        end = e.define("tl.minimum({} + {}, {})", first, self.schedule.sweep, count, name="end_patch")
        with e.block("range({}, {})", first, end, variable="patch") as number:
            e.bind_digits(number, [strip.tile for strip in reversed(self.patches)])
            self._bind_tile()
            self._gather(failures, self._results(stored, deferred, deferred.reductions))
        return failures and e.current(failures)

    def _sweep_columns(self, stored: Sequence[Member], deferred: Deferred) -> Tile | None:
        """The left factor stays on chip, and so do reductions along N."""
        e, n, (strip,) = self.emitter, self.product.n, self.tiling.sides[1]
        self._bind_tile()
        final = [member for member in stored if n not in member.place.axes]
        within = [reduce for reduce in deferred.reductions if n not in reduce.over]
        along = [reduce for reduce in deferred.reductions if n in reduce.over]
        wanted = [*along, *(r.parts[0] for r in find(Reduce, *(m.value for m in final)) if n in r.over)]
        running = []
        for reduce in dict.fromkeys(wanted):
            by_lane = reduce.over == (n,) and self.schedule.lanes
            running.append(Running(e, reduce, (1, self.loop.sizes[1]) if by_lane else None))
        failures, first = self._failures(True), self._first(strip)
        end = e.define("{} + {}", first, strip.reach, hint="end_n")
        with e.block("range({}, {}, {})", first, end, self.loop.sizes[1], variable="start_n") as start:
            self._bind(strip, start)
            self._gather(
                failures, self._results([member for member in stored if member not in final], deferred, within)
            )
            for state in running:
                state.advance()
        for state in running:
            state.finish()
        for member in final:
            e.store(member.place, member.value)
        deferred.store(e, self._parts_of(along))
        return failures and e.current(failures)

    def _store_block(self, member: Member) -> bool:
        """Through TMA, if it can be."""
        e, dtype, (m, n) = self.emitter, member.place.tensor.meta.dtype, (self.product.m, self.product.n)
        found = blocks_of(member.place, {m: self.schedule.m, n: self.schedule.n}, dtype)
        if (
            not found
            or found.sides[-1].axis is not n
            or dtype.itemsize not in (2, 4)
            or len(e.tile(member.value).dims) < 2
        ):
            return False
        descriptor, form, tiles = found.address(e, self.loop.starts, {})
        block = e.stored_as(member.value, dtype)
        if len(found.sides) > 2:
            block = e.define("{}.reshape(1, {}, {})", block, *self.loop.sizes)
        e.effect(f"{{}}.store({form}, {{}})", descriptor, *tiles, block)
        self.kernel.writes.append(member.place.tensor)
        return True
