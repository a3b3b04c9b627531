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

from burnish import training
from burnish.agent.sequel import Continuation
from burnish.errors import BurnishError
from burnish.graph.capture import Captured, NotCapturable, capture
from burnish.judge.foreign.finding import Finding
from burnish.package import writer
from burnish.problem import pickling, varying
from burnish.problem.candidate import digest
from burnish.problem.live import LiveProblem
from burnish.problem.problem import Domain, Instance, Precision, blamed_on
from burnish.problem.submission import Constraints, Submission, read_submission, validated
from burnish.report.tables import markdown
from burnish.runtime import binding, module, trees
from burnish.runtime.guards import FallbackError as FallbackError
from burnish.runtime.guards import FallbackWarning as FallbackWarning
from burnish.runtime.module import fallbacks as fallbacks
from burnish.runtime.module import warmup as warmup
from burnish.search import budget
from burnish.search.checking import Checker, Rules
from burnish.search.live import Options, kernels_of, search, settings_for
from burnish.search.llm import LLM as LLM
from burnish.search.result import Result
from burnish.store.store import default_home

_results: weakref.WeakKeyDictionary[nn.Module, Result] = weakref.WeakKeyDictionary()


def optimize(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> nn.Module:
    """A module that computes what `model` does, as fast as Burnish can make it for inputs like these.

    A keyword that names a field of `Options` is an option, unless the model has a parameter of that name. Options may
    also come together, as `burnish_options=Options(...)`. Every other keyword is an input.
    """
    wrapped = _as_module(model, "optimize takes a module or a function")
    options = _take_options(Options, wrapped, kwargs)
    if module.disabled():
        return module.finish(model, "eager", None, options.inplace or options.train)
    budget.seconds(options.budget)
    settings = settings_for(wrapped, (args, kwargs), options.precision, options.domains)
    settings = dataclasses.replace(settings, inplace=options.inplace)
    sequel = _sequel(options, settings.device)
    if options.train:
        return training.optimize(wrapped, args, kwargs, options)
    if folder := options.output and Path(options.output):
        writer.replaceable_files(folder)
    instance = varying.described(Instance(wrapped, args, kwargs, settings), options.dynamic, options.examples)
    try:
        captured = capture(instance)
    except NotCapturable:
        captured = None
    key = _content_key(instance, captured) if captured else None
    result = search(_name(model), dataclasses.replace(instance, captured=captured), key, options)
    if sequel:
        with tempfile.TemporaryDirectory(prefix="burnish-") as scratch:
            problem = LiveProblem(name=_name(model), settings=settings, path=Path(scratch, "problem.pt"))
            problem.save(instance)
            result = sequel.run(problem, key or scratch, result, options.progress)
    if folder:
        writer.write(folder, settings, None, result, markdown(result))
    fast = module.finish(
        model, result.winner, kernels_of(result), options.inplace, options.strict, bool(instance.sizes)
    )
    _results[fast] = result
    return fast


def _sequel(options: Options, device: str) -> Continuation | None:
    if not (options.llm or options.start_from):
        return None
    if options.train or options.target:
        raise BurnishError("llm and start_from time inference, so they take no target or train.")
    return Continuation(options.llm if isinstance(options.llm, LLM) else LLM(options.llm), device, options.start_from)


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
    instance = Instance(
        wrapped, args, kwargs, settings_for(wrapped, (args, kwargs), options.precision, options.domains)
    )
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
    wrapped = binding.as_module(model)
    if any(isinstance(part, torch.jit.ScriptModule) for part in wrapped.modules()):
        raise BurnishError("Burnish cannot take TorchScript. Give it the module as it was before it was scripted.")
    return wrapped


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
        raise BurnishError(
            "This module was not returned by burnish.optimize for inference. See burnish.backend.outcomes."
        )
    return _results[fast]


def _content_key(instance: Instance, captured: Captured) -> str:
    """Only the graph says for certain what a live model computes. One that has none is never reused."""
    raw = (value.cpu().contiguous().view(-1).view(torch.uint8).numpy() for value in captured.constants.values())
    call = trees.signature([instance.args, instance.kwargs, binding.positional_names(instance.model)])
    constants = [hashlib.sha256(array.data).hexdigest() for array in raw]
    return digest(
        captured.graph.digest,
        captured.nesting,
        constants,
        call,
        [[tensor.shape for tensor in inputs] for inputs in instance.examples],
        binding.fingerprint(instance.model),
        instance.settings.anywhere,
    )
