"""What a rewrite has to work with."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from burnish.graph.execute import call
from burnish.graph.graph import Graph, Names, Node, Ref, names_in, rename
from burnish.graph.rewrites.einsum import as_matmul
from burnish.graph.stand_ins import StandIns
from burnish.problem.tensors import Meta

CALLER = -1
"""The place of whoever reads the graph's outputs."""


class Editor:
    """Looks around a graph, and writes the calls that replace its nodes.

    Each call has a place in `nodes`, where new ones go last. Those in `added` are drafts until `commit`.
    """

    def __init__(self, graph: Graph) -> None:
        self.metas = dict(graph.metas)
        self.graph = replace(graph, metas=self.metas)
        self.names, self.stand_ins = Names(graph.names()), StandIns(self.graph)
        self.outputs = graph.outputs
        self.nodes: list[Node] = []
        self.places: dict[str, int] = {}  # of the call that makes each value
        self.depths: dict[str, int] = {}  # the longest chain of calls behind each, when it was added
        self.readers = {name: {CALLER} for name in names_in(graph.outputs)}
        self.frozen = set(filter(graph.may_repack, graph.weights))
        for node in graph.nodes:
            self._append(node)
        self._link(range(len(self.nodes)))
        self.ahead = set(range(len(self.nodes)))  # the graph's own calls that are neither visited nor replaced
        self.known: dict[str, Ref] = {}  # the results of the calls visited or added so far
        self.added: list[int] = []
        self.also: dict[int, Ref] = {}  # a rewrite may put here the replacements of calls that are ahead

    def producer(self, value: Any) -> Node | None:
        """The call that made `value`, if it can be reasoned about."""
        place = self.places.get(value.name) if isinstance(value, Ref) else None
        return None if place is None or self.nodes[place].outputs[0] != value.name else self.call_at(place)

    def call_at(self, place: int) -> Node | None:
        """An einsum that is a matrix product is shown as one. The graph keeps it, unless it is rewritten."""
        node = self.nodes[place]
        if not (node.is_pure and all(name in self.metas for name in (*node.reads, node.outputs[0]))):
            return None
        if node.op == "einsum" and (factors := as_matmul(node.args[0], [self.shape(x) for x in node.args[1]])):
            args = tuple(self.permuted(node.args[1][operand], order) for operand, order in factors)
            return Node(node.outputs, "torch.ops.aten.matmul.default", args)
        return node

    def uses(self, node: Node) -> list[Node | None]:
        """What reads its first result. None stands for the caller, and for a call that cannot be reasoned about."""
        return [None if place == CALLER else self.call_at(place) for place in self.readers.get(node.outputs[0], ())]

    def private(self, value: Any, ops: tuple[str, ...] | None = None) -> Node | None:
        """The call that made `value`, if it is one of `ops` and nothing else needs its results."""
        node = self.producer(value)
        if node is None or (ops is not None and node.op not in ops) or self.has_other_results(node):
            return None
        return node if len(self.readers.get(value.name, ())) <= 1 else None

    def has_other_results(self, node: Node) -> bool:
        return any(self.readers.get(name) for name in node.outputs[1:])

    def is_frozen(self, *values: Any) -> bool:
        return all(not isinstance(value, Ref) or value.name in self.frozen for value in values)

    def is_new(self, value: Ref) -> bool:
        return self.places.get(value.name) in self.added

    def meta(self, value: Ref | Node) -> Meta:
        return self.metas[value.name if isinstance(value, Ref) else value.outputs[0]]

    def shape(self, value: Ref | Node) -> tuple[int, ...]:
        return self.meta(value).shape

    def number(self, value: Any) -> float | None:
        """A finite real scalar that the program spells out, as it is or in a tensor."""
        while (node := self.producer(value)) and node.op in ("clone", "detach", "full") and not self.shape(node):
            value = node.args[node.op == "full"]
        return value if isinstance(value, (int, float)) and math.isfinite(value) else None

    def untransposed(self, value: Ref) -> Ref | None:
        """What `value` was before its last two dimensions were swapped."""
        if (node := self.producer(value)) is None or (rank := len(self.shape(value))) < 2:
            return None
        swaps = (
            node.op == "t"
            or (node.op == "transpose" and {dim % rank for dim in node.args[1:]} == {rank - 2, rank - 1})
            or (node.op == "permute" and [dim % rank for dim in node.args[1]] == [*range(rank - 2), rank - 1, rank - 2])
        )
        return node.args[0] if swaps else None

    def add(self, op: str, *args: Any, **kwargs: Any) -> Ref:
        """The result of a call, which is made only if no earlier one is the same."""
        node = Node((self.names.fresh(op.split(".")[0]),), f"torch.ops.aten.{op}", args, kwargs)
        if (result := self.remember(node)).name == node.outputs[0]:
            device = kwargs["device"].type if "device" in kwargs else self.metas[node.reads[0]].device
            with self.stand_ins.calling():
                meta = self.stand_ins.meta(call(node, *self.stand_ins.arguments(node)))
            self.metas[result.name] = replace(meta, device=device)
            self.added.append(len(self.nodes))
            self._append(node)
        return result

    def remember(self, node: Node) -> Ref:
        """The result of the first call that is the same as `node`, which may be `node` itself."""
        return self.known.setdefault(_signature(node), Ref(node.outputs[0]))

    def again(self, node: Node, /, *args: Any, **kwargs: Any) -> Ref:
        """The same operator as `node`, on other arguments."""
        return self.add(node.target.removeprefix("torch.ops.aten."), *args, **kwargs)

    def wide(self, value: Any) -> Any:
        """In fp32 at least, so that several steps are rounded once, even those of several rewrites."""
        if not isinstance(value, Ref):
            return value
        meta, node = self.meta(value), self.producer(value)
        if node and node.op == "_to_copy" and meta.dtype in (torch.float16, torch.bfloat16) and self.is_frozen(value):
            source = self.meta(node.args[0])
            value = node.args[0] if (source.dtype, source.device) == (torch.float32, meta.device) else value
        return self.cast(value, torch.promote_types(meta.dtype, torch.float32))

    def cast(self, value: Ref, dtype: torch.dtype) -> Ref:
        return value if self.meta(value).dtype == dtype else self.add("_to_copy.default", value, dtype=dtype)

    def reshaped(self, value: Ref, shape: Sequence[int]) -> Ref:
        return value if self.shape(value) == tuple(shape) else self.add("reshape.default", value, list(shape))

    def permuted(self, value: Ref, order: Sequence[int]) -> Ref:
        return value if list(order) == sorted(order) else self.add("permute.default", value, list(order))

    def transposed(self, value: Ref) -> Ref:
        return self.untransposed(value) or self.add("transpose.int", value, -2, -1)

    def sliced(self, value: Ref, dim: int, start: int, size: int) -> Ref:
        return value if self.shape(value)[dim] == size else self.add("slice.Tensor", value, dim, start, start + size)

    def commit(self, replacements: dict[int, Ref]) -> list[int]:
        """Hand the readers of each replaced call its new value. Returns the places of the drafts that are needed."""
        needed, kept = {value.name for value in replacements.values()}, list[int]()
        for place in reversed(self.added):
            node = self.nodes[place]
            if node.outputs[0] in needed:
                needed.update(node.reads)
                kept.insert(0, place)
            else:
                del self.known[_signature(node)]
        self._link(kept)
        self.added, self.also = [], {}
        for place, value in replacements.items():
            old = self.nodes[place]
            self.ahead.discard(place)
            for name in old.reads:
                self.readers[name].discard(place)
            names, readers = {old.outputs[0]: value.name}, self.readers.pop(old.outputs[0], set())
            self.readers.setdefault(value.name, set()).update(readers)
            self.outputs = rename(self.outputs, names)
            for reader in readers - {CALLER}:
                self.nodes[reader] = self.nodes[reader].renamed(names)
        return kept

    def _append(self, node: Node) -> None:
        self.places.update(dict.fromkeys(node.outputs, len(self.nodes)))
        self.nodes.append(node)
        depth = 1 + max((self.depths.get(name, 0) for name in node.reads), default=0)
        self.depths.update(dict.fromkeys(node.outputs, depth))
        if node.is_pure and node.reads and self.frozen.issuperset(node.reads) and not node.varies:
            self.frozen.update(node.outputs)

    def _link(self, places: Iterable[int]) -> None:
        for place in places:
            for name in self.nodes[place].reads:
                self.readers.setdefault(name, set()).add(place)


def _signature(node: Node) -> str:
    return repr((node.target, node.args, dict(node.kwargs)))


Rewrite = Callable[[Editor, Node], Ref | None]
