"""The schedules worth trying for a group of windows."""

import math
from dataclasses import replace

from burnish.compiler.ir.expr import Load
from burnish.compiler.skeletons.window import WindowSchedule
from burnish.compiler.tiling import power_of_two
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
    found = []
    for columns in dict.fromkeys(min(width, power_of_two(meta.shape[group.column])) for width in widths):
        height = 1 if group.row is None else meta.shape[group.row]
        warps = math.ceil(meta.numel / height / columns / 32)
        most = max(height * warps // (32 * card.processors), 4 * (reach - 1) * min(len(group.stages), windows), 1)
        rows = math.ceil(height / math.ceil(height / min(most, 128)))
        found += [
            WindowSchedule(columns, rows, 4, stages, unroll, windows) for stages, unroll in ((3, 3), (1, 2), (2, 2))
        ]
    return found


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
