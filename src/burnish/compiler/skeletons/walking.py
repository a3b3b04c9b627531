"""A convolution that walks down its rows.

The weights stay on chip. Each row of the input is loaded once, and added to every result that it has a part in, so the
unfinished rows roll through the registers. A window that follows, such as a pool, keeps its earlier rows there too.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from burnish.compiler.emit.emitter import Binding
from burnish.compiler.emit.tiles import Tile
from burnish.compiler.followers import Follower
from burnish.compiler.fusion import Member
from burnish.compiler.ir.expr import FLOAT, Expr, Load, Op, find, rewrite
from burnish.compiler.ir.index import Axis, Index
from burnish.compiler.monotone import maxima_first
from burnish.compiler.skeletons.contraction import Contraction
from burnish.compiler.skeletons.partials import Deferred
from burnish.compiler.tiling import Strip


class Walk(Contraction):
    sums: list[Tile]  # the unfinished rows, the newest first

    def _swept(self) -> tuple[Strip, ...]:
        return super()._swept()[-2:-1]

    def _total(self) -> Tile:
        if self.exact:
            return super()._total()
        total, *sums = self.loop.rolled(self.sums)[::-1]
        self.sums = [self.emitter.define("settled({})", tile, hint="total") for tile in sums[::-1]]
        return total

    def _start_sums(self) -> None:
        """With all but the last of the input rows that the first result needs."""
        assert self.tiling.rolling is not None
        self.sums = []
        for _ in range(0 if self.exact else self.tiling.rolling.extent - 1):
            self.sums = self.loop.rolled(self.sums)

    def _rows(self, count: int, each: int) -> tuple[Tile, Tile]:
        """This program's first row, and the one after its last."""
        first = self.emitter.define("{} * {}", self.emitter.index(self.sweep.index), each, name="first_row")
        return first, self.emitter.define("tl.minimum({} + {}, {})", first, each, count, name="end_row")

    @contextlib.contextmanager
    def _down(self, first: Tile, end: Tile, kept: list[Tile]) -> Iterator[Tile]:
        """A loop that carries the sums, and whatever is in `kept`, from each row to the next."""
        e, count = self.emitter, len(self.sums)
        variables = [e.define("{}", tile, name="partial", here=True) for tile in self.sums]
        variables += [e.define("{}", tile, name="above", here=True) for tile in kept]
        with e.block("range({}, {})", first, end, variable="row") as row:
            self.sums, kept[:] = ([*map(e.current, part)] for part in (variables[:count], variables[count:]))
            yield row
            if variables:
                e.update(variables, [*self.sums, *kept])

    def _sweep_patches(self, stored: Sequence[Member], deferred: Deferred) -> Tile | None:
        e, (rows,), failures = self.emitter, self.patches, self._failures(False)
        first, end = self._rows(rows.tiles, self.schedule.sweep)
        e.bind(rows.tile, first)
        self._bind_tile()
        self._start_sums()
        with self._down(first, end, []) as row:
            e.forget(rows.axis)
            e.bind(rows.tile, row)
            self._bind_tile()
            self._gather(failures, self._results(stored, deferred, deferred.reductions))
        return failures and e.current(failures)


