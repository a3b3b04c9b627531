"""What kernels take from a model: its weights, its parameters' names, and all that decides what it computes."""

import ast
import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import textwrap
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .trees import MAX_DEPTH, PLAIN, has_attributes, is_array, signature

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MAX_HELPERS = 1000


class Function(nn.Module):
    """A plain function, as a module."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(model: Any) -> nn.Module:
    return model if isinstance(model, nn.Module) else Function(model)


def original_class(module: nn.Module) -> Any:
    return getattr(module, "_original_class", type(module))


def _entry(module: nn.Module) -> Any:
    """The user's own function behind a module."""
    if isinstance(module, Function):
        return module.function
    return original_class(module).forward.__get__(module)


def parameters_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(_entry(model)).parameters
    except ValueError:  # a built-in with no signature
        return {}


def positional_names(model: nn.Module) -> list[str]:
    """The names under which positional arguments may also be passed."""
    return [p.name for p in parameters_of(model).values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments under their names, so that `f(x)` and `f(x=x)` read alike."""
    return {names[place] if place < len(names) else str(place): arg for place, arg in enumerate(args)} | dict(kwargs)


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers, and tensors in attributes, globals, closures and helpers. A shared one has several paths."""
    held = (pair for path, helper in helpers_in(model).items() for pair in _tensors_under(f"<{path}>", vars(helper)))
    return _own_tensors(model) | dict(held)


def _own_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for prefix, module, outside in modules_in(model):
        for name, value in {**module._parameters, **module._buffers, **_attributes(module)}.items():
            found.update(_tensors_under(f"{prefix}.{name}" if prefix else name, value))
        for name, value in outside.items():
            found.update(_tensors_under(f"<{name}>", value))
    return found


def _tensors_under(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth < MAX_DEPTH:
        for key, item in _items(value):
            yield from _tensors_under(f"{path}.{key}", item, depth + 1)


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, (list, tuple)) else ())


_BOOKKEEPING = (frozenset(vars(nn.Module())) - {"training"}) | {
    *("_accelerator", "_is_torch_compile", "_compiled_call_impl"),
    *("name_or_path", "_previous_max_cache_length", "_compiled_call"),  # what transformers notes on a model
    *("_weight_conversions", "_use_kernels", "_kernels_mode"),
}


INERT = _BOOKKEEPING - {"_parameters", "_buffers", "_modules", *HOOKS}
"""A module's own records that have no bearing on its forward pass."""


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def described(value: Any, depth: int = 0) -> str | None:
    """A setting, as text that is the same in every process. None for what is no setting."""
    if isinstance(value, (*PLAIN, enum.Enum, slice, range, complex)):
        return repr(value)
    if is_array(value):
        return signature(value)
    if inspect.isroutine(value) or isinstance(value, type):
        return getattr(value, "__name__", "")
    if isinstance(value, functools.partial):
        value = [value.func, *value.args, value.keywords]
    if not isinstance(value, (list, tuple, dict, set, frozenset)) or depth > MAX_DEPTH:
        return None
    items = [described(item, depth + 1) or "…" for item in (value.items() if isinstance(value, dict) else value)]
    return f"[{', '.join(sorted(items) if isinstance(value, (set, frozenset)) else items)}]"


def setting(value: Any) -> str | None:
    """The same for what a helper holds, where tensors count too."""
    tensors = [signature(tensor) for _, tensor in _tensors_under("", value)]
    return " ".join([described(value) or "", *tensors]).strip() or None


def fingerprint(model: nn.Module) -> dict[str, str]:
    """Everything visible that decides what a model computes, other than its helpers and its weights' values."""
    facts: dict[str, str] = {}
    for path, module, outside in modules_in(model):
        owner = path or "model"
        facts[f"the class of {owner}"] = original_class(module).__name__
        for name, value in outside.items():
            if (text := described(value)) is not None:
                facts[f"{name} in {owner}"] = text
            if inspect.isfunction(value) and not _is_pytorchs(value):
                facts[f"the code of {name} in {owner}"] = _code_digest(value.__code__)
        for name, value in _attributes(module).items():
            if (text := described(value)) is not None and name != "function":
                facts[f"{owner}.{name}"] = text
        if path:  # the outermost module's hooks still run, around the kernels
            facts.update((f"{owner}.{name}", str(len(hooks))) for name in HOOKS if (hooks := getattr(module, name)))
    first_path: dict[int, str] = {}
    for path, tensor in _own_tensors(model).items():
        shared = first_path.setdefault(id(tensor), path)
        facts[path] = signature(tensor) if shared == path else f"shared with {shared}"
    return facts


