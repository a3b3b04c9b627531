"""Calls that belong with the product after them, and not with the one before. Each set holds the ids of nodes."""

from burnish.graph.floor import CONTRACTIONS, flops_of
from burnish.graph.graph import Graph, Node
from burnish.problem.sizes import typical

MAX_THIN = 256
_NORMS = ("rms_norm", "layer_norm", "native_layer_norm", "mean")
_NO_EPILOGUE = frozenset(
    """cat pad constant_pad_nd upsample_nearest1d upsample_nearest2d upsample_nearest3d group_norm instance_norm
    layer_norm rms_norm _native_batch_norm_legit""".split()
)


def prologues_in(graph: Graph, thin: set[int]) -> set[int]:
    """Calls that no epilogue could hold, with what follows them, where it all leads only to a convolution or to thin
    products. The one packs its input anyway and the others hold whole rows, so they do these on the way."""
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
    found = _norms_of_one_token(graph)
    for node in graph.nodes:
        if id(node) in leading and (node.op in _NO_EPILOGUE or made.intersection(node.reads)):
            found.add(id(node))
            made.update(node.outputs)
    return found


def _norms_of_one_token(graph: Graph) -> set[int]:
    """The calls of each norm whose result only a product with one row reads. Its programs each hold that whole row."""
    readers, chains = graph.readers(), dict[int, list[Node]]()  # each call's, among those that lead only to a product
    for node in reversed(graph.nodes):
        uses = [chains.get(id(reader)) for name in node.outputs for reader in readers.get(name, [])]
        if flops := flops_of(graph, node):
            if flops == 2 * max(typical(graph.metas[name].numel) for name in node.reads):
                chains[id(node)] = []
        elif node.is_pure and uses and uses[0] is not None and all(chain is uses[0] for chain in uses):
            chains[id(node)] = uses[0]
            uses[0].append(node)
    normed = {id(chain): chain for chain in chains.values() if any(node.op in _NORMS for node in chain)}
    return {id(node) for chain in normed.values() for node in chain}


def thin_products(graph: Graph, frozen: set[str]) -> set[int]:
    """Products with a short sum, or few results for each row. One program can take rows through a chain of them."""
    found = set()
    for node in graph.nodes:
        if node.op in CONTRACTIONS and not node.op.startswith("conv") and (terms := flops_of(graph, node) // 2):
            sizes = [typical(graph.metas[name].numel) for name in (*node.outputs, *node.reads) if name not in frozen]
            found.update(
                [id(node)] * (terms <= MAX_THIN * max(sizes, default=0) and node.op != "scaled_dot_product_attention")
            )
    return found
