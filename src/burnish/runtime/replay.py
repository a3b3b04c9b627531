"""Calls replayed from CUDA graphs, for plans whose kernels take less time than Python takes to launch them."""

import functools
import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

MAX_COPIED_BYTES = 2**22
"""A larger input is always read where it lies, so each of its addresses needs a graph."""
MAX_GRAPHS = 8
MAX_NOTED = 64
PATIENCE = 16
"""Like calls in a row, after which one takes the place of the graph that has been idle longest."""

Run = Callable[[list[torch.Tensor]], Sequence[Any]]


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    copies: dict[int, torch.Tensor]  # of the small inputs, by their place
    outputs: Sequence[Any]

    def replay(self, inputs: list[torch.Tensor]) -> list[Any]:
        for place, copy in self.copies.items():
            copy.copy_(inputs[place])
        self.graph.replay()
        return [output.clone() if isinstance(output, torch.Tensor) else output for output in self.outputs]


class _Siding:
    """Where all that is called on one stream runs until it is recorded, and where it is recorded. cuBLAS keeps 32 MB
    for each stream that it meets, and this way it meets one. Whatever uses that memory takes the lock."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.main, self.stream, self.lock = stream, torch.cuda.Stream(stream.device), threading.RLock()

    def call(self, run: Run, inputs: list[torch.Tensor]) -> Sequence[Any]:
        self.stream.wait_stream(self.main)
        try:
            with torch.cuda.stream(self.stream):
                outputs = run(inputs)
        finally:
            self.main.wait_stream(self.stream)
        for output in outputs:
            if isinstance(output, torch.Tensor) and output.is_cuda and output.layout == torch.strided:
                output.record_stream(self.main)
        return outputs


_siding_of = functools.cache(_Siding)


class Replayer:
    """A call is recorded the second time that its stream, shapes and addresses are seen. Any other runs as usual."""

    def __init__(self, run: Run, written: Container[int], state: Sequence[torch.Tensor]) -> None:
        """`run` changes the `written` inputs and `state` in place."""
        self.run, self.written, self.state = run, written, state
        self.copied: set[int] = set()  # places among the inputs
        self.latest: list[Any] = []
        self.streak: tuple[Any, int] = None, 0
        self.noted: set[Any] = set()
        self.recordings: dict[Any, _Recording] = {}
        self.pools: dict[torch.cuda.Stream, Any] = {}  # graphs on one stream take turns, so they share their memory
        self.lock = threading.Lock()

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[Any]:
        if torch.cuda.is_current_stream_capturing():
            return self.run(inputs)
        stream = torch.cuda.current_stream()
        siding = _siding_of(stream)
        with self.lock, siding.lock:
            key = stream, self._addresses([*inputs, *self.state]), *[tensor.shape for tensor in inputs]
            self.streak = key, self.streak[1] + 1 if key == self.streak[0] else 1
            recording = self.recordings.pop(key, None)
            if not recording and key in self.noted and (len(self.recordings) < MAX_GRAPHS or self.streak[1] > PATIENCE):
                recording = self._record(inputs, siding)
            if recording:
                self.recordings[key] = recording
                if len(self.recordings) > MAX_GRAPHS:
                    del self.recordings[next(iter(self.recordings))]
                return recording.replay(inputs)
            # A compiled function must meet tensors like the copies now, or it would compile while it is recorded.
            copies = self._blanks(inputs) if self.noted else {}
            inputs = [copies[place].copy_(own) if place in copies else own for place, own in enumerate(inputs)]
            outputs = siding.call(self.run, inputs)
            if len(self.noted) > MAX_NOTED:
                self.noted.clear()
            if _are_fresh(outputs, [*inputs, *self.state]) and all(tensor.is_cuda for tensor in inputs):
                self.noted.add(key)
            return outputs

    def _addresses(self, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
        """Of those that are read where they lie. A small input that has once moved is copied from then on."""
        now: list[Any] = list(zip(map(torch.Tensor.data_ptr, tensors), map(torch.Tensor.stride, tensors)))
        for place in self.copied:
            now[place] = None
        if self.latest and now != self.latest:
            for place, tensor in enumerate(tensors[: len(tensors) - len(self.state)]):
                if now[place] != self.latest[place] and place not in self.written and tensor.nbytes <= MAX_COPIED_BYTES:
                    self.copied.add(place)
                    self.recordings.clear()
                    self.pools.clear()
                    now[place] = None
        self.latest = now
        return tuple(now)

    def _blanks(self, inputs: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        with torch.inference_mode(False):  # later calls write to them in any mode
            return {place: torch.empty_like(inputs[place]) for place in self.copied}

    def _record(self, inputs: list[torch.Tensor], siding: _Siding) -> _Recording:
        copies = self._blanks(inputs)
        graph, pool = torch.cuda.CUDAGraph(), self.pools.setdefault(siding.main, torch.cuda.graph_pool_handle())
        with torch.cuda.graph(graph, pool, siding.stream, capture_error_mode="thread_local"):
            outputs = self.run([copies.get(place, tensor) for place, tensor in enumerate(inputs)])
        return _Recording(graph, copies, outputs)


def _are_fresh(outputs: Sequence[Any], given: Sequence[torch.Tensor]) -> bool:
    """Whether copies would behave as the outputs do: none shares memory with another, or with what was given."""
    own = [output.untyped_storage().data_ptr() for output in outputs if isinstance(output, torch.Tensor)]
    return len(set(own) - {tensor.untyped_storage().data_ptr() for tensor in given}) == len(own)
