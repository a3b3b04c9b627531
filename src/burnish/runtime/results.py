"""A model's results as a tree, which also leads into the objects among them: a dataclass, or a cache that it made."""

import dataclasses
import enum
import types
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .trees import MAX_DEPTH, has_attributes

_UNCHANGING = (torch.dtype, torch.device, enum.Enum, type, types.FunctionType)


@dataclasses.dataclass
class _Opened:
    """A node in a tree. Put together again, it becomes what it stands for."""

    form: tuple[Any, ...]  # a kind that `_closed` knows, and what it needs besides the parts
    parts: Sequence[Any] = ()


def _closed(parts: Sequence[Any], form: tuple[Any, ...]) -> Any:
    kind, what, *names = form
    if kind == "tree":
        return what.unflatten(parts)
    if kind != "object":
        return torch.Size(parts) if kind == "size" else what
    made = what.__new__(what)
    for name, part in zip(names, *parts):
        object.__setattr__(made, name, part)
    return made


pytree.register_pytree_node(_Opened, lambda own: ([*own.parts], own.form), _closed)  # type: ignore[arg-type]


def _flat(tree: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """PyTorch would make a tuple of a shape."""
    return pytree.tree_flatten(tree, lambda own: isinstance(own, torch.Size))


def _attributes(value: Any) -> dict[str, Any] | None:
    """None unless they are all that there is to it."""
    is_plain = type(value).__new__ in (object.__new__, types.SimpleNamespace.__new__)
    if not is_plain or not (has_attributes(value) or dataclasses.is_dataclass(value)):
        return None
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__")
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _opened(tree: Any, whole: Container[int], depth: int) -> _Opened:
    def opening(leaf: Any) -> Any:
        if isinstance(leaf, _UNCHANGING):
            return _Opened(("constant", leaf))
        if isinstance(leaf, torch.Size):
            return _Opened(("size", None), leaf)
        if id(leaf) in whole or depth > MAX_DEPTH or (own := _attributes(leaf)) is None:
            return leaf
        return _Opened(("object", type(leaf), *own), [_opened(list(own.values()), whole, depth + 1)])

    leaves, nesting = _flat(tree)
    return _Opened(("tree", nesting), [*map(opening, leaves)])


def flatten(result: Any, whole: Container[int] = ()) -> tuple[list[Any], pytree.TreeSpec]:
    """Its tensors and plain values, and how they are nested. An object whose id is in `whole` is not opened."""
    leaves, nesting = _flat(result)
    if all(isinstance(leaf, (torch.Tensor, int, float, str, type(None))) or id(leaf) in whole for leaf in leaves):
        return leaves, nesting
    return pytree.tree_flatten(_opened(result, whole, 0))


def mapped(function: Callable[[Any], Any], result: Any, whole: Container[int] = ()) -> Any:
    leaves, nesting = flatten(result, whole)
    return nesting.unflatten([*map(function, leaves)])
