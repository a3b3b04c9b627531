"""Concatenations that take no work, because the regions that make their pieces write each into its place."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from burnish.graph.floor import CONTRACTIONS
from burnish.graph.graph import CONCATENATIONS, LAYERS, Graph, Node, Ref
from burnish.graph.loops import Loop, find_loops
from burnish.graph.regions import Layout, Region, aliases_of_outputs, cut
from burnish.problem.tensors import Meta

ALIGNMENT, MIN_RUN = 16, 32
"""Bytes: where a piece may start, and how much of it must lie together."""
COPIES = ("clone", "contiguous")
_FIXED_DIMS = {"vstack": 0, "row_stack": 0, "hstack": 1, "column_stack": 1, "dstack": 2}


def joined_dim(node: Node, shape_of: Callable[[Ref], Sequence[int]]) -> int | None:
    """None unless it is a concatenation, however spelled, that adds no dimension to its pieces."""
    if node.op not in (*CONCATENATIONS, *_FIXED_DIMS):
        return None
    rank = len(shape_of(Ref(node.outputs[0])))
    if any(len(shape_of(piece)) != rank for piece in node.named["tensors"]):
        return None
    return (_FIXED_DIMS[node.op] if node.op in _FIXED_DIMS else node.named["dim"]) % rank


def cut_for_joining(graph: Graph, compilable: Callable[[Node], bool], rolls: Callable[[Loop], bool]) -> Layout:
    """Pieces get the strides of what they are joined into, which may be a piece in turn. A concatenation that is only
    copied into another layout is made in that one."""
    first, readers = cut(graph, compilable, rolls), graph.readers()
    metas, joined, copies = dict(graph.metas), list[Node](), set[int]()
    for node in reversed([*_worth_joining(first)]):
        reader, *others = readers[whole := node.outputs[0]]
        copy = reader if reader and reader.op in COPIES and not others else None
        meta = metas[copy.outputs[0] if copy else whole]
        if _fits(replace(graph, metas=metas | {whole: meta}), node):
            metas |= {whole: meta} | {
                name: _laid_in(node, dim, meta, metas[name]) for name, dim, *_ in _spans(graph, node)
            }
            joined.insert(0, node)
            copies.add(id(copy))
    if not joined:
        return first
    nodes = tuple(
        Node(n.outputs, "torch.ops.aten.alias.default", n.args[:1]) if id(n) in copies else n for n in graph.nodes
    )
    graph = replace(graph, nodes=nodes, metas=metas, placed=tuple(name for node in joined for name in node.reads))
    apart = set(map(id, joined))
    return replace(cut(graph, lambda node: id(node) not in apart and compilable(node), rolls), joined=tuple(joined))


class Joining:
    """The lines that put each piece of a concatenation in its place. Kernels are handed the place, and then the copy
    does nothing."""

    def __init__(self, graph: Graph, joined: Sequence[Node]) -> None:
        self.metas, self.wholes, self.made = graph.metas, {node.outputs[0] for node in joined}, set[str]()
        self.places: dict[str, tuple[str, str]] = {}  # for each piece: its whole, and its place there as code
        for node in joined:
            for name, dim, start, length in _spans(graph, node):
                view = f"select({dim}, {start})" if node.op == "stack" else f"narrow({dim}, {start}, {length})"
                self.places[name] = node.outputs[0], f"{node.outputs[0]}.{view}"

    def pieces_of(self, step: Node | Region) -> list[str]:
        return [name for name in step.outputs if name in self.places and name not in self.wholes]

    def before(self, step: Node | Region) -> list[str]:
        pieces = ((name, *self.places[name]) for name in self.pieces_of(step))
        return [line for name, whole, place in pieces for line in (*self._making(whole), f"_{name} = {place}")]

    def after(self, step: Node | Region) -> list[str]:
        return [line for name in self.pieces_of(step) for line in (f"{name} = _{name}.copy_({name})", f"del _{name}")]

    def _making(self, name: str) -> list[str]:
        if name in self.made:
            return []
        self.made.add(name)
        if name not in self.places:
            return [f"{name} = {self.metas[name].allocation}"]
        whole, place = self.places[name]
        return [*self._making(whole), f"{name} = {place}"]


def _dim(graph: Graph, node: Node) -> int | None:
    """That of a concatenation or a stack. None for any other call, and where a shape depends on values."""
    if not all(name in graph.metas for name in (*node.reads, *node.outputs)):
        return None
    if node.op == "stack":
        return node.named["dim"] % len(graph.metas[node.outputs[0]].shape)
    return joined_dim(node, lambda value: graph.metas[value.name].shape)


def _spans(graph: Graph, node: Node) -> Iterator[tuple[str, int, int, int]]:
    """Each piece, with the dimension, the start and the length of its place."""
    dim, start = _dim(graph, node), 0
    assert dim is not None
    for piece in node.named["tensors"]:
        length = 1 if node.op == "stack" else graph.metas[piece.name].shape[dim]
        yield piece.name, dim, start, length
        start += length


def _laid_in(node: Node, dim: int, whole: Meta, piece: Meta) -> Meta:
    return replace(piece, strides=whole.strides[:dim] + whole.strides[dim + (node.op == "stack") :])


def _worth_joining(layout: Layout) -> Iterator[Node]:
    """Those whose pieces are stored in any case: they come from several regions, or are too many for one kernel."""
    graph = layout.graph
    if any("as_strided" in node.op or node.target.endswith("view.dtype") for node in graph.nodes):
        return  # they would see the new strides
    made = [(node, region) for region in layout.regions for node in region.nodes if not (node.is_view or node.writes)]
    home = {name: region for node, region in made for name in node.outputs}
    taken, calls, readers = aliases_of_outputs(graph), set(map(id, layout.calls)), graph.readers()
    wholes: set[str] = set()
    for node in graph.nodes:
        if _dim(graph, node) is None or not _fits(graph, node) or taken.intersection(node.reads):
            continue
        whole, pieces = node.outputs[0], [name for name in node.reads if name not in wholes]
        if not (whole in home or id(node) in calls) or not all(name in home for name in pieces):
            continue
        stored = whole not in home or len(pieces) < len(node.reads) or len({id(home[name]) for name in pieces}) > 1
        if stored and all(_is_plain(home[name]) for name in (*pieces, whole) if name in home):
            copies = (reader.outputs[0] for reader in readers[whole] if reader and reader.op in COPIES)
            taken.update(node.reads, copies)  # those may become views
            wholes.add(whole)
            yield node


def _is_plain(region: Region) -> bool:
    """A loop or a chain of products would rather keep its values to itself."""
    nodes = region.graph.nodes
    chained = sum(node.op in CONTRACTIONS for node in nodes) > 1
    return not (chained or nodes[-1].op in LAYERS or any(find_loops(region.graph, nodes)))


def _fits(graph: Graph, node: Node) -> bool:
    names = [piece.name for piece in node.named["tensors"]]
    if len(set(names)) < len(names):
        return False
    whole, pieces = graph.metas[node.outputs[0]], [graph.metas[name] for name in names]
    if whole.varies or any(piece.dtype != whole.dtype or piece.varies or not piece.numel for piece in pieces):
        return False
    spans = [
        [count * whole.strides[dim] * whole.dtype.itemsize for count in own] for _, dim, *own in _spans(graph, node)
    ]
    return all(start % ALIGNMENT == 0 and length % ALIGNMENT == 0 and length >= MIN_RUN for start, length in spans)
