"""The window skeleton: depthwise convolutions, pools, and several steps of a stencil in one pass.

A thread owns a few neighbouring columns and walks down the rows. Whatever it needs of an earlier row, it kept in a
register when it first loaded or computed it. What it needs of a step's other columns comes from the threads beside it,
so the threads at each end of a warp only compute for their neighbours.
"""

import collections
import functools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish.compiler.emit import maths
from burnish.compiler.emit.builder import literal
from burnish.compiler.emit.emitter import Binding, Emitter
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.ir.expr import (
    FLOAT,
    Expr,
    Load,
    Op,
    Reduce,
    Tensor,
    find,
    in_bounds,
    op,
    rewrite,
    rewriter,
    walk,
    without_guards,
)
from burnish.compiler.ir.index import Axis, Index, unflatten
from burnish.compiler.ir.stages import Stage
from burnish.compiler.skeletons.partials import finishing, partial_tensors
from burnish.compiler.tiling import ALIGNMENT
from burnish.compiler.windows import WindowGroup, shift_of
from burnish.graph.graph import Names
from burnish.problem.tensors import Meta

WARP = 32
MIN_EARLY_LOADS = 5


@dataclass(frozen=True)
class WindowSchedule:
    columns: int  # for each thread
    rows: int  # for each program
    warps: int = 1
    stages: int = 1
    unroll: int = 1
    windows: int = 8  # the most that share a pass
    channels: int = 1  # for each thread, where they are innermost in memory


@dataclass(frozen=True)
class Margins:
    """What a program computes beyond its own part: rows before it, and threads on each side."""

    above: int = 0
    left: int = 0
    right: int = 0

    def __or__(self, other: "Margins") -> "Margins":
        return Margins(max(self.above, other.above), max(self.left, other.left), max(self.right, other.right))


