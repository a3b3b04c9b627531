"""Evaluating expressions of the index IR on tiles, once a skeleton has said where each axis runs."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from burnish.compiler.emit import maths
from burnish.compiler.emit.builder import Builder, literal
from burnish.compiler.emit.tiles import Kernel, Tile
from burnish.compiler.ir.expr import (
    FLOAT,
    ROUNDINGS,
    Const,
    Expr,
    Held,
    Load,
    Op,
    Position,
    Reduce,
    Scan,
    in_bounds,
    plain_load,
)
from burnish.compiler.ir.index import Atom, Axis, Digit, Index, Lookup
from burnish.compiler.ir.reductions import COMBINERS, identity, in_simple_kinds
from burnish.problem.sizes import varies

INT32_LIMIT = 2**31 - 2**20
"""With room for the masked end of a last block."""


@dataclass(frozen=True)
class Binding:
    """Where an axis stands: at one position, or across a block along one dimension of the tile."""

    position: Tile
    mask: Tile | None = None
    size: Tile | None = None
    whole: bool = False  # whether the block covers the axis


class Emitter(Builder):
    def __init__(self, kernel: Kernel, rank: int) -> None:
        super().__init__(kernel)
        self.rank = rank
        self.bindings: dict[Axis, Binding] = {}
        self.sizes: dict[int, Tile] = {}  # of the tile's dimensions
        self.patch: frozenset[int] = frozenset()  # dimensions that a reduction may take as one
        self.read_once: frozenset[Axis] | None = None  # a load along all of these need not stay in the cache

    def bind(self, axis: Axis, position: Tile) -> None:
        self.bindings[axis] = Binding(position)

    def forget(self, axis: Axis) -> None:
        """Drop the values that depend on it, before it is bound anew."""
        self.known = [
            {key: tile for key, tile in known.items() if axis not in getattr(key, "axes", ())} for known in self.known
        ]

    def bind_digits(self, number: Tile, axes: Sequence[Axis], inner: int = 1) -> None:
        """Bind the axes to the digits of `number // inner`, the fastest first."""
        for axis in axes:
            if axis.extent > 1:
                form, operands = ("{} // {} % {}", (inner, axis.extent)) if inner > 1 else ("{} % {}", (axis.extent,))
                self.bind(axis, self.define(form, number, *operands, name=axis.name))
                inner *= axis.extent

    @contextlib.contextmanager
    def each_tile(self, count: int, options: str = "") -> Iterator[Tile]:
        """The number of this program's tile; or, if there are fewer programs than tiles, a loop over its share."""
        first = self.define("tl.program_id(0)", name="tile")
        if self.kernel.programs == count:
            yield first
            return
        with self.block(
            f"tl.range({{}}, {{}}, {{}}{options})", first, count, self.kernel.programs, variable="tile"
        ) as tile:
            yield tile

    def bind_block(self, axis: Axis, dim: int, size: Tile, start: Tile | None, masked: bool) -> None:
        """Run `axis` from `start`. With none, the block is the whole axis."""
        expand = "" if self.rank == 1 else f"[{', '.join(':' if d == dim else 'None' for d in range(self.rank))}]"
        form, operands = f"tl.arange(0, {{}}){expand}", [size]
        if start is not None and start.hint != "0":
            form, operands = f"{{}} + {form}", [start, size]
        position = self.define(form, *operands, name=axis.name, dims=frozenset([dim]))
        mask = self.define("{} < {}", position, axis.extent, name=f"{axis.name}_mask") if masked else None
        self.bindings[axis], self.sizes[dim] = Binding(position, mask, size, start is None), size

    def block_start(self, number: Tile, size: Tile | int, extent: int, name: str | None = None) -> Tile:
        return self.define("{} * {}", self._widened(number) if extent > INT32_LIMIT else number, size, name=name)

    def reframe(self, rank: int) -> None:
        """Go on with tiles of another rank. Only scalars carry over."""
        self.rank, self.patch = rank, frozenset()
        self.known = [{key: tile for key, tile in known.items() if not tile.dims} for known in self.known]

    def hold(self, tile: Tile, dtype: torch.dtype, axes: frozenset[Axis]) -> Expr:
        """Let expressions refer to a tile."""
        held = Held(tile, dtype, axes)
        self.remember(held, tile)
        return held

    def mask(self, axes: frozenset[Axis]) -> Tile | None:
        masks = [self.bindings[axis].mask for axis in sorted(axes, key=lambda axis: (axis.name, axis.extent))]
        return self._all([mask for mask in masks if mask is not None])

    def _all(self, masks: list[Tile]) -> Tile | None:
        distinct = dict.fromkeys(masks)
        return functools.reduce(lambda a, b: self.define("{} & {}", a, b, hint="mask"), distinct) if masks else None

    def index(self, index: Index) -> Tile:
        if not index.terms:
            return literal(index.constant)
        wide = abs(index.constant) + sum(abs(scale) * atom.bounds[1] for atom, scale in index.terms) > INT32_LIMIT
        terms = [(self._widened(self._atom(atom)) if wide else self._atom(atom), scale) for atom, scale in index.terms]
        terms.sort(key=lambda term: (term[0].depth, len(term[0].dims), -abs(term[1]), term[1], term[0].hint))
        total = None
        for tile, scale in terms:
            factor = scale if total is None else abs(scale)
            term = tile if factor == 1 else self.define("{} * {}", tile, factor, hint="offset")
            total = term if total is None else self.define(f"{{}} {'+-'[scale < 0]} {{}}", total, term, hint="offset")
        assert total is not None
        sign = "+-"[index.constant < 0]
        return self.define(f"{{}} {sign} {{}}", total, abs(index.constant), hint="offset") if index.constant else total

    def _widened(self, tile: Tile) -> Tile:
        return tile if tile.wide else self.define("tl.cast({}, tl.int64)", tile, hint=tile.hint, wide=True)

    def _atom(self, atom: Atom) -> Tile:
        if isinstance(atom, Axis):
            return self.bindings[atom].position
        if isinstance(atom, Digit):
            tile = self.index(atom.base)
            odd = any(varies(n) or n & (n - 1) for n in (atom.divisor, atom.modulus or 1))
            if tile.dims and atom.base.within(2**16) and odd:
                tile = self.define("unbounded({})", tile, hint=tile.hint)
            tile = self.define("{} // {}", tile, atom.divisor, hint="index") if atom.divisor > 1 else tile
            return self.define("{} % {}", tile, atom.modulus, hint="index") if atom.modulus else tile
        return self.recall(atom) or self.remember(atom, self._lookup(atom))

    def _lookup(self, lookup: Lookup) -> Tile:
        given = self.tile(lookup.value)
        if not lookup.checked:
            return given
        index = self.define("tl.where({0} < 0, {0} + {1}, {0})", given, lookup.extent, name="index")
        valid = self.define("({0} >= 0) & ({0} < {1})", index, lookup.extent, hint="valid")
        if (mask := self.mask(lookup.axes)) is not None:
            valid = self.define("{} | ~{}", valid, mask, hint="valid")
        self.effect('tl.device_assert({}, "index out of range")', valid)
        self.kernel.options |= {"debug": True, "sanitize_overflow": False}  # or Triton would drop the assertion
        if lookup.extent > INT32_LIMIT:
            return self.define("{}.to(tl.int64)", index, hint="index", wide=True)
        return self.define("{}.to(tl.int32)", index, hint="index", wide=False)

    def value(self, expr: Expr) -> Tile:
        """A tile, or a literal for a constant."""
        if isinstance(expr, Const):
            return self.tile(expr) if expr.dtype == torch.bool else literal(number(expr))
        return self.recall(expr) or self.remember(expr, self._compute(expr))

    def tile(self, expr: Expr) -> Tile:
        if isinstance(expr, Const):
            return self.define(f"tl.full((), {number(expr)}, {maths.triton_type(expr.dtype)})", hint="constant")
        return self.value(expr)

    def stored_as(self, expr: Expr, dtype: torch.dtype) -> Tile:
        """The value in a storage dtype, straight from memory if that is how it lies there."""
        if isinstance(expr, Op) and expr.name == ROUNDINGS.get(dtype):
            expr = expr.args[0]
        if (load := plain_load(expr)) is not None and load.tensor.meta.dtype == dtype and self.recall(load) is None:
            return self.load(load)
        tile = self.tile(expr)
        return (
            tile if dtype == expr.dtype else self.define(f"{{}}.to({maths.triton_type(dtype)})", tile, hint=tile.hint)
        )

    def _compute(self, expr: Expr) -> Tile:
        if (load := plain_load(expr)) is not None and self.recall(load) is None:
            return self.load(load, ".to(tl.float32)" * (load.tensor.meta.dtype != load.dtype))
        match expr:
            case Position():
                tile = self.index(expr.index)
                fits = tile.wide == (expr.dtype == torch.int64)
                return (
                    tile
                    if fits
                    else self.define(f"tl.cast({{}}, {maths.triton_type(expr.dtype)})", tile, hint="position")
                )
            case Op(args=(Load() as load,)) if expr.name == ROUNDINGS.get(load.tensor.meta.dtype):
                return self.value(load)
            case Op(name="div", args=(dividend, Const(value=divisor))) if 1e-30 < abs(divisor) < 1e30:
                return self.define("{} * (1 / {})", self.tile(dividend), literal(divisor), hint="y")  # as PyTorch does
            case Op(name="estimated"):
                return self.tile(expr.args[1])
            case Op(name="cast"):
                tile, dtype = self.tile(expr.args[0]), maths.triton_type(expr.dtype)
                return self.define(f"{{}}.to({dtype})" if tile.dims else f"tl.cast({{}}, {dtype})", tile, hint="cast")
            case Op():
                values = expr.args[1:] if expr.name == "where" else expr.args
                bare = expr.name in maths.TAKES_LITERALS and not all(isinstance(arg, Const) for arg in values)
                args = map(self.value if bare else self.tile, expr.args)
                return self.define(maths.FORMS[expr.name], *args, hint=_HINTS.get(expr.name, expr.name))
            case Reduce() if expr.kind in COMBINERS:
                return self._collapse(expr)
            case Reduce():
                whole = all(self.bindings[axis].whole for axis in expr.over)
                return self.tile(in_simple_kinds(expr, expr.extent if whole else None)[expr.part])
            case Scan():
                return self.scan_block(expr)
        raise AssertionError(f"{expr} has no value in this block")

    def address(self, load: Load) -> tuple[Tile, Tile | None]:
        pointer, guard = self.parameter(load.tensor), in_bounds(load)
        masks = [self.mask(load.offset.axes), None if isinstance(guard, Const) and guard.value else self.tile(guard)]
        if load.offset.terms or load.offset.constant:
            pointer = self.define("{} + {}", pointer, self.index(load.offset), hint="address")
        return pointer, self._all([mask for mask in masks if mask is not None])

    def load(self, load: Load, suffix: str = "", options: str = "") -> Tile:
        """Elements that are masked, or outside the tensor, read as zero."""
        (pointer, mask), zero = self.address(load), 0.0 if load.tensor.meta.dtype == torch.float8_e4m3fn else 0
        if self.read_once is not None and self.read_once <= load.axes and not load.children:
            options += ', eviction_policy="evict_first"'
        form, operands = (f"tl.load({{}}, {{}}, {zero}", (pointer, mask)) if mask else ("tl.load({}", (pointer,))
        return self.define(f"{form}{options}){suffix}", *operands, name=load.tensor.name, wide=False)

    def store(
        self,
        place: Load,
        value: Expr,
        merges: str | None = None,
        masks: Sequence[Tile] = (),
        repeats: frozenset[Axis] = frozenset(),
    ) -> None:
        """It is done at every position along the axes in `repeats`, even where the place stays the same."""
        tile = self.tile(value)  # the store rounds it to the tensor's dtype
        pointer, mask = self.address(place)
        for axis in sorted(repeats - place.axes, key=lambda axis: axis.name):
            pointer = self.define("{} + 0 * {}", pointer, self.bindings[axis].position, hint="address")
            masks = [*masks, *filter(None, [self.bindings[axis].mask])]
        mask = self._all([*masks, *([mask] if mask else [])])
        function, options = (maths.ATOMICS[merges], ', sem="relaxed"') if merges else ("tl.store", "")
        self.effect(f"{function}({{}}, {{}}{', {}' * bool(mask)}{options})", pointer, tile, *([mask] if mask else []))
        self.kernel.writes.append(place.tensor)

    def _across(self, value: Expr, axes: tuple[Axis, ...], kind: str) -> tuple[Tile, list[int]]:
        """The value across the axes' blocks, with the identity of `kind` in masked places; and those dimensions."""
        tile, fill = self.tile(value), literal(number(identity(kind, value.dtype)))
        dims: list[int] = []
        masks = []
        for binding in (self.bindings[axis] for axis in axes):
            dims += binding.position.dims
            if binding.mask or not binding.position.dims <= tile.dims:
                masks.append(binding.mask or self.define("{} >= 0", binding.position))
        if (mask := self._all(masks)) is not None:
            tile = self.define("tl.where({}, {}, {})", mask, tile, fill, hint=tile.hint)
        return tile, sorted(dims, reverse=True)

    def _collapse(self, reduce: Reduce) -> Tile:
        tile, dims = self._across(reduce.state[0], reduce.over, reduce.kind)
        return self.collapse(tile, dims, reduce.kind, reduce.dtype)

    def collapse(self, tile: Tile, dims: Iterable[int], kind: str, dtype: torch.dtype) -> Tile:
        function, name = (maths.COLLAPSES if dtype == FLOAT else maths.INTEGER_COLLAPSES)[kind], _HINTS[kind]
        dims = sorted(dims, key=lambda dim: (dim not in self.patch, -dim))
        if not dims:
            return tile
        if tile.dims <= set(dims):
            return self.define(f"{function}({{}}, {0 if self.rank == 1 else None})", tile, name=name, dims=frozenset())
        run = [dim for dim in dims if dim in self.patch]
        if len(run) > 1 and run[0] - run[-1] == len(run) - 1:  # one exchange between threads, not one for each
            sizes = [self.sizes[dim] if dim in tile.dims else literal(1) for dim in range(self.rank)]
            joined = literal(" * ".join(sizes[dim].hint for dim in run))
            sizes = [joined if dim == run[0] else literal(1) if dim in run else size for dim, size in enumerate(sizes)]
            form = f"{{}}.reshape({', '.join(['{}'] * self.rank)})"
            tile = self.define(form, tile, *sizes, hint=tile.hint, dims=tile.dims - set(run[1:]))
            dims = [dim for dim in dims if dim not in run[1:]]
        for dim in dims:
            tile = self.define(f"{function}({{}}, {dim}, keep_dims=True)", tile, name=name, dims=tile.dims - {dim})
        return tile

    def scan_block(self, scan: Scan) -> Tile:
        """The scan within the current block alone."""
        tile, (dim,) = self._across(scan.value, (scan.axis,), scan.kind)
        return self.define(maths.SCANS[scan.kind], tile, dim, name="sorted" if scan.kind == "sort" else "running")


_HINTS = {
    "sum": "total", "logsum": "total", "prod": "product", "max": "largest", "min": "smallest",
    "add": "y", "sub": "y", "mul": "y", "div": "y", "where": "y", "maximum": "y", "minimum": "y",
    "and": "both", "or": "either", "exp_of_difference": "weight",
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge"], "test"),
}  # fmt: skip


def number(constant: Const) -> str:
    value = constant.value
    if constant.dtype == FLOAT:
        single = torch.tensor(value, dtype=FLOAT).item()
        if not math.isfinite(single):
            return f'float("{single}")'
        return repr(value if abs(value) < 1e38 and single else single)
    return str(int(value))
