"""How intermediate results are stored: cut to the part that is read, laid out like the output, or not at all."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from burnish.compiler.ir.expr import Expr, Load, Reduce, Tensor
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.stages import Program, Stage, axes_for, indices_of
from burnish.compiler.product import as_product
from burnish.graph.graph import Names
from burnish.problem.sizes import varies
from burnish.problem.tensors import Meta

MAX_RECOMPUTED_DEPTH = 1024
"""A longer sum costs more than storing its result and reading it back."""


def fitted(program: Program) -> Program:
    """Nothing outside sees an intermediate. It loses the ends that nothing reads, such as those that a pool drops, and
    its dimensions take the order in memory that the largest output has."""
    stages = list(program.stages)
    model = max((tensor.meta for tensor in program.outputs), key=lambda meta: (meta.numel, meta.strides), default=None)
    fixed = {*program.outputs, *program.frozen, *(stage.target for stage in stages if stage.at or stage.pinned)}
    for place in reversed(range(len(stages))):
        stage, old = stages[place], stages[place].target
        reads = [load for later in stages[place + 1 :] for load in later.loads if load.tensor is old]
        if old in fixed or not reads or model is None:
            continue
        shape = tuple(min(max(1, *(r.indices[dim].bounds[1] + 1 for r in reads)), n) for dim, n in enumerate(old.shape))
        shape = shape if as_product(stage) else old.shape  # rows that share a kernel must keep their number
        shape = tuple(size if varies(size, new) else new for size, new in zip(old.shape, shape))
        meta = _laid_out(shape, old.meta, model if len(model.shape) == len(shape) else old.meta)
        if (meta.shape, meta.strides) != (old.shape, old.meta.strides):
            axes = stage.axes if shape == old.shape else axes_for(shape)
            stages[place] = Stage(Tensor(old.name, meta), axes, stage.value_at(indices_of(axes)))
            stages[place + 1 :] = [_reading(later, old, stages[place].target) for later in stages[place + 1 :]]
    return replace(program, stages=tuple(stages))


def _laid_out(shape: tuple[int, ...], old: Meta, model: Meta) -> Meta:
    order = sorted(range(len(shape)), key=lambda dim: (-model.strides[dim], model.shape[dim] == 1))
    if any(model.shape[dim] == 1 < shape[dim] for dim in order):  # the model says nothing of that dimension
        order = sorted(range(len(shape)), key=lambda dim: -old.strides[dim])
    return Meta.dense(shape, old.dtype).in_order(order)


def _reading(stage: Stage, old: Tensor, new: Tensor, at: Sequence[Index] | None = None) -> Stage:
    def moved(node: Any) -> Expr:
        return new[at or node.indices] if isinstance(node, Load) and node.tensor is old else node

    return stage.with_loads(moved) if any(load.tensor is old for load in stage.loads) else stage


def recomputed(program: Program, names: Names) -> Program | None:
    """With cheap work repeated where that saves storing it. None if there is no such work."""
    return _product_repeated(program, names) or _statistics_repeated(program)


def _statistics_repeated(program: Program) -> Program | None:
    """A single row's statistics are worked out anew for each of the sums along it, and so need no kernel."""
    stages = list(program.stages)
    for place in reversed(range(len(stages))):
        stage, old = stages[place], stages[place].target
        if not isinstance(stage.reduction, Reduce) or old.meta.numel > 1 or old in program.outputs:
            continue
        readers = [later for later in stages[place + 1 :] if any(load.tensor is old for load in later.loads)]
        shapes = {reader.target.shape for reader in readers}
        sums = all(isinstance(r.reduction, Reduce) and r.reduction.extent == stage.reduction.extent for r in readers)
        if len(shapes) == 1 and sums and not any(map(as_product, readers)) and math.prod(shape := shapes.pop()) > 1:
            new = Tensor(old.name, Meta.dense(shape, old.meta.dtype))
            stages[place] = Stage(new, axes_for(shape), stage.value)
            stages = [_reading(own, old, new, indices_of(own.axes)) if own in readers else own for own in stages]
    return replace(program, stages=tuple(stages)) if stages != list(program.stages) else None


def _product_repeated(program: Program, names: Names) -> Program | None:
    """With a second copy of a shallow contraction for the stages that wait for its statistics, if there are any."""
    first = next((stage for stage in program.stages if as_product(stage) and stage.target not in program.frozen), None)
    if first is None or first.target in program.outputs or first.reduction.extent > MAX_RECOMPUTED_DEPTH:  # type: ignore[union-attr]
        return None
    copy = replace(first, target=replace(first.target, name=names.fresh(f"{first.target.name}_again")))
    derived: set[Tensor] = {first.target}
    waiting: set[Tensor] = set()
    stages: list[Stage] = []
    for stage in program.stages:
        sources = {load.tensor for load in stage.loads}
        if first.target in sources and sources & waiting:
            stages += [copy] * (copy not in stages)
            stage = _reading(stage, first.target, copy.target)
        if sources & derived:
            derived.add(stage.target)
            long = isinstance(stage.reduction, Reduce) and stage.reduction.extent > 256
            waiting.update([stage.target] * bool(long or sources & waiting))
        stages.append(stage)
    return replace(program, stages=tuple(stages)) if copy in stages else None
