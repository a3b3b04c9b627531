"""Inside a cell: each form of candidate, as a function of input tensors with a place for every weight."""

import functools
import importlib.util
import inspect
import pickle
import re
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from burnish.device import cuda_cpp
from burnish.graph.graph import Names
from burnish.judge.foreign.guards import Bands, Breach
from burnish.judge.foreign.protocol import Brief, Fitting
from burnish.judge.runners import undo_reassignment
from burnish.problem.candidate import Candidate
from burnish.problem.problem import Instance
from burnish.problem.tensors import Meta
from burnish.runtime import binding


class Adapter:
    """`places` has the candidate's own tensor for each of the reference's weights and buffers that it takes."""

    def __init__(self, brief: Brief) -> None:
        self.brief, self.bands = brief, Bands()
        self.places: dict[str, torch.Tensor] = {}
        self.template = Instance(nn.Identity(), *pickle.loads(brief.call), brief.settings)  # type: ignore[call-arg]

    def _hold(self, keys: Any) -> None:
        device = self.brief.settings.device
        self.places = {key: self.bands.allocate(key, self.brief.tensors[key], device) for key in keys}

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        for key, place in self.places.items():
            place.copy_(values[key])

    def fitting(self) -> Fitting:
        return Fitting(paths=dict.fromkeys(self.places, ""))

    def prepare(self) -> None:
        """Untimed work on frozen weights."""

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        raise NotImplementedError


class _Module(Adapter):
    def __init__(self, brief: Brief, build: Callable[[], nn.Module], is_class: bool = False) -> None:
        super().__init__(brief)
        self.build, self.prepared, self.is_class = build, False, is_class
        self._build()

    def fitting(self) -> Fitting:
        return Fitting(kind="class" if self.is_class else "module", paths=self.paths)

    def _build(self) -> None:
        self.model = self.build()
        self.brief.settings.place_model(self.model)
        for path, module in self.model.named_modules():
            module.training = self.brief.training.get(path, self.brief.training[""])
        own = binding.named_tensors(self.model)
        self.paths = match(self.brief.tensors, own)
        self.places = {key: own[path] for key, path in self.paths.items()}

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        if self.prepared:  # it may have repacked its weights in place
            self._build()
        super().load(values)

    def prepare(self) -> None:
        if callable(prepare := getattr(self.model, "prepare", None)) and not inspect.signature(prepare).parameters:
            self.prepared = True
            prepare()

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        args, kwargs = self.template.arguments(inputs)
        result = self.template.naming_holders(self.model)(*args, **kwargs)
        for key in self.brief.state:
            if not self.paths.get(key, "<").startswith("<"):
                undo_reassignment(self.model, self.paths[key], self.places[key])
        accelerator: Any = vars(self.model).get("_accelerator")
        if accelerator and accelerator.fallbacks:
            raise Breach("failed", f"it fell back to the original, which tests nothing: {accelerator.reason}")
        return result


class _Function(Adapter):
    """Takes weights as further parameters, `linear.weight` as `linear_weight`; or reads them as globals."""

    def __init__(self, brief: Brief, function: Callable[..., Any]) -> None:
        super().__init__(brief)
        self.function, wrapped = function, binding.as_module(function)
        self._hold(key for key in brief.tensors if identifier(key) in binding.parameters_of(wrapped))
        self.keywords = {identifier(key): place for key, place in self.places.items()}
        outside = binding.named_tensors(wrapped)
        self.places |= {key: outside[path] for key, path in match(self._unplaced(), outside).items()}

    def _unplaced(self) -> dict[str, Meta]:
        return {key: meta for key, meta in self.brief.tensors.items() if key not in self.places}

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        args, kwargs = self.template.arguments(inputs)
        return self.template.naming_holders(self.function)(*args, **kwargs, **self.keywords)


class _Plan(Adapter):
    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self.plan = Candidate.model_validate_json(brief.submission.payload).load()
        self._hold(brief.tensors)

    def prepare(self) -> None:
        self.packed = self.plan.prepare(dict(self.places))

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        return self.plan.run(self.packed, self.places, inputs)


