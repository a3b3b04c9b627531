"""The least work that a graph implies: bytes that must move, and operations in matrix products."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch.utils.flop_counter import FlopCounterMode

from burnish.device.ceilings import Ceilings
from burnish.graph.execute import call, last_reads
from burnish.graph.graph import Graph, Node, Ref, names_in
from burnish.graph.stand_ins import StandIns
from burnish.problem.sizes import typical

CONTRACTIONS = frozenset(
    """linear matmul mm bmm mv dot addmm addmv baddbmm einsum cdist convolution conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention""".split()
)
_GATHERS = ("embedding", "index", "index_select", "gather")


@dataclass(frozen=True)
class Work:
    nbytes: int
    half_flops: int
    float_flops: int

    def floor(self, ceilings: Ceilings) -> float:
        return ceilings.floor(self.nbytes, self.half_flops, self.float_flops)


def work_of(graph: Graph) -> Work:
    """It knows no algebra, masks or serial dependences, so a kernel can honestly land on either side."""
    graph = graph.at()
    readers, metas = graph.readers(), graph.metas

    def touched(name: str) -> int:
        """A table that is only gathered from need not be read whole."""
        rows = 0
        for node in readers.get(name, []):
            if node is None or node.op not in _GATHERS or node.args[0] != Ref(name) or node.outputs[0] not in metas:
                return metas[name].nbytes
            rows += metas[node.outputs[0]].nbytes
        return min(rows, metas[name].nbytes)

    edges = {*graph.inputs, *graph.weights, *graph.state, *names_in(graph.outputs)}
    flops = {True: 0, False: 0}
    for node in graph.nodes:
        if count := flops_of(graph, node):
            flops[metas[node.outputs[0]].dtype.itemsize <= 2] += count
    return Work(sum(touched(name) for name in edges if name in metas), flops[True], flops[False])


def activation_bytes(graph: Graph) -> int:
    """The most that results take at once when the calls run one by one, as in eager mode."""
    owners: dict[str, str] = {}  # of the memory behind each live result
    most = 0
    for node, dead in zip(graph.nodes, last_reads(graph.nodes, names_in(graph.outputs))):
        for name in graph.metas.keys() & node.outputs:
            if owner := owners.get(node.reads[0]) if node.is_view or node.writes else name:
                owners[name] = owner
        most = max(most, sum(typical(graph.metas[name].nbytes) for name in set(owners.values())))
        owners = {name: owner for name, owner in owners.items() if name not in dead}
    return most


def contraction_seconds(nodes: Iterable[Node], graph: Graph, ceilings: Ceilings) -> float:
    """To compute their products on the tensor cores and store them. Kernels can fuse most of what is left."""
    found = [
        (flops, typical(graph.metas[node.outputs[0]].nbytes)) for node in nodes if (flops := flops_of(graph, node))
    ]
    return sum(ceilings.floor(0, flops, 0) + ceilings.floor(nbytes, 0, 0) for flops, nbytes in found)


def flops_of(graph: Graph, node: Node) -> int:
    """At the example's sizes."""
    if node.op not in CONTRACTIONS or not all(name in graph.metas for name in (*node.reads, *node.outputs)):
        return 0
    metas = {name: graph.metas[name] for name in (*node.reads, *node.outputs)}
    graph = replace(graph, nodes=(node,), outputs=(), metas=metas).at()
    if node.op == "cdist":
        return 2 * graph.metas[node.outputs[0]].numel * graph.metas[node.reads[0]].shape[-1]
    with FlopCounterMode(display=False) as counter, contextlib.suppress(RuntimeError):
        call(node, *StandIns(graph).arguments(graph.nodes[0]))
    return counter.get_total_flops()
