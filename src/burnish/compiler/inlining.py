"""Deciding which stages get a tensor. The rest are substituted into their readers."""

import collections
import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from burnish.compiler.ir.expr import FLOAT, ROUNDINGS, Expr, Load, Op, Reduce, Tensor, find, rewrite, walk
from burnish.compiler.ir.index import Axis, constant
from burnish.compiler.ir.reductions import COMBINERS, merged
from burnish.compiler.ir.stages import Program, Stage, indices_of
from burnish.compiler.product import MIN_DEPTH, as_product, digits_in
from burnish.compiler.windows import sliding_axes
from burnish.graph.graph import SMALL_BYTES, Names
from burnish.problem.sizes import varies
from burnish.problem.tensors import Meta

MAX_NODES = 200
"""A larger expression is stored."""
MAX_SHARED_LOADS = 8
"""So is one that reads more than this and is itself read more than once."""
MAX_TAPS = 49
_FREE = ("cast", *ROUNDINGS.values())
_MOVES = ("where", "and", "ge", "lt", *_FREE)
_COSTLY = ("exp", "log", "log1p", "expm1", "sin", "cos", "tan", "pow", "tanh", "erf", "atan2", "mish", "softplus")


def simplify(program: Program, names: Names, unrolls: bool = True, walks: bool = False) -> Program:
    """Without `unrolls`, even short reductions stay as they are. With `walks`, a window over a product is one stage."""
    written = {stage.target for stage in program.stages if stage.at}
    frozen, readers = set(program.frozen), collections.defaultdict(list)
    for stage in live(program.stages, program.outputs):
        for load in stage.loads:
            readers[load.tensor].append(stage)
        if frozen and stage.target not in written | program.outputs and stage.follows_from(frozen):
            frozen.add(stage.target)

    inlined: dict[Tensor, Stage] = {}
    kept: dict[Tensor, Stage] = {}
    products: set[Tensor] = set()
    stages: list[Stage] = []

    def substitute(node: Any) -> Expr:
        return (
            inlined[node.tensor].value_at(node.indices) if isinstance(node, Load) and node.tensor in inlined else node
        )

    def reread(tensor: Tensor) -> bool:
        """Whether its readers would work out each element several times."""
        use, *others = readers[tensor]
        if others:
            return any(other.reduction is None for other in (use, *others))
        if use.pinned or as_product(use) or _step_of_taps(use):
            return True
        moves = len(use.loads) == 1 and not use.reduction and all(n.name in _MOVES for n in find(Op, use.value))
        return moves and use.target not in program.outputs and not use.at and reread(use.target)

    for original in live(program.stages, program.outputs):
        stage = original.with_loads(substitute)
        stage = unrolled(stage, () if walks else products) if unrolls else stage
        stage, recomputed = _recompute_gathered(stage, kept, products, names)
        stages += recomputed
        target, uses = stage.target, readers[stage.target]
        if as_product(stage):
            products.add(target)
        needed = stage.reduction or target in program.outputs or target in written or stage.pinned
        follows = walks and any(load.tensor in products for load in stage.loads)
        if (
            needed
            or _worth_storing(stage, uses, frozen, kept)
            or (sliding_axes(stage) and not follows and reread(target))
        ):
            if (
                not needed
                and target in frozen
                and target.meta.nbytes <= SMALL_BYTES
                and target.meta.dtype.is_floating_point
            ):
                stage, inlined[target] = _widened(stage)
                frozen.add(stage.target)
            stages.append(stage)
            kept[stage.target] = stage
        else:
            inlined[target] = stage
    return Program(live(stages, program.outputs), program.outputs, frozenset(frozen))


def live(stages: Sequence[Stage], outputs: Iterable[Tensor]) -> tuple[Stage, ...]:
    defined = {stage.target for stage in stages if not stage.at}
    needed, kept = set(outputs), []
    for stage in reversed(stages):
        if stage.target in needed or stage.target not in defined:
            needed.update(load.tensor for load in stage.loads)
            kept.append(stage)
    return tuple(kept[::-1])


def _widened(stage: Stage) -> tuple[Stage, Stage]:
    """Store a small constant in fp32. Returns the stage that does, and the old one reading from it."""
    wide = Tensor(stage.target.name, Meta.dense(stage.target.shape, FLOAT))
    return replace(stage, target=wide), replace(stage, value=wide[indices_of(stage.axes)])


