"""The rows skeleton: pointwise work, reductions and scans.

A program takes a block of rows. Along each column axis it holds the rows whole, or loops over them. When rows are few
or very long, several programs share the longest axis.
"""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.fusion import Member, RowsGroup
from burnish.compiler.ir.expr import Expr, Reduce, Scan, Tensor, const, find, op, position
from burnish.compiler.ir.index import Axis
from burnish.compiler.ir.reductions import COMBINERS, identity, in_simple_kinds, softmax_shift
from burnish.compiler.ir.stages import Stage
from burnish.compiler.skeletons.partials import Running, divide, partial_tensors, settle
from burnish.compiler.tiling import power_of_two
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta

COUNTER_STRIDE = 64
"""Counters lie in cache lines of their own, so that those who poll one do not hold up another."""


@dataclass(frozen=True)
class RowsSchedule:
    rows: int
    columns: int
    warps: int
    parts: int = 1  # how many programs share the longest columns
    lanes: bool = False  # see `Running`
    exchange: bool = False  # whether those programs swap partial results and carry on, each holding its own part
    early: bool = False  # whether an exchange may start while its counters are being cleared, as Hopper allows
    streams: bool = False  # whether what is read just once is marked to leave the cache first

    def share(self, extent: int) -> int:
        """How much of the longest columns one program covers."""
        return math.ceil(extent / self.parts / self.columns) * self.columns


def levels(roots: Sequence[Expr]) -> list[list[Reduce]]:
    """The reductions in `roots`. Each needs only those in earlier lists."""
    depth: dict[Reduce, int] = {}
    for reduce in find(Reduce, *roots):
        depth[reduce.parts[0]] = 1 + max((depth[inner.parts[0]] for inner in find(Reduce, *reduce.state)), default=-1)
    return [[reduce for reduce in depth if depth[reduce] == level] for level in range(len(set(depth.values())))]


def lower(
    group: RowsGroup, schedule: RowsSchedule, needed: Container[Tensor], name: str, names: Names
) -> tuple[list[Kernel], list[Stage]]:
    """The kernels, and the stages that remain to finish what they start. Later stages read the `needed` members."""
    longest = group.longest
    parts = math.ceil(longest.extent / schedule.share(longest.extent)) if longest else 1
    deferred, stored = divide(group, needed, lambda _: parts, names)
    roots = [*deferred.reductions, *(root for member in stored for root in (member.value, member.place))]

    kernels, totals = [], {}
    if split_scans := [scan for scan in find(Scan, *roots) if scan.axis is longest and parts > 1]:
        first = _Rows(group, schedule, parts, names.fresh(f"{name}_totals"), "The total of each part of a scan.", names)
        totals = first.store_totals(split_scans)
        kernels.append(first.kernel)
    summary = f"Computes {', '.join(member.stage.target.name for member in stored)}." if stored else "Partial results."
    main = _Rows(group, schedule, parts, name, summary, names, totals)
    main.reduce(roots)
    deferred.store(main.emitter, dict.fromkeys(deferred.reductions, main.part.index))
    main.store(stored)
    return [*kernels, *main.clearing(), main.kernel], deferred.stages


