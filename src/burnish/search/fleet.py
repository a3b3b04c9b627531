"""Many cards, which take jobs from one queue."""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

import torch

from burnish.device import cards
from burnish.errors import BurnishError
from burnish.search.station import LocalStation, Station, StationAbsent, StationLost

Job = TypeVar("Job")
Answer = TypeVar("Answer")
ATTEMPTS = 3
"""A job that has been on so many lost stations may be what kills them."""


def kind_of(device: str | None, ray: str | None) -> str:
    """The device to read problems for. Each station then puts them on its own."""
    if ray is not None:
        if device not in (None, "all", "cuda", "cpu"):
            raise BurnishError(f"--ray uses every GPU of the cluster, or with --device cpu its nodes; not {device}.")
        return "cpu" if device == "cpu" else "cuda"
    if device == "all" and not torch.cuda.is_available():
        raise BurnishError("--device all takes every GPU of this machine, and PyTorch sees none.")
    return "cuda" if device == "all" else cards.choose_device(device)


class Fleet:
    def __init__(self, stations: Sequence[Station]) -> None:
        self.stations = list(stations)

    @classmethod
    def of(cls, device: str | None, ray: str | None = None, target: str | None = None) -> Self:
        """`device` may be "all", and `ray` is a running cluster's address."""
        kind = kind_of(device, ray)
        if ray is not None:
            from burnish.search import cluster

            return cls(cluster.stations(ray, kind, target))
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if device == "all" else [kind]
        return cls([LocalStation(name, max(cards.cores() // len(devices), 1), target) for name in devices])

    def map(
        self,
        work: Callable[[Station, Job], Answer],
        jobs: Sequence[Job],
        given_up: Callable[[Station, Job, str], Answer],
        seats: int | None = 1,
    ) -> list[Answer]:
        """`work(station, job)` for each job, with `seats` at a time on a station, or else as many as suit it."""
        run = _Run(self.stations, work, jobs, given_up)
        attendants = [_started(run.attend, place, seats) for place in range(len(self.stations))]
        answers = run.answers()
        for thread in attendants:
            thread.join()
        return answers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for station in self.stations:
            station.close()


def _started(function: Callable[..., None], *args: Any) -> threading.Thread:
    (thread := threading.Thread(target=function, args=args, daemon=True)).start()
    return thread


class _Run(Generic[Job, Answer]):
    def __init__(
        self,
        stations: list[Station],
        work: Callable[[Station, Job], Answer],
        jobs: Sequence[Job],
        given_up: Callable[[Station, Job, str], Answer],
    ) -> None:
        self.stations, self.work, self.jobs, self.given_up = stations, work, jobs, given_up
        self.waiting = collections.deque(range(len(jobs)))
        self.losses: collections.Counter[int] = collections.Counter()
        self.done: dict[int, Answer] = {}
        self.attended, self.over = len(stations), False
        self.error: BaseException | None = None
        self.changed = threading.Condition()

    def answers(self) -> list[Answer]:
        with self.changed:
            try:
                self.changed.wait_for(lambda: len(self.done) == len(self.jobs) or self.error or not self.attended)
            finally:
                self.over = True
                self.changed.notify_all()
        if self.error:
            raise self.error
        if left := len(self.jobs) - len(self.done):
            raise BurnishError(f"Every worker was lost, with {left} jobs left. Run the same command to resume.")
        return [self.done[number] for number in range(len(self.jobs))]

    def attend(self, place: int, seats: int | None) -> None:
        """Keep one station busy, and then those that take its place."""
        try:
            while not self.over:
                station, lost = self.stations[place], threading.Event()
                count = min(seats or station.seats, len(self.jobs))
                for thread in [_started(self._sit, station, lost) for _ in range(count)]:
                    thread.join()
                if not lost.is_set() or not (successor := station.successor(lambda: not self.over)):
                    break
                self.stations[place] = successor
        finally:
            with self.changed:
                self.attended -= 1
                self.changed.notify_all()

    def _sit(self, station: Station, lost: threading.Event) -> None:
        while (number := self._take(lost)) is not None:
            answers: Any = {}
            try:
                try:
                    answers[number] = self.work(station, self.jobs[number])
                except StationLost as loss:
                    lost.set()
                    self.losses[number] += not isinstance(loss, StationAbsent)
                    if self.losses[number] == ATTEMPTS:
                        reason = f"Its worker was lost {ATTEMPTS} times: {loss}"
                        answers[number] = self.given_up(station, self.jobs[number], reason)
            except BaseException as error:
                self.error = error
            with self.changed:
                self.done |= answers
                self.waiting.extendleft([number] * (not answers))
                self.changed.notify_all()

    def _take(self, lost: threading.Event) -> int | None:
        with self.changed:
            self.changed.wait_for(lambda: self.waiting or self.over or lost.is_set())
            return None if self.over or self.error or lost.is_set() else self.waiting.popleft()
