"""Lowering a loop over time.

The body is lowered once, and each of its stages gets the step as a first axis. Those that do not depend on the state
are then ordinary stages, so a product with the input is taken for all steps at once. The rest become one kernel.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.compiler import inlining
from burnish.compiler.ir.expr import FLOAT, Const, Expr, Load, Op, Reduce, Tensor, find, position, rewrite
from burnish.compiler.ir.index import Axis, Index, constant, flatten, unflatten, weighted
from burnish.compiler.ir.stages import Program, Stage, indices_of
from burnish.compiler.lowering import Lowering
from burnish.compiler.streams import Puller, Unfit
from burnish.graph.graph import Graph, Names
from burnish.graph.loops import MAX_STATE_WIDTH, Loop, Stack, Window
from burnish.problem.tensors import Meta

MAX_PAIRS = 128 * 128


@dataclass(frozen=True)
class State:
    """The first two have the steps as their first dimension."""

    before: Tensor
    after: Tensor
    initial: Tensor


@dataclass(frozen=True)
class Steps:
    """A loop whose body has been lowered. Its results are tensors of the body, with the places for their elements."""

    count: int
    states: Sequence[State]
    stacks: Sequence[tuple[Tensor, Callable[[Index, Sequence[Index]], Load]]]  # at every step
    finals: Sequence[tuple[Tensor, Callable[[Sequence[Index]], Load]]]
    others: Sequence[tuple[Tensor, Callable[[Sequence[Index]], Load]]] = ()  # made before it, and put in its stacks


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
    copies: tuple[tuple[Load, Expr], ...]  # stored once

    @property
    def values(self) -> list[Expr]:
        """Those that each step works out."""
        return [*(carry.following for carry in self.carries), *(value for _, value in self.stores)]


def lower_loop(
    graph: Graph, loop: Loop, lowering: Lowering, frozen: set[str], also: list[Tensor]
) -> tuple[Program, Recurrence]:
    """What comes before the loop's kernel, and the loop. `lowering` holds the calls before it, of whose results
    `also` are wanted anyway. Raises `Unfit`."""
    names = lowering.names
    before = {name: _with_steps(Tensor(names.fresh("state"), graph.metas[name]), loop.steps) for name in loop.carries}
    values = _lower_body(graph, loop, lowering, names, before)
    states = [
        State(before[name], values[own], lowering.define(graph.metas[name], _seen(lowering.tensor(first.base), first)))
        for name, (own, first) in loop.carries.items()
    ]
    stacks, others = [], []
    for name, stack in loop.stacks.items():
        shape = values[stack.value].shape[1:]
        place = functools.partial(_in_stack, lowering.tensor(name), stack.dim, shape)
        stacks.append((values[stack.value], functools.partial(_in_order, place, stack)))
        others += [
            (_reshaped(lowering, window, shape), functools.partial(place, constant(slot)))
            for slot, window in stack.others.items()
        ]
    finals = [(values[own], lowering.tensor(name).__getitem__) for name, own in loop.finals.items()]
    return rolled(Steps(loop.steps, states, stacks, finals, others), lowering, frozen, also)


def rolled(steps: Steps, lowering: Lowering, frozen: set[str], also: list[Tensor]) -> tuple[Program, Recurrence]:
    """Takes the stages out of `lowering`."""
    names, states = lowering.names, {state.before for state in steps.states}
    wanted = [tensor for state in steps.states for tensor in (state.after, state.initial)]
    outputs = frozenset([*wanted, *(tensor for tensor, _ in (*steps.stacks, *steps.finals, *steps.others)), *also])
    weights = frozenset(tensor for name, tensor in lowering.tensors.items() if name in frozen)
    program = inlining.simplify(Program(tuple(lowering.stages), outputs, weights), names, unrolls=False)
    lowering.stages.clear()
    stages = [part for stage in program.stages for part in _by_piece(stage, states, names)]

    inside: dict[Tensor, Stage] = {}
    for stage in stages:
        if any(load.tensor in inside or load.tensor in states for load in stage.loads):
            inside[stage.target] = stage
    shape = max((state.shape[1:] for state in (state.before for state in steps.states)), key=math.prod)
    before = {stage.target: inlining.unrolled(stage) for stage in stages if stage.target not in inside}
    for column in (*reversed(range(len(shape))), None)[:: 1 if any(s.reduction for s in inside.values()) else -1]:
        try:
            recurrence = _Fitting(shape, column, steps.count, inside).recurrence(steps, before, names)
        except Unfit:
            continue
        once = [*(carry.initial for carry in recurrence.carries), *(value for _, value in recurrence.copies)]
        read = {load.tensor for load in find(Load, *filter(None, once), *recurrence.values)}
        kept = frozenset(tensor for tensor in before if tensor in read or tensor in also)
        return dataclasses.replace(program, stages=inlining.live(list(before.values()), kept), outputs=kept), recurrence
    raise Unfit


def _by_piece(stage: Stage, states: Container[Tensor], names: Names) -> list[Stage]:
    """A product with a concatenation that holds a state is a sum of two, one of which may not need the state."""
    reduce = stage.reduction
    if not isinstance(reduce, Reduce) or reduce.kind != "sum" or not any(x.tensor in states for x in stage.loads):
        return [stage]
    k = reduce.over[0]
    tests = (test.args for test in find(Op, reduce) if test.name == "lt" and test.args[0] is position(k.index))
    seam = next((int(end.value) for _, end in tests if isinstance(end, Const)), 0)
    if not 0 < seam < k.extent or len(reduce.over) > 1:
        return [stage]
    parts = []
    for start, end in ((0, seam), (seam, k.extent)):
        own = Axis(k.name, end - start)
        value = Reduce("sum", (own,), (rewrite(reduce.state[0], {k: own.index + start}),), 0)
        parts.append(Stage(Tensor(names.fresh("piece"), Meta.dense(stage.target.shape, FLOAT)), stage.axes, value))
    first, second = (part.target[indices_of(stage.axes)] for part in parts)
    total = rewrite(stage.value, {}, lambda node: first + second if isinstance(node, Reduce) else node)
    return [
        *(piece for part in parts for piece in _by_piece(part, states, names)),
        dataclasses.replace(stage, value=total),
    ]


def _in_stack(stack: Tensor, dim: int, shape: Sequence[int], step: Index, at: Sequence[Index]) -> Load:
    dim %= len(stack.shape)
    at = unflatten(flatten(at, shape), [*stack.shape[:dim], *stack.shape[dim + 1 :]])
    return stack[(*at[:dim], step, *at[dim:])]


def _in_order(place: Callable[[Index, Sequence[Index]], Load], stack: Stack, step: Index, at: Sequence[Index]) -> Load:
    return place(step * stack.direction + stack.first, at)


def _reshaped(lowering: Lowering, window: Window, shape: tuple[int, ...]) -> Tensor:
    base = lowering.tensor(window.base)
    element = _seen(base, window)
    return lowering.define(
        Meta.dense(shape, base.meta.dtype), lambda at: element(unflatten(flatten(at, shape), window.shape))
    )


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
        # No index mentions a lone row. The step then tells the state's values from the weights.
        row, fixed = (self.row, [self.step]) if self.row.extent > 1 else (self.step, [])
        self.puller = Puller(row, fixed, inside, MAX_PAIRS)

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

    def recurrence(self, steps: Steps, before: Mapping[Tensor, Stage], names: Names) -> Recurrence:
        """`before` holds the stages that need no state."""
        states, finals = {state.after: state for state in steps.states}, dict(steps.finals)
        following = {tensor: self._value(tensor) for tensor in (*states, *finals)}
        stores = [(place(self.step.index, self._at(t.shape[1:])), self._value(t)) for t, place in steps.stacks]
        loads = find(Load, *following.values(), *(value for _, value in stores))
        carries = []
        for tensor, value in following.items():
            at, state = self._at(tensor.shape[1:]), states.get(tensor)
            reads = tuple(load for load in loads if state and load.tensor is state.before)
            if not all(self._is_own(load, at) for load in reads):
                raise Unfit
            initial = before[state.initial].value_at(at) if state else None
            final = finals[tensor](at) if tensor in finals else None
            carries.append(Carry(tensor[(self.step.index, *at)], reads, initial, value, final))
        copies = [(place(at := self._at(own.shape)), before[own].value_at(at)) for own, place in steps.others]
        axes = tuple(axis for known in self.puller.pool.values() for axis in known)
        if any(axis.extent > MAX_STATE_WIDTH for axis in axes):
            raise Unfit
        return Recurrence(names.fresh("loop_kernel"), self.step, self.row, axes, (*carries,), (*stores,), (*copies,))

    def _is_own(self, load: Load, at: Sequence[Index]) -> bool:
        """Whether it reads the row's own state, whole, along any axis of that length."""
        pool = {axis.index for known in self.puller.pool.values() for axis in known}
        sizes = load.tensor.shape[1:]
        return all(
            index is own or (own in pool and index in pool and index.bounds[1] + 1 == size)
            for index, own, size in zip(load.indices[1:], at, sizes)
        )
