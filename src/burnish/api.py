"""`burnish.optimize`, for a module or a function that is already in memory."""

import dataclasses
import hashlib
import tempfile
import typing
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from burnish.device.cards import choose_device
from burnish.errors import BurnishError
from burnish.graph.capture import NotCapturable, capture
from burnish.package import writer
from burnish.problem.candidate import digest
from burnish.problem.live import LiveProblem
from burnish.problem.problem import Domain, Instance, Precision, Settings
from burnish.report.tables import markdown
from burnish.runtime import binding, module
from burnish.runtime.module import FallbackWarning
from burnish.search import budget
from burnish.search.optimize import reuse_or_optimize, stored
from burnish.search.result import Result
from burnish.search.workshop import Workshop

__all__ = ["FallbackWarning", "Options", "optimize", "result_of"]

_results: weakref.WeakKeyDictionary[nn.Module, Result] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Options:
    budget: str | float = budget.DEFAULT
    precision: Precision = "default"
    inplace: bool = False  # take the model over, and make no copy of its weights
    output: str | Path | None = None  # a folder to write the result to, as a package
    target: str | None = None  # a card to write untimed kernels for, such as "h100"
    domains: Mapping[str, Domain] = field(default_factory=dict)
    progress: Callable[[str], None] = lambda text: None


def optimize(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> nn.Module:
    """A module that computes what `model` does, as fast as Burnish can make it for inputs like these.

    A keyword that names a field of `Options` is an option, unless the model has a parameter of that name. Options may
    also come together, as `burnish_options=Options(...)`. Every other keyword is an input.
    """
    if not callable(model) or isinstance(model, type):
        raise BurnishError(f"optimize takes a module or a function, not {model!r}.")
    wrapped = binding.as_module(model)
    own = binding.parameters_of(wrapped)
    if "train" in kwargs and "train" not in own and kwargs.pop("train"):
        raise BurnishError("Burnish optimizes inference only: train=True is not supported.")
    names = {option.name for option in dataclasses.fields(Options)} - set(own)
    chosen = {name: kwargs.pop(name) for name in names & kwargs.keys()}
    options: Options = dataclasses.replace(kwargs.pop("burnish_options", Options()), **chosen)
    seconds, folder = budget.seconds(options.budget), options.output and Path(options.output)
    if folder:
        writer.replaceable_files(folder)

    instance = Instance(wrapped, args, kwargs, _settings(wrapped, (args, kwargs), options))
    name = getattr(model, "__name__", type(model).__name__)
    with Workshop(instance.settings.device, options.target) as workshop, tempfile.TemporaryDirectory() as scratch:
        problem = LiveProblem(name=name, settings=instance.settings, path=Path(scratch, "problem.pt"))
        key = _content_key(instance)
        if stored(key, workshop, seconds) is None:
            problem.save(instance)
        result = reuse_or_optimize(problem, key, workshop, seconds, options.progress)
    if folder:
        writer.write(folder, problem, result, markdown(result))
    kernels = None
    if result.winner == "plan" and result.candidate:
        kernels = module.Kernels(result.candidate.load(), result.interface, result.constant_tensors())
    fast = module.finish(model, result.winner, kernels, options.inplace)
    _results[fast] = result
    return fast


def result_of(fast: nn.Module) -> Result:
    """The times, errors and source behind a module that `optimize` returned."""
    if fast not in _results:
        raise BurnishError("This module was not returned by burnish.optimize.")
    return _results[fast]


def _settings(model: nn.Module, inputs: Any, options: Options) -> Settings:
    if options.precision not in typing.get_args(Precision):
        raise BurnishError(
            f"Unknown precision {options.precision!r}. Choose from: {', '.join(typing.get_args(Precision))}."
        )
    if unknown := set(options.domains.values()) - set(typing.get_args(Domain)):
        raise BurnishError(f"Unknown domain {unknown.pop()!r}. Choose from: {', '.join(typing.get_args(Domain))}.")
    tensors = [*binding.tensors_in(inputs), *model.parameters()]
    devices = sorted({str(tensor.device) for tensor in tensors if tensor.dim() or tensor.device.type != "cpu"})
    if len(devices) > 1:
        raise BurnishError(f"The model and its inputs must be on one device, but are on {' and '.join(devices)}.")
    device = choose_device(devices[0] if devices else "cpu")
    allowed = device != "cpu" and torch.backends.cuda.matmul.allow_tf32 and options.precision == "default"
    return Settings(
        device=device,
        precision="tf32" if allowed else options.precision,
        tf32_convolutions=torch.backends.cudnn.allow_tf32,
        domains=dict(options.domains),
    )


def _content_key(instance: Instance) -> str | None:
    """Only the graph says for certain what a live model computes. One that has none is never reused."""
    try:
        captured = capture(instance)
    except NotCapturable:
        return None
    raw = (value.cpu().contiguous().view(-1).view(torch.uint8).numpy() for value in captured.constants.values())
    call = binding.signature([instance.args, instance.kwargs, binding.positional_names(instance.model)])
    constants = [hashlib.sha256(array.data).hexdigest() for array in raw]
    return digest(
        captured.graph.digest, captured.nesting, constants, call, binding.fingerprint(instance.model), instance.settings
    )
