"""Timing a candidate beside the baselines. Every call gets unseen values, and every result of it is checked."""

import random
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from burnish import torch_private
from burnish.judge import draws
from burnish.judge.case import Draw, Runner, Wrong
from burnish.judge.foreign.protocol import Mode
from burnish.judge.foreign.remote import Remote, Stopped
from burnish.judge.foreign.stopwatch import Stopwatch, settle
from burnish.judge.foreign.strict import StrictCase
from burnish.judge.verdict import Timing

CANDIDATE = "candidate"
FEWEST_ROUNDS, MOST_ROUNDS = 7, 100
_MOST_WARMING_ROUNDS = 12


@dataclass
class Standings:
    timings: dict[str, Timing]
    notes: list[str] = field(default_factory=list)
    megahertz: tuple[int, int] | None = None  # the GPU's lowest and highest clock meanwhile


class _Baseline:
    """Runs in the examiner, where the candidate cannot slow it down."""

    def __init__(self, case: StrictCase, runner: Runner, device: str) -> None:
        self.case, self.device = case, device
        self.state = {key: draws.duplicate(case.tensors[key]) for key in case.state}
        self.inputs = [draws.duplicate(tensor) for tensor in case.inputs]
        self.stopwatch = Stopwatch(runner(case.tensors | self.state), device)

    def time(self, mode: Mode, draw: Draw) -> float:
        for key, tensor in self.state.items():
            tensor.copy_(draw.tensors[key])
        for tensor, values in zip(self.inputs, draw.inputs):
            tensor.copy_(values)
        if mode == "plain":
            return self.stopwatch.plain(self.inputs)[0]
        given = [*self.inputs, *self.state.values(), *self.case.tensors.values()]
        return self.stopwatch.replay([tensor for tensor in given if tensor.layout == torch.strided])[0]


def is_steady(samples: Sequence[float]) -> bool:
    """Whether warming up has stopped paying: the last two calls were no faster than the best before them."""
    return len(samples) >= 3 and min(samples[-2:]) > 0.95 * min(samples[:-2])


class Race:
    def __init__(self, case: StrictCase, remote: Remote, baselines: Mapping[str, Runner], device: str) -> None:
        self.case, self.remote, self.device = case, remote, device
        self.baselines = {name: _Baseline(case, runner, device) for name, runner in baselines.items()}
        self.lanes: dict[Mode, list[str]] = {"plain": [CANDIDATE, *baselines], "replay": []}
        self.samples: dict[tuple[Mode, str], list[float]] = {}
        self.outside: dict[Mode, list[float]] = {}  # the candidate's whole turn, by the examiner's clock
        self.chores: list[float] = []  # a baseline's whole turn, less its call
        self.clocks: list[int] = []
        self.notes: list[str] = []
        self.order = random.Random(case.seeds())

    def run(self, seconds: float) -> Standings:
        try:
            self._round("plain")
            if self.device != "cpu" and self.case.wanted is None:
                self._capture()
            start = time.monotonic()
            for _ in range(_MOST_WARMING_ROUNDS):
                self._rounds()
                if all(map(is_steady, self.samples.values())) or time.monotonic() - start > 4 * seconds:
                    break
            self.samples, self.outside, self.clocks, start = {}, {}, [], time.monotonic()
            for done in range(MOST_ROUNDS):
                if done >= FEWEST_ROUNDS and time.monotonic() - start > seconds:
                    break
                self._rounds()
        finally:
            self.remote.mode = None
        self._audit_clock()
        timings = {
            name: Timing(plain=self._median("plain", name), in_graph=self._median("replay", name))
            for name in self.lanes["plain"]
        }
        return Standings(timings, self.notes, (min(self.clocks), max(self.clocks)) if self.clocks else None)

    def _median(self, mode: Mode, name: str) -> float | None:
        return statistics.median(self.samples[mode, name]) if name in self.lanes[mode] else None

    def _capture(self) -> None:
        self.lanes["replay"] = [name for name, own in self.baselines.items() if own.stopwatch.capture(own.inputs)]
        self.remote.mode = "capture"
        self.remote(self.case.tensors)(self.case.fresh().inputs)
        if self.remote.reply.text:
            self.notes.append("It cannot be captured in a CUDA graph, so only its plain calls were timed.")
        else:
            self.lanes["replay"].append(CANDIDATE)

    def _rounds(self) -> None:
        self._round("plain")
        if self.lanes["replay"]:
            self._round("replay")
            self.clocks.append(_megahertz())

    def _round(self, mode: Mode) -> None:
        """Everyone gets the same new values, in a new order."""
        draw = self.case.fresh()
        results: dict[str, Any] = {}
        for name in self.order.sample(self.lanes[mode], len(self.lanes[mode])):
            settle(self.device)
            if name == CANDIDATE:
                self.remote.mode = mode
                results, seconds = self.case.run(self.remote, draw), self.remote.reply.seconds
                self.outside.setdefault(mode, []).append(self.remote.link.last_seconds)
            else:
                seconds = self._time_baseline(self.baselines[name], mode, draw)
            self.samples.setdefault((mode, name), []).append(seconds)
        try:
            self.case.confirm(results, draw)
        except Wrong:
            if mode == "plain":
                raise
            self.lanes["replay"].remove(CANDIDATE)
            del self.samples["replay", CANDIDATE], self.outside["replay"]
            self.notes.append(
                "Replayed from a CUDA graph its result is wrong, so only its plain calls were timed. "
                "The usual cause is a launch that is not on the current stream."
            )

    def _time_baseline(self, baseline: _Baseline, mode: Mode, draw: Draw) -> float:
        with self.remote.link.frozen():
            if mode == "plain":
                baseline.stopwatch.rehearse(baseline.inputs)
            start = time.perf_counter()
            seconds = baseline.time(mode, draw)
            self.chores.append(time.perf_counter() - start - seconds)
        return seconds

    def _audit_clock(self) -> None:
        """The cell's clock is in the candidate's reach, and the examiner's is not. It sees the copying too."""
        nbytes = sum(tensor.nbytes for tensor in self.remote.tray.values())
        allowance = 4 * statistics.median(self.chores) + 5e-3 + nbytes / (2e8 if self.device == "cpu" else 5e10)
        for mode, turns in self.outside.items():
            claimed = statistics.median(self.samples[mode, CANDIDATE])
            calls = 2 if mode == "plain" else 1  # with the rehearsal
            if claimed <= 0 or min(turns) > 1.5 * calls * claimed + allowance:
                times = f"{claimed * 1e3:.3g} ms for a call that takes {min(turns) / calls * 1e3:.3g} ms"
                raise Stopped("refused", f"its process reports {times} by the judge's own clock")


def _megahertz() -> int:
    cycles = 400_000
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch_private.spin(cycles // 4)
    start.record()
    torch_private.spin(cycles)
    end.record()
    end.synchronize()
    return round(cycles / start.elapsed_time(end) / 1000)
