"""Running nodes on meta tensors while recording a stage for each operator."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from burnish import torch_private
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, op, rounded
from burnish.compiler.ir.index import Axis, Index, constant, unflatten, weighted
from burnish.compiler.ir.stages import Stage, axes_for, indices_of
from burnish.compiler.lowering.packings import Geometry, Packing
from burnish.errors import describe
from burnish.graph.graph import Graph, Names, Node, Ref
from burnish.graph.stand_ins import StandIns
from burnish.problem.tensors import Meta
from burnish.torch_private import OpOverload, TorchDispatchMode, pytree

DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)

Rule = Callable[..., Any]
"""Takes the `Lowering`, the result's `Meta` (or a list of them), then the operator's arguments in schema order.
It returns `NotImplemented` to have the operator decomposed after all."""

RULES: dict[str, Rule] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
"""Our own, in PyTorch's operators."""


class Unsupported(Exception):
    """The node stays a PyTorch call."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register for `add` (every overload), `max.dim` (one), or `prims.iota`."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def broadcast(operand: Any, indices: Sequence[Index], dtype: torch.dtype) -> Expr:
    """An element of a tensor or number under PyTorch's broadcasting, in `dtype`."""
    if not isinstance(operand, Tensor):
        return const(operand, dtype)
    own = indices[len(indices) - len(operand.shape) :]
    return cast(operand[[index if size > 1 else constant(0) for index, size in zip(own, operand.shape)]], dtype)


