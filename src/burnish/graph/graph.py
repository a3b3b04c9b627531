"""A captured program as plain data, which can be sent between processes, hashed, run and printed."""

import functools
import importlib
import keyword
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from burnish.problem.candidate import digest
from burnish.problem.sizes import PREFIX, Range, Size
from burnish.problem.tensors import Meta
from burnish.torch_private import OpOverload, named_arguments, writes_arguments

CONCATENATIONS = ("cat", "concat", "concatenate")
LAYERS = ("gru", "lstm", "rnn_tanh", "rnn_relu")
"""Calls that are loops themselves."""
SMALL_BYTES = 2**16
"""A tensor of this size is worth keeping whatever it follows from."""


@dataclass(frozen=True)
class Ref:
    """An argument that names an earlier value."""

    name: str


def _mapped(kind: type, argument: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(argument, kind):
        return function(argument)
    if isinstance(argument, (list, tuple)):
        items = [_mapped(kind, item, function) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    if isinstance(argument, dict):
        return {key: _mapped(kind, item, function) for key, item in argument.items()}
    return argument


map_refs, map_sizes = functools.partial(_mapped, Ref), functools.partial(_mapped, Size)


def names_in(argument: Any) -> list[str]:
    """The values that an argument names, in order, once each."""
    found: dict[str, None] = {}
    map_refs(argument, lambda ref: found.setdefault(ref.name))
    return list(found)


@functools.cache
def resolve(target: str) -> Any:
    """The function behind a name such as `torch.ops.aten.add.Tensor` or `operator.mul`."""
    module, *path = target.split(".")
    return functools.reduce(getattr, path, importlib.import_module(module))


@dataclass(frozen=True)
class _ByName:
    """PyTorch pickles a memory format as part of whichever module imported torch first, which may be the user's."""

    value: torch.memory_format

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (str(self.value),)


@dataclass(frozen=True)
class Node:
    outputs: tuple[str, ...]
    target: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    unpacks: bool = False  # whether it returns a sequence, one item for each output
    module: str = field(default="", repr=False)  # the path of the submodule that ran it
    line: str = field(default="", repr=False)  # where the user wrote it, as file:line

    def __reduce__(self) -> tuple[Any, ...]:
        args, kwargs = _mapped(torch.memory_format, (self.args, dict(self.kwargs)), _ByName)
        return Node, (self.outputs, self.target, args, kwargs, self.unpacks, self.module, self.line)

    @property
    def op(self) -> str:
        """`add` for `torch.ops.aten.add.Tensor`. Operators from elsewhere keep their full name."""
        return self.target.split(".")[3] if self.target.startswith("torch.ops.aten.") else self.target

    @functools.cached_property
    def reads(self) -> list[str]:
        return names_in((self.args, dict(self.kwargs)))

    @property
    def varies(self) -> bool:
        """Whether a size that varies is among its arguments."""
        found: list[Size] = []
        map_sizes((self.args, dict(self.kwargs)), found.append)
        return bool(found)

    @property
    def overload(self) -> OpOverload | None:
        """None for Python's own operators, and for custom ones that this process has not registered."""
        function = resolve(self.target) if self.target.startswith(("torch.ops.aten.", "torch.ops.prims.")) else None
        return function if isinstance(function, OpOverload) else None

    @property
    def named(self) -> dict[str, Any]:
        assert self.overload is not None
        return named_arguments(self.overload, self.args, dict(self.kwargs))

    @property
    def writes(self) -> str | None:
        """The value that it changes in place."""
        return self.args[0].name if self.overload is not None and writes_arguments(self.overload) else None

    @property
    def is_random(self) -> bool:
        if self.overload is None or torch.Tag.nondeterministic_seeded not in self.overload.tags:
            return False
        named = self.named
        return named.get("train") is not False and named.get("dropout_p", named.get("dropout")) != 0

    @property
    def is_view(self) -> bool:
        """A backward graph may take one of a number, which does not count."""
        return self.overload is not None and (self.overload.is_view or self.op == "_unsafe_view") and bool(self.reads)

    @property
    def is_pointwise(self) -> bool:
        return self.overload is not None and (torch.Tag.pointwise in self.overload.tags or self.op == "_to_copy")

    @property
    def is_pure(self) -> bool:
        """Whether it may be moved, repeated or dropped."""
        return self.overload is not None and bool(self.outputs) and not self.writes and not self.is_random

    def renamed(self, names: Mapping[str, str]) -> "Node":
        args, kwargs = rename((self.args, dict(self.kwargs)), names)
        return replace(self, outputs=tuple(names.get(name, name) for name in self.outputs), args=args, kwargs=kwargs)


def rename(argument: Any, names: Mapping[str, str]) -> Any:
    return map_refs(argument, lambda ref: Ref(names.get(ref.name, ref.name)))


@dataclass(frozen=True)
class Graph:
    """Calls in order. Writes to inputs and buffers are in-place calls; everything else is functional."""

    inputs: tuple[str, ...]
    weights: Mapping[str, str]  # frozen tensors: the name here, and the key under which a candidate is given it
    state: Mapping[str, str]  # likewise, for buffers that the program writes to
    nodes: tuple[Node, ...]
    outputs: tuple[Any, ...]
    metas: Mapping[str, Meta] = field(default_factory=dict)  # of tensors whose shape does not depend on values
    sizes: tuple[Range, ...] = ()  # those that vary; shapes, arguments and outputs may be written in them
    lean: bool = False  # whether large weights are read as they lie, since memory is too dear for repacked copies
    placed: tuple[str, ...] = ()  # outputs of a region, for which its caller may hand it the memory among the state

    @functools.cached_property
    def digest(self) -> str:
        return digest(self)

    @property
    def written(self) -> set[str]:
        return {node.writes for node in self.nodes if node.writes}

    @property
    def devices(self) -> set[str]:
        """Those of every tensor but the frozen ones."""
        return {self.metas[name].device for name in self.names() if name in self.metas and name not in self.weights}

    @property
    def has_fp32_for_cudnn(self) -> bool:
        """Whether it has a convolution or a recurrent layer in fp32, where PyTorch allows TF32 by default."""
        own = (node for node in self.nodes if node.op.startswith("conv") or node.op in LAYERS)
        return any(name in self.metas and self.metas[name].dtype == torch.float32 for n in own for name in n.outputs)

    @property
    def takes_default_dtype(self) -> bool:
        """Whether some call makes floats out of none, and is not told of which kind."""

        def floats(names: Iterable[str]) -> bool:
            return any(name in self.metas and self.metas[name].dtype.is_floating_point for name in names)

        made = (node for node in self.nodes if floats(node.outputs) and not floats(node.reads))
        return any(not any(isinstance(own, torch.dtype) for own in (*n.args, *n.kwargs.values())) for n in made)

    @property
    def arguments(self) -> tuple[dict[str, Meta], dict[str, Meta | int], list[Meta]]:
        """The weights, state and inputs that a candidate for it is given."""
        weights, state = ({key: self.metas[name] for name, key in own.items()} for own in (self.weights, self.state))
        return weights, {**state, **self.example_sizes}, [self.metas[name] for name in self.inputs]

    @property
    def example_sizes(self) -> dict[str, int]:
        return {own.name: own.example for own in self.sizes}

    @property
    def size_places(self) -> dict[str, tuple[int, int]]:
        """The input and the dimension that show each size. A region may need some that none of its inputs shows."""
        shapes = [self.metas[name].shape if name in self.metas else () for name in self.inputs]
        shown = {size: (place, shape.index(size)) for place, shape in reversed([*enumerate(shapes)]) for size in shape}
        return {own.name: shown[own.size] for own in self.sizes if own.size in shown}

    def at(self, values: Mapping[str, int] | None = None) -> "Graph":
        """With fixed sizes: these, or the example's. Only such a graph can be run."""
        if not self.sizes:
            return self

        def fixed(argument: Any) -> Any:
            return map_sizes(argument, lambda size: size.at(values or {}))

        nodes = tuple(replace(node, args=fixed(node.args), kwargs=fixed(dict(node.kwargs))) for node in self.nodes)
        metas = {name: meta.resized(fixed) for name, meta in self.metas.items()}
        return replace(self, nodes=nodes, outputs=fixed(self.outputs), metas=metas, sizes=())

    def may_repack(self, name: str) -> bool:
        return not self.lean or (name in self.metas and self.metas[name].nbytes <= SMALL_BYTES)

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    def readers(self) -> dict[str, list[Node | None]]:
        """The nodes that read each value. None stands for the caller."""
        found: dict[str, list[Node | None]] = {name: [None] for name in names_in(self.outputs)}
        for node in self.nodes:
            for name in node.reads:
                found.setdefault(name, []).append(node)
        return found

    def names(self) -> Iterator[str]:
        yield from (*self.inputs, *self.weights, *self.state)
        for node in self.nodes:
            yield from node.outputs

    def pruned(self) -> "Graph":
        """Without the calls and weights that no output or write depends on."""
        needed, kept = set(names_in(self.outputs)), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs) or not (node.is_pure or node.target.startswith("operator.")):
                needed.update(node.reads)
                kept.append(node)
        weights = {name: key for name, key in self.weights.items() if name in needed}
        return replace(self, nodes=tuple(reversed(kept)), weights=weights)


class Names:
    """Hands out identifiers that are unique, and safe to use in generated Python."""

    RESERVED = frozenset(
        "aten conform device float inputs math operator packed prepare range run state tl torch triton weights".split()
    )

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*taken, *self.RESERVED}
        self.counts: dict[str, int] = {}

    @classmethod
    def spellings(cls, inputs: Collection[str]) -> dict[str, str]:
        """The inputs by their own names, and by those of the user's that were reserved."""
        written = {stem: name for name in inputs if (stem := name.removesuffix("_1")) in cls.RESERVED}
        return written | {name: name for name in inputs}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[\W_]+", "_", hint, flags=re.ASCII).strip("_")
        if not stem or stem[0].isdigit() or f"{stem}_".startswith(PREFIX):
            stem = f"t{stem}"
        name = stem
        while name in self.taken or keyword.iskeyword(name):
            self.counts[stem] = self.counts.get(stem, 0) + 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name
