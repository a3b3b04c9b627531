"""Which values each input and weight may take, from its example and from what is done with it."""

import difflib
from collections.abc import Mapping

import torch

from burnish.errors import BurnishError
from burnish.graph.graph import Graph, Names, Node, Ref
from burnish.problem.problem import Domain

# The arguments, by position, that an operator needs to be above zero.
_NEEDS_POSITIVE = {
    "log": (0,), "log2": (0,), "log10": (0,), "log1p": (0,), "sqrt": (0,), "rsqrt": (0,), "reciprocal": (0,),
    "div": (1,), "remainder": (1,), "fmod": (1,), "floor_divide": (1,), "xlogy": (1,), "kl_div": (1,), "lgamma": (0,),
    "multinomial": (0,), "poisson": (0,),
    "_native_batch_norm_legit_no_training": (4,), "_native_batch_norm_legit_functional": (4,), "instance_norm": (4,),
}  # fmt: skip
_TAMED = ("weight", "saved")
"""These only narrow `real`. A tensor keeps whatever else its uses need."""
_NEEDS_UNIT = ("binary_cross_entropy", "bernoulli", "logit", "acos", "asin", "atanh", "erfinv")
_KEEPS_SIGN = ("add", "mul", "div", "sum", "mean", "cumsum", "clone", "_to_copy", "cat", "index", "repeat", "matmul")


def infer(
    graph: Graph | None, examples: Mapping[str, torch.Tensor], overrides: Mapping[str, Domain]
) -> dict[str, Domain]:
    """A domain for each example, which is named as the graph names an input or keys a weight."""
    spellings = Names.spellings(graph.inputs if graph else ())
    overrides = {name if name in examples else spellings.get(name, name): own for name, own in overrides.items()}
    for name in overrides.keys() - examples.keys():
        close = difflib.get_close_matches(name, examples, 3, 0.0)
        raise BurnishError(f"There is no input or weight {name} to give a domain. The nearest: {', '.join(close)}.")
    needs = _needs(graph) if graph else dict.fromkeys(examples, "positive")

    def domain(name: str, example: torch.Tensor) -> Domain:
        if (given := overrides.get(name)) and given not in _TAMED:
            return given
        found = _domain(example, needs.get(name))
        return given if given and found == "real" else found

    return {name: domain(name, example) for name, example in examples.items()}


def of_region(outer: Mapping[str, str], whole: Mapping[str, Domain]) -> dict[str, Domain]:
    """A region sees too little of the program to tell what a value means. `outer` has each one's name in the whole.

    It is short enough to take every trial on what the whole tames.
    """
    return {name: whole[key] for name, key in outer.items() if key in whole and whole[key] not in _TAMED}


def index_limits(graph: Graph) -> dict[str, int]:
    """For each input that is used only to look things up, the size of the smallest table that it indexes."""
    readers = graph.readers()

    def limit(name: str) -> int:
        sizes = [
            0 if node is None else min(map(limit, node.outputs)) if _passes_indices(node) else _table(graph, node, name)
            for node in readers.get(name, [])
        ]
        return min(sizes, default=0)

    wide = (torch.int32, torch.int64)
    indices = [name for name in graph.inputs if name in graph.metas and graph.metas[name].dtype in wide]
    return {name: size for name in indices if (size := limit(name))}


def _passes_indices(node: Node) -> bool:
    widened = node.op == "_to_copy" and node.kwargs.get("dtype") == torch.int64
    return (node.is_view and not node.target.endswith("view.dtype")) or node.op == "clone" or widened


def _table(graph: Graph, node: Node, name: str) -> int:
    """The size of the dimension that `node` reads at the indices `name`. Zero for any other use."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Ref) or source.name == name or source.name not in graph.metas:
        return 0
    shape = graph.metas[source.name].shape
    if node.op == "embedding":
        return shape[0]
    if node.op in ("index_select", "gather") and shape:
        return shape[node.args[1]]
    if node.op in ("cross_entropy_loss", "nll_loss", "nll_loss_nd"):
        return shape[min(1, len(shape) - 1)]
    if node.op == "index":
        metas = [graph.metas.get(index.name) for index in node.args[1] if index is not None]
        if all(meta and meta.dtype not in (torch.bool, torch.uint8) for meta in metas):
            return min(shape[dim] for dim, index in enumerate(node.args[1]) if index == Ref(name))
    return 0


def _needs(graph: Graph) -> dict[str, str]:
    needs: dict[str, str] = {}
    for node in reversed(graph.nodes):
        if node.op in _NEEDS_UNIT:
            needs.update(dict.fromkeys(node.reads, "unit"))
        places = _NEEDS_POSITIVE.get(node.op, ())
        if node.op == "pow" and not (isinstance(node.args[1], (int, float)) and node.args[1] % 1 == 0 <= node.args[1]):
            places = (0,)
        for place in places:
            if isinstance(node.args[place], Ref):
                needs.setdefault(node.args[place].name, "positive")
        if node.is_view or node.op in _KEEPS_SIGN:
            for need in (needs[name] for name in node.outputs if name in needs):
                needs.update((name, need) for name in node.reads if name not in needs)
    keys = {**graph.weights, **graph.state}
    return {keys.get(name, name): need for name, need in needs.items()}


def _domain(example: torch.Tensor, need: str | None) -> Domain:
    if example.numel() == 0 or example.layout != torch.strided or example.is_complex() or example.dtype == torch.uint64:
        return "fixed"
    if not example.is_floating_point():
        ordered = example.dim() == 1 and bool((example[1:] >= example[:-1]).all())  # offsets or positions
        return "fixed" if ordered else "discrete"
    if example.dtype.itemsize == 1:
        return "discrete"
    low, high = (float(bound) for bound in example.aminmax())
    additive_mask = not -1e4 < low <= high < float("inf") and high in (0, float("inf"))
    if additive_mask or ((low, high) == (0, 1) and bool(((example == 0) | (example == 1)).all())):
        return "discrete"
    if need == "unit" and low >= 0 and high <= 1:
        return "unit"
    return "positive" if need and low >= 0 else "real"
