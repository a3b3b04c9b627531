"""Pickling the user's objects for a process that cannot read the user's files."""

import functools
import glob
import inspect
import io
import linecache
import sys
import types
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils import parametrize

_CACHED = type(functools.cache(len))


def _kernel(function: Any, lines: list[str], options: dict[str, Any]) -> Any:
    import triton

    file = function.__code__.co_filename
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)  # Triton compiles from a function's text
    return triton.jit(function, **options)


class Pickler(cloudpickle.Pickler):
    """Also takes Triton kernels, which hold compiled code; PyTorch's namespaces of operators; parametrized modules;
    and a script's cached functions."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is torch.ops:
            return getattr, (torch, "ops")
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            return object.__new__, (kind,), vars(value)
        if kind is _CACHED and value.__module__ in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
            return functools.cache, (value.__wrapped__,)
        if kind is torch.memory_format:
            return getattr, (torch, str(value).removeprefix("torch."))
        if kind is type(torch.ops.aten):
            return getattr, (torch.ops, value.name)
        if kind.__module__.startswith("triton.") and kind.__name__ in ("JITFunction", "InterpretedFunction"):
            original = value.fn
            if original.__module__.startswith("triton."):
                return getattr, (sys.modules[original.__module__], original.__name__)
            options = {"do_not_specialize": getattr(value, "do_not_specialize", None)}
            return _kernel, (original, inspect.findsource(original)[0], options)
        return super().reducer_override(value)


def _is_users(module: Any, installed: tuple[str, ...]) -> bool:
    if type(module) is not types.ModuleType:
        return False
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or file.startswith(installed):
        return False
    return sys.modules.get(module.__name__) is module and module.__name__.split(".")[0] not in ("burnish", "torch")


def dumps(value: Any) -> bytes:
    """Classes and functions that are not installed go by value."""
    known = cloudpickle.list_registry_pickle_by_value()
    sites = [folder for folder in sys.path if folder and glob.glob("*.dist-info", root_dir=folder)]
    installed = tuple(f"{folder}/" for folder in (sys.prefix, sys.base_prefix, *sites))
    loose = {module for name, module in list(sys.modules.items()) if name not in known and _is_users(module, installed)}
    for module in loose:
        cloudpickle.register_pickle_by_value(module)
    try:
        Pickler(buffer := io.BytesIO()).dump(value)
        return buffer.getvalue()
    finally:
        for module in loose:
            cloudpickle.unregister_pickle_by_value(module)