class Walk:
    """One step down the rows: the values that a thread needs, and where each comes from."""

    def __init__(self, group: WindowGroup, stored: Sequence[Stage], schedule: WindowSchedule, margins: Margins) -> None:
        self.group, self.width, self.margins = group, schedule.columns, margins
        self.shape = tuple(map(max, zip(*(stage.target.shape for stage in stored))))
        height = 1 if group.row is None else self.shape[group.row]
        self.blocks = math.ceil(height / schedule.rows)
        self.row = Axis("row", max(height + margins.above, 2))
        self.strip = Axis(
            "strip", max(math.ceil(self.shape[group.column] / self.width) + margins.left + margins.right, 2)
        )
        self.axes = [
            {group.row: self.row, group.column: self.strip}.get(dim) or Axis(f"i{dim}", size)
            for dim, size in enumerate(self.shape)
        ]
        self.planes = {tensor: Tensor(tensor.name, tensor.meta) for tensor in group.targets}  # members, without edges
        self.carried: dict[Expr, Expr] = {}  # what each was in the step before
        self.borrowed: dict[Expr, tuple[Expr, int]] = {}  # a thread's own value, and how far along that thread is
        self.computed: dict[Expr, Expr] = {}
        self.results = {stage: [self._member(stage.target, 0, u) for u in range(self.width)] for stage in stored}
        roots: list[Expr] = [value for values in self.results.values() for value in values]
        for stage in reversed(group.stages):
            self._supply(stage, [*roots, *self.computed.values(), *self.carried.values()])
        self._carry(set(walk([*roots, *self.computed.values(), *self.carried.values()])))
        self.order: dict[Expr, Margins] = {}  # everything that is needed, sources first
        self.needs = Margins()
        for root in roots:
            self.needs |= self._visit(root)

    def at(self, down: int, across: Index | int) -> list[Index]:
        """The indices of the place this far from the thread's first."""
        moved = {
            self.row: self.row.index + (down - self.margins.above),
            self.strip: (self.strip.index - self.margins.left) * self.width + across,
        }
        return [moved.get(axis, axis.index) for axis in self.axes]

    def _member(self, tensor: Tensor, down: int, across: int) -> Load:
        return self.planes[tensor][self.at(down, across)]

    def _offsets(self, load: Load) -> tuple[int, int]:
        distances = [(index - own).constant for index, own in zip(load.indices, self.at(0, 0))]
        return 0 if self.group.row is None else distances[self.group.row], distances[self.group.column]

    def _supply(self, stage: Stage, readers: Sequence[Expr]) -> None:
        """Each of the thread's own columns is computed at the lowest row that is wanted of it."""
        rows = collections.defaultdict(list)
        for load in find(Load, *readers):
            if load.tensor is self.planes[stage.target]:
                down, across = self._offsets(load)
                rows[across % self.width].append(down)
                if across // self.width:
                    self.borrowed[load] = self._member(stage.target, down, across % self.width), across // self.width
        for across, wanted in rows.items():
            for down in range(min(wanted), max(wanted)):
                self.carried[self._member(stage.target, down, across)] = self._member(stage.target, down + 1, across)
            self.computed[self._member(stage.target, max(wanted), across)] = self._value(stage, max(wanted), across)

    def _value(self, stage: Stage, down: int, across: int) -> Expr:
        at = self.at(down, across)

        def unwrapped(node: Any) -> Expr:
            if node.tensor not in self.planes:
                return node
            shifts = map(shift_of, node.indices, stage.axes, node.tensor.shape)
            return self.planes[node.tensor][[index + shift.distance for index, shift in zip(at, shifts)]]  # type: ignore[union-attr]

        value = rewrite(without_guards(stage.value, self.planes), {}, unwrapped)
        own = (
            index % axis.extent if dim in self.group.wrapped else index
            for dim, (index, axis) in enumerate(zip(at, stage.axes))
        )
        value = rewrite(value, dict(zip(stage.axes, own)))
        self._start_early(value)
        return value

    def _start_early(self, value: Expr) -> None:
        """A long sum takes each row's terms as that row arrives, so a thread keeps partial sums in place of rows."""
        below, newest = rewriter({self.row: self.row.index + 1}), dict[Tensor, int]()

        @functools.cache
        def rows(node: Expr) -> frozenset[tuple[Tensor, Index]]:
            own = [(node.tensor, i) for i in node.indices if self.row in i.axes] if isinstance(node, Load) else []
            return frozenset(own).union(*map(rows, node.children))

        def is_early(tensor: Tensor, index: Index) -> bool:
            step = dict(index.terms).get(self.row, 0)
            return step > 0 and index.constant + step <= newest[tensor]

        for tensor, index in rows(value):
            newest[tensor] = max(newest.get(tensor, index.constant), index.constant)
        waiting, seen = [value], set()
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            long = isinstance(node, Op) and node.name == "add" and len(find(Load, node)) >= MIN_EARLY_LOADS
            if long and rows(node) and all(is_early(*row) for row in rows(node)):
                self.carried[node] = below(node)
            waiting += [self.carried[node]] if node in self.carried else node.children

    def _carry(self, values: set[Expr]) -> None:
        below, from_memory = rewriter({self.row: self.row.index + 1}), set[Expr]()
        for node in walk(values):
            if isinstance(node, Load) or from_memory.intersection(node.children):
                from_memory.add(node)
                varies = self.row in node.axes and len(node.axes) > 1 and node.dtype != torch.bool
                if varies and node not in self.computed and below(node) in values:
                    self.carried.setdefault(node, below(node))

    def _visit(self, node: Expr) -> Margins:
        if node in self.order:
            return self.order[node]
        if node in self.carried:
            inner = self._visit(self.carried[node])
            needs = Margins(inner.above + 1, inner.left, inner.right)
        elif node in self.borrowed:
            own, along = self.borrowed[node]
            inner = self._visit(own)
            needs = Margins(inner.above, inner.left - along, inner.right + along)
        else:
            sources = [
                self._visit(source) for source in ([self.computed[node]] if node in self.computed else node.children)
            ]
            needs = sources[0] if sources else Margins()
            for other in sources:
                needs |= other
        self.order[node] = needs
        return needs


def planned(group: WindowGroup, needed: Container[Tensor], schedule: WindowSchedule) -> Walk:
    stored = [stage for stage in group.stages if stage.target in needed]
    found = Walk(group, stored, schedule, Margins())
    while found.margins | found.needs != found.margins:
        found = Walk(group, stored, schedule, found.margins | found.needs)
    return found