class _Rows:
    def __init__(
        self,
        group: RowsGroup,
        schedule: RowsSchedule,
        parts: int,
        name: str,
        summary: str,
        names: Names,
        totals: dict[Scan, Tensor] | None = None,
    ) -> None:
        self.group, self.schedule, self.names, self.totals = group, schedule, names, totals or {}
        row, self.part = group.row, Axis("part", parts)
        self.kernel = Kernel(name, summary, math.ceil(row.extent / schedule.rows) * parts)
        self.counters: list[Tensor] = []
        self.kernel.options["num_warps"] = schedule.warps
        self.emitter = e = Emitter(self.kernel, (schedule.rows > 1) + bool(group.used_columns))
        e.read_once = group.row.axes | ({group.longest} if group.longest else set()) if schedule.streams else None
        program = e.define("tl.program_id(0)", hint="program")
        if parts > 1:
            e.bind(self.part, e.define("{} % {}", program, parts, name="part"))
            program = e.define("{} // {}", program, parts, hint="row")
        if schedule.rows > 1:
            size = e.constant("BLOCK_ROWS", schedule.rows)
            e.bind_block(row, 0, size, e.block_start(program, size, row.extent), row.extent % schedule.rows != 0)
        else:
            e.bind(row, program)
        self.looped = [axis for axis in group.used_columns if self._share(axis) > self._block(axis)]
        for axis in group.used_columns:
            if axis not in self.looped:
                self._bind(axis, self._first(axis))

    def _block(self, axis: Axis) -> int:
        return min(power_of_two(axis.extent), self.schedule.columns)

    def _is_shared(self, axis: Axis) -> bool:
        return axis is self.group.longest and self.part.extent > 1

    def _share(self, axis: Axis) -> int:
        return self.schedule.share(axis.extent) if self._is_shared(axis) else axis.extent

    def _first(self, axis: Axis) -> Tile | None:
        """Where this program's share of the axis starts, if it is shared."""
        if not self._is_shared(axis):
            return None
        return self.emitter.block_start(
            self.emitter.bindings[self.part].position, self._share(axis), axis.extent, "first"
        )

    def _size(self, axis: Axis) -> Tile:
        return self.emitter.constant("BLOCK_COLS" if axis is self.group.longest else "BLOCK_SHORT", self._block(axis))

    def _bind(self, axis: Axis, start: Tile | None) -> None:
        masked = axis.extent % (self._share(axis) if self._is_shared(axis) else self._block(axis)) != 0
        self.emitter.bind_block(axis, self.emitter.rank - 1, self._size(axis), start, masked)

    @contextmanager
    def _along(self, axis: Axis | None, roots: Sequence[Expr]) -> Iterator[None]:
        """Within this, `axis` is bound and the scans along it in `roots` have their values."""
        e = self.emitter
        scans = [scan for scan in find(Scan, *roots) if scan.axis is axis and e.recall(scan) is None]
        if axis not in self.looped:
            for scan in scans:
                self._continue(scan, self._before(scan))
            yield
            return
        carries = {scan: Running(e, Reduce(scan.kind, (axis,), (scan.value,), 0)) for scan in scans}
        for scan, carry in carries.items():
            if (before := self._before(scan)) is not None:
                carry.set((op(COMBINERS[scan.kind], *carry.state(), before),))
        first, share = self._first(axis), self._share(axis)
        bounds = (0, share) if first is None else (first, e.define("{} + {}", first, share))
        with e.block("range({}, {}, {})", *bounds, self._size(axis), variable="start") as start:
            self._bind(axis, start)
            for scan, carry in carries.items():
                self._continue(scan, *carry.state())
            yield
            for carry in carries.values():
                carry.advance()

    def _continue(self, scan: Scan, before: Expr | None) -> None:
        e = self.emitter
        within = e.hold(e.scan_block(scan), scan.dtype, scan.axes)
        e.remember(scan, e.tile(within if before is None else op(COMBINERS[scan.kind], before, within)))

    def _before(self, scan: Scan) -> Expr | None:
        """The total of the parts that come before this program's."""
        if scan not in self.totals:
            return None
        other = self._all_parts()
        total = self.totals[scan][self.group.row.index, other.index]
        earlier = op(
            "where", op("lt", position(other.index), position(self.part.index)), total, identity(scan.kind, scan.dtype)
        )
        return Reduce(scan.kind, (other,), (earlier,), 0)

    def _all_parts(self) -> Axis:
        e, axis = self.emitter, Axis("other", self.part.extent)
        size = power_of_two(axis.extent)
        e.bind_block(axis, e.rank - 1, e.constant("BLOCK_PARTS", size), None, size != axis.extent)
        return axis

    def reduce(self, roots: Sequence[Expr]) -> None:
        """Work out every reduction in `roots`, over as much of its axis as this program has."""
        e = self.emitter
        for level in levels(roots):
            for axis in dict.fromkeys(reduce.over[0] for reduce in level):
                chosen = [reduce for reduce in level if reduce.over[0] is axis]
                lanes = (e.rank - 1, self._size(axis))
                running = [
                    Running(e, reduce, lanes if self.schedule.lanes or reduce.kind in COMBINERS else None)
                    for reduce in chosen * (axis in self.looped)
                ]
                with self._along(axis, chosen):
                    for state in running:
                        state.advance()
                for state in running:
                    state.finish()
                if self.schedule.exchange and self._is_shared(axis):
                    self._exchange(chosen)

    def _store_parts(self, reduce: Reduce) -> list[Tensor]:
        row = self.group.row
        tensors = partial_tensors("part", reduce, (row.extent,), self.part.extent, self.names)
        for tensor, value in zip(tensors, reduce.parts):
            self.emitter.store(tensor[row.index, self.part.index], value)
        return tensors

    def _exchange(self, reductions: Sequence[Reduce]) -> None:
        e, row = self.emitter, self.group.row
        published = [self._store_parts(reduce) for reduce in reductions]
        arrivals = Tensor(self.names.fresh("arrivals"), Meta((row.extent,), (COUNTER_STRIDE,), torch.int32))
        wait = f"wait_for_all({{}} + {{}}, {self.part.extent}, {self.schedule.early})"
        e.effect(wait, e.parameter(arrivals), e.index(arrivals[(row.index,)].offset))
        self.kernel.exchanges += 1
        self.counters.append(arrivals)
        other = self._all_parts()
        for reduce, tensors in zip(reductions, published):
            loads = tuple(tensor[row.index, other.index] for tensor in tensors)
            for load in loads:
                e.remember(load, e.load(load, options=", volatile=True"))
            whole = Reduce(reduce.kind, (other,), loads, 0).parts
            own = e.hold(e.tile(reduce.parts[0]), reduce.dtype, reduce.axes)
            weights = self._softmax_weights(reduce)
            settle(e, reduce, whole)
            if weights is not None:  # exp(x - peak) = exp(x - own) exp(own - peak), and the first is known already
                shift = softmax_shift(reduce.parts[0])
                rescaled = weights * op("exp_of_difference", own, shift)
                e.remember(op("exp_of_difference", reduce.state[0], shift), e.tile(rescaled))

    def _softmax_weights(self, reduce: Reduce) -> Expr | None:
        """The terms of a softmax's sum, while they are still relative to this program's own peak."""
        if reduce.kind != "softmax":
            return None
        terms = op("exp_of_difference", reduce.state[0], softmax_shift(in_simple_kinds(reduce, None)[0]))
        return self.emitter.hold(self.emitter.tile(terms), terms.dtype, terms.axes)

    def clearing(self) -> list[Kernel]:
        """The kernel that zeroes the counters of this one's exchanges, if it has any."""
        if not self.counters:
            return []
        row, block = self.group.row, min(power_of_two(self.group.row.extent), 1024)
        kernel = Kernel(self.names.fresh("clear_arrivals"), "Zeroes the counters.", math.ceil(row.extent / block))
        e = Emitter(kernel, 1)
        if self.schedule.early:
            e.effect("let_next_kernel_start()")
            self.kernel.options["launch_pdl"] = True
        size = e.constant("BLOCK_ROWS", block)
        e.bind_block(row, 0, size, e.block_start(e.define("tl.program_id(0)"), size, row.extent), True)
        for counter in self.counters:
            e.store(counter[(row.index,)], const(0, torch.int32))
        return [kernel]

    def store_totals(self, scans: Sequence[Scan]) -> dict[Scan, Tensor]:
        totals = {scan: Reduce(scan.kind, (scan.axis,), (scan.value,), 0) for scan in scans}
        self.reduce(list(totals.values()))
        return {scan: self._store_parts(total)[0] for scan, total in totals.items()}

    def store(self, members: Sequence[Member]) -> None:
        for axis in (None, *self.group.used_columns):
            own = [member for member in members if next(iter(member.axes - {self.group.row}), None) is axis]
            if own:
                with self._along(axis, [member.value for member in own]):
                    for member in own:
                        self.emitter.store(member.place, member.value, member.stage.merges, repeats=member.axes)
