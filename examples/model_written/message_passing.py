# Burnish region: whole
# Idea: give each thread two columns of one node, and order nodes by degree so that a program's threads end together
"""Model-written, for workloads/spellings/message_passing.py."""

import torch
import triton
import triton.language as tl

NODES, EDGES = 90_001, 1_300_003
BLOCK, UNROLL = 128, 4
KNOBS = {"BLOCK": [64, 128, 256], "UNROLL": [2, 4, 8]}


@triton.jit
def tanh(x):
    """Near zero, where the form in exp2 cancels, a polynomial fitted for |x| < 0.6."""
    square = x * x
    series = (-0.00598451489 * square + 0.0208678096) * square - 0.0538034781
    series = (series * square + 0.13332132) * square - 0.333333046
    return tl.where(square < 0.36, x + x * square * series, 1 - 2 / (tl.exp2(2.885390081777927 * x) + 1))


@triton.jit
def halves(word):
    return word.to(tl.int32).to(tl.float32, bitcast=True), (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def relu_bits(x):
    return tl.where(x < 0, 0.0, x).to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def gather_kernel(
    x_ptr, out_ptr, edges_ptr, nodes_ptr, nodes, PAIRS: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr
):
    """A 64-bit word is two columns of x; or an edge, as its source and its strength. No lane is padding."""
    flat = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), nodes * PAIRS - 1)
    slot, pair = flat // PAIRS, flat % PAIRS
    entry = nodes_ptr + 3 * slot
    node, first, degree = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    own_low, own_high = halves(tl.load(x_ptr + node * PAIRS + pair))
    low, high = tl.zeros_like(own_low), tl.zeros_like(own_low)
    most = tl.load(nodes_ptr + 3 * (tl.program_id(0) * BLOCK // PAIRS) + 2)
    for start in range(0, most, UNROLL):
        for step in tl.static_range(UNROLL):
            live = start + step < degree
            edge = tl.load(edges_ptr + first + start + step, live, other=0)
            _, strength = halves(edge)
            other_low, other_high = halves(tl.load(x_ptr + (edge.to(tl.int32) * PAIRS + pair)))
            low = tl.where(live, low + strength * tanh(other_low - own_low), low)
            high = tl.where(live, high + strength * tanh(other_high - own_high), high)
    tl.store(out_ptr + node * PAIRS + pair, relu_bits(own_low + low) | relu_bits(own_high + high) << 32)


class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ends", torch.zeros(2, EDGES, dtype=torch.int64))
        self.register_buffer("strength", torch.empty(EDGES, 1))

    def prepare(self):
        source, target = self.ends
        edges = torch.stack([source.int(), self.strength[:, 0].view(torch.int32)], 1)
        self.edges = edges[target.argsort(stable=True)].view(torch.int64)
        degree = torch.bincount(target, minlength=NODES)
        order = degree.argsort(descending=True, stable=True)
        self.nodes = torch.stack([order, (degree.cumsum(0) - degree)[order], degree[order]], 1).int()

    def forward(self, x):
        out, pairs = torch.empty_like(x), x.shape[1] // 2
        words = x.view(torch.int64), out.view(torch.int64)
        grid = (triton.cdiv(NODES * pairs, BLOCK),)
        gather_kernel[grid](*words, self.edges, self.nodes, NODES, pairs, BLOCK, UNROLL, num_warps=BLOCK // 32)
        return out