def helpers_in(model: nn.Module) -> dict[str, Any]:
    """Objects that modules hold and that may hold settings in turn, such as a configuration; each by its first path."""
    found: dict[int, tuple[str, Any]] = {}
    waiting = [(path or "model", _attributes(module) | outside) for path, module, outside in modules_in(model)]
    for owner, attributes in waiting:  # the list grows
        within = ((f"{name}.{key}", item) for name, value in attributes.items() for key, item in _items(value))
        for name, value in (*attributes.items(), *within):
            if has_attributes(value) and id(value) not in found:
                found[id(value)] = f"{owner}.{name}", value
                waiting += [(f"{owner}.{name}", vars(value))] * (len(found) < MAX_HELPERS)
    return dict(found.values())


class Outside(dict[str, Any]):
    """What a module's own code takes from outside: its functions, and the globals and closures that they read."""

    def __init__(self) -> None:
        self.cells: list[types.CellType] = []
        self.names: list[tuple[Any, str]] = []  # each with the globals or the class that has it


def _outside(module: nn.Module) -> Outside:
    found = Outside()
    owner = original_class(module)
    bases = [base for base in owner.__mro__[:-1] if not _is_pytorchs(base)]

    def visit(name: str, value: Any, home: Any) -> None:
        if isinstance(value, functools.partial):
            found[f"{name}.arguments"] = [*value.args, *sorted(value.keywords.items())]
            value = value.func
        if inspect.ismethod(value) and value.__self__ is not module:
            found[f"{name}.self"] = value.__self__
        function = inspect.unwrap(getattr(value, "__func__", value)) if inspect.isroutine(value) else None
        if not inspect.isfunction(function):
            found.setdefault(name, value)
        elif name not in found and (home is None or function.__globals__ is home):
            found[name] = function
            with contextlib.suppress(ValueError):  # a cell that is still empty
                for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
                    visit(variable, cell.cell_contents, None)
                    found.cells.append(cell)
            for used, is_global in _names_used(function.__code__):
                holder = function.__globals__ if is_global else next((own for own in bases if used in vars(own)), owner)
                if used in (scope := holder if is_global else vars(holder)):
                    visit(used, scope[used], function.__globals__)
                    found.names.append((holder, used))

    if isinstance(module, Function) or not _is_pytorchs(owner.forward):
        visit("forward", _entry(module), None)
    for name, value in _attributes(module).items():
        if inspect.isfunction(value) and name != "function" and not _is_pytorchs(value):
            visit(f"self.{name}", value, None)
    return found


def _is_pytorchs(thing: Any) -> bool:
    return (thing.__module__ or "").partition(".")[0] == "torch"


@functools.cache
def _names_used(code: types.CodeType) -> list[tuple[str, bool]]:
    """Each with whether it names a global, and not an attribute."""
    own = [
        (step.argval, step.opname == "LOAD_GLOBAL") for step in dis.get_instructions(code) if step.opcode in dis.hasname
    ]
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*dict.fromkeys(own), *(name for nested in inner for name in _names_used(nested))]


def modules_in(model: nn.Module) -> list[tuple[str, nn.Module, Outside]]:
    """Each module by path, with what it reads from outside. Modules read that way have paths such as `<encoder>`."""
    found = [(path, module, _outside(module)) for path, module in model.named_modules(remove_duplicate=False)]
    for _, _, outside in found:  # the list grows
        for name, value in outside.items():
            if isinstance(value, nn.Module) and all(value is not module for _, module, _ in found):
                found += [(path, module, _outside(module)) for path, module in value.named_modules(prefix=f"<{name}>")]
    return found


@functools.cache
def _code_digest(code: types.CodeType) -> str:
    """Blind to comments and layout. Empty where the source cannot be read, as at an interactive prompt."""
    try:
        text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):
        return ""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def difference(expected: Mapping[str, str], found: Mapping[str, str]) -> str | None:
    """The first way in which a model differs from the one that was optimized. An empty fact matches any."""
    for key in {**expected, **found}:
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
