"""The process that a foreign candidate runs in. It holds no reference, and nothing that it says is taken on trust."""

import contextlib
import functools
import os
import pickle
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from burnish.errors import describe
from burnish.judge import timing, zygote
from burnish.judge.case import kind
from burnish.judge.foreign import adapters, gradients, guards, sandbox, stopwatch, tracing, tray
from burnish.judge.foreign.guards import Bands, Breach
from burnish.judge.foreign.protocol import Brief, Mode, Quarters, Reply
from burnish.runtime import results
from burnish.torch_private import avoid_shared_headers

_SETTLING_CALLS = 2
"""Compilers may start threads of their own during these."""


def move_in(quarters: Quarters) -> None:
    """Confine this process, and point everything that writes files at its own folders."""
    if quarters.sandboxed:
        sandbox.confine([quarters.sources], [quarters.scratch, quarters.cache])
    os.chdir(quarters.sources)
    os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(quarters.scratch)))
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH"):
        os.environ[name] = str(quarters.cache / name.lower())
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])  # ninja
    tempfile.tempdir, sys.dont_write_bytecode = None, True
    avoid_shared_headers()


class Cell:
    def __init__(self, quarters: Quarters) -> None:
        self.quarters = quarters
        self.seals = guards.Seals([sys.modules[__name__], guards, stopwatch, timing])
        self.calls = self.interpreted = 0
        self.earlier: list[tuple[int, torch.Tensor, torch.Tensor]] = []  # the last call's outputs, and their bytes

    def admit(self, brief: Brief) -> Reply:
        self.brief, self.device = brief, brief.settings.device
        brief.settings.apply()
        torch.backends.cudnn.benchmark = True
        if self.device != "cpu":
            torch.cuda.set_device(self.device)
            torch.cuda.init()
        elif os.environ.get("TRITON_INTERPRET") == "1":
            self._count_interpreted()
        self.adapter = adapters.adapt(brief, self.quarters.sources)
        torch.set_grad_enabled(False)
        unmatched = [key for key in brief.tensors if key not in self.adapter.places]
        return Reply(unmatched=unmatched, fitting=self.adapter.fitting())

    def _count_interpreted(self) -> None:
        from triton.runtime.interpreter import GridExecutor

        launch = GridExecutor.__call__

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.interpreted += 1
            return launch(*args, **kwargs)

        GridExecutor.__call__ = counted

    def lay(
        self, layout: tray.Layout, sparse: Mapping[str, Any], wanted: gradients.Wanted | None, handle: int
    ) -> Reply:
        """Take a new tray. With `wanted`, calls also return gradients."""
        self.layout, self.sparse, self.wanted = layout, sparse, wanted
        self.tray = tray.views(handle, layout, self.device)
        os.close(handle)
        self.input_keys = sorted((key for key in (*layout.slots, *sparse) if key.startswith("input ")), key=_number)
        self.inputs: list[torch.Tensor] = []
        self.stopwatch = stopwatch.Stopwatch(self._forward, self.device)
        return Reply()

    def _forward(self, inputs: list[torch.Tensor]) -> Sequence[Any]:
        if self.wanted:
            return gradients.differentiate(self.adapter.forward, inputs, self.adapter.places, self.wanted)
        return results.flatten(self.adapter.forward(inputs))[0]

    def _stage(self, mode: Mode, new_weights: bool) -> list[torch.Tensor]:
        """Two calls in three reuse the same tensors with new values, and the third gets new ones elsewhere."""
        if new_weights:
            self.adapter.load({key: self.tray[f"weight {key}"] for key in self.brief.tensors})
            if not self.wanted:
                self.adapter.prepare()
        for key in self.brief.state:
            self.adapter.places[key].copy_(self.tray[f"weight {key}"])
        if mode != "replay" and (not self.inputs or self.calls % 3 == 0):
            self.bands, names = Bands(), [*self.brief.input_names, *["a gradient"] * len(self.input_keys)]
            self.inputs = [
                self.sparse[key]
                if key in self.sparse
                else self.bands.allocate(f"the input {name}", self.layout.slots[key][1], self.device)
                for key, name in zip(self.input_keys, names)
            ]
        if mode == "capture":
            self.captured, self.earlier = self.inputs, []
        inputs = self.captured if mode == "replay" else self.inputs
        for key, tensor in zip(self.input_keys, inputs):
            if key in self.tray:
                tensor.copy_(self.tray[key])
        return inputs

    def call(self, mode: Mode, new_weights: bool, seed: int) -> Reply:
        threads, poisoning = set(threading.enumerate()), guards.Poisoning()
        if mode == "plain" and self.inputs:
            self.stopwatch.rehearse(self.inputs)
            self._compare_earlier([], [])  # and let go of them, so that the timed call reuses memory as a baseline does
        inputs, seconds = self._stage(mode, new_weights), 0.0
        given = [tensor for tensor in (*inputs, *self.adapter.places.values()) if tensor.layout == torch.strided]
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(seed)  # `torch.manual_seed` runs enough Python to undo the rehearsal
        self.calls += 1
        if mode == "capture":
            return Reply(text="" if self.stopwatch.capture(inputs) else "it cannot be captured in a CUDA graph")
        if mode == "replay":
            seconds, outputs = self.stopwatch.replay(given)
        elif mode == "plain":
            seconds, outputs = self.stopwatch.plain(inputs)
        else:
            with poisoning if mode == "guarded" else contextlib.nullcontext():
                outputs = self._forward(inputs)
            stopwatch.settle(self.device)
        if self.calls > _SETTLING_CALLS and set(threading.enumerate()) - threads:
            raise Breach("refused", "it returns while a thread that it started is still running")
        self._hand_over(inputs, outputs)
        if mode != "replay":
            for bands in (poisoning.bands, self.bands, *[self.adapter.bands] * new_weights):
                bands.inspect()
            self._compare_earlier(outputs, given)
        stopwatch.settle(self.device)
        stopwatch.share_memory(self.device)
        return Reply(outputs=[*map(description, outputs)], seconds=seconds, interpreted=self.interpreted)

    def _hand_over(self, inputs: list[torch.Tensor], outputs: Sequence[Any]) -> None:
        for place, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor):
                continue
            if type(output) not in (torch.Tensor, torch.nn.Parameter):
                lazy = "which could do its work only when it is read"
                raise Breach("refused", f"output {place} is a {type(output).__name__}, a subclass of Tensor {lazy}")
            slot = self.tray.get(f"output {place}")
            if slot is not None and (slot.shape, slot.dtype) == (output.shape, output.dtype) and not output.is_meta:
                slot.copy_(output if output.layout == torch.strided else output.to_dense())
        for key, tensor in zip(self.input_keys, inputs):
            if key in self.tray:
                self.tray[key].copy_(tensor)
        for key in self.brief.state:
            self.tray[f"weight {key}"].copy_(self.adapter.places[key])

    def _compare_earlier(self, outputs: Sequence[Any], given: list[torch.Tensor]) -> None:
        for place, output, before in self.earlier:
            if not torch.equal(_bytes(output), before):
                raise Breach("wrong", f"output {place} of one call was overwritten after it had been returned")
        shared = {tensor.untyped_storage().data_ptr() for tensor in given}
        self.earlier = [
            (place, output, _bytes(output))
            for place, output in enumerate(outputs)
            if isinstance(output, torch.Tensor) and output.layout == torch.strided and not output.is_meta
            if output.untyped_storage().data_ptr() not in shared
        ]

    def trace(self) -> Reply:
        self.earlier = []
        return Reply(kernels=tracing.kernels_of(functools.partial(self._forward, self._stage("bare", False))))

    def explain(self, error: BaseException) -> str:
        """The exception, with its place in the candidate's own files."""
        root = f"{self.quarters.sources}{os.sep}"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(root)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        text = describe(error, 900)
        if complaints := [line.strip() for line in str(error).splitlines() if " error: " in line]:  # a compiler's
            text = f"{type(error).__name__}: {' / '.join(complaints[:4])}"
        return f"it raised{where}: {text}".replace(root, "")


def description(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return kind(value)
    return repr(value) if isinstance(value, (bool, int, float, str, type(None))) else kind(value)


def _number(key: str) -> int:
    return int(key.split()[1])


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of its bytes, or of an even sample of very many."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return flat[:: len(flat) // 2**22 | 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)


def serve(quarters: Quarters) -> None:
    """Answer the examiner until it hangs up. This never returns, for the worker's own loop would answer in pickle."""
    try:
        channel = zygote.take_connection()
        move_in(quarters)
        cell = Cell(quarters)
        while True:
            header, handles, _, _ = socket.recv_fds(channel, 8, 1)
            if not header:
                break
            with channel.makefile("rb") as stream:
                request = stream.read(int.from_bytes(header))
            try:
                method, args = pickle.loads(request)
                reply = getattr(cell, method)(*args, *handles)
                cell.seals.inspect()
            except Breach as breach:
                reply = Reply.model_validate({"fault": breach.outcome, "text": str(breach)})
            except BaseException as error:
                reply = Reply(fault="failed", text=cell.explain(error))
            channel.sendall(reply.model_dump_json().encode() + b"\n")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
