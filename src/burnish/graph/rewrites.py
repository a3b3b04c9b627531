"""Algebra that removes work. Each rewrite states an identity that holds for all weights and inputs.

A rewrite looks at one node and returns the value that replaces its first output, or None to decline.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from burnish.graph.execute import call, on_meta
from burnish.graph.graph import Graph, Names, Node, Ref, rename
from burnish.problem.tensors import Meta

_PRODUCTS = ("matmul", "mm", "bmm")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_BATCH_NORM = "_native_batch_norm_legit_no_training"


class Editor:
    """Looks around a graph, and writes the calls that replace one node."""

    def __init__(self, graph: Graph) -> None:
        self.metas = dict(graph.metas)
        self.graph = replace(graph, metas=self.metas)
        self.producers, self.readers = graph.producers(), graph.readers()
        self.names = Names(graph.names())
        self.frozen = set(graph.weights)
        for node in graph.nodes:
            if node.is_pure and node.reads and self.frozen.issuperset(node.reads):
                self.frozen.update(node.outputs)
        self.added: list[Node] = []

    def private(self, value: Any, ops: tuple[str, ...]) -> Node | None:
        """The call that made `value`, if it is one of `ops` and nothing else needs its result."""
        node = self.producers.get(value.name) if isinstance(value, Ref) else None
        if node is None or node.op not in ops or len(self.readers[value.name]) > 1:
            return None
        return node if self.is_static(node) else None

    def is_static(self, node: Node) -> bool:
        return all(name in self.metas for name in (*node.reads, *node.outputs[:1]))

    def is_frozen(self, *values: Ref | None) -> bool:
        return all(value is None or value.name in self.frozen for value in values)

    def meta(self, value: Ref) -> Meta:
        return self.metas[value.name]

    def add(self, op: str, *args: Any, **kwargs: Any) -> Ref:
        node = Node((self.names.fresh(op.split(".")[0]),), f"torch.ops.aten.{op}", args, kwargs)
        device = self.metas[node.reads[0]].device
        self.metas[node.outputs[0]] = replace(Meta.of(call(node, *on_meta(self.graph, node))), device=device)
        self.added.append(node)
        if self.frozen.issuperset(node.reads):
            self.frozen.update(node.outputs)
        return Ref(node.outputs[0])

    def cast(self, value: Ref, dtype: torch.dtype) -> Ref:
        return value if self.meta(value).dtype == dtype else self.add("_to_copy.default", value, dtype=dtype)


Rewrite = Callable[[Editor, Node], Ref | None]


def reorder_products(editor: Editor, node: Node) -> Ref | None:
    """(A B) C = A (B C), in whichever order does least work on each call. Only the rounding changes."""
    if node.op not in _PRODUCTS:
        return None

    def factors(product: Node) -> list[Ref]:
        inner = [editor.private(value, _PRODUCTS) for value in product.args]
        return [ref for value, part in zip(product.args, inner) for ref in (factors(part) if part else [value])]

    def cost(first: int, middle: int, last: int) -> int:
        if editor.is_frozen(*chain[first : last + 1]):
            return 0
        batch = math.prod(torch.broadcast_shapes(*(shape[:-2] for shape in shapes[first : last + 1])))
        return batch * shapes[first][-2] * shapes[middle][-1] * shapes[last][-1]

    def written(product: Node, first: int) -> tuple[int, int]:
        """The cost of the order as written, and the place of its last factor."""
        left, right = (editor.private(value, _PRODUCTS) for value in product.args)
        left_cost, middle = written(left, first) if left else (0, first)
        right_cost, last = written(right, middle + 1) if right else (0, middle + 1)
        return left_cost + right_cost + cost(first, middle, last), last

    @functools.cache
    def best(first: int, last: int) -> tuple[int, int]:
        splits = range(first, last)
        return min(
            ((best(first, m)[0] + best(m + 1, last)[0] + cost(first, m, last), m) for m in splits), default=(0, 0)
        )

    def build(first: int, last: int) -> Ref:
        if first == last:
            return chain[first]
        middle = best(first, last)[1]
        return editor.add("matmul.default", build(first, middle), build(middle + 1, last))

    chain = factors(node)
    shapes = [editor.meta(value).shape for value in chain]
    if not 3 <= len(chain) <= 16 or min(map(len, shapes)) < 2:
        return None
    return build(0, len(chain) - 1) if best(0, len(chain) - 1)[0] < 0.8 * written(node, 0)[0] else None


def fold_batch_norm(editor: Editor, node: Node) -> Ref | None:
    """s (W x + b - mean) + beta = (s W) x + (s (b - mean) + beta), where s = gamma / sqrt(var + eps).

    The new weights are worked out in fp32 and rounded once.
    """
    layer = editor.private(node.args[0], (*_CONVOLUTIONS, "linear")) if node.op == _BATCH_NORM else None
    if layer is None or any(name in editor.readers for name in node.outputs[1:]):
        return None
    x, gamma, beta, mean, variance, _, eps = node.args
    source, weight, bias, *options = layer.named.values()
    rank = len(editor.meta(weight).shape)
    if not editor.is_frozen(weight, bias, gamma, beta, mean, variance) or len(editor.meta(x).shape) != rank:
        return None
    dtype = editor.meta(weight).dtype
    wide = functools.partial(editor.cast, dtype=torch.promote_types(dtype, torch.float32))
    scale = editor.add("rsqrt.default", editor.add("add.Tensor", wide(variance), eps))
    scale = editor.add("mul.Tensor", scale, wide(gamma)) if gamma else scale
    shift = editor.add("sub.Tensor", wide(bias), wide(mean)) if bias else editor.add("neg.default", wide(mean))
    shift = editor.add("mul.Tensor", shift, scale)
    shift = editor.add("add.Tensor", shift, wide(beta)) if beta else shift
    scaled = editor.add("mul.Tensor", weight, editor.add("reshape.default", scale, [-1] + [1] * (rank - 1)))
    op = layer.target.removeprefix("torch.ops.aten.")
    return editor.add(op, source, editor.cast(scaled, dtype), editor.cast(shift, dtype), *options)


def channels_last(editor: Editor, node: Node) -> Ref | None:
    """A convolution gives the same values in any layout. Libraries follow the weight's, and prefer channels last."""
    if node.op not in ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"):
        return None
    x, weight, *options = node.args
    layout = torch.channels_last if node.op.endswith("2d") else torch.channels_last_3d
    if not editor.is_frozen(weight) or len(editor.meta(x).shape) != len(editor.meta(weight).shape):
        return None
    weight = editor.add("clone.default", weight, memory_format=layout)
    return editor.add(node.target.removeprefix("torch.ops.aten."), x, weight, *options, **node.kwargs)


