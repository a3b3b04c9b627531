"""Worker processes, which may crash or hang without taking the run with them.

They come from a zygote of our own and not from `multiprocessing`, whose workers import the user's main script again.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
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
            self.connection.send_bytes(pickle.dumps((function, args)))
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
            self.nursery.kill(self.pid)
            self.connection.close()
            self.log.close()


class _Zygote:
    def __init__(self, mode: str, environment: Mapping[str, str]) -> None:
        self.control, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.lock = threading.Lock()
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
        self.end = weakref.finalize(self, _hang_up, self.control, self.log, self.process)
        self.end.atexit = False  # the socket closes anyway


def _hang_up(control: socket.socket, log: IO[bytes], process: subprocess.Popen[bytes]) -> None:
    control.close()
    log.close()
    threading.Thread(target=process.wait, daemon=True).start()  # it may still be importing


_kept: dict[str, tuple[Any, _Zygote]] = {}


def _kept_zygote(mode: str, environment: dict[str, str]) -> _Zygote:
    """Starting one takes seconds, which a backend would pay for every graph. Workers never open the store."""
    key = environment | {"BURNISH_HOME": ""}, os.getcwd(), os.getpid()
    if mode not in _kept or _kept[mode][0] != key or _kept[mode][1].process.poll() is not None:
        _kept[mode] = key, _Zygote(mode, environment)
    return _kept[mode][1]


class Nursery:
    """Forks workers. Triton cannot both interpret and compile in one process, so each mode has its own."""

    def __init__(
        self,
        mode: Literal["runs", "compiles", "interprets", "launches"] = "compiles",
        only: Mapping[str, str] | None = None,
    ) -> None:
        """`only` replaces the environment. "launches" is "compiles" with Triton's GPU driver loaded beforehand."""
        environment = dict(keyless_environment() if only is None else only) | {
            "TRITON_INTERPRET": "1" if mode == "interprets" else "0",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the other check starts CUDA, which does not survive a fork
            "TORCHINDUCTOR_COMPILE_THREADS": os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "1"),
        }
        self.private, self.closed = only is not None, False
        self.zygote = (_Zygote if self.private else _kept_zygote)(mode, environment)
        self.pids: set[int] = set()

    def spawn(self) -> Worker:
        ours, theirs = socket.socketpair()
        log, control, pid = tempfile.TemporaryFile(), self.zygote.control, 0  # noqa: SIM115
        with self.zygote.lock, theirs:
            if self.closed:
                raise BurnishError("Burnish's worker processes have been stopped.")
            try:
                socket.send_fds(control, [bytes(8)], [theirs.fileno(), log.fileno()])
                pid = int.from_bytes(control.recv(8, socket.MSG_WAITALL))
            except OSError:
                pass
            except KeyboardInterrupt:  # its answer would go to whoever asks next
                self.zygote.process.kill()
                self.zygote.process.wait()
                raise
            if not pid:
                raise BurnishError(f"Burnish's worker processes could not start: {last_words(self.zygote.log)}")
            self.pids.add(pid)
        return Worker(self, pid, Connection(ours.detach()), log)

    def kill(self, pid: int) -> None:
        """With whatever it has started."""
        with self.zygote.lock:
            if pid in self.pids:
                self.pids.remove(pid)
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                with contextlib.suppress(OSError):
                    self.zygote.control.sendall(pid.to_bytes(8))

    def close(self) -> None:
        """End all its workers."""
        self.closed = True  # a worker that is being forked ends as soon as its caller lets go of it
        for pid in list(self.pids):
            self.kill(pid)
        if self.private:
            self.zygote.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
