"""What kind of kernel a draft is, read from its text: a level from 0 to 3 on each of three axes."""

import functools
import re

AXES: dict[str, list[tuple[str, str]]] = {
    "memory": [
        ("leaves memory to PyTorch's operators", ""),
        ("reads contiguous blocks, or works in place", r"tl\.load|__global__|\w+[a-z]_\(|out="),
        ("reuses tiles on chip", r"tl\.dot|__shared__|\.(split|chunk)\("),
        ("loads ahead of use", r"TensorDescriptor|tensor_descriptor|num_stages=[3-9]|cp\.async|memcpy_async|gdc_"),
    ],
    "compute": [
        ("makes several passes", ""),
        ("fuses its steps", r"@triton\.jit|__global__|\b(addmm|addcmul|baddbmm|einsum|lerp)|layer_norm|rms_norm"),
        ("streams through a loop with running results", r"\bfor \w+ in (tl\.)?(static_)?range|\bfor \("),
        ("uses blocked products on tensor cores", r"tl\.dot|wmma|mma\.|wgmma"),
    ],
    "parallelism": [
        ("leaves scheduling to the library", ""),
        ("gives each program one piece of the output", r"program_id|blockIdx|\bbmm\b"),
        (
            "shares work within warps, or over a grid of several axes",
            r"__shfl|__reduce|program_id\((axis=)?[12]|blockIdx\.[yz]",
        ),
        ("splits a reduction between programs, or keeps them persistent", r"atomic|num_programs|gridDim|SPLIT|cluster"),
    ],
}

Cell = tuple[int, ...]


@functools.lru_cache(4096)
def cell_of(text: str) -> Cell:
    code = re.sub(r'"""(?:(?!__global__).)*?"""|(?:# |// )[^\n]*', "", text, flags=re.DOTALL)
    return tuple(
        max(level for level, (_, pattern) in enumerate(levels) if re.search(pattern, code)) for levels in AXES.values()
    )


def moves(cell: Cell) -> dict[Cell, str]:
    """The cells next to it, each with what a kernel there does."""
    return {
        (*cell[:axis], level, *cell[axis + 1 :]): levels[level][0]
        for axis, levels in enumerate(AXES.values())
        for level in (cell[axis] + 1, cell[axis] - 1)
        if 0 < level < len(levels)
    }
