"""Products whose columns are read in equal slices, as merged siblings and gated units are.

A tile of such a product holds one slice's columns, and so cannot finish a gate. Both ways out keep the same values.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from burnish.compiler.ir.expr import (
    Expr,
    Load,
    Program,
    Reduce,
    Stage,
    Tensor,
    axes_for,
    indices_of,
    op,
    position,
)
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.product import as_product
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta

MAX_SLICES = 8
Sliced = tuple[list[Stage], list[Tensor]]
"""The stages that replace a product, and the tensor of each slice."""


def apart(program: Program, names: Names) -> Program:
    """Each slice as a product of its own, for a stream to take them side by side."""
    return _resliced(program, lambda stage, width, readers: _slices(stage, width, names))


def interleaved(program: Program, names: Names) -> Program:
    """A value and its gate in neighbouring columns, which one thread holds. The weights are reordered once.

    A single row makes no tile, and its sums can simply be taken side by side.
    """

    def slicer(stage: Stage, width: int, readers: Sequence[Stage]) -> Sliced | None:
        if len(readers) > 1 or stage.target.shape[-1] != 2 * width:
            return None
        weights = [load for load in stage.loads if stage.axes[-1] in load.axes]
        fixed = all(load.tensor in program.frozen and not load.children for load in weights)
        return _slices(stage, width, names) if not as_product(stage) else _pairs(stage, width, names) if fixed else None

    return _resliced(program, slicer)


def _slices(stage: Stage, width: int, names: Names) -> Sliced:
    stages = []
    for first in range(0, stage.target.shape[-1], width):
        axes = axes_for((*stage.target.shape[:-1], width))
        value = stage.value_at((*indices_of(axes[:-1]), axes[-1].index + first))
        stages.append(Stage(_like(stage.target, width, "slice", names), axes, value))
    return stages, [own.target for own in stages]


def _pairs(stage: Stage, width: int, names: Names) -> Sliced:
    *rows, column = indices_of(stage.axes)
    pairs = _like(stage.target, 2 * width, "pairs", names)
    stages = [Stage(pairs, stage.axes, stage.value_at((*rows, column % 2 * width + column // 2)))]
    for number, hint in enumerate(("even", "odd")):
        axes, side = axes_for((*pairs.shape[:-1], width)), Axis("side", 2)
        both = pairs[(*indices_of(axes[:-1]), axes[-1].index * 2 + side.index)]
        own = op("where", op("eq", position(side.index), number), both, -0.0)
        stages.append(Stage(_like(stage.target, width, hint, names), axes, Reduce("sum", (side,), (own,), 0)))
    return stages, [own.target for own in stages[1:]]


def _like(tensor: Tensor, width: int, hint: str, names: Names) -> Tensor:
    return Tensor(names.fresh(f"{tensor.name}_{hint}"), Meta.dense((*tensor.shape[:-1], width), tensor.meta.dtype))


def _widths(columns: int, reads: Sequence[Index]) -> Iterator[int]:
    """Those at which each read covers exactly one slice."""
    for count in range(2, MAX_SLICES + 1):
        width = columns // count
        slices = {(first, first + width - 1) for first in range(0, columns, width or 1)}
        if width * count == columns and width > 1 and {index.bounds for index in reads} == slices:
            yield width


def _resliced(program: Program, slicer: Callable[[Stage, int, Sequence[Stage]], Sliced | None]) -> Program:
    """`slicer` takes a product, the width of its slices, and its readers."""
    stages = list(program.stages)
    fixed = {
        *program.outputs,
        *program.frozen,
        *(stage.target for stage in stages if stage.at or stage.pinned or stage.length),
    }
    sums = [stage.target for stage in stages if isinstance(stage.reduction, Reduce) and stage.reduction.kind == "sum"]
    for target in (target for target in sums if target.shape and target not in fixed):
        place = next(place for place, stage in enumerate(stages) if stage.target is target)
        readers = [stage for stage in stages if any(load.tensor is target for load in stage.loads)]
        reads = [load.indices[-1] for stage in readers for load in stage.loads if load.tensor is target]
        width = next(_widths(target.shape[-1], reads), None)
        if width is None or (made := slicer(stages[place], width, readers)) is None:
            continue

        def moved(node: Any, target: Tensor = target, width: int = width, slices: list[Tensor] = made[1]) -> Expr:
            if not isinstance(node, Load) or node.tensor is not target:
                return node
            first = node.indices[-1].bounds[0]
            return slices[first // width][(*node.indices[:-1], node.indices[-1] - first)]

        later = [stage.with_loads(moved) if stage in readers else stage for stage in stages[place + 1 :]]
        stages[place:] = [*made[0], *later]
    return replace(program, stages=tuple(stages))
