"""Finding which dimensions of a call's inputs vary, and over what range."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from burnish.errors import BurnishError
from burnish.problem.problem import Instance
from burnish.problem.sizes import PREFIX, Range, least, most, typical, varies
from burnish.runtime import binding, trees

Shapes = tuple[tuple[int, ...], ...]
Dims = Mapping[str, Mapping[int, Any] | Sequence[Any]]
"""By argument: a `torch.export.Dim` for some of its dimensions."""


def checked_range(name: str, low: int, high: int, example: int) -> Range:
    if not 1 <= low <= example <= high:
        raise BurnishError(f"{name} is {example} in the example, which must lie in its range of {low} to {high}.")
    return Range(PREFIX + re.sub(r"\W", "_", name, flags=re.ASCII), low, high, example)


def described(instance: Instance, dims: Dims | None, examples: Sequence[Any]) -> Instance:
    """With the sizes that `dims` names, or else with those that differ between its call and the `examples`."""
    if not isinstance(examples, (list, tuple)):
        raise BurnishError("examples takes a list of calls: each a tensor, a tuple of arguments or a dict of keywords.")
    names = binding.positional_names(instance.model)
    first = binding.by_name(names, instance.args, instance.kwargs)
    calls = [_inputs(first, names, example, number) for number, example in enumerate(examples, 2)]
    if dims is not None:
        shapes = from_dims(first, dims)
    else:
        owners = [name for name, value in first.items() for _ in trees.tensors_in(value)]
        shapes = _from_examples(owners, [instance.inputs, *calls])
    for number, inputs in enumerate(calls, 2):
        pairs = {pair for shape, tensor in zip(shapes, inputs) for pair in zip(shape, tensor.shape)}
        if len(dict(pairs)) < len(pairs) or not all(least(size) <= own <= most(size) for size, own in pairs):
            raise BurnishError(f"Example {number} has shapes that dynamic does not allow.")
    return replace(instance, shapes=shapes, examples=calls)


def _inputs(first: Mapping[str, Any], names: list[str], example: Any, number: int) -> list[torch.Tensor]:
    """The tensors of a further call, in the order of the first one's."""
    if isinstance(example, Mapping):
        arguments = dict(example)
    else:
        arguments = binding.by_name(names, tuple(example) if isinstance(example, (tuple, list)) else (example,), {})

    def form(call: Mapping[str, Any]) -> Any:
        return {name: trees.signature(own, ([x.dim()] for x in trees.tensors_in(own))) for name, own in call.items()}

    if form(arguments) != form(first):
        raise BurnishError(f"Example {number} differs from the first call in more than its tensors' sizes and values.")
    return trees.tensors_in([arguments[name] for name in first])


def from_dims(arguments: Mapping[str, Any], dims: Dims) -> Shapes:
    form = 'dynamic takes, for example, {"x": {0: torch.export.Dim("batch", max=64)}}'
    if not isinstance(dims, Mapping) or not all(isinstance(own, (Mapping, list, tuple)) for own in dims.values()):
        raise BurnishError(f"{form}.")
    for name in dims.keys() - arguments.keys():
        raise BurnishError(f"dynamic names {name!r}, but the inputs are: {', '.join(arguments)}.")
    ranges: dict[str, Range] = {}
    shapes = []
    for name, tensor in ((name, tensor) for name, value in arguments.items() for tensor in trees.tensors_in(value)):
        shape, own = list(tensor.shape), dims.get(name, {})
        for place, dim in own.items() if isinstance(own, Mapping) else enumerate(own):
            if dim is None:
                continue
            if type(dim) is not torch.export.Dim or not isinstance(dim.max, int):
                raise BurnishError(f"{form}. Each needs a name and a max, and none may be derived from another.")
            if place not in range(-len(shape), len(shape)):
                raise BurnishError(f"dynamic names dimension {place} of {name}, which has {len(shape)}.")
            found = checked_range(dim.__name__, max(dim.min, 1), dim.max, tensor.shape[place])
            if ranges.setdefault(found.name, found) != found:
                raise BurnishError(f"The dimensions that are named {dim.__name__} differ in their size or range.")
            shape[place] = found.size
        shapes.append(tuple(shape))
    return tuple(shapes)


def _from_examples(names: Sequence[str], calls: Sequence[Sequence[torch.Tensor]]) -> Shapes:
    """A dimension ranges over what the calls show of it. Those that are equal in every call are one size."""
    ranges: dict[tuple[int, ...], Range] = {}

    def size(name: str, seen: tuple[int, ...]) -> Any:
        return ranges.setdefault(seen, checked_range(name, min(seen), max(seen), seen[0])).size

    return tuple(
        tuple(size(f"{name}_{dim}", seen) if len(set(seen)) > 1 else seen[0] for dim, seen in enumerate(zip(*shapes)))
        for name, shapes in zip(names, zip(*([tensor.shape for tensor in call] for call in calls)))
    )


def with_constant(shapes: Shapes, first: Sequence[torch.Tensor], second: Sequence[torch.Tensor], own: Range) -> Shapes:
    """The `second` inputs were made with another value of the constant."""
    name = own.name.removeprefix(PREFIX)
    if [tensor.dim() for tensor in first] != [tensor.dim() for tensor in second]:
        raise BurnishError(f"--dynamic {name}: it changes the number of inputs, or of their dimensions.")
    pairs = [list(zip(one.shape, other.shape)) for one, other in zip(first, second)]
    changed = {pair for dims in pairs for pair in dims if pair[0] != pair[1]}
    if changed != {(own.example, another_value(own))}:
        problem = "a dimension changes with it, but is not equal to it" if changed else "no input's shape depends on it"
        raise BurnishError(f"--dynamic {name}: {problem}.")
    return tuple(
        tuple(own.size if pair in changed else size for size, pair in zip(shape, dims))
        for shape, dims in zip(shapes, pairs)
    )


def another_value(own: Range) -> int:
    return own.example + 1 if own.example < own.high else own.example - 1


def for_guards(shapes: Shapes) -> list[dict[str, Any]]:
    """Each size that varies, with the inputs and dimensions that have it."""
    found: dict[Any, dict[str, Any]] = {}
    for place, shape in enumerate(shapes):
        for dim, size in enumerate(shape):
            if varies(size):
                facts = {"low": least(size), "high": most(size), "example": typical(size), "places": []}
                found.setdefault(size, {"name": str(size).replace(PREFIX, ""), **facts})["places"].append([place, dim])
    return list(found.values())
