"""Dependent launch: a kernel starts, and fetches its weights, while the one before it is still running."""

import math
from collections.abc import Container

from burnish.compiler.emit.builder import Builder
from burnish.compiler.emit.tiles import Define, Effect, Kernel, Step, Tile, Update, all_steps
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.tiling import ALIGNMENT
from burnish.problem.sizes import typical

MAX_PREFETCHED_BYTES = 2**24
"""More would push other data out of the L2 cache."""
FIRST_WAVE, LINE = 128, 128
"""Programs that start at once on any card with dependent launch; and bytes."""


def overlap(kernel: Kernel, frozen: Container[str]) -> None:
    """Until it has waited, the kernel writes nothing, and reads only the `frozen` tensors."""
    changing = {parameter for parameter, name in kernel.tensor_names.items() if name not in frozen}
    variables = {tile for step in all_steps(kernel.body) if isinstance(step, Update) for tile in step.targets}
    ready: set[Tile] = set()
    early: list[Step] = []
    late: list[Step] = []
    for step in kernel.body:
        known = all(tile.hint not in changing if tile.literal else tile in ready for tile in step.operands)
        if known and isinstance(step, Define) and step.result not in variables:
            ready.add(step.result)
            early.append(step)
        else:
            late.append(step)
    weights = [tensor for tensor in kernel.swept if tensor.name in frozen]
    if sum(tensor.meta.nbytes for tensor in weights) <= MAX_PREFETCHED_BYTES:
        early += [_prefetch(kernel, tensor) for tensor in weights]
    kernel.body = [Effect("let_next_kernel_start()", ()), *early, Effect("wait_for_earlier_kernels()", ()), *late]
    kernel.options["launch_pdl"] = True


def _prefetch(kernel: Kernel, tensor: Tensor) -> Effect:
    size = tensor.meta.nbytes // ALIGNMENT * ALIGNMENT
    share = math.ceil(size / min(typical(kernel.programs), FIRST_WAVE) / LINE) * LINE
    return Effect(f"prefetch_share({{}}, {size}, {share})", (Builder(kernel).parameter(tensor),))
