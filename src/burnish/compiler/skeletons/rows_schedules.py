"""Laying a rows group along memory, and the schedules worth trying for it."""

import collections
import math
from dataclasses import replace

from burnish.compiler.fusion import RowsGroup
from burnish.compiler.ir.expr import Load, Reduce, Scan, find
from burnish.compiler.ir.index import Axis, Piece, as_piece, assemble, missing_pieces, unflatten
from burnish.compiler.skeletons.rows import RowsSchedule, levels
from burnish.compiler.tiling import power_of_two
from burnish.device.cards import Card
from burnish.problem.sizes import largest, typical, varies

MAX_RESIDENT = 32768
"""Elements that one program can keep in registers."""


def _accesses(group: RowsGroup) -> list[Load]:
    """Largest first."""
    loads = find(Load, *(root for member in group.members.values() for root in (member.value, member.place)))
    return sorted(loads, key=lambda load: -_traffic(load))


def _touched(load: Load) -> int:
    """Bytes, counting those that are read again."""
    return math.prod(axis.extent for axis in load.axes) * load.tensor.meta.dtype.itemsize


def _traffic(load: Load) -> int:
    return min(_touched(load), load.tensor.meta.nbytes)


def _bulky(group: RowsGroup) -> list[Load]:
    """The accesses whose direction in memory matters. A small tensor stays in the cache however it is read."""
    accesses = _accesses(group)
    return [load for load in accesses if 32 * _traffic(load) >= _traffic(accesses[0])]


def traffic(group: RowsGroup) -> int:
    """Roughly the bytes that the group's kernel reads, and as much again for what it writes."""
    return 2 * typical(sum(map(_traffic, find(Load, *(member.value for member in group.members.values())))))


def _pieces(load: Load, axis: Axis) -> dict[Piece, int]:
    """The stride of each piece of `axis` that the load moves along."""
    found = ((as_piece(atom), abs(scale)) for atom, scale in load.offset.terms)
    return {piece: stride for piece, stride in found if piece and piece.axis is axis}


def _runs_along(load: Load, axis: Axis) -> bool:
    return any(
        axis in atom.axes and abs(scale) == 1 and getattr(atom, "divisor", 1) == 1 for atom, scale in load.offset.terms
    )


