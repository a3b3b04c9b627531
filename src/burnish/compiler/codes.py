"""Quantised weights: finding the few-bit codes in a factor, and repacking them for the tensor cores.

However the model packs and unpacks them, the codes are the largest integer expression of frozen tensors that is known
to need few bits, or else a frozen tensor of bytes. They are stored so that one field of a block of words is a whole
block of K. Unpacking is then a mask, and moves nothing between threads.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass

import torch

from burnish.compiler.ir.expr import FLOAT, ROUNDINGS, Const, Expr, Load, Op, Tensor, cast, const, find, op, walk
from burnish.compiler.ir.index import Axis, Index, Lookup, constant
from burnish.compiler.tiling import power_of_two

WORD_BITS = 16


def bits_of(value: Expr) -> int | None:
    """How many it needs at most, if it is an integer that cannot be negative."""
    if value.dtype.is_floating_point:
        return None
    if isinstance(value, Const):
        return int(value.value).bit_length() if value.value >= 0 else None
    own = {torch.uint8: 8, torch.bool: 1}.get(value.dtype)
    if not isinstance(value, Op):
        return own
    args, last = [bits_of(arg) for arg in value.args], value.args[-1]
    known = [bits for bits in args if bits is not None]
    found = None
    if value.name == "and" or value.name == "cast":
        found = min(known, default=None)
    elif value.name in ("or", "where") and None not in args:
        found = max(known)
    elif value.name == "shift_right" and args[0] is not None:
        found = max(args[0] - int(last.value), 0) if isinstance(last, Const) else args[0]
    elif value.name == "shift_left" and args[0] is not None and isinstance(last, Const):
        found = args[0] + int(last.value)
    return found if found is not None and found < 8 else own


@dataclass(frozen=True)
class Affine:
    """(code - zero) * scale + bias. The difference is a small integer, so 16-bit arithmetic rounds only once."""

    zero: Expr
    scale: Expr
    bias: Expr


@dataclass(frozen=True)
class Codes:
    value: Expr
    bits: int
    offset: int = 0  # added before they are stored, so that none is negative

    @property
    def stored(self) -> Expr:
        return cast(self.value, torch.int32) + self.offset

    @property
    def fields(self) -> int:
        return WORD_BITS // power_of_two(self.bits)

    def affine(self, factor: Expr, dtype: torch.dtype) -> Affine | None:
        """If the factor has that form, with a scale and a bias that `dtype` holds."""
        wrapping = (torch.uint8, torch.int8) if self.bits == 8 else (torch.uint8,)

        def bare(node: Expr) -> Expr:
            while node is not self.value and isinstance(node, Op) and node.name in ("cast", ROUNDINGS[dtype]):
                if node.dtype in (*wrapping, torch.bool) or (node.dtype != FLOAT == node.args[0].dtype):
                    break
                node = node.args[0]
            return node

        def peeled(node: Expr, name: str, neutral: float, fits: Callable[[Expr], bool]) -> tuple[Expr, Expr]:
            if isinstance(node := bare(node), Op) and node.name == name and node.dtype not in wrapping:
                for inner, other in (node.args, node.args[::-1])[: 1 if name == "sub" else 2]:
                    if self.value not in walk([other]) and fits(other):
                        return inner, cast(other, FLOAT)
            return node, const(neutral, FLOAT)

        def is_narrow(node: Expr) -> bool:
            return isinstance(node := bare(node), Load) and node.tensor.meta.dtype == dtype

        def is_small_integer(node: Expr) -> bool:
            node = bare(node)
            if isinstance(node, Const):
                return node.value + self.offset in range(129)
            return node.dtype == torch.int8 if self.offset else (bits_of(node) or 9) <= 8

        rest, bias = peeled(factor, "add", 0, is_narrow)
        rest, scale = peeled(rest, "mul", 1, is_narrow)
        rest, zero = peeled(rest, "sub", 0, is_small_integer)
        return Affine(zero + self.offset, scale, bias) if bare(rest) is self.value else None

    def field(self, factor: Expr, word: Expr, number: int) -> Expr:
        """The factor, with that field of the word in place of the codes."""
        shift = number * power_of_two(self.bits)
        integer = (op("shift_right", word, shift) & (2**self.bits - 1)) - self.offset
        as_float = Op("field_as_float", (word, const(shift, torch.int32), const(self.bits, torch.int32)), FLOAT)

        def index(old: Index) -> Index:
            new = constant(old.constant)
            for atom, scale in old.terms:
                if isinstance(atom, Lookup):  # a table that has an entry for every code needs no check
                    atom = Lookup(cast(visit(atom.value), torch.int32), atom.extent, atom.checked and not covered(atom))
                new += Index(((atom, 1),), 0) * scale
            return new

        def covered(lookup: Lookup) -> bool:
            return 2 ** (bits_of(lookup.value) or 64) <= lookup.extent

        def visit(node: Expr) -> Expr:
            if node is self.value:
                return cast(integer, node.dtype)
            if isinstance(node, Load):
                return Load(node.tensor, tuple(map(index, node.indices)))
            if isinstance(node, Op) and node.name == "cast" and node.args[0] is self.value:
                return as_float - self.offset if node.dtype == FLOAT else cast(integer, node.dtype)
            return Op(node.name, tuple(map(visit, node.args)), node.dtype) if isinstance(node, Op) else node

        return visit(factor)


def codes_in(factor: Expr, side: Axis, k: Axis, frozen: Container[Tensor]) -> Codes | None:
    def is_dense(node: Expr) -> bool:
        """Whether it varies from each element to the next, as a group's zero point does not."""
        loads = find(Load, node)
        nbytes = sum(tensor.meta.nbytes for tensor in {load.tensor for load in loads})
        return (
            {side, k} <= node.axes
            and all(load.tensor in frozen for load in loads)
            and 8 * nbytes >= side.extent * k.extent
        )

    for node in reversed(list(walk([factor]))):
        if (bits := bits_of(node)) and bits < 8 and node.dtype != torch.bool and is_dense(node):
            return Codes(node, bits)
    for load in find(Load, factor):
        whole = load.tensor.meta.numel >= side.extent * k.extent
        if load.dtype in (torch.int8, torch.uint8) and whole and is_dense(load):
            return Codes(load, 8, 128 * load.dtype.is_signed)
    return None
