"""The examiner's end of a cell: its limits, and a candidate that can be called as if it were here."""

import contextlib
import os
import pickle
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from burnish.judge.case import Call, Wrong
from burnish.judge.foreign import tray
from burnish.judge.foreign.cell import description
from burnish.judge.foreign.gradients import Wanted
from burnish.judge.foreign.protocol import LONGEST_REPLY, Mode, Reply
from burnish.judge.foreign.stopwatch import settle, share_memory
from burnish.judge.verdict import Outcome
from burnish.problem.tensors import Meta

MOST_PROCESSES = 256
_WATCH_SECONDS = 0.1


class Stopped(Exception):
    """The candidate goes no further."""

    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


@dataclass(frozen=True, eq=False, repr=False)
class Said:
    """An output that is no tensor, as the cell described it."""

    text: str

    def __eq__(self, other: object) -> bool:
        return self.text == description(other)

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Limits:
    seconds: float  # of the candidate's own time in all, compiling included
    memory_bytes: int  # resident in the host's memory, over all its processes


def group_usage(group: int) -> tuple[int, int]:
    """The live processes in a process group, and their resident bytes."""
    count = pages = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            fields = path.read_bytes().rpartition(b")")[2].split()
            if int(fields[2]) == group and fields[0] != b"Z":
                count, pages = count + 1, pages + int(fields[21])
    return count, pages * os.sysconf("SC_PAGE_SIZE")


class Link:
    def __init__(self, handle: int, pid: int, limits: Limits) -> None:
        self.channel, self.pid, self.limits = socket.socket(fileno=handle), pid, limits
        self.spent, self.watched = 0.0, time.monotonic()
        self.last_seconds = 0.0  # of the last request, by this process's clock

    def ask(self, method: str, *args: Any, handles: Sequence[int] = ()) -> Reply:
        request, received = pickle.dumps((method, args)), b""
        start = time.perf_counter()
        try:
            self.channel.settimeout(max(self.limits.seconds - self.spent, _WATCH_SECONDS))
            socket.send_fds(self.channel, [len(request).to_bytes(8)], handles)
            self.channel.sendall(request)
            self.channel.settimeout(_WATCH_SECONDS)
            while not received.endswith(b"\n") and len(received) < LONGEST_REPLY:
                with contextlib.suppress(TimeoutError):
                    received += (part := self.channel.recv(2**16))
                    if not part:
                        raise ConnectionResetError
                self.last_seconds = time.perf_counter() - start
                self._enforce(self.spent + self.last_seconds)
            reply = Reply.model_validate_json(received)
        except TimeoutError as error:
            raise self._overdue() from error
        except OSError as error:
            raise Stopped("crashed", "its process died") from error
        except ValidationError as error:
            raise Stopped("refused", "it writes to the judge's channel") from error
        self.spent += self.last_seconds
        if reply.fault == "wrong":
            raise Wrong(reply.text)
        if reply.fault:
            raise Stopped(reply.fault, reply.text)
        return reply

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Stop the cell and whatever it has started, so that none of it can slow a baseline down."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGCONT)

    def _overdue(self) -> Stopped:
        return Stopped("timed out", f"it was still running after {self.limits.seconds:g} s; --timeout sets this limit")

    def _enforce(self, spent: float) -> None:
        if spent > self.limits.seconds:
            raise self._overdue()
        if time.monotonic() - self.watched < _WATCH_SECONDS:
            return
        count, resident = group_usage(self.pid)
        self.watched = time.monotonic()
        if resident > self.limits.memory_bytes:
            limit = f"{self.limits.memory_bytes / 2**30:.3g} GiB"
            raise Stopped("refused", f"it uses more than {limit} of memory; --memory sets this limit")
        if count > MOST_PROCESSES:
            raise Stopped("refused", f"it starts more than {MOST_PROCESSES} processes")


class Remote:
    """The candidate as a `Runner`, for one set of shapes. Whatever it writes to is written to here as well."""

    def __init__(
        self,
        link: Link,
        device: str,
        tensors: Mapping[str, torch.Tensor],
        state: Sequence[str],
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[Any],
        wanted: Wanted | None,
    ) -> None:
        self.link, self.device, self.state = link, device, state
        self.mode: Mode | None = None  # None alternates between guarded and bare calls
        self.calls, self.reply = 0, Reply()
        self.loaded: Mapping[str, torch.Tensor] | None = None
        self.expected = [(description(output), getattr(output, "device", None)) for output in outputs]
        named = {f"weight {key}": tensor for key, tensor in tensors.items()}
        named |= {f"input {place}": tensor for place, tensor in enumerate(inputs)}
        sparse = {key: tensor for key, tensor in named.items() if tensor.layout != torch.strided}
        metas = {key: Meta.of(tensor) for key, tensor in named.items() if key not in sparse}
        for place, output in enumerate(outputs):
            if isinstance(output, torch.Tensor):
                metas[f"output {place}"] = Meta.dense(tuple(output.shape), output.dtype)
        layout = tray.Layout.of(metas)
        handle = tray.allocate(layout.size, device)
        try:
            self.tray = tray.views(handle, layout, device)
            link.ask("lay", layout, sparse, wanted, handles=[handle])
        finally:
            os.close(handle)

    def __call__(self, tensors: Mapping[str, torch.Tensor]) -> Call:
        return lambda inputs: self._call(tensors, inputs)

    def _call(self, tensors: Mapping[str, torch.Tensor], inputs: list[torch.Tensor]) -> Sequence[Any]:
        frozen = {key: tensor for key, tensor in tensors.items() if key not in self.state}
        new = self.loaded is None or any(tensor is not self.loaded[key] for key, tensor in frozen.items())
        both_ways = {f"weight {key}": tensors[key] for key in self.state}
        both_ways |= {key: tensor for place, tensor in enumerate(inputs) if (key := f"input {place}") in self.tray}
        for key, tensor in (both_ways | {f"weight {key}": tensor for key, tensor in frozen.items() if new}).items():
            self.tray[key].copy_(tensor)
        settle(self.device)
        share_memory(self.device)
        self.loaded, self.calls = frozen, self.calls + 1
        mode = self.mode or ("bare" if self.calls % 4 == 0 else "guarded")
        self.reply = self.link.ask("call", mode, new, torch.initial_seed())
        if mode == "capture":
            return []
        if len(self.reply.outputs) != len(self.expected):
            raise Wrong(f"it returns {len(self.reply.outputs)} values, and the reference returns {len(self.expected)}")
        outputs = []
        for place, (said, (expected, device)) in enumerate(zip(self.reply.outputs, self.expected)):
            label = f"output {place}"
            if device is not None and said != expected:
                raise Wrong(f"{label} is {said}, and the reference's is {expected}", label)
            outputs.append(Said(said) if device is None else self.tray[label].to(device, copy=True))
        for key, tensor in both_ways.items():
            tensor.copy_(self.tray[key])
        return outputs
