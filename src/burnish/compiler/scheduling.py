"""From a program to its kernels: group by group, each with the schedule that was asked for or else the likeliest."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from burnish.compiler.codes import codes_in
from burnish.compiler.emit.tiles import Kernel
from burnish.compiler.followers import follower_of
from burnish.compiler.form import Form
from burnish.compiler.fusion import Group, ProductGroup, RowsGroup, contractions_last, grown, remaining
from burnish.compiler.ir.expr import ROUNDINGS, Expr, Load, Tensor, find
from burnish.compiler.ir.index import Axis
from burnish.compiler.ir.stages import Program, Stage
from burnish.compiler.product import Product, as_product
from burnish.compiler.recurrence import Recurrence
from burnish.compiler.skeletons import (
    coded_schedules,
    contraction,
    contraction_schedules,
    loop,
    patch_schedules,
    rows,
    rows_schedules,
    segments,
    stream,
    stream_schedules,
    walk_schedules,
    walking,
    wavefront,
    window,
    window_schedules,
)
from burnish.compiler.skeletons.main_loop import ProductSchedule
from burnish.compiler.skeletons.operands import Operand, Packer
from burnish.compiler.skeletons.rows import RowsSchedule
from burnish.compiler.skeletons.segments import SegmentSchedule
from burnish.compiler.skeletons.stream import Passes, StreamSchedule
from burnish.compiler.skeletons.window import WindowSchedule
from burnish.compiler.streams import stream_of
from burnish.compiler.tiling import Tiling
from burnish.compiler.windows import WindowGroup
from burnish.device.cards import Card
from burnish.graph.graph import Names
from burnish.problem.sizes import largest, typical

Schedule = (
    RowsSchedule
    | ProductSchedule
    | WindowSchedule
    | StreamSchedule
    | SegmentSchedule
    | loop.LoopSchedule
    | wavefront.WavefrontSchedule
)
S = TypeVar("S", bound=Schedule)
Lowered = tuple[list[Kernel], list[Stage]]
"""A group's kernels, and the stages that are left."""


@dataclass(frozen=True)
class Menu:
    """The choices for one group."""

    chosen: Schedule
    seeds: Sequence[Schedule]
    neighbours: Sequence[Schedule] = ()
    traffic: int = 0  # bytes, of a rows kernel

    def offers(self, schedule: RowsSchedule) -> bool:
        return any(option in self.seeds for option in (schedule, *rows_schedules.neighbours(schedule)))


def _touched(stage: Stage) -> list[Tensor]:
    return [*(load.tensor for load in stage.loads), *[stage.target] * bool(stage.at)]


def _in_numbers(schedule: S) -> S:
    return replace(schedule, **{name: largest(value) for name, value in vars(schedule).items()})  # type: ignore[arg-type]


