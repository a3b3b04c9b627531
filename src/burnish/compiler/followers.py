"""Recognising a window that slides over a convolution's result, as a pool does, so that one kernel can do both."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from burnish.compiler.fusion import ProductGroup
from burnish.compiler.ir.expr import Expr, Load, Tensor, find, rewrite
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.ir.stages import Stage, indices_of

MAX_SPAN = 4


@dataclass(frozen=True)
class Slide:
    """For each place along its `axis`, a window covers `span` places from `axis * step + first` on."""

    axis: Axis
    step: int
    first: int
    span: int


@dataclass(frozen=True)
class Follower:
    """Its place and value are in the group's axes, but for those of its two slides."""

    stage: Stage
    place: Load
    value: Expr
    down: Slide
    across: Slide
    taps: Mapping[Expr, tuple[int, int]]  # for each load of the product, its row and column in the window


def follower_of(group: ProductGroup, later: Sequence[Stage], kept: Container[Tensor]) -> Follower | None:
    """The only reader of the product, if it slides along the last two axes of patches that are one row each."""
    (target, member), *others = group.members.items()
    readers = [stage for stage in later if any(load.tensor is target for load in stage.loads)]
    if others or target in kept or len(readers) != 1 or group.product.phases > 1 or group.tiling.patch_side != 1:
        return None
    (stage,), (*leading, rows, columns) = readers, group.tiling.sides[1]
    pending = {other.target for other in later}
    if stage.reduction or stage.at or any(load.children or load.tensor in pending for load in stage.loads):
        return None
    if any(strip.block > 1 for strip in (*leading, rows)):
        return None
    reads = [load for load in stage.loads if load.tensor is target]
    slides: dict[Axis, tuple[int, Slide]] = {}
    mapping: dict[Axis, Index] = {}
    for dim, (held, *wanted) in enumerate(zip(member.place.indices, *(load.indices for load in reads))):
        if held.atom in (rows.axis, columns.axis) and (slide := _slide(wanted)):
            slides[held.atom] = dim, slide
        elif len(set(wanted)) == 1 and isinstance(axis := wanted[0].atom, Axis) and axis.extent == target.shape[dim]:
            mapping[axis] = held
        elif target.shape[dim] > 1:
            return None
    matched = [*mapping, *(slide.axis for _, slide in slides.values())]
    moving = {axis for axis in stage.axes if axis.extent > 1}
    if len(slides) < 2 or len(matched) != sum(size > 1 for size in target.shape) or set(matched) != moving:
        return None
    (row, down), (column, across) = slides[rows.axis], slides[columns.axis]
    value, place = (rewrite(part, mapping) for part in (stage.value, stage.target[indices_of(stage.axes)]))
    taps: dict[Expr, tuple[int, int]] = {
        load: (load.indices[row].constant - down.first, load.indices[column].constant - across.first)
        for load in find(Load, value)
        if load.tensor is target
    }
    assert isinstance(place, Load)
    return Follower(stage, place, value, down, across, taps)


def _slide(indices: Sequence[Index]) -> Slide | None:
    terms, offsets = {index.terms for index in indices}, [index.constant for index in indices]
    span = max(offsets) - min(offsets) + 1
    match list(terms):
        case [((Axis() as axis, step),)] if 0 < step <= span <= MAX_SPAN:
            return Slide(axis, step, min(offsets), span)
    return None
