"""Turning a scatter onto fixed places into sums over sorted segments."""

import math

import torch

from burnish.graph.graph import Node, Ref, map_refs
from burnish.graph.rewrites.editor import Editor

LONGEST = 256
"""Longer segments are summed in pieces, so that a busy place does not hold up the rest."""
_GATHERS = {"index_select": 2, "embedding": 1}


def sort_scatter(editor: Editor, node: Node) -> Ref | None:
    """Adding rows at given places is the same in any order. Once they are sorted, each place sums a run."""
    match = _scatter(editor, node)
    if match is None:
        return None
    base, places, rows = match
    add, count, terms = editor.add, editor.shape(base)[0], editor.shape(places)[0]
    if (
        not editor.is_frozen(places)
        or editor.is_frozen(rows)
        or count > terms
        or not editor.meta(base).dtype.is_floating_point
    ):
        return None
    places = editor.cast(places, torch.int64)

    def counting(size: int) -> Ref:
        return add("sub.Tensor", add("cumsum.default", add("new_ones.default", places, [size]), 0), 1)

    counts = add(
        "index_add.default", add("new_zeros.default", places, [count]), 0, places, add("ones_like.default", places)
    )
    ends = add("cumsum.default", add("cat.default", [add("new_zeros.default", places, [1]), counts]), 0)
    cuts = add("cat.default", [ends, add("mul.Tensor", counting(math.ceil(terms / LONGEST)), LONGEST)])
    pieces = add(
        "add.Tensor", counting(count + 1), add("floor_divide.default", add("add.Tensor", ends, LONGEST - 1), LONGEST)
    )
    total = editor.wide(_in_order(editor, rows, add("argsort.stable", places, stable=True)))
    for offsets in (add("index_select.default", cuts, 0, add("argsort.default", cuts)), pieces):
        total = add(
            "segment_reduce.default", total, "sum", offsets=editor.cast(offsets, torch.int32), unsafe=True, initial=0
        )
    return editor.cast(add("add.Tensor", base, total), editor.meta(node).dtype)


def _scatter(editor: Editor, node: Node) -> tuple[Ref, Ref, Ref] | None:
    """What is added to, the place of each row, and the rows."""
    named = node.named
    if node.op == "index_put" and named["accumulate"] and len(named["indices"]) == 1:
        base, (places,), rows = node.args[:3]
    elif node.op in ("index_add", "scatter_add") and named["dim"] == 0 and named.get("alpha", 1) == 1:
        base, _, places, rows = node.args[:4]
    else:
        return None
    while (
        node.op == "scatter_add" and (view := editor.producer(places)) and view.op in ("expand", "unsqueeze", "reshape")
    ):
        if editor.shape(view.args[0])[:1] != editor.shape(places)[:1] or editor.shape(node.args[2]) != editor.shape(
            rows
        ):
            break
        places = view.args[0]
    shape, integers = editor.shape(places), editor.meta(places).dtype in (torch.int32, torch.int64)
    whole = len(shape) == 1 and editor.shape(rows) == (*shape, *editor.shape(base)[1:])
    if whole and integers and node.op == "index_put":  # only here may a place count from the end
        wrapped = editor.add("add.Tensor", places, editor.shape(base)[0])
        places = editor.add("where.self", editor.add("lt.Scalar", places, 0), wrapped, places)
    return (base, places, rows) if whole and integers else None


def _in_order(editor: Editor, value: Ref, order: Ref) -> Ref:
    """`value[order]`, with the reordering moved onto frozen tensors where it can be."""
    node, shape = editor.private(value), editor.shape(value)
    if node is None or editor.is_frozen(value):
        return editor.add("index_select.default", value, 0, order)

    def part(ref: Ref) -> Ref:
        return (
            _in_order(editor, ref, order)
            if editor.shape(ref)[: len(editor.shape(ref)) - len(shape) + 1] == shape[:1]
            else ref
        )

    if node.is_pointwise and node.is_pure and not node.unpacks:
        return editor.again(node, *map_refs(node.args, part), **node.kwargs)
    if node.op == "index" and len(node.args[1]) == 1 and editor.shape(node.args[1][0]) == shape[:1]:
        if editor.meta(node.args[1][0]).dtype != torch.bool:
            return editor.again(node, node.args[0], [_in_order(editor, node.args[1][0], order)])
    elif (
        (place := _GATHERS.get(node.op))
        and node.named.get("dim", 0) == 0
        and editor.shape(node.args[place]) == shape[:1]
    ):
        return editor.again(
            node, *node.args[:place], _in_order(editor, node.args[place], order), *node.args[place + 1 :]
        )
    return editor.add("index_select.default", value, 0, order)
