"""Integer index arithmetic, kept in a normal form so that a reshape followed by its inverse disappears."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from burnish.compiler.ir.interned import Interned, serials
from burnish.problem.sizes import gcd, least, most, varies


@dataclass(frozen=True, eq=False)
class Axis:
    """A variable that runs from zero to its extent."""

    name: str
    extent: int
    serial: int = field(default_factory=serials.__next__, repr=False)

    @property
    def axes(self) -> frozenset["Axis"]:
        return frozenset([self])

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @property
    def index(self) -> "Index":
        return Index(((self, 1),) if self.extent > 1 else (), 0)


@dataclass(frozen=True, eq=False)
class Digit(metaclass=Interned):
    """`base // divisor % modulus`. The base is never negative, so C's division and Python's agree."""

    base: "Index"
    divisor: int
    modulus: int | None

    @property
    def axes(self) -> frozenset[Axis]:
        return self.base.axes

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = self.base.bounds
        return (0, self.modulus - 1) if self.modulus else (low // self.divisor, high // self.divisor)


@dataclass(frozen=True, eq=False)
class Lookup(metaclass=Interned):
    """An index read from data. As in PyTorch, a negative one counts from the end and one out of range is an error."""

    value: Any  # an integer `Expr`
    extent: int
    checked: bool  # or else it is in range by construction

    @property
    def axes(self) -> frozenset[Axis]:
        return self.value.axes

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @property
    def index(self) -> "Index":
        return Index(((self, 1),), 0)


Atom = Axis | Digit | Lookup


@dataclass(frozen=True, eq=False)
class Index(metaclass=Interned):
    """A constant plus multiples of atoms."""

    terms: tuple[tuple[Atom, int], ...]
    constant: int

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(atom.axes for atom, _ in self.terms))

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [sorted(scale * bound for bound in atom.bounds) for atom, scale in self.terms]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @property
    def atom(self) -> Atom | None:
        """The atom that this index is, if it is nothing more."""
        alone = len(self.terms) == 1 and self.terms[0][1] == 1 and self.constant == 0
        return self.terms[0][0] if alone else None

    def within(self, extent: int) -> bool:
        return least(self.bounds[0]) >= 0 and most(self.bounds[1] - extent) < 0

    @property
    def varies(self) -> bool:
        """Whether its numbers depend on the sizes of a call."""
        digits = [atom for atom, _ in self.terms if isinstance(atom, Digit)]
        own = varies(self.constant, *self.bounds, *(scale for _, scale in self.terms))
        return own or any(digit.base.varies or varies(digit.divisor, digit.modulus) for digit in digits)

    def lookups(self) -> list[Lookup]:
        nested = (
            [atom] if isinstance(atom, Lookup) else atom.base.lookups()
            for atom, _ in self.terms
            if not isinstance(atom, Axis)
        )
        return [lookup for found in nested for lookup in found]

    def mapped(self, axis: Callable[[Axis], "Index"], value: Callable[[Any], Any]) -> "Index":
        """With each axis, and each value that is looked up, replaced."""
        total = constant(self.constant)
        for atom, scale in self.terms:
            if isinstance(atom, Axis):
                new = axis(atom)
            elif isinstance(atom, Digit):
                new = atom.base.mapped(axis, value) // atom.divisor
                new = new % atom.modulus if atom.modulus else new
            else:
                new = Lookup(value(atom.value), atom.extent, atom.checked).index
            total += new * scale
        return total

    def substituted(self, axes: Mapping[Axis, "Index"]) -> "Index":
        """For an index that looks nothing up."""
        return self.mapped(lambda axis: axes.get(axis, axis.index), lambda value: value)

    def __add__(self, other: "Index | int") -> "Index":
        other = other if isinstance(other, Index) else constant(other)
        return _normal((*self.terms, *other.terms), self.constant + other.constant)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        return _normal(((atom, scale * factor) for atom, scale in self.terms), self.constant * factor)

    def __floordiv__(self, divisor: int) -> "Index":
        whole, rest = self._split(divisor)
        low, high = rest.bounds
        if low // divisor == high // divisor:
            return whole + low // divisor
        for factor in rest._factors(divisor):
            upper, lower = rest._split(factor)
            if lower.within(factor):
                return whole + upper // (divisor // factor)
        inner = rest.atom
        if isinstance(inner, Digit) and (inner.modulus or divisor) % divisor == 0:
            return whole + _digit(inner.base, inner.divisor * divisor, inner.modulus and inner.modulus // divisor)
        below = min(least(low // divisor), 0)
        return whole + _digit(rest - below * divisor, divisor, None) + below

    def __mod__(self, modulus: int) -> "Index":
        rest = self._split(modulus)[1]
        low, high = rest.bounds
        if low // modulus == high // modulus:
            return rest - low // modulus * modulus
        for atom, scale in rest.terms:  # (x % 8 + 1) % 8 = (x + 1) % 8
            if isinstance(atom, Digit) and atom.divisor == 1 and atom.modulus == modulus:
                return (rest + (atom.base - Index(((atom, 1),), 0)) * scale) % modulus
        for factor in rest._factors(modulus):
            upper, lower = rest._split(factor)
            if lower.within(factor):
                return upper % (modulus // factor) * factor + lower
        inner = rest.atom
        if isinstance(inner, Digit) and (inner.modulus or modulus) % modulus == 0:
            return _digit(inner.base, inner.divisor, modulus)
        return _digit(rest - min(least(low // modulus), 0) * modulus, 1, modulus)

    def _split(self, factor: int) -> tuple["Index", "Index"]:
        """`upper` and `lower` such that this is `upper * factor + lower`."""
        upper = ((atom, scale // factor) for atom, scale in self.terms if scale % factor == 0)
        lower = ((atom, scale) for atom, scale in self.terms if scale % factor)
        return _normal(upper, self.constant // factor), _normal(lower, self.constant % factor)

    def _factors(self, number: int) -> list[int]:
        return sorted({gcd(scale, number) for _, scale in self.terms} - {1, number}, reverse=True)


def constant(value: int) -> Index:
    return Index((), value)


def _digit(base: Index, divisor: int, modulus: int | None) -> Index:
    if modulus and most(base.bounds[1] // divisor - modulus) < 0:
        modulus = None
    if divisor == 1 and modulus is None:
        return base
    digit = Digit(base, divisor, modulus)
    return constant(digit.bounds[0]) if digit.bounds[0] == digit.bounds[1] else Index(((digit, 1),), 0)


def _normal(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    scales: dict[Atom, int] = {}
    for atom, scale in terms:
        scales[atom] = scales.get(atom, 0) + scale
    digits = {(atom.base, atom.divisor): atom for atom, scale in scales.items() if isinstance(atom, Digit) and scale}
    for low in digits.values():  # x % 8 + 8 * (x // 8 % 4) = x % 32
        high = digits.get((low.base, low.divisor * low.modulus)) if low.modulus else None
        if high and low.modulus and scales[high] == scales[low] * low.modulus:
            joined = _digit(low.base, low.divisor, high.modulus and high.modulus * low.modulus) * scales[low]
            others = [(atom, scale) for atom, scale in scales.items() if atom not in (low, high)]
            return _normal((*others, *joined.terms), offset + joined.constant)
    kept = sorted(((atom, scale) for atom, scale in scales.items() if scale), key=lambda term: vars(term[0])["serial"])
    return Index(tuple(kept), offset)


def weighted(indices: Sequence[Index], strides: Sequence[int]) -> Index:
    return sum((index * stride for index, stride in zip(indices, strides, strict=True)), constant(0))


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """The number of an element, counting in row-major order."""
    return weighted(indices, [math.prod(shape[dim + 1 :]) for dim in range(len(shape))])


def unflatten(number: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    return tuple(number // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


@dataclass(frozen=True)
class Piece:
    """A run of an axis's digits: `axis // divisor % extent`, where both numbers divide the axis evenly."""

    axis: Axis
    divisor: int
    extent: int