class Lowering(TorchDispatchMode):
    def __init__(
        self,
        graph: Graph,
        names: Names,
        tf32: tuple[bool, bool],
        packing: Packing | None = None,
        separates: bool = False,
    ) -> None:
        """`tf32` says whether fp32 matrix products, and fp32 convolutions, may round their operands to TF32. With
        `separates`, a pool takes one dimension after another."""
        super().__init__()
        self.graph, self.names, self.readers = graph, names, graph.readers()
        self.tf32_products, self.tf32_convolutions = tf32
        self.packing, self.separates = packing, separates
        self.stages: list[Stage] = []
        self.blanks = StandIns(graph)
        self.checked: dict[tuple[Tensor, int], Tensor] = {}  # indices that are known to be within an extent
        self.convolutions: list[Geometry] = []
        self.tensors: dict[str, Tensor] = {}  # by their names in the graph
        self.node: Node | None = None
        self._stand_ins: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self._private: set[int] = set()  # stand-ins that nothing aliases, which a decomposition may update in place

    @property
    def node_dtype(self) -> torch.dtype:
        """The precision that the user sees this node's result in, whatever its decomposition works in."""
        assert self.node is not None
        return self.graph.metas[self.node.outputs[0]].dtype

    def tensor(self, name: str) -> Tensor:
        """A value of the graph. One that no node here has defined is an input."""
        if name not in self.tensors:
            self.tensors[name] = Tensor(name, _checked(self.graph.metas[name]))
        return self.tensors[name]

    def define(
        self, meta: Meta, value: Callable[[tuple[Index, ...]], Expr], axes: tuple[Axis, ...] | None = None
    ) -> Tensor:
        assert self.node is not None
        axes = axes_for(meta.shape) if axes is None else axes
        target = Tensor(self.names.fresh(self.node.op), Meta.dense(_checked(meta).shape, meta.dtype))
        element = cast(value(indices_of(axes)), meta.dtype)
        self.stages.append(Stage(target, axes, element))
        return target

    def pin(self, name: str, meta: Meta, value: Callable[[tuple[Index, ...]], Expr], rounds: bool = True) -> Tensor:
        """A tensor that is stored whatever inlining would do. With `rounds`, fp32 is rounded for the tensor cores."""
        axes, tf32 = axes_for(meta.shape), rounds and meta.dtype == torch.float32
        target = Tensor(self.names.fresh(name), meta, holds_tf32=tf32)
        element = value(indices_of(axes))
        self.stages.append(Stage(target, axes, op("to_tf32", element) if tf32 else element, pinned=True))
        return target

    def lower(self, node: Node) -> None:
        metas = self.graph.metas
        if node.overload is None or node.is_random or not node.outputs:
            raise Unsupported(node.target)
        needed = [name for name in node.outputs if not node.unpacks or name in self.readers]
        if any(name not in metas or not metas[name].numel for name in (*node.reads, *needed)):
            raise Unsupported("a tensor is empty, or its shape depends on values")
        if any(metas[name].dtype == torch.float8_e4m3fn for name in needed) and not (
            node.is_view or node.op == "index"
        ):
            raise Unsupported("fp8 is read, but never rounded to")
        self.node, self._private = node, set()
        args, kwargs = self.blanks.arguments(node)
        stand_ins = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        refs = [leaf for leaf in pytree.tree_leaves((node.args, dict(node.kwargs))) if isinstance(leaf, Ref)]
        self._record(stand_ins, [self.tensor(ref.name) for ref in refs])
        try:
            with self.blanks.calling():
                result = self.__torch_dispatch__(node.overload, (), args, kwargs)
        except Exception as error:  # PyTorch's meta functions and decompositions raise all kinds
            raise Unsupported(describe(error)) from error
        for name, stand_in in zip(node.outputs, result if node.unpacks else [result]):
            if name in needed:
                self._name(node, name, self._tensor_behind(stand_in))

    def apply(self, function: Callable[..., Any], *tensors: Any) -> Any:
        """Lower a function of PyTorch's operators. Its arguments and results may be lists of tensors."""
        stand_ins = pytree.tree_map(lambda tensor: self.blanks.empty(tensor.meta), tensors)
        self._record(stand_ins, tensors)
        with self.blanks.calling(), self:
            results = function(*stand_ins)
        return pytree.tree_map(self._tensor_behind, results)

    def _name(self, node: Node, name: str, source: Tensor) -> None:
        """Give a result the name and layout that it has in the graph."""
        if node.writes:
            self.tensors[name] = source
            return
        meta = self.graph.metas[name]
        if meta.shape != source.shape:
            raise Unsupported(f"the decomposition of {node.op} has another shape")
        target = self.tensors[name] = Tensor(name, _checked(meta))
        last = self.stages[-1] if self.stages else None
        is_stored = last and last.target is source and (last.reduction or last.at)
        if is_stored and not node.unpacks and source.meta.dtype == meta.dtype:
            self.stages[:] = [replace(own, target=target) if own.target is source else own for own in self.stages]
            return
        axes = axes_for(meta.shape)
        value = cast(source[indices_of(axes)], meta.dtype)
        explicit = node.op == "_to_copy" and self.tensor(node.reads[0]).meta.dtype != meta.dtype
        self.stages.append(Stage(target, axes, rounded(value, meta.dtype) if explicit else value))

    def _tensor_behind(self, stand_in: Any) -> Tensor:
        if id(stand_in) not in self._stand_ins:
            raise Unsupported("a decomposition made a tensor out of sight")
        return self._stand_ins[id(stand_in)][1]

    def _operand(self, value: Any) -> Any:
        return self._tensor_behind(value) if isinstance(value, torch.Tensor) else self.blanks.number(value)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = str(func).removeprefix("aten.")
        family = name.rpartition(".")[0]
        found = RULES.get(name) or RULES.get(family)
        if found is None and (family in ("reshape", "_unsafe_view") or torch_private.is_always_view(func)):
            return self._view(func, args, kwargs)
        if found is None and torch_private.writes_arguments(func):
            return self._in_place(family, name.rpartition(".")[2], args, kwargs)
        if found is not None:
            result = func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
            named = torch_private.named_arguments(func, args, kwargs)
            operands = pytree.tree_map(self._operand, list(named.values()))
            if (tensors := found(self, pytree.tree_map(self.blanks.meta, result), *operands)) is not NotImplemented:
                self._record(result, tensors)
                self._private.update(map(id, pytree.tree_leaves(result)))
                return result
        with self:
            own = DECOMPOSITIONS.get(family)
            result = own(*args, **kwargs) if own else torch_private.decompose(func, args, kwargs)
        if result is NotImplemented:
            raise Unsupported(name)
        return result

    def _record(self, stand_ins: Any, tensors: Any) -> None:
        for stand_in, tensor in zip(pytree.tree_leaves(stand_ins), pytree.tree_leaves(tensors), strict=True):
            self._stand_ins[id(stand_in)] = (stand_in, tensor)

    def _view(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every view at once: taken of a dense tensor, its strides and offset say which element each index means."""
        source = self._tensor_behind(args[0])
        dense = self.blanks.empty(Meta.dense(source.shape, source.meta.dtype))
        views = pytree.tree_leaves(func(dense, *args[1:], **kwargs))
        if "as_strided" in str(func) or any(view.dtype != source.meta.dtype for view in views):
            raise Unsupported(f"{func} depends on the layout in memory")

        def defined(view: torch.Tensor) -> Tensor:
            meta, first = self.blanks.meta(view), self.blanks.number(view.storage_offset())
            if not meta.numel:
                return source
            return self.define(meta, lambda at: source[unflatten(weighted(at, meta.strides) + first, source.shape)])

        result = pytree.tree_map(lambda view: view.detach(), func(*args, **kwargs))  # never the argument itself
        self._private.discard(id(args[0]))
        self._record(result, list(map(defined, views)))
        return result

    def _in_place(self, family: str, overload: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        functional = getattr(getattr(torch.ops.aten, family.removesuffix("_"), None), overload, None)
        if id(args[0]) not in self._private or functional is None or not family.endswith("_"):
            raise Unsupported(f"{family} writes to a tensor that others may see")
        result = self.__torch_dispatch__(functional, (), args, kwargs)
        if result.shape != args[0].shape:
            raise Unsupported(f"{family} changes a shape in place")
        self._record(args[0], self._tensor_behind(result))
        return args[0]


def _checked(meta: Meta) -> Meta:
    if meta.dtype not in DTYPES:
        raise Unsupported(str(meta.dtype))
    return meta
