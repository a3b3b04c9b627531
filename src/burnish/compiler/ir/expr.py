"""Expressions for one element of a tensor.

Views, padding, concatenation and gathers are all in the indices of loads. A contraction is a sum over a product, like
any other sum.
"""

import functools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from burnish.compiler.ir.index import Axis, Index, Lookup, constant, weighted
from burnish.compiler.ir.interned import Interned
from burnish.problem.sizes import Rough, least, most, varies
from burnish.problem.tensors import Meta

FLOAT = torch.float32
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_RESULTS = {**dict.fromkeys(COMPARISONS, torch.bool), "rank_of": torch.int32, "ranked": FLOAT}
"""The dtypes of operations that do not keep that of their operands."""
E = TypeVar("E", bound="Expr")


def computed_as(dtype: torch.dtype) -> torch.dtype:
    """16-bit floats are a way to store values. Arithmetic on them is done in fp32."""
    return FLOAT if dtype.is_floating_point else dtype


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    meta: Meta
    holds_tf32: bool = False  # whether its fp32 values are already rounded for the tensor cores

    @property
    def shape(self) -> tuple[int, ...]:
        return self.meta.shape

    def __getitem__(self, indices: Sequence[Index]) -> "Load":
        return Load(self, tuple(indices))


class Expr(metaclass=Interned):
    """One value for each setting of its free axes."""

    dtype: torch.dtype

    @property
    def children(self) -> tuple["Expr", ...]:
        return ()

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(child.axes for child in self.children))

    def __add__(self, other: Any) -> "Expr":
        return op("add", self, other)

    def __radd__(self, other: Any) -> "Expr":
        return op("add", other, self)

    def __sub__(self, other: Any) -> "Expr":
        return op("sub", self, other)

    def __rsub__(self, other: Any) -> "Expr":
        return op("sub", other, self)

    def __mul__(self, other: Any) -> "Expr":
        return op("mul", self, other)

    def __rmul__(self, other: Any) -> "Expr":
        return op("mul", other, self)

    def __truediv__(self, other: Any) -> "Expr":
        return op("div", self, other)

    def __and__(self, other: Any) -> "Expr":
        return op("and", self, other)

    def __or__(self, other: Any) -> "Expr":
        return op("or", self, other)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: bool | int | float
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Position(Expr):
    """An index, as a value."""

    index: Index

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return torch.int32 if max(map(abs, self.index.bounds)) < 2**31 - 1 else torch.int64

    @property
    def children(self) -> tuple[Expr, ...]:
        return tuple(lookup.value for lookup in self.index.lookups())

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        return self.index.axes


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element of a tensor. Outside the tensor's bounds it is unspecified, but safe to compute and discard."""

    tensor: Tensor
    indices: tuple[Index, ...]

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return computed_as(self.tensor.meta.dtype)

    @property
    def children(self) -> tuple[Expr, ...]:
        return tuple(lookup.value for index in self.indices for lookup in index.lookups())

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(index.axes for index in self.indices))

    @functools.cached_property
    def offset(self) -> Index:
        return weighted(self.indices, self.tensor.meta.strides)


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """A pointwise operation from `emit.maths`. Build it with `op`."""

    name: str
    args: tuple[Expr, ...]
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """One part of a reduction's state. `ir.reductions` says what the states of each kind are."""

    kind: str
    over: tuple[Axis, ...]
    state: tuple[Expr, ...]  # of each single element
    part: int

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.state[self.part].dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.state

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(part.axes for part in self.state)) - set(self.over)

    @property
    def parts(self) -> tuple["Reduce", ...]:
        return tuple(Reduce(self.kind, self.over, self.state, part) for part in range(len(self.state)))

    @property
    def extent(self) -> int:
        return math.prod(axis.extent for axis in self.over)


@dataclass(frozen=True, eq=False)
class Scan(Expr):
    """A simple reduction of `value` along `axis`, up to and including the current position. The kind `sort` is
    instead the value that sorting brings there."""

    kind: str
    axis: Axis
    value: Expr

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        return self.value.axes | {self.axis}


@dataclass(frozen=True, eq=False)
class Held(Expr):
    """A value that a kernel already has in registers, such as an accumulator."""

    token: object
    dtype: torch.dtype
    varies: frozenset[Axis]

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        return self.varies


def const(value: Any, dtype: torch.dtype) -> Const:
    """A size that varies is a position instead."""
    if varies(value):
        return cast(Position(constant(value)), dtype)  # type: ignore[return-value]
    if isinstance(value, Rough):
        raise TypeError("a fraction of a size that varies is no constant")
    dtype = computed_as(dtype)
    return Const(float(value) if dtype == FLOAT else bool(value) if dtype == torch.bool else int(value), dtype)


