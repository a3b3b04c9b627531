"""Redoing the rare tiles whose fast arithmetic failed.

As a kernel of its own, the slow path costs the fast one no registers, and does not stop its pipelining.
"""

import contextlib
import math
from collections.abc import Iterator

import torch

from burnish.compiler.emit.emitter import Emitter
from burnish.compiler.emit.tiles import Tile
from burnish.compiler.ir.expr import Expr, Tensor, op
from burnish.compiler.tiling import power_of_two
from burnish.device.cards import Card
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta


def fails(peak: Expr, floor: Expr | None) -> Expr:
    """The largest of some scaled results must be finite; and zero, or above the floor."""
    infinite = op("not", op("lt", peak, math.inf))
    return infinite if floor is None else infinite | (op("gt", peak, 0.0) & op("lt", peak, floor))


def flags_for(tiles: int, names: Names) -> Tensor:
    return Tensor(names.fresh("failed"), Meta.dense((tiles,), torch.int8))


def report(e: Emitter, flags: Tensor, tile: Tile, failures: Tile) -> None:
    """The tile has failed if any of `failures` is one."""
    e.effect("tl.store({} + {}, {})", e.parameter(flags), tile, e.collapse(failures, failures.dims, "max", torch.int32))
    e.kernel.writes.append(flags)


@contextlib.contextmanager
def each_failed_tile(e: Emitter, flags: Tensor, card: Card) -> Iterator[Tile]:
    (count,), pointer = flags.shape, e.parameter(flags)
    share = math.ceil(count / (2 * card.processors))
    e.kernel.programs = math.ceil(count / share)
    e.kernel.summary = "Redoes in fp32 the rare tiles with an infinity, a NaN or a range too wide for fp16."
    first = e.define("tl.program_id(0) * {}", share, name="first")
    end = e.define("tl.minimum({} + {}, {})", first, share, count, name="end")
    own = e.define("{} + tl.arange(0, {})", first, power_of_two(share), name="tiles")
    with (
        e.block("tl.max(tl.load({0} + {1}, {1} < {2}, 0)) > 0", pointer, own, end),
        e.block("range({}, {})", first, end, variable="tile") as tile,
        e.block("tl.load({} + {}) > 0", pointer, tile),
    ):
        yield e.define("{}", tile, here=True)
