"""Writing and compiling candidates on every core, ahead of the worker that will run them."""

import contextlib
import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from burnish.device import offline
from burnish.device.cards import Card, cores
from burnish.graph.graph import Graph
from burnish.judge.verdict import Verdict
from burnish.judge.workers import Nursery, WorkerFailure
from burnish.problem.candidate import Candidate

T = TypeVar("T")
COMPILE_SECONDS = 60.0
NICENESS = 10
"""Builders give way to the worker that is timing."""

Built = list[offline.Resources] | Verdict
"""What each kernel needs, or why the candidate goes no further."""


class Builders:
    """Jobs of a lower rank go first, so no search's likeliest candidates wait for another's long shots."""

    def __init__(self, nursery: Nursery, card: Card, present: bool, count: int | None = None) -> None:
        """`present` says whether the card is in this machine. By default there is a builder for each core."""
        self.nursery, self.card, self.present = nursery, card, present
        self.threads = ThreadPoolExecutor(count or cores(), "burnish-builder")
        self.jobs: queue.PriorityQueue[tuple[int, int, Future[Any], Callable[[], Any]]] = queue.PriorityQueue()
        self.arrivals = itertools.count()
        self.own = threading.local()

    def submit(self, candidate: Candidate, graph: Graph, rank: int = 0) -> Future[Built]:
        """Compile a candidate for `graph`'s inputs and weights."""
        return self._enqueue(rank, functools.partial(self._build, candidate, graph))

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """Like the built-in, with every call in a builder and ahead of all compiling."""
        futures = [self._enqueue(-1, functools.partial(self._call, function, item)) for item in items]
        return (future.result() for future in futures)

    def _enqueue(self, rank: int, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self.jobs.put((rank, next(self.arrivals), future, job))
        self.threads.submit(self._do_next)
        return future

    def _do_next(self) -> None:
        *_, future, job = self.jobs.get_nowait()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    def _call(self, function: Callable[..., T], *args: Any) -> T:
        if not hasattr(self.own, "worker") or not self.own.worker.alive:
            self.own.worker = self.nursery.spawn()
            self.own.worker.call(os.nice, NICENESS, seconds=COMPILE_SECONDS)
        return self.own.worker.call(function, *args, seconds=COMPILE_SECONDS)

    def _build(self, candidate: Candidate, graph: Graph) -> Built:
        try:
            return self._call(offline.compile_for, self.card, candidate, *graph.arguments, self.present)
        except WorkerFailure as failure:
            too_large = str(failure).startswith("MemoryError")
            return Verdict(outcome="pruned" if too_large else failure.outcome, reason=str(failure))

    def close(self) -> None:
        """Drop what has not started. The workers end with their nursery."""
        self.threads.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(queue.Empty):
            while True:
                future = self.jobs.get_nowait()[2]
                future.cancel()
                future.set_running_or_notify_cancel()  # wakes whoever waits for it
