"""Algebra that removes work. Each rewrite states an identity that holds for all weights and inputs.

A rewrite looks at one node and returns the value that replaces its first output, or None to decline.
"""

from dataclasses import replace

import torch

from burnish.graph.graph import Graph, Ref, rename
from burnish.graph.rewrites.chains import reorder_products
from burnish.graph.rewrites.editor import Editor, Rewrite
from burnish.graph.rewrites.slices import slice_before_product
from burnish.graph.rewrites.sums import sum_before_product
from burnish.graph.rewrites.weights import channels_last, fold_batch_norm

REWRITES: dict[str, Rewrite] = {
    rule.__name__: rule
    for rule in (slice_before_product, reorder_products, fold_batch_norm, sum_before_product, channels_last)
}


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
        keep = rewrite is channels_last and meta is not None and len(meta.shape) > 2 and meta.empty().is_contiguous()
        outputs.append(editor.add("clone.default", new, memory_format=torch.contiguous_format) if keep else new)
        nodes += editor.added
    return replace(editor.graph, nodes=tuple(nodes), outputs=tuple(outputs)).pruned()
