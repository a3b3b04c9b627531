"""Results that are much larger than what they are made of, such as masks and repeated heads. A kernel works them out
where it reads them, for less than it would cost to load them."""

from collections.abc import Callable
from dataclasses import replace

from burnish.graph.floor import CONTRACTIONS
from burnish.graph.graph import Graph, Names, Node
from burnish.problem.sizes import typical

MAX_COPIED = 64
"""Calls, for each reader."""
_CHEAP = frozenset(
    """arange full ones zeros new_full new_ones new_zeros scalar_tensor clone _to_copy repeat repeat_interleave index
    eq ne lt le gt ge __and__ __or__ bitwise_and bitwise_or bitwise_not logical_and logical_or logical_not where
    masked_fill tril triu add sub rsub mul neg abs""".split()
)


def expansions_in(graph: Graph) -> dict[str, Node]:
    """By their results, in order. None reads a tensor that is written to, so each may be worked out at any time."""
    found: dict[str, Node] = {}
    sources: dict[str, set[str]] = {}
    changing = graph.written
    for node in graph.nodes:
        if changing.intersection(node.reads):
            changing.update(node.outputs if node.is_view or node.writes else ())
        elif node.is_pure and not node.unpacks and (node.is_view or node.op in _CHEAP):
            stored = set().union(*(sources.get(name, {name}) for name in node.reads))
            sizes = [typical(graph.metas[name].numel) for name in (*node.outputs, *stored) if name in graph.metas]
            if len(sizes) > len(stored) and sizes[0] >= 2 * sum(sizes[1:]):
                found[node.outputs[0]], sources[node.outputs[0]] = node, stored
    return found


def copied_for_readers(graph: Graph, compilable: Callable[[Node], bool]) -> Graph:
    """The graph with an expansion made again for readers that a contraction parts, as layers that share a mask are."""
    expansions = {name: node for name, node in expansions_in(graph).items() if compilable(node)}
    names, metas, nodes = Names(graph.names()), dict(graph.metas), list[Node]()
    claimed: set[str] = set()  # by readers before the latest contraction
    copies: dict[str, str] = {}  # for those since

    def ancestry(wanted: list[str]) -> list[Node]:
        needed = set(wanted)
        for name in reversed(expansions):
            needed.update(expansions[name].reads if name in needed else ())
        return [node for name, node in expansions.items() if name in needed]

    for node in graph.nodes:
        if node.op in CONTRACTIONS:
            claimed, copies = claimed | copies.keys(), {}
        reads_one = expansions.keys() & node.reads and not expansions.keys() & node.outputs
        makers = ancestry(node.reads) if reads_one and compilable(node) else []
        if len(makers) > MAX_COPIED or all(maker.is_view for maker in makers):
            nodes.append(node)
            continue
        for maker in makers:
            if (name := maker.outputs[0]) not in copies:
                again = name in claimed or any(copies.get(read, read) != read for read in maker.reads)
                copies[name] = names.fresh(name) if again else name
                metas[copies[name]] = metas[name]
                nodes += [maker.renamed(copies)] * again
        nodes.append(node.renamed(copies))
    return replace(graph, nodes=tuple(nodes), metas=metas).pruned() if len(nodes) > len(graph.nodes) else graph
