"""Algebra that removes work. Each rewrite states an identity that holds for all weights and inputs.

A rewrite looks at one node and returns the value that replaces its first output, or None to decline. One that
replaces later nodes too puts their values in `Editor.also`.
"""

from burnish.graph.rewrites.assignments import stack_assignments
from burnish.graph.rewrites.chains import diagonal_as_scale, reorder_products
from burnish.graph.rewrites.dead import drop_dead_work
from burnish.graph.rewrites.driver import apply
from burnish.graph.rewrites.editor import Rewrite
from burnish.graph.rewrites.joins import extend_concatenation
from burnish.graph.rewrites.maxima import merge_max_pools
from burnish.graph.rewrites.norms import factor_low_rank_norm
from burnish.graph.rewrites.pairs import complex_as_pairs
from burnish.graph.rewrites.resampling import pool_into_convolution, upsample_into_convolution
from burnish.graph.rewrites.row_scales import split_norm
from burnish.graph.rewrites.scatters import sort_scatter
from burnish.graph.rewrites.siblings import merge_siblings
from burnish.graph.rewrites.slices import slice_before_product
from burnish.graph.rewrites.sums import sum_before_product
from burnish.graph.rewrites.weights import channels_last, fold_batch_norm, fold_input_scales, fold_scales

__all__ = ["ALWAYS_PAY", "REWRITES", "apply", "channels_last", "merge_siblings", "sort_scatter", "split_norm"]

ALWAYS_PAY = [
    rule.__name__
    for rule in (
        stack_assignments,
        complex_as_pairs,
        drop_dead_work,
        extend_concatenation,
        sort_scatter,
        merge_siblings,
    )
]
"""With generated kernels, whatever PyTorch's calls make of them."""
REWRITES: dict[str, Rewrite] = {
    rule.__name__: rule
    for rule in (  # each may expose work for those after it
        stack_assignments,
        complex_as_pairs,
        drop_dead_work,
        extend_concatenation,
        merge_max_pools,
        diagonal_as_scale,
        slice_before_product,
        factor_low_rank_norm,
        reorder_products,
        upsample_into_convolution,
        fold_batch_norm,
        fold_scales,
        pool_into_convolution,
        sum_before_product,
        sort_scatter,
        merge_siblings,
        fold_input_scales,
        channels_last,
    )
}
