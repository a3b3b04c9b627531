"""The oracle: the captured graph in fp64, with everything that depends on a dtype or on chance pinned."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from burnish.graph.execute import call, execute
from burnish.graph.graph import Graph, Node, Ref
from burnish.problem.tensors import Meta
from burnish.torch_private import is_out_of_memory, named_arguments, pytree

_PROMOTED = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_CHOICES = ("topk", "sort", "argsort", "argmax", "argmin", "max.dim", "min.dim", "kthvalue", "median.dim")
_PRODUCTS = ("matmul", "mm", "bmm", "mv", "dot", "linear", "einsum", "mul")

Watcher = Callable[[Node, torch.Tensor], None]
"""Sees the scores that each discrete choice is made on."""


def promote(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_PROMOTED.get(value.dtype, value.dtype))
    return _PROMOTED.get(value, value) if isinstance(value, torch.dtype) else value


def is_choice(node: Node) -> bool:
    """Whether its last output holds indices chosen by comparing the values in its first argument."""
    return node.op in _CHOICES or node.target.removeprefix("torch.ops.aten.") in _CHOICES


def chosen_scores(node: Node, scores: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    dim = node.named["dim"]
    if dim is None or scores.dim() == 0:
        return scores.flatten()[indices]
    kept = indices if indices.dim() == scores.dim() else indices.unsqueeze(dim)
    return scores.gather(dim, kept).reshape(indices.shape)


def steering_choices(graph: Graph) -> list[Node]:
    """Choices, such as a router's, whose indices go on to shape other results."""
    readers = graph.readers()
    return [node for node in graph.nodes if is_choice(node) and any(readers.get(node.outputs[-1], ()))]


