"""The values that candidates are tried on."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from burnish.problem.problem import Domain


def _heavy_tailed(noise: torch.Tensor) -> torch.Tensor:
    return noise.cauchy_().clamp_(-300, 300)


def _with_specials(noise: torch.Tensor) -> torch.Tensor:
    places = torch.randint(noise.numel(), (3,)).tolist()
    for place, value in zip(places, (math.nan, math.inf, -math.inf)):
        noise.view(-1)[place] = value
    return noise


@dataclass(frozen=True)
class Trial:
    name: str
    shape: Callable[[torch.Tensor], torch.Tensor] | None  # applied to standard normal inputs; None keeps the example
    plants_specials: bool = False
    exact: bool = False  # the values are used as they are, unscaled, and for the weights too
    slack: float = 0.0  # a relative error that is allowed besides
    strength: float = 1.0  # how far `shape` takes the values from normal noise


EXAMPLE = Trial("example", None)
SIGNED = Trial("signed", lambda noise: noise)
TRIALS = (
    EXAMPLE,
    SIGNED,
    Trial("shifted", lambda noise: noise.add_(3)),
    Trial("small", lambda noise: noise.mul_(1e-3)),
    Trial("large", lambda noise: noise.mul_(12)),
    Trial("heavy-tailed", _heavy_tailed),
    Trial("NaN and infinity", _with_specials, plants_specials=True),
)


def for_weights(trial: Trial) -> Trial:
    """They stay plain noise. Scaled or shifted in every layer, they would leave a deep model nothing but rounding."""
    return SIGNED if trial.shape and not trial.exact else trial


def draw(example: torch.Tensor, domain: Domain, trial: Trial, limit: int | None = None) -> torch.Tensor:
    """New values in the example's layout and at its scale, from PyTorch's global generator.

    With a `limit`, the example holds indices, and any below it is valid.
    """
    trial = for_weights(trial) if domain == "weight" else trial
    if trial.shape is None or domain in ("fixed", "saved") or (domain == "discrete" and example.dim() == 0):
        return example
    if domain == "discrete":  # whole rows change places, which keeps every index in range and every mask row valid
        values = example[torch.randperm(len(example), device=example.device)]
        if limit:  # values out of range mean something else, such as "ignore", and stay
            anywhere = torch.randint(limit, example.shape, device=example.device)
            anywhere.view(-1)[torch.randint(example.numel(), (2,)).to(example.device)] = limit - 1
            values = torch.where((values >= 0) & (values.long() < limit), anywhere, values)
    else:
        noise = torch.randn(
            example.shape, device=example.device, dtype=torch.promote_types(example.dtype, torch.float32)
        )
        if domain == "unit":
            values = noise.sigmoid_()
        elif domain == "positive":
            values = noise.mul_(0.5).exp_().mul_(_scale(example))
        else:
            whole = trial.strength == 1
            values = trial.shape(noise) if whole else noise.lerp(trial.shape(noise.clone()), trial.strength)
            values.mul_(1 if trial.exact else _scale(example))
    return like(example).copy_(values)


def like(example: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


def duplicate(example: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, which `clone` keeps only for dense tensors."""
    return like(example).copy_(example) if example.layout == torch.strided else example.clone()


def _scale(example: torch.Tensor) -> float:
    """The root mean square. Zeros, such as a fresh bias, get a scale of their own so that they hide no term."""
    wide = torch.promote_types(example.dtype, torch.float32)
    scale = float(torch.linalg.vector_norm(example, dtype=wide)) / example.numel() ** 0.5
    return scale if 0 < scale < math.inf else 0.3