def op(name: str, *operands: Any) -> Expr:
    """Python numbers take the dtype of the other operands, which must all have the same."""
    values = operands[1:] if name == "where" else operands
    dtype = next(value.dtype for value in values if isinstance(value, Expr))
    args = tuple(operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands)
    return _simplified(name, args) or Op(name, args, _RESULTS.get(name, dtype))


def _simplified(name: str, args: tuple[Expr, ...]) -> Expr | None:
    first, last = args[0], args[-1]
    neutral = {
        "add": 0,
        "sub": 0,
        "mul": 1,
        "div": 1,
        "or": 0,
        "shift_left": 0,
        "shift_right": 0,
        "and": 1 if first.dtype == torch.bool else None,
    }.get(name)
    if isinstance(last, Const) and last.value == neutral:
        return first
    if isinstance(first, Const) and first.value == neutral and name not in ("sub", "div", "shift_left", "shift_right"):
        return last
    if first.dtype == torch.bool and name in ("and", "or", "not"):
        decided = next((arg for arg in args if isinstance(arg, Const)), None)
        if decided is not None or (first is last and name != "not"):
            return const(not first.value, torch.bool) if name == "not" else decided or first  # type: ignore[attr-defined]
    if len(args) == 2 and (a := as_index(first)) and (b := as_index(last)) and (found := _on_indices(name, a, b)):
        return found if name in COMPARISONS else cast(found, first.dtype)
    if name in COMPARISONS and isinstance(first, Const) and isinstance(last, Const) and first.dtype != FLOAT:
        return const(getattr(operator, name)(first.value, last.value), torch.bool)
    if name == "where" and (isinstance(first, Const) or args[1] is last):
        return args[1] if isinstance(first, Const) and first.value else last
    if name in ("floor", "ceil", "trunc", "round") and (exact := _divided_exactly(first)) is not first:
        return Op(name, (exact,), FLOAT)
    return None


def as_index(value: Expr) -> Index | None:
    """If it is an integer that follows from positions alone, and that 32 bits hold."""
    if value.dtype not in (torch.int32, torch.int64):
        return None
    value = value.args[0] if isinstance(value, Op) and value.name == "cast" else value
    found = value.index if isinstance(value, Position) else None
    found = constant(value.value) if isinstance(value, Const) and type(value.value) is int else found
    return found if found and not found.lookups() and max(map(abs, found.bounds)) < 2**30 else None


