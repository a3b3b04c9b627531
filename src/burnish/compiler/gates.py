"""Products whose columns are read in equal slices, as merged siblings and gated units are.

A tile of such a product holds one slice's columns, and so cannot finish a gate. Both ways out keep the same values.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from burnish.compiler.ir.expr import Expr, Load, Reduce, Tensor, op, position
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.stages import Program, Stage, axes_for, indices_of
from burnish.compiler.product import as_product
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta

MAX_SLICES = 8


@dataclass(frozen=True)
class _Cut:
    """A product, and how its readers slice it."""

    stage: Stage
    dim: int
    width: int
    readers: int

    @property
    def columns(self) -> int:
        return self.stage.target.shape[self.dim]

    def at(self, indices: Sequence[Index], column: Index) -> tuple[Index, ...]:
        return (*indices[: self.dim], column, *indices[self.dim + 1 :])

    def defined(self, name: str, width: int, value: Callable[[tuple[Index, ...], Index], Expr]) -> Stage:
        """A stage with that many columns. `value` takes its indices, and the column among them."""
        old = self.stage.target
        axes = axes_for((*old.shape[: self.dim], width, *old.shape[self.dim + 1 :]))
        meta = Meta.dense(tuple(axis.extent for axis in axes), old.meta.dtype)
        return Stage(Tensor(name, meta), axes, value(indices_of(axes), axes[self.dim].index))

    def moved(self, slices: Sequence[Stage], node: Any) -> Expr:
        if not isinstance(node, Load) or node.tensor is not self.stage.target:
            return node
        column = node.indices[self.dim]
        return slices[column.bounds[0] // self.width].target[self.at(node.indices, column - column.bounds[0])]


def apart(program: Program, names: Names) -> Program:
    """Each slice as a product of its own, for a stream to take them side by side."""
    return _resliced(program, lambda cut: _slices(cut, names))


def interleaved(program: Program, names: Names) -> Program:
    """A value and its gate in neighbouring columns, which one thread holds. The weights are reordered once.

    A single row makes no tile, and its sums can simply be taken side by side.
    """

    def replacement(cut: _Cut) -> list[Stage]:
        weights = [load for load in cut.stage.loads if cut.stage.axes[cut.dim] in load.axes]
        fixed = all(load.tensor in program.frozen and not load.children for load in weights)
        if cut.readers > 1 or cut.columns != 2 * cut.width or not fixed:
            return []
        return _pairs(cut, names) if as_product(cut.stage) else _slices(cut, names)

    return _resliced(program, replacement)


def _slices(cut: _Cut, names: Names) -> list[Stage]:
    def one(first: int) -> Stage:
        name = names.fresh(f"{cut.stage.target.name}_slice")
        return cut.defined(name, cut.width, lambda at, column: cut.stage.value_at(cut.at(at, column + first)))

    return [one(first) for first in range(0, cut.columns, cut.width)]


def _pairs(cut: _Cut, names: Names) -> list[Stage]:
    stem, side = cut.stage.target.name, Axis("side", 2)
    pairs = cut.defined(
        names.fresh(f"{stem}_pairs"),
        cut.columns,
        lambda at, column: cut.stage.value_at(cut.at(at, column % 2 * cut.width + column // 2)),
    )

    def picked(number: int, at: Sequence[Index], column: Index) -> Expr:
        both = pairs.target[cut.at(at, column * 2 + side.index)]
        return Reduce("sum", (side,), (op("where", op("eq", position(side.index), number), both, -0.0),), 0)

    hints = enumerate(("even", "odd"))
    return [
        pairs,
        *(cut.defined(names.fresh(f"{stem}_{h}"), cut.width, functools.partial(picked, n)) for n, h in hints),
    ]


def _cuts(stage: Stage, readers: Sequence[Stage]) -> Iterator[_Cut]:
    """Those at which each read covers exactly one slice."""
    reads = [load.indices for reader in readers for load in reader.loads if load.tensor is stage.target]
    for dim, columns in enumerate(stage.target.shape):
        spans = {indices[dim].bounds for indices in reads}
        width = columns // len(spans) if 1 < len(spans) <= MAX_SLICES and columns % len(spans) == 0 else 0
        if width > 1 and spans == {(first, first + width - 1) for first in range(0, columns, width)}:
            yield _Cut(stage, dim, width, len(readers))


def _resliced(program: Program, replacement: Callable[[_Cut], list[Stage]]) -> Program:
    """The stages that replace a product end with one for each slice."""
    stages = list(program.stages)
    fixed = {*program.outputs, *program.frozen, *(s.target for s in stages if s.at or s.pinned or s.length)}
    sums = [stage.target for stage in stages if isinstance(stage.reduction, Reduce) and stage.reduction.kind == "sum"]
    for target in (target for target in sums if target not in fixed):
        place = next(place for place, stage in enumerate(stages) if stage.target is target)
        readers = [stage for stage in stages if any(load.tensor is target for load in stage.loads)]
        cut = next(_cuts(stages[place], readers), None)
        if cut and (made := replacement(cut)):
            moved = functools.partial(cut.moved, made[-(cut.columns // cut.width) :])
            stages[place:] = [*made, *(s.with_loads(moved) if s in readers else s for s in stages[place + 1 :])]
    return replace(program, stages=tuple(stages))
