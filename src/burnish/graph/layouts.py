"""Choosing the layouts of values that pass from one region to the next."""

from dataclasses import replace

from burnish.graph.graph import Graph, Node, Ref
from burnish.graph.regions import Layout


def for_readers(layout: Layout) -> Graph:
    """The graph with each factor that only an einsum reads stored as the tensor cores want it: batch dimensions first.

    Only what a region stores changes, which costs its kernel little. Whatever reads a value conforms it first.
    """
    graph, metas = layout.graph, dict(layout.graph.metas)
    readers = graph.readers()
    for name in (name for region in layout.regions for name in region.outputs):
        reader, *others = readers[name]
        order = _wanted_order(reader, name, len(metas[name].shape)) if reader and not others else []
        if order and metas[name].strides[order[0]] == 1:
            metas[name] = metas[name].in_order(order)
    return replace(graph, metas=metas)


def _wanted_order(node: Node, name: str, rank: int) -> list[int]:
    """The factor's dimensions, outermost first. Empty if it has no batch dimension."""
    if node.op != "einsum" or len(node.args[1]) != 2 or "->" not in node.args[0]:
        return []
    factors, result = node.args[0].replace(" ", "").split("->")
    own, other = factors.split(",")[:: 1 if node.args[1][0] == Ref(name) else -1]
    spelled = "".join(map(chr, range(256, 256 + rank - len(own.replace("...", "")))))  # labels that no equation has
    own, other, result = (labels.replace("...", spelled) for labels in (own, other, result))
    batch = [dim for dim, label in enumerate(own) if label in other and label in result]
    rest = sorted(set(range(len(own))) - set(batch), key=lambda dim: (own[dim] in other, dim))
    return [*batch[::-1], *rest] if batch else []
