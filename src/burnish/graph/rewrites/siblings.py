"""Merging contractions that share an operand, so that it is read once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import CALLER, Editor
from burnish.graph.rewrites.layers import Layer, layer_of


def merge_siblings(editor: Editor, node: Node) -> Ref | None:
    """[x U, x V] = x [U, V] for layers with one input, and [x W; y W] = [x; y] W for products with one weight."""
    first = layer_of(editor, node)
    if first is None or editor.is_frozen(first.x, first.weight):
        return None
    merged = _side_by_side(editor, first) or ([] if first.rank else _stacked(editor, first))
    editor.also = {editor.places[layer.node.outputs[0]]: value for layer, value in merged[1:]}
    return merged[0][1] if merged else None


def _side_by_side(editor: Editor, first: Layer) -> list[tuple[Layer, Ref]]:
    def form(layer: Layer) -> tuple[object, ...]:
        kernel = editor.shape(layer.weight)[2:]
        return layer.x, layer.is_transposed, kernel, layer.options, editor.is_frozen(layer.weight), layer.groups

    layers = _siblings(editor, first, first.x, lambda layer: form(layer) == form(first)) if first.groups == 1 else []
    passes = sum(2 * editor.meta(layer.node).numel for layer in layers if _has_epilogue(editor, layer))
    if first.rank and passes > (len(layers) - 1) * editor.meta(first.x).numel:
        return []  # a slice's epilogue needs a pass of its own, which would cost more than reading the pixels again
    outputs, dim = int(first.is_transposed), -1 - first.rank
    weight = _joined(editor, [layer.weight for layer in layers], outputs, first.x)
    if weight is None:
        return []
    sizes, bias = [editor.shape(layer.node)[dim] for layer in layers], None
    if any(layer.bias for layer in layers):
        biases = [layer.bias or editor.add("new_zeros.default", weight, [size]) for layer, size in zip(layers, sizes)]
        bias = editor.add("cat.default", biases)
    return list(zip(layers, _parts(editor, replace(first, weight=weight, bias=bias).write(editor), dim, sizes)))


def _has_epilogue(editor: Editor, layer: Layer) -> bool:
    readers = (editor.nodes[place] for place in editor.readers[layer.node.outputs[0]] - {CALLER})
    return any(len(node.reads) == 1 and node.is_pointwise for node in readers)


def _stacked(editor: Editor, first: Layer) -> list[tuple[Layer, Ref]]:
    def fits(layer: Layer) -> bool:
        return (layer.weight, layer.bias) == (first.weight, first.bias) and not editor.is_frozen(layer.x, layer.weight)

    layers, width = _siblings(editor, first, first.weight, fits), editor.shape(first.weight)[1]
    rows = [editor.reshaped(layer.x, [editor.meta(layer.x).numel // max(width, 1), width]) for layer in layers]
    x = _joined(editor, rows, 0, first.weight) if width else None
    if x is None:
        return []
    parts = _parts(editor, replace(first, x=x).write(editor), 0, [editor.shape(part)[0] for part in rows])
    return [(layer, editor.reshaped(part, editor.shape(layer.node))) for layer, part in zip(layers, parts)]


def _joined(editor: Editor, parts: list[Ref], dim: int, shared: Ref) -> Ref | None:
    """Their concatenation, if it is made only once, is already made, or is small beside what they share."""
    if len(parts) < 2:
        return None
    whole = editor.add("cat.default", parts, dim)
    small = 4 * editor.meta(whole).numel <= editor.meta(shared).numel
    return whole if small or editor.is_frozen(whole) or not editor.is_new(whole) else None


def _parts(editor: Editor, whole: Ref, dim: int, sizes: list[int]) -> list[Ref]:
    return [editor.sliced(whole, dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


def _siblings(editor: Editor, first: Layer, shared: Ref, fits: Callable[[Layer], bool]) -> list[Layer]:
    """`first`, and later layers that read `shared` and fit. None needs the result of another, or of an effect."""
    while source := editor.untransposed(shared):
        shared = source
    places = sorted(editor.ahead.intersection(_readers(editor, shared)))
    found = [layer for place in places if (layer := layer_of(editor, editor.call_at(place))) and fits(layer)]
    if not found:
        return [first]

    def later(place: int) -> Iterable[int]:
        return {reader for name in editor.nodes[place].outputs for reader in editor.readers.get(name, ())} - {CALLER}

    def earlier(place: int) -> Iterable[int]:
        return [editor.places[name] for name in editor.nodes[place].reads if name in editor.places]

    below, above, layers = set[int](), set[int](), list[Layer]()
    _reach([place for place in editor.ahead if not editor.nodes[place].is_pure], later, below)
    for layer in (first, *found):
        place = editor.places[layer.node.outputs[0]]
        if layer is first or not (place in below or place in above):
            layers.append(layer)
            _reach([place], later, below)
            _reach([place], earlier, above)
    return layers


def _readers(editor: Editor, value: Ref) -> Iterator[int]:
    """Of `value` and of its transposes."""
    for place in editor.readers.get(value.name, set()) - {CALLER}:
        yield place
        if (outputs := editor.nodes[place].outputs) and editor.untransposed(Ref(outputs[0])):
            yield from _readers(editor, Ref(outputs[0]))


def _reach(start: list[int], neighbours: Callable[[int], Iterable[int]], seen: set[int]) -> None:
    while start:
        if (place := start.pop()) not in seen:
            seen.add(place)
            start += neighbours(place)
