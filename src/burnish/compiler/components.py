"""Long sums of short vectors, such as forces. Each component gets a sum of its own, and one kernel takes them all, so
that what their terms have in common is worked out once."""

from dataclasses import replace

from burnish.compiler.ir.expr import Expr, Op, Reduce, Tensor, find, op, position, rewrite
from burnish.compiler.ir.index import Axis, constant
from burnish.compiler.ir.stages import Program, Stage, indices_of
from burnish.compiler.product import as_product
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta

MAX_COMPONENTS, MIN_TERMS, MIN_SHARED_OPERATIONS = 8, 256, 4


def side_by_side(program: Program, names: Names) -> Program:
    stages: list[Stage] = []
    for stage in program.stages:
        axis = None if stage.target in program.frozen else _components(stage)
        stages += _apart(stage, axis, names) if axis else [stage]
    return replace(program, stages=tuple(stages))


def _components(stage: Stage) -> Axis | None:
    total = stage.reduction
    if not isinstance(total, Reduce) or total.kind != "sum" or total.extent < MIN_TERMS or stage.at or stage.length:
        return None
    for axis in (axis for axis in stage.axes if 1 < axis.extent <= MAX_COMPONENTS and axis in total.axes):
        others = total.state[0].axes - {axis}
        if sum(node.axes == others for node in find(Op, total)) >= MIN_SHARED_OPERATIONS and not as_product(stage):
            return axis
    return None


def _apart(stage: Stage, axis: Axis, names: Names) -> list[Stage]:
    assert stage.reduction is not None
    others = tuple(own for own in stage.axes if own is not axis)
    meta = Meta.dense(tuple(own.extent for own in others), stage.reduction.dtype)
    sums = [
        Stage(
            Tensor(names.fresh(f"{stage.target.name}_{n}"), meta), others, rewrite(stage.reduction, {axis: constant(n)})
        )
        for n in range(axis.extent)
    ]
    chosen: Expr = sums[-1].target[indices_of(others)]
    for number, own in enumerate(sums[:-1]):
        chosen = op("where", op("eq", position(axis.index), number), own.target[indices_of(others)], chosen)
    return [*sums, replace(stage, value=rewrite(stage.value, {}, lambda n: chosen if isinstance(n, Reduce) else n))]
