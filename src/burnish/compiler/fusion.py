"""Gathering stages into groups, each of which becomes one kernel.

A group has axes of its own, and knows for each member which element a given point of those axes computes. A stage may
join if, once its axes are matched to the group's, it reads members only at the elements that the same point computes.
"""

import abc
import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from burnish.compiler.ir.expr import FLOAT, Expr, Load, Reduce, Scan, Tensor, position, rewrite, rounded
from burnish.compiler.ir.index import Axis, Index, as_piece, assemble, flatten, missing_pieces, unflatten
from burnish.compiler.ir.stages import Stage, indices_of
from burnish.compiler.product import Product, as_product
from burnish.compiler.tiling import Edge, Strip, Tiling, power_of_two
from burnish.problem.sizes import typical
from burnish.problem.tensors import Meta

Mapped = dict[Axis, Index]
MAX_MEMBERS = 24
MAX_UNRELATED = 256
"""Stages of so few elements, such as each layer's counter, cost only their launch, and so share one."""
MAX_RESIDENT_LOADS = 16
"""A stage with more, such as a window that is written out, has no registers to spare for whole rows."""


@dataclass(frozen=True, eq=False)
class Member:
    stage: Stage
    place: Load  # the element that it computes, in the group's axes
    value: Expr  # with other members' values written in
    reduction: Reduce | Scan | None = None  # the stage's own, in the group's axes
    number: Expr | None = None  # of an indexed store's element, since several may have one place

    @property
    def axes(self) -> frozenset[Axis]:
        """Those along which it is stored."""
        return self.place.axes | (self.number.axes if self.number else frozenset())


class Group(abc.ABC):
    can_flip = False  # whether it can store a member in reverse order

    def __init__(self, narrowed: frozenset[Tensor]) -> None:
        """Readers within the group see the `narrowed` members rounded, as later kernels will."""
        self.members: dict[Tensor, Member] = {}
        self.narrowed = narrowed

    @abc.abstractmethod
    def spare_axis(self, extent: int) -> Axis | None:
        """An axis for what a stage ranges over beyond the members that it reads."""

    @abc.abstractmethod
    def fitting(self, stage: Stage, mapping: Mapped) -> "tuple[Self, Mapped] | None":
        """The group and the mapping, adjusted if need be, when this skeleton can compute the stage so."""

    @abc.abstractmethod
    def is_unfinished(self, member: Member) -> bool:
        """Whether one program computes only part of its reduction, so that a later stage must finish it."""

    def can_read(self, member: Member, stage: Stage) -> bool:
        return not self.is_unfinished(member)

    def substituted(self, mapping: Mapping[Axis, Index]) -> Self:
        twin = copy.copy(self)
        twin.members = {
            tensor: replace(
                member,
                place=rewrite(member.place, mapping),  # type: ignore[arg-type]
                value=rewrite(member.value, mapping),
                reduction=member.reduction and rewrite(member.reduction, mapping),  # type: ignore[arg-type]
                number=member.number and rewrite(member.number, mapping),
            )
            for tensor, member in self.members.items()
        }
        return twin

    def joined(self, stage: Stage) -> Self | None:
        read = [load for load in stage.loads if load.tensor in self.members]
        if not all(self.can_read(self.members[load.tensor], stage) for load in read):
            return None
        mapping = (
            self._through(stage, max(read, key=lambda load: load.tensor.meta.numel)) if read else self._beside(stage)
        )
        fit = self.fitting(stage, mapping) if mapping is not None else None
        return fit[0].with_member(stage, fit[1]) if fit else None

    def with_unrelated(self, stage: Stage) -> Self | None:
        """With a stage that reads no member, if this skeleton can make it beside its own."""
        return None

    def with_sibling(self, stage: Stage) -> Self | None:
        """With another contraction, if this skeleton can do one beside its own."""
        return None

    def with_member(self, stage: Stage, mapping: Mapped) -> Self | None:
        aligned = True

        def inline(node: Any) -> Expr:
            nonlocal aligned
            member = self.members.get(node.tensor) if isinstance(node, Load) else None
            if member is None:
                return node
            aligned &= node is member.place
            return rounded(member.value, node.tensor.meta.dtype) if node.tensor in self.narrowed else member.value

        place = rewrite(stage.target[stage.at or [axis.index for axis in stage.axes]], mapping)
        reduction = stage.reduction and rewrite(stage.reduction, mapping, inline)
        extents = [axis.extent for axis in stage.axes]
        number = rewrite(position(flatten(indices_of(stage.axes), extents)), mapping) if stage.at else None
        member = Member(stage, place, rewrite(stage.value, mapping, inline), reduction, number)  # type: ignore[arg-type]
        twin = copy.copy(self)
        twin.members = {**self.members, stage.target: member}
        return twin if aligned else None

    def _through(self, stage: Stage, load: Load) -> Mapped | None:
        """Match axes through a load that visits each element of a member once."""
        shape = load.tensor.shape
        wanted, held = flatten(load.indices, shape), flatten(self.members[load.tensor].place.indices, shape)
        values, reach, start = [], 1, 0
        for atom, scale in sorted(wanted.terms, key=lambda term: term[1] if term[1] > 0 else -term[1]):
            flips = scale == -reach and self.can_flip and stage.reduction is None
            if (piece := as_piece(atom)) is None or not (flips or scale == reach):
                return None
            value = held // reach % piece.extent
            values.append((piece, value * -1 + (piece.extent - 1) if flips else value))
            start, reach = start + flips * reach * (piece.extent - 1), reach * piece.extent
        if wanted.constant != start or reach != math.prod(shape):
            return None
        axes, gaps = domain_of(stage), []
        for axis in axes:
            if (missing := missing_pieces(axis, (piece for piece, _ in values))) is None:
                return None
            gaps += missing
        if gaps:
            sizes = [piece.extent for piece in gaps]
            if held.axes - self.outer_axes() or (spare := self.spare_axis(math.prod(sizes))) is None:
                return None
            values += zip(gaps, unflatten(spare.index, sizes))
        return assemble(axes, values)

    def outer_axes(self) -> frozenset[Axis]:
        """Those that a spare axis may run within."""
        return frozenset()

    def _beside(self, stage: Stage) -> Mapped | None:
        """Match axes with a member of the same shape that reads some of the same data."""
        sources = {load.tensor for load in stage.loads}
        shape = stage.target.shape
        for member in self.members.values():
            other = member.stage.target.shape
            alike = [size for size in shape if size > 1] == [size for size in other if size > 1]
            if alike and sources & {load.tensor for load in member.stage.loads}:
                mapping = dict(zip(stage.axes, unflatten(flatten(member.place.indices, other), shape)))
                if not isinstance(stage.reduction, Reduce):
                    return mapping
                if (spare := self.spare_axis(stage.reduction.extent)) is not None:
                    return mapping | {stage.reduction.over[0]: spare.index}
        return None


