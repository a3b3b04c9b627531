"""The library's kernels for attention, which the backend's graphs name."""

from dataclasses import replace

from burnish.graph.graph import Graph, Node


def with_plain_attention(graph: Graph) -> Graph:
    """Where it can, a graph gets the operator back. The compiler takes that, and the oracle has it in fp64."""
    readers = graph.readers()

    def plain(node: Node) -> Node:
        is_forward = node.op.startswith("_scaled_dot_product") and "backward" not in node.op and node.unpacks
        if not is_forward or any(name in readers for name in node.outputs[1:]):
            return node
        named = node.named
        query, key = (graph.metas[named[name].name].shape for name in ("query", "key"))
        mask, causal = named.get("attn_bias") or named.get("attn_mask"), named["is_causal"]
        # Where the lengths differ, the kernels do not agree on where a causal mask lies.
        if named["dropout_p"] or (causal and (mask or query[-2] != key[-2])) or "q_descale" in named:
            return node
        args = named["query"], named["key"], named["value"], mask, 0.0, causal
        options = {"scale": named["scale"], "enable_gqa": query[-3] != key[-3]}
        target = "torch.ops.aten.scaled_dot_product_attention.default"
        return replace(node, outputs=node.outputs[:1], target=target, args=args, kwargs=options, unpacks=False)

    return replace(graph, nodes=tuple(map(plain, graph.nodes)))


def idle_seeds(graph: Graph) -> set[str]:
    """A kernel hands seeds to its backward pass, and may keep them on the host. With no dropout, nothing reads them."""
    found = set()
    for node in graph.nodes:
        if node.op.startswith("_scaled_dot_product") and not (named := node.named).get("dropout_p"):
            found |= {named[name].name for name in ("philox_seed", "philox_offset") if named.get(name)}
            found |= {
                own for own in node.outputs if (meta := graph.metas.get(own)) and not meta.dtype.is_floating_point
            }
    return found
