"""Two operators of the suite in Helion, for `specialists.py`. They are model-written, and Helion tunes them."""

import helion
import helion.language as hl
import torch


@helion.kernel(static_shapes=True)
def add_rmsnorm(weight, x, residual):
    normed, total = torch.empty_like(x), torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        added = x[rows, :] + residual[rows, :]
        total[rows, :] = added
        wide = added.float()
        scale = torch.rsqrt(torch.mean(wide * wide, -1, keepdim=True) + 1e-6)
        normed[rows, :] = weight[None, :] * (wide * scale).to(x.dtype)
    return normed, total


@helion.kernel(static_shapes=True)
def capped_softmax(logits, temperature):
    """Rows are too few to fill the card, so each is cut into parts whose sums are merged after a barrier."""
    count, width = logits.shape
    size = 4096
    parts = hl.specialize(width // size)
    blocks, shares = logits.view(count * parts, size), torch.empty_like(logits).view(count * parts, size)
    peaks = torch.empty([count * parts], device=logits.device)
    sums = torch.empty_like(peaks)
    for block in hl.tile(count * parts):
        scores = 30 * torch.tanh(blocks[block, :] / 30) / temperature[block.index // parts, 0][:, None]
        peak = torch.amax(scores, -1)
        peaks[block] = peak
        sums[block] = torch.exp(scores - peak[:, None]).sum(-1)
    hl.barrier()
    for block in hl.tile(count * parts):
        row = block.index // parts
        others = row[:, None] * parts + hl.arange(parts)[None, :]
        largest = torch.amax(peaks[others], -1, keepdim=True)
        total = (sums[others] * torch.exp(peaks[others] - largest)).sum(-1, keepdim=True)
        again = 30 * torch.tanh(blocks[block, :] / 30) / temperature[row, 0][:, None]
        shares[block, :] = torch.exp(again - largest) * (1 / total)
    return shares.view(count, width)