def domain_of(stage: Stage) -> tuple[Axis, ...]:
    return (*stage.axes, *(stage.reduction.over if isinstance(stage.reduction, Reduce) else ()))


def _spread(axes: Sequence[Axis], flat: Axis) -> Mapped:
    return dict(zip(axes, unflatten(flat.index, [axis.extent for axis in axes])))


def reduced_axes(stage: Stage, mapping: Mapped) -> frozenset[Axis] | None:
    """The group's axes that a stage's reduction runs over, if it takes each of them whole."""
    assert isinstance(stage.reduction, Reduce)
    over = mapping[stage.reduction.over[0]].axes
    whole = math.prod(axis.extent for axis in over) == stage.reduction.extent
    return over if whole and not any(over & mapping[axis].axes for axis in stage.axes) else None


class RowsGroup(Group):
    """Independent rows. Within a row, work runs along a column axis: there is one for each length."""

    can_flip = True

    def __init__(self, row: Axis, narrowed: frozenset[Tensor], split: int | None) -> None:
        """`split` is the length of the columns that several programs share, if any do."""
        super().__init__(narrowed)
        self.row, self.split = row, split
        self.columns: dict[int, Axis] = {}

    @classmethod
    def of(cls, stage: Stage, narrowed: frozenset[Tensor] = frozenset(), split: int | None = None) -> "RowsGroup":
        work = stage.reduction
        along = work.over[0] if isinstance(work, Reduce) else work.axis if work else None
        others = [axis for axis in stage.axes if axis is not along]
        group = cls(Axis("row", math.prod(axis.extent for axis in others)), narrowed, split)
        mapping = _spread(others, group.row) | ({along: group.spare_axis(along.extent).index} if along else {})
        return group.with_member(stage, mapping)  # type: ignore[return-value]

    @property
    def used_columns(self) -> list[Axis]:
        used = {axis for member in self.members.values() for axis in member.axes}
        used.update(axis for m in self.members.values() if isinstance(m.reduction, Reduce) for axis in m.reduction.over)
        return [axis for axis in self.columns.values() if axis in used]

    @property
    def longest(self) -> Axis | None:
        return max(self.used_columns, key=lambda axis: axis.extent, default=None)

    def spare_axis(self, extent: int) -> Axis:
        return self.columns.setdefault(extent, Axis("col", extent))

    def outer_axes(self) -> frozenset[Axis]:
        return self.row.axes

    def is_unfinished(self, member: Member) -> bool:
        return isinstance(member.reduction, Reduce) and member.reduction.extent == self.split

    def fitting(self, stage: Stage, mapping: Mapped) -> "tuple[Self, Mapped] | None":
        if isinstance(stage.reduction, Scan):
            along = mapping[stage.reduction.axis].atom
            others = (mapping[axis].axes for axis in stage.axes if axis is not stage.reduction.axis)
            fits = along in self.columns.values() and all(axes <= {self.row} for axes in others)
        elif isinstance(stage.reduction, Reduce):
            over = reduced_axes(stage, mapping)
            fits = over is not None and self.row not in over and stage.target.meta.numel == self.row.extent
        else:
            fits = True
        return (self, mapping) if fits else None

    def joined(self, stage: Stage) -> Self | None:
        tiny = typical(self.row.extent) <= MAX_UNRELATED
        return super().joined(stage) or self._regrouped_around(stage) or (self.with_unrelated(stage) if tiny else None)

    def with_unrelated(self, stage: Stage) -> Self | None:
        """One of the same size that has nothing to do with the others, as a cache's values beside its keys."""
        touched = {load.tensor for member in self.members.values() for load in member.stage.loads} | {*self.members}
        apart = stage.target not in touched and not any(load.tensor in self.members for load in stage.loads)
        fits = not stage.reduction and math.prod(axis.extent for axis in stage.axes) == self.row.extent
        return self.with_member(stage, _spread(stage.axes, self.row)) if apart and fits and not self.columns else None

    def _regrouped_around(self, stage: Stage) -> Any:
        """Pointwise members have no rows of their own, so they take those of a reduction that reads them."""
        read = next((load for load in stage.loads if load.tensor in self.members), None)
        flat = all(member.reduction is None and member.place.axes <= {self.row} for member in self.members.values())
        flat &= all(len(member.stage.loads) <= MAX_RESIDENT_LOADS for member in self.members.values())
        if read is None or stage.reduction is None or not flat or self._through(stage, read) is None:
            return None
        in_order = flatten(self.members[read.tensor].place.indices, read.tensor.shape) is self.row.index
        if not in_order or math.prod(axis.extent for axis in domain_of(stage)) != self.row.extent:
            return None
        group = RowsGroup.of(stage, self.narrowed, self.split)
        seed = group.members[stage.target]
        load = next(load for load in Stage(stage.target, (), seed.value).loads if load.tensor is read.tensor)
        group.members = self.substituted({self.row: flatten(load.indices, load.tensor.shape)}).members
        return Group.joined(group, stage)


