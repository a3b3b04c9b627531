"""The wavefront skeleton: recurrent layers whose weights are spread over the card, and stay on it for every step.

A program has some hidden units of one lane, which is a layer or a direction. It leaves their new values in a buffer
that starts out blank, and the others read them as soon as they are there. So stacked layers run one step apart.
"""

import math
from dataclasses import dataclass, replace

import torch

from burnish.compiler.emit import maths
from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.ir.expr import FLOAT, Expr, Load, Tensor, find, op, position
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.skeletons.dots import MIN_DOT
from burnish.compiler.tiling import power_of_two
from burnish.device.cards import Card

BLANK = -1
"""As a float's bits, a NaN that no program writes."""
GATE_ROWS = 64
"""Of the weights in a program: with fewer, Hopper's dots would not take them from shared memory."""
_BOTH = frozenset([0, 1])


@dataclass(frozen=True)
class Extents:
    lanes: int
    rows: int
    units: int
    gates: int
    itemsize: int
    stacked: bool  # whether each lane is fed by the one before it; if not, a second lane runs backwards


@dataclass(frozen=True)
class Wavefront:
    name: str
    extents: Extents
    halves: bool  # whether fp32 is multiplied as two halves in bfloat16; TF32 would be less accurate than cuDNN is
    lane: Axis
    time: Axis
    row: Axis
    unit: Axis
    projected: Tensor  # [time, row, lane, gates × units]: the input's product, in the lanes that no other feeds
    weights: Tensor  # [lane, gates × units, units], for the state; then those for the input of each lane that is fed
    biases: Tensor | None  # in the same order
    passed: Tensor  # [lane, 1 + step, row, unit], as integers
    initials: tuple[Expr, ...]
    sums: tuple[Tensor, ...]  # stand for the input's product and the state's, or for the two together
    states: tuple[Load, ...]  # stand for those of the step before
    following: tuple[Expr, ...]
    result: Load  # outside its tensor in a lane that feeds another
    finals: tuple[Load, ...]


@dataclass(frozen=True)
class WavefrontSchedule:
    gate_rows: int
    rows: int
    warps: int


def _blocks(extents: Extents, s: WavefrontSchedule) -> tuple[int, int]:
    """Of the units, and of the rows."""
    return math.ceil(extents.units * power_of_two(extents.gates) / s.gate_rows), math.ceil(extents.rows / s.rows)


def schedules(extents: Extents, card: Card) -> list[WavefrontSchedule]:
    """Those whose programs all fit on the card at once."""

    def fits(s: WavefrontSchedule) -> bool:
        width = max(power_of_two(extents.units), MIN_DOT) * extents.itemsize
        held = (1 + extents.stacked) * s.gate_rows * width + 2 * s.rows * width
        return extents.lanes * math.prod(_blocks(extents, s)) <= card.processors and held <= 0.9 * card.shared_bytes

    blocks = [rows for rows in (8, 16, 32, 64) if rows <= max(power_of_two(extents.rows), 16)]
    blocks = blocks if extents.rows > 1 else [1]
    options = (WavefrontSchedule(GATE_ROWS * n, rows, 4 * n) for n in (1, 2) for rows in blocks)
    return list(filter(fits, options)) if extents.units > 1 else []


def neighbours(s: WavefrontSchedule) -> list[WavefrontSchedule]:
    return [replace(s, warps=12 - s.warps)]


