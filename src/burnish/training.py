"""`burnish.optimize(..., train=True)`: the backend, tuned at once on the example."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from burnish import backend
from burnish.errors import BurnishError
from burnish.problem.problem import blamed_on
from burnish.runtime import module, trees
from burnish.search.live import Options


def optimize(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> nn.Module:
    for name in ("output", "domains", *["precision"] * (options.precision != "default")):
        if getattr(options, name):
            raise BurnishError(f"Training cannot be combined with the option {name}.")
    if options.examples or options.dynamic:
        raise BurnishError(
            "Training takes no dynamic or examples. Its sizes vary as the backend's do, once they change."
        )
    chosen = {name: getattr(options, name) for name in backend.OPTIONS}
    fast = model if options.inplace else object.__new__(type(model))
    object.__setattr__(fast, "__dict__", vars(model))  # so the two share their mode and attributes as well
    module.compile_in_place(fast, backend=backend.backend, options=chosen)
    spares = {id(tensor): _spare(tensor) for tensor in trees.tensors_in((args, kwargs))}  # one given twice stays one
    args, kwargs = trees.map_tensors(lambda tensor: spares[id(tensor)], (args, kwargs))
    with _leaving_no_trace(fast), torch.enable_grad(), blamed_on("A training step on the example"):
        outputs = [tensor for tensor in trees.tensors_in(fast(*args, **kwargs)) if tensor.requires_grad]
        leaves = [tensor for tensor in (*fast.parameters(), *trees.tensors_in((args, kwargs))) if tensor.requires_grad]
        if not outputs or not leaves:
            raise BurnishError("Training needs an output that depends on a parameter or input that requires gradients.")
        torch.autograd.grad(outputs, leaves, [torch.randn_like(output) for output in outputs], allow_unused=True)
    return fast


def _spare(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Of the random state and of the buffers."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    places = [(owner, name, buffer) for owner in model.modules() for name, buffer in owner.named_buffers(recurse=False)]
    try:
        with torch.random.fork_rng({tensor.device for tensor in model.parameters() if tensor.is_cuda}):
            yield
    finally:
        for buffer, values in saved:
            buffer.detach().copy_(values)
        for owner, name, buffer in places:
            setattr(owner, name, buffer)
