"""From a loop's stages to its kernels.

Every stage has the step as its first axis. Those that do not depend on a state are ordinary stages, so a product with
the input is taken for all steps at once. The rest become one kernel, if they fit. Otherwise the loop is taken in turns:
first the states that need no others, then for all steps whatever follows from those, and so on.
"""

import dataclasses
import functools
from collections.abc import Collection, Container, Iterable, Sequence

from burnish.compiler import inlining
from burnish.compiler.ir.expr import FLOAT, Const, Expr, Load, Op, Reduce, Tensor, find, position, rewrite
from burnish.compiler.ir.index import Axis, Index, constant
from burnish.compiler.ir.stages import Program, Stage, axes_for, indices_of
from burnish.compiler.lowering import Lowering
from burnish.compiler.recurrence import Recurrence, State, Steps, fitted
from burnish.compiler.streams import Unfit
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta

Parts = list[Program | Recurrence]


def rolled(steps: Steps, lowering: Lowering, frozen: set[str], also: list[Tensor]) -> Parts:
    """Takes the stages out of `lowering`. Of their results, `also` are wanted anyway. Raises `Unfit`."""
    names, states = lowering.names, {state.before for state in steps.states}
    weights = frozenset(tensor for name, tensor in lowering.tensors.items() if name in frozen)
    program = Program(tuple(lowering.stages), frozenset([*_wanted(steps), *also]), weights)
    program = inlining.simplify(program, names, unrolls=False)
    lowering.stages.clear()
    stages = tuple(part for stage in program.stages for part in _by_piece(stage, states, names))
    return _in_turns(steps, Program(stages, frozenset(also), program.frozen), names)


def _wanted(steps: Steps) -> list[Tensor]:
    ends = [tensor for state in steps.states for tensor in (state.after, state.initial)]
    return [*ends, *(tensor for tensor, _ in (*steps.stacks, *steps.finals, *steps.others))]


def _needs(states: Iterable[State], stages: Iterable[Stage]) -> dict[Tensor, set[State]]:
    """The states that each tensor follows from, within one step."""
    needs = {state.before: {state} for state in states}
    for stage in stages:
        needs[stage.target] = set().union(*(needs.get(load.tensor, ()) for load in stage.loads))
    return needs


def _in_one_kernel(steps: Steps, program: Program, names: Names) -> Parts:
    needs = _needs(steps.states, program.stages)
    inside = {stage.target: stage for stage in program.stages if needs[stage.target]}
    before = {stage.target: inlining.unrolled(stage) for stage in program.stages if not needs[stage.target]}

    def start(tensor: Tensor, at: Sequence[Index]) -> Expr:
        return before[tensor].value_at(at) if tensor in before and not before[tensor].reduction else tensor[at]

    loop = fitted(steps, inside, start, names)
    once = [*(carry.initial for carry in loop.carries), *(value for _, value in loop.copies)]
    read = {load.tensor for load in find(Load, *filter(None, once), *loop.values)}
    kept = frozenset(tensor for tensor in before if tensor in read or tensor in program.outputs)
    return [Program(inlining.live(list(before.values()), kept), kept, program.frozen), loop]


def _in_turns(steps: Steps, program: Program, names: Names) -> Parts:
    if not steps.states:
        placings = _placings(steps)
        stages, outputs = [*map(inlining.unrolled, program.stages), *placings], {own.target for own in placings}
        return [Program(inlining.live(stages, outputs), frozenset(outputs), program.frozen)]
    try:
        return _in_one_kernel(steps, program, names)
    except Unfit:
        needs = _needs(steps.states, program.stages)
    first = min((_with_what_they_need({state}, needs) for state in steps.states), key=len)
    feeding = {stage.target for stage in inlining.live(program.stages, [state.after for state in first])}
    later = tuple(stage for stage in program.stages if needs[stage.target] and stage.target not in feeding)
    if not later:
        raise Unfit
    made = {tensor for tensor in feeding if needs[tensor]} | {state.before for state in first}
    own, rest = _parted(steps, first, made)
    handed = dict.fromkeys([*(load.tensor for stage in later for load in stage.loads), *_wanted(rest)])
    kept = [(tensor, functools.partial(_at_step, tensor)) for tensor in handed if tensor in made]
    now = Program(
        tuple(stage for stage in program.stages if stage not in later), program.outputs | {*handed}, program.frozen
    )
    return [
        *_in_one_kernel(dataclasses.replace(own, stacks=[*own.stacks, *kept]), now, names),
        *_in_turns(rest, Program(later, frozenset(), program.frozen), names),
    ]


def _with_what_they_need(states: set[State], needs: dict[Tensor, set[State]]) -> set[State]:
    more = states.union(*(needs.get(state.after, ()) for state in states))
    return states if more == states else _with_what_they_need(more, needs)


def _parted(steps: Steps, first: Collection[State], made: Container[Tensor]) -> tuple[Steps, Steps]:
    """What the loop of the `first` states gives, and the rest."""

    def side(is_first: bool) -> Steps:
        states = [state for state in steps.states if (state in first) == is_first]
        stacks = [pair for pair in steps.stacks if (pair[0] in made) == is_first]
        finals = [pair for pair in steps.finals if (pair[0] in made) == is_first]
        return Steps(steps.count, states, stacks, finals, () if is_first else steps.others)

    return side(True), side(False)


def _at_step(tensor: Tensor, step: Index, at: Sequence[Index]) -> Load:
    return tensor[(step, *at)]


def _placings(steps: Steps) -> list[Stage]:
    """The stages that put results in their places, where no loop is left to do it."""
    found = []
    for tensor, in_stack in steps.stacks:
        step, *at = indices_of(axes := axes_for(tensor.shape))
        found.append((axes, tensor[(step, *at)], in_stack(step, at)))
    ends = [(tensor, place, [constant(steps.count - 1)]) for tensor, place in steps.finals]
    for tensor, place, last in (*ends, *((tensor, place, []) for tensor, place in steps.others)):
        own = indices_of(axes := axes_for(tensor.shape[len(last) :]))
        found.append((axes, tensor[(*last, *own)], place(own)))
    return [Stage(place.tensor, axes, value, place.indices) for axes, value, place in found]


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