def as_piece(atom: Atom) -> Piece | None:
    if isinstance(atom, Axis):
        return Piece(atom, 1, atom.extent)
    if not isinstance(atom, Digit) or not isinstance(axis := atom.base.atom, Axis):
        return None
    if axis.extent % (atom.divisor * (atom.modulus or 1)):
        return None
    return Piece(axis, atom.divisor, atom.modulus or axis.extent // atom.divisor)


def missing_pieces(axis: Axis, pieces: Iterable[Piece]) -> list[Piece] | None:
    """What of `axis` the pieces leave out, most significant first. None if they overlap."""
    gaps, reach = [], 1
    own = sorted((piece for piece in pieces if piece.axis is axis), key=lambda piece: piece.divisor)
    for piece in (*own, Piece(axis, axis.extent, 1)):
        if piece.divisor % reach:
            return None
        if piece.divisor > reach:
            gaps.append(Piece(axis, reach, piece.divisor // reach))
        reach = piece.divisor * piece.extent
    return gaps[::-1]


def assemble(axes: Iterable[Axis], values: Iterable[tuple[Piece, Index]]) -> dict[Axis, Index]:
    """Each axis, from the values of all its pieces."""
    whole = dict.fromkeys(axes, constant(0))
    for piece, value in values:
        whole[piece.axis] += value * piece.divisor
    return whole
