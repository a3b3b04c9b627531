"""Timing: from a cold cache, with the contenders taking turns so that drift and throttling hit all alike."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from burnish.judge.verdict import Timing

Work = Callable[[], Any]

MIN_ROUNDS, MAX_ROUNDS, MAX_RANKING_ROUNDS = 5, 200, 50
UNINTERRUPTED = 1e-3
"""Seconds. Another process may interrupt a longer call in every sample, and then nothing shows it."""


class Race:
    """On a GPU each call is replayed from a CUDA graph where it can be. With `both_ways` it is also timed as a plain
    call, and its memory is measured."""

    def __init__(self, device: str, both_ways: bool) -> None:
        self.clock, self.both_ways = _on_cpu if device == "cpu" else _on_gpu, both_ways
        self.entries: dict[tuple[int, str], Work] = {}
        self.peaks: list[int | None] = []

    def enter(self, call: Work) -> None:
        """This times nothing, and so needs no quiet."""
        place, on_gpu = len(self.peaks), self.clock is _on_gpu
        self.peaks.append(_peak_bytes(call) if on_gpu and self.both_ways else None)
        graph = captured(call) if on_gpu else None
        if graph is not None:
            self.entries[place, "in_graph"] = graph.replay
        if graph is None or self.both_ways:
            self.entries[place, "plain"] = call

    def run(self, seconds: float) -> list[Timing]:
        """For about that long in all."""
        return self._timings(self._samples(seconds, MAX_ROUNDS))

    def beside_others(self, seconds: float) -> list[Timing] | None:
        """While other processes may use the GPU. A sample that they interrupt is far too long, and is dropped. None
        unless most samples of every call are clear of that."""
        if any(way == "plain" for _, way in self.entries) or max(self._first_guess()) > UNINTERRUPTED:
            return None
        samples = self._samples(seconds, MAX_RANKING_ROUNDS)
        clear = [[sample for sample in own if sample < 1.05 * min(own) + 8e-6] for own in samples]
        return self._timings(clear) if all(2 * len(own) > len(samples[0]) for own in clear) else None

    def _first_guess(self) -> list[float]:
        calls = list(self.entries.values())
        return list(map(min, self.clock(calls), self.clock(calls)))

    def _samples(self, seconds: float, most: int) -> list[list[float]]:
        calls = list(self.entries.values())
        self.clock(calls)
        start = time.perf_counter()
        self.clock(calls)
        rounds = min(max(int(seconds / (time.perf_counter() - start)), MIN_ROUNDS), most)
        # The order changes each round: what ran just before sets the clock speed that a call starts at.
        rng = random.Random(0)
        order = [place for _ in range(rounds) for place in rng.sample(range(len(calls)), len(calls))]
        samples: list[list[float]] = [[] for _ in calls]
        for place, sample in zip(order, self.clock([calls[place] for place in order])):
            samples[place].append(sample)
        return samples

    def _timings(self, samples: list[list[float]]) -> list[Timing]:
        medians = dict(zip(self.entries, map(statistics.median, samples)))
        return [
            Timing(plain=medians.get((place, "plain")), in_graph=medians.get((place, "in_graph")), peak_bytes=peak)
            for place, peak in enumerate(self.peaks)
        ]


def race(calls: Sequence[Work], device: str, seconds: float, both_ways: bool) -> list[Timing]:
    contest = Race(device, both_ways)
    for call in calls:
        contest.enter(call)
    return contest.run(seconds)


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
