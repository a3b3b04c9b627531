"""A verified plan, its packed weights, and the checks that decide whether a call may use them."""

import contextlib
import copy
import functools
import itertools
import operator
import os
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from . import binding, interpreter, trees
from .replay import Pass, Replayer, Run
from .watching import Sketcher, Watch, all_that_holds, changeable, guard_on


class FallbackWarning(UserWarning):
    """A call went to the original model, because it lies outside what was verified."""


class FallbackError(RuntimeError):
    """The same, with `strict=True`."""


def allows_tf32(kind: str) -> bool:
    """In "products" or in "convolutions". Reading `allow_tf32` raises once the newer flags have been set."""
    backends: Any = torch.backends
    flags = [backends.cuda.matmul] if kind == "products" else [backends.cudnn.conv, backends.cudnn.rnn]
    return all(own.fp32_precision == "tf32" for own in flags)


@dataclass
class Kernels:
    """A verified plan, and the conditions under which it was verified."""

    plan: Any  # a module with prepare(weights) and run(packed, state, inputs)
    interface: Mapping[str, Any]
    constants: Mapping[str, torch.Tensor] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernels":
        return self

    def is_too_random(self) -> bool:
        return getattr(self.plan, "ATOMIC", False) and torch.are_deterministic_algorithms_enabled()

    def is_too_coarse(self) -> bool:
        return not all(map(allows_tf32, self.interface.get("tf32_by_flags", ())))

    def runs_on(self, device: torch.device) -> bool:
        if self.interface["device"] == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
            interpreter.repair()
            return True
        if device.type != self.interface["device"]:
            return False
        return device.type != "cuda" or list(torch.cuda.get_device_capability(device)) == self.interface["capability"]


