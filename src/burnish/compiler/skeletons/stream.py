"""The stream skeleton: a block of rows goes through a chain of dots, norms and softmaxes without leaving the chip."""

import contextlib
import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from burnish.compiler import support
from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.fusion import Member
from burnish.compiler.inlining import unrolled
from burnish.compiler.ir.expr import FLOAT, Const, Expr, Load, Op, Position, Reduce, Tensor, find, op, rewrite
from burnish.compiler.ir.index import Axis, constant
from burnish.compiler.ir.reductions import softmax_shift
from burnish.compiler.ir.stages import Stage, indices_of
from burnish.compiler.online import in_one_pass, peak_of, so_far
from burnish.compiler.pieces import in_pieces, is_padded
from burnish.compiler.product import MIN_DEPTH
from burnish.compiler.skeletons import repairs
from burnish.compiler.skeletons.dots import DotEmitter, Operands, dot_dtype
from burnish.compiler.skeletons.operands import Packer
from burnish.compiler.skeletons.partials import Running
from burnish.compiler.skeletons.skipping import live_steps, within_step
from burnish.compiler.streams import StreamGroup, factors_of
from burnish.compiler.tiling import Strip
from burnish.device.cards import Card
from burnish.graph.graph import Names
from burnish.problem.candidate import REPAIR
from burnish.problem.tensors import Meta

CACHED = 2**25
"""Bytes that stay in the L2 cache in whatever order the tiles run."""


@dataclass(frozen=True)
class StreamSchedule:
    rows: int
    step: int  # along a streamed axis
    warps: int
    stages: int
    whole: int = 128  # the longest axis that is held whole though it could be streamed
    parts: int = 1  # how many programs share the streamed axis
    persistent: int = 0  # how many programs on each multiprocessor loop over all the rows, keeping narrow weights
    tma: bool = True
    pieces: bool = False  # whether whole axes that would be much padded are held as two blocks each
    edges: bool = True  # whether a mask of positions is applied only in the steps that its edge crosses


