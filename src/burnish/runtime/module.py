"""The optimized module: the original's class and state, with a guarded fast path in front of `forward`."""

import copy
import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from . import binding, results, trees
from .guards import Accelerator, Kernels
from .replay import Run
from .watching import onlooker


def disabled() -> bool:
    return os.environ.get("BURNISH_DISABLE", "0") not in ("", "0")


@functools.cache
def _optimized_class(original: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a graph break, around the kernels
            return hidden(self, *args, **kwargs)
        fast: Accelerator = self._accelerator
        if reason := onlooker():
            fast.fall_back(reason)
            return original.forward(self, *args, **kwargs)
        with fast.lock:
            fast.refresh(self)
            inputs, device, reason = fast.admit(args, kwargs)
            if reason:
                fast.fall_back(reason)
            run = None if reason or fast.nesting(device) is None else fast.prepared(device)
        if run:
            return fast.call(run, inputs, device, (args, kwargs))
        result = original.forward(self, *args, **kwargs)
        if not reason:  # a class of the user's own cannot be named in a file, so the first call shows it
            holders = filter(trees.is_holder, (*args, *kwargs.values()))
            fast.shown[device] = results.flatten(result, {*map(id, holders)})[1]
        return result

    hidden = torch._disable_dynamo(forward)

    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._accelerator.forget()  # tensors made in inference mode keep no version to compare
        return original.load_state_dict(self, *args, **kwargs)

    def get_compiled_call(self: Any, *args: Any) -> Any:
        """What transformers decodes with, given a static cache. Kernels that take none leave that to the original."""
        takes_cache = self._accelerator.kernels.interface["holders"]
        return self.__call__ if takes_cache else copy.copy(self).get_compiled_call(*args)

    compiled = {"get_compiled_call": get_compiled_call} if hasattr(original, "get_compiled_call") else {}
    return _subclass(original, forward=forward, load_state_dict=load_state_dict, **compiled)


def _subclass(original: type[nn.Module], **methods: Any) -> type[nn.Module]:
    def deepcopy(self: Any, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """Pickled, it is the original model again: kernels travel as packages."""
        return object.__new__, (original,), {k: v for k, v in vars(self).items() if k != "_accelerator"}

    members = {
        "__deepcopy__": deepcopy,
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "_original_class": original,
    }
    return type(original.__name__, (original,), members | methods)


def interface_of(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> dict[str, Any]:
    """The part of `Kernels.interface` that one example call shows."""
    try:
        outputs = pytree.treespec_dumps(results.flatten(result)[1])
    except (NotImplementedError, TypeError):
        outputs = None
    arguments = binding.by_name(binding.positional_names(model), args, kwargs)
    inputs = {name: trees.signature(value) for name, value in arguments.items()}
    return {"model": binding.fingerprint(model), "settings": {}, "inputs": inputs, "outputs": outputs}


def finish(
    model: Any, winner: str, kernels: Kernels | None, inplace: bool, strict: bool = False, dynamic: bool = False
) -> nn.Module:
    """The module that the user gets. Tensors that a function captures stay the caller's."""
    fast = binding.as_module(model)
    if fast is model and not inplace:
        derived = (tensor for tensor in binding.named_tensors(model).values() if not tensor.is_leaf)
        fast = copy.deepcopy(
            model, {id(tensor): tensor.detach().clone() for tensor in derived}
        )  # as weight_norm leaves
    if disabled():
        return fast
    if winner == "torch.compile":
        compile_in_place(fast, dynamic=None if dynamic else False)
    return accelerate(fast, kernels, strict) if kernels else fast


def compile_in_place(model: nn.Module, **options: Any) -> None:
    """`Module.compile` would pass over PyTorch's own classes, such as `Sequential`."""
    original = binding.original_class(model)
    model.__class__ = _subclass(original, forward=torch.compile(original.forward, **options))


def accelerate(model: nn.Module, kernels: Kernels, strict: bool = False) -> nn.Module:
    """Put `kernels` in front of `model.forward`, in place."""
    model.__class__ = _optimized_class(binding.original_class(model))
    vars(model)["_accelerator"] = Accelerator(model, kernels, strict)
    return model


def unguarded(model: nn.Module, kernels: Kernels, device: torch.device) -> Run:
    """For a caller that has guards of its own, and gradients off."""
    accelerator = Accelerator(model, kernels, strict=True)
    accelerator.refresh(model)
    return accelerator.prepared(device)


def fallbacks(model: nn.Module) -> int:
    """How many calls have gone to the original `forward`."""
    return vars(model)["_accelerator"].fallbacks if "_accelerator" in vars(model) else 0


def warmup(model: nn.Module) -> nn.Module:
    """Compile the kernels and pack the weights now, so that the first call need not. Nothing else changes."""
    if "_accelerator" in vars(model):
        vars(model)["_accelerator"].warm_up(model)
    return model
