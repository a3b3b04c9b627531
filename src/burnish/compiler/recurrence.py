"""The ways to hold a loop's state in one kernel's registers."""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.compiler.inlining import written_out
from burnish.compiler.ir.expr import Expr, Load, Reduce, Tensor, find, rewriter, walk
from burnish.compiler.ir.index import Axis, Index, constant, flatten, unflatten
from burnish.compiler.ir.stages import Stage
from burnish.compiler.streams import Puller, Unfit
from burnish.graph.graph import Names
from burnish.graph.loops import MAX_STATE_WIDTH

MAX_PAIRS = 128 * 128
MAX_ELEMENTS, MAX_NODES = 64, 4000
"""Of a row that is held element by element, and of the expressions for one of its steps."""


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


At = Sequence[Index]
Start = Callable[[Tensor, At], Expr]
"""An element of a tensor that needs no state."""


def fitted(steps: Steps, inside: dict[Tensor, Stage], start: Start, names: Names) -> Recurrence:
    """`inside` holds the stages that need a state. Raises `Unfit`."""
    shape = max((state.before.shape[1:] for state in steps.states), key=math.prod)
    for fitting in _fittings(shape, steps.count, inside):
        try:
            return fitting.recurrence(steps, start, names)
        except Unfit:
            continue
    raise Unfit


def _fittings(shape: tuple[int, ...], count: int, inside: dict[Tensor, Stage]) -> Iterator["_Fitting"]:
    for column in (*reversed(range(len(shape))), None)[:: 1 if any(s.reduction for s in inside.values()) else -1]:
        yield _ByColumns(shape, column, count, inside)
    for dims in range(1, len(shape) + 1):
        for own, are_last in ((shape[-dims:], True), (shape[:dims], False)):
            if math.prod(own) <= MAX_ELEMENTS:
                yield _ByElements(math.prod(shape) // math.prod(own), are_last, count, inside)


class _Fitting(abc.ABC):
    """A way to see every value of a step as independent rows."""

    def __init__(self, rows: int, count: int, inside: dict[Tensor, Stage]) -> None:
        self.row, self.step, self.inside = Axis("row", rows), Axis("step", count), inside

    @abc.abstractmethod
    def places(self, shape: Sequence[int]) -> list[At]:
        """The elements of such a value that a row has, each with a variable of its own."""

    @abc.abstractmethod
    def value(self, tensor: Tensor, at: At) -> Expr:
        """With every stage that needs a state written in."""

    @abc.abstractmethod
    def is_at(self, load: Load, at: At) -> bool:
        """Whether a load of a state reads the variable for that place."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        return ()

    def recurrence(self, steps: Steps, start: Start, names: Names) -> Recurrence:
        def each(tensors: Any) -> list[tuple[Tensor, Any, At]]:
            return [(tensor, more, at) for tensor, more in tensors for at in self.places(tensor.shape[1:])]

        states, finals, step = {state.after: state for state in steps.states}, dict(steps.finals), self.step.index
        carried = each((tensor, states.get(tensor)) for tensor in {**states, **finals})
        following = [self.value(tensor, at) for tensor, _, at in carried]
        stores = [(place(step, at), self.value(tensor, at)) for tensor, place, at in each(steps.stacks)]
        befores = {state.before for state in steps.states}
        unread = [load for load in find(Load, *following, *(value for _, value in stores)) if load.tensor in befores]
        carries = []
        for (tensor, state, at), value in zip(carried, following):
            reads = tuple(load for load in unread if state and load.tensor is state.before and self.is_at(load, at))
            unread = [load for load in unread if load not in reads]
            initial, final = state and start(state.initial, at), finals[tensor](at) if tensor in finals else None
            carries.append(Carry(tensor[(step, *at)], reads, initial, value, final))
        copies = [(place(at), start(own, at)) for own, place in steps.others for at in self.places(own.shape)]
        if unread or any(axis.extent > MAX_STATE_WIDTH for axis in self.axes):
            raise Unfit
        name = names.fresh("loop_kernel")
        return Recurrence(name, self.step, self.row, self.axes, (*carries,), (*stores,), (*copies,))


class _ByColumns(_Fitting):
    """The rows are all of the state's dimensions but the `column`, along which a tile runs."""

    def __init__(self, shape: tuple[int, ...], column: int | None, count: int, inside: dict[Tensor, Stage]) -> None:
        super().__init__(math.prod(size for dim, size in enumerate(shape) if dim != column), count, inside)
        self.column, self.rank = column, len(shape)
        # No index mentions a lone row. The step then tells the state's values from the weights.
        row, fixed = (self.row, [self.step]) if self.row.extent > 1 else (self.step, [])
        self.puller = Puller(row, fixed, inside, MAX_PAIRS)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for known in self.puller.pool.values() for axis in known)

    def places(self, shape: Sequence[int]) -> list[At]:
        if math.prod(shape) == self.row.extent:
            return [unflatten(self.row.index, shape)]
        dim = self.column if self.column is not None and len(shape) == self.rank else len(shape) - 1
        if not shape or math.prod(shape) != self.row.extent * shape[dim]:
            raise Unfit
        at = unflatten(self.row.index, [*shape[:dim], *shape[dim + 1 :]])
        return [(*at[:dim], self.puller.axis(shape[dim], frozenset()).index, *at[dim:])]

    def value(self, tensor: Tensor, at: At) -> Expr:
        column = next(iter(frozenset().union(*(index.axes for index in at)) - {self.row}), self.row)
        value = self.puller.pull(tensor[(self.step.index, *at)], column)
        if any(load.tensor in self.inside for load in find(Load, value)):
            raise Unfit
        return value

    def is_at(self, load: Load, at: At) -> bool:
        """It may read the row whole along any axis of that length."""
        pool = {axis.index for axis in self.axes}
        return all(
            index is own or (own in pool and index in pool and index.bounds[1] + 1 == size)
            for index, own, size in zip(load.indices[1:], at, load.tensor.shape[1:])
        )


class _ByElements(_Fitting):
    """A thread holds each element of a short row by itself, and so may mix them in any way: a point's coordinates, or
    a small matrix."""

    def __init__(self, rows: int, are_last: bool, count: int, inside: dict[Tensor, Stage]) -> None:
        """`are_last` says whether a row's elements are in the last dimensions, or else in the first."""
        super().__init__(rows, count, inside)
        self.are_last, self.written_in = are_last, rewriter({}, self._element)
        self._whole = functools.cache(written_out)

    def places(self, shape: Sequence[int]) -> list[At]:
        width, rest = divmod(math.prod(shape), self.row.extent)
        if rest or not 0 < width <= MAX_ELEMENTS:
            raise Unfit
        row, apart = self.row.index * (width if self.are_last else 1), 1 if self.are_last else self.row.extent
        return [unflatten(row + constant(number * apart), shape) for number in range(width)]

    def _element(self, load: Any) -> Expr:
        if (stage := self.inside.get(load.tensor)) is None:
            return load
        if stage.reduction and not (isinstance(stage.reduction, Reduce) and stage.reduction.extent <= MAX_ELEMENTS):
            raise Unfit
        return self.written_in(self._whole(stage).value_at(load.indices))

    def value(self, tensor: Tensor, at: At) -> Expr:
        value = self.written_in(tensor[(self.step.index, *at)])
        if sum(1 for _ in walk([value])) > MAX_NODES:
            raise Unfit
        return value

    def is_at(self, load: Load, at: At) -> bool:
        shape = load.tensor.shape[1:]
        return flatten(load.indices[1:], shape) is flatten(at, shape)