class Scheduler:
    def __init__(self, card: Card, wanted: Mapping[str, Schedule], names: Names, form: Form) -> None:
        self.card, self.wanted, self.names, self.form = card, wanted, names, form
        self.streams: dict[Stage, tuple[Passes, StreamSchedule]] = {}
        self.menus: dict[str, Menu] = {}
        self.products: dict[Stage, tuple[Product, Tiling, ProductSchedule, list[Operand]]] = {}

    def kernels(self, program: Program) -> tuple[list[Kernel], list[Kernel]]:
        """Those that run once on the weights, and those that run on each call."""
        frozen, kept = set(program.frozen), set(program.outputs)
        stages: list[Stage] = []
        ordered = contractions_last(program.stages)
        ordered = self._plan_streams(ordered, kept, frozen) if self.form.streams else ordered
        streamed = self._streamed
        for place, stage in enumerate(ordered):
            packings = []
            if stage in self.streams:
                packings = self.streams[stage][0].split_factors(self.names, kept)
            elif stage not in streamed and (product := as_product(stage)):
                packings = self._plan(product, ordered[place + 1 :], kept, frozen)
            for packing in packings:
                if program.frozen and packing.follows_from(frozen):
                    frozen.add(packing.target)
                stages.append(packing)
            stages.append(stage)
        once = [stage for stage in stages if stage.target in frozen]
        each_call = [stage for stage in stages if stage.target not in frozen]
        kept.update(load.tensor for stage in each_call for load in stage.loads if load.tensor in frozen)
        return self._drain(once, kept, tuned=False), self._drain(each_call, kept, tuned=True)

    def loop_kernel(self, recurrence: Recurrence) -> Kernel:
        """The loops of one region are layers or directions, and so alike enough to share a schedule."""
        schedule = self._choose("steps (loop)", loop.schedules(recurrence, self.card), loop.neighbours)
        return loop.lower(recurrence, schedule)

    def wavefront_kernel(self, front: wavefront.Wavefront) -> Kernel:
        key, seeds = f"{front.extents.lanes} lanes (wavefront)", wavefront.schedules(front.extents, self.card)
        return wavefront.lower(front, self._choose(key, seeds, wavefront.neighbours))

    @property
    def _streamed(self) -> set[Stage]:
        return {member.stage for passes, _ in self.streams.values() for member in passes.group.members.values()}

    def _plan_streams(self, stages: list[Stage], kept: set[Tensor], frozen: set[Tensor]) -> list[Stage]:
        """From the last contraction back. Returns the stages without those that only streams work out."""
        read = set(kept)
        for stage in stages[::-1]:
            if stage in self._streamed or (stage.target not in read and not stage.at):
                stages = [other for other in stages if other is not stage]
            elif stage.target not in frozen and (passes := self._plan_stream(stage, stages, kept | frozen)):
                kept.update(load.tensor for load in passes.group.loads)
                later = remaining(passes.group, stages[stages.index(stage) :])
                read = kept | {tensor for other in later if other not in self.streams for tensor in _touched(other)}
            else:
                read.update(_touched(stage))
        return stages

    def _plan_stream(self, root: Stage, stages: Sequence[Stage], kept: set[Tensor]) -> Passes | None:
        taken = self._streamed
        free, pending = [stage for stage in stages if stage not in taken], {stage.target for stage in taken}
        group, alone = (stream_of(root, free, kept, pending, epilogue) for epilogue in (True, False))
        if group is None:
            return None
        needed = kept | {load.tensor for stage in remaining(group, free) for load in stage.loads}
        passes = functools.cache(lambda whole, pieces=False: Passes(group, needed, whole, pieces))
        seeds = stream_schedules.schedules(passes, as_product(root).dtype.itemsize, self.card)  # type: ignore[union-attr]
        if stream_schedules.leaves_card_idle(passes(seeds[0].whole), seeds[0], self.card):
            return None
        schedule = self._choose(f"{root.target.name} (stream)", seeds, stream_schedules.neighbours)
        chosen = passes(schedule.whole, schedule.pieces)
        if schedule.parts > 1 and chosen.shareable is not group.column:  # what follows must wait for the merging
            chosen = Passes(alone, alone.members, schedule.whole, False) if alone else chosen
            schedule = schedule if alone else replace(schedule, parts=1)
        self.streams[root] = chosen, schedule
        return chosen

    def _plan(self, product: Product, later: Sequence[Stage], kept: set[Tensor], frozen: set[Tensor]) -> list[Stage]:
        """Choose a contraction's schedule, and return the stages that pack its factors."""

        def epilogue(tiling: Tiling) -> ProductGroup:
            return grown(ProductGroup(product, tiling), later)

        space = self._space(product, epilogue, frozen)
        schedule = self._choose(f"{product.stage.target.name} (contraction)", space.seeds, space.neighbours)
        oriented = product.swapped() if schedule.swap else product
        packer, tiling = Packer(self.names), space.tiling(oriented, schedule)

        def operand(dim: int, value: Expr, side: Axis) -> Operand:
            if schedule.scheme == "split":
                return packer.split(value, (product.batch, side), product.k)
            if schedule.fields > 1 and not dim and (codes := codes_in(value, side, product.k, frozen)):
                return packer.coded(oriented, codes, schedule.k)
            if dim in tiling.lanes and dim != tiling.patch_side:
                return packer.tiled(oriented, value, tiling, dim)
            reread = any(strip.tiles > 1 for strip in tiling.sides[1 - dim])
            free = all(load.tensor in frozen for load in find(Load, value))
            packs = (schedule.pack and (reread or free)) or (product.tf32 and (free or (dim == 1 and reread)))
            return packer.plain(oriented, value, side, packs and dim != tiling.patch_side)

        operands = [operand(0, oriented.left, oriented.m), operand(1, oriented.right, oriented.n)]
        kept.update(tensor for operand in operands for tensor in operand.tensors)
        self.products[product.stage] = oriented, tiling, schedule, operands
        return packer.stages

    def _space(self, product: Product, epilogue: Callable[[Tiling], ProductGroup], frozen: set[Tensor]) -> Any:
        if patches := patch_schedules.space_for(product, epilogue, self.card):
            return (self.form.walks and walk_schedules.space_beside(patches)) or patches
        plain = contraction_schedules.space_for(product, epilogue, self.card)
        for swap, own in enumerate((product, product.swapped()) * (product.dtype.itemsize == 2)):
            if codes := codes_in(own.left, own.m, own.k, frozen):
                sizes, rival = (own.m.extent, typical(own.n.extent), own.k.extent), plain if codes.bits == 8 else None
                return coded_schedules.Space(*sizes, codes.fields, bool(swap), self.card, rival)
        return plain

    def _choose(self, key: str, seeds: Sequence[S], neighbours: Callable[[S], Sequence[S]]) -> S:
        seeds = list(map(_in_numbers, seeds))
        schedule: Any = self.wanted.get(key) or seeds[0]
        self.menus[key] = Menu(schedule, seeds, list(map(_in_numbers, neighbours(schedule))))
        return schedule

    def _drain(self, stages: list[Stage], kept: set[Tensor], tuned: bool) -> list[Kernel]:
        kernels: list[Kernel] = []
        while stages:
            head, *later = stages
            name = self.names.fresh(f"{head.target.name}_kernel")
            if head in self.streams:
                made, merging = stream.lower(*self.streams[head], self.card, name, self.names)
                stages = merging + remaining(self.streams[head][0].group, later)
            elif head in self.products:
                made, stages = self._contraction(head, later, kept, name)
            elif head.length:
                schedule = self._choose(f"{head.target.name} (segments)", segments.schedules(head), segments.neighbours)
                head, stages = segments.with_epilogue(head, later, kept)
                made = [segments.lower(head, schedule, name)]
            elif tuned and self.form.slides and (group := WindowGroup.of(head, later, window_schedules.MAX_WINDOWS)):
                made, stages = self._window(group, later, kept, name)
            else:
                made, stages = self._rows(head, later, kept, name, tuned)
            kernels += made
        return kernels

    def _contraction(self, head: Stage, later: list[Stage], kept: set[Tensor], name: str) -> Lowered:
        product, tiling, schedule, operands = self.products[head]

        def form(narrowed: frozenset[Tensor]) -> Group:
            alone = ProductGroup(product, tiling, narrowed)
            return grown(alone, later) if schedule.splits == 1 else alone

        group, needed = self._group(form, later, kept)
        skeleton: Any = walking.Walk if schedule.rolls else contraction.Contraction
        if schedule.rolls and (follower := follower_of(group, later, kept)):
            skeleton = functools.partial(walking.FollowedWalk, follower)
            later = [stage for stage in later if stage is not follower.stage]
        kernels, finishing = contraction.lower(skeleton, group, operands, schedule, self.card, needed, name, self.names)
        return kernels, finishing + remaining(group, later)

    def _window(self, largest: WindowGroup, later: list[Stage], kept: set[Tensor], name: str) -> Lowered:
        head, seeds = largest.stages[0], window_schedules.schedules(largest, self.card)
        schedule = self._choose(f"{head.target.name} (window)", seeds, window_schedules.neighbours)
        for most in range(schedule.windows, 0, -1):  # as many as leave most of a warp to store results
            group = WindowGroup.of(head, later, most)
            assert group is not None
            rest = [stage for stage in later if stage not in group.stages]
            needed = kept | {tensor for stage in rest for tensor in (stage.target, *(x.tensor for x in stage.loads))}
            walk = window.planned(group, needed, schedule)
            if walk.margins.left + walk.margins.right <= window.WARP // 2:
                break
        sums = [
            stage for stage in rest if walk.group.is_summed_by(stage) and not walk.margins.left + walk.margins.right
        ]
        kernel, finishing = window.lower(walk, sums, schedule, name, self.names)
        finished = dict(zip(sums, finishing))
        return [kernel], [finished.get(stage, stage) for stage in rest]

    def _rows(self, head: Stage, later: list[Stage], kept: set[Tensor], name: str, tuned: bool) -> Lowered:
        schedule, split = self._rows_schedule(head, later, tuned)
        group, needed = self._group(lambda narrowed: grown(RowsGroup.of(head, narrowed, split), later), later, kept)
        kernels, finishing = rows.lower(rows_schedules.arranged(group), schedule, needed, name, self.names)
        return kernels, finishing + remaining(group, later)

    def _rows_schedule(self, head: Stage, later: Sequence[Stage], tuned: bool) -> tuple[RowsSchedule, int | None]:
        group = rows_schedules.arranged(grown(RowsGroup.of(head), later))
        seeds = rows_schedules.schedules(group, self.card)
        longest = group.longest.extent if group.longest else 1
        key = f"{head.target.name} ({group.row.extent} × {longest})"
        while key in self.menus:  # a split reduction comes round again, to be finished
            key += ", finished"
        schedule = self.wanted.get(key) or seeds[0]
        assert isinstance(schedule, RowsSchedule)
        if tuned:
            self.menus[key] = Menu(schedule, seeds, rows_schedules.neighbours(schedule), rows_schedules.traffic(group))
        return schedule, longest if schedule.parts > 1 and not schedule.exchange else None

    def _group(
        self, form: Callable[[frozenset[Tensor]], Group], later: Sequence[Stage], kept: set[Tensor]
    ) -> tuple[Any, set[Tensor]]:
        """The group, and the tensors that something after it reads.

        A member that later kernels see rounded must be rounded here too. Otherwise a maximum taken here would not be
        the maximum of what they read.
        """
        group = form(frozenset())
        read = {load.tensor for stage in remaining(group, later) for load in stage.loads}
        if narrowed := frozenset(
            tensor for tensor in group.members if tensor in read and tensor.meta.dtype in ROUNDINGS
        ):
            group = form(narrowed)
        return group, kept | read | {stage.target for stage in later if stage.at}
