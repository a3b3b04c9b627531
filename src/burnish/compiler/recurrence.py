"""Lowering a loop over time.

The body is lowered once, and each of its stages gets the step as a first axis. Those that do not depend on the state
are then ordinary stages, so a product with the input is taken for all steps at once. The rest become one kernel.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.compiler import inlining
from burnish.compiler.ir.expr import Expr, Load, Program, Stage, Tensor, find, rewrite
from burnish.compiler.ir.index import Axis, Index, flatten, unflatten, weighted
from burnish.compiler.lowering import Lowering
from burnish.compiler.streams import Puller, Unfit
from burnish.graph.graph import Graph, Names
from burnish.graph.loops import Loop, Window
from burnish.problem.tensors import Meta

MAX_WIDTH = 256


@dataclass(frozen=True)
class Carry:
    """In the kernel's axes."""

    shape: Load  # its element that a row and column compute
    reads: tuple[Load, ...]  # of its value from the step before
    initial: Expr | None  # None for one that only the end of the loop wants
    following: Expr
    final: Load | None  # where its last value is stored


@dataclass(frozen=True)
class Recurrence:
    name: str
    step: Axis
    row: Axis
    axes: tuple[Axis, ...]  # each held whole
    carries: tuple[Carry, ...]
    stores: tuple[tuple[Load, Expr], ...]  # at every step


def lower_loop(
    graph: Graph, loop: Loop, lowering: Lowering, frozen: set[str], also: list[Tensor]
) -> tuple[Program, Recurrence]:
    """What comes before the loop's kernel, and the loop. `lowering` holds the calls before it, of whose results
    `also` are wanted anyway. Raises `Unfit`."""
    names = lowering.names
    states = {name: _with_steps(Tensor(names.fresh("state"), graph.metas[name]), loop.steps) for name in loop.carries}
    values = _lower_body(graph, loop, lowering, names, states)
    initials = {
        name: lowering.define(graph.metas[name], _seen(lowering.tensor(window.base), window))
        for name, (_, window) in loop.carries.items()
    }
    wanted = {own for own, _ in (*loop.carries.values(), *loop.stacks.values())} | set(loop.finals.values())
    outputs = frozenset([*(values[name] for name in wanted), *initials.values(), *also])
    weights = frozenset(tensor for name, tensor in lowering.tensors.items() if name in frozen)
    program = inlining.simplify(Program(tuple(lowering.stages), outputs, weights), names)

    inside: dict[Tensor, Stage] = {}
    for stage in program.stages:
        if any(load.tensor in inside or load.tensor in states.values() for load in stage.loads):
            inside[stage.target] = stage
    shape = max((graph.metas[name].shape for name in loop.carries), key=math.prod)
    starts = {stage.target: stage for stage in program.stages if stage.target in initials.values()}
    for column in (*reversed(range(len(shape))), None)[:: 1 if any(s.reduction for s in inside.values()) else -1]:
        fitting = _Fitting(shape, column, loop.steps, inside)
        try:
            recurrence = fitting.recurrence(
                loop, lowering, values, states, {name: starts[t] for name, t in initials.items()}, names
            )
        except Unfit:
            continue
        roots = [value for carry in recurrence.carries for value in (carry.initial, carry.following) if value]
        read = {load.tensor for load in find(Load, *roots, *(value for _, value in recurrence.stores))}
        before = tuple(stage for stage in program.stages if stage.target not in inside)
        kept = frozenset(stage.target for stage in before if stage.target in read or stage.target in also)
        return dataclasses.replace(program, stages=inlining.live(before, kept), outputs=kept), recurrence
    raise Unfit


def _with_steps(tensor: Tensor, steps: int) -> Tensor:
    return Tensor(tensor.name, Meta.dense((steps, *tensor.shape), tensor.meta.dtype))


def _seen(base: Tensor, window: Window, step: Index | None = None) -> Callable[[Sequence[Index]], Expr]:
    """An element of the window. With a `step`, the base has the steps as a first dimension."""

    def element(at: Sequence[Index]) -> Expr:
        number = weighted(at, window.strides) + window.offset
        return base[unflatten(number, base.shape)] if step is None else base[(step, *unflatten(number, base.shape[1:]))]

    return element


