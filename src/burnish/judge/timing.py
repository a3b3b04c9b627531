"""Timing: from a cold cache, with the contenders taking turns so that drift and throttling hit all alike."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from burnish.judge.verdict import Timing

Work = Callable[[], Any]


def race(calls: Sequence[Work], device: str, seconds: float, both_ways: bool) -> list[Timing]:
    """Time each call for about `seconds` in all. On a GPU it is replayed from a CUDA graph where it can be, and with
    `both_ways` also timed as a plain call."""
    if device == "cpu":
        return [Timing(plain=median) for median in _medians(calls, _on_cpu, seconds)]
    peaks = [_peak_bytes(call) for call in calls]
    graphs = [captured(call) for call in calls]
    entries: dict[tuple[int, str], Work] = {}
    for place, (call, graph) in enumerate(zip(calls, graphs)):
        if graph is not None:
            entries[place, "in_graph"] = graph.replay
        if graph is None or both_ways:
            entries[place, "plain"] = call
    medians = dict(zip(entries, _medians(list(entries.values()), _on_gpu, seconds)))
    return [
        Timing(plain=medians.get((place, "plain")), in_graph=medians.get((place, "in_graph")), peak_bytes=peak)
        for place, peak in enumerate(peaks)
    ]


def _medians(calls: Sequence[Work], clock: Callable[[Sequence[Work]], list[float]], seconds: float) -> list[float]:
    clock(calls)
    start = time.perf_counter()
    clock(calls)
    rounds = min(max(int(seconds / (time.perf_counter() - start)), 5), 200)
    # The order changes each round: what ran just before sets the clock speed that a call starts at.
    generator = torch.Generator().manual_seed(0)
    order = [place for _ in range(rounds) for place in torch.randperm(len(calls), generator=generator).tolist()]
    samples: list[list[float]] = [[] for _ in calls]
    for place, sample in zip(order, clock([calls[place] for place in order])):
        samples[place].append(sample)
    return [statistics.median(own) for own in samples]


@functools.cache
def eviction_buffer(device: str) -> torch.Tensor:
    size = 64 * 2**20 if device == "cpu" else max(4 * torch.cuda.get_device_properties().L2_cache_size, 2**27)
    return torch.empty(size // 4, dtype=torch.int32, device=device)


def _on_cpu(calls: Sequence[Work]) -> list[float]:
    samples = []
    for call in calls:
        eviction_buffer("cpu").zero_()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return samples


def _on_gpu(calls: Sequence[Work]) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in calls]
    for call, (start, end) in zip(calls, events):
        eviction_buffer("cuda").zero_()
        start.record()
        call()
        end.record()
        end.synchronize()  # a deep queue would hide the host's time in plain calls
    return [start.elapsed_time(end) / 1000 for start, end in events]


def _peak_bytes(call: Work) -> int:
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def captured(call: Work) -> torch.cuda.CUDAGraph | None:
    """None for a call that waits for the GPU, which no graph can hold."""
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(_capture_stream()):
            torch.cuda.set_sync_debug_mode("error")
            call()  # libraries set up their workspace for a stream on first use
            torch.cuda.set_sync_debug_mode("default")
            graph.capture_begin()
            try:
                call()
            finally:
                graph.capture_end()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    return graph


def kernel_times(call: Work) -> dict[str, float]:
    """Seconds that each GPU kernel takes in one call from a cold cache, by name."""
    repeats = 5
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            eviction_buffer("cuda").bitwise_not_()
            call()
        torch.cuda.synchronize()
    events = [event for event in profile.key_averages() if "bitwise_not" not in event.key]
    return {event.key: event.device_time_total / repeats / 1e6 for event in events if event.device_time_total}
