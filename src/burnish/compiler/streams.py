"""Gathering chains of contractions that one program can take a block of rows through, never storing the middle.

The group starts from the chain's last contraction. Its epilogue joins as usual, and the stages that it reads are pulled
in as nested reductions. Every value is then a tile of the rows by one other axis. Narrow axes are held whole and long
ones are streamed, so each dot needs one of its two axes to be narrow.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Self

from burnish.compiler.fusion import Group, Mapped, Member, grown, reduced_axes
from burnish.compiler.ir.expr import Expr, Load, Op, Reduce, Scan, Tensor, find, rewrite
from burnish.compiler.ir.index import Axis, flatten, unflatten
from burnish.compiler.ir.stages import Stage
from burnish.compiler.product import Product, as_product

MAX_NARROW = 512
"""The longest axis that can be held whole."""
LONG_ROWS = 128
"""An axis of this many rows gets tiles of its own, so that a mask can be read off their positions."""


class Unfit(Exception):
    """The value is no tile of the rows by one axis."""


def factors_of(reduce: Reduce, row: Axis) -> tuple[Expr, Expr] | None:
    """If it is a dot: the factor that has the rows, and the one that has the result's other axis."""
    (term,), (k,) = reduce.state[:1], reduce.over
    if reduce.kind != "sum" or not isinstance(term, Op) or term.name != "mul":
        return None
    left, right = sorted(term.args, key=lambda factor: row not in factor.axes)
    return (
        (left, right)
        if row in left.axes - right.axes and k in left.axes & right.axes and right.axes - left.axes
        else None
    )


def is_dot(reduce: Reduce, row: Axis, other: Axis) -> bool:
    factors = factors_of(reduce, row)
    return factors is not None and other not in factors[0].axes


class Puller:
    """Writes stages into the values that read them, where each then is a tile of the rows by one other axis."""

    def __init__(self, row: Axis, fixed: Sequence[Axis], producers: Mapping[Tensor, Stage], pairs: int = 0) -> None:
        """A program has one position along each `fixed` axis. A reduction that is no dot may take a value for each pair
        of places along two axes, if there are at most so many `pairs`."""
        self.pairs = pairs
        self.row, self.fixed, self.producers = row, {axis for axis in fixed if axis.extent > 1}, producers
        self.pool: dict[int, list[Axis]] = {}
        self.pulled: set[Stage] = set()
        self._visit = functools.cache(self._pulled_into)

    def axis(self, extent: int, taken: Container[Axis]) -> Axis:
        """Reductions of one length share an axis wherever they can, and so share what they reduce."""
        known = self.pool.setdefault(extent, [])
        if all(axis in taken for axis in known):
            known.append(Axis("n" if extent > MAX_NARROW else "d", extent))
        return next(axis for axis in known if axis not in taken)

    def pull(self, value: Expr, column: Axis) -> Expr:
        """Stages that do not fit are still loaded. Raises `Unfit` if the value itself does not."""
        value, stages = self._visit(value, column)
        self.pulled |= stages
        return value

    def _pulled_into(self, node: Expr, context: Axis) -> tuple[Expr, frozenset[Stage]]:
        others = node.axes - {self.row, *self.fixed}
        if isinstance(node, Load):
            try:
                return self._pulled_stage(node, others, context)
            except Unfit:
                return node, frozenset()
        if isinstance(node, Reduce) and others:
            if len(others) > 1:
                raise Unfit
            factors, (k,), (other,) = factors_of(node, self.row), node.over, others
            if factors and is_dot(node, self.row, other) and min(k.extent, other.extent) <= MAX_NARROW:
                left, stages = self._visit(factors[0], k)
                return Reduce("sum", (k,), (left * factors[1],), 0), stages
            if not self.pairs or k.extent * other.extent > self.pairs:
                raise Unfit
        if not isinstance(node, (Op, Reduce)):
            return node, frozenset()
        found = [self._visit(child, node.over[0] if isinstance(node, Reduce) else context) for child in node.children]
        children = tuple(child for child, _ in found)
        new = (
            Op(node.name, children, node.dtype)
            if isinstance(node, Op)
            else Reduce(node.kind, node.over, children, node.part)
        )
        return new, frozenset().union(*(stages for _, stages in found))

    def _pulled_stage(self, load: Load, others: frozenset[Axis], context: Axis) -> tuple[Expr, frozenset[Stage]]:
        stage = self.producers.get(load.tensor)
        if (
            not stage
            or self.row not in load.axes
            or len(others) > 1
            or load.children
            or isinstance(stage.reduction, Scan)
        ):
            raise Unfit
        if as_product(stage) and not self.fixed <= load.axes:  # programs would repeat each other's work
            raise Unfit
        mapping = dict(zip(stage.axes, load.indices))
        if isinstance(stage.reduction, Reduce):
            extent = stage.reduction.extent
            shares = context.extent == extent and not others and context is not self.row
            mapping[stage.reduction.over[0]] = (context if shares else self.axis(extent, others)).index
        value, stages = self._visit(rewrite(stage.value, mapping), context)
        return value, stages | {stage}


