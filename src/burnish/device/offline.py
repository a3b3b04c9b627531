"""Compiling a candidate's Triton kernels for a card without touching one.

The candidate runs on meta tensors while every launch only compiles. The binaries land in Triton's cache, where the
process that owns the GPU finds them. `compile_for` changes Triton for good, so it belongs in a worker.
"""

import contextlib
import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from burnish.device.cards import Card
from burnish.problem.candidate import Candidate
from burnish.problem.tensors import Meta


@dataclass(frozen=True)
class Resources:
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    races: bool  # see `_overwrites_operands`


@dataclass(frozen=True)
class _AbsentCard:
    """The part of Triton's driver that compiling asks for."""

    card: Card

    def get_current_device(self) -> Card:
        return self.card

    def get_current_stream(self, device: Card) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self.card.gfx:
            return GPUTarget("hip", self.card.gfx, 64)
        return GPUTarget("cuda", self.card.capability[0] * 10 + self.card.capability[1], 32)


def preload() -> None:
    """Triton hashes its own library on first use, which takes as long as a compile."""
    import triton
    from triton.runtime.cache import triton_key

    triton_key()
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)  # or Inductor would move it from the builders'


def preload_driver() -> None:
    """Triton builds its driver's C module once for each cache folder, and every foreign candidate has its own."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    with contextlib.suppress(Exception):  # with no C compiler, say: a candidate that needs Triton then tells why
        triton.runtime.driver.set_active(CudaDriver())


def _compiled(
    candidate: Candidate, weights: Mapping[str, Meta], state: Mapping[str, Meta | int], inputs: Sequence[Meta]
) -> tuple[list[Any], list[Any]]:
    """The kernels that `prepare` would launch, and those that `run` would."""
    import triton

    compiled: list[Any] = []

    def only_compile(kernel: Any, grid: Any) -> Any:
        return lambda *args, **kwargs: compiled.append(kernel.run(*args, grid=grid, warmup=True, **kwargs))

    with mock.patch.object(triton.JITFunction, "__getitem__", only_compile):
        plan = candidate.load()
        packed = plan.prepare({name: meta.empty() for name, meta in weights.items()})
        preparing = len(compiled)
        given = {name: value.empty() if isinstance(value, Meta) else value for name, value in state.items()}
        plan.run(packed, given, [meta.empty() for meta in inputs])
    return compiled[:preparing], compiled[preparing:]


def load_ahead(
    candidate: Candidate, weights: Mapping[str, Meta], state: Mapping[str, Meta | int], inputs: Sequence[Meta]
) -> None:
    """In a process that has a GPU, do the host's share of the first launches, which needs no turn on the card."""
    for kernel in itertools.chain(*_compiled(candidate, weights, state, inputs)):
        kernel[1, 1, 1]  # makes its launcher, and loads its binary


def compile_for(
    card: Card,
    candidate: Candidate,
    weights: Mapping[str, Meta],
    state: Mapping[str, Meta | int],
    inputs: Sequence[Meta],
    launchers: bool,
) -> list[Resources]:
    """What each kernel of `run` needs. With `launchers`, also build the C stubs, which need the GPU's driver."""
    import triton
    from triton.backends.nvidia.driver import CudaLauncher

    triton.runtime.driver.set_active(_AbsentCard(card))
    preparing, running = _compiled(candidate, weights, state, inputs)
    for kernel in (*preparing, *running):
        if kernel.metadata.shared > card.shared_bytes:
            needed = f"{kernel.metadata.shared} bytes of shared memory"
            raise MemoryError(f"{kernel.name} needs {needed}, and {card.name} has {card.shared_bytes}")
        if launchers:
            CudaLauncher(kernel.src, kernel.metadata)
    return [_resources(kernel) for kernel in running]


def _resources(kernel: Any) -> Resources:
    import triton

    if listing := kernel.asm.get("amdgcn"):
        usage = dict(re.findall(r"; (\w+): (\d+)", listing))
        return Resources(kernel.name, int(usage["NumVgprs"]), int(usage["ScratchSize"]), kernel.metadata.shared, False)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return Resources(
        kernel.name,
        int(usage["REG"]),
        int(usage["STACK"]),
        kernel.metadata.shared,
        _overwrites_operands(kernel.asm["ttgir"]),
    )


def _overwrites_operands(ttgir: str) -> bool:
    """Whether a loop goes round while a dot may still be reading registers that the next step fills. The results are
    then wrong only now and then, so no trial is sure to show it."""
    fresh: set[str] = set()  # values made in the innermost loop
    pending = waits = False
    for line in map(str.strip, ttgir.splitlines()):
        if " scf.for " in f" {line}":
            fresh, pending, waits = set(), False, False
        elif dot := re.search(r"warp_group_dot (%\w+),.*isAsync = true} : tensor<", line):
            pending |= dot[1] in fresh
        elif "warp_group_dot_wait" in line:
            waits |= "pendings = 0" in line
        elif line.startswith("scf.yield") and pending and not waits:
            return True
        fresh.add(line.partition(" ")[0])
    return False
