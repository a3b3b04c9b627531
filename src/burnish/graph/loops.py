"""Finding Python loops that capture has unrolled: runs of calls that repeat, each step feeding the next.

Views are looked through. So however a step takes its slice of a sequence, it reads a window that moves steadily.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from burnish import torch_private
from burnish.graph.execute import call
from burnish.graph.floor import CONTRACTIONS
from burnish.graph.graph import CONCATENATIONS, LAYERS, Graph, Node, map_refs, names_in
from burnish.problem.tensors import Meta

MIN_STEPS, MAX_BODY = 8, 96
MIN_STEPS_WITHOUT_INPUT = 32
"""A shorter loop of pointwise calls that reads no sequence is as well left unrolled."""
MAX_STATE_WIDTH, MAX_OTHERS, MAX_LAG = 256, 4, 4
_NEIGHBOURS = ("roll", "conv", "pad", "pool", "slice_scatter")


@dataclass(frozen=True)
class Window:
    """A view of a value, as if that lay densely in memory."""

    base: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    advance: int = 0  # of the offset, from one step to the next


@dataclass(frozen=True)
class Carry:
    """A value of an earlier step."""

    value: str  # the body's name for it
    initial: Window  # what it is at the first step
    newer: str | None  # the carry of the same value from one step later, unless that is the present step


@dataclass(frozen=True)
class Stack:
    """One value of each step, in order or reversed. Steps that would lie beyond its ends are left out."""

    value: str  # the body's name for it
    dim: int
    first: int  # the place of the first step
    direction: int
    others: dict[int, Window]  # by their places: what was there before the loop, such as the first state


@dataclass(frozen=True)
class Loop:
    nodes: tuple[Node, ...]  # all of its calls but the views, and the stacks of its results
    steps: int
    body: tuple[Node, ...]  # the calls of the second step
    windows: dict[str, Window]  # what each name that they read stands for
    carries: dict[str, Carry]
    finals: dict[str, str]  # a value of the last step that is read later, and the body's name for it
    stacks: dict[str, Stack]


class _Views:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.producers = graph, graph.producers()
        self.known: dict[str, tuple[str, torch.Tensor]] = {}
        self.order = {name: place for place, node in enumerate(graph.nodes) for name in node.outputs}

    def _stand_in(self, name: str) -> tuple[str, torch.Tensor]:
        if name not in self.known:
            node, meta = self.producers.get(name), self.graph.metas[name]
            self.known[name] = name, Meta.dense(meta.shape, meta.dtype).empty()
            if node and node.is_view and len(node.reads) == 1:
                base, source = self._stand_in(node.reads[0])
                views = call(node, (source, *node.args[1:]), dict(node.kwargs))
                for output, view in zip(node.outputs, views if node.unpacks else [views]):
                    if torch_private.is_view_of(view, source):
                        self.known[output] = base, view
        return self.known[name]

    def base(self, name: str) -> str:
        return self._stand_in(name)[0]

    def window(self, name: str) -> Window:
        base, view = self._stand_in(name)
        strides = tuple(stride * (size > 1) for size, stride in zip(view.shape, view.stride()))
        return Window(base, tuple(view.shape), strides, int(view.storage_offset()))


def find_loops(graph: Graph, nodes: Sequence[Node]) -> Iterator[Loop]:
    """Among some of the graph's calls, which are in order. Only where sizes are fixed."""
    if graph.sizes:
        return
    calls = [node for node in nodes if not (node.is_view or (node.op == "stack" and len(node.reads) >= MIN_STEPS))]
    kinds: dict[object, int] = {}
    codes = [kinds.setdefault(_kind(graph, node), len(kinds)) for node in calls]
    start, views = 0, _Views(graph)
    while start + MIN_STEPS <= len(calls):
        for period in range(1, min(MAX_BODY, (len(calls) - start) // MIN_STEPS) + 1):
            end = start + period
            while end < len(calls) and codes[end] == codes[end - period]:
                end += 1
            if (end - start) // period >= MIN_STEPS:
                # A call before the loop may happen to look like its last.
                firsts = (range(start + late, end - period + 1, period) for late in range(3))
                loop = next(filter(None, (_rolled_at(views, calls, own, period) for own in firsts)), None)
                yield from [loop] if loop else []
                start = end - (1 if loop else period)
                break
        start += 1


def calls_in(graph: Graph, loops: Iterable[Loop]) -> set[int]:
    """By their ids, with the views that they read. A change to some steps would keep a loop from being rolled."""
    inside, read = {id(node) for loop in loops for node in loop.nodes}, set[str]()
    for node in reversed(graph.nodes):
        if id(node) in inside or (node.is_view and read.intersection(node.outputs)):
            inside.add(id(node))
            read.update(node.reads)
    return inside


def _rolled_at(views: _Views, calls: list[Node], firsts: range, period: int) -> Loop | None:
    """Capture drops what nothing reads, so a last step may follow that lacks some of its calls."""
    steps: list[Sequence[Node | None]] = [calls[at : at + period] for at in firsts]
    end = firsts[-1] + period
    before, following = calls[end - period : end], calls[end : end + period]
    twins: dict[str, str | None] = {}
    last: list[Node | None] = []
    for node in before:
        alike = following and _kind(views.graph, following[0]) == _kind(views.graph, node)
        pairs = zip(*(map(views.base, _arguments(own)) for own in (node, following[0]))) if alike else ()
        last.append(following.pop(0) if alike and all(twins.get(old, new) == new for old, new in pairs) else None)
        twins.update(itertools.zip_longest(node.outputs, last[-1].outputs if last[-1] else ()))
    return (_rolled(views, [*steps, last]) if any(last) else None) or _rolled(views, steps)


def _kind(graph: Graph, node: Node) -> object:
    if not node.is_pure or not all(name in graph.metas for name in (*node.reads, *node.outputs)):
        return id(node)
    return node.target, repr(map_refs((node.args, dict(node.kwargs)), lambda ref: graph.metas[ref.name].shape))


def _arguments(node: Node) -> list[str]:
    found: list[str] = []
    map_refs((node.args, dict(node.kwargs)), lambda ref: found.append(ref.name))
    return found


def _rolled(views: _Views, steps: Sequence[Sequence[Node | None]]) -> Loop | None:
    graph, body = views.graph, list(filter(None, steps[1]))
    if any(node.op in LAYERS or word in node.op for node in body for word in _NEIGHBOURS):  # stencils are windows
        return None
    made = [
        [name for node, own in zip(step, body) for name in (node.outputs if node else [""] * len(own.outputs))]
        for step in steps
    ]
    places = {name: (step, place) for step, names in enumerate(made) for place, name in enumerate(names)}
    windows: dict[str, Window] = {}
    carries: dict[str, Carry] = {}
    for names in (names for alike in zip(*steps) for names in zip(*map(_arguments, filter(None, alike)))):
        first, second, *_, own = seen = [views.window(name) for name in names]
        if own.base in places:
            lag, place = len(seen) - 1 - places[own.base][0], places[own.base][1]
            wanted = [replace(own, base=made[step - lag][place]) for step in range(lag, len(names))]
            value = key = made[1][place]
            for back in range(1, lag + 1):
                early = seen[lag - back]
                if lag > MAX_LAG or early.base in places or (initial := _initial(views, own, early)) is None:
                    return None
                carry, key = Carry(value, initial, key if back > 1 else None), f"{value}, {back} back"
                if carries.setdefault(key, carry) != carry:
                    return None
            own = replace(own, base=key)
        else:
            own, lag = replace(first, advance=second.offset - first.offset), 0
            wanted = [replace(first, offset=first.offset + step * own.advance) for step in range(len(names))]
        if seen[lag:] != wanted or windows.setdefault(names[1], own) != own:
            return None
    loop = Loop(tuple(node for step in steps for node in step if node), len(steps), (*body,), windows, carries, {}, {})
    is_short = len(steps) < MIN_STEPS_WITHOUT_INPUT and all(node.is_pointwise for node in body)
    if not carries or (is_short and not any(window.advance for window in windows.values())):
        return None
    wide = (key for key, own in carries.items() if graph.metas[own.value].shape[-1:] > (MAX_STATE_WIDTH,))
    return None if any(_is_multiplied(loop, key) for key in wide) else _with_results(views, loop, made)


def _is_multiplied(loop: Loop, key: str) -> bool:
    """Whether a carry goes through a product on its way to its next value."""
    reached = {key: False}
    for node in loop.body:
        if seen := [reached[base] for name in node.reads if (base := loop.windows[name].base) in reached]:
            multiplies = node.op in CONTRACTIONS or node.op.endswith("_cell")
            reached.update(dict.fromkeys(node.outputs, multiplies or any(seen)))
    return reached.get(loop.carries[key].value, False)


def _initial(views: _Views, own: Window, first: Window) -> Window | None:
    """What the state is at first, given that a step reads it as `own` where the first step reads `first`."""
    whole, start = views.window(own.base), views.window(first.base)
    if start.shape == whole.shape and replace(first, base=own.base) == own:
        return start
    theirs = dict(zip(zip(own.shape, own.strides), first.strides))
    moving = [side for side in zip(whole.shape, whole.strides) if side[1]]
    if own.offset or sorted(moving) != sorted(side for side in zip(own.shape, own.strides) if side[1]):
        return None
    if any(stride and not mine for mine, stride in zip(own.strides, first.strides)):
        return None
    strides = tuple(theirs[side] if side[1] else 0 for side in zip(whole.shape, whole.strides))
    return replace(first, shape=whole.shape, strides=strides)


def _with_results(views: _Views, loop: Loop, made: list[list[str]]) -> Loop | None:
    """None if anything but a stack of the steps reads one before the last."""
    graph, inside, stacks = views.graph, set(map(id, loop.nodes)), []
    places = {name: (step, place) for step, names in enumerate(made) for place, name in enumerate(names)}
    for node in (*graph.nodes, None):
        if node and (id(node) in inside or node.is_view):
            continue
        names = _arguments(node) if node else names_in(graph.outputs)
        seen = [views.window(name) for name in names if name in graph.metas]
        read = [places[window.base] for window in seen if window.base in places]
        if node and read and (stack := _stack_of(views, node, loop, made)):
            loop.stacks[node.outputs[0]] = stack
            stacks.append(node)
            continue
        if any(step < loop.steps - 1 for step, _ in read):
            return None
        loop.finals.update((made[-1][place], made[1][place]) for _, place in read)
    return replace(loop, nodes=(*loop.nodes, *stacks))


def _stack_of(views: _Views, node: Node, loop: Loop, made: list[list[str]]) -> Stack | None:
    if node.op not in ("stack", *CONCATENATIONS) or len(node.reads) < MIN_STEPS - 1:
        return None
    pieces, dim = [views.window(name) for name in _arguments(node)], node.named["dim"]
    shape, start = pieces[0].shape, views.order[loop.nodes[0].outputs[0]]
    others = {slot: piece for slot, piece in enumerate(pieces) if views.order.get(piece.base, -1) < start}
    if len(others) > MAX_OTHERS or any(own.shape != shape for own in pieces) or (node.op != "stack" and shape[dim] > 1):
        return None
    slot = min(set(range(len(pieces))) - others.keys())
    step = next((step for step, names in enumerate(made) if pieces[slot].base in names), None)
    if step is None or views.graph.metas[pieces[slot].base].numel != math.prod(shape):
        return None
    place = made[step].index(pieces[slot].base)
    strides = tuple(stride * (size > 1) for size, stride in zip(shape, Meta.dense(shape, torch.bool).strides))
    for direction in (1, -1):
        first = slot - step * direction
        own = {first + number * direction: Window(names[place], shape, strides, 0) for number, names in enumerate(made)}
        if all(piece == own.get(at, others.get(at)) for at, piece in enumerate(pieces)):
            return Stack(made[1][place], dim, first, direction, others)
    return None
