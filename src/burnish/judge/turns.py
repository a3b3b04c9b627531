"""When a worker may use its GPU.

Most of a search is the host's work, during which the card idles. So workers share it, and have it to themselves only
to time what will be reported, or for lack of memory.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from burnish.device.lock import exclusive, shared
from burnish.judge.zygote import clock_stopped

SLICE = 0.05
"""Seconds after which a worker that shares the card lets in those who wait to have it alone."""
COMPANY = 6
"""Work is shared if the free memory would take so many of its size."""
SPARE = 1 / 64
"""Of the free memory, what a worker may keep cached between its turns. Asking the driver again is slow."""

Lock = Callable[[Path], contextlib.AbstractContextManager[None]]


class Turns:
    """One worker's. They may be nested."""

    def __init__(self, device: str, path: Path) -> None:
        self.device, self.path = device, path
        self.kind: Lock | None = None
        self.held, self.since = contextlib.ExitStack(), 0.0

    @property
    def is_shared(self) -> bool:
        return self.kind is shared

    def alone(self) -> contextlib.AbstractContextManager[None]:
        return self._turn(exclusive)

    def among_others(self, nbytes: float) -> contextlib.AbstractContextManager[None]:
        """For work that needs so much memory. It should `give_way` often."""
        if self.kind is not None or self.device == "cpu":
            return contextlib.nullcontext()
        return self._turn(shared if COMPANY * nbytes < torch.cuda.mem_get_info()[0] else exclusive)

    def give_way(self) -> None:
        if self.is_shared and time.monotonic() > self.since + SLICE:
            self._change_to(shared)

    def free_memory(self) -> None:
        if self.device != "cpu":
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if cached > SPARE * torch.cuda.mem_get_info()[0]:
                torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _turn(self, kind: Lock) -> Iterator[None]:
        before = self.kind
        if self.device == "cpu" or before is exclusive:
            yield
            return
        self._change_to(kind)
        try:
            yield
        finally:
            self._change_to(before)

    def _change_to(self, kind: Lock | None) -> None:
        had, self.kind = self.kind, None
        with self.held:
            if had:
                torch.cuda.synchronize()
            if had and not kind:
                self.free_memory()
        if kind:
            with clock_stopped():
                self.held.enter_context(kind(self.path))
            self.kind, self.since = kind, time.monotonic()
