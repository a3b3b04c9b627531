"""Calls that would rather be in one group than in another. Nodes are given by their ids."""

import math
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass

from burnish.graph.expansions import expansions_in
from burnish.graph.floor import CONTRACTIONS, flops_of
from burnish.graph.graph import Graph, Node
from burnish.problem.sizes import typical

MAX_THIN, MAX_CHAIN = 256, 8
_ORDERINGS = ("topk", "sort", "argsort")
_NORMS = ("rms_norm", "layer_norm", "native_layer_norm")
_NO_EPILOGUE = frozenset(
    """cat pad constant_pad_nd upsample_nearest1d upsample_nearest2d upsample_nearest3d group_norm instance_norm
    layer_norm rms_norm _native_batch_norm_legit""".split()
)


@dataclass(frozen=True)
class Leanings:
    prologues: set[int]  # which wait for what reads them
    thin: set[int]
    starts: set[int]  # thin products that begin a group all the same
    ends: set[int]  # after which a group takes no more: a near-tie can change what they choose, and all that follows


def leanings_in(graph: Graph, frozen: set[str], looped: Collection[int]) -> Leanings:
    flops, readers = {id(node): flops_of(graph, node) for node in graph.nodes}, graph.readers()
    thin = _thin_products(graph, frozen, flops)
    prologues = _prologues(graph, thin, flops) | (_spread_for_loops(graph, looped) if looped else set())
    ends = {id(node) for node in graph.nodes if node.op in _ORDERINGS and any(readers.get(node.outputs[-1], ()))}
    return Leanings(prologues, thin, _chain_starts(graph, thin), ends)


def _prologues(graph: Graph, thin: set[int], flops: Mapping[int, int]) -> set[int]:
    """Calls that no epilogue could hold, with what follows them, where it all leads only to a convolution or to thin
    products. The one packs its input anyway and the others hold whole rows, so they do these on the way. Expansions
    wait for their readers too."""
    readers, leading = graph.readers(), set[int]()
    for node in reversed(graph.nodes):
        uses = [reader for name in node.outputs for reader in readers.get(name, [])]
        convolves = len(uses) == 1 and uses[0] and uses[0].op.startswith("conv") and uses[0].reads[0] in node.outputs
        shapes = {graph.metas[name].shape for name in (*node.reads[:1], *node.outputs[:1]) if name in graph.metas}
        cheap = node.op in _NO_EPILOGUE or node.is_view or (len(shapes) == 1 and node.op not in CONTRACTIONS)
        if (
            cheap
            and node.is_pure
            and uses
            and (convolves or all(id(use) in leading or id(use) in thin for use in uses))
        ):
            leading.add(id(node))
    made: set[str] = set()
    found, gated = _norms_of_one_token(graph, flops), _gated_late(graph)
    for node in graph.nodes:
        late = node.op in _NO_EPILOGUE or id(node) in gated or made.intersection(node.reads)
        if id(node) in leading and (late or _widens(graph, node)):
            found.add(id(node))
            made.update(node.outputs)
    return found | set(map(id, expansions_in(graph).values()))


def _spread_for_loops(graph: Graph, looped: Container[int]) -> set[int]:
    """Pointwise calls that lead only to a loop, from the one on that makes much out of little. The loop works out each
    step's share as it goes, and so nothing stores them."""
    readers, leading, found = graph.readers(), set[int](), set[int]()
    for node in reversed(graph.nodes):
        uses = [id(reader) for name in node.outputs for reader in readers.get(name, [])]
        is_light = node.is_view or node.is_pointwise or node.op.startswith("new_") or node.op.endswith("_like")
        is_for_loop = id(node) not in looped and all(use in looped or use in leading for use in uses)
        if is_light and is_for_loop and node.is_pure:
            leading.add(id(node))
    made: set[str] = set()
    for node in (node for node in graph.nodes if id(node) in leading):
        names = (node.outputs[0], *node.reads)
        result, *read = (graph.metas[name].numel if name in graph.metas else 0 for name in names)
        if made.intersection(node.reads) or (not node.is_view and result >= 2 * max(read, default=0)):
            found.add(id(node))
            made.update(node.outputs)
    return found


