"""The schedules worth trying for a group of windows."""

import math
from dataclasses import replace

from burnish.compiler.ir.expr import Load
from burnish.compiler.skeletons.window import WindowSchedule
from burnish.compiler.tiling import ALIGNMENT, power_of_two
from burnish.compiler.windows import WindowGroup
from burnish.device.cards import Card

MAX_WINDOWS = 8
"""In one pass. Each keeps two rows or more in registers."""


def schedules(group: WindowGroup, card: Card) -> list[WindowSchedule]:
    """The likeliest first."""
    meta = group.stages[0].target.meta
    reach = max(map(_reach, (stage.loads for stage in group.stages)))
    windows = max(MAX_WINDOWS * 3 // max(reach, 3), 1) if len(group.stages) > 1 else 1
    taps = max(len(stage.loads) for stage in group.stages)
    # Narrow values want more columns for a whole 16 bytes, and many taps leave registers for fewer.
    widths = (8, 4, 2) if meta.dtype.itemsize <= 2 and taps <= 24 and len(group.stages) == 1 else (4, 2, 1)
    shapes = [(min(width, power_of_two(meta.shape[group.column])), 1) for width in widths]
    found = []
    for columns, channels in dict.fromkeys([*_with_channels(group, taps), *shapes]):
        height = 1 if group.row is None else meta.shape[group.row]
        warps = math.ceil(meta.numel / height / columns / channels / 32)
        most = max(height * warps // (32 * card.processors), 4 * (reach - 1) * min(len(group.stages), windows), 1)
        rows = math.ceil(height / math.ceil(height / min(most, 128)))
        loops = ((3, 3), (1, 2), (2, 2)) if group.channels == 1 else ((3, 1), (1, 2))
        found += [WindowSchedule(columns, rows, 4, stages, unroll, windows, channels) for stages, unroll in loops]
    return found


def _with_channels(group: WindowGroup, taps: int) -> list[tuple[int, int]]:
    """Columns and channels for a thread. Its loads are then wide, but it holds the weights of each channel."""
    meta = group.stages[0].target.meta
    shapes = ((2, 4), (4, 2), (1, 8), (4, 4)) if taps <= 24 else ((4, 2), (2, 2), (7, 2)) if taps <= 64 else ((4, 2),)
    fits = (shape for shape in shapes if group.channels % shape[1] == 0 and shape[1] * meta.dtype.itemsize <= ALIGNMENT)
    return [(min(columns, meta.shape[group.column]), channels) for columns, channels in fits]


def _reach(loads: list[Load]) -> int:
    """The most taps along one dimension."""
    by_dim: dict[object, set[object]] = {}
    for load in loads:
        for dim, index in enumerate(load.indices):
            by_dim.setdefault((load.tensor, dim), set()).update([index] * bool(index.terms))
    return max(map(len, by_dim.values()), default=1)


def neighbours(s: WindowSchedule) -> list[WindowSchedule]:
    near = [
        replace(s, rows=s.rows * 2),
        replace(s, rows=s.rows // 2),
        replace(s, stages=s.stages + 1),
        replace(s, unroll=s.unroll * 2),
        replace(s, unroll=1),
        replace(s, warps=1),
        replace(s, windows=s.windows // 2),
    ]
    return [schedule for schedule in near if schedule.rows and schedule.windows and schedule.unroll <= 8]
