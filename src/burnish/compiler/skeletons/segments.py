"""The segments skeleton: a sum for each row over a run whose length is data, with no atomics."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Kernel
from burnish.compiler.ir.expr import Reduce, Tensor, rewrite
from burnish.compiler.ir.index import Axis, Index, unflatten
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
        SegmentSchedule(step, lanes, warps, 0) for step, lanes, warps in ((4, 128, 4), (2, 128, 2), (8, 64, 2))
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
    segment, *others = stage.axes
    along = others if schedule.segments else stage.axes
    column = Axis("column" if schedule.segments else "lane", math.prod(axis.extent for axis in along))
    flat = dict(zip(along, unflatten(column.index, [axis.extent for axis in along])))
    blocks = math.ceil(column.extent / schedule.columns)
    count = math.ceil(segment.extent / schedule.segments) if schedule.segments else 1
    how = "a segment at a time" if schedule.segments else "with each lane summing its own segment"
    kernel = Kernel(name, f"Computes {stage.target.name}, {how}.", blocks * count)
    kernel.options |= {"num_warps": schedule.warps, "num_stages": 1}
    e = Emitter(kernel, 2)
    program, size = e.define("tl.program_id(0)", name="program"), e.constant("BLOCK_COLS", schedule.columns)
    block = e.define("{} % {}", program, blocks) if schedule.segments else program
    start = e.block_start(block, size, column.extent) if blocks > 1 else None
    e.bind_block(column, 1, size, start, column.extent % schedule.columns != 0)
    if not schedule.segments:
        _sum(e, stage, flat, schedule.step)
        return kernel
    first = e.define("{} // {} * {}", program, blocks, schedule.segments, name="first")
    end = e.define("tl.minimum({} + {}, {})", first, schedule.segments, segment.extent, name="end")
    with e.block("range({}, {})", first, end, variable="segment") as number:
        e.bind(segment, number)
        _sum(e, stage, flat, schedule.step)
    return kernel


def _sum(e: Emitter, stage: Stage, flat: Mapping[Axis, Index], terms: int) -> None:
    """Until the longest of the block's segments ends."""
    assert stage.reduction is not None and stage.length is not None
    total, length = rewrite(stage.reduction, flat), e.tile(rewrite(stage.length, flat))
    assert isinstance(total, Reduce)
    step = e.constant("BLOCK_TERMS", terms)
    running = Running(e, total, (0, step))
    with e.block(
        "range(0, {}, {})", e.collapse(length, length.dims, "max", torch.int32), step, variable="start"
    ) as start:
        e.bind_block(total.over[0], 0, step, start, False)
        running.advance()
    running.finish()
    e.store(rewrite(stage.target[indices_of(stage.axes)], flat), rewrite(stage.value, flat))  # type: ignore[arg-type]
