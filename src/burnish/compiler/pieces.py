"""Holding an axis as two pieces, such as 64 and 32, where one block would be padded from 96 to 128."""

from collections.abc import Sequence
from dataclasses import replace

from burnish.compiler.fusion import Member
from burnish.compiler.ir.expr import Expr, Reduce, rewrite, rewriter
from burnish.compiler.ir.index import Axis
from burnish.compiler.ir.reductions import merged
from burnish.compiler.tiling import power_of_two
from burnish.problem.sizes import varies

MIN_PIECE = 32
"""For the larger one."""


def is_padded(axis: Axis) -> bool:
    """By a quarter of its block, or more."""
    block = power_of_two(axis.extent)
    return not varies(axis.extent) and block >= 2 * MIN_PIECE and block // 2 + 1 < axis.extent <= block * 3 // 4


def in_pieces(members: Sequence[Member], axis: Axis) -> tuple[list[Member], list[Axis]]:
    """A member that runs along the axis becomes two, and a reduction over it merges two."""
    half = power_of_two(axis.extent) // 2
    first, second = Axis(axis.name, half), Axis(f"{axis.name}_rest", axis.extent - half)
    mappings = {axis: first.index}, {axis: second.index + half}

    def merging(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or node.over != (axis,):
            return node
        states = (tuple(rewrite(part, mapping) for part in node.state) for mapping in mappings)
        pieces = [Reduce(node.kind, (own,), state, 0).parts for own, state in zip((first, second), states)]
        return merged(node.kind, pieces)[node.part]

    whole, found = rewriter({}, merging), []
    for member in members:
        for mapping in mappings[: 1 + (axis in member.place.axes)]:
            place, value = rewrite(member.place, mapping), rewrite(whole(member.value), mapping)
            found.append(replace(member, place=place, value=value))  # type: ignore[arg-type]
    return found, [first, second]
