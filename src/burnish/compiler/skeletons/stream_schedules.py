"""The schedules worth trying for a stream, likeliest first."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from burnish.compiler.ir.index import Axis
from burnish.compiler.skeletons.dots import MIN_DOT
from burnish.compiler.skeletons.stream import Passes, StreamSchedule
from burnish.compiler.tiling import power_of_two
from burnish.device.cards import Card
from burnish.problem.sizes import typical

SEEDS = 10
_TILES = ((128, 64, 8), (128, 128, 8), (128, 64, 4), (64, 64, 4), (128, 32, 4), (64, 128, 4), (64, 32, 4), (64, 32, 8))
_FEW_ROWS = ((64, 4), (32, 4), (128, 4), (64, 8), (32, 2), (128, 8), (16, 4))


def schedules(passes_for: Callable[[int], Passes], itemsize: int, card: Card) -> list[StreamSchedule]:
    """`passes_for` takes the longest axis that is held whole."""
    ranked: dict[StreamSchedule, float] = {}
    for whole in (128, 64, 256):
        passes = passes_for(whole)
        if whole != 128 and [a.extent for a in passes.streamed] == [a.extent for a in passes_for(128).streamed]:
            continue
        rows = max(power_of_two(passes.group.row.extent), MIN_DOT)
        tiles = [tile for tile in _TILES if tile[0] <= rows] if rows >= 64 else []
        tiles += [(min(rows, 32), step, warps) for step, warps in _FEW_ROWS]
        for place, ((block, step, warps), stages) in enumerate(itertools.product(tiles, (3, 2))):
            schedule = StreamSchedule(block, step if passes.streamed else MIN_DOT, warps, stages, whole)
            registers, shared = _needs(passes, schedule, itemsize)
            if passes.padded:
                registers, shared = (registers + 13) * 3 // 4, shared * 3 // 4
            over = max(registers / 230, shared / (card.shared_bytes - 4096), 1)
            fit = max(min(card.shared_bytes // (shared + 1024), 65536 // (32 * warps * registers)), 1)
            cost = (1 + 0.02 * place + 0.1 * (whole != 128) + 0.15 * (fit * warps < 8)) * over**6
            for variant, factor in _spreads(passes, schedule, fit, itemsize, card):
                ranked.setdefault(replace(variant, pieces=bool(passes.padded) and variant.parts == 1), cost * factor)
    best: dict[StreamSchedule, StreamSchedule] = {}
    for schedule in sorted(ranked, key=ranked.__getitem__):
        best.setdefault(replace(schedule, stages=0), schedule)
    return list(best.values())[:SEEDS]


def _spreads(
    passes: Passes, s: StreamSchedule, fit: int, itemsize: int, card: Card
) -> list[tuple[StreamSchedule, float]]:
    """Ways to spread the work over the card, each with a factor for its likely time."""
    axis = passes.shareable
    programs = _programs(passes, s)
    if programs >= 2 * card.processors or axis is None:
        weights = sum(_width(passes, s, k) * _width(passes, s, other) for k, other in passes.dots)
        ahead = (s.stages - 1) * s.rows * _width(passes, s, passes.dots[0][0]) * passes.loads_rows
        fit = min(fit, card.shared_bytes // ((weights + ahead) * itemsize + 8192))
        resident = fit and not passes.streamed and programs > 4 * fit * card.processors
        return [(s, 1.0), *[(replace(s, persistent=count), 0.95) for count in {1, fit}] * resident]
    most = max(axis.extent // (2 * s.step), 1)
    parts = (min(max(waves * fit * card.processors // programs, 1), most) for waves in (1, 3))
    return [(s, max(card.processors / programs, 1)), *((replace(s, parts=count), 1.05) for count in parts)]


def _programs(passes: Passes, s: StreamSchedule) -> int:
    tiles = math.ceil(passes.group.row.extent / s.rows) * math.prod(axis.extent for axis in passes.group.fixed)
    return typical(tiles * s.parts)


def leaves_card_idle(passes: Passes, s: StreamSchedule, card: Card) -> bool:
    """Whether a few programs would each go through more weights than is worth the launches saved."""
    weights = sum(k.extent * other.extent for k, other in passes.dots) // s.parts
    return 8 * _programs(passes, s) < card.processors and weights > 2**18


def _width(passes: Passes, s: StreamSchedule, axis: Axis) -> int:
    return s.step if axis in passes.streamed else max(power_of_two(axis.extent), MIN_DOT)


def _needs(passes: Passes, s: StreamSchedule, itemsize: int) -> tuple[int, int]:
    """Roughly: registers for each thread, and bytes of shared memory."""
    widths = {axis: _width(passes, s, axis) for axis in passes.axes}
    results = sorted(widths[other] for _, other in passes.dots)[-2:]
    registers = s.rows * sum(results) * (5 if itemsize == 2 else 6) // (4 * 32 * s.warps) + 40
    blocks = [(widths[k] * widths[other], bool({k, other} & {*passes.streamed})) for k, other in passes.dots]
    narrow = [size for size, stepped in blocks if not stepped]
    shared = s.stages * sum(size for size, stepped in blocks if stepped) + max([0, *narrow])
    shared += s.rows * widths[passes.dots[0][0]] * bool(passes.streamed)
    return registers, shared * itemsize


def neighbours(s: StreamSchedule) -> list[StreamSchedule]:
    near = [
        replace(s, stages=s.stages + 1),
        replace(s, stages=s.stages + 2),
        replace(s, stages=s.stages - 1),
        replace(s, tma=not s.tma),
        replace(s, pieces=False),
        replace(s, edges=not s.edges),
        replace(s, persistent=s.persistent + 1) if s.parts == 1 else replace(s, parts=s.parts * 2),
        replace(s, persistent=0, parts=max(s.parts // 2, 2) if s.parts > 1 else 1),
    ]
    return [schedule for schedule in near if schedule.stages and schedule != s]
