"""One step of PyTorch's recurrent layers, in operators that the compiler takes.

Each cell takes the input's product and the state's, with their biases, and the states. It returns the new states.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from burnish.compiler.lowering.context import DECOMPOSITIONS

Cell = Callable[..., tuple[torch.Tensor, ...]]


def _gru(from_input: torch.Tensor, from_state: torch.Tensor, h: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (reset, keep, new), (own_reset, own_keep, own_new) = from_input.chunk(3, -1), from_state.chunk(3, -1)
    new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return (new + (keep + own_keep).sigmoid() * (h - new),)


def _lstm(
    from_input: torch.Tensor, from_state: torch.Tensor, h: torch.Tensor, c: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    admit, keep, new, show = (from_input + from_state).chunk(4, -1)
    c = keep.sigmoid() * c + admit.sigmoid() * new.tanh()
    return show.sigmoid() * c.tanh(), c


CELLS: dict[str, Cell] = {
    "gru": _gru,
    "lstm": _lstm,
    "rnn_tanh": lambda from_input, from_state, h: ((from_input + from_state).tanh(),),
    "rnn_relu": lambda from_input, from_state, h: ((from_input + from_state).relu(),),
}
KEEPS_SUMS_APART = ("gru",)
"""The other cells use only the sum of the two products."""


def step(
    cell: Cell,
    x: torch.Tensor,
    states: torch.Tensor | Sequence[torch.Tensor],
    input_weight: torch.Tensor,
    state_weight: torch.Tensor,
    input_bias: torch.Tensor | None = None,
    state_bias: torch.Tensor | None = None,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """A lone state gives a lone result."""
    if isinstance(states, torch.Tensor):
        return step(cell, x, [states], input_weight, state_weight, input_bias, state_bias)[0]
    return cell(F.linear(x, input_weight, input_bias), F.linear(states[0], state_weight, state_bias), *states)


DECOMPOSITIONS.update({f"{name}_cell": functools.partial(step, cell) for name, cell in CELLS.items()})
