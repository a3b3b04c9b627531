"""Arguments as trees of tensors: finding those, replacing them, and describing the rest."""

import contextlib
import copy
import hashlib
import json
import logging
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

PLAIN = (bool, int, float, str, torch.dtype, type(None))
MAX_DEPTH = 8


def has_attributes(value: Any) -> bool:
    """Whether it is an object of the user's, such as a cache or a configuration, which is data and no more."""
    opaque = callable(value) or isinstance(value, (torch.Tensor, types.ModuleType, logging.Logger))
    return not opaque and hasattr(value, "__dict__")


def tensors_in(tree: Any, depth: int = 0) -> list[torch.Tensor]:
    """Those in containers, and in the attributes of objects. `depth` counts the objects that lead here."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, PLAIN):
        return []
    if type(tree) in (list, tuple, dict):
        return [
            tensor for part in (tree.values() if type(tree) is dict else tree) for tensor in tensors_in(part, depth)
        ]
    if not pytree.tree_is_leaf(tree):
        return tensors_in(pytree.tree_leaves(tree), depth)
    if depth > MAX_DEPTH:
        raise RecursionError
    with contextlib.suppress(*[RecursionError] * (depth == 0)):  # objects that refer to each other stay shut
        return tensors_in(vars(tree), depth + 1) if has_attributes(tree) else []
    return []


def is_holder(value: Any) -> bool:
    """Whether it is an object that holds tensors, and that PyTorch does not know how to take apart."""
    return has_attributes(value) and pytree.tree_is_leaf(value) and bool(tensors_in(value))


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """In the order of `tensors_in`. An object that holds some is copied."""

    def mapped(leaf: Any) -> Any:
        if not is_holder(leaf):
            return function(leaf) if isinstance(leaf, torch.Tensor) else leaf
        twin = copy.copy(leaf)
        vars(twin).update(map_tensors(function, vars(leaf)))
        return twin

    return pytree.tree_map(mapped, tree)


def is_special(tensor: torch.Tensor) -> bool:
    """Whether its values are other than what its memory holds, as those of a quantised or sharded one are."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_neg() or tensor.is_conj()


def is_array(value: Any) -> bool:
    """One of NumPy's, or one of its numbers."""
    return type(value).__module__ == "numpy" and hasattr(value, "tobytes") and not isinstance(value, type)


def stand_in(number: int) -> str:
    """What a plan returns where the model returns one of the holders that it was given."""
    return f"<holder {number}>"


def signature(value: Any, shapes: Iterator[list[int]] | None = None) -> Any:
    """What kernels assume of an argument, as JSON: shapes, dtypes, nesting and the values of non-tensors. Any `shapes`
    stand in for those of its tensors."""
    if isinstance(value, torch.Tensor):
        shape = next(shapes) if shapes else list(value.shape)
        text = f"{str(value.dtype)[6:]}{shape}" + " sparse" * (value.layout != torch.strided)
        return text + f" in a special {type(value).__name__}" * is_special(value)
    if isinstance(value, (list, tuple)):
        return [signature(item, shapes) for item in value]
    if isinstance(value, dict):
        return [[str(key), signature(item, shapes)] for key, item in value.items()]
    if isinstance(value, PLAIN):
        return repr(value)
    if is_array(value):  # its repr may leave values out
        return f"NumPy's {value.dtype}{list(value.shape)} {hashlib.sha256(value.tobytes()).hexdigest()[:12]}"
    if is_holder(value):  # its tensors show its device
        return [
            type(value).__name__,
            signature({k: v for k, v in vars(value).items() if type(v) is not torch.device}, shapes),
        ]
    return (
        repr(value)
        if pytree.tree_is_leaf(value)
        else [type(value).__name__, signature(pytree.tree_leaves(value), shapes)]
    )


def zeros_for(described: Any, device: torch.device) -> Iterator[torch.Tensor]:
    """One for each tensor in a `signature`."""
    if isinstance(described, list):
        for item in described:
            yield from zeros_for(item, device)
    elif match := re.fullmatch(r"(\w+)(\[[\d, ]*\])( sparse)?", described):
        zeros = torch.zeros(json.loads(match[2]), dtype=getattr(torch, match[1]), device=device)
        yield zeros.to_sparse() if match[3] else zeros
