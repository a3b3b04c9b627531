"""Compiling candidates on every core, ahead of the worker that will run them."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from burnish.device import offline
from burnish.device.cards import Card, cores
from burnish.graph.graph import Graph
from burnish.judge.verdict import Verdict
from burnish.judge.workers import Nursery, WorkerFailure
from burnish.problem.candidate import Candidate

COMPILE_SECONDS = 60.0

Built = list[offline.Resources] | Verdict
"""What each kernel needs, or why the candidate goes no further."""


class Builders:
    def __init__(self, nursery: Nursery, card: Card, present: bool) -> None:
        """`present` says whether the card is in this machine."""
        self.nursery, self.card, self.present = nursery, card, present
        self.threads = ThreadPoolExecutor(cores(), "burnish-builder")
        self.own = threading.local()

    def submit(self, candidate: Candidate, graph: Graph) -> Future[Built]:
        """Compile a candidate for `graph`'s inputs and weights."""
        return self.threads.submit(self._build, candidate, graph)

    def _build(self, candidate: Candidate, graph: Graph) -> Built:
        if not hasattr(self.own, "worker") or not self.own.worker.alive:
            self.own.worker = self.nursery.spawn()
        weights, state = (
            {key: graph.metas[name] for name, key in keys.items()} for keys in (graph.weights, graph.state)
        )
        arguments = (self.card, candidate, weights, state, [graph.metas[name] for name in graph.inputs], self.present)
        try:
            return self.own.worker.call(offline.compile_for, *arguments, seconds=COMPILE_SECONDS)
        except WorkerFailure as failure:
            too_large = str(failure).startswith("MemoryError")
            return Verdict(outcome="pruned" if too_large else failure.outcome, reason=str(failure))

    def close(self) -> None:
        """Drop what has not started. The workers end with their nursery."""
        self.threads.shutdown(wait=False, cancel_futures=True)
