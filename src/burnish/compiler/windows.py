"""Recognising windows: stages that read a tensor at several nearby places, and chains of them that can share a pass."""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.compiler.ir.expr import FLOAT, Load, Position, Reduce, Tensor, find
from burnish.compiler.ir.index import Axis, Index, flatten
from burnish.compiler.ir.stages import Stage
from burnish.problem.sizes import varies

MIN_TAPS = 3


@functools.lru_cache(1024)
def sliding_axes(stage: Stage) -> frozenset[Axis]:
    """Those along which a stage with no reduction has a window. Only its first size may vary."""
    if varies(*stage.target.shape[1:], *(size for load in stage.loads for size in load.tensor.shape[1:])):
        return frozenset()
    loads: dict[Tensor, list[Load]] = collections.defaultdict(list)
    for load in stage.loads if stage.reduction is None and stage.at is None else ():
        if any(lookup.checked for index in load.indices for lookup in index.lookups()):
            return frozenset()  # it could not be evaluated beyond the edges
        loads[load.tensor] += [load] * (len(find(Load, load)) == 1)  # not where data says
    dims = (set(dim) for taps in loads.values() if len(taps) >= MIN_TAPS for dim in zip(*(tap.indices for tap in taps)))
    moving = (frozenset().union(*(index.axes for index in dim)) for dim in dims if len(dim) > 1)
    return frozenset().union(*(axes for axes in moving if len(axes) == 1 and not varies(*(a.extent for a in axes))))


@dataclass(frozen=True)
class Shift:
    distance: int
    wraps: bool


def shift_of(index: Index, axis: Axis, extent: int) -> Shift | None:
    """If the index is `axis + distance`, or that modulo the extent."""
    if not (index - axis.index).terms:
        return Shift(index.constant, False)
    distance = index.mapped(lambda _: axis.index * 0, lambda value: value).constant
    if axis.extent == extent and index is (axis.index + distance) % extent:
        return Shift(distance - extent * (2 * distance > extent), True)
    return None


@dataclass(frozen=True)
class WindowGroup:
    """Stages of one rank. A program walks along their `row` dimension, and a thread takes a few of their columns."""

    stages: tuple[Stage, ...]
    row: int | None
    column: int
    wrapped: frozenset[int] = frozenset()  # the dimensions along which members are read periodically

    @classmethod
    def of(cls, head: Stage, later: Sequence[Stage], most: int) -> "WindowGroup | None":
        """With up to `most` windows in all."""
        sliding, strides = sliding_axes(head), head.target.meta.strides
        if not sliding:
            return None
        inner, *outer = sorted((d for d, axis in enumerate(head.axes) if axis.extent > 1), key=strides.__getitem__)
        slides = [dim for dim in (inner, *outer) if head.axes[dim] in sliding]
        column = slides[0] if len(slides) > 1 else inner
        others = [dim for dim in slides if dim != column] or sorted(outer, key=lambda dim: -head.axes[dim].extent)
        group, waiting = cls((head,), next(iter(others), None), column), set[Tensor]()
        for stage in later:
            room = sum(bool(sliding_axes(member)) for member in (*group.stages, stage)) <= most
            joined = group._joined(stage) if room and not any(load.tensor in waiting for load in stage.loads) else None
            waiting.update([] if joined else [stage.target])
            group = joined or group
        return group

    @property
    def targets(self) -> dict[Tensor, Stage]:
        return {stage.target: stage for stage in self.stages}

    @property
    def is_column_contiguous(self) -> bool:
        return self.stages[0].target.meta.strides[self.column] == 1

    @property
    def channels(self) -> int:
        """The size of the innermost dimension, if no window slides along it; or else one."""
        meta = self.stages[0].target.meta
        inner = (dim for dim, stride in enumerate(meta.strides) if stride == 1 and meta.shape[dim] > 1)
        return next((meta.shape[dim] for dim in inner if dim not in (self.row, self.column)), 1)

    def is_summed_by(self, stage: Stage) -> bool:
        """Whether the stage adds up a function of one member over all its rows and columns, as a global pool does."""
        total, shape = stage.reduction, self.stages[0].target.shape
        if not isinstance(total, Reduce) or total.kind != "sum" or total.dtype != FLOAT or self.row is None:
            return False
        if len(stage.loads) != 1 or find(Position, total):
            return False
        (load,) = stage.loads
        if load.tensor not in self.targets or load.tensor.shape != shape:
            return False
        dims = sorted([self.row, self.column])
        sizes = [shape[dim] for dim in dims]
        kept = [
            (index.atom, shape[dim]) for dim, index in enumerate(load.indices) if dim not in dims and shape[dim] > 1
        ]
        whole = flatten([load.indices[dim] for dim in dims], sizes) is total.over[0].index
        own = [(axis, axis.extent) for axis in stage.axes if axis.extent > 1]
        return whole and total.extent == math.prod(sizes) and kept == own

    def _joined(self, stage: Stage) -> "WindowGroup | None":
        reads, shape = [load for load in stage.loads if load.tensor in self.targets], self.stages[0].target.shape
        looks_up = any(lookup.checked for load in stage.loads for index in load.indices for lookup in index.lookups())
        if not reads or stage.reduction or stage.at or stage.pinned or looks_up or len(stage.axes) != len(shape):
            return None
        wrapped, free = set(self.wrapped), (self.row, self.column) if self.is_column_contiguous else (self.row,)
        for load in reads:
            for dim, (index, axis, extent) in enumerate(zip(load.indices, stage.axes, load.tensor.shape)):
                shift = shift_of(index, axis, extent)
                if (
                    shift is None
                    or abs(shift.distance) > 4
                    or (dim not in free and (shift.distance or axis.extent != extent))
                ):
                    return None
                wrapped.update([dim] * shift.wraps)
        stages = (*self.stages, stage)
        periodic = all(member.target.shape[dim] == shape[dim] for member in stages for dim in wrapped)
        return WindowGroup(stages, self.row, self.column, frozenset(wrapped)) if periodic else None
