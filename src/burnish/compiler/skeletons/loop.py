"""The recurrence skeleton: a block of rows goes through every step of a loop with its state in registers."""

import itertools
import math
from dataclasses import dataclass, replace

from burnish.compiler.emit import maths
from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.ir.expr import Expr, Load, Reduce, find
from burnish.compiler.ir.index import Axis
from burnish.compiler.recurrence import Recurrence
from burnish.compiler.skeletons.dots import MIN_DOT, DotEmitter
from burnish.compiler.streams import is_dot
from burnish.compiler.tiling import power_of_two
from burnish.device.cards import Card


@dataclass(frozen=True)
class LoopSchedule:
    rows: int
    warps: int
    stages: int
    unroll: int = 1


WEIGHTS_IN_A_THREAD = 200
"""The most that its registers hold beside the state."""


def _across(loop: Recurrence) -> list[tuple[Reduce, Axis]]:
    """The reductions that have a result for each place along another axis, as a dot has."""
    return [(own, other) for own in find(Reduce, *loop.values) for other in own.axes.intersection(loop.axes)]


def _weights(loop: Recurrence) -> int:
    """How many elements the right factors of its dots have."""
    distinct = {(own.parts[0], other) for own, other in _across(loop)}
    return sum(power_of_two(own.extent) * power_of_two(other.extent) for own, other in distinct)


def _row(loop: Recurrence) -> Axis:
    return loop.row if loop.row.extent > 1 else loop.step


def _takes_pairs(loop: Recurrence) -> bool:
    return not all(is_dot(own, _row(loop), other) for own, other in _across(loop))


def schedules(loop: Recurrence, card: Card) -> list[LoopSchedule]:
    """The likeliest first. Steps follow each other, so it takes many programs to hide their latency."""
    if _takes_pairs(loop):
        fitting = min(power_of_two(math.ceil(_weights(loop) / 512)), 16)
        return [LoopSchedule(1, warps, 3) for warps in (fitting, fitting // 2, 2 * fitting, fitting // 4) if warps]
    if weights := _weights(loop):
        fewest = min(power_of_two(math.ceil(weights / (32 * WEIGHTS_IN_A_THREAD))), 16)
        alone = [LoopSchedule(1, warps, 3) for warps in (4, 8, 2, 16, 1) if warps >= fewest]
        blocks = [LoopSchedule(MIN_DOT, warps, 2) for warps in (8, 4, 2) if warps >= fewest // 2]
        if loop.row.extent <= card.processors:
            return alone + blocks * (loop.row.extent > 1)
        return blocks + [LoopSchedule(64, 4, 2)] * (fewest <= 4) + alone[:2]
    width = power_of_two(max((axis.extent for axis in loop.axes), default=1))
    each = min(power_of_two(loop.row.extent * width // (512 * card.processors)), 8)
    shapes = itertools.product((each, max(each // 2, 1), 2 * each), (2, 4, 1))
    fitted = ((min(max(32 * warps * size // width, 1), power_of_two(loop.row.extent)), warps) for size, warps in shapes)
    return list(dict.fromkeys(LoopSchedule(rows, warps, 4, 2) for rows, warps in fitted))


def neighbours(s: LoopSchedule) -> list[LoopSchedule]:
    return [
        replace(s, stages=s.stages + 2),
        replace(s, stages=1, unroll=4),
        replace(s, unroll=2 * s.unroll),
        replace(s, unroll=1),
    ]


def lower(loop: Recurrence, schedule: LoopSchedule) -> Kernel:
    summary = f"Takes each row through {loop.step.extent} steps, with its state in registers."
    kernel = Kernel(loop.name, summary, math.ceil(loop.row.extent / schedule.rows))
    kernel.options["num_warps"] = schedule.warps
    e = DotEmitter(kernel, _row(loop), frozenset(loop.axes), False, {})
    e.one_row = schedule.rows == 1
    for axis in loop.axes:
        e.bind_whole(axis, MIN_DOT if _weights(loop) and not _takes_pairs(loop) else 1)
    size = e.constant("BLOCK_ROWS", schedule.rows)
    first = e.block_start(e.define("tl.program_id(0)"), size, loop.row.extent)
    e.bind_block(loop.row, 0, size, first, loop.row.extent % schedule.rows != 0)

    def filled(value: Expr | None, like: Expr) -> Tile:
        column = next((e.bindings[axis].size for axis in loop.axes if axis in like.axes), None) or literal(1)
        form, start = f"tl.zeros(({{}}, {{}}), {maths.triton_type(like.dtype)})", [e.tile(value)] if value else []
        dims = frozenset([0, *[1] * (column.hint != "1")])
        return e.define(form + " + {}" * len(start), size, column, *start, dims=dims, here=True, hint="state")

    def store(place: Load, value: Expr) -> None:
        """A lone row's address is a scalar."""
        if (tile := e.tile(value)).dims and place.axes <= {loop.step}:
            value = e.hold(e.define("{}.item()", tile, dims=frozenset()), value.dtype, value.axes)
        e.store(place, value)

    for place, value in loop.copies:
        store(place, value)
    variables = [e.define("{}", filled(carry.initial, carry.shape), name="state", here=True) for carry in loop.carries]
    steps = f"tl.range({loop.step.extent}, num_stages={schedule.stages}, loop_unroll_factor={schedule.unroll})"
    with e.block(steps, variable="step") as step:
        e.bind(loop.step, step)
        for carry, variable in zip(loop.carries, variables):
            before = e.current(variable)
            for load in carry.reads:
                e.remember(load, before)
        for place, value in loop.stores:
            store(place, value)
        values = [e.tile(carry.following) for carry in loop.carries]
        whole = (
            tile if tile.dims == old.dims else filled(c.following, c.shape)
            for tile, old, c in zip(values, variables, loop.carries)
        )
        e.update(variables, list(whole))
    for carry, variable in zip(loop.carries, variables):
        if carry.final:
            store(carry.final, e.hold(e.current(variable), carry.following.dtype, carry.final.axes))
    return kernel
