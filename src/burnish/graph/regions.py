"""Cutting a graph into regions, each of which is a problem of its own."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from burnish.graph.affinities import leanings_in
from burnish.graph.floor import CONTRACTIONS
from burnish.graph.graph import SMALL_BYTES, Graph, Names, Node, Ref, names_in
from burnish.graph.groups import groups_of
from burnish.graph.loops import Loop, find_loops


@dataclass(frozen=True)
class Region:
    """A part of a graph. Its own names depend only on its structure, so repeated layers give equal graphs."""

    graph: Graph
    outer: dict[str, str]  # the name in the whole graph of each input, weight and output
    nodes: tuple[Node, ...]  # as they stand in the whole graph

    @property
    def reads(self) -> list[str]:
        return [self.outer[name] for name in (*self.graph.inputs, *self.graph.weights)]

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.outer[name] for name in names_in(self.graph.outputs))

    @property
    def label(self) -> str:
        ops = list(dict.fromkeys(node.op.strip("_") for node in self.nodes if not node.is_view))
        return " + ".join(ops[:4]) + (" + …" if len(ops) > 4 else "")


@dataclass(frozen=True)
class Layout:
    """A graph in running order: calls made once on the weights, then regions and plain calls."""

    graph: Graph
    prepared: tuple[Node, ...]
    steps: tuple[Node | Region, ...]
    joined: tuple[Node, ...] = ()  # the concatenations among them whose pieces are written in place

    @property
    def calls(self) -> list[Node]:
        """Those that no region holds, and that are left to PyTorch."""
        return [step for step in self.steps if isinstance(step, Node) and not any(step is own for own in self.joined)]

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]


def cut(graph: Graph, compilable: Callable[[Node], bool], rolls: Callable[[Loop], bool] | None = None) -> Layout:
    prepared = _constant_nodes(graph)
    frozen = {*graph.weights, *(name for node in prepared for name in node.outputs)}
    done = set(map(id, prepared))
    rest = [node for node in graph.nodes if id(node) not in done]
    loops = filter(rolls, find_loops(graph, rest)) if rolls else ()
    readers, looped = graph.readers(), {id(node): loop for loop in loops for node in loop.nodes}
    groups = groups_of(rest, compilable, leanings_in(graph, frozen, looped), looped)
    steps: list[Node | Region] = []
    for fused, nodes in groups:
        if fused and not all(node.is_view for node in nodes):
            steps.append(region_of(graph, nodes, frozen, readers))
        else:
            steps += nodes
    needed, kept = set(names_in(graph.outputs)), []
    for step in reversed(steps):  # views that regions have copied into themselves may have no reader left
        if isinstance(step, Region) or not step.is_view or needed.intersection(step.outputs):
            needed.update(step.reads)
            kept.append(step)
    return Layout(graph, tuple(prepared), tuple(reversed(kept)))


def _constant_nodes(graph: Graph) -> list[Node]:
    """Calls that depend on frozen weights alone, except those that would make them take much more memory.

    Only what is kept counts, so a weight may pass through fp32 on its way back to its own dtype.
    """
    metas, visible = graph.metas, aliases_of_outputs(graph)
    constant = _frequencies(graph)
    sources = {name: {name} for name in (*graph.weights, *(node.outputs[0] for node in constant)) if name in metas}
    kept = set(sources)
    for node in graph.nodes:
        if (
            sources.keys() & node.outputs
            or not (node.is_pure and node.reads and all(name in sources for name in node.reads))
            or node.varies
        ):
            continue
        if visible.intersection(node.outputs) or not all(name in metas for name in node.outputs):
            continue
        if len({metas[name].device for name in (*node.reads, *node.outputs)}) > 1:
            continue
        unpacks = re.fullmatch("(__|bitwise_)(and|rshift|right_shift)_*|remainder|floor_divide|div", node.op)
        if unpacks and not metas[node.outputs[0]].dtype.is_floating_point:  # a contraction does that as it goes
            continue
        weights = set().union(*(sources[name] for name in node.reads))
        sources.update(dict.fromkeys(node.outputs, weights))
        constant.append(node)
        read, made, own = (sum(metas[name].nbytes for name in names) for names in (node.reads, node.outputs, weights))
        largest = max((metas[name] for name in sorted(weights)), key=lambda meta: meta.nbytes)
        repacked = metas[node.outputs[0]].dtype == largest.dtype and largest.dtype.is_floating_point and made <= 4 * own
        small = repacked or (
            kept.issuperset(node.reads) and (made <= max(read, SMALL_BYTES) or node.op in CONTRACTIONS)
        )
        small &= node.is_view or graph.may_repack(node.outputs[0])
        if small and not any(metas[name].overlaps for name in node.outputs):
            kept.update(node.outputs)
    for node in reversed(constant):
        if kept.intersection(node.outputs):
            kept.update(node.reads)
    return [node for node in constant if kept.intersection(node.outputs)]


def _frequencies(graph: Graph) -> list[Node]:
    """Small tables of powers, with the calls from `arange` on that serve only them. A position multiplies a table's
    last bit many times over, so it had better be PyTorch's own."""
    chains: dict[str, list[Node]] = {}
    found: dict[int, Node] = {}
    readers, visible = graph.readers(), aliases_of_outputs(graph)
    for node in graph.nodes if graph.weights else ():
        meta = graph.metas.get(node.outputs[0]) if node.is_pure and not node.varies else None
        private = all(name in chains and len(readers[name]) == 1 for name in node.reads)
        if meta and private and meta.nbytes <= SMALL_BYTES and (node.op == "arange" or node.is_pointwise):
            chain = chains[node.outputs[0]] = [*(link for name in node.reads for link in chains[name]), node]
            if node.op in ("pow", "exp") and node.outputs[0] not in visible and graph.devices == {meta.device}:
                found.update((id(link), link) for link in chain)
    return list(found.values())