def lower(w: Wavefront, schedule: WavefrontSchedule) -> Kernel:
    extents, (across, down) = w.extents, _blocks(w.extents, schedule)
    summary = f"Takes some units through {w.time.extent} steps. Each waits for the states that it reads."
    kernel = Kernel(w.name, summary, extents.lanes * across * down, exchanges=w.time.extent)
    kernel.options |= {"num_warps": schedule.warps, "launch_cooperative_grid": True}
    e, gates = Emitter(kernel, 2), power_of_two(extents.gates)
    step, k = Axis("step", w.time.extent), Axis("k", extents.units)
    gate_row, waiting_row = Axis("gate_row", gates * extents.units), Axis("read_row", extents.rows)
    column = gate_row.index % gates * extents.units + gate_row.index // gates  # a unit's gates are neighbours

    program = e.define("tl.program_id(0)", name="program")
    e.bind_digits(program, [w.lane], across * down)
    for axis, name, size, number, dim in (
        (gate_row, "GATE_ROWS", schedule.gate_rows, e.define("{} % {}", program, across), 0),
        (w.unit, "UNITS", schedule.gate_rows // gates, e.define("{} % {}", program, across), 0),
        (w.row, "ROWS", schedule.rows, e.define("{} // {} % {}", program, across, down), 1),
        (waiting_row, "ROWS", schedule.rows, e.define("{} // {} % {}", program, across, down), 0),
    ):
        block = e.constant(name, size)
        e.bind_block(axis, dim, block, e.block_start(number, block, axis.extent), axis.extent % size != 0)
    width = max(power_of_two(k.extent), MIN_DOT)
    e.bind_block(k, 1, e.constant("WIDTH", width), None, width != k.extent)

    dtype, lane = w.weights.meta.dtype, w.lane.index
    precision = ', input_precision="tf32x3"' * (dtype == FLOAT)
    places = [lane, *[lane + (extents.lanes - 1)] * extents.stacked]  # the first lane's second product is not used
    weights = [e.load(w.weights[place, column, k.index]) for place in places]
    weights = [e.define("bfloat16_halves({})", tile, name="halves") for tile in weights] if w.halves else weights
    biases = [e.tile(w.biases[place, column]) if w.biases else None for place in places]

    def filled(tile: Tile | None, size: str) -> Tile:
        zeros = e.define("tl.zeros(({}, {}), tl.float32)", literal(size), literal("ROWS"), dims=_BOTH, hint="zeros")
        return e.define("{} + {}", zeros, tile, hint="start") if tile else zeros

    def product(number: int, place: tuple[Index, Index], start: Tile) -> Tile:
        pointer, mask = e.address(w.passed[(*place, waiting_row.index, k.index)])
        form = f"awaited({{}}, {{}}).to({maths.triton_type(dtype)}, bitcast=True)"
        state = e.define(form, pointer, mask or literal(None), name="below" if number else "before", here=True)
        form = "dot_in_halves({}, {}, {})" if w.halves else f"tl.dot({{}}, {{}}.T, {{}}{precision})"
        return e.define(form, weights[number], state, start, name="product")

    def publish(slot: Index, value: Expr) -> None:
        tile = e.tile(value)
        types = map(maths.triton_type, (dtype, w.passed.meta.dtype))
        words = e.define("never_blank({{}}.to({}).to({}, bitcast=True))".format(*types), tile, name="words")
        e.store(w.passed[lane, slot, w.row.index, w.unit.index], e.hold(words, torch.int32, w.row.axes | w.unit.axes))

    variables = [e.define("{}", filled(e.tile(start), "UNITS"), name="state", here=True) for start in w.initials]
    publish(step.index * 0, w.initials[0])
    with e.block(f"tl.range({step.extent}, num_stages=1)", variable="step") as counter:
        e.bind(step, counter)
        backwards = extents.lanes > 1 and not extents.stacked
        turned = position(step.index * -1 + (step.extent - 1))
        e.bind(
            w.time,
            e.tile(op("where", op("lt", position(lane), 1), position(step.index), turned)) if backwards else counter,
        )
        given = e.tile(w.projected[w.time.index, w.row.index, lane, column])
        given = given if given.dims == _BOTH else filled(given, "GATE_ROWS")
        if extents.stacked:
            if biases[1]:
                given = e.define("tl.where({} > 0, {}, {})", e.index(lane), biases[1], given, hint="start")
            given = e.define(
                "tl.where({} > 0, {}, {})", e.index(lane), product(1, (lane - 1, step.index + 1), given), given
            )
        if len(w.sums) == 1:
            start = e.define("{} + {}", given, biases[0], hint="start") if biases[0] else given
            sums = [product(0, (lane, step.index), start)]
        else:
            sums = [given, product(0, (lane, step.index), filled(biases[0], "GATE_ROWS"))]
        parts = {t: e.define("split_gates({}, {})", tile, gates, name="gates") for t, tile in zip(w.sums, sums)}
        for load in find(Load, *w.following):
            if load.tensor in parts:
                gate = load.offset.constant // extents.units
                e.remember(load, e.define("{}[{}].reshape(UNITS, ROWS)", parts[load.tensor], gate, name="gate"))
        for load, variable in zip(w.states, variables):
            e.remember(load, e.current(variable))
        publish(step.index + 1, w.following[0])
        e.store(w.result, w.following[0])
        e.update(variables, [e.tile(value) for value in w.following])
    for final, variable in zip(w.finals, variables):
        e.store(final, e.hold(e.current(variable), FLOAT, final.axes))
    return kernel
