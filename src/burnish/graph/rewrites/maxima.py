"""Merging a maximum with the max pool that feeds it."""

from burnish.graph.graph import Node, Ref
from burnish.graph.rewrites.editor import Editor
from burnish.graph.rewrites.taps import MAX_POOLS, windows_of


def merge_max_pools(editor: Editor, node: Node) -> Ref | None:
    """The maximum of the maxima of windows that tile a range is the maximum of that range."""
    pool = editor.private(node.args[0], MAX_POOLS) if node.op in (*MAX_POOLS, "amax", "max") else None
    inner = _tiles(editor, pool) if pool else None
    if pool is None or inner is None or "other" in node.named:
        return None
    x, rank = pool.args[0], len(editor.shape(pool))
    if node.op in MAX_POOLS:
        outer = _tiles(editor, node)
        if outer is None or len(outer) != len(inner):
            return None
        return editor.add(f"max_pool{len(inner)}d.default", x, [first * second for first, second in zip(inner, outer)])
    given = node.named.get("dim")
    dims = [dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank))]
    for dim, length in enumerate(inner, rank - len(inner)):
        if length > 1 and dim not in dims:
            return None
        x = editor.sliced(x, dim, 0, length * editor.shape(pool)[dim])
    return editor.add("amax.default", x, dims, node.named.get("keepdim", False))


def _tiles(editor: Editor, pool: Node) -> list[int] | None:
    """The lengths of its windows, if they neither overlap nor leave gaps."""
    windows = windows_of(editor, pool)
    return [length for length, _ in windows] if windows and all(length == step for length, step in windows) else None
