"""Lowering a loop that capture had unrolled. Its body is lowered once, and each stage gets the step as a first axis."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from burnish.compiler.ir.expr import Expr, Load, Tensor, rewrite
from burnish.compiler.ir.index import Axis, Index, constant, flatten, unflatten, weighted
from burnish.compiler.ir.stages import Stage
from burnish.compiler.lowering import Lowering
from burnish.compiler.recurrence import State, Steps
from burnish.compiler.rolling import Parts, rolled
from burnish.compiler.streams import Unfit
from burnish.graph.graph import Graph, Names
from burnish.graph.loops import Loop, Stack, Window
from burnish.problem.tensors import Meta


def lower_loop(graph: Graph, loop: Loop, lowering: Lowering, frozen: set[str], also: list[Tensor]) -> Parts:
    """`lowering` holds the calls before it, of whose results
    `also` are wanted anyway. Raises `Unfit`."""
    names = lowering.names
    metas = {name: graph.metas[carry.value] for name, carry in loop.carries.items()}
    before = {name: _with_steps(Tensor(names.fresh("state"), meta), loop.steps) for name, meta in metas.items()}
    values, states = _lower_body(graph, loop, lowering, names, before), []
    for name, carry in loop.carries.items():
        newer = before.get(carry.newer or "")
        after = lowering.define(newer.meta, newer.__getitem__) if newer else values[carry.value]
        initial = lowering.define(metas[name], _seen(lowering.tensor(carry.initial.base), carry.initial))
        states.append(State(before[name], after, initial))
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