REWRITES: dict[str, Rewrite] = {rule.__name__: rule for rule in (reorder_products, fold_batch_norm, channels_last)}


def apply(graph: Graph, rewrite: Rewrite) -> Graph | None:
    """The graph with `rewrite` made wherever it fits, or None if it fits nowhere."""
    if any(node.op.startswith("as_strided") for node in graph.nodes):  # its meaning depends on layouts
        return None
    editor, nodes = Editor(graph), []
    names: dict[str, str] = {}
    for node in graph.nodes:
        node, editor.added = node.renamed(names), []
        editor.producers.update(dict.fromkeys(node.outputs, node))
        value = rewrite(editor, node) if node.is_pure and editor.is_static(node) else None
        if value is None:
            nodes.append(node)
            continue
        names[node.outputs[0]] = value.name
        editor.readers[value.name] = editor.readers.get(node.outputs[0], [])
        nodes += [replace(new, module=node.module, line=node.line) for new in editor.added]
    if not names:
        return None
    outputs = []
    for old, new in zip(graph.outputs, rename(graph.outputs, names)):
        # The caller may go on to `view` a result, so it keeps its layout.
        meta = graph.metas.get(old.name) if isinstance(old, Ref) else None
        editor.added = []
        keep = rewrite is channels_last and meta is not None and len(meta.shape) > 1 and meta.empty().is_contiguous()
        outputs.append(editor.add("contiguous.default", new) if keep else new)
        nodes += editor.added
    return replace(editor.graph, nodes=tuple(nodes), outputs=tuple(outputs)).pruned()
