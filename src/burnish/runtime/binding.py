"""How a model's weights and a call's arguments become the flat lists that kernels take."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
PLAIN = (bool, int, float, str, torch.dtype, type(None))


class Function(nn.Module):
    """A plain function, as a module."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(model: Any) -> nn.Module:
    return model if isinstance(model, nn.Module) else Function(model)


def _entry(module: nn.Module) -> Any:
    """The user's own function behind a module."""
    if isinstance(module, Function):
        return module.function
    return getattr(module, "_original_class", type(module)).forward.__get__(module)


def positional_names(model: nn.Module) -> list[str]:
    """The names under which positional arguments may also be passed."""
    try:
        parameters = inspect.signature(_entry(model)).parameters.values()
    except ValueError:  # a built-in with no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments under their names, so that `f(x)` and `f(x=x)` read alike."""
    return {names[place] if place < len(names) else str(place): arg for place, arg in enumerate(args)} | dict(kwargs)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def signature(value: Any) -> Any:
    """What kernels assume of an argument, as JSON: shapes, dtypes, nesting and the values of non-tensors."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype)[6:]}{list(value.shape)}" + ("" if value.layout == torch.strided else " sparse")
    if isinstance(value, (list, tuple)):
        return [signature(item) for item in value]
    if isinstance(value, dict):
        return [[str(key), signature(item)] for key, item in value.items()]
    leaves = pytree.tree_leaves(value)
    if len(leaves) == 1 and leaves[0] is value:
        return repr(value)
    return [type(value).__name__, signature(leaves)]


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and tensors held in plain attributes, by path. A shared tensor appears under each path."""
    found: dict[str, torch.Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        members = {**module._parameters, **module._buffers, **_attributes(module)}
        for name, value in members.items():
            found.update(_tensors_under(f"{prefix}.{name}" if prefix else name, value))
    return found


def _tensors_under(path: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_under(f"{path}.{key}", item)


_BOOKKEEPING = (frozenset(vars(nn.Module())) - {"training"}) | {"_accelerator"}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    return isinstance(value, PLAIN) or (isinstance(value, (list, tuple)) and all(map(_is_plain, value)))


def fingerprint(model: nn.Module) -> dict[str, str]:
    """Everything visible that decides what a model computes, other than its weights' values."""
    facts: dict[str, str] = {}
    for path, module in model.named_modules():
        owner = path or "model"
        if isinstance(module, Function) or not _entry(module).__module__.startswith("torch."):
            facts.update((f"{owner}: {key}", value) for key, value in _code_facts(_entry(module)))
        else:
            facts[f"{owner}: class"] = getattr(module, "_original_class", type(module)).__name__
        for name, value in _attributes(module).items():
            if _is_plain(value):
                facts[f"{owner}.{name}"] = repr(value)
            elif inspect.isroutine(value) and name != "function":
                facts[f"{owner}.{name}"] = getattr(value, "__qualname__", "")
        if path:  # the outermost module's hooks still run, around the kernels
            facts.update((f"{owner}.{name}", str(len(hooks))) for name in HOOKS if (hooks := getattr(module, name)))
    first_path: dict[int, str] = {}
    for path, tensor in named_tensors(model).items():
        shared = first_path.setdefault(id(tensor), path)
        facts[path] = signature(tensor) if shared == path else f"shared with {shared}"
    return facts


def _code_facts(function: Any) -> Iterator[tuple[str, str]]:
    """A function's text, and the plain constants that it reads from outside."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return
    yield "code", _code_digest(function.__code__)
    captured = dict(zip(function.__code__.co_freevars, (cell.cell_contents for cell in function.__closure__ or ())))
    read = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
    yield from ((name, repr(value)) for name, value in (read | captured).items() if _is_plain(value))


@functools.cache
def _code_digest(code: Any) -> str:
    """Blind to comments and layout. Empty where the source cannot be read, as at an interactive prompt."""
    try:
        text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):
        return ""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def difference(expected: Mapping[str, str], found: Mapping[str, str]) -> str | None:
    """The first way in which a model differs from the one that was optimized."""
    for key in expected.keys() | found.keys() if expected != found else ():
        was, now = expected.get(key, "absent"), found.get(key, "absent")
        if was != now and "" not in (was, now):
            return f"{key} is {now}, but was {was} when it was optimized"
    return None


def conform(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor in the layout that a kernel was written for, copied only if it is not already."""
    same = tensor.stride() == strides or all(
        size == 1 or have == want for size, have, want in zip(tensor.shape, tensor.stride(), strides)
    )
    if same and tensor.data_ptr() % 16 == 0:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
