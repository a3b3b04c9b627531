"""Stages and programs. A stage defines one tensor as `target[i…] = value`, where the value may reduce further axes."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from burnish.compiler.ir.expr import (
    Const,
    Expr,
    Load,
    Op,
    Position,
    Reduce,
    Scan,
    Tensor,
    find,
    position,
    rewrite,
    walk,
)
from burnish.compiler.ir.index import Axis, Index
from burnish.problem.sizes import varies


@dataclass(frozen=True, eq=False)
class Stage:
    """`target[axes] = value`; or, with `at`, an indexed store `target[at] = value` into a tensor that exists."""

    target: Tensor
    axes: tuple[Axis, ...]
    value: Expr
    at: tuple[Index, ...] | None = None
    merges: str | None = None  # the kind of reduction that joins it to what is there, atomically
    pinned: bool = False  # whether it is stored for the sake of its layout, by a kernel of its own

    @functools.cached_property
    def loads(self) -> list[Load]:
        return find(Load, self.value, *(Load(self.target, self.at).children if self.at else ()))

    @functools.cached_property
    def reduction(self) -> Reduce | Scan | None:
        """A stage has at most one."""
        return next((node for node in walk([self.value]) if isinstance(node, (Reduce, Scan))), None)

    @property
    def length(self) -> Expr | None:
        """If it sums the terms before a length that is read for each place along its first axis."""
        match self.reduction:
            case Reduce(
                kind="sum", over=(k,), state=(Op(name="where", args=(Op(name="lt") as test, _, Const(value=0))),)
            ):
                place, length = test.args
                return (
                    length
                    if place is position(k.index) and length.axes == set(self.axes[:1]) and find(Load, length)
                    else None
                )
        return None

    def follows_from(self, tensors: Container[Tensor]) -> bool:
        """From these alone, whatever the sizes of a call."""
        if any(load.tensor not in tensors for load in self.loads):
            return False
        indices = [index for load in self.loads for index in load.indices]
        indices += [node.index for node in find(Position, self.value)]
        extents = [*self.target.shape, *(reduce.extent for reduce in find(Reduce, self.value))]
        return not varies(*extents) and not any(index.varies for index in indices)

    def value_at(self, indices: Sequence[Index]) -> Expr:
        return rewrite(self.value, dict(zip(self.axes, indices)))

    def with_loads(self, leaf: Callable[[Any], Expr]) -> "Stage":
        at = self.at and tuple(
            index.mapped(lambda axis: axis.index, lambda v: rewrite(v, {}, leaf)) for index in self.at
        )
        return replace(self, value=rewrite(self.value, {}, leaf), at=at)


def axes_for(shape: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{dim}", size) for dim, size in enumerate(shape))


def indices_of(axes: Iterable[Axis]) -> tuple[Index, ...]:
    return tuple(axis.index for axis in axes)


@dataclass(frozen=True)
class Program:
    stages: tuple[Stage, ...]
    outputs: frozenset[Tensor]
    frozen: frozenset[Tensor]  # the weights, and whatever follows from them alone
