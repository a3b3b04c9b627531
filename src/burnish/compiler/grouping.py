"""Contractions over gathered weights, regrouped so that the rows which chose one expert share a tile.

As written, each row reads its own copy of its expert. Here rows are given slots, expert by expert, with each expert's
run padded to whole tiles. The product is then an ordinary batched one over the tiles, and the rows gather its results.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from burnish.compiler.ir.expr import Expr, Load, Op, Reduce, Scan, Tensor, cast, const, find, op, position, rewrite
from burnish.compiler.ir.index import Axis, Index, Lookup, constant, flatten, unflatten
from burnish.compiler.ir.stages import Program, Stage, indices_of
from burnish.compiler.product import MIN_DEPTH, digits_in
from burnish.compiler.tiling import power_of_two
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta

INT = torch.int32
MAX_TABLE = 2**25
"""Experts times rows."""


@dataclass(frozen=True)
class Routing:
    slot: Tensor  # of each row
    owner: Tensor  # the row in each slot. An empty slot repeats the first.
    expert: Tensor  # of each tile, or the number of experts for one that is not needed
    block: int  # slots in a tile


def by_expert(program: Program, names: Names) -> Program:
    stages: list[Stage] = []

    def define(name: str, axes: Sequence[Axis], value: Expr, dtype: torch.dtype = INT) -> Tensor:
        target = Tensor(names.fresh(name), Meta.dense(tuple(axis.extent for axis in axes), dtype))
        stages.append(Stage(target, tuple(axes), value))
        return target

    rows: dict[int, Axis] = {}

    @functools.cache
    def route(choice: Expr, row: Axis, experts: int) -> Routing:
        found = _routing(choice, row, experts, define)
        slot = _index(found.slot[(row.index,)], found.owner.shape[0])
        stages.append(Stage(found.owner, (row,), position(row.index), (slot,)))
        return found

    for stage in program.stages:
        if stage.target not in program.frozen and (match := _match(stage)):
            lookup, term, pairs, columns, in_stage = match
            row = rows.setdefault(math.prod(_sizes(pairs)), Axis("row", math.prod(_sizes(pairs))))
            routing = route(
                rewrite(lookup.value, dict(zip(pairs, unflatten(row.index, _sizes(pairs))))), row, lookup.extent
            )
            tile, place = Axis("tile", routing.expert.shape[0]), Axis("place", routing.block)
            expert = routing.expert[(tile.index,)]
            clamped = op("minimum", expert, lookup.extent - 1)
            term = rewrite(term, {}, lambda node, old=lookup.value, new=clamped: new if node is old else node)  # type: ignore[misc]
            owner = _index(routing.owner[(tile.index * routing.block + place.index,)], row.extent)
            term = rewrite(term, dict(zip(pairs, unflatten(owner, _sizes(pairs)))))
            total = op("where", op("lt", expert, lookup.extent), term, 0.0)
            sorted_ = define(f"{stage.target.name}_by_expert", (tile, place, *columns), total, stage.target.meta.dtype)
            own = flatten([in_stage[axis] for axis in pairs], _sizes(pairs))
            slot = _index(routing.slot[(own,)], routing.owner.shape[0])
            result = sorted_[(slot // routing.block, slot % routing.block, *(in_stage[axis] for axis in columns))]
            stage = replace(stage, value=_with_reduction_as(stage.value, result))
        stages.append(stage)
    return replace(program, stages=tuple(stages))


def _sizes(axes: Sequence[Axis]) -> list[int]:
    return [axis.extent for axis in axes]


def _index(value: Expr, extent: int) -> Index:
    return Lookup(value, extent, False).index


def _match(stage: Stage) -> tuple[Lookup, Expr, list[Axis], list[Axis], dict[Axis, Index]] | None:
    """The choice of expert; the sum; the axes of the rows and of the outputs; and those in the stage's axes."""
    total = stage.reduction
    if not isinstance(total, Reduce) or total.kind != "sum" or total.extent < MIN_DEPTH:
        return None
    if not isinstance(term := total.state[0], Op) or term.name != "mul":
        return None
    for side in (0, 1):
        if (lookup := _only_lookup(term.args[side])) is None or not isinstance(lookup.value, Load) or lookup.checked:
            continue
        in_stage, apart = {axis: axis.index for axis in stage.axes if axis.extent > 1}, {}
        for axis in lookup.axes & in_stage.keys():  # an axis may count both the choices and the outputs of each
            size = (
                min(d.divisor for d in digits_in(lookup.value) if axis in d.axes) if _only_divided(lookup, axis) else 1
            )
            if size > 1 and axis.extent % size == 0:
                outer, inner = Axis("choice", axis.extent // size), Axis("output", size)
                apart[axis] = outer.index * size + inner.index
                del in_stage[axis]
                in_stage |= {outer: axis.index // size, inner: axis.index % size}
        found = rewrite(total, apart)
        weight, x = found.children[0].children[:: 1 - 2 * side]
        lookup = _only_lookup(weight)
        assert lookup is not None
        pairs = [axis for axis in in_stage if axis in lookup.axes]
        alone = rewrite(weight, {}, lambda node, old=lookup.value: const(0, INT) if node is old else node)  # type: ignore[misc]
        columns, rows = [axis for axis in in_stage if axis not in pairs], math.prod(_sizes(pairs))
        separate = lookup.axes == set(pairs) and not alone.axes & set(pairs) and not x.axes & set(columns)
        if separate and columns and 2 * lookup.extent <= rows <= MAX_TABLE // lookup.extent:
            return lookup, found, pairs, columns, in_stage
    return None


def _only_lookup(factor: Expr) -> Lookup | None:
    found = {lookup for load in find(Load, factor) for index in load.indices for lookup in index.lookups()}
    return found.pop() if len(found) == 1 else None


def _only_divided(lookup: Lookup, axis: Axis) -> bool:
    return all(atom is not axis for index in lookup.value.indices for atom, _ in index.terms)


def _routing(choice: Expr, row: Axis, experts: int, define: Callable[..., Tensor]) -> Routing:
    """`choice` is each row's expert."""
    block = min(max(power_of_two(3 * row.extent // (2 * experts)), 16), 128)
    expert, other = Axis("expert", experts), Axis("other", experts)
    tile = Axis("tile", (row.extent + experts * (block - 1)) // block)
    rank = define("rank", (expert, row), Scan("sum", row, cast(op("eq", choice, position(expert.index)), INT)))

    def tiles(of: Index) -> Expr:
        return op("truncated_div", rank[(of, constant(row.extent - 1))] + (block - 1), block)

    earlier = op("where", op("le", position(other.index), position(expert.index)), tiles(other.index), 0)
    end = define("end", (expert,), Reduce("sum", (other,), (earlier,), 0))
    passed = cast(op("le", end[indices_of([other])], position(tile.index)), INT)
    experts_of = define("expert", (tile,), Reduce("sum", (other,), (passed,), 0))
    own = _index(choice, experts)
    slot = define("slot", (row,), (end[(own,)] - tiles(own)) * block + rank[(own, row.index)] - 1)
    return Routing(slot, define("owner", (Axis("slot", tile.extent * block),), const(0, INT)), experts_of, block)


def _with_reduction_as(value: Expr, result: Expr) -> Expr:
    return rewrite(value, {}, lambda node: result if isinstance(node, Reduce) else node)