class ProductGroup(Group):
    """A contraction and its epilogue. An axis of the tile may be cut in two, for reductions over short runs of it."""

    def __init__(self, product: Product, tiling: Tiling, narrowed: frozenset[Tensor] = frozenset()) -> None:
        super().__init__(narrowed)
        self.product, self.tiling = product, tiling
        self.cuts: dict[Axis, tuple[Axis, Axis]] = {}  # which run, and where in it
        axes, stage = (product.batch, *(edge.axis for edge in tiling.edges)), product.stage
        self.total: Expr = Tensor("total", Meta.dense(tuple(axis.extent for axis in axes), FLOAT))[indices_of(axes)]
        self.unscaled: Expr = self.total
        self.floor: Expr | None = None
        if estimate := product.estimate:
            self.unscaled = self.total * rewrite(estimate.unscale, tiling.mapping)
            self.floor = rewrite(estimate.floor, tiling.mapping) if estimate.is_floored else None
        self.members = {
            stage.target: Member(stage, stage.target[tiling.at], product.finished(self.unscaled, tiling.at))
        }

    def substituted(self, mapping: Mapping[Axis, Index]) -> Self:
        twin = super().substituted(mapping)
        twin.total, twin.unscaled = rewrite(self.total, mapping), rewrite(self.unscaled, mapping)
        twin.floor = self.floor and rewrite(self.floor, mapping)
        return twin

    def spare_axis(self, extent: int) -> None:
        return None

    def covers(self, reduce: Reduce, edge: Edge) -> bool:
        """Whether the reduction runs the length of the edge."""
        return self.cuts.get(edge.axis, (edge.axis,))[0] in reduce.over

    def demands(self, edge: Edge) -> tuple[bool, int]:
        """Whether some reduction runs the length of the edge, and how long its short runs are, or 1."""
        reductions = (member.reduction for member in self.members.values() if isinstance(member.reduction, Reduce))
        run = self.cuts[edge.axis][1].extent if edge.axis in self.cuts else 1
        return any(self.covers(reduce, edge) for reduce in reductions), run

    def spanned(self, reduce: Reduce) -> list[Strip]:
        """The strips along which the reduction runs beyond one program."""
        covered = (strip for edge in self.tiling.edges if self.covers(reduce, edge) for strip in edge.strips)
        return [strip for strip in covered if strip.tiles > 1]

    def is_unfinished(self, member: Member) -> bool:
        return isinstance(member.reduction, Reduce) and bool(self.spanned(member.reduction))

    def can_read(self, member: Member, stage: Stage) -> bool:
        """What a sweep reduces is known only after it, when the tiles are gone."""
        swept = any(edge.swept and edge.axis not in member.place.axes for edge in self.tiling.edges)
        same_size = stage.reduction is None and stage.target.meta.numel == member.stage.target.meta.numel
        return not self.is_unfinished(member) and (same_size or not swept)

    def _scatters(self, stage: Stage, mapping: Mapped) -> bool:
        """Whether a copy puts the batch innermost, so that a tile would write to no two neighbouring elements."""
        innermost = (axis for axis, stride in zip(stage.axes, stage.target.meta.strides) if stride == 1)
        lowest = [atom for axis in innermost for atom, scale in mapping[axis].terms if scale == 1]
        return len(stage.loads) == 1 and self.product.batch.extent >= 8 and lowest == [self.product.batch]

    def fitting(self, stage: Stage, mapping: Mapped) -> "tuple[Self, Mapped] | None":
        if stage.reduction is None:
            return None if self._scatters(stage, mapping) else (self, mapping)
        if isinstance(stage.reduction, Scan):
            return None
        group, blocks = (
            self,
            {edge.axis: edge.block for edge in self.tiling.edges if edge.contiguous and not edge.swept},
        )
        for run in filter(None, (as_piece(atom) for atom, _ in mapping[stage.reduction.over[0]].terms)):
            short = run.divisor == 1 and run.extent < run.axis.extent and run.extent == power_of_two(run.extent)
            if short and run.extent <= blocks.get(run.axis, 0) and run.axis not in group.cuts:
                cut = (
                    Axis(f"{run.axis.name}_run", run.axis.extent // run.extent),
                    Axis(f"{run.axis.name}_within", run.extent),
                )
                change = {run.axis: cut[0].index * run.extent + cut[1].index}
                group = group.substituted(change)
                group.cuts = {**group.cuts, run.axis: cut}
                mapping = {key: index.substituted(change) for key, index in mapping.items()}
        over = reduced_axes(stage, mapping)
        return (group, mapping) if over and self.product.batch not in over else None

    def _beside(self, stage: Stage) -> None:
        return None


def grown(group: Group, later: Sequence[Stage], pending: Iterable[Tensor] = ()) -> Any:
    """The group with every one of the `later` stages that can join it. Other kernels make the `pending` tensors, after
    this one."""
    if any(member.stage.at for member in group.members.values()):
        for stage in later:
            if not (stage.at and (joined := group.with_unrelated(stage))):
                break
            group = joined
        return group
    waiting = set(pending)
    for stage in later:
        ready = not (stage.at or stage.pinned or stage.length) and not any(
            load.tensor in waiting for load in stage.loads
        )
        joins = group.with_sibling if as_product(stage) else group.joined
        joined = joins(stage) if ready and len(group.members) < MAX_MEMBERS else None
        if joined is None:
            waiting.add(stage.target)
        group = joined or group
    return group


def remaining(group: Group, stages: Iterable[Stage]) -> list[Stage]:
    taken = {member.stage for member in group.members.values()}
    return [stage for stage in stages if stage not in taken]


def contractions_last(stages: Sequence[Stage]) -> list[Stage]:
    """Reorder so that whatever an epilogue might read, and that does not need the contraction, is ready before it."""
    depth: dict[Tensor, int] = {}
    keys = []
    for stage in stages:
        below = max(depth.get(tensor, 0) for tensor in (stage.target, *(load.tensor for load in stage.loads)))
        depth[stage.target] = below + (as_product(stage) is not None)
        keys.append(depth[stage.target])
    return [stage for _, stage in sorted(zip(keys, stages), key=lambda pair: pair[0])]
