"""Dropping calls that change nothing, or that repeat an earlier one."""

import math

import torch

from burnish.graph.execute import call
from burnish.graph.graph import CONCATENATIONS, Node, Ref, map_refs
from burnish.graph.rewrites.editor import Editor
from burnish.graph.rewrites.taps import AVERAGE_POOLS, MAX_POOLS, windows_of

MAX_EVALUATED = 2**20
_ANY = (-math.inf, math.inf)
_REDUCTIONS = ("sum", "mean", "prod", "amax", "amin", "max", "min", "logsumexp")
_CLAMPS = {"relu": (0, math.inf), "relu6": (0, 6)}
_RANGES = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "softmax"), (0.0, 1.0)),
    **dict.fromkeys(("tanh", "erf", "sin", "cos"), (-1.0, 1.0)),
    **dict.fromkeys(("abs", "exp", "sqrt"), (0.0, math.inf)),
    "log_softmax": (-math.inf, 0.0),
}
_SELECTIONS = (*MAX_POOLS, *"amax amin clone reshape permute transpose t slice select squeeze unsqueeze".split())


def drop_dead_work(editor: Editor, node: Node) -> Ref | None:
    """A repeated call has the first one's result, and a call that cannot act has its input. NaN stays NaN. A sum
    over positions that comes out the same everywhere is that number."""
    x, out = node.args[0] if node.args else None, editor.meta(node)
    if isinstance(x, Ref) and (editor.meta(x).dtype, editor.meta(x).numel) == (out.dtype, out.numel):
        if _is_idle(editor, node):
            return editor.reshaped(x, out.shape)
        if node.op in ("softmax", "log_softmax") and out.shape and out.shape[node.named["dim"]] == 1:
            zero = editor.add("sub.Tensor", x, x)  # or NaN, as the softmax of an infinity is
            return editor.add("add.Tensor", zero, 1) if node.op == "softmax" else zero
    if node.op in CONCATENATIONS:
        pieces = [piece for piece in node.args[0] if editor.meta(piece).numel]
        if 0 < len(pieces) < len(node.args[0]):  # as when a cache starts out empty
            joined = editor.again(node, pieces, *node.args[1:], **node.kwargs)
            return editor.cast(joined, out.dtype)
    if node.op in (*_REDUCTIONS, "cumsum") and (known := _evaluated(editor, Ref(node.outputs[0]))) is not None:
        values = known.unique().tolist()
        if len(values) == 1 and not out.dtype.is_floating_point:
            return editor.add("full.default", [*out.shape], values[0], dtype=out.dtype, device=torch.device(out.device))
    twin = editor.remember(node) if node.reads else None
    return twin if twin != Ref(node.outputs[0]) else None


def _evaluated(editor: Editor, value: Ref, depth: int = 12) -> torch.Tensor | None:
    """Integers that follow from no input and no weight, such as positions."""
    node, meta = editor.producer(value), editor.metas.get(value.name)
    if not (node and meta and depth) or node.unpacks or node.varies or meta.varies or "empty" in node.op:
        return None
    if meta.dtype.is_floating_point or meta.numel > MAX_EVALUATED:
        return None
    known = {}
    for name in node.reads:
        if (tensor := _evaluated(editor, Ref(name), depth - 1)) is None:
            return None
        known[name] = tensor
    args, kwargs = map_refs((node.args, dict(node.kwargs)), lambda ref: known[ref.name])
    return call(node, args, kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))


def _is_idle(editor: Editor, node: Node) -> bool:
    """Given that its result has as many elements as its first argument, and the same dtype."""
    x, named = node.args[0], node.named
    if node.op in _REDUCTIONS:
        return "other" not in named
    if node.op in (*AVERAGE_POOLS, *MAX_POOLS):
        return set(windows_of(editor, node) or ()) == {(1, 1)} and not named.get("divisor_override")
    if node.op in ("cumsum", "cumprod"):
        return not editor.shape(x) or editor.shape(x)[named["dim"]] == 1
    if node.op == "clone":  # one that names a layout may be there for a view that needs it
        return named["memory_format"] is None
    if node.op in ("mul", "div", "add", "sub") and not named.get("rounding_mode"):
        return editor.number(node.args[1]) == (node.op in ("mul", "div"))
    if node.op in ("leaky_relu", "abs") or (node.op == "elu" and named["scale"] == 1):
        return _range(editor, x)[0] >= 0
    limits = _limits(editor, node)
    return limits is not None and limits[0] <= (known := _range(editor, x))[0] and known[1] <= limits[1]


def _limits(editor: Editor, node: Node) -> tuple[float, float] | None:
    """Those of a clamp, however it is spelled."""
    if node.op in ("clamp", "clip", "clamp_min", "clamp_max", "hardtanh"):
        given = [node.named.get(key, node.named.get(f"{key}_val")) for key in ("min", "max")]
        low, high = (default if value is None else editor.number(value) for value, default in zip(given, _ANY))
        return None if low is None or high is None else (low, high)
    return _CLAMPS.get(node.op)


def _range(editor: Editor, value: Ref, depth: int = 16) -> tuple[float, float]:
    """Bounds on the elements that are not NaN."""
    node = editor.producer(value)
    if node is None or not depth or not editor.meta(value).dtype.is_floating_point:
        return _ANY
    if limits := _limits(editor, node):
        low, high = (min(max(end, limits[0]), limits[1]) for end in _range(editor, node.args[0], depth - 1))
        return low, high
    if node.op in ("tanh", "leaky_relu") and _range(editor, node.args[0], depth - 1)[0] >= 0:
        return 0, _RANGES.get(node.op, _ANY)[1]
    if node.op in _SELECTIONS and (node.op not in MAX_POOLS or windows_of(editor, node)):
        return _range(editor, node.args[0], depth - 1)
    return _RANGES.get(node.op, _ANY)
