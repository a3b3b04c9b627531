"""A forward and a backward pass as one call, so that gradients are judged like any other output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish.runtime import results


@dataclass(frozen=True)
class Wanted:
    """What to differentiate. A call takes the model's inputs, and then an incoming gradient for each of `outputs`."""

    inputs: tuple[int, ...]
    parameters: tuple[str, ...]
    outputs: tuple[int, ...]


def differentiate(
    forward: Callable[[list[torch.Tensor]], Any],
    given: list[torch.Tensor],
    weights: Mapping[str, torch.Tensor],
    wanted: Wanted,
) -> Sequence[Any]:
    """The outputs, then the gradients of the inputs, then those of the parameters. A missing gradient is zeros."""
    inputs, incoming = given[: -len(wanted.outputs)], given[-len(wanted.outputs) :]
    with torch.enable_grad():
        inputs = [t.detach().requires_grad_() if place in wanted.inputs else t for place, t in enumerate(inputs)]
        leaves = [inputs[place] for place in wanted.inputs]
        leaves += [weights[key].requires_grad_() for key in wanted.parameters]
        outputs = results.flatten(forward(inputs))[0]
        pairs = [
            (outputs[place], gradient)
            for place, gradient in zip(wanted.outputs, incoming)
            if place < len(outputs) and getattr(outputs[place], "requires_grad", False)
            if outputs[place].shape == gradient.shape
        ]
        found: Sequence[torch.Tensor | None] = [None] * len(leaves)
        if pairs:
            ends, seeds = [end for end, _ in pairs], [gradient.to(end.dtype) for end, gradient in pairs]
            found = torch.autograd.grad(ends, leaves, seeds, allow_unused=True)
    gradients = [torch.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in zip(leaves, found)]
    return [value.detach() if isinstance(value, torch.Tensor) else value for value in (*outputs, *gradients)]
