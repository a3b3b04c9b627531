"""The most that a device can do, as measured on it."""

import time
from collections.abc import Callable

import torch
from pydantic import BaseModel


class Ceilings(BaseModel):
    bytes_per_second: float
    half_flops: float  # matrix products of 16-bit floats, per second
    float_flops: float  # of fp32; on a GPU, through the TF32 tensor cores

    def floor(self, nbytes: float, half_flops: float, float_flops: float) -> float:
        """Seconds that no implementation of the same arithmetic can beat by much."""
        return max(nbytes / self.bytes_per_second, half_flops / self.half_flops + float_flops / self.float_flops)


def measure(device: str) -> Ceilings:
    gpu = device != "cpu"
    source = torch.rand(2**26 if gpu else 2**24, dtype=torch.float32, device=device)
    destination = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / _fastest(lambda: destination.copy_(source), device)

    def rate(dtype: torch.dtype) -> float:
        side = 4096 if gpu else 512
        matrix = torch.randn(side, side, device=device).to(dtype)
        return 2 * side**3 / _fastest(lambda: matrix @ matrix.T, device)

    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        return Ceilings(bytes_per_second=bandwidth, half_flops=rate(torch.bfloat16), float_flops=rate(torch.float32))
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _fastest(work: Callable[[], object], device: str) -> float:
    repeats = 1 if device == "cpu" else 10
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
