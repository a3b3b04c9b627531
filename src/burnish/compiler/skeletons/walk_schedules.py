"""The schedules worth trying for a convolution that walks down its rows, likeliest first."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from burnish.compiler.skeletons import patch_schedules
from burnish.compiler.skeletons.main_loop import ProductSchedule
from burnish.compiler.tiling import patch, power_of_two

MAX_DOTS = 28
"""For one row."""
MIN_ROWS = 8
"""For one program, which begins with some that it cannot finish."""

_TILES = (
    (64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8), (64, 32, 4), (128, 32, 4), (128, 16, 4), (64, 16, 4),
)  # fmt: skip


@functools.cache
def space_beside(patches: patch_schedules.Space) -> "Space | None":
    """None if the same convolution cannot walk."""
    if patches.windows.rolling is None or not patches.copies:
        return None
    space = Space(*(getattr(patches, name) for name in patches.__dataclass_fields__))
    return space if space.seeds else None


@dataclass(frozen=True)
class Space(patch_schedules.Space):
    @property
    def _sums(self) -> int:
        """The rows that are unfinished at once."""
        assert self.windows.rolling is not None
        return self.windows.taps[self.windows.rolling]

    def _box(self, s: ProductSchedule) -> tuple[int, ...]:
        *leading, _, columns = self.windows.cells
        size, rank = self._sizes(s)[1], len(leading) + 2
        least = (*[1] * (rank - 1), min(size, power_of_two(columns)))
        return patch(size, (*leading, 1, columns), least, self.windows.periods[-1], self.reduces[1:])

    def _loads(self, s: ProductSchedule) -> int:
        return self._steps(s) // self._sums

    def _depths(self) -> list[int]:
        """Every block of a row has its own copy and barrier, so few are best."""
        return [min(super()._depths(), key=lambda k: math.ceil(self.windows.run / k) * (k + 12))]

    def _registers(self, s: ProductSchedule) -> int:
        return s.m * s.n * (2 * self._sums + 1) // (64 * s.warps) + 30

    def is_legal(self, s: ProductSchedule) -> bool:
        rows = self.windows.cells[-2]
        runs = self._steps(s) <= MAX_DOTS and min(MIN_ROWS, rows) <= s.sweep <= rows
        return runs and s.m >= 16 * s.warps >= 64 and self._fits(s)

    def _candidates(self) -> Iterator[ProductSchedule]:
        rows = self.windows.cells[-2]
        for (m, n, warps), k, swap, stages in itertools.product(_TILES, self._depths(), (False, True), (2, 3, 4)):
            base = ProductSchedule(m, n, k, warps, stages, swap=swap, sweep=rows, rolls=True)
            if self.is_legal(base):
                wanted = 6 * self.card.processors * max(self._fit(base), 1) * rows / math.prod(self._counts(base))
                yield replace(base, sweep=math.ceil(rows / max(min(round(wanted), rows // (2 * MIN_ROWS)), 1)))

    def neighbours(self, s: ProductSchedule) -> list[ProductSchedule]:
        near = [
            replace(s, stages=s.stages + 1),
            replace(s, stages=s.stages - 1),
            replace(s, sweep=math.ceil(s.sweep / 2)),
            replace(s, sweep=min(2 * s.sweep, self.windows.cells[-2])),
            replace(s, k=s.k // 2),
        ]
        return [schedule for schedule in near if schedule != s and self.is_legal(schedule)]
