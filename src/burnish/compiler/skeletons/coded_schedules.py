"""The schedules worth trying for a product with quantised weights, likeliest first."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from burnish.compiler.product import Product
from burnish.compiler.skeletons import contraction_schedules
from burnish.compiler.skeletons.main_loop import ProductSchedule
from burnish.compiler.tiling import Tiling, power_of_two
from burnish.device.cards import Card


@dataclass(frozen=True)
class Space:
    """The weights go on the left, which the tensor cores can take from registers."""

    weights: int
    tokens: int
    k: int
    fields: int
    swap: bool
    card: Card
    plain: contraction_schedules.Space | None  # for bytes, which may as well be read as they lie

    def tiling(self, oriented: Product, s: ProductSchedule) -> Tiling:
        return self.plain.tiling(oriented, s) if self.plain and s.fields == 1 else Tiling.plain(oriented, s.m, s.n)

    def is_legal(self, s: ProductSchedule) -> bool:
        shared = s.stages * s.k * (2 * s.m + 2 * s.fields * s.n)
        steps = math.ceil(self.k / (s.k * s.fields))
        return (
            min(s.k, s.n) >= 16 and s.stages >= 2 and shared <= self.card.shared_bytes - 8192 and 1 <= s.splits <= steps
        )

    @functools.cached_property
    def seeds(self) -> list[ProductSchedule]:
        n, found = min(max(power_of_two(self.tokens), 16), 128), []
        for (m, warps), k, waves in itertools.product(((64, 4), (128, 8), (128, 4)), (128, 64, 32), (3, 6)):
            programs = math.ceil(self.weights / m) * math.ceil(self.tokens / n)
            splits = min(
                max(waves * self.card.processors * 64 // m // programs, 1), max(self.k // (4 * k * self.fields), 1)
            )
            found.append(ProductSchedule(m, n, k, warps, 3, swap=self.swap, splits=splits, fields=self.fields))
        own = list(dict.fromkeys(filter(self.is_legal, found)))[:10]
        if self.plain is None:
            return own
        return [*own[:5], *self.plain.seeds[:5]] if self.tokens <= 128 else [*self.plain.seeds, *own[:2]]

    def neighbours(self, s: ProductSchedule) -> list[ProductSchedule]:
        if self.plain and s.fields == 1:
            return self.plain.neighbours(s)
        near = [
            replace(s, stages=s.stages + 1),
            replace(s, stages=s.stages - 1),
            replace(s, tma=not s.tma),
            replace(s, splits=s.splits * 2),
            replace(s, splits=s.splits // 2),
            replace(s, n=s.n // 2),
        ]
        return list(filter(self.is_legal, near))
