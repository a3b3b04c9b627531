"""Index arithmetic simplifies without ever changing a value."""

import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.compiler.ir.index import Axis, constant, flatten, unflatten

AXES = (Axis("i", 6), Axis("j", 8), Axis("k", 3))
LEAVES = st.sampled_from(AXES) | st.integers(-9, 9)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.tuples(st.just("+"), inner, inner)
        | st.tuples(st.just("*"), inner, st.sampled_from([-3, -1, 2, 3, 4, 8, 24]))
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.sampled_from([1, 2, 3, 4, 6, 8, 12]))
    ),
    max_leaves=10,
)


def evaluate(tree, leaf):
    if not isinstance(tree, tuple):
        return leaf(tree)
    symbol, left, right = tree
    left = evaluate(left, leaf)
    if symbol == "+":
        return left + evaluate(right, leaf)
    return left * right if symbol == "*" else left // right if symbol == "//" else left % right


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(TREES)
def test_simplified_indices_keep_their_values_and_bounds(tree):
    index = evaluate(tree, lambda leaf: leaf.index if isinstance(leaf, Axis) else constant(leaf))
    for point in itertools.product(*(range(axis.extent) for axis in AXES)):
        at = dict(zip(AXES, point))
        expected = evaluate(tree, lambda leaf, at=at: at.get(leaf, leaf))
        assert index.substituted({axis: constant(value) for axis, value in at.items()}) is constant(expected)
        assert index.bounds[0] <= expected <= index.bounds[1]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=5))
def test_a_reshape_and_its_inverse_cancel(shape):
    flat = Axis("flat", math.prod(shape))
    assert flatten(unflatten(flat.index, shape), shape) is flat.index
    own = tuple(Axis("i", size).index for size in shape)
    assert unflatten(flatten(own, shape), shape) == own
