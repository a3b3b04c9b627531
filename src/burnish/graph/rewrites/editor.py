"""What a rewrite has to work with."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from burnish.graph.execute import call, on_meta
from burnish.graph.graph import Graph, Names, Node, Ref
from burnish.problem.tensors import Meta

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
BATCH_NORM = "_native_batch_norm_legit_no_training"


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
        device = kwargs["device"].type if "device" in kwargs else self.metas[node.reads[0]].device
        self.metas[node.outputs[0]] = replace(Meta.of(call(node, *on_meta(self.graph, node))), device=device)
        self.added.append(node)
        if node.reads and self.frozen.issuperset(node.reads):
            self.frozen.update(node.outputs)
        return Ref(node.outputs[0])

    def again(self, node: Node, /, *args: Any, **kwargs: Any) -> Ref:
        """The same operator as `node`, on other arguments."""
        return self.add(node.target.removeprefix("torch.ops.aten."), *args, **kwargs)

    def wide(self, value: Ref) -> Ref:
        """In fp32 at least, so that several steps can be rounded once."""
        return self.cast(value, torch.promote_types(self.meta(value).dtype, torch.float32))

    def cast(self, value: Ref, dtype: torch.dtype) -> Ref:
        return value if self.meta(value).dtype == dtype else self.add("_to_copy.default", value, dtype=dtype)


Rewrite = Callable[[Editor, Node], Ref | None]