def lower(
    walk: Walk, sums: Sequence[Stage], schedule: WindowSchedule, name: str, names: Names
) -> tuple[Kernel, list[Stage]]:
    """Each thread also adds up its own terms of the `sums`, which the returned stages finish."""
    results = ", ".join(stage.target.name for stage in walk.results)
    kernel = Kernel(name, f"Computes {results}, keeping earlier rows in registers.", 0)
    e, margins = Emitter(kernel, 2), walk.margins
    block, keep = _bind_threads(e, walk, schedule)

    def variable(start: int, dtype: torch.dtype, name: str) -> Tile:
        form = f"tl.full(({{}}, {schedule.channels}), {start}, {maths.triton_type(dtype)})"
        return e.define(form, e.sizes[0], name=name, dims=frozenset(range(1 + (schedule.channels > 1))), here=True)

    carried = [node for node in walk.order if node in walk.carried]
    # No two may start as one value: Triton 3.6 would then fail to pass values from one to the other.
    variables = {node: variable(start, node.dtype, "kept") for start, node in enumerate(carried, bool(sums))}
    totals = {stage: variable(0, FLOAT, "total") for stage in sums}
    first = e.define("{} * {}", block, schedule.rows, name="first_row") if walk.blocks > 1 else literal(0)
    end = e.define("tl.minimum({} + {}, {})", first, schedule.rows + margins.above, walk.row.extent, name="end_row")
    loop = f"tl.range({{}}, {{}}, num_stages={schedule.stages}, loop_unroll_factor={schedule.unroll})"
    with e.block(loop, first, end if walk.group.row is not None else 1, variable="row") as row:
        e.bind(walk.row, row)
        for node, kept in variables.items():
            e.remember(node, e.current(kept))
        loads = (node for node in walk.order if isinstance(node, Load) and node not in variables)
        if schedule.channels == 1:
            _load_together(e, [load for load in loads if load.tensor not in walk.planes.values()], walk)
        for node in walk.order:
            if node in walk.computed:
                e.remember(node, _on_every_thread(e, e.tile(walk.computed[node]), schedule.channels))
            elif node in walk.borrowed and node not in variables:
                own, along = walk.borrowed[node]
                e.remember(node, e.define(f"from_thread({{}}, {along})", e.tile(own), name="beside"))
        warm = e.define("{} >= {} + {}", row, first, margins.above, name="warm") if margins.above else None
        for stage, values in walk.results.items():
            _store(e, walk, stage.target, values, [mask for mask in (keep, warm) if mask])
        for stage, total in totals.items():
            added = e.define("{} + {}", e.current(total), e.tile(_terms(walk, stage)), hint="total")
            e.update([total], [e.define("tl.where({}, {}, {})", warm, added, e.current(total)) if warm else added])
        # Oldest first, so that each is read before it is overwritten.
        latest = {node: _on_every_thread(e, e.tile(walk.carried[node]), schedule.channels) for node in variables}
        for node in sorted(variables, key=lambda node: -walk.order[node].above):
            e.update([variables[node]], [latest[node]])
    return kernel, [_store_part(e, walk, stage, total, block, names) for stage, total in totals.items()]


def _terms(walk: Walk, stage: Stage) -> Expr:
    """What a sum takes from the thread's columns of one row."""
    assert isinstance(stage.reduction, Reduce)
    (load,), terms = stage.loads, []
    for across, value in enumerate(walk.results[walk.group.targets[load.tensor]]):
        term = rewrite(stage.reduction.state[0], {}, lambda _, value=value: value)  # type: ignore[misc]
        terms.append(op("where", in_bounds(load.tensor[walk.at(0, across)]), term, 0.0))
    return functools.reduce(Expr.__add__, terms)


def _store_part(e: Emitter, walk: Walk, stage: Stage, total: Tile, block: Tile, names: Names) -> Stage:
    assert isinstance(stage.reduction, Reduce)
    rows = Axis("block", walk.blocks)
    part = Axis("part", rows.extent * walk.strip.extent)
    (tensor,) = partial_tensors(stage.target.name, stage.reduction, stage.target.shape, part.extent, names)
    own = {index.atom: axis.index for index, axis in zip(stage.loads[0].indices, walk.axes)}
    at = [*(own.get(axis, axis.index) for axis in stage.axes), rows.index * walk.strip.extent + walk.strip.index]
    e.bind(rows, block)
    e.store(tensor[at], e.hold(e.current(total), FLOAT, tensor[at].axes))
    return finishing(stage, "sum", [tensor], part)