class Accelerator:
    """One module's packed weights, and the checks that decide whether a call may use them."""

    def __init__(self, model: nn.Module, kernels: Kernels, strict: bool) -> None:
        self.kernels, self.strict = kernels, strict
        self.lock = threading.RLock()  # held while a call is admitted, and not while it runs
        self.names = binding.positional_names(model)
        self.fallbacks, self.reason = 0, ""
        saved = kernels.interface["outputs"]
        self.saved = pytree.treespec_loads(saved) if saved else None
        self.shown: dict[torch.device, pytree.TreeSpec] = {}  # by a call of the original, where none could be saved
        self.forget()

    def nesting(self, device: torch.device) -> pytree.TreeSpec | None:
        """That of the results, if it is known yet."""
        return self.shown.get(device) if self.saved is None else self.saved

    def forget(self) -> None:
        self.watch: Watch | None = None
        self.tensors: list[torch.Tensor] = []
        self.versioned: list[torch.Tensor] = []
        self.stamps: list[int] = []
        self.mismatch: str | None = None
        self.packed: dict[torch.device, Any] = {}
        self.replayers: dict[torch.device, Replayer] = {}
        self.sketcher = Sketcher()
        # For each kind of call: the guard on its tensors, their device, and their order among the plan's inputs.
        self.admitted: dict[Any, tuple[Callable[..., bool], torch.device, list[int]]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        twin = copy.copy(self)
        twin.lock = threading.RLock()
        twin.forget()
        return twin

    def refresh(self, model: nn.Module) -> None:
        """Notice a changed attribute, hook or weight. Cheap when nothing has changed."""
        if self.watch and self.watch.is_unchanged() and self._stamps() == self.stamps:
            return
        self.forget()
        interface = self.kernels.interface
        self.mismatch = binding.difference(interface["model"], binding.fingerprint(model))
        helpers = binding.helpers_in(model) if interface["settings"] else {}
        watched: list[Any] = []
        for path, settings in interface["settings"].items():
            now = {name: getattr(helpers.get(path), name, None) for name in settings}
            expected = {f"{path}.{name}": text for name, text in settings.items()}
            found = {f"{path}.{name}": str(binding.setting(value)) for name, value in now.items()}
            self.mismatch = self.mismatch or binding.difference(expected, found)
            watched += [getattr(helpers.get(path), "__dict__", {}).values(), *changeable(now.values())]
        self.watch = Watch([*all_that_holds(model), *watched])
        if self.mismatch is None:
            tensors = binding.named_tensors(model)
            self.weights = {path: tensors[path].detach() for path in interface["weights"] if path in tensors}
            self.state = {path: tensors[path] for path in interface["state"]}
            self.tensors = [tensors[path] for path in self.weights]
            self.versioned = [tensor for tensor in self.tensors if not tensor.is_inference()]
            self.stamps = self._stamps()

    def _stamps(self) -> list[int]:
        return [*map(torch.Tensor.data_ptr, self.tensors), *map(operator.attrgetter("_version"), self.versioned)]

    def admit(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[torch.Tensor], torch.device, str | None]:
        """A call's input tensors and their device; and why it must go to the original, if it must."""
        facts: list[Any] = [torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cuda", "cpu"))]
        facts += torch.get_default_dtype(), self.kernels.is_too_random(), self.kernels.is_too_coarse()
        given: list[torch.Tensor] = []
        try:
            self.sketcher.add([args, kwargs], facts, given)
            facts += [tensor.shape for tensor in given] if self.kernels.interface["sizes"] else []
        except TypeError:
            facts = []
        known = self.admitted.get(key := tuple(facts))
        if known and known[0](*given):  # the usual call, which costs microseconds this way
            _, device, order = known
            inputs = [given[place] for place in order]
            return inputs, device, self._sharing(inputs)
        arguments = binding.by_name(self.names, args, kwargs)
        inputs = trees.tensors_in([arguments.get(name) for name in self.kernels.interface["inputs"]])
        device, reason = self.device_of(inputs), self._objection(arguments, inputs)
        places = {id(tensor): place for place, tensor in enumerate(given)}
        plain = len(places) == len(given) and all(tensor.layout == torch.strided for tensor in given)
        if key and not reason and plain and places.keys() == set(map(id, inputs)):
            self.admitted[key] = guard_on(given), device, [places[id(tensor)] for tensor in inputs]
        return inputs, device, reason or self._sharing(inputs)

    def _sharing(self, inputs: list[torch.Tensor]) -> str | None:
        written = self.kernels.interface["written"]
        storages = [*map(torch.UntypedStorage.data_ptr, map(torch.Tensor.untyped_storage, inputs))] if written else []
        if len(set(storages)) < len(storages) and any(storages.count(storages[place]) > 1 for place in written):
            return "an input that the model writes to shares its memory with another"
        return None

    def _objection(self, arguments: dict[str, Any], inputs: list[torch.Tensor]) -> str | None:
        if self.mismatch:
            return self.mismatch
        if objection := self._other_inputs(arguments, inputs):
            return objection
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return "an input requires gradients, and only inference was verified"
        device = self.device_of(inputs)
        if not self.kernels.runs_on(device):
            return self._misplaced(device)
        placed = itertools.chain(inputs, self.tensors[:1])
        if any(tensor.device != device and tensor.dim() > 0 for tensor in placed):
            return "the tensors are on several devices"
        if torch.is_autocast_enabled(device.type):
            return "autocast is on"
        if self.kernels.is_too_random():
            return "deterministic algorithms are asked for, and the kernels add in no fixed order"
        if self.kernels.is_too_coarse():
            return "TF32 is turned off, but was allowed when the kernels were verified"
        now, verified = str(torch.get_default_dtype()), self.kernels.interface.get("default_dtype")
        if verified and now != verified:
            return f"the default dtype is {now}, but {verified} was verified"
        return None

    def _other_inputs(self, arguments: dict[str, Any], inputs: list[torch.Tensor]) -> str | None:
        """A size that may vary, and that is within its range, counts as the example's."""
        interface, shapes = self.kernels.interface, [list(tensor.shape) for tensor in inputs]
        for size in interface["sizes"]:
            places = [(place, dim) for place, dim in size["places"] if place < len(inputs) and dim < len(shapes[place])]
            seen = sorted({shapes[place][dim] for place, dim in places})
            if len(seen) > 1 or not all(size["low"] <= own <= size["high"] for own in seen):
                values = " and ".join(map(str, seen))
                return f"{size['name']} is {values}, but one size from {size['low']} to {size['high']} was verified"
            for place, dim in places:
                shapes[place][dim] = size["example"]
        expected, rest = interface["inputs"], iter(shapes)
        found = {name: trees.signature(arguments[name], rest) for name in expected if name in arguments}
        name = next((name for name in {**expected, **arguments} if found.get(name, ()) != expected.get(name)), None)
        if name is None:
            return None
        sides = trees.signature(arguments[name]) if name in arguments else "absent", expected.get(name, "none")
        now, was = (textwrap.shorten(str(side), 300) for side in sides)
        return f"the input {name} is {now}, but {was} was verified"

    def _misplaced(self, device: torch.device) -> str:
        return f"the tensors are on {device}, but the kernels were made for {self.kernels.interface['card']}"

    def device_of(self, inputs: list[torch.Tensor]) -> torch.device:
        tensors = [tensor for tensor in (*inputs, *self.tensors[:1]) if tensor.dim() > 0] or inputs
        return tensors[0].device if tensors else torch.device(self.kernels.interface["device"])

    @contextlib.contextmanager
    def _modes(self, device: torch.device) -> Iterator[None]:
        with contextlib.ExitStack() as modes:  # each is entered only if it changes something
            if torch.is_grad_enabled():
                modes.enter_context(torch.no_grad())
            if device.type == "cuda" and device.index != torch.cuda.current_device():
                modes.enter_context(torch.cuda.device(device))
            if self.kernels.interface["tf32"] and not allows_tf32("products"):
                modes.enter_context(_tf32_products())
            yield

    def _packed(self, device: torch.device) -> Any:
        if device in self.packed:
            return self.packed[device]
        constants = {key: value.to(device) for key, value in self.kernels.constants.items()}
        with self._modes(device):
            packed = self.kernels.plan.prepare(self.weights | constants)
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():  # they have values only once that graph is replayed
                return packed
            torch.cuda.current_stream(device).synchronize()  # other streams may read them at once
        return self.packed.setdefault(device, packed)

    def prepared(self, device: torch.device) -> Run:
        """The plan on these weights."""
        if device in self.replayers:
            return self.replayers[device]
        plan, written = self.kernels.plan, self.kernels.interface["written"]
        run = functools.partial(plan.run, self._packed(device), self.state)
        if getattr(plan, "REPLAY", False) and device.type == "cuda" and device in self.packed:
            training = Pass(**facts) if (facts := self.kernels.interface.get("training")) else None
            return self.replayers.setdefault(device, Replayer(run, written, list(self.state.values()), training))
        return run

    def call(self, run: Run, inputs: list[torch.Tensor], device: torch.device, call: tuple[Any, Any]) -> Any:
        with self._modes(device):
            outputs = run(inputs)
        if names := self.kernels.interface["holders"]:
            arguments = binding.by_name(self.names, *call)
            holders = {trees.stand_in(number): arguments[name] for number, name in enumerate(names)}
            outputs = [holders.get(output, output) if isinstance(output, str) else output for output in outputs]
        nesting = self.nesting(device)
        assert nesting is not None
        return outputs[0] if nesting.is_leaf() else nesting.unflatten(outputs)

    def warm_up(self, model: nn.Module) -> None:
        """Run the kernels once on zeros, with copies of whatever they write to."""
        with self.lock:
            self.refresh(model)
            if self.mismatch:
                return self.fall_back(self.mismatch)
            device = self.device_of([])
            if not self.tensors:  # with no weights to say where it runs
                device = torch.empty(0, device=device if torch.cuda.is_available() else "cpu").device
            if not self.kernels.runs_on(device):
                return self.fall_back(self._misplaced(device))
            inputs = list(trees.zeros_for(list(self.kernels.interface["inputs"].values()), device))
            state = {path: tensor.clone() for path, tensor in self.state.items()}
            with self._modes(device), torch.random.fork_rng([device] * (device.type == "cuda")):
                self.kernels.plan.run(self._packed(device), state, inputs)

    def fall_back(self, reason: str) -> None:
        self.fallbacks, self.reason = self.fallbacks + 1, reason
        if self.strict:
            raise FallbackError(f"The kernels cannot take this call: {reason}.")
        if self.fallbacks == 1:
            warnings.warn(f"Running the original model: {reason}.", FallbackWarning, stacklevel=5)


@contextlib.contextmanager
def _tf32_products() -> Iterator[None]:
    flags = torch.backends.cuda.matmul
    before, flags.allow_tf32 = flags.fp32_precision, True
    try:
        yield
    finally:
        flags.allow_tf32, flags.fp32_precision = False, before
