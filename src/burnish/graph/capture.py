"""From a model to a `Graph`, through `torch.export`."""

import contextlib
import io
import itertools
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from burnish.errors import describe
from burnish.graph import caches, recurrent
from burnish.graph.graph import Graph, Names, Node, Ref
from burnish.problem import sizes
from burnish.problem.problem import Instance
from burnish.problem.tensors import Meta, tiled
from burnish.runtime import binding, results, trees
from burnish.torch_private import HigherOrderOperator, OpOverload, pytree, unvalidated_distributions

# Functional forms of the writes that touch only part of a tensor.
_PARTIAL_WRITES = ("index_copy", "index_put", "index_add", "scatter", "scatter_add")


class NotCapturable(Exception):
    """The model cannot be written as one graph, so only PyTorch itself can run it."""


@dataclass(frozen=True)
class Captured:
    graph: Graph
    constants: dict[str, torch.Tensor]  # weights that are no attribute of the model, such as literals
    nesting: str  # how the outputs are nested


class _Call(nn.Module):
    """The model as a function of its input tensors alone, without the hooks that will run around the kernels."""

    def __init__(self, instance: Instance, note: Callable[[str, set[str]], None]) -> None:
        """`note` gets the outputs' nesting, and which of the model's tensors were replaced beyond a graph's reach."""
        super().__init__()
        self.model, self.note = instance.model, note
        self.instance = lambda: instance  # hidden from export, which would lift the example inputs

    def forward(self, *inputs: torch.Tensor) -> list[Any]:
        before = binding.named_tensors(self.model)
        with recurrent.KeepingLayersWhole():
            leaves, nesting = results.flatten(self.instance().call(list(inputs), self._leaving_arguments))
        after = binding.named_tensors(self.model)
        replaced = {key for key, tensor in before.items() if after.get(key) is not tensor}
        if written := [key for key in sorted(replaced) if self._can_hold(key, before, after.get(key))]:
            # Results and new values may be views of the old ones.
            leaves, values = pytree.tree_map_only(torch.Tensor, torch.clone, (leaves, [after[key] for key in written]))
            for key, value in zip(written, values):
                path, _, name = key.rpartition(".")
                setattr(self.model.get_submodule(path), name, before[key].copy_(value))
        self.note(str(nesting), replaced - set(written))
        return leaves

    def _can_hold(self, key: str, before: Mapping[str, torch.Tensor], new: torch.Tensor | None) -> bool:
        """Export drops an assignment to a buffer, so it becomes a write, if the old tensor can stand for the new."""
        old = before[key]
        is_own = key in dict(self.model.named_buffers()) and sum(other is old for other in before.values()) == 1
        return is_own and new is not None and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)

    def _leaving_arguments(self, *args: Any, **kwargs: Any) -> Any:
        """A graph can write to their tensors, and change nothing else about them."""

        def contents() -> Any:
            shapes = itertools.repeat([0])  # export renames sizes as it finds them equal
            return trees.signature([args, kwargs], shapes), [*map(id, trees.tensors_in([args, kwargs]))]

        before, result = contents(), self.model.forward(*args, **kwargs)
        if contents() != before:
            raise RuntimeError("the model adds to an argument, or replaces what it holds")
        given = (own for own in pytree.tree_leaves([args, kwargs]) if trees.has_attributes(own))
        lasting = {*map(id, (*given, *binding.helpers_in(self.model).values()))}
        named = {*map(id, filter(trees.is_holder, (*args, *kwargs.values())))}
        if (lasting - named).intersection(map(id, results.flatten(result, lasting)[0])):
            raise RuntimeError("the model returns an object that it keeps or was given, for which a copy cannot stand")
        return result


