"""Turns on a GPU, among all of this user's Burnish processes. The system releases the locks of one that dies."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the lock file. While this waits, nobody new gets to share it."""
    with locked(_gate(path)), locked(path):
        yield


@contextlib.contextmanager
def shared(path: Path) -> Iterator[None]:
    """Hold it with any others that share it."""
    with contextlib.ExitStack() as held:
        with locked(_gate(path), fcntl.LOCK_SH):
            held.enter_context(locked(path, fcntl.LOCK_SH))
        yield


def _gate(path: Path) -> Path:
    return path.with_suffix(".gate")


@contextlib.contextmanager
def locked(path: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, kind)
        yield
