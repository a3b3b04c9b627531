"""Taking a maximum or a minimum before the increasing functions that come ahead of it, which then have less to do."""

from collections.abc import Iterator, Sequence

from burnish.compiler.ir.expr import ROUNDINGS, Const, Expr, Op, Reduce, const, find, op, rewriter, walk

_INCREASING = (
    "add",
    "maximum",
    "minimum",
    "tanh",
    "tanh_bfloat16",
    "sigmoid",
    "softplus",
    "exp",
    "erf",
    *ROUNDINGS.values(),
)


def extrema_first(source: Expr, results: Sequence[Expr]) -> Iterator[tuple[Reduce, Expr]]:
    """A reduction and its cheaper form, if the results see `source` only through it."""
    reduce = next(iter(find(Reduce, *results)), None)
    if reduce is not None and reduce.kind in ("max", "min"):
        without = rewriter({}, lambda node: const(0, node.dtype) if node is reduce else node)
        if source not in set(walk(map(without, results))):
            yield reduce, _taken_first(reduce, reduce.state[0], source)


def _taken_first(reduce: Reduce, value: Expr, source: Expr) -> Expr:
    args = value.args if isinstance(value, Op) and value is not source else ()
    varying = [place for place, arg in enumerate(args) if arg.axes & set(reduce.over)]
    if isinstance(value, Op) and len(varying) == 1 and _increases(value, varying[0]):
        return op(
            value.name, *(_taken_first(reduce, arg, source) if n in varying else arg for n, arg in enumerate(args))
        )
    return Reduce(reduce.kind, reduce.over, (value,), 0)


def _increases(node: Op, place: int) -> bool:
    if node.name == "mul" or (node.name == "div" and place == 0):
        return _is_positive(node.args[1 - place])
    return node.name in _INCREASING or (node.name == "sub" and place == 0)


def _is_positive(value: Expr) -> bool:
    if isinstance(value, Op):
        return value.name == "exact_inverse" or (value.name == "mul" and all(map(_is_positive, value.args)))
    return isinstance(value, Const) and value.value > 0