class Passes:
    """A group's values, with the axes that are streamed and the reductions along them in the order that they end."""

    def __init__(self, group: StreamGroup, needed: Container[Tensor], whole: int, pieces: bool) -> None:
        self.group = group
        self.operands: Operands = {}
        stored = [member for tensor, member in group.members.items() if tensor in needed]
        self._survey(stored, [group.column])
        self.streamed: list[Axis] = []
        for axis in sorted(self.axes, key=lambda axis: -axis.extent):
            if axis.extent > whole and not any(axis in pair and set(pair) & set(self.streamed) for pair in self.dots):
                self.streamed.append(axis)
        self.padded = [axis for axis in self.axes if axis not in self.streamed and is_padded(axis)]
        for axis in self.padded * pieces:
            split, halves = in_pieces(stored, axis)
            sums = (r for r in find(Reduce, *(m.value for m in split)) if r.axes - {group.row, *group.fixed})
            if all(factors_of(reduce, group.row) for reduce in sums):  # a piece that is masked whole leaves no dot
                stored = split
                self._survey(stored, [*(other for other in self.axes if other is not axis), *halves])
        values = in_one_pass([member.value for member in stored], group.row, self.streamed)
        self.stored = [replace(member, value=value) for member, value in zip(stored, values)]
        depths: dict[Reduce, int] = {}

        def depth(reduce: Reduce) -> int:
            if reduce not in depths:
                peak = [depth(peak)] if (peak := peak_of(reduce)) else []
                depths[reduce] = max([0, *peak, *(depth(inner) + 1 for inner in self._along_streams(reduce.state))])
            return depths[reduce]

        for reduce in self._along_streams(values):
            depth(reduce)
        keys = dict.fromkeys(sorted(((level, r.over[0]) for r, level in depths.items()), key=lambda key: key[0]))
        self.loops = [[r for r, level in depths.items() if (level, r.over[0]) == key] for key in keys]

    def _survey(self, stored: Sequence[Member], known: Sequence[Axis]) -> None:
        reductions = find(Reduce, *(member.value for member in stored))
        self.axes: list[Axis] = list(dict.fromkeys([*known, *(reduce.over[0] for reduce in reductions)]))
        self.dots = [(r.over[0], other) for r in reductions for other in r.axes.intersection(self.axes)]

    def split_factors(self, names: Names, kept: set[Tensor]) -> list[Stage]:
        """Stages that store the right factor of each plain fp32 dot as fp16 halves."""
        packer, group = Packer(names), self.group
        for reduce in find(Reduce, *(member.value for member in self.stored)):
            factors, other = factors_of(reduce, group.row), reduce.axes.intersection(self.axes)
            if factors and other and dot_dtype(factors) is None and (factors[1], reduce.over[0]) not in self.operands:
                rows = (*(axis for axis in group.fixed if axis in factors[1].axes), *other)
                self.operands[factors[1], reduce.over[0]] = operand = packer.split(factors[1], rows, reduce.over[0])
                kept.update(operand.tensors)
        return packer.stages

    def _along_streams(self, roots: Sequence[Expr]) -> list[Reduce]:
        return [reduce.parts[0] for reduce in find(Reduce, *roots) if reduce.over[0] in self.streamed]

    @property
    def loads_rows(self) -> int:
        """How many whole tiles of rows it reads."""
        return len(
            {load.tensor for load in self.group.loads if self.group.row in load.axes and load.axes & {*self.axes}}
        )

    @functools.cached_property
    def is_uneven(self) -> bool:
        """Whether some rows skip more steps than others. Under a causal mask, the last rows take longest."""
        tests = (support.counts_only_where(reduce) for loop in self.loops for reduce in loop)
        return any(self.group.row in node.axes for test in tests for node in find(Position, test))

    @property
    def shareable(self) -> Axis | None:
        """The streamed axis, if programs can each take a part of it and be merged."""
        if self.group.column in self.streamed:
            return None if any(loop[0].over[0] is self.group.column for loop in self.loops) else self.group.column
        if self.group.has_siblings or self.group.column not in self.axes:
            return None
        simple = len(self.loops) == 1 and all(reduce.kind in ("sum", "max", "min") for reduce in self.loops[0])
        root = next(iter(self.group.members.values())).value
        return self.loops[0][0].over[0] if simple and find(Reduce, root)[-1].over[0] in self.streamed else None


def lower(
    passes: Passes, schedule: StreamSchedule, card: Card, name: str, names: Names
) -> tuple[list[Kernel], list[Stage]]:
    """The kernels, and the stages that merge their parts."""
    main = _Stream(passes, schedule, card, name, passes.operands)
    failed = repairs.flags_for(main.count, names) if passes.operands else None
    parts, stages = main.merging(names)
    with main.emitter.each_tile(main.count, ", disable_licm=True") as tile:
        main.emit(tile, parts)
        if failed and main.emitter.failures:
            repairs.report(main.emitter, failed, tile, main.emitter.current(main.emitter.failures))
    if failed is None:
        return [main.kernel], stages
    plain = replace(schedule, persistent=0, stages=1, tma=False)
    repair = _Stream(passes, plain, card, names.fresh(f"{name}{REPAIR}"), {}, main.part)
    with repairs.each_failed_tile(repair.emitter, failed, card) as tile:
        repair.emit(tile, parts)
    return [main.kernel, repair.kernel], stages


