"""Narrowing a loop to the steps that a mask leaves something of."""

import math
from collections.abc import Sequence

import torch

from burnish.compiler import support
from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Tile
from burnish.compiler.ir.expr import Const, Expr, Reduce, const, op, position, rewrite
from burnish.compiler.ir.index import Axis, constant
from burnish.compiler.ir.reductions import merged
from burnish.compiler.tiling import Strip, power_of_two
from burnish.problem.sizes import varies

MAX_WRITTEN_OUT = 4
MAX_STEPS = 4096


def live_steps(
    emitter: Emitter, test: Expr, along: Axis, size: int, strips: Sequence[Strip], fixed: Sequence[Axis]
) -> tuple[Tile, Tile] | None:
    """The first step of `size` along an axis at which the test may hold within this tile, and the one after the last.

    None if the indices rule out no step. The program has one position along each of the `fixed` axes.
    """
    step = Axis("step", math.ceil(along.extent / size))
    ranges = {axis: (constant(0), constant(axis.extent - 1)) for axis in test.axes - set(fixed)}
    ranges |= {strip.axis: (strip.first, strip.first + (strip.block - 1)) for strip in strips}
    ranges[along] = step.index * size, step.index * size + (size - 1)
    live = support.possibly(test, ranges)
    if not live.axes - {step} or isinstance(live, Const) or step.extent > MAX_STEPS:
        return None
    ends = {
        "min": op("where", live, position(step.index), const(step.extent, torch.int32)),
        "max": op("where", live, position(step.index + 1), const(0, torch.int32)),
    }
    if step.extent <= MAX_WRITTEN_OUT and not varies(step.extent):
        points = [{step: constant(number)} for number in range(step.extent)]
        first, end = (merged(kind, [(rewrite(value, at),) for at in points])[0] for kind, value in ends.items())
    else:
        block = power_of_two(step.extent)
        emitter.bind_block(step, 1, emitter.constant("BLOCK_STEPS", block), None, block != step.extent)
        first, end = (Reduce(kind, (step,), (value,), 0) for kind, value in ends.items())
    return emitter.tile(first), emitter.tile(end)
