"""Reshaping a tile of a product so that the epilogue sees the result's own axes."""

from collections.abc import Mapping

from burnish.compiler.emit.emitter import Binding, Emitter
from burnish.compiler.emit.tiles import Tile
from burnish.compiler.fusion import ProductGroup
from burnish.compiler.ir.index import Axis
from burnish.compiler.tiling import Edge, Strip


def unfolded(
    e: Emitter, group: ProductGroup, total: Tile, sizes: Mapping[Strip, Tile], starts: Mapping[Axis, Tile]
) -> Tile:
    """Each edge, and each short run that a reduction covers, gets a dimension. The emitter goes on at that rank."""
    tiling = group.tiling
    held = [strip for strip in tiling.strips if strip.block > 1]
    if len(held) == 2 and not group.cuts and all(len(edge.strips) == 1 for edge in tiling.edges):
        e.patch = frozenset([] if tiling.patch_side is None else [tiling.patch_side])
        return total
    wanted = [strip for edge in tiling.edges for strip in edge.strips if strip.block > 1]
    if wanted != held:
        order = ", ".join(str(held.index(strip)) for strip in wanted)
        total = e.define(
            f"{{}}.permute({order})",
            e.define(_reshape(len(held)), total, *(sizes[strip] for strip in held), name="apart"),
            name="woven",
        )
    runs = {edge: group.demands(edge)[1] for edge in tiling.edges}
    e.reframe(sum((edge.block > run) + (run > 1) for edge, run in runs.items()))
    shape: list[Tile] = []
    for edge, run in runs.items():
        outer, within = group.cuts.get(edge.axis, (edge.axis, None))
        before = len(shape)
        if edge.block > run:
            whole = sizes[edge.strips[0]] if len(edge.strips) == run == 1 else None
            shape.append(whole or e.constant(f"BLOCK_{outer.name.upper()}", edge.block // run))
        _bind(e, edge, outer, run, starts, shape[before:], before)
        if within:
            shape.append(e.constant("RUN", run))
            e.bind_block(within, len(shape) - 1, shape[-1], None, False)
        if tiling.patch_side is not None and edge.strips[0] in tiling.sides[tiling.patch_side]:
            e.patch |= frozenset(range(before, len(shape)))
    return e.define(_reshape(len(shape)), total, *shape, name="unfolded", dims=frozenset(range(len(shape))))


def _reshape(rank: int) -> str:
    return f"{{}}.reshape({', '.join(['{}'] * rank)})"


def _bind(
    e: Emitter, edge: Edge, axis: Axis, run: int, starts: Mapping[Axis, Tile], size: list[Tile], dim: int
) -> None:
    """`axis` counts the edge's runs. It has a `size` unless the tile holds just one."""
    cells, *rest = edge.strips
    period = rest[0].axis.extent if rest else 1
    start, masked = starts[cells.axis], cells.tiles * cells.block * period != edge.axis.extent
    if not edge.contiguous:
        (phases,), own = rest, Axis("within", edge.block)
        if size:
            e.bind_block(own, dim, size[0], None, False)
        cell, phase = e.index(own.index // phases.block), e.index(own.index % phases.block)
        position = e.define("({} + {}) * {} + {} + {}", start, cell, period, starts[phases.axis], phase, name=axis.name)
        mask = e.define("{} < {}", position, axis.extent, name=f"{axis.name}_mask")
        if phases.block > period:
            mask = e.define("{} & ({} < {})", mask, phase, period, name=f"{axis.name}_mask")
        e.bindings[axis] = Binding(position, mask, size[0] if size else None)
        return
    if period != run and cells.tiles > 1:
        start = (
            e.define("{} * {}", start, period // run) if period > run else e.define("{} // {}", start, run // period)
        )
    if size:
        e.bind_block(axis, dim, size[0], start, masked)
    else:
        e.bindings[axis] = Binding(start, e.define("{} < {}", start, axis.extent) if masked else None)
