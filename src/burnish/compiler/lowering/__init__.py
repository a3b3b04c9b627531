"""From graph nodes to the index IR.

A few dozen operators have a rule. Any other is taken apart with PyTorch's own decompositions until only those are left.
"""

from burnish.compiler.lowering import (  # noqa: F401  (they register rules)
    attention,
    backward,
    cells,
    convolution,
    movement,
    ordering,
    pointwise,
    pooling,
    products,
    reducing,
    scattering,
)
from burnish.compiler.lowering.context import Lowering, Unsupported

__all__ = ["Lowering", "Unsupported"]
