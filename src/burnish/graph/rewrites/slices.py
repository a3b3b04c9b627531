"""Computing only the part of a product that is kept."""

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor

_PRODUCTS = ("linear", "matmul", "mm")
_REDUCTIONS = ("sum", "mean", "var", "std", "amax", "amin", "linalg_vector_norm")

Cuts = dict[str, int]
"""The dimension along which each of a call's operands is cut, counted from the end."""


def slice_before_product(editor: Editor, node: Node) -> Ref | None:
    """(x W)[rows] = x[rows] W, and (x W)[columns] = x W[columns], through all the calls that keep those apart. So a
    last layer works on the one token that is read."""
    if node.op not in ("slice", "select") or editor.shape(node) == editor.shape(whole := node.args[0]):
        return None
    _, dim, *bounds = node.named.values()
    dim = dim % len(editor.shape(whole)) - len(editor.shape(whole))
    bounds = bounds if node.op == "slice" else [bounds[0], None if bounds[0] == -1 else bounds[0] + 1]
    steps = _needed_in_part(editor, editor.places[node.outputs[0]], whole, dim)
    if not any(step.op in _PRODUCTS for step, _ in steps):
        return None
    parts: dict[str, Ref] = {}
    for step, cuts in reversed(steps):
        given = {name: parts.get(name) or editor.add("slice.Tensor", Ref(name), cuts[name], *bounds) for name in cuts}
        moved = step.renamed({name: part.name for name, part in given.items()})
        parts[step.outputs[0]] = editor.again(step, *moved.args, **moved.kwargs)
    return editor.reshaped(parts[whole.name], editor.shape(node))


def _needed_in_part(editor: Editor, reader: int, value: Ref, dim: int) -> list[tuple[Node, Cuts]]:
    """The calls of whose results only that part is needed, the last first."""
    found: list[tuple[Node, Cuts]] = []
    wanted = {value.name: {reader: dim}}  # by each reader so far
    while made := wanted.keys() & editor.places.keys():
        name = max(sorted(made), key=editor.depths.__getitem__)  # so after all of its readers
        dims, node = wanted.pop(name), editor.producer(Ref(name))
        alone = dims.keys() == editor.readers.get(name) and len(set(dims.values())) == 1
        if alone and node and not node.unpacks and (cuts := _cuts(editor, node, next(iter(dims.values())))):
            found.append((node, cuts))
            for read, own in cuts.items():
                wanted.setdefault(read, {})[editor.places[name]] = own
    return found


def _cuts(editor: Editor, node: Node, dim: int) -> Cuts:
    """Empty if the call mixes the places along that dimension of its result."""
    named, shape = node.named, editor.shape(node)
    if node.op in _PRODUCTS:
        (x, weight), bias = node.args[:2], named.get("bias")
        if len(editor.shape(weight)) != 2 or x == weight or (bias and editor.shape(bias) != shape[-1:]):
            return {}
        columns = {weight.name: -2 if node.op == "linear" else -1} | ({bias.name: -1} if bias else {})
        return columns if dim == -1 else {x.name: dim}
    if node.op in ("layer_norm", "rms_norm"):
        apart = dim < -len(named["normalized_shape"])
    elif node.op in (*_REDUCTIONS, "softmax", "log_softmax") and named.get("keepdim", "softmax" in node.op):
        mixed = [named["dim"]] if isinstance(named["dim"], int) else named["dim"] or range(len(shape))
        apart = all((own - dim) % len(shape) for own in mixed)
    else:
        apart = node.is_pointwise or node.op == "alias"
    shapes = {name: editor.shape(Ref(name)) for name in node.reads}
    return {name: dim for name, own in shapes.items() if apart and len(own) >= -dim and own[dim] == shape[dim]}
