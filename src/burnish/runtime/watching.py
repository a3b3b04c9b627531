"""Noticing, in microseconds, that a model or a call is not as it was."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import TensorGuards, dict_version

from . import binding
from .trees import MAX_DEPTH, is_array

MAX_REMEMBERED = 1024
_EXACT = frozenset([bool, int, str, torch.dtype, torch.device, type(None)])


class _Members:
    def __init__(self, containers: Iterable[Any]) -> None:
        self.views = [own.values() if isinstance(own, dict) else own for own in containers]
        self.held = self._now()

    def _now(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self.views))

    def are_the_same(self) -> bool:
        now = self._now()
        return len(now) == len(self.held) and all(map(operator.is_, now, self.held))


class _Live:
    """Values that are looked up anew each time."""

    def __init__(self, getter: Callable[[Any], Any], keys: Iterable[Any]) -> None:
        self.getter, self.keys = getter, list(keys)

    def __iter__(self) -> Iterator[Any]:
        return map(self.getter, self.keys)


def all_that_holds(model: nn.Module) -> list[Any]:
    """The containers whose contents can bear on what it computes."""
    found, cells, scopes = [], dict[int, Any](), dict[int, tuple[Any, set[str]]]()
    for _, module, outside in binding.modules_in(model):
        held = (value for name, value in vars(module).items() if name not in binding.INERT)
        found += [vars(module), *changeable([*held, *outside.values()])]
        cells |= {id(cell): cell for cell in outside.cells}
        for scope, name in outside.names:
            scopes.setdefault(id(scope), (vars(scope) if isinstance(scope, type) else scope, set()))[1].add(name)
    found += [_Live(scope.get, names) for scope, names in scopes.values()]
    return [*{id(own): own for own in found}.values(), _Live(operator.attrgetter("cell_contents"), cells.values())]


def changeable(values: Iterable[Any], depth: int = 0) -> Iterator[Any]:
    """The containers and arrays among them, and within them."""
    for value in values if depth <= MAX_DEPTH else ():
        if isinstance(value, (dict, list, set)) or is_array(value):
            yield value
        if isinstance(value, (dict, list, tuple)):
            yield from changeable(value.values() if isinstance(value, dict) else value, depth + 1)


class Watch:
    """Containers, and what they held. Most are empty, or are dicts that nothing has been stored in since."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self.arrays = [(own, own.tobytes()) for own in containers if is_array(own)]
        containers = [own for own in containers if not is_array(own)]
        self.empty = [own for own in containers if not own]
        self.dicts = [own for own in containers if own and type(own) is dict]
        self.versions = list(map(dict_version, self.dicts))
        self.in_dicts = _Members(self.dicts)
        self.in_others = _Members(own for own in containers if own and type(own) is not dict)

    def is_unchanged(self) -> bool:
        if (versions := list(map(dict_version, self.dicts))) != self.versions:
            if not self.in_dicts.are_the_same():
                return False
            self.versions = versions
        if any(array.tobytes() != held for array, held in self.arrays):
            return False
        return not any(self.empty) and self.in_others.are_the_same()


class Sketcher:
    """Takes a call's arguments apart. A cache has an object for each layer, which is read only when it changes."""

    def __init__(self) -> None:
        self.flat: dict[int, tuple[str, list[str]]] = {}  # by a dict's version: its facts, and where its tensors are

    def add(self, value: Any, facts: list[Any], tensors: list[torch.Tensor], depth: int = 0) -> None:
        """Add its tensors, and facts that are equal only if the signatures are, given like tensors. Raises TypeError
        for a value that takes more care."""
        kind = type(value)
        facts.append(kind)
        if kind is torch.Tensor:
            tensors.append(value)
        elif kind in _EXACT:
            facts.append(value)
        elif kind is float:
            facts.append(repr(value))
        elif depth > MAX_DEPTH:
            raise TypeError
        elif kind in (list, tuple, dict):
            facts.append((*value,) if kind is dict else len(value))
            for item in value.values() if kind is dict else value:
                self.add(item, facts, tensors, depth + 1)
        elif type(own := vars(value)) is dict and (known := self.flat.get(dict_version(own))):
            facts.append(known[0])
            tensors += map(own.__getitem__, known[1])
        elif isinstance(value, (torch.Tensor, list, tuple, dict)):
            raise TypeError
        else:
            self._add_attributes(own, facts, tensors, depth)

    def _add_attributes(self, own: dict[str, Any], facts: list[Any], tensors: list[torch.Tensor], depth: int) -> None:
        inner, before = list[Any](), len(tensors)
        self.add(own, inner, tensors, depth)
        if len(tensors) == before:
            raise TypeError
        if {*map(type, own.values())} <= {*_EXACT, float, torch.Tensor}:
            inner = [repr(inner)]
            if len(self.flat) > MAX_REMEMBERED:
                self.flat.clear()
            self.flat[dict_version(own)] = inner[0], [name for name in own if type(own[name]) is torch.Tensor]
        facts += inner


def guard_on(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Says whether others have the shapes, layouts, dtypes and devices of these, and the same need of gradients."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def onlooker() -> str | None:
    """What is following PyTorch's own calls just now, and so would miss a kernel's."""
    if torch.compiler.is_exporting() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        return "the model is being traced"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a transform such as vmap or jvp is active"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "there is a hook on every module"
    return None
