"""Narrowing a loop to the steps that a mask leaves something of."""

import functools
import math
from collections.abc import Sequence

import torch

from burnish.compiler import support
from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Tile
from burnish.compiler.ir.expr import Const, Expr, Load, Op, Reduce, const, find, op, position, rewrite
from burnish.compiler.ir.index import Axis, Index, constant
from burnish.compiler.ir.reductions import merged
from burnish.compiler.tiling import Strip, power_of_two
from burnish.problem.sizes import varies

MAX_WRITTEN_OUT = 4
MAX_STEPS = 4096


def live_steps(
    emitter: Emitter, test: Expr, along: Axis, size: int, strips: Sequence[Strip], fixed: Sequence[Axis]
) -> tuple[Tile, Tile] | None:
    """The first step of `size` along an axis at which the test may hold within this tile, and the one after the last.

    None if nothing rules out a step. The program has one position along each of the `fixed` axes.
    """
    by_indices = _by_indices(emitter, test, along, size, strips, fixed)
    terms = [term for term in _conjuncts(test) if along in term.axes <= {along, *fixed} and find(Load, term)]
    if by_indices or not terms or not size < along.extent <= MAX_STEPS or find(Reduce, *terms):
        return by_indices
    own = Axis("place", along.extent)  # a padding mask, say, which is read whole
    live = rewrite(functools.reduce(Expr.__and__, terms), {along: own.index})
    return _ends(emitter, live, own, own.index // size, math.ceil(along.extent / size))


def _conjuncts(test: Expr) -> list[Expr]:
    if isinstance(test, Op) and test.name == "and":
        return [term for part in test.args for term in _conjuncts(part)]
    return [test]


def _by_indices(
    emitter: Emitter, test: Expr, along: Axis, size: int, strips: Sequence[Strip], fixed: Sequence[Axis]
) -> tuple[Tile, Tile] | None:
    step = Axis("step", math.ceil(along.extent / size))
    live = within_step(test, along, step, size, strips, fixed)
    if not live.axes - {step} or isinstance(live, Const) or step.extent > MAX_STEPS:
        return None
    return _ends(emitter, live, step, step.index, step.extent)


def within_step(test: Expr, along: Axis, step: Axis, size: int, strips: Sequence[Strip], fixed: Sequence[Axis]) -> Expr:
    """False only if the indices show the test to be false throughout one step of one tile."""
    ranges = {axis: (constant(0), constant(axis.extent - 1)) for axis in test.axes - set(fixed)}
    ranges |= {strip.axis: (strip.first, strip.first + (strip.block - 1)) for strip in strips}
    ranges[along] = step.index * size, step.index * size + (size - 1)
    return support.possibly(test, ranges)


def _ends(emitter: Emitter, live: Expr, over: Axis, step: Index, steps: int) -> tuple[Tile, Tile]:
    ends = {
        "min": op("where", live, position(step), const(steps, torch.int32)),
        "max": op("where", live, position(step + 1), const(0, torch.int32)),
    }
    if over.extent <= MAX_WRITTEN_OUT and not varies(over.extent):
        points = [{over: constant(number)} for number in range(over.extent)]
        first, end = (merged(kind, [(rewrite(value, at),) for at in points])[0] for kind, value in ends.items())
    else:
        block = power_of_two(over.extent)
        emitter.bind_block(over, 1, emitter.constant("BLOCK_STEPS", block), None, block != over.extent)
        first, end = (Reduce(kind, (over,), (value,), 0) for kind, value in ends.items())
    return emitter.tile(first), emitter.tile(end)