class FollowedWalk(Walk):
    """It stores only the follower's results. Neighbouring tiles overlap by what their windows share."""

    def __init__(self, follower: Follower, *arguments: Any) -> None:
        self.follower = follower
        super().__init__(*arguments)

    @functools.cached_property
    def windows(self) -> Strip:
        """The follower's columns."""
        across, block = self.follower.across, self.schedule.n
        tiles = math.ceil(across.axis.extent / ((block - across.span) // across.step + 1))
        return Strip(across.axis, block // (across.step & -across.step), math.ceil(across.axis.extent / tiles))

    @property
    def depth(self) -> int:
        """How many of the follower's rows a program takes."""
        return math.ceil(self.schedule.sweep / self.follower.down.step)

    def _grid(self) -> tuple[Axis, list[list[Axis]]]:
        _, (weights, pixels) = super()._grid()
        sweep = Axis("sweep", math.ceil(self.follower.down.axis.extent / self.depth))
        return sweep, [weights, [*pixels[:-1], self.windows.tile]]

    def _sweep_patches(self, stored: Sequence[Member], deferred: Deferred) -> Tile | None:
        e, follower, failures = self.emitter, self.follower, self._failures(True)
        down, shared = follower.down, follower.down.span - follower.down.step
        value = maxima_first(follower.value)
        self._bind_columns()
        first, end = self._rows(down.axis.extent, self.depth)
        top = down.axis.index * down.step + down.first
        e.bind(down.axis, first)
        self._bind_row(top, inside=False)
        self._start_sums()
        rows = [self._row(top + place, failures) for place in range(shared)]
        with self._down(first, end, rows) as row:
            e.bind(down.axis, row)
            rows += [self._row(top + place, failures) for place in range(shared, down.span)]
            e.store(follower.place, self._windowed(value, [e.hold(tile, FLOAT, frozenset()) for tile in rows]))
            del rows[: down.step]
        return failures and e.current(failures)

    def _pooled(self, tile: Tile) -> frozenset[int]:
        return tile.dims - {0}  # which spares each row a barrier

    def _bind_columns(self) -> None:
        e, across, windows = self.emitter, self.follower.across, self.windows
        *others, _, columns = self.tiling.strips
        for strip in others:
            self._bind(strip, self._first(strip))
        start = self.loop.starts[columns.axis] = e.index(windows.first * across.step + across.first)
        size = self._size(columns)
        position = e.define("tl.maximum({} + tl.arange(0, {})[None, :], 0)", start, size, dims=frozenset([1]))
        e.bindings[columns.axis] = Binding(position, e.define("{} < {}", position, columns.axis.extent), size)
        size, first = e.constant("BLOCK_WINDOWS", windows.block), e.index(windows.first)
        position = e.define("{} + tl.arange(0, {})[None, :]", first, size, name="window", dims=frozenset([1]))
        mask = e.define("{} < tl.minimum({} + {}, {})", position, first, windows.reach, across.axis.extent, name="mask")
        e.bindings[across.axis] = Binding(position, mask, size)

    def _bind_row(self, row: Index, inside: bool) -> None:
        """A padded window has rows outside the result. Only TMA can be trusted with those, and nothing uses them."""
        e, axis = self.emitter, self.patches[0].axis
        position = e.index(row)
        e.forget(axis)
        e.bind(axis, e.define("tl.minimum(tl.maximum({}, 0), {})", position, axis.extent - 1) if inside else position)

    def _row(self, row: Index, failures: Tile | None) -> Tile:
        """One row of the convolution's result."""
        e, group = self.emitter, self.group
        self._bind_row(row, inside=self.exact)
        total = self._total()
        self._bind_row(row, inside=True)
        e.patch = frozenset([1])
        e.remember(group.unscaled if self.exact else group.total, total)
        if failures:
            self._gather(failures, self._failure_of_estimate(total))
        (member,) = group.members.values()
        return e.tile(member.value)

    def _windowed(self, value: Expr, rows: Sequence[Expr]) -> Expr:
        """As much as can be is worked out on whole rows, since picking their columns moves values between threads."""
        e, taps, across = self.emitter, self.follower.taps, self.follower.across
        columns = {taps[load][1] for load in find(Load, value) if load in taps}
        if not columns:
            return value
        whole = rewrite(value, {}, lambda load: rows[taps[load][0]] if load in taps else load)
        if len(columns) == 1 and across.axis not in whole.axes and whole.dtype == FLOAT:
            picked = e.define("every_column({}, {}, {})", e.tile(whole), columns.pop(), across.step, hint="column")
            return e.hold(picked, FLOAT, value.axes)
        assert isinstance(value, Op)
        return Op(value.name, tuple(self._windowed(arg, rows) for arg in value.args), value.dtype)
