"""Getting a contraction's factors ready for the tensor cores.

An fp32 product runs as three fp16 ones. Each row is scaled by a power of two and split as `high + low / 2048`, which
keeps 22 bits of every element within 2^28 of the row's largest. Smaller elements lose bits, so each row also carries a
`risk`, and a tile whose result is small beside that risk is redone in plain fp32. Infinities and NaN leave NaN in the
result, which fails the same test.
"""

import math
from dataclasses import dataclass, replace

import torch

from burnish.compiler.codes import WORD_BITS, Affine, Codes
from burnish.compiler.ir.expr import (
    FLOAT,
    Const,
    Expr,
    Held,
    Load,
    Reduce,
    Tensor,
    cast,
    const,
    find,
    inside,
    op,
    rewrite,
    rounded,
)
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.stages import Stage
from burnish.compiler.product import LOW_SCALE, Product
from burnish.compiler.skeletons.blocks import blocks_of
from burnish.compiler.tiling import ALIGNMENT, Tiling
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta


@dataclass(frozen=True)
class Words:
    """Repacked codes. An operand's fields are in these axes, and see the word as `token`."""

    load: Expr
    token: Expr
    step: Axis
    place: Axis
    bits: int
    affine: tuple[Affine, ...]  # for each field, if they have that form
    scales: tuple[Expr, ...] = ()  # for each field, if one serves its whole block and so can wait for the dot


@dataclass(frozen=True)
class Operand:
    """One factor, in the product's axes."""

    halves: tuple[Expr, ...]  # the factor itself, or its high and low halves, or one for each field of its words
    unscale: Expr | None = None
    risk: Expr | None = None
    words: Words | None = None

    @property
    def tensors(self) -> set[Tensor]:
        parts = (*self.halves, self.unscale, self.risk, *((self.words.load, *self.words.scales) if self.words else ()))
        return {load.tensor for load in find(Load, *filter(None, parts))}


def is_tf32(value: Expr) -> bool:
    return isinstance(value, Load) and value.tensor.holds_tf32


def can_pack(product: Product, value: Expr, side: Axis) -> bool:
    """Not a factor that would grow by being stored, as an unpacked weight or a convolution's windows would."""
    sources = sum(tensor.meta.nbytes for tensor in {load.tensor for load in find(Load, value)})
    return product.batch.extent * side.extent * product.k.extent * product.dtype.itemsize <= 2 * sources