def _lower_body(
    graph: Graph, loop: Loop, lowering: Lowering, names: Names, states: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Adds the body's stages to `lowering`, and returns the tensor of each of its values."""
    body = Lowering(graph, names, (lowering.tf32_products, lowering.tf32_convolutions))
    lifted: dict[Tensor, Tensor] = {}
    values: dict[str, Tensor] = dict(states)

    def element(name: str, step: Index, at: Sequence[Index]) -> Expr:
        window = loop.windows[name]
        if window.base in values:
            return _seen(values[window.base], window, step)(at)
        moving = dataclasses.replace(window, strides=(window.advance, *window.strides))
        return _seen(lowering.tensor(window.base), moving)((step, *at))

    for node in loop.body:
        done = len(body.stages)
        body.lower(node)
        for stage in body.stages[done:]:
            step = Axis("step", loop.steps)

            def lift(found: Any, step: Index = step.index) -> Expr:
                if not isinstance(found, Load):
                    return found
                if found.tensor in lifted:
                    return lifted[found.tensor][(step, *found.indices)]
                return element(found.tensor.name, step, found.indices)

            if stage.at or stage.pinned:
                raise Unfit
            lifted[stage.target] = _with_steps(stage.target, loop.steps)
            lowering.stages.append(Stage(lifted[stage.target], (step, *stage.axes), rewrite(stage.value, {}, lift)))
        values.update((name, lifted[body.tensors[name]]) for name in node.outputs if name in body.tensors)
    lowering.node = loop.body[-1]
    return values


class _Fitting:
    """One way to see the state as independent rows: all of its dimensions but the `column`."""

    def __init__(self, shape: tuple[int, ...], column: int | None, steps: int, inside: dict[Tensor, Stage]) -> None:
        self.column, self.rank, self.step, self.inside = column, len(shape), Axis("step", steps), inside
        self.row = Axis("row", math.prod(size for dim, size in enumerate(shape) if dim != column))
        self.puller = Puller(self.row, (self.step,), inside)

    def _at(self, shape: Sequence[int]) -> tuple[Index, ...]:
        """The element of a value that the row and its column compute."""
        if math.prod(shape) == self.row.extent:
            return unflatten(self.row.index, shape)
        dim = self.column if self.column is not None and len(shape) == self.rank else len(shape) - 1
        if not shape or math.prod(shape) != self.row.extent * shape[dim]:
            raise Unfit
        at = unflatten(self.row.index, [*shape[:dim], *shape[dim + 1 :]])
        return (*at[:dim], self.puller.axis(shape[dim], frozenset()).index, *at[dim:])

    def _value(self, tensor: Tensor) -> Expr:
        at = self._at(tensor.shape[1:])
        column = next(iter(frozenset().union(*(index.axes for index in at)) - {self.row}), self.row)
        value = self.puller.pull(tensor[(self.step.index, *at)], column)
        if any(load.tensor in self.inside for load in find(Load, value)):
            raise Unfit
        return value

    def recurrence(
        self,
        loop: Loop,
        lowering: Lowering,
        values: dict[str, Tensor],
        states: dict[str, Tensor],
        starts: dict[str, Stage],
        names: Names,
    ) -> Recurrence:
        following = {
            own: self._value(values[own]) for own in (*(own for own, _ in loop.carries.values()), *loop.finals.values())
        }
        stores = []
        for name, (own, dim) in loop.stacks.items():
            stack, shape = lowering.tensor(name), values[own].shape[1:]
            dim %= len(stack.shape)
            at = unflatten(flatten(self._at(shape), shape), [*stack.shape[:dim], *stack.shape[dim + 1 :]])
            stores.append((stack[(*at[:dim], self.step.index, *at[dim:])], self._value(values[own])))
        loads = find(Load, *following.values(), *(value for _, value in stores))
        carries, earlier = [], {own: name for name, (own, _) in loop.carries.items()}
        for own, value in following.items():
            at, name = self._at(values[own].shape[1:]), earlier.get(own, "")
            reads = tuple(load for load in loads if name and load.tensor is states[name])
            if not all(self._is_own(load, at) for load in reads):
                raise Unfit
            final = next((lowering.tensor(last)[at] for last, same in loop.finals.items() if same == own), None)
            carries.append(
                Carry(
                    values[own][(self.step.index, *at)],
                    reads,
                    starts[name].value_at(at) if name else None,
                    value,
                    final,
                )
            )
        axes = tuple(axis for known in self.puller.pool.values() for axis in known)
        if any(axis.extent > MAX_WIDTH for axis in axes):
            raise Unfit
        return Recurrence(names.fresh("loop_kernel"), self.step, self.row, axes, tuple(carries), tuple(stores))

    def _is_own(self, load: Load, at: Sequence[Index]) -> bool:
        """Whether it reads the row's own state, whole, along any axis of that length."""
        pool = {axis.index for known in self.puller.pool.values() for axis in known}
        sizes = load.tensor.shape[1:]
        return all(
            index is own or (own in pool and index in pool and index.bounds[1] + 1 == size)
            for index, own, size in zip(load.indices[1:], at, sizes)
        )
