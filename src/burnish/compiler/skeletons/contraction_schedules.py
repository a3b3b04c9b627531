"""The schedules worth trying for a contraction, in the order that a rough model of the card puts them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from burnish.compiler.fusion import ProductGroup
from burnish.compiler.ir.expr import FLOAT, Load, find
from burnish.compiler.product import Product
from burnish.compiler.skeletons.main_loop import ProductSchedule
from burnish.compiler.skeletons.operands import can_pack
from burnish.compiler.tiling import Tiling, power_of_two
from burnish.device.cards import Card
from burnish.problem.sizes import largest, typical

SEEDS = 14
MAX_UNROLLED_STEPS = 4
_TILES = (
    (128, 256, 8), (256, 128, 8), (128, 128, 4), (128, 128, 8), (64, 256, 4), (128, 64, 4), (128, 64, 8), (64, 128, 4),
    (64, 64, 4), (128, 32, 4), (64, 32, 4), (32, 128, 4), (32, 64, 2), (32, 32, 2), (128, 16, 4), (64, 16, 4),
    (16, 128, 4), (16, 64, 2), (32, 16, 2), (16, 32, 2), (16, 16, 1),
)  # fmt: skip
# In clock cycles, or bytes and operations per cycle, on one multiprocessor of a Hopper card.
_TENSOR_RATE, _FMA_RATE, _L2_RATE, _DRAM_RATE = 4096, 200, 52, 13
_START, _LAUNCH, _LATENCY = 2000, 4500, 1400


@dataclass(frozen=True)
class Demands:
    """What the epilogue asks of the tile."""

    reduces: tuple[bool, bool]  # along each side, beyond short runs
    run: tuple[int, int]  # the length of the short runs on each side, or 1
    stores_along: int | None  # the side along which the result is contiguous
    epilogue_bytes: int  # of shared memory, for each element that a persistent program stores

    def swapped(self) -> "Demands":
        along = None if self.stores_along is None else 1 - self.stores_along
        return replace(self, reduces=self.reduces[::-1], run=self.run[::-1], stores_along=along)


@functools.cache
def _space(*facts: Any) -> "Space":
    return Space(*facts)


def space_for(product: Product, epilogue: Callable[[Tiling], ProductGroup], card: Card) -> "Space":
    """`epilogue` fuses what it can under a tiling."""
    plain_fp32 = product.dtype == FLOAT and not product.tf32
    splittable = all(can_pack(product, *side) for side in ((product.left, product.m), (product.right, product.n)))
    probe = epilogue(Tiling.plain(product, 256, 256))
    reduces, runs = zip(*(probe.demands(edge) for edge in probe.tiling.edges))
    extents = (*(typical(axis.extent) for axis in (product.batch, product.m, product.n)), largest(product.k.extent))
    *_, last = probe.members.values()
    place = last.place
    units = {axis for atom, stride in place.offset.terms if stride == 1 for axis in atom.axes}
    along = next((side for side, axis in enumerate((product.m, product.n)) if axis in units), None)
    residual = any({product.m, product.n} <= load.axes for load in find(Load, last.value) if load is not probe.total)
    demands = Demands(reduces, runs, along, place.tensor.meta.dtype.itemsize + residual)
    return _space(*extents, product.dtype.itemsize, plain_fp32, splittable, demands, card)


@dataclass(frozen=True)
class Space:
    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    plain_fp32: bool  # whether the factors need more bits than the tensor cores take
    splittable: bool
    demands: Demands
    card: Card

    def tiling(self, oriented: Product, s: ProductSchedule) -> Tiling:
        return Tiling.plain(oriented, s.m, s.n, s.sweep)

    def _extents(self, s: ProductSchedule) -> tuple[int, int, int]:
        return (self.n, self.m, self.k) if s.swap else (self.m, self.n, self.k)

    def _demands(self, schedule: ProductSchedule) -> Demands:
        return self.demands.swapped() if schedule.swap else self.demands

    def _stage_bytes(self, s: ProductSchedule) -> int:
        """Of one step of the pipelined loop."""
        along_k = (s.m + s.n) * s.k if s.sweep == 1 else s.n * math.ceil(self.k / s.k) * s.k
        return along_k * self.itemsize

    def _shared_bytes(self, s: ProductSchedule) -> int:
        kept = s.m * power_of_two(self.k) * self.itemsize * (s.sweep > 1 and not s.registers)
        buffers = s.stages if self.card.has_tma else s.stages - 1
        staged = s.m * s.n * max(2, self.demands.epilogue_bytes) * bool(s.persistent and s.tma_store)
        return buffers * self._stage_bytes(s) + kept + staged

    def _registers(self, s: ProductSchedule) -> int:
        tiles = (3 - (s.sweep > 1) if s.scheme == "split" else 2 if self.plain_fp32 else 1) + 2 * s.lanes
        return (tiles * s.m * s.n + s.registers * s.m * self.k) // (32 * s.warps) + 40

    def is_legal(self, s: ProductSchedule) -> bool:
        if min(s.m, s.n, s.k) < 16:
            return False
        m, n, k = self._extents(s)
        snug = all(
            block <= min(max(power_of_two(extent), 16), 256) for block, extent in zip((s.m, s.n, s.k), (m, n, k))
        )
        sweeps = s.sweep > 1
        return (
            snug
            and 1 <= s.warps <= 8
            and s.m * s.n >= 256 * s.warps
            and 2 <= s.stages <= 8
            and self._shared_bytes(s) <= self.card.shared_bytes - 2048
            and self._registers(s) <= 255
            and 1 <= s.splits <= max(k // (4 * s.k), 1)
            and (s.scheme == "native" or s.k <= 64)  # a longer run of truncating additions would show
            and (not sweeps or (k <= MAX_UNROLLED_STEPS * s.k and s.splits == 1 and max(self.demands.run) == 1))
            and 1 <= s.sweep <= math.ceil(n / s.n)
            and (sweeps or not (s.lanes or s.registers))
            and (not s.lanes or self._demands(s).reduces[1])
            and (not s.registers or s.scheme == "split")
            and (not s.persistent or (s.scheme == "native" and not sweeps and self._programs(s) > self.card.processors))
            and (self.card.has_tma or not s.tma_store)
        )

    def _rounds_on_the_way(self, s: ProductSchedule) -> bool:
        """A left factor of TF32 is rounded in registers, unless so many tiles read it that a pass of its own pays."""
        return self.itemsize == 4 and not self.plain_fp32 and s.m >= 64 and self._extents(s)[1] <= 16 * s.n

    def _programs(self, s: ProductSchedule) -> int:
        m, n, _ = self._extents(s)
        return self.batch * math.ceil(m / s.m) * math.ceil(n / (s.n * s.sweep)) * s.splits

    def cycles(self, s: ProductSchedule) -> float:
        card, demands = self.card, self._demands(s)
        (m, n, k), batch, size = self._extents(s), self.batch, self.itemsize
        programs, depth = self._programs(s), math.ceil(k / s.splits / s.k) * s.k
        rounds = math.ceil(programs / card.processors)
        fit = min(
            (card.shared_bytes + 1024) // (self._shared_bytes(s) + 1024), 65536 // (32 * s.warps * self._registers(s))
        )
        together = 1 if s.persistent else max(min(fit, rounds), 1)
        rate = _TENSOR_RATE / 3 if s.scheme == "split" else _FMA_RATE if self.plain_fp32 else _TENSOR_RATE * 2 / size
        rate *= (1 if s.m >= 64 else 0.5) * s.n / (s.n + (12 if s.registers else 20))  # each dot re-reads its left side
        rate *= (1 if together * s.warps >= 8 else 0.8) * (0.85 if s.stages == 2 else 1)
        fetched = (s.m * (s.sweep == 1) + s.n) * depth * size
        in_flight = together * (s.stages - 1) * self._stage_bytes(s)
        tile = max(2 * s.m * s.n * depth / rate, fetched / min(_L2_RATE, in_flight / _LATENCY * 2))
        epilogue = s.m * s.n / (10 if demands.stores_along == 0 else 12) + (100 if s.lanes else 300)
        exposed = (_START * (0.3 if s.persistent else 1) + s.sweep * epilogue) / together**0.7
        active = min(programs, card.processors)
        memory = batch * (m + n) * k * size / min(_DRAM_RATE * card.processors, active * in_flight / _LATENCY / 1.5)
        total = max(rounds * s.sweep * tile, memory) + rounds * exposed
        result = batch * m * n * 4 / (_DRAM_RATE * card.processors)
        if s.splits > 1:
            total += _LAUNCH + s.splits * result
        elif any(run > block for run, block in zip(demands.run, (s.m, s.n))):
            total += _LAUNCH + result
        for reduces, extent, reach in zip(demands.reduces, (m, n), (s.m, s.n * s.sweep)):
            total += (_LAUNCH + 4 * result / reach) * (reduces and extent > reach)
        if self.itemsize == 4 and not self.plain_fp32 and demands.stores_along == 0:  # the tokens are then on the right
            total += _LAUNCH + 2 * batch * n * k * size / (_DRAM_RATE * card.processors)
        return total + (s.scheme == "split") * (
            _LAUNCH + 2 * batch * min(m, n) * k * size / (_DRAM_RATE * card.processors)
        )

    def _candidates(self) -> Iterator[ProductSchedule]:
        processors = self.card.processors
        schemes = ("native", "split") if self.plain_fp32 and self.splittable else ("native",)
        swaps = (False, True) if self.m < 64 or self.demands.reduces[0] or self.demands.stores_along == 0 else (False,)
        step = 128 // self.itemsize
        for scheme, swap, (m, n, warps), stages in itertools.product(schemes, swaps, _TILES, (4, 3, 5, 2)):
            for k in (64,) if scheme == "split" else (16, 32) if self.plain_fp32 else (step, 2 * step):
                base = ProductSchedule(m, n, min(k, max(power_of_two(self.k), 16)), warps, stages, scheme, swap=swap)  # type: ignore[arg-type]
                programs, columns = self._programs(base), math.ceil(self._extents(base)[1] / n)
                base = replace(base, pack=not self._rounds_on_the_way(base))
                yield base
                yield replace(base, persistent=1, tma_store=self.card.has_tma)
                yield from (replace(base, splits=waves * processors // programs) for waves in (1, 2))
                sweep = math.ceil(columns / math.ceil(8 * processors * columns / programs))
                for lanes, registers in itertools.product((False, True), repeat=2):
                    yield replace(base, sweep=sweep, lanes=lanes, registers=registers)

    @functools.cached_property
    def seeds(self) -> list[ProductSchedule]:
        """The best depth of pipeline for each of the likeliest forms."""
        best: dict[ProductSchedule, ProductSchedule] = {}
        for schedule in sorted(filter(self.is_legal, dict.fromkeys(self._candidates())), key=self.cycles):
            best.setdefault(replace(schedule, stages=0, k=0), schedule)
        ranked = list(best.values())
        return [schedule for schedule in ranked[:SEEDS] if self.cycles(schedule) <= 2 * self.cycles(ranked[0])]

    def neighbours(self, s: ProductSchedule) -> list[ProductSchedule]:
        near = [
            replace(s, stages=s.stages + 1),
            replace(s, stages=s.stages - 1),
            replace(s, k=s.k * 2, stages=max(s.stages // 2, 2)),
            replace(s, k=s.k // 2, stages=min(s.stages * 2, 7)),
            replace(s, tma_store=not s.tma_store),
            replace(s, persistent=1 - s.persistent),
            replace(s, lanes=not s.lanes),
            replace(s, registers=not s.registers),
            replace(s, warps=12 - s.warps if s.m > 64 else 0),  # two warp groups need 64 rows each
            replace(s, swap=not s.swap),
            replace(s, swap=not s.swap, m=s.n, n=s.m),
            replace(s, pack=not s.pack),
            replace(s, tma=not s.tma, tma_store=False),
            *(replace(s, splits=splits) for splits in (s.splits * 2, s.splits // 2) if s.splits > 1),
        ]
        return [schedule for schedule in near if self.is_legal(schedule)]
