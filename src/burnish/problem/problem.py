"""A problem: a model, example inputs, and the settings under which it is judged."""

import abc
import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from burnish.errors import BurnishError, describe
from burnish.problem.sizes import Range, ranges_in
from burnish.problem.tensors import Meta
from burnish.runtime import binding, results, trees
from burnish.runtime.replay import Pass
from burnish.torch_private import is_out_of_memory

Precision = Literal["default", "tf32", "bf16", "fp16", "fp8"]
Domain = Literal["real", "weight", "saved", "positive", "unit", "discrete", "fixed"]
"""What values a tensor may take: any; what a weight is given; the example's, except within a region; above zero; in
(0, 1); the example's, reordered; only the example's."""

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str = "cpu"
    dtype: torch.dtype | None = None
    eval: bool = False
    precision: Precision = "default"
    tf32_convolutions: bool = True  # PyTorch's default
    tf32_by_flag: bool = False  # whether the precision is tf32 only because the caller had set PyTorch's flag
    domains: Mapping[str, Domain] = field(default_factory=dict)
    inplace: bool = False  # whether the result takes the weights over, and so should keep no second copy of them
    # The caller's defaults for new tensors. A graph shows what follows from them, so they are no part of any key.
    default_dtype: torch.dtype = field(default=torch.float32, repr=False)
    makes_on_device: bool = field(default=False, repr=False)

    @property
    def anywhere(self) -> "Settings":
        """The same on every GPU of a machine."""
        return replace(self, device=self.device.partition(":")[0])

    def apply(self) -> None:
        """Set this process's seed, default dtype and precision flags. As under `torch.compile`, distributions do not
        check their arguments."""
        torch.distributions.Distribution.set_default_validate_args(False)
        torch.set_default_dtype(self.default_dtype)
        torch.manual_seed(0)
        torch.backends.cuda.matmul.allow_tf32 = self.precision != "default"
        torch.backends.cudnn.allow_tf32 = self.tf32_convolutions

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().to(self.device, self.dtype if tensor.is_floating_point() else None)
        return tensor.contiguous() if tensor.layout == torch.strided and Meta.of(tensor).overlaps else tensor

    def place_model(self, model: nn.Module) -> None:
        for tensor in binding.named_tensors(model).values():
            tensor.data = self.place(tensor)
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()


@dataclass
class Instance:
    """A problem brought to life on its device."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: Settings
    file: str | None = None  # the one that defines it
    init: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # what the model was constructed with
    shapes: tuple[tuple[int, ...], ...] = ()  # of the inputs, with the sizes that vary; may be empty if none does
    examples: Sequence[list[torch.Tensor]] = ()  # the inputs of further calls
    captured: Any = None  # what `capture` would return, if that is known already
    from_backend: bool = False  # whether it is one of the backend's graphs, which Dynamo guards
    training: Pass | None = None  # its part in a training step

    @property
    def sizes(self) -> tuple[Range, ...]:
        return tuple(sorted(ranges_in(size for shape in self.shapes for size in shape)))

    @property
    def inputs(self) -> list[torch.Tensor]:
        return trees.tensors_in((self.args, self.kwargs))

    def arguments(self, inputs: list[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example call, with other tensors in place of its own."""
        if not self.kwargs and all(isinstance(arg, torch.Tensor) for arg in self.args):
            return tuple(inputs), {}  # timed calls come through here
        remaining = iter(inputs)
        return trees.map_tensors(lambda _: next(remaining), (self.args, self.kwargs))

    @functools.cached_property
    def holders(self) -> list[str]:
        """The arguments that are objects with tensors in them."""
        arguments = binding.by_name(binding.positional_names(self.model), self.args, self.kwargs)
        return [name for name, value in arguments.items() if trees.is_holder(value)]

    def naming_holders(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """The same, but where it returns one of its `holders`, that has a stand-in."""

        def call(*args: Any, **kwargs: Any) -> Any:
            given = binding.by_name(binding.positional_names(self.model), args, kwargs)
            names = {id(given[name]): trees.stand_in(number) for number, name in enumerate(self.holders)}
            return results.mapped(lambda leaf: names.get(id(leaf), leaf), model(*args, **kwargs), names)

        return call if self.holders else model

    def call(self, inputs: list[torch.Tensor], model: Any = None) -> Any:
        """Run the model, or a stand-in for it, at the problem's precision. Results keep the model's own dtype."""
        args, kwargs = self.arguments(inputs)
        model = self.naming_holders(self.model if model is None else model)
        if self.settings.makes_on_device:
            model = functools.partial(_with_default_device, self.settings.device, model)
        if (half := _AUTOCAST.get(self.settings.precision)) is None:
            return model(*args, **kwargs)
        with torch.autocast(torch.device(self.settings.device).type, half, cache_enabled=False):
            result = model(*args, **kwargs)
        if any(tensor.dtype == half for tensor in (*inputs, *self.model.parameters())):
            return result
        return results.mapped(lambda own: own.float() if torch.is_tensor(own) and own.dtype == half else own, result)


def _with_default_device(device: str, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.device(device):
        return model(*args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class Problem(abc.ABC):
    """A recipe for an `Instance`, small enough to send to a worker. There is a subclass for each format."""

    name: str
    path: Path
    settings: Settings

    @abc.abstractmethod
    def read(self) -> Instance:
        """The model and inputs as the user wrote them."""

    def load(self) -> Instance:
        """The model and inputs on the chosen device, in the chosen dtype and mode."""
        settings = self.settings
        settings.apply()
        instance = self.read()
        with blamed_on(f"{self.name}: moving the model to {settings.device}"):
            settings.place_model(instance.model)
            calls = (instance.args, instance.kwargs, instance.examples)
            instance.args, instance.kwargs, instance.examples = trees.map_tensors(settings.place, calls)
        if settings.eval:
            instance.model.eval()
        return instance


@contextlib.contextmanager
def files_read() -> Iterator[set[str]]:
    """The modules imported and the data files opened within. Audit hooks cannot be removed, so this is for workers."""
    found: set[str] = set()
    opened: list[Any] = []
    before, listening = set(sys.modules), [True]
    sys.addaudithook(lambda event, args: opened.append(args[0]) if listening and event == "open" else None)
    yield found
    listening.clear()
    opened += [getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in sys.modules.keys() - before]
    paths = (os.path.abspath(path) for path in opened if isinstance(path, (str, os.PathLike)))
    found.update(
        p for p in paths if os.path.isfile(p) and not p.endswith(".pyc") and not p.startswith(("/proc", "/sys"))
    )


@contextlib.contextmanager
def blamed_on(action: str, file: str | None = None) -> Iterator[None]:
    """Report an exception from the user's code as bad input, with its line in `file`."""
    try:
        yield
    except BurnishError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise BurnishError(f"{action} ran out of memory. Make it smaller, for example with --set.") from error
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f" at line {lines[-1]}" if lines else ""
        raise BurnishError(f"{action} raised{where}: {describe(error)}") from error
