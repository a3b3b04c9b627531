"""Sizes that are known only at run time, such as a batch's, and the integers that follow from them.

A `Size` stands wherever an int would, and prints as the code that computes it. It equals only what it is equal to
throughout its range, so nothing is ever found to divide it, or to be as long as it, by chance. In `<` and `>` it counts
as its largest value, since what fits at the largest size fits at all. Whatever else must hold at every size asks
`least` or `most`. It cannot be turned into an int by accident: `range(size)` raises.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter
from torch import SymInt

PREFIX = "size_"
"""Of their names in generated code, where no other name has it."""
_POINTS = 20_000
"""About so many points show where an expression is least and most: those near the corners, and some between."""


@dataclass(frozen=True, order=True)
class Range:
    name: str
    low: int
    high: int
    example: int

    @property
    def size(self) -> Any:
        return _made(sympy.Symbol(self.name), frozenset([self])) if self.low < self.high else self.low


class Quotient(sympy.Function):
    """Rounded down. The dividend is never negative, so C's division and Python's agree."""


class Rough(float):
    """A quotient at the largest size. It serves for estimates, and `math.ceil` makes it exact again."""

    exact: tuple[Any, Any] | None = None

    def __ceil__(self) -> Any:
        return super().__ceil__() if self.exact is None else (self.exact[0] + self.exact[1] - 1) // self.exact[1]


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        if isinstance(other, float):
            return Rough(function(largest(a), largest(b)))
        return _combined(function, a, b)

    return method


def _ordering(function: Callable[[Any, Any], bool]) -> Callable[..., bool]:
    return lambda self, other: function(self.largest, largest(other))


@dataclass(frozen=True, repr=False)
class Size:
    expression: sympy.Expr  # expanded
    ranges: frozenset[Range]

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __lt__, __le__, __gt__, __ge__ = map(_ordering, (operator.lt, operator.le, operator.gt, operator.ge))

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __truediv__(self, other: Any) -> Rough:
        quotient = Rough(self.largest / largest(other))
        quotient.exact = None if isinstance(other, float) else (self, other)
        return quotient

    def __rtruediv__(self, other: Any) -> Rough:
        return Rough(other / self.largest)

    def __pow__(self, exponent: int) -> Any:
        return self * self ** operator.index(exponent - 1) if exponent > 1 else self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def bit_length(self) -> int:
        return self.largest.bit_length()

    def __repr__(self) -> str:
        return _text(self.expression)

    def __format__(self, specification: str) -> str:
        return repr(self) if self.expression.is_Symbol else f"({self!r})"

    @property
    def largest(self) -> int:
        """In magnitude."""
        return max(_extremes(self), key=abs)

    def at(self, values: Mapping[str, Any]) -> Any:
        """Names that are left out take their example's value."""
        return eval(_code(repr(self)), {own.name: values.get(own.name, own.example) for own in self.ranges})


class _Printer(StrPrinter):
    def _print_Quotient(self, quotient: Quotient) -> str:
        return "({} // {})".format(*(self.parenthesize(arg, PRECEDENCE["Mul"]) for arg in quotient.args))

    def _print_Pow(self, power: sympy.Pow) -> str:
        """Triton has no power of integers."""
        return "*".join([self._print(power.base)] * int(power.exp))


@functools.cache
def _text(expression: sympy.Expr) -> str:
    return _Printer().doprint(expression).replace("*", " * ")


@functools.cache
def _code(text: str) -> Any:
    return compile(text, "<size>", "eval")


@functools.cache
def _extremes(size: Size) -> tuple[int, int]:
    near = int(_POINTS ** (1 / len(size.ranges))) // 3 + 1
    ends = (
        [*own[:near], *own[:: len(own) // near | 1], *own[-near:]]
        for own in (range(r.low, r.high + 1) for r in size.ranges)
    )
    values = size.at({own.name: grid for own, grid in zip(size.ranges, np.ix_(*ends))})
    return int(values.min()), int(values.max())


def _made(expression: sympy.Expr, ranges: frozenset[Range]) -> Any:
    names = {symbol.name for symbol in expression.free_symbols}
    if not names:
        return int(expression)
    size = Size(expression, frozenset(own for own in ranges if own.name in names))
    return least(size) if least(size) == most(size) else size


def _parts(*values: Any) -> tuple[list[sympy.Expr], frozenset[Range]]:
    expressions = [value.expression if isinstance(value, Size) else sympy.Integer(value) for value in values]
    return expressions, frozenset(ranges_in(values))


@functools.cache
def _combined(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    (left, right), ranges = _parts(a, b)
    if function is not operator.floordiv:
        return _made(sympy.expand(function(left, right)), ranges)
    if (common := gcd(a, b)) != 1:
        a, b = (_made(sympy.cancel(part / _parts(common)[0][0]).expand(), ranges) for part in (left, right))
        return a // b
    whole = sympy.div(left, right)[0].expand().as_coefficients_dict()
    outer = _made(sympy.Add(*(term * n for term, n in whole.items() if n.is_integer and n), 0), ranges)
    outer += min(least(a - outer * b), 0) // least(b)
    rest = a - outer * b
    if b == 1 or not varies(rest, b):
        return outer + (rest if b == 1 else rest // b)
    return outer + _made(Quotient(*_parts(rest, b)[0]), ranges)


@functools.lru_cache(2**14)
def gcd(*values: Any) -> Any:
    """What divides them all at every size."""
    if not varies(*values):
        return math.gcd(*values)
    expressions, ranges = _parts(*values)
    return abs(_made(sympy.gcd_list(expressions).expand(), ranges))


def least(value: Any) -> int:
    return _extremes(value)[0] if isinstance(value, Size) else value


def most(value: Any) -> int:
    return _extremes(value)[1] if isinstance(value, Size) else value


def largest(value: Any) -> int:
    return value.largest if isinstance(value, Size) else value


def typical(value: Any) -> int:
    """At the example's sizes."""
    return value.at({}) if isinstance(value, Size) else value


def varies(*values: Any) -> bool:
    return any(isinstance(value, Size) for value in values)


def ranges_in(values: Iterable[Any]) -> set[Range]:
    return {own for value in values if isinstance(value, Size) for own in value.ranges}


def names_in_code(text: str) -> list[str]:
    return sorted(set(re.findall(rf"\b{PREFIX}\w+", text)))


def from_torch(value: Any, known: Mapping[str, Any]) -> Any:
    """One of PyTorch's sizes, given what its symbols stand for. Raises ValueError if it does not follow from them."""
    if not isinstance(value, SymInt):
        return value
    try:
        return operator.add(0, eval(_code(str(value)), {"__builtins__": _FUNCTIONS}, known))
    except (NameError, TypeError) as error:
        raise ValueError(f"the size {value} does not follow from the inputs' shapes") from error


def _larger(a: Any, b: Any) -> Any:
    if least(a - b) < 0 < most(a - b):
        raise TypeError("neither is always the larger")
    return a if least(a - b) >= 0 else b


_FUNCTIONS = {"Max": _larger, "Min": lambda a, b: -_larger(-a, -b), "Mod": operator.mod, "PythonMod": operator.mod}
