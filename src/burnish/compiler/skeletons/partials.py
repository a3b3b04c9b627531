"""Reductions that no single tile completes: carried along a loop, or finished by a later stage."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import torch

from burnish.compiler.emit import maths
from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Binding, Emitter, number
from burnish.compiler.emit.tiles import Tile
from burnish.compiler.fusion import Group, Member
from burnish.compiler.inlining import unrolled
from burnish.compiler.ir.expr import Expr, Reduce, Tensor, op, rewrite
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.reductions import REDUCTIONS, State, empty_state, merged
from burnish.compiler.ir.stages import Stage, indices_of
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta


class Running:
    """A reduction's state, carried along a loop. Make it before the loop, `advance` it inside, `finish` it after."""

    def __init__(self, emitter: Emitter, reduce: Reduce, lanes: tuple[int, Tile] | None = None) -> None:
        """With `lanes`, a dimension and its size, each place in the block keeps a state of its own until the end.
        That costs registers, and saves a collapse across threads on every step."""
        self.emitter, self.reduce, self.lanes = emitter, reduce, lanes
        bindings = [emitter.bindings[axis] for axis in reduce.axes]
        sizes = {dim: binding.size for binding in bindings for dim in binding.position.dims if binding.size}
        sizes |= [lanes] if lanes else []
        shape = [sizes.get(dim, literal(1)) for dim in range(emitter.rank)] if sizes else []
        form = "tl.full((" + "{}, " * len(shape) + "), {}, {})"
        self.variables = [
            emitter.define(form, *shape, literal(number(start)), literal(maths.triton_type(start.dtype)),
                           name=name, dims=frozenset(sizes), here=True)
            for name, start in zip(REDUCTIONS[reduce.kind].names, empty_state(reduce))
        ]  # fmt: skip

    def state(self, axes: frozenset[Axis] = frozenset()) -> State:
        """What it holds at this point of the kernel."""
        emitter, varies = self.emitter, self.reduce.axes | axes
        tiles = map(emitter.current, self.variables)
        return tuple(emitter.hold(tile, part.dtype, varies) for tile, part in zip(tiles, self.reduce.state))

    def advance(self) -> None:
        emitter, reduce = self.emitter, self.reduce
        latest: State = reduce.parts
        if self.lanes:
            latest = reduce.state
            if (mask := emitter.mask(frozenset(reduce.over))) is not None:
                valid = emitter.hold(mask, torch.bool, frozenset(reduce.over))
                latest = tuple(op("where", valid, part, empty) for part, empty in zip(latest, empty_state(reduce)))
        self.set(merged(reduce.kind, [self.state(), latest]))

    def set(self, state: State) -> None:
        self.emitter.update(self.variables, [self.emitter.tile(part) for part in state])

    def finish(self) -> None:
        """From here on, the reduction's value is the result over all that the loop covered."""
        state = self.state()
        if self.lanes:
            lane = Axis("lane", 2)
            self.emitter.bindings[lane] = Binding(Tile("lane", frozenset([self.lanes[0]])))
            state = Reduce(self.reduce.kind, (lane,), self.state(lane.axes), 0).parts
        settle(self.emitter, self.reduce, state)


def settle(emitter: Emitter, reduce: Reduce, state: Sequence[Expr]) -> None:
    for part, tile in zip(reduce.parts, [emitter.tile(value) for value in state]):
        emitter.known[-1][part] = tile


def partial_tensors(name: str, reduce: Reduce, shape: tuple[int, ...], parts: int, names: Names) -> list[Tensor]:
    """One for each part of the state, indexed by the result's indices and then by the program that made it."""
    dense = Meta.dense(shape, reduce.dtype)
    # With many results, programs store runs of them. With few, the reader wants runs of parts.
    strides = (*dense.strides, dense.numel) if dense.numel >= 256 else Meta.dense((*shape, parts), reduce.dtype).strides
    return [
        Tensor(names.fresh(f"{name}_{label}"), Meta((*shape, parts), strides, state.dtype))
        for label, state in zip(REDUCTIONS[reduce.kind].names, reduce.state)
    ]


def finishing(stage: Stage, kind: str, tensors: Sequence[Tensor], axis: Axis) -> Stage:
    """The stage, with its reduction now merging the partial states in `tensors`."""
    states = tuple(tensor[indices_of((*stage.axes, axis))] for tensor in tensors)

    def merge(node: Expr) -> Expr:
        return Reduce(kind, (axis,), states, node.part) if isinstance(node, Reduce) else node

    finished = replace(stage, value=rewrite(stage.value, {}, merge))
    # Unrolled merges of indices rely on their order, which parts along two sides of a tile do not have.
    return finished if REDUCTIONS[kind].step else unrolled(finished)


class Deferred:
    """A group's unfinished reductions. Each program stores its own states, and later stages merge them."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.stores: dict[tuple[Reduce, tuple[Index, ...]], tuple[list[Tensor], Axis]] = {}
        self.stages: list[Stage] = []

    def add(self, member: Member, parts: int) -> None:
        assert isinstance(member.reduction, Reduce)
        reduce, target = member.reduction.parts[0], member.stage.target
        key = (reduce, member.place.indices)  # the parts of one state are members of their own
        if key not in self.stores:
            self.stores[key] = (
                partial_tensors(target.name, reduce, target.shape, parts, self.names),
                Axis("part", parts),
            )
        self.stages.append(finishing(member.stage, reduce.kind, *self.stores[key]))

    @property
    def reductions(self) -> list[Reduce]:
        return [reduce for reduce, _ in self.stores]

    def store(self, emitter: Emitter, parts: Mapping[Reduce, Index]) -> None:
        """Store the states of the reductions in `parts`, each as the part given there."""
        for (reduce, indices), (tensors, _) in self.stores.items():
            for tensor, value in zip(tensors, reduce.parts) if reduce in parts else ():
                emitter.store(tensor[(*indices, parts[reduce])], value)


def divide(
    group: Group, needed: Container[Tensor], parts: Callable[[Reduce], int], names: Names
) -> tuple[Deferred, list[Member]]:
    """The needed members that later stages must finish, and the members that the kernel stores itself."""
    deferred = Deferred(names)
    for tensor, member in group.members.items():
        if isinstance(member.reduction, Reduce) and group.is_unfinished(member) and tensor in needed:
            deferred.add(member, parts(member.reduction))
    reread = {load.tensor for stage in deferred.stages for load in stage.loads}
    finished = (member for member in group.members.values() if not group.is_unfinished(member))
    return deferred, [m for m in finished if m.stage.target in needed or m.stage.target in reread or m.stage.at]