def _bind_threads(e: Emitter, walk: Walk, schedule: WindowSchedule) -> tuple[Tile, Tile | None]:
    """Threads run along everything but the rows, in the order of memory. Returns the program's block of rows, and
    which threads store."""
    left, right, strides = walk.margins.left, walk.margins.right, walk.group.stages[0].target.meta.strides
    axes = [
        walk.axes[dim] for dim in sorted(range(len(strides)), key=lambda dim: -strides[dim]) if dim != walk.group.row
    ]
    inner = next((axis for axis in reversed(axes) if axis.extent > 1 < schedule.channels), None)
    extents = [axis.extent // (schedule.channels if axis is inner else 1) for axis in axes]
    thread = Axis("thread", math.prod(extents))
    threads = WARP * (1 if left + right else schedule.warps)
    programs = math.ceil((thread.extent - left - right) / (threads - left - right))
    e.kernel.programs, e.kernel.options["num_warps"] = programs * walk.blocks, threads // WARP
    program = e.define("tl.program_id(0)", hint="program")
    start = e.block_start(e.define("{} % {}", program, programs), threads - left - right, thread.extent)
    e.bind_block(thread, 0, e.constant("THREADS", threads), start, True)
    for axis, index in zip(axes, unflatten(thread.index, extents)):
        index = index * schedule.channels + _columns(e, schedule.channels).index if axis is inner else index
        if index.terms:
            e.bindings[axis] = Binding(e.define("{}", e.index(index), name=axis.name), e.bindings[thread].mask)
    lane = e.define("tl.arange(0, {})[:, None]", e.sizes[0], name="lane", dims=frozenset([0]))
    keep = e.define("({0} >= {1}) & ({0} < {2})", lane, left, WARP - right, name="keep") if left + right else None
    return e.define("{} // {}", program, programs), keep


def _on_every_thread(e: Emitter, tile: Tile, channels: int) -> Tile:
    dims = frozenset(range(1 + (channels > 1)))
    return tile if dims <= tile.dims else e.define("tl.broadcast_to({}, {}, {})", tile, e.sizes[0], channels, dims=dims)


def _columns(e: Emitter, count: int) -> Axis:
    axis = Axis("column", count)
    e.bind_block(axis, 1, literal(count), None, False)
    return axis


def _load_together(e: Emitter, loads: Sequence[Load], walk: Walk) -> None:
    """Elements of one aligned run in memory come in one instruction."""
    runs: dict[tuple[Load, int, int], dict[int, Load]] = collections.defaultdict(dict)
    for load in loads:
        meta: Meta = load.tensor.meta
        dim = next(
            (d for d, index in enumerate(load.indices) if meta.strides[d] == 1 and walk.strip in index.axes), None
        )
        if dim is not None and not load.children:
            steps = (*(scale for _, scale in load.offset.terms), *(s for s in meta.strides if s > 1), meta.shape[dim])
            size = math.gcd(ALIGNMENT // meta.dtype.itemsize, 8, *steps, *(s for _, s in load.indices[dim].terms))
            place = load.indices[dim].constant % size
            runs[_moved(load, dim, -place), dim, size][place] = load
    for (first, dim, size), wanted in runs.items():
        if len(wanted) > 1:
            tile = e.value(_moved(first, dim, _columns(e, size).index))
            columns = e.define("split_columns({})", tile, name=f"{first.tensor.name}_columns", dims=frozenset([0]))
            for place, load in wanted.items():
                e.remember(load, e.define("{}", e.define(f"{{}}[{place}]", columns), hint=load.tensor.name))


def _moved(load: Load, dim: int, by: Index | int) -> Load:
    return load.tensor[[index + by if place == dim else index for place, index in enumerate(load.indices)]]


def _store(e: Emitter, walk: Walk, target: Tensor, values: Sequence[Expr], masks: list[Tile]) -> None:
    if len(values) == 1 or target.meta.strides[walk.group.column] != 1:
        for across, value in enumerate(values):
            e.store(target[walk.at(0, across)], value, masks=masks)
        return
    column, form = _columns(e, len(values)), f"join_columns(({', '.join(['{}'] * len(values))}))"
    joined = e.define(form, *map(e.tile, values), name=target.name, dims=frozenset([0, 1]))
    e.store(target[walk.at(0, column.index)], e.hold(joined, values[0].dtype, values[0].axes | {column}), masks=masks)
