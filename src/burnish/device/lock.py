"""Turns on a GPU, among all of this user's Burnish processes."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path


def exclusive(path: Path) -> contextlib.AbstractContextManager[None]:
    """Hold the lock file. The system releases it if the process dies."""
    return _locked(path, fcntl.LOCK_EX)


def shared(path: Path) -> contextlib.AbstractContextManager[None]:
    """Hold it with any others that share it."""
    return _locked(path, fcntl.LOCK_SH)


@contextlib.contextmanager
def _locked(path: Path, kind: int) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, kind)
        yield
