"""Worker processes, which may crash or hang without taking the run with them.

They come from a zygote of our own and not from `multiprocessing`, whose workers import the user's main script again.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Literal, Self, TypeVar

from burnish.errors import BurnishError
from burnish.keys import keyless_environment

T = TypeVar("T")


class WorkerFailure(Exception):
    def __init__(self, outcome: Literal["failed", "crashed", "timed out"], reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


def last_words(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 20000))
    lines = [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    return ([line for line in lines if "Fatal" in line] or lines or ["it left no message"])[-1].strip()[:300]


class Worker:
    def __init__(self, nursery: "Nursery", pid: int, connection: Connection, log: IO[bytes]) -> None:
        self.nursery, self.pid, self.connection, self.log = nursery, pid, connection, log
        self.waited = 0.0  # seconds for which it has stopped its clock

    @property
    def alive(self) -> bool:
        return not self.connection.closed

    def call(self, function: Callable[..., T], *args: Any, seconds: float, handles: Sequence[int] = ()) -> T:
        """`function(*args)` in the worker, which is killed if it takes longer than `seconds`.

        The function must take each of `handles`, which are file descriptors, with `zygote.receive_handle`.
        """
        deadline = time.monotonic() + seconds
        try:
            self.connection.send((function, args))
            for handle in handles:
                reduction.send_handle(self.connection, handle, self.pid)
            while self.connection.poll(max(0.0, deadline - time.monotonic())):
                kind, value = self.connection.recv()
                if kind == "result":
                    return value
                if kind == "bad input":
                    raise BurnishError(value)
                if kind == "error":
                    raise WorkerFailure("failed", value)
                stopped = time.monotonic()
                self.connection.recv()
                self.waited += time.monotonic() - stopped
                deadline += time.monotonic() - stopped
            failure = WorkerFailure("timed out", f"it was still running after {seconds:.0f} s")
        except (EOFError, OSError):
            failure = WorkerFailure("crashed", f"its process died: {last_words(self.log)}")
        self.close()
        raise failure

    def close(self) -> None:
        if self.alive:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            self.connection.close()
            self.log.close()
            self.nursery.forget(self.pid)


class Nursery:
    """Forks workers. Triton cannot both interpret and compile in one process, so each mode has its own."""

    def __init__(
        self,
        mode: Literal["runs", "compiles", "interprets", "launches"] = "compiles",
        only: Mapping[str, str] | None = None,
    ) -> None:
        """`only` replaces the environment. "launches" is "compiles" with Triton's GPU driver loaded beforehand."""
        self.control, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.lock = threading.Lock()
        environment = dict(keyless_environment() if only is None else only) | {
            "TRITON_INTERPRET": "1" if mode == "interprets" else "0",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the other check starts CUDA, which does not survive a fork
            "TORCHINDUCTOR_COMPILE_THREADS": os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "1"),
        }
        start = "import sys; sys.path.append(sys.argv[3]); from burnish.judge.zygote import main; main()"
        command = [sys.executable, "-P", "-c", start, str(theirs.fileno()), mode, str(Path(__file__).parents[2])]
        with theirs:
            self.process = subprocess.Popen(
                command,
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                start_new_session=True,  # Ctrl-C is for the parent, which then hangs up
            )

    def spawn(self) -> Worker:
        ours, theirs = socket.socketpair()
        log = tempfile.TemporaryFile()  # noqa: SIM115
        with self.lock, theirs:
            try:
                socket.send_fds(self.control, [bytes(8)], [theirs.fileno(), log.fileno()])
                pid = int.from_bytes(self.control.recv(8, socket.MSG_WAITALL))
            except OSError:
                pid = 0
        if not pid:
            raise BurnishError(f"Burnish's worker processes could not start: {last_words(self.log)}")
        return Worker(self, pid, Connection(ours.detach()), log)

    def forget(self, pid: int) -> None:
        with self.lock, contextlib.suppress(OSError):
            self.control.sendall(pid.to_bytes(8))

    def close(self) -> None:
        """End the zygote and all its workers."""
        self.control.close()
        try:
            self.process.wait(0.2)
        except subprocess.TimeoutExpired:  # still importing, and will see the closed socket when it is done
            threading.Thread(target=self.process.wait, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