def capture(instance: Instance) -> Captured:
    if instance.captured:
        return instance.captured
    own = binding.named_tensors(instance.model)
    if any(map(trees.is_special, (*instance.inputs, *own.values()))):
        raise NotCapturable("a weight or an input is of a tensor subclass that has operators of its own")
    inputs, varying = _for_export(instance)
    notes: list[tuple[str, set[str]]] = []
    try:
        outside_autocast = torch.autocast(torch.device(instance.settings.device).type, enabled=False)
        with (
            _quietly(),
            unvalidated_distributions(),
            torch.no_grad(),
            outside_autocast,
            caches.left_as_they_were(instance.model),
        ):
            # An empty table makes the graph functional and keeps operators such as attention whole.
            call = _Call(instance, lambda nesting, replaced: notes.append((nesting, replaced)))
            program = torch.export.export(call, inputs, dynamic_shapes=varying, strict=False).run_decompositions({})
    except Exception as error:
        raise NotCapturable(f"torch.export failed with {describe(error, 200)}") from error

    given = program.graph.find_nodes(op="placeholder")[len(program.graph_signature.input_specs) - len(inputs) :]
    pairs = (pair for node, shape in zip(given, instance.shapes) for pair in zip(node.meta["val"].shape, shape))
    reader = _Reader(program.graph_module, Names(), {str(symbol): size for symbol, size in pairs})
    arguments = binding.by_name(binding.positional_names(instance.model), instance.args, instance.kwargs)
    hints = iter(name for name, value in arguments.items() for _ in trees.tensors_in(value))
    input_names, weights, constants, by_target = [], {}, {}, {}
    for spec, placeholder in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")):
        if spec.kind == InputKind.USER_INPUT:
            input_names.append(reader.define(placeholder, next(hints)))
            by_target[placeholder.name] = input_names[-1]
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR) and spec.target:
            key = spec.target.removeprefix("model.")
            if key not in own:  # export has no name for a global or a closure
                key = next(
                    (path for path, tensor in own.items() if _is_same(tensor, program.constants[spec.target])), key
                )
            by_target[spec.target] = reader.define(placeholder, key)
            if key not in own:
                constant = constants[key] = program.constants[spec.target].detach()
                if constant.dim() == 0:  # a literal, which may well be on the CPU
                    reader.literal(placeholder, constant, torch.device(instance.settings.device))
            weights[by_target[spec.target]] = key
        else:
            raise NotCapturable(f"the model has an input of kind {spec.kind.name}")

    outputs = []
    for spec, value in zip(program.graph_signature.output_specs, reader.read()):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(value)
        elif spec.target in by_target:
            reader.nodes.append(Node((), "torch.ops.aten.copy_.default", (Ref(by_target[spec.target]), value)))
        else:
            raise NotCapturable(f"the model has an output of kind {spec.kind.name}")
    written = {node.writes for node in reader.nodes}
    state = {name: weights.pop(name) for name in list(weights) if name in written}
    if any(key in constants or key.startswith("<") for key in state.values()):
        raise NotCapturable("the model writes to a tensor that is not one of its attributes")
    graph = Graph(tuple(input_names), weights, state, tuple(reader.nodes), tuple(outputs), reader.metas, instance.sizes)
    graph = _write_in_place(graph).pruned()
    nesting, replaced = notes[0]
    # That is harmless only for a plain attribute whose old value is never read.
    if lost := replaced & {*graph.weights.values(), *graph.state.values(), *dict(instance.model.named_buffers())}:
        raise NotCapturable(
            f"the model assigns a new tensor to {min(lost)}, which only a buffer of fixed shape can take"
        )
    return Captured(graph, {key: value for key, value in constants.items() if key in graph.weights.values()}, nesting)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Where a branch depends on values, export prints all of the graph so far."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        yield


def _for_export(instance: Instance) -> tuple[tuple[torch.Tensor, ...], Any]:
    """The inputs, and which of their dimensions vary. Export takes one tensor passed twice for a single input, and a
    dimension of one for a fixed one."""
    inputs = tuple(tensor.detach() for tensor in instance.inputs)
    if not instance.sizes:
        return inputs, None
    dims = {own.size: torch.export.Dim(own.name, min=own.low, max=max(own.high, 3)) for own in instance.sizes}
    varying = tuple({dim: dims[size] for dim, size in enumerate(shape) if size in dims} for shape in instance.shapes)
    shapes = ([max(n, 2) if dim in own else n for dim, n in enumerate(x.shape)] for x, own in zip(inputs, varying))
    return tuple(map(tiled, inputs, shapes)), (varying,)


