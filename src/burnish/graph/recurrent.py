"""Stand-ins for PyTorch's recurrent layers during capture. To find a layer's shapes, export would trace each of its
steps, which takes a minute for a few thousand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from burnish.graph.graph import LAYERS
from burnish.torch_private import OpOverload, signature_of


def _results(x: torch.Tensor, state: torch.Tensor | Sequence[torch.Tensor], *options: Any) -> tuple[torch.Tensor, ...]:
    states, (*_, bidirectional, batch_first) = [state] if isinstance(state, torch.Tensor) else state, options
    steps, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    every = x.new_empty(steps, batch, states[0].shape[2] * (1 + bidirectional))
    return every.transpose(0, 1) if batch_first else every, *(x.new_empty(own.shape) for own in states)


def _stand_in(layer: OpOverload, name: str) -> OpOverload:
    torch.library.define(f"burnish::{name}", signature_of(layer))
    torch.library.register_fake(f"burnish::{name}", _results)
    return getattr(torch.ops.burnish, name).default


_STAND_INS = {getattr(torch, name): _stand_in(getattr(torch.ops.aten, name).input, name) for name in LAYERS}
ORIGINALS = {own: getattr(torch.ops.aten, name).input for own, name in zip(_STAND_INS.values(), LAYERS)}


class KeepingLayersWhole(TorchFunctionMode):
    """But for packed sequences, and under autocast, which has rules of its own for these layers."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_layer = function in _STAND_INS and not kwargs and isinstance(args[3], bool)
        if is_layer and not torch.is_autocast_enabled(args[0].device.type):
            return _STAND_INS[function](*args)
        return function(*args, **kwargs or {})
