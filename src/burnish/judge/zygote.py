"""The process that workers fork from, and the loop that each of them runs.

It imports PyTorch once and never starts CUDA, so a worker is ready in milliseconds and may use a GPU of its own.
"""

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from multiprocessing import reduction
from multiprocessing.connection import Connection

from burnish.errors import BurnishError, describe

_parent: Connection | None = None


@contextlib.contextmanager
def clock_stopped() -> Iterator[None]:
    """In a worker, time spent here does not count against the call's limit."""
    if _parent is not None:
        _parent.send(("stop clock", None))
    try:
        yield
    finally:
        if _parent is not None:
            _parent.send(("start clock", None))


def receive_handle() -> int:
    assert _parent is not None
    return reduction.recv_handle(_parent)


def take_connection() -> socket.socket:
    """For a worker that will speak a protocol of its own, and never return."""
    assert _parent is not None
    return socket.socket(fileno=_parent.fileno())


def _serve(connection: Connection) -> None:
    """Answer `(function, arguments)` requests until the parent hangs up."""
    global _parent
    _parent = connection
    while True:
        try:
            request = connection.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            function, args = pickle.loads(request)
            connection.send_bytes(pickle.dumps(("result", function(*args))))  # `send` would share a tensor's memory
        except BurnishError as error:
            connection.send(("bad input", str(error)))
        except Exception as error:
            traceback.print_exc()
            connection.send(("error", describe(error)))


def _fork(control: socket.socket, channel: int, log: int) -> int:
    if pid := os.fork():
        os.close(channel)
        os.close(log)
        return pid
    try:
        control.close()
        os.setsid()  # so that its own children, such as compilers, are killed with it
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable()
        _serve(Connection(channel))
    finally:
        os._exit(0)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    gc.disable()  # imports leave little garbage, and workers need never look through what they inherit
    from burnish import torch_private
    from burnish.compiler import compile  # noqa: F401
    from burnish.device import cards, offline
    from burnish.judge.foreign import cell, examiner  # noqa: F401
    from burnish.runtime import interpreter

    torch_private.preload()
    if os.environ.get("TRITON_INTERPRET") == "1":
        interpreter.repair()
    elif sys.argv[2] in ("compiles", "launches") and cards.has_triton():
        offline.preload()
        if sys.argv[2] == "launches":
            offline.preload_driver()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    children = set()
    with contextlib.suppress(ConnectionError):
        while (request := socket.recv_fds(control, 8, 2))[0]:
            if request[1]:
                children.add(pid := _fork(control, *request[1]))
                control.sendall(pid.to_bytes(8))
            else:
                children.discard(int.from_bytes(request[0]))
    for pid in children:  # the parent has gone, however it died
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)
