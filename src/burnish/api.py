"""`burnish.optimize` and `burnish.check`, for a module or a function that is already in memory."""

import atexit
import dataclasses
import hashlib
import os
import tempfile
import threading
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
from burnish.judge.foreign.finding import Finding
from burnish.package import writer
from burnish.problem import pickling
from burnish.problem.candidate import digest
from burnish.problem.live import LiveProblem
from burnish.problem.problem import Domain, Instance, Precision, Settings, blamed_on
from burnish.problem.submission import Constraints, Submission, read_submission, validated
from burnish.report.tables import markdown
from burnish.runtime import binding, module
from burnish.runtime.module import FallbackError, FallbackWarning, fallbacks, warmup
from burnish.search import budget
from burnish.search.checking import Checker, Rules
from burnish.search.optimize import reuse_or_optimize, stored
from burnish.search.result import Result
from burnish.search.workshop import Workshop
from burnish.store.store import default_home

__all__ = [
    "CheckOptions",
    "FallbackError",
    "FallbackWarning",
    "Options",
    "check",
    "fallbacks",
    "optimize",
    "result_of",
    "warmup",
]

_results: weakref.WeakKeyDictionary[nn.Module, Result] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Options:
    budget: str | float = budget.DEFAULT
    precision: Precision = "default"
    inplace: bool = False  # take the model over, and make no copy of its weights
    strict: bool = False  # raise on a call that the kernels cannot take
    output: str | Path | None = None  # a folder to write the result to, as a package
    target: str | None = None  # a card to write untimed kernels for, such as "h100"
    domains: Mapping[str, Domain] = field(default_factory=dict)
    progress: Callable[[str], None] = lambda text: None


def optimize(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> nn.Module:
    """A module that computes what `model` does, as fast as Burnish can make it for inputs like these.

    A keyword that names a field of `Options` is an option, unless the model has a parameter of that name. Options may
    also come together, as `burnish_options=Options(...)`. Every other keyword is an input.
    """
    wrapped = _as_module(model, "optimize takes a module or a function")
    if "train" in kwargs and "train" not in binding.parameters_of(wrapped) and kwargs.pop("train"):
        raise BurnishError("Burnish optimizes inference only: train=True is not supported.")
    options = _take_options(Options, wrapped, kwargs)
    if module.disabled():
        return module.finish(model, "eager", None, options.inplace)
    seconds, folder = budget.seconds(options.budget), options.output and Path(options.output)
    if folder:
        writer.replaceable_files(folder)

    instance = Instance(wrapped, args, kwargs, _settings(wrapped, (args, kwargs), options))
    name = _name(model)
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
    fast = module.finish(model, result.winner, kernels, options.inplace, options.strict)
    _results[fast] = result
    return fast


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Rules):
    precision: Precision = "default"
    domains: Mapping[str, Domain] = field(default_factory=dict)
    constraints: Mapping[str, Any] | None = None  # what a file would declare as CONSTRAINTS


class _Session:
    """Keeps the last check's workers, so that the next starts at once, and its problem if that is unchanged."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.checker: Checker | None = None
        self.key: Any = None

    def check(self, name: str, instance: Instance, submission: Submission, rules: Rules) -> Finding:
        device = instance.settings.device
        with self.lock:
            if self.checker is None or self.key != (device, default_home(), os.getpid()):
                self.close()
                self.checker, self.key = Checker(device), (device, default_home(), os.getpid())
                self.folder = tempfile.TemporaryDirectory(prefix="burnish-")
                atexit.register(self.close)
            problem = LiveProblem(name=name, settings=instance.settings, path=Path(self.folder.name, "problem.pt"))
            problem.save(instance)
            with problem.path.open("rb") as file:
                problem = dataclasses.replace(problem, content=hashlib.file_digest(file, "sha256").hexdigest())
            try:
                return self.checker.check(problem, submission, rules)
            except KeyboardInterrupt:  # a worker may be in the middle of its answer
                self.close()
                raise

    def close(self) -> None:
        if self.checker is not None and self.key[-1] == os.getpid():
            self.checker.close()
            self.folder.cleanup()
        self.checker = None


_session = _Session()


def check(
    reference: Callable[..., Any], candidate: Callable[..., Any] | str | Path, /, *args: Any, **kwargs: Any
) -> Finding:
    """Whether `candidate` computes what `reference` does on inputs like these, and how fast. True if it is accepted.

    The candidate is a module, a function, or a path as the command line takes it. Keywords are read as `optimize`
    reads them, with the fields of `CheckOptions`.
    """
    wrapped = _as_module(reference, "check takes a module or a function as the reference")
    options = _take_options(CheckOptions, wrapped, kwargs)
    instance = Instance(wrapped, args, kwargs, _settings(wrapped, (args, kwargs), options))
    options.validate(instance.settings.device)
    if isinstance(candidate, (str, Path)):
        submission = read_submission(candidate)
    elif callable(candidate):
        with blamed_on("Copying the candidate for its own process"):
            submission = Submission(name=_name(candidate), form="object", payload=pickling.dumps(candidate))
    else:
        raise BurnishError(f"A candidate is a module, a function or a path, not {candidate!r}.")
    if options.constraints is not None:
        constraints = validated(Constraints, dict(options.constraints), "constraints")
        submission = dataclasses.replace(submission, constraints=constraints)
    return _session.check(_name(reference), instance, submission, options)


def _as_module(model: Any, expected: str) -> nn.Module:
    if not callable(model) or isinstance(model, type):
        raise BurnishError(f"{expected}, not {model!r}.")
    return binding.as_module(model)


AnyOptions = typing.TypeVar("AnyOptions", Options, CheckOptions)


def _take_options(kind: type[AnyOptions], model: nn.Module, kwargs: dict[str, Any]) -> AnyOptions:
    """Remove the keywords that are options from `kwargs`, which leaves the model's inputs."""
    names = {option.name for option in dataclasses.fields(kind)} - set(binding.parameters_of(model))
    chosen = {name: kwargs.pop(name) for name in names & kwargs.keys()}
    return dataclasses.replace(kwargs.pop("burnish_options", kind()), **chosen)


def _name(model: Any) -> str:
    return getattr(model, "__name__", type(model).__name__)


def result_of(fast: nn.Module) -> Result:
    """The times, errors and source behind a module that `optimize` returned."""
    if fast not in _results:
        raise BurnishError("This module was not returned by burnish.optimize.")
    return _results[fast]


def _settings(model: nn.Module, inputs: Any, options: Options | CheckOptions) -> Settings:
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