def read_calls(calls: fx.GraphModule, known: Mapping[str, Any]) -> tuple[Graph, list[torch.Tensor]]:
    """A graph of ATen calls; and the tensors that it holds, which become its last inputs. `known` gives the size for
    each of its symbols. An input that is one becomes a vector of that length."""
    reader = _Reader(calls, Names(), known)
    held = {node: operator.attrgetter(node.target)(calls) for node in calls.graph.find_nodes(op="get_attr")}
    inputs = tuple(reader.define(node, node.name) for node in (*calls.graph.find_nodes(op="placeholder"), *held))
    if not all(isinstance(value, torch.Tensor) for value in held.values()):
        raise NotCapturable("it holds a graph of its own, as a conditional does")
    device = next((meta.device for meta in reader.metas.values()), "cpu")
    for node, name in zip(calls.graph.find_nodes(op="placeholder"), inputs):
        if (size := reader.size(node.meta.get("val"))) is not None:
            reader.values[node], reader.metas[name] = size, Meta.dense((size,), torch.bool, device)
    if not all(name in reader.metas for name in inputs):
        raise NotCapturable("one of its inputs is not a dense tensor of a known size")
    outputs, ranges = reader.read(), tuple(sorted(sizes.ranges_in(known.values())))
    graph = Graph(inputs, {}, {}, tuple(reader.nodes), outputs, reader.metas, ranges)
    readers = graph.readers()
    nodes = (replace(n, outputs=()) if n.op == "copy_" and n.outputs[0] not in readers else n for n in graph.nodes)
    graph = replace(graph, nodes=tuple(nodes))
    return _write_in_place(graph).pruned(), list(held.values())


def ignores_mode(instance: Instance, graph: Graph) -> bool:
    """Whether the graph is the same in training and in evaluation mode. Too slow to find out for a large one."""
    if (
        instance.from_backend
        or len(graph.nodes) > 100
        or any("batch_norm" in node.op or "dropout" in node.op for node in graph.nodes)
    ):
        return False
    modules = {module for _, module, _ in binding.modules_in(instance.model)}
    try:
        for module in modules:
            module.training = not module.training
        return capture(replace(instance, captured=None)).graph.digest == graph.digest
    except NotCapturable:
        return False
    finally:
        for module in modules:
            module.training = not module.training


def _is_same(first: torch.Tensor, second: Any) -> bool:
    return first is second or (Meta.of(first) == Meta.of(second) and first.data_ptr() == second.data_ptr())


