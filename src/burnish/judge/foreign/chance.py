"""Comparing random outputs by their distribution, for a candidate that draws its own random numbers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from burnish.judge.case import Wrong

RUNS = 64
_PERMUTATIONS = 200
_MARGIN = 1.5
"""Times the largest difference that any permutation of the runs shows."""
_MOST_ELEMENTS = 2**15


def compare(ours: Callable[[int], Mapping[str, Any]], theirs: Callable[[int], Mapping[str, Any]], seed: int) -> None:
    """A permutation test on each element's mean and variance. Both sides run on one input, with the given seeds."""
    samples: dict[str, list[torch.Tensor]] = {}
    precision: dict[str, float] = {}
    for run in range(2 * RUNS):
        for label, value in (ours if run < RUNS else theirs)(seed + run).items():
            if isinstance(value, torch.Tensor) and value.numel():
                samples.setdefault(label, []).append(_summary(value))
                precision[label] = torch.finfo(value.dtype).eps if value.is_floating_point() else 0.0
    for label, runs in samples.items():
        values = torch.stack(runs)
        if finding := _difference(values, max(precision[label], 2**-16)):
            raise Wrong(f"{label} is random, and over {RUNS} runs {finding}", label)


def _summary(value: torch.Tensor) -> torch.Tensor:
    """Every element; or, of a large tensor, sums over stretches of it and an even sample."""
    flat = (torch.view_as_real(value) if value.is_complex() else value).flatten().float().nan_to_num(1e15, 1e15, -1e15)
    if (step := -(-len(flat) // _MOST_ELEMENTS)) == 1:
        return flat.double()
    sums = torch.nn.functional.pad(flat, (0, -len(flat) % step)).view(-1, step).sum(1)
    return torch.cat([sums, flat[::step]]).double()


def _difference(values: torch.Tensor, precision: float) -> str | None:
    centre = values.mean(0)
    rounding = 4 * precision * (centre.abs() + centre.abs().mean())  # so that what is not random may still round
    standard = (values - centre) / (values.std(0) + 16 * rounding + 1e-300)
    sides = torch.cat([torch.ones(RUNS), -torch.ones(RUNS)]).double() / RUNS
    generator = torch.Generator().manual_seed(0)
    shuffled = [sides[torch.randperm(2 * RUNS, generator=generator)] for _ in range(_PERMUTATIONS)]
    splits = torch.stack([sides, *shuffled]).to(values.device)
    direction = centre.sign()
    for moment, features, along in (("mean", standard, direction), ("variance", standard**2, direction.abs())):
        gaps = splits @ features
        for statistic in (gaps.abs().amax(1), gaps.pow(2).mean(1).sqrt(), (gaps * along).mean(1).abs()):
            if statistic[0] > _MARGIN * statistic[1:].max() + 1 / 16 * bool(statistic[1:].max() < 1e-2):
                return f"its {moment} differs from the reference's by more than chance explains"
    spreads = [side.mean(1).std() for side in standard.split(RUNS)]
    if spreads[0] > 4 * spreads[1] + 1 / 16:
        return "its elements move together, where the reference's do not"
    return None
