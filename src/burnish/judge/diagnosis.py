"""What holds a kernel back, in a sentence or two."""

from burnish.device.cards import Card
from burnish.judge.foreign.protocol import KernelFacts

_REGISTERS = 65536
_STALLS = {
    "long_scoreboard": "waiting for global memory: keep more loads in flight",
    "short_scoreboard": "waiting for shared memory or special functions",
    "barrier": "waiting at barriers: balance the work between them, or use fewer",
    "math_pipe_throttle": "queueing for one arithmetic unit",
    "mio_throttle": "queueing for shared memory: use fewer, wider accesses",
    "lg_throttle": "queueing to issue loads and stores: use fewer, wider ones",
}


def occupancy(kernel: KernelFacts, card: Card) -> tuple[float, str] | None:
    """The share of a multiprocessor's warps that can be resident, and what sets it."""
    if not kernel.threads or not kernel.registers:
        return None
    most_warps = 64 if card.capability[1] == 0 and card.capability[0] < 12 else 48
    warps = -(-kernel.threads // 32)
    blocks = {
        "the block size": min(most_warps // warps, 32 if most_warps == 64 else 16),
        f"{kernel.registers} registers a thread": _REGISTERS // (-(-kernel.registers // 8) * 8 * 32 * warps),
    }
    if kernel.shared_bytes:
        limit = (card.shared_bytes + 1024) // (kernel.shared_bytes + 1024)
        blocks[f"{kernel.shared_bytes / 1024:.0f} KiB of shared memory a block"] = limit
    cause = min(blocks, key=blocks.__getitem__)
    return blocks[cause] * warps / most_warps, cause


def annotate(kernels: list[KernelFacts], card: Card | None) -> None:
    for kernel in kernels:
        kernel.diagnosis = diagnose(kernel, card) if card else ""


def diagnose(kernel: KernelFacts, card: Card) -> str:
    found = _from_counters(kernel.counters) if kernel.counters else []
    if kernel.spilled_bytes:
        found.append(f"It spills {kernel.spilled_bytes} bytes a thread: use smaller tiles or more warps.")
    if kernel.blocks and kernel.blocks < card.processors:
        found.append(f"Only {kernel.blocks} blocks for {card.processors} multiprocessors: split the work further.")
    if not kernel.counters and (resident := occupancy(kernel, card)):
        share, cause = resident
        limit = f"Occupancy is at most {share:.0%}, set by {cause}."
        found.append(limit if share < 1 else f"Its {kernel.registers} registers a thread allow full occupancy.")
    return " ".join(found)


def _from_counters(counters: dict[str, float]) -> list[str]:
    memory, l2, compute = (counters.get(name, 0.0) for name in ("memory", "l2", "compute"))
    if max(memory, l2, compute) < 60:
        found = [f"Bound by latency: memory at {memory:.0f}% of its peak, and compute at {compute:.0f}%."]
        if stalls := {name: counters[f"stall_{name}"] for name in _STALLS if counters.get(f"stall_{name}")}:
            found.append(f"Warps are mostly {_STALLS[max(stalls, key=stalls.__getitem__)]}.")
        if counters.get("occupancy", 100) < 30:
            found.append(f"Occupancy is {counters['occupancy']:.0f}%.")
    elif compute > max(memory, l2):
        busy = counters.get("tensor_cores", 0.0)
        tensor = f"the tensor cores are {busy:.0f}% busy" if busy >= 1 else "the tensor cores are idle"
        found = [f"Bound by compute, at {compute:.0f}% of its peak; {tensor}."]
    elif l2 > 1.2 * memory:
        found = [f"Bound by the L2 cache, at {l2:.0f}% of its peak: reuse more on chip."]
    else:
        found = [f"Bound by memory, at {memory:.0f}% of its peak: only moving fewer bytes will help much."]
    if 0 < counters.get("load_efficiency", 100) < 50:
        found.append(f"Loads use {counters['load_efficiency']:.0f}% of the bytes that they fetch: coalesce them.")
    if counters.get("bank_conflicts", 0) > 0.25 * counters.get("shared_wavefronts", 0) > 0:
        found.append("Shared memory has bank conflicts: pad or swizzle it.")
    if counters.get("local_stores"):
        found.append("It writes to local memory, which means spilled registers or an indexed array.")
    return found