def arranged(group: RowsGroup) -> RowsGroup:
    """The group with each axis counted in the order of memory, and with a column axis if it transposes."""
    ordered = any(
        isinstance(m.reduction, Scan) or getattr(m.reduction, "kind", "").startswith("arg")
        for m in group.members.values()
    )
    for axis in (group.row, *(() if ordered else group.used_columns)):
        strides = next((found for load in _accesses(group) if (found := _pieces(load, axis))), {})
        if len(strides) > 1 and (missing := missing_pieces(axis, strides)) is not None:
            pieces = [*missing, *sorted(strides, key=lambda piece: -strides[piece])]
            group = group.substituted(assemble([axis], zip(pieces, unflatten(axis.index, [p.extent for p in pieces]))))
    if not group.used_columns and (length := _transposed_at(group) or _coefficients_change_at(group)):
        row, column = Axis("row", group.row.extent // length), group.spare_axis(length)
        group = group.substituted({group.row: row.index * length + column.index})
        group.row = row
    return group


def _transposed_at(group: RowsGroup) -> int | None:
    """How many elements lie between neighbours in memory, for a load that runs across the others."""
    units = (piece for load in _bulky(group) for piece, stride in _pieces(load, group.row).items() if stride == 1)
    return next((unit.divisor for unit in units if min(unit.divisor, unit.extent) >= 4), None)


def _coefficients_change_at(group: RowsGroup) -> int | None:
    """How many elements share one set of many coefficients, such as a channel's filter. As a row, it is loaded once."""
    runs = collections.Counter(
        min(piece.divisor for piece in pieces)
        for load in _accesses(group)
        if len(pieces := _pieces(load, group.row)) == len(load.offset.terms) > 0
    )
    return next((run for run, loads in runs.most_common() if run >= 128 and loads >= 8), None)


def schedules(group: RowsGroup, card: Card) -> list[RowsSchedule]:
    """The likeliest first."""
    longest, rows = group.longest, typical(group.row.extent)
    if longest is None:
        fitted = [_fitted(size, rows, card) for size in (1024, 2048, 4096, 512)]
        return list(dict.fromkeys(RowsSchedule(size, 1, _warps(size, 16 if size > 1024 else 8)) for size in fitted))
    extent = largest(longest.extent)
    by_row, by_column = (
        sum(_touched(load) for load in _bulky(group) if _runs_along(load, axis)) for axis in (group.row, longest)
    )
    roots = [member.value for member in group.members.values()]
    collective = any(r.over[0] is longest for r in find(Reduce, *roots)) or any(
        s.axis is longest for s in find(Scan, *roots)
    )
    if any(scan.kind == "sort" for scan in find(Scan, *roots)):
        found = _held_whole(rows, extent, card)
    elif not collective:
        found = _pointwise(rows, extent, by_row > by_column / 4, by_column > by_row / 4)
        if len(_accesses(group)) > 16:  # many taps for each element leave registers for few elements
            sizes = ((512, 4), (1024, 4), (256, 4), (512, 2))
            found = [RowsSchedule(1, size, warps, math.ceil(extent / size)) for size, warps in sizes] + found
    elif min(rows, extent) >= 256 and not any({group.row, longest} <= x.axes for x in _accesses(group)):
        found = _all_pairs(rows, extent, card)
    elif by_row > by_column:
        found = _across_memory(rows, extent, card)
    else:
        found = _along_memory(rows, extent, card, _can_exchange(group, longest))
        if _is_matrix_times_vector(group, longest):
            found[1:1] = _few_threads(rows, extent, card)
    if any(find(Scan, scan.value) for scan in find(Scan, *roots)):  # the first pass of a split scan carries nothing
        found = [replace(schedule, parts=1) for schedule in found]
    return list(dict.fromkeys(_normal(schedule, rows, extent) for schedule in found))


def neighbours(schedule: RowsSchedule) -> list[RowsSchedule]:
    return [replace(schedule, streams=not schedule.streams)]


def _normal(schedule: RowsSchedule, rows: int, extent: int) -> RowsSchedule:
    schedule = replace(
        schedule, rows=min(schedule.rows, power_of_two(rows)), columns=min(schedule.columns, power_of_two(extent))
    )
    return replace(schedule, parts=math.ceil(extent / schedule.share(extent)))


def _warps(elements: int, per_thread: int) -> int:
    return min(max(elements // (32 * per_thread), 1), 32)


def _fitted(block: int, total: int, card: Card, least: int = 128) -> int:
    """A smaller block, if there would otherwise be too few programs to fill the card."""
    return min(max(min(block, power_of_two(total // (2 * card.processors))), least), power_of_two(total))


def _pointwise(rows: int, extent: int, along_rows: bool, along_columns: bool) -> list[RowsSchedule]:
    if along_rows:
        shapes = [(64, 64), (32, 32), (128, 32), (32, 128)] if along_columns else [(256, 8), (1024, 2), (128, 32)]
    else:
        tidy = max(
            size for size in (2**power for power in range(13)) if math.ceil(extent / size) * size <= 1.15 * extent
        )
        widths = [(size, min(size, max(tidy, 32), power_of_two(extent))) for size in (2048, 1024, 4096)]
        shapes = [(size // width, width) for size, width in widths]
    grown = ((r * max(c // power_of_two(extent), 1), c * max(r // power_of_two(rows), 1)) for r, c in shapes)
    grown = ((r, min(c, power_of_two(extent))) for r, c in grown)
    return [
        RowsSchedule(r, c, min(_warps(min(r, power_of_two(rows)) * c, 16), 8), math.ceil(extent / c)) for r, c in grown
    ]


def _can_exchange(group: RowsGroup, longest: Axis) -> bool:
    """Whether the longest columns are visited again after a reduction over them, and are all that there is."""
    values = [member.value for member in group.members.values()]
    again = len(levels(values)) > 1 or any(longest in value.axes and find(Reduce, value) for value in values)
    return again and not find(Scan, *values) and len(group.used_columns) == 1 and not varies(longest.extent)


def _along_memory(rows: int, extent: int, card: Card, can_exchange: bool) -> list[RowsSchedule]:
    width, few = power_of_two(extent), rows < card.processors
    whole = []
    for elements, per_thread in ((2048, 16), (2048, 8), (4096, 32), (8192, 32), (1024, 16)) * (width <= MAX_RESIDENT):
        block = _fitted(max(elements // width, 1), rows, card, 1)
        whole.append(RowsSchedule(block, width, _warps(block * width, per_thread)))
    whole.sort(key=lambda schedule: schedule.warps > 16)
    sizes = [size for size in (2048, 4096, 1024) if size < extent]
    looped = [RowsSchedule(1, size, _warps(size, 8 if size < 4096 else 16)) for size in sizes]
    shared = []
    if extent > 4096 and rows < 8 * card.processors:
        shared = [
            RowsSchedule(1, size, 4, math.ceil(waves * card.processors / rows))
            for size, waves in ((2048, 8), (4096, 4), (2048, 16))
        ]
        shared = [replace(schedule, parts=min(schedule.parts, 1024)) for schedule in shared]
    swapping = [
        RowsSchedule(1, size, _warps(size, per_thread), math.ceil(extent / size), exchange=True, early=card.has_tma)
        for size, per_thread in ((4096, 16), (8192, 32), (8192, 16), (4096, 32), (16384, 32), (32768, 32))
        if can_exchange and 1 < math.ceil(extent / size) <= card.processors // 2 and (few or extent > 16384)
    ]
    if width > 16384 or (few and width > 8192):
        return swapping + (shared + looped if rows < 2 * card.processors else looped + shared) + whole[:2]
    return whole + looped[: 1 if 4 * extent > 3 * width else 3] + swapping[:2] + shared[:1]


def _held_whole(rows: int, extent: int, card: Card) -> list[RowsSchedule]:
    """Sorting within one warp takes only shuffles."""
    width = power_of_two(extent)
    shapes = (
        (_fitted(max(size // width, 1), rows, card, 1), each) for size, each in ((1024, 8), (512, 16), (2048, 16))
    )
    return [RowsSchedule(block, width, _warps(block * width, each)) for block, each in shapes]


def _is_matrix_times_vector(group: RowsGroup, longest: Axis) -> bool:
    stored = (member.place for member in group.members.values())
    return any(load.axes == {longest} for load in _accesses(group)) and not any(longest in x.axes for x in stored)


def _few_threads(rows: int, extent: int, card: Card) -> list[RowsSchedule]:
    """A thread then uses its part of the vector for several rows, and has much of the matrix on its way at once."""
    width, found = power_of_two(extent), []
    for elements, per_thread in ((4096, 128), (16384, 128), (8192, 64), (32768, 128)) * (1024 <= width <= MAX_RESIDENT):
        block = _fitted(max(elements // width, 1), rows, card, 1)
        found.append(RowsSchedule(block, width, _warps(block * width, per_thread)))
    return found


def _all_pairs(rows: int, extent: int, card: Card) -> list[RowsSchedule]:
    """Each value belongs to a row or to a column. A thread takes its column through many rows, so it seldom loads."""
    shapes = ((8, 128, 4), (16, 128, 4), (8, 256, 4), (16, 256, 8), (4, 256, 4))
    return [
        RowsSchedule(block, size, warps, max(min(4 * card.processors * block // rows, extent // 1024), 1), lanes=True)
        for block, size, warps in shapes
    ]


def _across_memory(rows: int, extent: int, card: Card) -> list[RowsSchedule]:
    """Neighbouring rows are neighbours in memory, so a program takes many and each thread keeps to its own."""
    width, found = power_of_two(extent), []
    for block, elements in ((64, 2048), (32, 2048), (128, 4096), (256, 2048)):
        block = min(max(block, elements // width), power_of_two(rows))
        programs = math.ceil(rows / block)
        columns = elements // block
        parts = min(math.ceil(4 * card.processors / programs), max(extent // (2 * columns), 1), 512)
        found.append(RowsSchedule(block, columns, 4, parts if programs < card.processors else 1, lanes=width > columns))
    whole = [
        RowsSchedule(block, width, _warps(block * width, 32)) for block in (32, 16, 8) if 64 <= width <= 16384 // block
    ]
    return whole[:1] + found + whole[1:2]