class StreamGroup(Group):
    def __init__(self, product: Product, rows: int) -> None:
        """`rows` is the length of the innermost of the axes that make up M."""
        super().__init__(frozenset())
        inner = rows if rows >= LONG_ROWS else product.m.extent
        self.row, outer = Axis("m", inner), Axis("outer", product.m.extent // inner)
        self.fixed = (product.batch, outer)  # one position in each program
        self.puller = Puller(self.row, self.fixed, {})
        self.column = self.puller.axis(product.n.extent, ())
        self.product, self.k = product, self.puller.axis(product.k.extent, self.column.axes)
        own = {product.m: outer.index * inner + self.row.index, product.n: self.column.index}
        self.at = [index.substituted(own) for index in product.at]
        self.members = {product.stage.target: self._product(product.stage)}
        m, n = product.positions[product.m], product.positions[product.n]
        self.positions = {**product.positions, outer: m // inner, self.row: m % inner, self.column: n}  # in that stage

    def _product(self, stage: Stage) -> Member:
        assert isinstance(stage.reduction, Reduce)
        value = rewrite(stage.value, {**dict(zip(stage.axes, self.at)), stage.reduction.over[0]: self.k.index})
        return Member(stage, stage.target[self.at], value)

    def with_sibling(self, stage: Stage) -> Self | None:
        if not are_siblings(self.product.stage, stage) or any(load.tensor in self.members for load in stage.loads):
            return None
        twin = copy.copy(self)
        twin.members = {**self.members, stage.target: self._product(stage)}
        return twin

    def spare_axis(self, extent: int) -> None:
        return None

    def is_unfinished(self, member: Member) -> bool:
        return False

    def fitting(self, stage: Stage, mapping: Mapped) -> "tuple[Self, Mapped] | None":
        along_columns = isinstance(stage.reduction, Reduce) and reduced_axes(stage, mapping) == {self.column}
        return (self, mapping) if stage.reduction is None or along_columns else None

    def _beside(self, stage: Stage) -> None:
        return None

    def pull(self, producers: Mapping[Tensor, Stage]) -> None:
        self.puller.producers = producers
        for tensor, member in self.members.items():
            self.members[tensor] = replace(member, value=self.puller.pull(member.value, self.column))

    def take_along(self, riders: Sequence[Stage]) -> None:
        """Stages with a result for each row, such as the log of a softmax's total. Raises `Unfit` unless the dots that
        they need are done in any case."""
        sides = [(at, size) for at, size in zip(self.at, self.product.stage.target.shape) if self.column not in at.axes]
        dots = self._dots(member.value for member in self.members.values())
        for stage in riders:
            if math.prod(size for _, size in sides) != stage.target.meta.numel:
                raise Unfit
            place = stage.target[unflatten(flatten(*zip(*sides)), stage.target.shape)]
            value = self.puller.pull(place, self.k)
            if not (own := self._dots([value])) or own - dots:
                raise Unfit
            self.members[stage.target] = Member(stage, place, value)
        if {load.tensor for load in self.loads} & {stage.target for stage in riders}:
            raise Unfit

    def _dots(self, values: Iterable[Expr]) -> set[Reduce]:
        return {reduce for reduce in find(Reduce, *values) if reduce.axes - {self.row, *self.fixed}}

    @property
    def has_siblings(self) -> bool:
        return sum(bool(as_product(member.stage)) for member in self.members.values()) > 1

    @property
    def loads(self) -> list[Load]:
        return find(Load, *(member.value for member in self.members.values()))


def are_siblings(first: Stage, second: Stage) -> bool:
    """Whether they are products of one shape that take the same rows."""
    one, other = as_product(first), as_product(second)
    if not one or not other or other.estimate or first.target.shape != second.target.shape:
        return False
    pairs = list(zip((other.batch, other.m, other.n, other.k), (one.batch, one.m, one.n, one.k)))
    mapping = {own: axis.index for own, axis in pairs}
    return (
        all(own.extent == axis.extent for own, axis in pairs)
        and one.dtype == other.dtype
        and tuple(index.substituted(mapping) for index in other.at) == one.at
        and rewrite(other.left, mapping) is one.left
    )


def stream_of(
    root: Stage, stages: Sequence[Stage], stored: Container[Tensor], pending: Collection[Tensor], epilogue: bool
) -> StreamGroup | None:
    """The group of `root` and its later siblings, if it spares the storing of a contraction or a pass over the rows.

    The `stored` tensors exist anyway, and later streams make the `pending` ones.
    """
    product, place = as_product(root), stages.index(root)
    if product is None or product.estimate or product.phases > 1 or any(are_siblings(s, root) for s in stages[:place]):
        return None
    groups, riders = [], _riders(product, stages[:place], stages[place + 1 :], stored)
    for oriented, rows in ((product, product.rows), (product.swapped(), product.pixels[-1].cells)):
        for taken in [riders] * bool(riders and oriented is product) + [[]]:
            group = StreamGroup(oriented, rows)
            group = grown(group, stages[place + 1 :], pending) if epilogue else group
            outside = [stage for stage in stages[place:] if stage.target not in group.members]
            with contextlib.suppress(Unfit):
                group.pull(_private(stages[:place], outside, stored, {stage.target for stage in taken}))
                group.take_along(taken)
                groups += [group] * (group.has_siblings or any(stage.reduction for stage in group.puller.pulled))
                break
    return max(groups, key=lambda group: sum(bool(as_product(stage)) for stage in group.puller.pulled), default=None)


def _riders(
    product: Product, earlier: Sequence[Stage], later: Sequence[Stage], stored: Container[Tensor]
) -> list[Stage]:
    """The stages that have a result for each of the product's rows, and that nothing before it waits for."""
    early, late = ({load.tensor for stage in stages for load in stage.loads} for stages in (earlier, later))
    following: set[Tensor] = set()  # from a product
    for stage in earlier:
        if as_product(stage) or any(load.tensor in following for load in stage.loads):
            following.add(stage.target)
    free, rows = following - early - {own.target for own in earlier if own.at}, product.batch.extent * product.m.extent
    wanted = (stage for stage in earlier if stage.target in stored or stage.target in late)
    return [stage for stage in wanted if stage.target in free and stage.target.meta.numel == rows]


def _private(
    earlier: Sequence[Stage], outside: Sequence[Stage], stored: Container[Tensor], riders: Container[Tensor]
) -> dict[Tensor, Stage]:
    """The stages that may be pulled in. Cheap ones may be worked out again, but no contraction is."""
    shared = {load.tensor for stage in outside for load in stage.loads}
    written = {stage.target for stage in (*earlier, *outside) if stage.at}
    found: dict[Tensor, Stage] = {}
    for stage in reversed(earlier):
        if stage.target in riders:
            found[stage.target] = stage
            continue
        if stage.target in stored or stage.target in shared or stage.target in written or stage.pinned:
            shared.update(load.tensor for load in stage.loads)
        repeats = stage.target in shared and as_product(stage)
        if not (stage.target in stored or stage.target in written or stage.pinned or repeats):
            found[stage.target] = stage
    return found
