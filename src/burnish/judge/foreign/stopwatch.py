"""Timing one call at a time, from a cold cache. Baselines and candidates each use this, in their own processes."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch

from burnish.device import driver
from burnish.judge import timing
from burnish.judge.case import Call
from burnish.judge.foreign.guards import POISON, raw


def settle(device: str) -> None:
    """Wait for every stream."""
    if device != "cpu":
        torch.cuda.synchronize()


def share_memory(device: str) -> None:
    """When the GPU fills up, give back what the allocator has cached, which the other process cannot use."""
    if device != "cpu" and torch.cuda.memory_reserved() > torch.cuda.get_device_properties(device).total_memory / 4:
        torch.cuda.empty_cache()


class Stopwatch:
    def __init__(self, call: Call, device: str) -> None:
        self.call, self.device = call, device
        self.graph: torch.cuda.CUDAGraph | None = None
        self.outputs: Sequence[Any] = ()  # the graph's

    def _evict(self) -> None:
        if self.device != "cpu":
            driver.reset_persisting_cache()
        timing.eviction_buffer("cpu" if self.device == "cpu" else "cuda").zero_()

    def rehearse(self, inputs: list[torch.Tensor]) -> None:
        """A call on the last one's values, so that the host is as ready for the next as it would be in a loop."""
        self.call(inputs)
        settle(self.device)

    def plain(self, inputs: list[torch.Tensor]) -> tuple[float, Sequence[Any]]:
        """Wall time from an idle device to an idle device, so the host's work and every stream count."""
        self._evict()
        settle(self.device)
        start = perf_counter()
        outputs = self.call(inputs)
        settle(self.device)
        return perf_counter() - start, outputs

    def capture(self, inputs: list[torch.Tensor]) -> bool:
        """Replays will read these very tensors."""

        def work() -> None:
            self.outputs = self.call(inputs)

        self.graph = timing.captured(work)
        return self.graph is not None

    def replay(self, given: Sequence[torch.Tensor]) -> tuple[float, Sequence[Any]]:
        """Device time. Outputs are poisoned first, unless they alias what was `given`, so a lost launch shows."""
        assert self.graph is not None
        kept = {tensor.untyped_storage().data_ptr() for tensor in given}
        for output in self.outputs:
            dense = isinstance(output, torch.Tensor) and output.layout == torch.strided
            if dense and output.untyped_storage().data_ptr() not in kept:
                raw(output).fill_(POISON)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._evict()
        self._evict()  # which keeps the GPU busy until the launch below is queued, however slow the host
        start.record()
        self.graph.replay()
        end.record()
        settle(self.device)
        return start.elapsed_time(end) / 1000, self.outputs
