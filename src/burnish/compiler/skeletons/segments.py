"""The segments skeleton: a sum for each row over a run whose length is data, with no atomics."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Kernel
from burnish.compiler.ir.expr import Reduce, Tensor, rewrite
from burnish.compiler.ir.index import Axis, unflatten
from burnish.compiler.ir.stages import Stage, indices_of
from burnish.compiler.skeletons.partials import Running
from burnish.compiler.tiling import power_of_two


@dataclass(frozen=True)
class SegmentSchedule:
    step: int
    columns: int
    warps: int
    segments: int  # for each program, one after another


def schedules(stage: Stage) -> list[SegmentSchedule]:
    columns = min(power_of_two(math.prod(stage.target.shape[1:])), 256)
    shapes = ((512, 1, 2), (128, 1, 4), (1024, 1, 1), (1024, 2, 1), (256, 1, 2), (64, 1, 8))
    found = (SegmentSchedule(min(max(size // columns, 1), 64), columns, warps, each) for size, warps, each in shapes)
    return list(dict.fromkeys(found))


def neighbours(s: SegmentSchedule) -> list[SegmentSchedule]:
    return [replace(s, segments=s.segments * 4), replace(s, segments=1)]


def with_epilogue(head: Stage, later: Sequence[Stage], kept: Container[Tensor]) -> tuple[Stage, list[Stage]]:
    """The next stage in place of the head, if it is pointwise and the head's only reader. Then the rest."""
    after, *rest = later or [head]
    own = head.target[indices_of(after.axes)] if after.target.shape == head.target.shape else None
    reads = [load for stage in later for load in stage.loads if load.tensor is head.target]
    if reads != [own] or own not in after.loads or after.reduction or after.at or head.target in kept:
        return head, list(later)
    return after.with_loads(lambda node: head.value_at(node.indices) if node is own else node), rest


def lower(stage: Stage, schedule: SegmentSchedule, name: str) -> Kernel:
    segment, *others = stage.axes
    column = Axis("column", math.prod(axis.extent for axis in others))
    flat = dict(zip(others, unflatten(column.index, [axis.extent for axis in others])))
    total, length = rewrite(stage.reduction, flat), stage.length  # type: ignore[arg-type]
    assert isinstance(total, Reduce) and length is not None
    blocks, count = math.ceil(column.extent / schedule.columns), math.ceil(segment.extent / schedule.segments)
    kernel = Kernel(name, f"Computes {stage.target.name}, a segment at a time.", blocks * count)
    kernel.options |= {"num_warps": schedule.warps, "num_stages": 1}
    e = Emitter(kernel, 2)
    program, size = e.define("tl.program_id(0)", name="program"), e.constant("BLOCK_COLS", schedule.columns)
    start = e.define("{} % {} * {}", program, blocks, size) if blocks > 1 else None
    e.bind_block(column, 1, size, start, column.extent % schedule.columns != 0)
    first = e.define("{} // {} * {}", program, blocks, schedule.segments, name="first")
    end = e.define("tl.minimum({} + {}, {})", first, schedule.segments, segment.extent, name="end")
    with e.block("range({}, {})", first, end, variable="segment") as number:
        e.bind(segment, number)
        step = e.constant("BLOCK_TERMS", schedule.step)
        running = Running(e, total, (0, step))
        with e.block("range(0, {}, {})", e.tile(length), step, variable="start") as start:
            e.bind_block(total.over[0], 0, step, start, False)
            running.advance()
        running.finish()
        e.store(rewrite(stage.target[indices_of(stage.axes)], flat), rewrite(stage.value, flat))  # type: ignore[arg-type]
    return kernel