class _Reader:
    """Turns the calls of an FX graph into nodes."""

    def __init__(self, module: fx.GraphModule, names: Names, known: Mapping[str, Any]) -> None:
        """`known` says what PyTorch's symbols stand for."""
        self.module, self.names, self.known = module, names, known
        self.values: dict[fx.Node, Any] = {}
        self.nodes: list[Node] = []
        self.metas: dict[str, Meta] = {}

    def define(self, node: fx.Node, hint: str) -> str:
        name = self._name(hint, node.meta.get("val"))
        self.values[node] = Ref(name)
        return name

    def literal(self, node: fx.Node, value: torch.Tensor, device: torch.device) -> None:
        options = {"dtype": value.dtype, "device": device}
        name = self.define(node, "literal")
        self.nodes.append(Node((name,), "torch.ops.aten.full.default", ([], value.item()), options))

    def _name(self, hint: str, example: Any) -> str:
        name = self.names.fresh(hint)
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            with contextlib.suppress(ValueError):  # its shape depends on values
                self.metas[name] = Meta.of(example).resized(lambda size: sizes.from_torch(size, self.known))
        return name

    def size(self, example: Any) -> Any:
        """None unless it is an integer that follows from the inputs' shapes."""
        with contextlib.suppress(ValueError):
            return sizes.from_torch(example, self.known) if isinstance(example, torch.SymInt) else None
        return None

    def read(self) -> tuple[Any, ...]:
        """Read every call, and return the outputs."""
        for node in self.module.graph.nodes:
            if node.op == "get_attr" and node not in self.values:
                self.values[node] = self._subgraph(operator.attrgetter(node.target)(self.module))
            elif node.op == "call_function" and node.target != torch.ops.aten._assert_tensor_metadata.default:
                self._call(node)
        return tuple(pytree.tree_leaves(self._argument(self.module.graph.output_node().args[0])))

    def _subgraph(self, module: Any) -> Graph:
        if not isinstance(module, fx.GraphModule):
            raise NotCapturable(f"the graph holds a {type(module).__name__}")
        inner = _Reader(module, self.names, {})
        inputs = tuple(inner.define(node, node.name) for node in module.graph.find_nodes(op="placeholder"))
        outputs = inner.read()
        if not isinstance(module.graph.output_node().args[0], (list, tuple)):
            outputs = outputs[0]
        return Graph(inputs, {}, {}, tuple(inner.nodes), outputs)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self.values[argument]
        if isinstance(argument, (list, tuple)):
            items = [self._argument(item) for item in argument]
            return items if isinstance(argument, list) else tuple(items)
        if isinstance(argument, dict):
            return {key: self._argument(item) for key, item in argument.items()}
        return argument

    def _call(self, node: fx.Node) -> None:
        args, kwargs = self._argument(node.args), self._argument(node.kwargs)
        if node.target is operator.getitem and isinstance(args[0], tuple):
            self.values[node] = args[0][args[1]]
            return
        example, hint = node.meta.get("val"), re.sub(r"(_default)?(_\d+)?$", "", node.name)
        if (size := self.size(example)) is not None:
            self.values[node] = size
            return
        unpacks = isinstance(example, (list, tuple))
        if isinstance(example, (list, tuple)):
            outputs = tuple(self._name(hint, item) for item in example)
            self.values[node] = tuple(map(Ref, outputs))
        else:
            outputs = (self.define(node, hint),) if node.users or example is not None else ()
        path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0].partition(".")[2]
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        lines = [f"{file}:{line}" for file, line in frames if not re.search(r"/torch/|/burnish/(graph|problem)/", file)]
        self.nodes.append(Node(outputs, _target(node.target), args, kwargs, unpacks, path, lines[-1] if lines else ""))


def _target(function: Any) -> str:
    if function == torch.ops.aten.view.default:  # a library's result may be laid out otherwise than it was in capture
        return "torch.ops.aten.reshape.default"
    if isinstance(function, OpOverload):
        return f"torch.ops.{recurrent.ORIGINALS.get(function, function)}"
    if isinstance(function, HigherOrderOperator) and not function.name().startswith("triton_kernel_wrapper"):
        return f"torch.ops.higher_order.{function.name()}"
    module = getattr(function, "__module__", "").lstrip("_")
    if module in ("operator", "math", "torch"):
        return f"{module}.{function.__name__}"
    raise NotCapturable(f"the graph calls {function}, which has no name outside this process")


def _write_in_place(graph: Graph) -> Graph:
    """Undo the copy of a whole cache that functionalization puts around a write to part of it."""
    for copy in [node for node in graph.nodes if node.op == "copy_"]:
        target, update = copy.args[0].name, graph.producers().get(copy.args[1].name)
        if update is None or update.op not in _PARTIAL_WRITES or update.args[0] != Ref(target):
            continue
        sole_reader = all(reader in (update, copy) for reader in graph.readers()[target])
        if not sole_reader or Ref(update.outputs[0]) in graph.outputs:
            continue
        in_place = replace(update, target=update.target.replace(f".{update.op}.", f".{update.op}_."))
        nodes = tuple(in_place if node is update else node for node in graph.nodes if node is not copy)
        graph = replace(graph, nodes=nodes)
    return graph
