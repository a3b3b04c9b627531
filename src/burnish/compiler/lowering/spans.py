"""The geometry of a convolution, plain or transposed, in one form.

Along each dimension the outputs come in cells. Every cell reads the same taps, further along the input, and an output's
place in its cell is its phase. A plain convolution has one phase, and a transposed one as many as its stride. Cells may
also be joined into blocks, whose outputs then share one reading of the input. Where a phase does not use a tap of its
cell, the weight is a structural zero.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal

from burnish.compiler.ir.expr import Expr, inside
from burnish.compiler.ir.index import Index

Fold = Literal["none", "cell", "window"]
"""Which inputs along a dimension are packed side by side as channels: one; those between two cells; or all taps."""


@dataclass(frozen=True)
class Span:
    outputs: int
    kernel: int
    stride: int
    dilation: int
    padding: int
    transposed: bool
    block: int = 1
    fold: Fold = "none"

    @property
    def period(self) -> int:
        """Outputs in a cell."""
        return self.block * (self.stride if self.transposed else 1)

    @property
    def advance(self) -> int:
        """Inputs from one cell to the next."""
        return self.block * (1 if self.transposed else self.stride)

    @property
    def cells(self) -> int:
        return math.ceil(self.outputs / self.period)

    @functools.cached_property
    def _offsets(self) -> range:
        """Where the first cell's taps lie in the input."""
        pairs = [(phase, self.dilation * j - self.padding) for phase in range(self.period) for j in range(self.kernel)]
        if self.transposed:
            found = [(phase - reach) // self.stride for phase, reach in pairs if (phase - reach) % self.stride == 0]
        else:
            found = [phase * self.stride + reach for phase, reach in pairs]
        return range(min(found), max(found) + 1, math.gcd(*(offset - found[0] for offset in found)) or 1)

    @property
    def taps(self) -> int:
        return len(self._offsets)

    @property
    def gap(self) -> int:
        return self._offsets.step

    def position(self, cell: Index, tap: Index) -> Index:
        """In the input, which it may lie outside."""
        return cell * self.advance + tap * self.gap + self._offsets.start

    def source(self, phase: Index, tap: Index) -> tuple[Index, Expr]:
        """The element of the kernel that joins a tap to a phase, and whether there is one."""
        offset = tap * self.gap + self._offsets.start
        reach = (phase - offset * self.stride if self.transposed else offset - phase * self.stride) + self.padding
        return reach // self.dilation, inside(reach, (self.kernel - 1) * self.dilation + 1) & inside(
            reach % self.dilation, 1
        )

    @property
    def folded(self) -> int:
        """Taps in one row of the packed input."""
        return {"none": 1, "cell": self.advance, "window": self.taps}[self.fold]

    @property
    def row_taps(self) -> int:
        """Packed rows that a cell reads."""
        return math.ceil(self.taps / self.folded)

    @property
    def rolls(self) -> bool:
        """Whether a cell reads several packed rows, and the next cell all but the first of them."""
        return self.row_taps > 1 and self.advance == self.folded * self.gap

    @property
    def _row_step(self) -> int:
        return 1 if self.fold == "none" else self.advance

    @property
    def rows(self) -> int:
        return ((self.cells - 1) * self.advance + (self.row_taps - 1) * self.folded * self.gap) // self._row_step + 1

    def row(self, cell: Index, row_tap: Index) -> Index:
        return (cell * self.advance + row_tap * (self.folded * self.gap)) // self._row_step

    def packed_position(self, row: Index, part: Index) -> Index:
        return row * self._row_step + part * self.gap + self._offsets.start