def _widens(graph: Graph, node: Node) -> bool:
    """Such a cast is better done after the value has been through memory."""
    sizes = [graph.metas[name].dtype.itemsize for name in (*node.reads, *node.outputs) if name in graph.metas]
    return node.op == "_to_copy" and len(sizes) == 2 and sizes[0] < sizes[1]


def _gated_late(graph: Graph) -> set[int]:
    """Calls that take only a little from the latest product, and the bulk from before it, as a channel's gate does."""
    products, found = 0, set()
    ages: dict[str, int] = {}  # the number of the latest product that each value needs
    for node in graph.nodes:
        products += node.op in CONTRACTIONS
        age = products if node.op in CONTRACTIONS else max((ages.get(name, 0) for name in node.reads), default=0)
        ages.update(dict.fromkeys(node.outputs, age))
        if node.outputs and all(name in graph.metas for name in (*node.reads, node.outputs[0])):
            latest = sum(graph.metas[name].nbytes for name in node.reads if ages.get(name, 0) == age)
            found.update([id(node)] * (0 < typical(8 * latest) <= typical(graph.metas[node.outputs[0]].nbytes)))
    return found


def _norms_of_one_token(graph: Graph, flops: Mapping[int, int]) -> set[int]:
    """The calls of each norm whose result only a product with one row reads. Its programs each hold that whole row."""

    def size(name: str) -> float:
        return typical(graph.metas[name].numel) if name in graph.metas else math.inf

    def is_statistic(node: Node) -> bool:
        return node.op in _NORMS or size(node.outputs[0]) == 1 < max(map(size, node.reads), default=0)

    readers = graph.readers()
    widths: dict[int, float] = {}  # of each such product's row
    leads_to: dict[int, int] = {}  # the only product that a call's results reach
    for node in reversed(graph.nodes):
        products = {leads_to.get(id(reader)) for name in node.outputs for reader in readers.get(name, [])}
        if work := flops[id(node)]:
            if work == 2 * max(map(size, node.reads)):
                leads_to[id(node)], widths[id(node)] = id(node), work / 2 / size(node.outputs[0])
            continue
        product = products.pop() if node.is_pure and len(products) == 1 else None
        if product and all(size(name) <= widths[product] for name in node.reads):  # a pool before it is no norm
            leads_to[id(node)] = product
    chained = [node for node in graph.nodes if id(node) in leads_to and id(node) not in widths]
    normed = {leads_to[id(node)] for node in chained if is_statistic(node)}
    return {id(node) for node in chained if leads_to[id(node)] in normed}


def _thin_products(graph: Graph, frozen: set[str], flops: Mapping[int, int]) -> set[int]:
    """Products with a short sum, or few results for each row. One program can take rows through a chain of them."""
    found = set()
    for node in graph.nodes:
        if not node.op.startswith("conv") and (terms := flops[id(node)] // 2):
            sizes = [typical(graph.metas[name].numel) for name in (*node.outputs, *node.reads) if name not in frozen]
            found.update(
                [id(node)] * (terms <= MAX_THIN * max(sizes, default=0) and node.op != "scaled_dot_product_attention")
            )
    return found


def _chain_starts(graph: Graph, thin: set[int]) -> set[int]:
    """The thin products at which a chain that would be too long is cut. If it can be, that is where the chain meets
    itself, as queries meet keys: both must be stored there in any case."""
    runs: list[list[list[Node]]] = [[]]  # of thin products in a row, each in the stretches between such meetings
    ages: dict[str, int] = {}  # the number of the latest product that each value needs
    products = first = 0
    for node in graph.nodes:
        seen = [ages.get(name, 0) for name in node.reads]
        products += node.op in CONTRACTIONS
        ages.update(dict.fromkeys(node.outputs, products if node.op in CONTRACTIONS else max(seen, default=0)))
        if id(node) in thin:
            if not runs[-1] or sum(age >= first for age in seen) > 1:
                runs[-1].append([])
                first = products
            runs[-1][-1].append(node)
        elif node.op in CONTRACTIONS:
            runs.append([])
    found = set()
    for run in runs:
        length = 0
        for stretch in run:
            if length and length + len(stretch) > MAX_CHAIN:
                found.add(id(stretch[0]))
                length = 0
            length = (length + len(stretch) - 1) % MAX_CHAIN + 1
    return found