def _worth_storing(stage: Stage, uses: list[Stage], frozen: set[Tensor], kept: dict[Tensor, Stage]) -> bool:
    work = [node for node in find(Op, stage.value) if node.name not in _FREE]
    if not work or not stage.loads or stage.target.meta.overlaps:
        return False
    if stage.target in frozen:  # worked out once, unless that unpacks it into something larger
        if any(node.name in ("and", "shift_right") for node in work) and stage.target.meta.nbytes > SMALL_BYTES:
            return False
        sources = sum(tensor.meta.nbytes for tensor in {load.tensor for load in stage.loads})
        return any(use.target not in frozen for use in uses) and stage.target.meta.nbytes <= max(sources, SMALL_BYTES)
    if sum(1 for _ in walk([stage.value])) > MAX_NODES or (len(stage.loads) > MAX_SHARED_LOADS and len(uses) > 1):
        return True
    # Costly work that a much larger stage would repeat. Work on a row's statistics stays with the row.
    widest = max(use.target.meta.numel for use in uses)
    broadcast = widest >= max(8 * stage.target.meta.numel, 2**21)
    on_statistics = any(load.tensor in kept and kept[load.tensor].reduction for load in stage.loads)
    return broadcast and not on_statistics and any(node.name in _COSTLY for node in work)


def unrolled(stage: Stage, products: Container[Tensor] = ()) -> Stage:
    """Write out a short reduction or a small window, unless a contraction's tile can do it in place."""
    reduce = stage.reduction
    if not isinstance(reduce, Reduce) or reduce.extent > MAX_TAPS or varies(reduce.extent):
        return stage
    if reduce.extent >= MIN_DEPTH and (_step_of_taps(stage) not in (1, 2) or as_product(stage)):
        return stage
    read = [load for load in stage.loads if load.tensor in products]
    if len(read) == 1 and reduce.extent in (2, 4, 8):
        size = read[0].tensor.meta.numel
        if size / 2 < stage.target.meta.numel * reduce.extent <= size:  # a pool may leave out the ends
            return stage
    return written_out(stage)


def written_out(stage: Stage) -> Stage:
    if not isinstance(reduce := stage.reduction, Reduce):
        return stage
    points = itertools.product(*(map(constant, range(axis.extent)) for axis in reduce.over))
    states = [tuple(rewrite(part, dict(zip(reduce.over, point))) for part in reduce.state) for point in points]
    if len(stage.loads) == 1 and reduce.kind in COMBINERS:  # a pool goes row by row, so that windows can share rows
        row = min(
            (digit.modulus for digit in digits_in(reduce) if digit.modulus and digit.axes == {*reduce.over}), default=1
        )
        states = [merged(reduce.kind, states[start : start + row]) for start in range(0, len(states), row)]
    value = merged(reduce.kind, states)[reduce.part]
    return replace(stage, value=rewrite(stage.value, {}, lambda node: value if isinstance(node, Reduce) else node))


def _step_of_taps(stage: Stage) -> int:
    """How far a reduction's taps slide with each step along the result's own axes, as in pooling or a depthwise
    convolution. Zero if they do not."""
    over = set(stage.reduction.over if isinstance(stage.reduction, Reduce) else ())
    indices = (index for load in stage.loads for index in load.indices if index.axes & over)
    return min((abs(scale) for index in indices for atom, scale in index.terms if not atom.axes & over), default=0)


def _recompute_gathered(
    stage: Stage, kept: dict[Tensor, Stage], products: set[Tensor], names: Names
) -> tuple[Stage, list[Stage]]:
    """Work out again the few elements that a stage gathers from a contraction, so that nothing need store it whole."""
    extra: dict[Load, Stage] = {}
    for load in stage.loads if stage.reduction is None and stage.at is None else ():
        moving = [index for index in load.indices if index.terms]
        picks = load.children or len(set(moving)) < len(moving)  # or its diagonal
        if load.tensor in products and picks and 64 * stage.target.meta.numel <= load.tensor.meta.numel:
            source = kept[load.tensor]
            assert isinstance(source.reduction, Reduce)
            axes = {axis: Axis(axis.name, axis.extent).index for axis in source.reduction.over}
            value = rewrite(source.value, axes | dict(zip(source.axes, load.indices)))
            target = Tensor(names.fresh(f"{load.tensor.name}_picked"), Meta.dense(stage.target.shape, FLOAT))
            extra[load] = Stage(target, stage.axes, value)
    if not extra:
        return stage, []
    at = indices_of(stage.axes)
    return stage.with_loads(lambda node: extra[node].target[at] if node in extra else node), list(extra.values())
