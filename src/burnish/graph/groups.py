"""Which of a graph's calls go together."""

from collections.abc import Callable

from burnish.graph.affinities import MAX_CHAIN, Leanings
from burnish.graph.floor import CONTRACTIONS
from burnish.graph.graph import LAYERS, Node
from burnish.graph.loops import Loop

MAX_NODES = 96
"""Compile time grows faster than a kernel does, so long chains are cut."""


def _size(nodes: list[Node]) -> int:
    return sum(not node.is_view for node in nodes)


def groups_of(
    nodes: list[Node], compilable: Callable[[Node], bool], leanings: Leanings, loops: dict[int, Loop]
) -> list[tuple[bool, list[Node]]]:
    """Each contraction takes the work that follows from it, and thin ones take each other. Other work waits, and joins
    whatever first reads it."""
    groups: list[tuple[bool, list[Node]]] = []
    home: dict[str, int] = {}  # the group of each placed value
    waiting: dict[str, Node] = {}
    order = {id(node): place for place, node in enumerate(nodes)}
    last_write, thin, closed = -1, leanings.thin, set[int]()

    def pending(wanted: list[str]) -> list[Node]:
        found: dict[int, Node] = {}
        while wanted:
            node = waiting.get(wanted.pop())
            if node is not None and id(node) not in found:
                found[id(node)] = node
                wanted += node.reads
        return sorted(found.values(), key=lambda node: order[id(node)])

    def place(members: list[Node], index: int) -> None:
        groups[index][1].extend(members)
        closed.update(index for node in members if id(node) in leanings.ends)
        for node in members:
            if not node.is_view:  # a view costs nothing, so each reader takes its own
                home.update(dict.fromkeys(node.outputs, index))
                for name in node.outputs:
                    waiting.pop(name, None)

    def start(members: list[Node], fused: bool) -> None:
        groups.append((fused, []))
        place(members, len(groups) - 1)

    def flush(wanted: list[str]) -> None:
        """Compute these values, with their views as PyTorch's own."""
        work = [name for node in pending(list(wanted)) if not node.is_view for name in node.outputs]
        if work:
            start(pending(work), True)
        start(pending(list(wanted)), False)

    def fed_by(write: Node) -> int | None:
        """The group that makes what is written, if it may write it too: nothing from there on reads the old value."""
        before = pending(list(write.reads))
        latest = max(home.get(name, -1) for member in (*before, write) for name in member.reads)
        if latest < max(last_write, 0) or not groups[latest][0] or latest in rolled.values():
            return None
        later = [*(member for _, members in groups[latest:] for member in members), *waiting.values()]
        return None if any(write.writes in member.reads for member in later) or write.writes in viewed else latest

    viewed = {name for node in nodes if node.is_view for name in node.reads}
    rolled: dict[int, int] = {}  # the group of each loop, which takes nothing after it
    for node in nodes:
        if loop := loops.get(id(node)):
            if id(loop) not in rolled:
                start(pending([name for member in loop.nodes for name in member.reads]), True)
            place([*pending(list(node.reads)), node], rolled.setdefault(id(loop), len(groups) - 1))
            continue
        if node.writes and compilable(node) and (maker := fed_by(node)) is not None:
            place([*pending(list(node.reads)), node], last_write := maker)
            continue
        if node.writes:  # whatever reads the old value goes first
            flush([name for name, reader in waiting.items() if not reader.is_view] + node.reads)
            start([node], compilable(node))
            last_write = len(groups) - 1
            continue
        if not compilable(node) or node.op in LAYERS:
            flush(node.reads)
            start([node], compilable(node))
            home.update(dict.fromkeys(node.outputs, len(groups) - 1))  # even a view, since no reader can take its own
            rolled.update({id(node): len(groups) - 1} if groups[-1][0] else {})
            continue
        before = pending(list(node.reads))
        latest = max((home.get(name, -1) for member in (*before, node) for name in member.reads), default=-1)
        joinable = latest > last_write and groups[latest][0] and _size(groups[latest][1]) < MAX_NODES
        joinable = joinable and latest not in rolled.values() and latest not in closed
        last = len(groups) - 1  # a sibling need not read the group that it joins
        chained = latest if joinable else last if last > last_write and groups[last][0] and not rolled else None
        chain = [] if chained is None else [m for m in (*groups[chained][1], node) if m.op in CONTRACTIONS]
        links = 1 < len(chain) <= MAX_CHAIN and thin.issuperset(map(id, chain)) and id(node) not in leanings.starts
        if chained is not None and chained not in closed and id(node) in thin and links:
            place([*before, node], chained)
        elif node.op in CONTRACTIONS or (_size(before) >= MAX_NODES and not node.is_view):
            start([*before, node], True)
        elif joinable and not node.is_view and id(node) not in leanings.prologues:
            place([*before, node], latest)
        elif id(node) in leanings.ends:
            start([*before, node], True)
        else:
            waiting.update(dict.fromkeys(node.outputs, node))
    flush(list(waiting))
    for index in rolled.values():
        groups[index][1].sort(key=lambda node: order[id(node)])
    return [(fused, list({id(node): node for node in members}.values())) for fused, members in groups]