class _CudaFile(Adapter):
    def __init__(self, brief: Brief, path: Path) -> None:
        super().__init__(brief)
        assert brief.submission.launches is not None
        self.description = brief.submission.launches
        names = [launch.kernel for launch in self.description.launch]
        code = cuda_cpp.compile_file(path, names, torch.cuda.get_device_capability())
        self.kernels = [cuda_cpp.Kernel(code, name) for name in names]
        words = set(re.findall(r"\w+", self.description.model_dump_json()))
        self._hold(key for key in brief.tensors if identifier(key) in words)
        self.scope: dict[str, Any] = {identifier(key): place for key, place in self.places.items()}
        self.scope |= {name: getattr(np, name) for name in ("int32", "int64", "uint32", "uint64", "float32", "float64")}
        self.inputs = {own: brief.input_names.index(name) for own, name in Names.spellings(brief.input_names).items()}
        self.scope |= {"torch": torch, "cdiv": lambda size, step: -(-size // step)}

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        args, kwargs = self.template.arguments(inputs)
        scope = self.scope | {"args": args} | kwargs | {name: inputs[place] for name, place in self.inputs.items()}

        def value(expression: int | str) -> Any:
            return eval(_compiled(expression), scope) if isinstance(expression, str) else expression

        for name, expression in self.description.buffers.items():
            scope[name] = value(expression)
        for kernel, launch in zip(self.kernels, self.description.launch):
            grid, block, arguments = ([*map(value, part)] for part in (launch.grid, launch.block, launch.arguments))
            kernel(grid, block, value(launch.shared_bytes), arguments)
        return [*map(value, self.description.returns)]


@functools.cache
def _compiled(expression: str) -> types.CodeType:
    return compile(expression, "the launch description", "eval")


def identifier(key: str) -> str:
    return re.sub(r"\W+", "_", key).strip("_")


def match(wanted: Mapping[str, Meta], own: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The candidate's path for each key: by name, then by the name's ending, then by shape in order of definition."""
    tests: list[Callable[[str, str], bool]] = [
        lambda key, path: key == path,
        lambda key, path: identifier(key) == identifier(path),
        lambda key, path: f".{path}".endswith(f".{key}"),
        lambda key, path: identifier(key).split("_")[-1] == identifier(path).split("_")[-1],
        lambda key, path: isinstance(own[path], nn.Parameter),
    ]
    paths: dict[str, str] = {}
    for test in tests:
        taken = {id(own[path]) for path in paths.values()}
        for key, meta in wanted.items():
            for path in () if key in paths else own:
                alike = own[path].shape == meta.shape and own[path].is_floating_point() == meta.dtype.is_floating_point
                if alike and (key == path or id(own[path]) not in taken) and test(key, path):
                    paths[key] = path
                    taken.add(id(own[path]))
                    break
    return paths


def _imported(path: Path) -> types.ModuleType:
    """As a package's own module, so that relative imports of siblings work as well as absolute ones."""
    sys.path.insert(0, str(path.parent))
    spec: Any = importlib.util.spec_from_file_location("candidate", path, submodule_search_locations=[str(path.parent)])
    module = sys.modules["candidate"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def adapt(brief: Brief, sources: Path) -> Adapter:
    submission = brief.submission
    if submission.form == "plan":
        return _Plan(brief)
    if submission.form == "cuda":
        return _CudaFile(brief, sources / submission.main)
    if submission.form == "object":
        found = pickle.loads(submission.payload)
        if isinstance(found, nn.Module):
            return _Module(brief, lambda: pickle.loads(submission.payload))
    else:
        module = _imported(sources / submission.main)
        if submission.form == "package":
            return _Module(brief, lambda: module.apply(pickle.loads(brief.init or b""), inplace=True))
        if (found := getattr(module, submission.entry, None)) is None:
            hint = " For a function, name it as file.py:function" * (submission.entry == "ModelNew")
            raise Breach("failed", f"it defines no {submission.entry}.{hint}".rstrip("."))
    if isinstance(found, nn.Module):
        return _Module(brief, lambda: found)
    if isinstance(found, type) and issubclass(found, nn.Module):

        def build() -> nn.Module:
            args, kwargs = pickle.loads(brief.init) if brief.init else ((), {})
            torch.manual_seed(0)
            return found(*args, **kwargs)

        return _Module(brief, build, is_class=True)
    return _Function(brief, found)
