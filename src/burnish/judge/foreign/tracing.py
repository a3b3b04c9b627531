"""Which GPU kernels a call launches, and what each of them uses."""

import gc
import json
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from burnish.judge import timing
from burnish.judge.foreign.protocol import KernelFacts

_MOST_KERNELS = 200


def kernels_of(call: Callable[[], Any]) -> list[KernelFacts]:
    """For one call from a cold cache, slowest first. Empty where the system lets nobody trace the GPU."""
    timing.eviction_buffer("cuda").zero_()
    torch.cuda.synchronize()
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        call()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        return read_trace(json.loads(Path(path).read_bytes())["traceEvents"], _triton_spills())


def read_trace(events: list[dict[str, Any]], spills: dict[str, int]) -> list[KernelFacts]:
    operators = {
        event["args"].get("External id")
        for event in events
        if event.get("cat") == "cpu_op" and event["name"].startswith("aten::")
    }
    found: dict[str, KernelFacts] = {}
    for event in events:
        if event.get("cat") not in ("kernel", "gpu_memcpy", "gpu_memset"):
            continue
        name, args, seconds = event["name"], event["args"], event["dur"] / 1e6
        if name in found:
            found[name].seconds += seconds
            found[name].launches += 1
            continue
        found[name] = KernelFacts(
            name=name,
            seconds=seconds,
            custom=event["cat"] == "kernel" and args.get("External id", -1) not in operators,
            registers=args.get("registers per thread"),
            spilled_bytes=spills.get(name),
            shared_bytes=args.get("shared memory"),
            threads=math.prod(args["block"]) if "block" in args else None,
            blocks=math.prod(args["grid"]) if "grid" in args else None,
        )
    return sorted(found.values(), key=lambda kernel: -kernel.seconds)[:_MOST_KERNELS]


def _triton_spills() -> dict[str, int]:
    """Bytes of local memory for each thread. The trace does not have them, but Triton's loaded kernels do."""
    compiled = getattr(sys.modules.get("triton.compiler.compiler"), "CompiledKernel", None)
    loaded = [vars(item) for item in gc.get_referrers(compiled) if type(item) is compiled] if compiled else []
    return {kernel["name"]: 4 * kernel["n_spills"] for kernel in loaded if "n_spills" in kernel}
