"""The norm of a matrix with a low-rank update, without forming the update."""

import torch

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.chains import private_factors
from burnish.graph.rewrites.editor import Editor
from burnish.graph.rewrites.layers import affine_of


def factor_low_rank_norm(editor: Editor, node: Node) -> Ref | None:
    """Row by row, |W + s B A|² = |W|² + 2 s <W A', B> + s² <B (A A'), B>. Columns are the rows of the transpose.

    The rounding error is relative to the terms and not to their sum, and the update may cancel much of a row of W. So
    all of it is done in fp32. Kernels still take 16-bit factors as they are, and keep only the sums wide.
    """
    total = _squared(editor, node)
    dims = node.named.get("dim") if total else None
    update = _update(editor, total) if total and dims and len(dims) == 1 and len(editor.shape(total)) == 2 else None
    if not (update and dims):
        return None
    w, scale, b, a = update
    if any(len(editor.shape(part)) != 2 or editor.meta(part).dtype != editor.meta(w).dtype for part in (w, b, a)):
        return None
    (rows, rank), columns = editor.shape(b), editor.shape(a)[1]
    if editor.shape(w) != (rows, columns) or 4 * rank > min(rows, columns) or editor.is_frozen(w, b, a):
        return None
    if dims[0] % 2 == 0:
        w, b, a = map(editor.transposed, (w, a, b))
    add, wide, out = editor.add, editor.wide, editor.meta(node)
    b, shared = wide(b), wide(a)
    again = add("mul.Tensor", add("matmul.default", b, add("linear.default", shared, shared)), scale)
    cross = editor.transposed(add("linear.default", wide(a), wide(w)))  # casts of its own, for its kernel to absorb
    terms = add("mul.Tensor", b, add("add.Tensor", again, add("mul.Tensor", cross, 2)))
    own = add("pow.Tensor_Scalar", add("linalg_vector_norm.default", w, 2, [1], dtype=editor.meta(b).dtype), 2)
    squares = add(
        "clamp.default", add("add.Tensor", own, add("mul.Tensor", add("sum.dim_IntList", terms, [1]), scale)), 0
    )
    result = squares if node.op == "sum" else add("sqrt.default", squares)
    return editor.reshaped(editor.cast(result, out.dtype), out.shape)


def _squared(editor: Editor, node: Node) -> Ref | None:
    """The real tensor whose squares `node` sums, with or without a root."""
    if node.op in ("linalg_norm", "linalg_vector_norm", "norm"):
        value = node.args[0] if node.named.get("ord", node.named.get("p")) in (None, 2) else None
    elif node.op == "sum" and (square := editor.private(node.args[0], ("square", "pow", "mul"))):
        value, *rest = square.args
        value = value if rest == {"square": [], "pow": [2], "mul": [value]}[square.op] else None
    else:
        return None
    while cast := editor.private(value, ("_to_copy",)):
        source, target = editor.meta(cast.args[0]), editor.meta(cast)
        if target.dtype != torch.float32 or source.device != target.device:
            break
        value = cast.args[0]
    return value if isinstance(value, Ref) and editor.meta(value).dtype.is_floating_point else None


def _update(editor: Editor, total: Ref) -> tuple[Ref, float, Ref, Ref] | None:
    """W, s, B and A, where `total` is W + s B A up to its sign."""
    node = editor.private(total, ("add", "sub", "addmm"))
    if node is None or not all(isinstance(arg, Ref) for arg in node.args):
        return None
    alpha = node.named["alpha"] * (-1 if node.op == "sub" else 1)
    if node.op == "addmm":
        return (node.args[0], alpha, node.args[1], node.args[2]) if node.named["beta"] == 1 else None
    for w, value in (node.args, node.args[::-1]) if abs(alpha) == 1 else (node.args,):
        scale = alpha
        while (step := affine_of(editor, editor.private(value))) and not step.shift and not isinstance(step.scale, Ref):
            value, scale = step.x, scale * (1 if step.scale is None else step.scale)
        if pair := private_factors(editor, value):
            return w, scale, *pair
    return None
