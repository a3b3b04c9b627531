"""Algebra that removes work. Each rewrite states an identity that holds for all weights and inputs.

A rewrite looks at one node and returns the value that replaces its first output, or None to decline.
"""

from burnish.graph.rewrites.chains import reorder_products
from burnish.graph.rewrites.driver import apply
from burnish.graph.rewrites.editor import Rewrite
from burnish.graph.rewrites.resampling import pool_into_convolution, upsample_into_convolution
from burnish.graph.rewrites.slices import slice_before_product
from burnish.graph.rewrites.sums import sum_before_product
from burnish.graph.rewrites.weights import channels_last, fold_batch_norm

__all__ = ["REWRITES", "apply", "channels_last"]

REWRITES: dict[str, Rewrite] = {
    rule.__name__: rule
    for rule in (  # each may expose work for those after it
        slice_before_product,
        reorder_products,
        upsample_into_convolution,
        fold_batch_norm,
        pool_into_convolution,
        sum_before_product,
        channels_last,
    )
}
