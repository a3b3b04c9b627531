"""Dependent launch: a kernel starts, and fetches its weights, while the one before it is still running."""

from collections.abc import Container

from burnish.compiler.emit.tiles import Define, Effect, Kernel, Step, Tile, Update, all_steps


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
    kernel.body = [Effect("let_next_kernel_start()", ()), *early, Effect("wait_for_earlier_kernels()", ()), *late]
    kernel.options["launch_pdl"] = True
