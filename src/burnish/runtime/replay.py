"""Calls replayed from CUDA graphs, for plans whose kernels take less time than Python takes to launch them."""

import functools
import gc
import threading
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

MAX_COPIED_BYTES = 2**22
"""A larger input is read where it lies, so each of its addresses needs a graph."""
MAX_GRAPHS = 8
MAX_NOTED = 64
PATIENCE = 16
"""Like calls in a row, after which one takes the place of the graph that has been idle longest."""

Run = Callable[[list[torch.Tensor]], Sequence[Any]]


@dataclass(frozen=True)
class Pass:
    """One of the two graphs of a training step. It keeps a single recording, which holds all that it returns."""

    steady: Sequence[int]  # the inputs that are read where they lie; any other may be copied, whatever its size
    results: int | None = None  # how many outputs of a forward graph come before those that it saves


class _Recording:
    """Its outputs are handed out as copies, but for those from place `lent` on, which are lent as they are."""

    def __init__(
        self, graph: Any, copies: dict[int, torch.Tensor], outputs: Sequence[Any], lent: int, given: set[int]
    ) -> None:
        """`copies` are of inputs, by their place. `given` has the addresses of the caller's own storages."""
        self.graph, self.copies, self.outputs = graph, copies, outputs
        places = [place for place, output in enumerate(outputs) if isinstance(output, torch.Tensor)]
        self.copied, self.lent = ([place for place in places if (place >= lent) == side] for side in (False, True))
        storages = {own.data_ptr(): own for own in (outputs[place].untyped_storage() for place in self.lent)}
        self.storages = [storage for address, storage in storages.items() if address not in given]
        if self.storages:
            gc.collect()
        self.idle = self._users()

    def _users(self) -> list[int]:
        return [torch._C._storage_Use_Count(storage._cdata) for storage in self.storages]

    def is_free(self) -> bool:
        """Whether all that it lent has been let go."""
        return self._users() == self.idle

    def replay(self, inputs: list[torch.Tensor]) -> list[Any]:
        if self.copies:
            torch._foreach_copy_([*self.copies.values()], [inputs[place] for place in self.copies])
        self.graph.replay()
        outputs = list(self.outputs)
        for place in self.lent:
            outputs[place] = outputs[place].detach()
        for place, copy in zip(self.copied, _cloned([outputs[place] for place in self.copied])):
            outputs[place] = copy
        return outputs


def _cloned(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if len(tensors) < 2:
        return [tensor.clone() for tensor in tensors]
    copies = [torch.empty_like(tensor) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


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

    def __init__(
        self, run: Run, written: Container[int], state: Sequence[torch.Tensor], training: Pass | None = None
    ) -> None:
        """`run` changes the `written` inputs and `state` in place."""
        self.run, self.written, self.state, self.training = run, written, state, training
        self.results = training.results if training else None
        self.most = 1 if training else MAX_GRAPHS
        self.copied: set[int] = set()  # places among the inputs
        self.latest: list[Any] = []
        self.streak: tuple[Any, int] = None, 0
        self.noted: set[Any] = set()
        self.recordings: dict[Any, _Recording] = {}
        self.lock = threading.Lock()

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[Any]:
        if torch.cuda.is_current_stream_capturing() or (self.results is not None and _saving_is_hooked()):
            return self.run(inputs)
        stream = torch.cuda.current_stream()
        siding = _siding_of(stream)
        with self.lock, siding.lock:
            key = stream, self._addresses([*inputs, *self.state]), *[tensor.shape for tensor in inputs]
            self.streak = key, self.streak[1] + 1 if key == self.streak[0] else 1
            recording = self.recordings.pop(key, None)
            if not recording and key in self.noted and (len(self.recordings) < self.most or self.streak[1] > PATIENCE):
                self.recordings = dict([*self.recordings.items()][len(self.recordings) == self.most :])
                recording = self._record(inputs, siding)
            if recording:
                self.recordings[key] = recording
                if recording.is_free():
                    return recording.replay(inputs)
            # A compiled function must meet tensors like the copies now, or it would compile while it is recorded.
            copies = self._blanks(inputs) if self.noted and key not in self.noted else {}
            inputs = [copies[place].copy_(own) if place in copies else own for place, own in enumerate(inputs)]
            outputs = siding.call(self.run, inputs)
            if len(self.noted) > MAX_NOTED:
                self.noted.clear()
            if self._can_copy(outputs, inputs) and all(tensor.is_cuda for tensor in inputs):
                self.noted.add(key)
            return outputs

    def _addresses(self, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
        """Of those that are read where they lie. An input that has once moved is copied from then on, if it may be."""
        now: list[Any] = list(zip(map(torch.Tensor.data_ptr, tensors), map(torch.Tensor.stride, tensors)))
        for place in self.copied:
            now[place] = None
        if self.latest and now != self.latest:
            for place, tensor in enumerate(tensors[: len(tensors) - len(self.state)]):
                if now[place] != self.latest[place] and place not in self.written and self._may_copy(place, tensor):
                    self.copied.add(place)
                    self.recordings.clear()
                    now[place] = None
        self.latest = now
        return tuple(now)

    def _may_copy(self, place: int, tensor: torch.Tensor) -> bool:
        return place not in self.training.steady if self.training else tensor.nbytes <= MAX_COPIED_BYTES

    def _can_copy(self, outputs: Sequence[Any], inputs: list[torch.Tensor]) -> bool:
        """Whether copies would behave as the outputs do: none shares memory with another, or with what was given.
        Nothing depends on whether gradients do."""
        if self.training and self.results is None:
            return True
        own = [output for output in outputs[: self.results] if isinstance(output, torch.Tensor)]
        return len(_storages(own) - _storages([*inputs, *self.state])) == len(own)

    def _blanks(self, inputs: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        with torch.inference_mode(False):  # later calls write to them in any mode
            return {place: torch.empty_like(inputs[place]) for place in self.copied}

    def _record(self, inputs: list[torch.Tensor], siding: _Siding) -> _Recording:
        """Graphs on one stream take turns, so they share their memory."""
        copies, graph = self._blanks(inputs), torch.cuda.CUDAGraph()
        pool = next((own.graph.pool() for key, own in self.recordings.items() if key[0] == siding.main), None)
        with torch.cuda.graph(graph, pool, siding.stream, capture_error_mode="thread_local"):
            outputs = self.run([copies.get(place, tensor) for place, tensor in enumerate(inputs)])
        lent = len(outputs) if self.results is None else self.results
        return _Recording(graph, copies, outputs, lent, _storages([*inputs, *self.state]))


def _storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _saving_is_hooked() -> bool:
    """A hook may let go of a saved tensor while another stream still reads it."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
