# Burnish region: whole
# Idea: keep the intermediate with tokens innermost, and interleave the blocks' results in registers before one store
"""Model-written, for workloads/ops/monarch_linear.py."""

import torch
import triton
import triton.language as tl

BLOCKS, WIDTH, RANK = tl.constexpr(16), tl.constexpr(256), tl.constexpr(4)
INNER = tl.constexpr(64)  # BLOCKS * RANK
FIRST_TOKENS, FIRST_DEPTH, FIRST_STAGES = 128, 64, 3
SECOND_TOKENS, SECOND_WARPS, SECOND_STAGES = 64, 4, 2
KNOBS = {"SECOND_TOKENS": [32, 64], "SECOND_WARPS": [4, 8], "SECOND_STAGES": [1, 2], "FIRST_TOKENS": [64, 128]}


@triton.jit
def first_kernel(x_ptr, weight_ptr, hidden_ptr, tokens, TOKENS: tl.constexpr, DEPTH: tl.constexpr):
    """One block of the input. Its rows land where the second product wants them, so the permutation is free."""
    block, token = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row, depth = tl.arange(0, INNER), tl.arange(0, DEPTH)
    total = tl.zeros((INNER, TOKENS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        weight = tl.load(weight_ptr + (block * INNER + row[:, None]) * WIDTH + start + depth)
        x = tl.load(x_ptr + (token[:, None] * BLOCKS + block) * WIDTH + start + depth)
        total = tl.dot(weight, x.T, total)
    place = row // RANK * INNER + block * RANK + row % RANK
    tl.store(hidden_ptr + place[:, None] * tokens + token, total.to(hidden_ptr.dtype.element_ty))


@triton.jit
def interleaved(hidden, weight_ptrs, FIRST: tl.constexpr, STEP: tl.constexpr):
    """The products of the blocks FIRST, FIRST + STEP and so on. A join moves nothing between threads."""
    if STEP == BLOCKS:
        weight = tl.load(weight_ptrs + FIRST * WIDTH * INNER)
        result = tl.dot(hidden[FIRST], weight.T).to(weight.dtype)
    else:
        even = interleaved(hidden, weight_ptrs, FIRST, 2 * STEP)
        result = tl.join(even, interleaved(hidden, weight_ptrs, FIRST + STEP, 2 * STEP))
    return result


@triton.jit
def second_kernel(hidden_ptr, weight_ptr, out_ptr, tokens, TOKENS: tl.constexpr):
    """Holds all of its tokens' intermediate on chip, and streams the weights past it."""
    token, inner = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, INNER)
    hidden = ()
    for block in tl.static_range(BLOCKS):
        hidden += (tl.load(hidden_ptr + (block * INNER + inner[:, None]) * tokens + token).T,)
    for start in range(0, WIDTH, 16):
        weight_ptrs = weight_ptr + (start + tl.arange(0, 16)[:, None]) * INNER + inner
        tile = interleaved(hidden, weight_ptrs, 0, 1).reshape(TOKENS, 16 * BLOCKS)
        tl.store(out_ptr + (token[:, None] * WIDTH + start) * BLOCKS + tl.arange(0, 16 * BLOCKS), tile)


class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Parameter(torch.empty(16, 64, 256, dtype=torch.bfloat16))
        self.second = torch.nn.Parameter(torch.empty(16, 256, 64, dtype=torch.bfloat16))

    def forward(self, x):
        tokens = x.shape[0]
        assert tokens % 128 == 0 and x.is_contiguous()
        hidden, out = x.new_empty(16 * 64, tokens), torch.empty_like(x)
        grid = (16, tokens // FIRST_TOKENS)
        first_kernel[grid](x, self.first, hidden, tokens, FIRST_TOKENS, FIRST_DEPTH, num_stages=FIRST_STAGES)
        second_kernel[(tokens // SECOND_TOKENS,)](
            hidden, self.second, out, tokens, SECOND_TOKENS, num_warps=SECOND_WARPS, num_stages=SECOND_STAGES
        )
        return out