def aliases_of_outputs(graph: Graph) -> set[str]:
    """What the caller may write to, and so must be made anew on each call."""
    visible = set(names_in(graph.outputs))
    for node in reversed(graph.nodes):
        if node.is_view and visible.intersection(node.outputs):
            visible.update(node.reads)
    return visible


def region_of(graph: Graph, nodes: list[Node], frozen: set[str], readers: dict[str, list[Node | None]]) -> Region:
    inside = set(map(id, nodes))
    made = {name for node in nodes for name in node.outputs}

    def escapes(name: str) -> bool:
        return any(
            reader is None or id(reader) not in inside or (reader.is_view and any(map(escapes, reader.outputs)))
            for reader in readers.get(name, [])
        )

    results = [name for node in nodes if not node.is_view for name in node.outputs if escapes(name)]
    reads = [name for name in dict.fromkeys(itertools.chain(*(node.reads for node in nodes))) if name not in made]
    names, own = Names(), {}
    for name in reads:
        own[name] = names.fresh(
            "x" if name not in frozen else "weight" if len(graph.metas[name].shape) > 1 else "vector"
        )
    for node in nodes:
        own.update((name, names.fresh(node.op)) for name in node.outputs)
    inner = Graph(
        inputs=tuple(own[name] for name in reads if name not in frozen),
        weights={own[name]: own[name] for name in reads if name in frozen},
        state={},
        nodes=tuple(replace(node.renamed(own), module="", line="") for node in nodes),
        outputs=tuple(Ref(own[name]) for name in results),
        metas={new: graph.metas[old] for old, new in own.items() if old in graph.metas},
        sizes=graph.sizes,
        lean=graph.lean,
        placed=tuple(own[name] for name in results if name in graph.placed),
    )
    return Region(inner, {own[name]: name for name in (*reads, *results)}, tuple(nodes))