def reference_choices(graph: Graph, values: Mapping[str, Any], watch: Watcher | None = None) -> dict[str, torch.Tensor]:
    """The indices that the steering choices make in the model's own precision."""
    steering = {node.outputs[-1] for node in steering_choices(graph)}
    made = {}

    def step(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = call(node, args, kwargs)
        if is_choice(node):
            if watch:
                watch(node, args[0])
            if node.outputs[-1] in steering:
                made[node.outputs[-1]] = result[-1] if node.unpacks else result
        return result

    execute(graph, values, step)
    return made


def is_maskable(node: Node) -> bool:
    """Whether it is a sum of products, of which a kernel may skip those that have a factor of zero."""
    if node.op == "scaled_dot_product_attention":
        return not node.is_random and bool(node.named["is_causal"] or node.named["attn_mask"])
    return node.op in _PRODUCTS and (node.op != "mul" or len(node.reads) == 2)


def _masked_call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    assert node.overload is not None
    named = named_arguments(node.overload, args, kwargs)
    if node.op == "scaled_dot_product_attention":
        return _masked_attention(**named)
    if node.op == "einsum":
        return _masked(lambda *factors: torch.einsum(args[0], *factors), args[1])
    dtype = torch.result_type(*args[:2])  # a mask may be boolean
    product = _masked(lambda *factors: call(node, factors, {}), [factor.to(dtype) for factor in args[:2]])
    return product if named.get("bias") is None else product + named["bias"]


def _masked(contract: Callable[..., torch.Tensor], factors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A contraction in which zero times anything is zero. The same contraction counts the terms of each kind."""
    if not all(factor.is_floating_point() for factor in factors) or all(f.isfinite().all() for f in factors):
        return contract(*factors)

    def total(part: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return contract(*(part(factor).double() for factor in factors))

    def finite(factor: torch.Tensor) -> torch.Tensor:
        return factor.nan_to_num(0.0, 0.0, 0.0)

    numbers = total(lambda factor: factor.abs() > 0)
    infinities = numbers - total(lambda factor: finite(factor) != 0)
    balance = total(lambda factor: factor.nan_to_num().sign()) - total(lambda factor: finite(factor).sign())
    undefined = (total(lambda factor: factor != 0) > numbers) | (balance.abs() < infinities)
    return torch.where(infinities > 0, balance * math.inf, total(finite)).masked_fill(undefined, math.nan)


def _masked_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    """A query does not see the keys and values that are hidden from it, whatever they hold."""
    if options["enable_gqa"]:
        key, value = (heads.repeat_interleave(query.shape[-3] // heads.shape[-3], -3) for heads in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if options["scale"] is None else options["scale"])
    mask = options["attn_mask"]
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1) & options["is_causal"]
    if mask is not None:
        hidden = hidden | (~mask if mask.dtype == torch.bool else mask.isneginf())
        scores = scores if mask.dtype == torch.bool else scores + mask
    return _masked(torch.matmul, [scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0), value])


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """cuDNN does not search meanwhile: trying its fp64 algorithms would take longer than using the slowest."""
    before = torch.get_default_dtype(), torch.backends.cudnn.benchmark
    torch.set_default_dtype(dtype)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_default_dtype(before[0])
        torch.backends.cudnn.benchmark = before[1]


def _restored(value: torch.Tensor, meta: Meta) -> torch.Tensor:
    """With the strides that it had, too: a library's attention, for one, wants the rows of its mask padded."""
    if value.dtype == meta.dtype or value.shape != meta.shape:
        return value.to(meta.dtype)
    distinct, restored = tuple(slice(None if stride else 1) for stride in meta.strides), meta.empty(value.device)
    restored[distinct] = value[distinct]
    return restored


@dataclass
class Oracle:
    graph: Graph
    pins: Mapping[str, torch.Tensor] = field(default_factory=dict)
    watch: Watcher | None = None
    unpromoted: set[str] = field(default_factory=set)  # operators that turned out to have no fp64 form
    frugal: bool = False  # values wait in the host's memory, and the device holds only one call's at a time
    masking: bool = False  # within a contraction, an exact zero times NaN or an infinity is zero
    give_way: Callable[[], None] = lambda: None  # called before each call

    def run(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, torch.Tensor]]:
        """The outputs, and the final value of each tensor that is written to. `values` stay as they are.

        Each call's arguments are promoted only for that call, so the weights never exist in fp64 all at once.
        """
        kept = {name: values[name] for name in self.graph.written if name in values}
        written = {name: promote(value.cpu() if self.frugal else value).clone() for name, value in kept.items()}
        with _default_dtype(torch.float64):
            step = self._frugal_step if self.frugal else self._step
            return list(execute(self.graph, {**values, **written}, step)), written

    def _frugal_step(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that does not fit on the device even by itself runs on the CPU."""

        def moved(tree: Any, device: str) -> Any:
            return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)

        if node.is_view:
            return self._step(node, args, kwargs)
        meta = self.graph.metas.get(node.outputs[0]) if node.outputs else None
        if meta and not node.writes:
            try:
                return moved(self._step(node, *moved((args, kwargs), meta.device)), "cpu")
            except RuntimeError as error:
                if not is_out_of_memory(error) or node.is_random:  # the CPU would draw other numbers
                    raise
        on_host = {"device": torch.device("cpu")} if "device" in kwargs else {}
        return self._step(node, *moved((args, kwargs | on_host), "cpu"))

    def _step(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.give_way()
        if node.op == "native_dropout" and node.is_random:
            kept = self._as_written(node, args, kwargs)[1]
            return promote(args[0]) * kept * (1 / (1 - args[1]) if args[1] < 1 else 0), kept
        if node.is_random or node.target.endswith("view.dtype"):
            return self._as_written(node, args, kwargs)
        if node.is_view:
            return call(node, args, kwargs)
        wide_args, wide_kwargs = pytree.tree_map(promote, self._with_constants(node, args, kwargs))
        if is_choice(node):
            if self.watch:
                self.watch(node, wide_args[0])
            if (indices := self.pins.get(node.outputs[-1])) is not None:
                return (chosen_scores(node, wide_args[0], indices), indices) if node.unpacks else indices
        try:
            return (_masked_call if self.masking and is_maskable(node) else call)(node, wide_args, wide_kwargs)
        except Exception as error:
            if is_out_of_memory(error) or node.writes:
                raise
            self.unpromoted.add(node.op.removeprefix("torch.ops."))
            return self._as_written(node, args, kwargs)

    def _as_written(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def restore(written: Any, value: Any) -> Any:
            if isinstance(written, (list, tuple)):
                return [restore(*pair) for pair in zip(written, value)]
            meta = self.graph.metas.get(written.name) if isinstance(written, Ref) else None
            return _restored(value, meta) if meta else value

        kwargs = {key: restore(node.kwargs[key], value) for key, value in kwargs.items()}
        with _default_dtype(torch.float32):
            return call(node, tuple(restore(node.args, args)), kwargs)

    def _with_constants(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments, with the defaults that follow from the original dtype spelled out."""
        meta = self.graph.metas.get(node.outputs[0]) if node.outputs else None
        if meta is None or meta.dtype not in _PROMOTED:
            return args, kwargs
        if node.op == "rms_norm" and node.named["eps"] is None:
            return args[:3], {**kwargs, "eps": torch.finfo(torch.float32).eps}  # 16-bit inputs are computed in fp32
        if node.op == "nan_to_num":
            limit, named = torch.finfo(meta.dtype).max, node.named
            high, low = (named[key] if named[key] is not None else sign * limit for key, sign in _INFINITIES)
            return (args[0], named["nan"], high, low), {}
        return args, kwargs


_INFINITIES = (("posinf", 1), ("neginf", -1))
