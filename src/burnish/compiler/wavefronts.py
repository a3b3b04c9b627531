"""Lowering recurrent layers to wavefronts: as many layers in each as the card holds, or both directions of one."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from burnish.compiler import inlining
from burnish.compiler.ir.expr import FLOAT, Expr, Load, Tensor, const, op, position, rewrite
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.stages import Program
from burnish.compiler.layers import Layers
from burnish.compiler.lowering import Lowering, Unsupported, cells
from burnish.compiler.skeletons.wavefront import BLANK, Extents, Wavefront, schedules
from burnish.device.cards import Card
from burnish.problem.tensors import Meta


def lower_wavefronts(layers: Layers, lowering: Lowering, frozen: set[str], card: Card) -> Iterator[Program | Wavefront]:
    count, x = _layers_in_each(layers, card), layers.x
    lowering.tf32_products = False  # every later step would carry the error
    for first in range(0, layers.depth, count):
        last = min(first + count, layers.depth)
        y = layers.output_of(last - 1, lowering)
        wavefront = _wavefront(layers, lowering, range(first * layers.directions, last * layers.directions), x, y)
        read = frozenset(filter(None, (wavefront.projected, wavefront.weights, wavefront.biases, wavefront.passed)))
        weights = frozenset(tensor for name, tensor in lowering.tensors.items() if name in frozen)
        if weights.issuperset(itertools.chain(*layers.weights)):
            weights |= read - {wavefront.projected, wavefront.passed}
        program = Program(tuple(lowering.stages), read, weights)
        lowering.stages.clear()
        yield inlining.simplify(program, lowering.names)
        yield wavefront
        x = y


def _extents(layers: Layers, lanes: int) -> Extents:
    columns, units = layers.weights[0][1].shape
    stacked = lanes > layers.directions
    return Extents(lanes, layers.initials[0].shape[1], units, columns // units, layers.x.meta.dtype.itemsize, stacked)


def _layers_in_each(layers: Layers, card: Card) -> int:
    """A layer with two directions needs the whole of the one below."""
    counts = range(layers.depth if layers.directions == 1 else 1, 0, -1) if len(layers.weights[0]) % 2 == 0 else ()
    most = next((count for count in counts if schedules(_extents(layers, count * layers.directions), card)), None)
    if most is None:
        raise Unsupported("a recurrent layer that has a projection, or that the card cannot hold")
    return math.ceil(layers.depth / math.ceil(layers.depth / most))


def _wavefront(layers: Layers, lowering: Lowering, numbers: range, x: Tensor, y: Tensor) -> Wavefront:
    extents, own = _extents(layers, len(numbers)), [layers.weights[number] for number in numbers]
    outer, fed = own[: layers.directions], own[layers.directions :]
    lane, time = Axis("lane", extents.lanes), Axis("time", x.shape[layers.time])
    row, unit = Axis("row", extents.rows), Axis("unit", extents.units)

    def project(x: torch.Tensor, lanes: list[list[torch.Tensor]]) -> torch.Tensor:
        weight, _, *biases = (torch.cat(alike) for alike in zip(*lanes))
        return F.linear(x.movedim(layers.time, 0), weight, *biases[:1]).unflatten(-1, (len(lanes), -1))

    def stacked(name: str, place: int) -> Tensor:
        """`place` is that of the input's among a lane's weights, and the state's follows it."""
        pieces = [*(each[place + 1] for each in own), *(each[place] for each in fed)]

        def element(at: tuple[Index, ...]) -> Expr:
            value: Expr = pieces[-1][at[1:]]
            for number, piece in reversed([*enumerate(pieces[:-1])]):
                value = op("where", op("lt", position(at[0]), number + 1), piece[at[1:]], value)
            return value

        meta = Meta.dense((len(pieces), *pieces[0].shape), x.meta.dtype)
        return lowering.pin(name, meta, element, rounds=False)

    sums, states, following = _cell(layers, lowering, extents, unit)
    words = torch.int32 if extents.itemsize == 4 else torch.int16
    slots = Meta.dense((lane.extent, time.extent + 1, row.extent, unit.extent), words)
    at = lane.index + numbers[0], row.index, unit.index
    sequence = (row.index, time.index) if layers.time else (time.index, row.index)
    return Wavefront(
        name=lowering.names.fresh("wavefront_kernel"),
        extents=extents,
        halves=extents.itemsize == 4 and lowering.tf32_convolutions,
        lane=lane,
        time=time,
        row=row,
        unit=unit,
        projected=lowering.apply(project, x, outer),
        weights=stacked("weights_of_lanes", 0),
        biases=stacked("biases_of_lanes", 2) if len(own[0]) > 2 else None,
        passed=lowering.pin("passed", slots, lambda at: const(BLANK, words)),
        initials=tuple(initial[at] for initial in layers.initials),
        sums=sums,
        states=states,
        following=following,
        result=y[(*sequence, (lane.index - len(fed)) * unit.extent + unit.index)],
        finals=tuple(final[at] for final in layers.finals),
    )


def _cell(
    layers: Layers, lowering: Lowering, extents: Extents, unit: Axis
) -> tuple[tuple[Tensor, ...], tuple[Load, ...], tuple[Expr, ...]]:
    """What stands for its sums and its states, and its new states in terms of those."""

    def stand_in(name: str, count: int) -> Tensor:
        return Tensor(lowering.names.fresh(name), Meta.dense((count * extents.units,), FLOAT))

    def advance(sums: list[torch.Tensor], states: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(cells.CELLS[layers.kind](sums[0], sums[1] if sums[1:] else -0.0, *states))

    sums = [stand_in("sums", extents.gates) for _ in range(1 + (layers.kind in cells.KEEPS_SUMS_APART))]
    states, done = [stand_in("state", 1) for _ in layers.initials], len(lowering.stages)
    after = lowering.apply(advance, sums, states)
    stages = {stage.target: stage for stage in lowering.stages[done:]}

    def inlined(node: Any) -> Expr:
        own = isinstance(node, Load) and node.tensor in stages
        return rewrite(stages[node.tensor].value_at(node.indices), {}, inlined) if own else node

    return tuple(sums), tuple(t[(unit.index,)] for t in states), tuple(inlined(t[(unit.index,)]) for t in after)
