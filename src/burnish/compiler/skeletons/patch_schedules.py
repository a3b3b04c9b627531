"""The schedules worth trying for a contraction whose tiles are patches of pixels, likeliest first."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from burnish.compiler.fusion import ProductGroup
from burnish.compiler.ir.expr import FLOAT, Op, find
from burnish.compiler.product import Product
from burnish.compiler.skeletons.main_loop import ProductSchedule
from burnish.compiler.skeletons.operands import is_tf32
from burnish.compiler.tiling import Tiling, Windows, patch, power_of_two, windows_of
from burnish.device.cards import Card
from burnish.problem.sizes import typical

SEEDS = 10
MAX_UNROLLED_STEPS = 12
SWEEP = 16
_TILES = (
    (128, 256, 8), (256, 128, 8), (128, 128, 4), (128, 128, 8), (64, 256, 4), (256, 64, 8), (128, 64, 4), (64, 128, 4),
    (64, 64, 4), (256, 32, 4), (128, 32, 4), (64, 32, 4), (256, 16, 4), (128, 16, 4), (64, 16, 4), (32, 32, 2),
    (32, 16, 1), (16, 32, 1), (16, 16, 1),
)  # fmt: skip


@functools.cache
def _space(*facts: Any) -> "Space":
    return Space(*facts)


def space_for(product: Product, epilogue: Callable[[Tiling], ProductGroup], card: Card) -> "Space | None":
    """None for a product that plain tiles suit. `epilogue` fuses what it can under a tiling."""
    windows = windows_of(product)
    rounds = bool(windows and windows.boxed and card.has_tma) and product.tf32 and not is_tf32(product.right)
    on_tensor_cores = product.dtype != FLOAT or is_tf32(product.right) or rounds
    if windows is None or not (on_tensor_cores or product.phases > 1 or product.estimate):
        return None
    probe = epilogue(Tiling.windowed(product, windows, 1, 256, [256] * len(windows.cells), windows.phase_box(False)))
    reduces, runs = zip(*map(probe.demands, probe.tiling.edges))
    copies = windows.boxed and on_tensor_cores and card.has_tma
    windows = replace(windows, cells=tuple(map(typical, windows.cells)))
    facts = (typical(product.batch.extent), product.dtype.itemsize, windows, copies, product.estimate is not None)
    whole = {edge.axis for edge in probe.tiling.edges[1:]} | {cut[1] for cut in probe.cuts.values()}
    work = sum(bool(node.axes & whole) for node in find(Op, *(member.value for member in probe.members.values())))
    return _space(*facts, rounds, reduces, runs, work, card)


@dataclass(frozen=True)
class Space:
    batch: int
    itemsize: int
    windows: Windows
    copies: bool  # whether TMA can copy a patch
    can_fail: bool
    rounds: bool  # whether the pixels must go on the left, whose registers round them to TF32
    reduces: tuple[bool, ...]  # along the channels, and then along each axis of the pixels
    runs: tuple[int, ...]  # likewise: the length of the epilogue's short runs, or 1
    work: int  # operations in the epilogue
    card: Card

    def _sizes(self, s: ProductSchedule) -> tuple[int, int]:
        """Of the tile's side with the weights, and of that with the patch."""
        return (s.n, s.m) if s.swap else (s.m, s.n)

    def _channels(self, s: ProductSchedule) -> int:
        return self._sizes(s)[0] // math.prod(self.windows.phase_box(s.apart))

    def _box(self, s: ProductSchedule) -> tuple[int, ...]:
        windows = self.windows
        least = tuple(math.ceil(run / period) for run, period in zip(self.runs[1:], windows.periods))
        return patch(self._sizes(s)[1], windows.cells, least, windows.periods[-1] / (1 + 4 * s.wide), self.reduces[1:])

    def tiling(self, oriented: Product, s: ProductSchedule) -> Tiling:
        boxes = self._box(s), self.windows.phase_box(s.apart)
        return Tiling.windowed(oriented, self.windows, int(not s.swap), self._channels(s), *boxes)

    def _counts(self, s: ProductSchedule) -> tuple[int, int]:
        """Tiles of weights, and patches."""
        windows = self.windows
        phases = math.prod(
            math.ceil(period / block) for period, block in zip(windows.periods, windows.phase_box(s.apart))
        )
        patches = math.prod(math.ceil(cells / block) for cells, block in zip(windows.cells, self._box(s)))
        return self.batch * phases * math.ceil(windows.channels / self._channels(s)), patches

    def _steps(self, s: ProductSchedule) -> int:
        return math.prod(self.windows.taps) * math.ceil(self.windows.run / s.k)

    def _loads(self, s: ProductSchedule) -> int:
        """Blocks of pixels for one tile."""
        return self._steps(s)

    def _shared_bytes(self, s: ProductSchedule) -> int:
        weights, pixels = (size * s.k * self.itemsize for size in self._sizes(s))
        if s.sweep > 1:  # the epilogue's own buffer cannot reuse the others
            return self._steps(s) * weights + self._loads(s) * s.stages * pixels + s.m * s.n
        return s.stages * (weights + pixels) + s.m * s.n * 2 * bool(s.persistent)

    def _registers(self, s: ProductSchedule) -> int:
        return s.m * s.n // (32 * s.warps) * (5 + (s.sweep > 1 or s.persistent > 0)) // 4 + 40 + 20 * (s.sweep > 1)

    def _fit(self, s: ProductSchedule) -> int:
        """Programs on one multiprocessor."""
        by_registers = 65536 // (32 * s.warps * self._registers(s))
        return min(self.card.shared_bytes // (self._shared_bytes(s) + 1024), by_registers)

    def _persistent(self, s: ProductSchedule) -> ProductSchedule:
        return replace(s, persistent=max(self._fit(replace(s, persistent=1)), 1))

    def _fits(self, s: ProductSchedule) -> bool:
        """Whether the tile suits the product and the card."""
        windows, (weights, pixels), channels = self.windows, self._sizes(s), self._channels(s)
        if min(s.m, s.n, s.k) < 16 or channels < 1:
            return False
        phases = math.prod(windows.phase_box(s.apart))
        # Triton 3.6 misreads a reduction's lanes unless they are adjacent bits, which phases in lanes would break.
        fewest = 8 if phases > 1 and (any(self.reduces) or max(self.runs) > 1) else 1
        return (
            fewest <= channels
            and (s.swap or not self.rounds)
            and (channels <= max(power_of_two(windows.channels), fewest) or weights == 16)
            and pixels <= max(math.prod(map(power_of_two, windows.cells)), 16)
            and s.k <= max(power_of_two(windows.run), 16)
            and (s.m >= 64 or not self.copies or math.prod(windows.cells) < 256)
            and (s.warps < 8 or s.m >= 128)
            and 2 <= s.stages <= 8
            and self._shared_bytes(s) <= self.card.shared_bytes - 2048
            and self._registers(s) <= 255
            and (not s.apart or (phases < math.prod(windows.phase_box(False)) and weights >= 64))
        )

    def is_legal(self, s: ProductSchedule) -> bool:
        if not self._fits(s):
            return False
        if s.sweep > 1:
            short = self._steps(s) <= MAX_UNROLLED_STEPS
            return short and not (s.apart or s.persistent) and s.sweep <= self._counts(s)[1]
        return not s.persistent or (not s.apart and math.prod(self._counts(s)) > self.card.processors)

    def cycles(self, s: ProductSchedule) -> float:
        """On one multiprocessor of a Hopper card."""
        card, windows, (weights, pixels), box = self.card, self.windows, self._sizes(s), self._box(s)
        phase_box = windows.phase_box(s.apart)
        kinds, patches = self._counts(s)
        programs = kinds * math.ceil(patches / s.sweep)
        rounds = math.ceil(programs / card.processors)
        together = max(min(self._fit(s), rounds), 1)
        skipped = sum(block < period for block, period in zip(phase_box, windows.periods)) * self.can_fail * s.apart
        steps, row = self._steps(s) * 0.75**skipped, s.k * self.itemsize
        products = steps * row * s.m * (s.n + 20) / 4096 * (1 if s.m >= 64 else 2)
        blocks = pixels * self._loads(s) / self._steps(s) + weights * (s.sweep == 1)
        copies = steps * blocks * (row + 24) / (48 if self.copies else 12)
        held = [
            cells * block if block == period else 1 for cells, block, period in zip(box, phase_box, windows.periods)
        ]
        unfused = any(run > block for run, block in zip(self.runs, (self._channels(s), *held)))
        unfused |= self.reduces[0] and self._channels(s) < windows.channels
        # Threads hold runs along N. A pool over phases is cheap only there, and so is a reduction over channels.
        pools = any(run > 1 < block for run, block in zip(self.runs[1:], phase_box))
        across = 0 if s.swap else 40 * pools + 6 * self.reduces[0]
        epilogue = s.m * s.n * (6 + 1.5 * self.work + 12 * unfused + across) / 100 + 300
        hidden = (together * s.warps / 4) ** 0.7 / (s.warps / 4) ** 0.4
        serial = (
            max(products, copies) * (1.1 if s.swap else 1) + epilogue * 1.5 + (500 if s.persistent else 3500 / s.sweep)
        )
        crowded = 1.3 if self._registers(s) > 230 and self.work > 2 else 1
        return (
            rounds * s.sweep * max(products, copies, epilogue, serial / hidden) * (1 + 0.2 / s.stages) * crowded
            + serial
        )

    def _depths(self) -> list[int]:
        return sorted({min(size // self.itemsize, max(power_of_two(self.windows.run), 16)) for size in (128, 64, 32)})

    def _candidates(self) -> Iterator[ProductSchedule]:
        for (m, n, warps), k, swap, apart in itertools.product(_TILES, self._depths(), (False, True), (False, True)):
            for stages in (2, 3, 4):
                base = ProductSchedule(m, n, k, warps, stages, swap=swap, apart=apart)
                yield from (base, self._persistent(base), replace(base, sweep=SWEEP))

    @functools.cached_property
    def seeds(self) -> list[ProductSchedule]:
        """The best depth of pipeline for each of the likeliest forms."""
        best: dict[ProductSchedule, ProductSchedule] = {}
        for schedule in sorted(filter(self.is_legal, self._candidates()), key=self.cycles):
            persistent, sweep = schedule.persistent > 0, min(schedule.sweep, 2)
            best.setdefault(replace(schedule, stages=0, k=0, persistent=persistent, sweep=sweep), schedule)
        kinds = collections.Counter[object]()  # the model is rough, so each further seed of a kind counts as slower

        def handicapped(s: ProductSchedule) -> float:
            kinds.update(
                own := [("swap", s.swap), ("loop", s.sweep > 1, s.persistent > 0), ("size", s.m * s.n // s.warps)]
            )
            return self.cycles(s) * 1.04 ** sum(kinds[kind] for kind in own)

        return sorted(best.values(), key=handicapped)[:SEEDS]

    def neighbours(self, s: ProductSchedule) -> list[ProductSchedule]:
        near = [
            replace(s, stages=s.stages + 1),
            replace(s, stages=s.stages - 1),
            replace(s, swap=not s.swap, m=s.n, n=s.m),
            replace(s, k=s.k * 2, stages=max(s.stages // 2, 2)),
            replace(s, k=s.k // 2, stages=min(s.stages * 2, 7) if s.sweep == 1 else s.stages),
            replace(s, apart=not s.apart),
            other if self._box(other := replace(s, wide=not s.wide)) != self._box(s) else s,
            replace(s, sweep=SWEEP if s.sweep == 1 else 1, persistent=0),
            replace(s, persistent=0) if s.persistent else self._persistent(s),
            replace(s, persistent=s.persistent + bool(s.persistent)),
            replace(s, warps=12 - s.warps) if s.warps >= 4 else s,
        ]
        return [schedule for schedule in near if schedule != s and self.is_legal(schedule)]
