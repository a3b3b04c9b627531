"""Making a rewrite throughout a graph, without changing what the caller can see."""

import functools
from dataclasses import replace

import torch

from burnish.graph.graph import Graph, Node, Ref, names_in
from burnish.graph.loops import calls_in, find_loops
from burnish.graph.rewrites.assignments import stack_assignments
from burnish.graph.rewrites.editor import Editor, Rewrite
from burnish.graph.rewrites.pairs import complex_as_pairs
from burnish.graph.rewrites.weights import channels_last
from burnish.problem.tensors import Meta

_FOR_LOOPS_TOO = (stack_assignments, complex_as_pairs)


def apply(graph: Graph, rewrite: Rewrite) -> Graph | None:
    """The graph with `rewrite` made wherever it fits, or None if it fits nowhere."""
    if any(node.op.startswith("as_strided") for node in graph.nodes):  # its meaning depends on layouts
        return None
    editor, changed = Editor(graph), False
    seen = names_in(graph.outputs) + [name for node in graph.nodes if not node.is_pure for name in node.reads]
    exposed = {alias.name for name in seen for alias in _aliases(editor, Ref(name))}
    order: list[int] = []
    looped = functools.cache(lambda: _places_in_loops(graph))
    for place, written in enumerate(graph.nodes):
        if place not in editor.ahead:
            continue
        editor.ahead.remove(place)
        node = editor.call_at(place)
        value = rewrite(editor, node) if node and not editor.has_other_results(node) else None
        found = {place: value, **editor.also} if value else {}
        touched = [*found, *(editor.places.get(new.name, -1) for new in found.values())]
        if touched and rewrite not in _FOR_LOOPS_TOO and looped().intersection(touched):
            found, value = {}, None
        fitted = {
            at: _fitted(editor, editor.nodes[at], new, exposed, rewrite is channels_last) for at, new in found.items()
        }
        if value and fitted[place] != value and not editor.is_new(value):  # a copy is no gain
            fitted = {}
        for new in editor.commit(fitted):
            editor.nodes[new] = replace(editor.nodes[new], module=written.module, line=written.line)
            order.append(new)
        order += [] if fitted else [place]
        changed |= bool(fitted)
    if not changed:
        return None
    outputs = []
    for old, output in zip(graph.outputs, editor.outputs):
        # The caller may go on to `view` a result, so it keeps its layout.
        meta = graph.metas.get(old.name) if isinstance(old, Ref) else None
        keep = rewrite is channels_last and meta is not None and len(meta.shape) > 2 and meta.empty().is_contiguous()
        outputs.append(_copy(editor, output) if keep else output)
    return replace(editor.graph, nodes=_in_order(editor, order + editor.added), outputs=tuple(outputs)).pruned()


def _places_in_loops(graph: Graph) -> set[int]:
    inside = calls_in(graph, find_loops(graph, graph.nodes))
    return {place for place, node in enumerate(graph.nodes) if id(node) in inside}


def _aliases(editor: Editor, value: Ref) -> list[Ref]:
    """`value`, and in turn whatever it is a view of."""
    node = editor.nodes[editor.places[value.name]] if value.name in editor.places else None
    return [value, *(_aliases(editor, node.args[0]) if node and node.is_view else [])]


def _fitted(editor: Editor, old: Node, value: Ref, exposed: set[str], any_layout: bool) -> Ref:
    """`value`, with its dimensions in the same order in memory as the old result's, since later results inherit that.

    What is `exposed`, to the caller or to a call with effects, also has memory of its own, without gaps.
    """
    order = _memory_order(editor.meta(old))
    fits = any_layout or _memory_order(editor.meta(value), order) == order
    if old.outputs[0] in exposed:
        meta, base = editor.meta(value), _aliases(editor, value)[-1]
        fits &= base.name not in exposed and editor.producer(base) is not None
        fits &= meta.span == meta.numel and not meta.overlaps
    if not fits:
        value = editor.permuted(_copy(editor, editor.permuted(value, order)), [*map(order.index, sorted(order))])
    if old.outputs[0] in exposed:
        exposed.update(alias.name for alias in _aliases(editor, value))
    return value


def _memory_order(meta: Meta, start: list[int] | None = None) -> list[int]:
    """Dimensions from the outermost in. Those of size one could be anywhere, and stay where they are in `start`."""
    start = start or list(range(len(meta.shape)))
    moving = iter(sorted((dim for dim in start if meta.shape[dim] > 1), key=lambda dim: -meta.strides[dim]))
    return [next(moving) if meta.shape[dim] > 1 else dim for dim in start]


def _copy(editor: Editor, value: Ref) -> Ref:
    """A new one each time: `add` would hand out the same copy twice."""
    copy = editor.add("clone.default", value, memory_format=torch.contiguous_format)
    return copy if editor.is_new(copy) else _copy(editor, copy)


def _in_order(editor: Editor, places: list[int]) -> tuple[Node, ...]:
    """A call that stands for several may read values that came later. Those move up, and nothing else does."""
    done: dict[int, Node] = {}
    stack = places[::-1]
    while stack:
        node = editor.nodes[stack[-1]]
        missing = [editor.places[name] for name in node.reads if name in editor.places]
        if missing := [place for place in missing if place not in done]:
            stack += missing
        else:
            done[stack.pop()] = node
    return tuple(done.values())