class Packer:
    """Writes the stages that store factors, with rows aligned and contiguous along K."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.stages: list[Stage] = []

    def _store(self, name: str, value: Expr, axes: tuple[Axis, ...], dtype: torch.dtype) -> Load:
        shape = tuple(axis.extent for axis in axes)
        step = 128 // dtype.itemsize if len(axes) >= 3 and shape[-1] > 64 else ALIGNMENT // dtype.itemsize
        strides = Meta.dense((*shape[:-1], math.ceil(shape[-1] / step) * step), dtype).strides
        target = Tensor(self.names.fresh(name), Meta(shape, strides, dtype))
        own = {
            axis: Axis(axis.name, axis.extent) for axis in (*axes, *(total.over[0] for total in find(Reduce, value)))
        }
        value = rewrite(value, {old: new.index for old, new in own.items()})
        self.stages.append(Stage(target, tuple(own[axis] for axis in axes), value))
        return target[[axis.index for axis in axes]]

    def plain(self, product: Product, value: Expr, side: Axis, pack: bool) -> Operand:
        found = blocks_of(value, {side: 1, product.k: 1}, product.dtype)
        if product.tf32 and not is_tf32(value):
            value, found = op("to_tf32", value), None
        if found or not pack or not can_pack(product, value, side):
            return Operand((value,))
        return Operand((self._store(f"{_name(value)}_packed", value, (product.batch, side, product.k), product.dtype),))

    def tiled(self, product: Product, value: Expr, tiling: Tiling, dim: int) -> Operand:
        """Each tile's rows together. Triton takes a box of several axes through registers, which is slower."""
        value = op("to_tf32", value) if product.tf32 and not is_tf32(value) else value
        pieces = {axis: index for axis, index in tiling.mapping.items() if axis is not product.k}
        value = rewrite(rewrite(value, pieces), tiling.along_lanes(dim))
        axes = (product.batch, *(strip.tile for strip in tiling.sides[dim]), tiling.lanes[dim], product.k)
        return Operand((self._store(f"{_name(value)}_tiled", value, axes, product.dtype),))

    def coded(self, product: Product, codes: Codes, block: int) -> Operand:
        """The left factor. Field f of the word at place j of a step holds the code at f * block + j."""
        step, place = Axis("step", math.ceil(product.k.extent / (block * codes.fields))), Axis("k", block)
        along = Axis("word", step.extent * block)

        def k(field: int) -> Index:
            return (step.index * codes.fields + field) * block + place.index

        word: Expr = const(0, torch.int32)
        for field in range(codes.fields):
            code = op("where", inside(k(field), product.k.extent), rewrite(codes.stored, {product.k: k(field)}), 0)
            word |= op("shift_left", code, field * WORD_BITS // codes.fields)
        word = rewrite(word, {step: along.index // block, place: along.index % block})
        axes = (product.batch, product.m, along)
        words = self._store(f"{_name(codes.value)}_words", cast(word, torch.int16), axes, torch.int16)
        word, token = rewrite(words, {along: step.index * block + place.index}), Held(codes, torch.int16, frozenset())
        places = [{product.k: k(field) % product.k.extent} for field in range(codes.fields)]
        fields = tuple(rewrite(codes.field(product.left, token, field), at) for field, at in enumerate(places))
        form, scales = codes.affine(product.left, product.dtype), []
        blocks = Axis("block", math.ceil(product.k.extent / block))
        if form and isinstance(form.bias, Const) and not isinstance(form.scale, Const):
            scale = rewrite(form.scale, {product.k: blocks.index * block + place.index})
            if place not in scale.axes:
                stored = self._store(f"{_name(scale)}_scales", scale, (product.batch, blocks, product.m), product.dtype)
                scales = [rewrite(stored, {blocks: k(field) // block}) for field in range(codes.fields)]
                form = replace(form, scale=const(1, FLOAT))
        affine = [Affine(*(rewrite(part, at) for part in vars(form).values())) for at in places] if form else []
        return Operand(fields, words=Words(word, token, step, place, codes.bits, tuple(affine), tuple(scales)))

    def split(self, value: Expr, rows: tuple[Axis, ...], k: Axis) -> Operand:
        name = _name(value)
        largest = self._store(f"{name}_largest", Reduce("max", (k,), (op("abs", value),), 0), rows, FLOAT)
        scale = op("float16_scale", largest)
        scaled = value * scale
        high = self._store(f"{name}_high", scaled, (*rows, k), torch.float16)
        low = self._store(
            f"{name}_low", (scaled - rounded(scaled, torch.float16)) * LOW_SCALE, (*rows, k), torch.float16
        )
        # Each such element may be off by 2^-36, and meets factors below 2^15. The result should keep 22 bits.
        loses_bits = op("ne", value, 0) & op("lt", op("abs", scaled), 2.0**-14)
        count = self._store(f"{name}_inexact", Reduce("sum", (k,), (cast(loses_bits, FLOAT),), 0), rows, FLOAT)
        risk = op("where", op("eq", largest, 0), -math.inf, 2 * op("sqrt", count))  # a row of zeros is exact
        unscale = op("exact_inverse", scale)
        return Operand(
            (high, low),
            self._store(f"{name}_unscale", unscale, rows, FLOAT),
            self._store(f"{name}_risk", risk, rows, FLOAT),
        )


def _name(value: Expr) -> str:
    loads = find(Load, value)
    return max(loads, key=lambda load: load.tensor.meta.numel).tensor.name if loads else "factor"
