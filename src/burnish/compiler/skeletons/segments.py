"""The segments skeleton: a sum for each row over a run whose length is data, with no atomics."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import torch

from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Kernel
from burnish.compiler.ir.expr import Expr, Load, Reduce, Tensor, rewrite
from burnish.compiler.ir.index import Axis, unflatten
from burnish.compiler.ir.stages import Stage, indices_of
from burnish.compiler.skeletons.partials import Running
from burnish.compiler.tiling import power_of_two


@dataclass(frozen=True)
class SegmentSchedule:
    step: int
    columns: int
    warps: int
    segments: int  # for each program, one after another; or 0, if a block of columns runs on through the segments


def schedules(stage: Stage) -> list[SegmentSchedule]:
    columns = min(power_of_two(width := math.prod(stage.target.shape[1:])), 256)
    shapes = ((512, 1, 2), (128, 1, 4), (1024, 1, 1), (1024, 2, 1), (256, 1, 2), (64, 1, 8))
    found = (SegmentSchedule(min(max(size // columns, 1), 64), columns, warps, each) for size, warps, each in shapes)
    running_on = [
        SegmentSchedule(step, lanes, warps, 0) for step, lanes, warps in ((4, 64, 1), (2, 128, 1), (4, 32, 1))
    ]
    is_padded = width < 32 or width % columns
    return list(dict.fromkeys([*running_on, *found] if is_padded else [*found, running_on[0]]))


def neighbours(s: SegmentSchedule) -> list[SegmentSchedule]:
    if not s.segments:
        return [replace(s, step=max(s.step // 2, 1)), replace(s, step=s.step * 2), replace(s, columns=s.columns * 2)]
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
    return (_by_segments if schedule.segments else _by_lanes)(stage, schedule, name)


def _flattened(stage: Stage, axes: Sequence[Axis], name: str) -> tuple[Axis, Reduce, Expr, Load, Expr]:
    """One axis for all of these; and along it the sum, its length, the place of the result and its value."""
    axis = Axis(name, math.prod(own.extent for own in axes))
    flat = dict(zip(axes, unflatten(axis.index, [own.extent for own in axes])))
    parts = stage.reduction, stage.length, stage.target[indices_of(stage.axes)], stage.value
    return axis, *(rewrite(part, flat) for part in parts)  # type: ignore[arg-type, return-value]


def _by_segments(stage: Stage, schedule: SegmentSchedule, name: str) -> Kernel:
    segment, *others = stage.axes
    column, total, length, place, value = _flattened(stage, others, "column")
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
        e.store(place, value)
    return kernel


def _by_lanes(stage: Stage, schedule: SegmentSchedule, name: str) -> Kernel:
    """No lane is padding, whatever the width. Tiles have one dimension, or Triton would put threads along the terms."""
    lane, total, length, place, value = _flattened(stage, stage.axes, "lane")
    summary = f"Computes {stage.target.name}, with each lane summing its own segment."
    kernel = Kernel(name, summary, math.ceil(lane.extent / schedule.columns))
    kernel.options |= {"num_warps": schedule.warps, "num_stages": 1}
    e = Emitter(kernel, 1)
    program, size = e.define("tl.program_id(0)", name="program"), e.constant("BLOCK_LANES", schedule.columns)
    e.bind_block(lane, 0, size, e.block_start(program, size, lane.extent), lane.extent % schedule.columns != 0)
    longest, step = e.collapse(e.tile(length), [0], "max", torch.int32), e.constant("BLOCK_TERMS", schedule.step)
    running = Running(e, total)
    with (
        e.block("range(0, {}, {})", longest, step, variable="start") as start,
        e.block("tl.static_range({})", step, variable="step") as within,
    ):
        e.bind(total.over[0], e.define("{} + {}", start, within, name="term"))
        running.advance()
    running.finish()
    e.store(place, value)
    return kernel
