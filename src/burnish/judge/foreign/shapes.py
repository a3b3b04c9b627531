"""The example's inputs at other sizes and strides."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from burnish.errors import BurnishError
from burnish.problem.problem import Domain
from burnish.problem.submission import SizeRange

_GROWTH = 4
"""A declared range is followed to this many times the example's size, or further while tensors stay small."""
_SMALL = 2**22


@dataclass(frozen=True)
class Axis:
    """Dimensions of the inputs that change size together."""

    size: int
    places: tuple[tuple[int, int], ...]  # an input, and one of its dimensions


def groupings(inputs: Sequence[torch.Tensor], domains: Sequence[Domain]) -> Iterator[list[Axis]]:
    """For each size in the example, ways to vary it: everywhere at once, or else by position."""
    places: dict[int, list[tuple[int, int]]] = {}
    for place, tensor in enumerate(inputs):
        for dim, size in enumerate(tensor.shape):
            places.setdefault(size, []).append((place, dim))
    for size, members in places.items():
        if size > 1 and all(domains[place] != "fixed" for place, _ in members):
            by_position = [tuple(m for m in members if m[1] == dim) for dim in sorted({dim for _, dim in members})]
            yield [Axis(size, group) for group in dict.fromkeys([tuple(members), *by_position])]


def declared(
    ranges: Mapping[str, SizeRange], names: Sequence[str], inputs: Sequence[torch.Tensor]
) -> dict[tuple[int, int], SizeRange]:
    """The ranges by input and dimension. Raises unless the example lies within them."""
    found = {}
    for key, allowed in ranges.items():
        name, _, dim = key.rpartition(".")
        tensor = inputs[names.index(name)] if name in names else None
        if tensor is None or not dim.removeprefix("-").isdigit() or not -tensor.dim() <= int(dim) < tensor.dim():
            listed = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in zip(names, inputs))
            raise BurnishError(f"The declared size {key!r} is not INPUT.DIMENSION. The inputs are: {listed}.")
        if not allowed.holds(tensor.shape[int(dim)]):
            raise BurnishError(f"The problem's {key} is {tensor.shape[int(dim)]}, outside the declared range.")
        found[names.index(name), int(dim) % tensor.dim()] = allowed
    return found


def sizes_for(axis: Axis, allowed: SizeRange | None, elements: int, shrink: bool, rng: random.Random) -> list[int]:
    """An odd size a little larger and one smaller; or, for a declared range, one inside it and then both its ends."""
    if allowed is None:
        larger = (axis.size + rng.randint(1, max(2, min(axis.size // 8, 30)))) | 1
        return [larger, (rng.randint(axis.size // 2, axis.size - 1) - 1) | 1 if shrink and axis.size > 3 else larger]
    step, reach = allowed.multiple_of, axis.size * max(_GROWTH, min(_SMALL // max(elements, 1), 64))
    low = -(-(allowed.min if shrink else axis.size) // step)
    high = min(allowed.max or 2 * axis.size, reach) // step
    return [step * size for size in (min(rng.randint(low, min(high, 2 * axis.size // step)) | 1, high), low, high)]


def resized(inputs: Sequence[torch.Tensor], sizes: Mapping[Axis, int]) -> list[torch.Tensor]:
    """Cut or repeated along each axis, which keeps their values valid. Dimensions stay in their order in memory."""
    result = list(inputs)
    for axis, size in sizes.items():
        for place, dim in axis.places:
            tensor = result[place]
            order = sorted(range(tensor.dim()), key=lambda d: -inputs[place].stride()[d])
            values = tensor.index_select(dim, torch.arange(size, device=tensor.device) % axis.size)
            result[place] = values.permute(order).contiguous().permute([order.index(d) for d in range(tensor.dim())])
    return result


def strided(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, with the last two dimensions exchanged in memory and a gap after each row."""
    if tensor.layout != torch.strided or tensor.dim() == 0:
        return tensor
    if tensor.dim() == 1:
        return tensor.new_empty(len(tensor), 2)[:, 0].copy_(tensor)
    *outer, rows, columns = tensor.shape
    return tensor.new_empty(*outer, columns, rows + 8)[..., :rows].transpose(-1, -2).copy_(tensor)
