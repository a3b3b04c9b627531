"""What `--precision fp8` allows: the operands of every product rounded to e4m3, with one scale for each tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from burnish.torch_private import scaled_product

_FORMAT = torch.float8_e4m3fn
_OPERANDS = {"addmm": (1, 2), "baddbmm": (1, 2), "einsum": (1, 2), "scaled_dot_product_attention": (0, 1, 2)}
_OPERANDS |= dict.fromkeys("linear matmul __matmul__ mm bmm conv1d conv2d conv3d".split(), (0, 1))
_OPERANDS |= dict.fromkeys("conv_transpose1d conv_transpose2d conv_transpose3d".split(), (0, 1))


def _quantized(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    largest = torch.finfo(_FORMAT).max
    scale = tensor.detach().abs().nan_to_num(0, 0).amax().float().clamp(min=1e-30) / largest
    return (tensor.float() / scale).clamp(-largest, largest).to(_FORMAT), scale


def _rounded(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.numel():
        return value
    narrow, scale = _quantized(value.detach())
    return value + ((narrow.float() * scale).to(value.dtype) - value.detach())  # gradients pass straight through


def _suits_tensor_cores(x: torch.Tensor, weight: torch.Tensor) -> bool:
    aligned = weight.dim() == 2 and all(size % 16 == 0 for size in weight.shape) and x.numel() > 0
    return x.is_cuda and aligned and not torch.is_grad_enabled() and torch.cuda.get_device_capability() >= (8, 9)


class _Products(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "linear" and not kwargs and _suits_tensor_cores(args[0], args[1]):
            (x, x_scale), (weight, weight_scale) = (
                _quantized(args[0].flatten(0, -2) if args[0].dim() > 1 else args[0][None]),
                _quantized(args[1]),
            )
            result = scaled_product(x.contiguous(), weight.contiguous().T, (x_scale, weight_scale))
            result = result.reshape(*args[0].shape[:-1], -1)
            return result if len(args) < 3 or args[2] is None else result + args[2].to(result.dtype)
        places = _OPERANDS.get(name, ())
        return function(*(_rounded(arg) if at in places else arg for at, arg in enumerate(args)), **(kwargs or {}))


def products(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model with fp8 products: real ones for linear layers on cards that have them, and otherwise emulated."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _Products():
            return model(*args, **kwargs)

    return forward