def _on_indices(name: str, a: Index, b: Index) -> Expr | None:
    """What a model works out from `arange` stays an index, whose bounds are known and which takes 32 bits."""
    if name in COMPARISONS:
        low, high = least((a - b).bounds[0]), most((a - b).bounds[1])
        outcomes = {getattr(operator, name)(difference, 0) for difference in (low, min(max(low, 0), high), high)}
        return (
            const(outcomes.pop(), torch.bool)
            if len(outcomes) == 1
            else Op(name, (position(a), position(b)), torch.bool)
        )
    if name in ("add", "sub"):
        return position(a + b if name == "add" else a - b)
    if name == "mul" and not b.terms:
        return position(a * b.constant)
    if name in ("truncated_div", "truncated_mod") and not b.terms and least(b.constant) > 0 <= least(a.bounds[0]):
        return position(a // b.constant if name == "truncated_div" else a % b.constant)
    return None


def _divided_exactly(value: Expr) -> Expr:
    """Ahead of rounding to an integer, the last bit of a quotient decides the result."""
    if isinstance(value, Op) and value.name in ("div", "add", "sub", "maximum", "minimum"):
        name = "divide_exactly" if value.name == "div" else value.name
        return Op(name, tuple(map(_divided_exactly, value.args)), value.dtype)
    return value


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    dtype = computed_as(dtype)
    if value.dtype == dtype:
        return value
    if isinstance(value, Const) and (
        dtype in (FLOAT, torch.bool) or 0 <= value.value < 128 or (as_index(value) and dtype.itemsize >= 4)
    ):
        return const(value.value, dtype)
    if dtype == torch.bool:
        return op("ne", value, 0)
    if isinstance(value, Op) and as_index(value):
        return cast(value.args[0], dtype)
    return Op("cast", (value if dtype == FLOAT else _divided_exactly(value),), dtype)


ROUNDINGS = {torch.bfloat16: "to_bfloat16", torch.float16: "to_float16"}


def rounded(value: Expr, dtype: torch.dtype) -> Expr:
    """The nearest value that `dtype` can hold."""
    name = ROUNDINGS.get(dtype)
    return value if name is None or (isinstance(value, Op) and value.name == name) else op(name, value)


def position(index: Index) -> Expr:
    return (
        Position(index) if index.terms else const(index.constant, torch.int32 if index.within(2**31) else torch.int64)
    )


def inside(index: Index, extent: int) -> Expr:
    """Whether `0 <= index < extent`."""
    low, high = index.bounds
    if most(high) < 0 or least(low - extent) >= 0:
        return const(False, torch.bool)
    result: Expr = const(True, torch.bool)
    if least(low) < 0:
        result &= op("ge", position(index), 0)
    if most(high - extent) >= 0:
        result &= op("lt", position(index), extent)
    return result


def in_bounds(load: Load) -> Expr:
    checks = (inside(index, size) for index, size in zip(load.indices, load.tensor.shape))
    always: Expr = const(True, torch.bool)
    return functools.reduce(Expr.__and__, checks, always)


def plain_load(expr: Expr) -> Load | None:
    """The load that `expr` amounts to, given that a load gives zero outside its tensor."""
    if isinstance(expr, Op) and expr.name == "where":
        guard, load, fill = expr.args
        zero = isinstance(fill, Const) and fill.value == 0
        return load if zero and isinstance(load, Load) and guard is in_bounds(load) else None
    return expr if isinstance(expr, Load) else None


def estimated(fast: Expr, exact: Expr, used: Expr, unscale: Any = 1.0, floor: Any = 0.0) -> Expr:
    """The term `exact` of a sum, with a faster way to the same sum: add up `fast`, and multiply by `unscale`.

    That way fails where it gives an infinity or a NaN, or results that are all below `floor` without being zero.
    Both terms are zero where `used` is false.
    """
    return op("estimated", fast, exact, used, unscale, floor)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every node once, children first."""
    seen: set[Expr] = set()

    def visit(node: Expr) -> Iterator[Expr]:
        if node not in seen:
            seen.add(node)
            for child in node.children:
                yield from visit(child)
            yield node

    for root in roots:
        yield from visit(root)


def find(kind: type[E], *roots: Expr) -> list[E]:
    return [node for node in walk(roots) if isinstance(node, kind)]


def rewrite(root: Expr, axes: Mapping[Axis, Index], leaf: Callable[[Any], Expr] = lambda node: node) -> Expr:
    """Substitute for axes, those of reductions too. Each load and reduction then goes through `leaf`."""
    return rewriter(axes, leaf)(root)


def rewriter(axes: Mapping[Axis, Index], leaf: Callable[[Any], Expr] = lambda node: node) -> Callable[[Expr], Expr]:
    """`rewrite` for many roots, which remembers what it has done."""

    @functools.cache
    def index(old: Index) -> Index:
        new = old.mapped(lambda axis: axes.get(axis, axis.index), visit)
        for atom, scale in new.terms:
            if isinstance(atom, Lookup) and (known := as_index(atom.value)) and known.within(atom.extent):
                new += (known - atom.index) * scale
        return new

    @functools.cache
    def visit(node: Expr) -> Expr:
        match node:
            case Position():
                return position(index(node.index))
            case Load():
                return leaf(Load(node.tensor, tuple(map(index, node.indices))))
            case Op(name="cast"):
                return cast(visit(node.args[0]), node.dtype)
            case Op(name="field_as_float"):
                return Op(node.name, tuple(map(visit, node.args)), node.dtype)
            case Op():
                return op(node.name, *map(visit, node.args))
            case Reduce():
                over = sorted({new for axis in node.over for new in index(axis.index).axes}, key=lambda a: a.serial)
                return leaf(Reduce(node.kind, tuple(over), tuple(map(visit, node.state)), node.part))
            case Scan():
                (axis,) = index(node.axis.index).axes
                return Scan(node.kind, axis, visit(node.value))
        return node

    return visit


def without_guards(root: Expr, guarded: Container[Tensor]) -> Expr:
    """With bare loads in place of those padded with zeros, except from the `guarded` tensors. An emitter reads zero
    outside a tensor, and bare loads at the same place are equal whatever their guards were."""

    @functools.cache
    def visit(node: Expr) -> Expr:
        if (load := plain_load(node)) is not None and load.tensor not in guarded:
            return load
        return Op(node.name, tuple(map(visit, node.args)), node.dtype) if isinstance(node, Op) else node

    return visit(root)