class _Stream:
    def __init__(
        self,
        passes: Passes,
        schedule: StreamSchedule,
        card: Card,
        name: str,
        operands: Operands,
        part: Axis | None = None,
    ) -> None:
        self.passes, self.group, self.schedule = passes, passes.group, schedule
        self.rows = Strip(self.group.row, schedule.rows, schedule.rows)
        shared = passes.shareable if schedule.parts > 1 else None
        self.share = math.ceil(shared.extent / schedule.parts / schedule.step) * schedule.step if shared else 0
        self.part = part or Axis("part", math.ceil(shared.extent / self.share) if shared else 1)
        self.tiles = (self.rows.tile, self.part, *self.group.fixed[::-1])
        self.count = math.prod(axis.extent for axis in self.tiles)
        if passes.is_uneven and sum(tensor.meta.nbytes for tensor in {x.tensor for x in self.group.loads}) <= CACHED:
            self.tiles = (*self.tiles[1:], self.rows.tile)
        results = ", ".join(dict.fromkeys(member.stage.target.name for member in passes.stored))
        summary = f"Computes {results} through {len(passes.dots)} dots, storing nothing between them."
        self.kernel = Kernel(name, summary, min(self.count, card.processors * schedule.persistent or self.count))
        self.kernel.options |= {"num_warps": schedule.warps, "num_stages": schedule.stages}
        copies = schedule.tma and card.has_tma and schedule.rows >= 64
        self.emitter = DotEmitter(self.kernel, self.group.row, frozenset(passes.axes), copies, operands)

    def emit(self, tile: Tile, parts: Mapping[Reduce, Load]) -> None:
        """With `parts`, those are stored and not the results."""
        e, row = self.emitter, self.group.row
        for axis in self.passes.axes:
            if axis not in self.passes.streamed:
                e.bind_whole(axis)
        longest_first = e.define("{} - {}", self.count - 1, tile, name="from_end") if self.passes.is_uneven else tile
        e.bind_digits(longest_first, self.tiles)
        size = e.constant("BLOCK_M", self.rows.block)
        e.bind_block(row, 0, size, e.index(self.rows.first), row.extent % self.rows.block != 0)
        e.begin_tile()
        if self.rows.block >= 64:
            e.turn_rows([member.value for member in self.passes.stored])
        for loop in self.passes.loops:
            self._reduce(loop)
        for reduce, place in parts.items():
            e.store(place, reduce)
        if not parts:
            self._store()

    @contextlib.contextmanager
    def _along(self, axis: Axis, test: Expr) -> Iterator[Tile]:
        """A loop over this program's share of the axis, without the steps where the test cannot hold."""
        e, step = self.emitter, self.schedule.step
        first, end = literal(0), literal(axis.extent)
        if live := live_steps(e, test, axis, step, [self.rows], self.group.fixed):
            first, end = (e.define("{} * {}", bound, step, name=name) for bound, name in zip(live, ("first", "end")))
        if axis is self.passes.shareable and self.part.extent > 1:
            own = e.index(self.part.index * self.share)
            first = e.define("tl.maximum({}, {})", first, own, name="first")
            end = e.define("tl.minimum({}, {} + {})", end, own, self.share, name="end")
        with e.block("range({}, {}, {})", first, end, e.constant("BLOCK_N", step), variable="start") as start:
            e.bind_step(axis, step, start)
            yield start

    def _mask_at_edges(self, loop: Sequence[Reduce], start: Tile) -> None:
        """Work out each choice between scores and a constant, with a branch around the steps that keep them all."""
        e, (axis,), size = self.emitter, loop[0].over, self.schedule.step
        step, own = Axis("step", math.ceil(axis.extent / size)), Axis(axis.name, axis.extent)
        e.bind(step, e.define("{} // {}", start, size, hint="step"))
        for choice in find(Op, *(reduce.state[0] for reduce in loop if reduce.kind == "max")):
            if choice.name != "where" or choice.args[0].axes != {axis, self.group.row} or choice.dtype != FLOAT:
                continue
            test, scores, fill = choice.args
            test, scores, fill = (op("not", test), fill, scores) if isinstance(scores, Const) else (test, scores, fill)
            crossed = within_step(op("not", test), axis, step, size, [self.rows], self.group.fixed)
            if isinstance(fill, Const) and test.axes <= scores.axes and not isinstance(crossed, Const):
                variable = e.define("{}", e.tile(scores), name="scores", here=True)
                with e.block("{}", e.tile(crossed)):
                    e.bind_block(own, 1, e.constant("BLOCK_N", size), e.current(start), axis.extent % size != 0)
                    kept = e.tile(rewrite(test, {axis: own.index}))
                    e.update([variable], [e.define("tl.where({}, {}, {})", kept, e.current(variable), e.value(fill))])
                e.remember(choice, e.current(variable))

    def _reduce(self, loop: Sequence[Reduce]) -> None:
        e = self.emitter
        running = {reduce: Running(e, reduce) for reduce in loop}
        peaks = dict.fromkeys(peak for reduce in loop if (peak := peak_of(reduce)) in running)
        test = functools.reduce(Expr.__or__, map(support.counts_only_where, loop))
        with self._along(loop[0].over[0], test) as start:
            if self.schedule.edges and self.passes.is_uneven:
                self._mask_at_edges(loop, start)
            shrink: dict[Reduce | None, Expr] = {}
            latest = {}
            for peak in peaks:
                (before,) = running[peak].state()
                latest[peak] = now = op("maximum", before, peak)
                e.remember(so_far(peak), e.tile(now))
                shrink[peak] = op("exp_of_difference", before, softmax_shift(now))
            updates = {}
            for reduce in (reduce for reduce in loop if reduce.kind == "sum"):
                before = running[reduce].state()[0] * shrink.get(peak_of(reduce), 1)
                updates[reduce] = e.accumulated(reduce, before)
            for reduce, state in running.items():
                if reduce not in updates and reduce not in latest:
                    state.advance()
            for reduce, tile in (*updates.items(), *((peak, e.tile(now)) for peak, now in latest.items())):
                e.update(running[reduce].variables, [tile])
        for reduce, state in running.items():
            state.finish()
            if reduce.kind == "max":
                e.known[-1][so_far(reduce)] = e.tile(reduce)

    def _store(self) -> None:
        e, column = self.emitter, self.group.column
        wide = [
            member for member in self.passes.stored if column in member.place.axes and column in self.passes.streamed
        ]
        for member in self.passes.stored:
            if member not in wide:
                e.store(member.place, member.value)
        if wide:
            with self._along(column, support.ALWAYS):
                for member in wide:
                    e.store(member.place, member.value)

    def merging(self, names: Names) -> tuple[dict[Reduce, Load], list[Stage]]:
        """Where programs share the reductions: the place for each part, a stage to merge each, and those that work
        out the group's members from them."""
        if self.part.extent == 1 or self.passes.shareable is self.group.column:
            return {}, []
        group, (member, *riders), (loop,) = self.group, self.passes.stored, self.passes.loops
        name, stages = member.stage.target.name, []
        parts: dict[Reduce, Load] = {}
        merged: dict[Expr, Expr] = {}

        def axes_of(reduce: Reduce) -> tuple[Axis, ...]:
            return (*group.fixed, group.row, *[group.column] * (group.column in reduce.axes))

        for reduce in sorted(loop, key=lambda reduce: reduce.kind == "sum"):
            axes, shape = axes_of(reduce), tuple(axis.extent for axis in axes_of(reduce))
            stored = Tensor(names.fresh(f"{name}_part"), Meta.dense((self.part.extent, *shape), reduce.dtype))
            parts[reduce] = stored[indices_of((self.part, *axes))]
            value: Expr = parts[reduce]
            if peak := peak_of(reduce):
                value *= op("exp_of_difference", parts[peak], softmax_shift(merged[peak]))
            if self.part.extent >= MIN_DEPTH:  # each column merges its row's statistics too, which saves a kernel
                axes = max(map(axes_of, loop), key=len)
            target = Tensor(names.fresh(f"{name}_merged"), Meta.dense(tuple(a.extent for a in axes), reduce.dtype))
            stages.append(_stage(target, axes, Reduce(reduce.kind, (self.part,), (value,), 0)))
            merged[reduce] = target[indices_of(axes)]
        first, *others = (rewrite(own.value, {}, lambda node: merged.get(node, node)) for own in (member, *riders))
        stages.append(replace(member.stage, value=rewrite(first, group.positions)))
        for rider, value in zip(riders, others):
            value = rewrite(value, {group.column: constant(0)})
            stages.append(Stage(rider.stage.target, (*group.fixed, group.row), value, rider.place.indices))
        return parts, stages


def _stage(target: Tensor, axes: Sequence[Axis], value: Reduce) -> Stage:
    own = {axis: Axis(axis.name, axis.extent) for axis in (*axes, *value.over)}
    renamed = rewrite(value, {old: new.index for old, new in own.items()})
    return unrolled(Stage(target, tuple(own[axis] for axis in axes), renamed))
