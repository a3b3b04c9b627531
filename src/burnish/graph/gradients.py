"""Backward operators, written in terms of those that the compiler takes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten


def convolution_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """The input's gradient is a convolution too, and the bias's is a sum. The weight's stays with the library."""
    rank, options = x.dim() - 2, (stride, padding, dilation, transposed, output_padding, groups)
    fixed = all(isinstance(size, int) for size in x.shape[2:]) and len(stride) == len(padding) == len(dilation) == rank
    if transposed or not fixed or not (wanted[0] or wanted[2]):
        return NotImplemented
    reach = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:])]
    rest = [(size + 2 * pad - far - 1) % step for size, pad, far, step in zip(x.shape[2:], padding, reach, stride)]
    margins, pixels = [far - pad for far, pad in zip(reach, padding)], list(range(2, x.dim()))
    if weight.shape[:2] == (groups, 1) and max(stride) == 1 and min(margins) >= 0:  # a window, like the forward one
        of_x = aten.convolution(gradient, weight.flip(pixels), None, stride, margins, dilation, False, rest, groups)
    else:
        of_x = aten.convolution(gradient, weight, None, stride, padding, dilation, True, rest, groups)
    _, of_weight, _ = aten.convolution_backward(gradient, x, weight, None, *options, [False, wanted[1], False])
    return tuple(own if asked else None for own, asked in zip((of_x, of_weight, gradient.sum([0, *pixels])), wanted))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.convolution_backward.default: convolution_backward}
