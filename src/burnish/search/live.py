"""Searching for a model that is already in memory."""

import contextlib
import tempfile
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from burnish.device.cards import choose_device
from burnish.device.lock import locked
from burnish.errors import BurnishError
from burnish.problem.live import LiveProblem
from burnish.problem.problem import Domain, Instance, Precision, Settings
from burnish.problem.varying import Dims
from burnish.runtime import trees
from burnish.runtime.guards import Kernels, allows_tf32
from burnish.search import budget
from burnish.search.llm import LLM
from burnish.search.optimize import reuse_or_optimize, stored
from burnish.search.result import Result
from burnish.search.workshop import Workshop


@dataclass(frozen=True, kw_only=True)
class Options:
    budget: str | float = budget.DEFAULT
    precision: Precision = "default"
    inplace: bool = False  # take the model over, and make no copy of its weights
    train: bool = False  # optimize the backward pass too, and share the model's parameters
    strict: bool = False  # raise on a call that the kernels cannot take
    output: str | Path | None = None  # a folder to write the result to, as a package
    target: str | None = None  # a card to write untimed kernels for, such as "h100"
    domains: Mapping[str, Domain] = field(default_factory=dict)
    dynamic: Dims | None = None  # the dimensions whose sizes vary from call to call
    examples: Sequence[Any] = ()  # further calls: each a tensor, a tuple of arguments or a dict of keywords
    llm: str | LLM | None = None  # a model, or an agent, that goes on from the compiler's result
    start_from: str | Path | None = None  # a file with a kernel of your own
    progress: Callable[[str], None] = lambda text: None


def search(name: str, instance: Instance, key: str | None, options: Options) -> Result:
    """`key` stands for what the model computes. Processes that want the same one, as the ranks of a job do, take turns,
    and so all but the first find it in the store."""
    seconds = budget.seconds(options.budget)
    with (
        Workshop(instance.settings.device, options.target) as workshop,
        tempfile.TemporaryDirectory() as scratch,
        locked(workshop.store.home / f"search-{key[:2]}.lock" if key else Path(scratch, "lock")),
    ):
        problem = LiveProblem(name=name, settings=instance.settings, path=Path(scratch, "problem.pt"))
        if is_new := stored(key, workshop, seconds) is None:
            problem.save(instance)
        with problem.making_room(instance) if is_new else contextlib.nullcontext():
            return reuse_or_optimize(problem, key, workshop, seconds, options.progress)


def kernels_of(result: Result) -> Kernels | None:
    if result.winner != "plan" or not result.candidate:
        return None
    return Kernels(result.candidate.load(), result.interface, result.constant_tensors())


def settings_for(model: nn.Module, inputs: Any, precision: Precision, domains: Mapping[str, Domain]) -> Settings:
    if precision not in typing.get_args(Precision):
        raise BurnishError(f"Unknown precision {precision!r}. Choose from: {', '.join(typing.get_args(Precision))}.")
    if unknown := set(domains.values()) - set(typing.get_args(Domain)):
        raise BurnishError(f"Unknown domain {unknown.pop()!r}. Choose from: {', '.join(typing.get_args(Domain))}.")
    tensors = [*trees.tensors_in(inputs), *model.parameters()]
    devices = sorted({str(tensor.device) for tensor in tensors if tensor.dim() or tensor.device.type != "cpu"})
    if len(devices) > 1:
        raise BurnishError(f"The model and its inputs must be on one device, but are on {' and '.join(devices)}.")
    device = choose_device(devices[0] if devices else "cpu")
    allowed = device != "cpu" and allows_tf32("products") and precision == "default"
    return Settings(
        device=device,
        precision="tf32" if allowed else precision,
        tf32_convolutions=allows_tf32("convolutions"),
        tf32_by_flag=allowed,
        domains=dict(domains),
        default_dtype=torch.get_default_dtype(),
        makes_on_device=device != "cpu" and torch.get_default_device().type != "cpu",
    )
