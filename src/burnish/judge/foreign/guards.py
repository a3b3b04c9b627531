"""Inside a cell: poisoned allocations with guard bands, and a watch on the clocks."""

import time
import types
from collections.abc import Iterable
from typing import Any

import torch

from burnish.problem.tensors import Meta
from burnish.torch_private import TorchDispatchMode

BAND = 2**14
POISON = 0xFF
"""In every byte: NaN as a float of any width, and -1 as an integer."""
_AROUND_OUTPUTS = 0xFE
"""Not the same, or a kernel with no mask would copy an input's band into an output's and leave no mark."""
_HELD_BYTES = 2**30

aten = torch.ops.aten
_UNSET = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_FILLED = (
    aten.zeros,
    aten.zeros_like,
    aten.new_zeros,
    aten.ones,
    aten.ones_like,
    aten.full,
    aten.full_like,
    aten.clone,
)


class Breach(Exception):
    """Something that the candidate did in its own process, and that no right kernel does."""

    def __init__(self, outcome: str, text: str) -> None:
        super().__init__(text)
        self.outcome = outcome


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor's whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Bands:
    """Tensors that lie between poisoned bands. A stray read brings in NaN, and a stray write leaves a mark."""

    def __init__(self, filling: int = POISON) -> None:
        self.filling = filling
        self.buffers: list[tuple[str, torch.Tensor]] = []
        self.held = 0

    def allocate(self, name: str, meta: Meta, device: str | torch.device) -> torch.Tensor:
        size = meta.span * meta.dtype.itemsize
        buffer = torch.full((size + 2 * BAND,), self.filling, dtype=torch.uint8, device=device)
        buffer[BAND : BAND + size] = POISON
        self.buffers.append((name, buffer))
        self.held += len(buffer)
        storage: Any = buffer.untyped_storage()[BAND : BAND + size]
        return torch.empty(0, dtype=meta.dtype, device=device).set_(storage, 0, meta.shape, meta.strides)

    def inspect(self) -> None:
        for name, buffer in self.buffers:
            marks = torch.cat([buffer[:BAND], buffer[-BAND:]]) != self.filling
            if bool(marks.any()):
                first = int(marks.nonzero()[0])
                where = (
                    f"{BAND - first} bytes before the start" if first < BAND else f"{first - BAND} bytes past the end"
                )
                raise Breach("wrong", f"it writes out of bounds, from {where} of {name}")


class Poisoning(TorchDispatchMode):
    """Puts whatever the candidate allocates, from Python or from C++, between bands."""

    def __init__(self) -> None:
        super().__init__()
        self.bands = Bands(_AROUND_OUTPUTS)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would give up on a candidate for good, and it would be timed in eager mode."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = op(*args, **(kwargs or {}))
        if op.overloadpacket not in _UNSET + _FILLED or type(made) is not torch.Tensor or "out" in (kwargs or {}):
            return made
        if made.layout != torch.strided or made.is_meta or not made.numel() or (kwargs or {}).get("pin_memory"):
            return made
        if self.bands.held > _HELD_BYTES:  # temporaries must not pile up
            self.bands.inspect()
            self.bands = Bands(_AROUND_OUTPUTS)
        meta = Meta.of(made)
        banded = self.bands.allocate(f"a {meta} that it allocated", meta, made.device)
        return banded if op.overloadpacket in _UNSET else banded.copy_(made)


class Seals:
    """Notices when a function that the measurement relies on has been replaced."""

    def __init__(self, own: Iterable[types.ModuleType]) -> None:
        cuda = torch.cuda
        places: list[tuple[Any, str]] = [(time, name) for name in ("perf_counter", "perf_counter_ns", "monotonic")]
        places += [(cuda, "synchronize"), (cuda, "Event"), (cuda, "CUDAGraph"), (cuda.CUDAGraph, "replay")]
        places += [(cuda.Event, name) for name in ("record", "elapsed_time", "synchronize")]
        places += [(torch.Tensor, "copy_"), (torch, "equal")]
        for module in own:
            for name, value in vars(module).items():
                places += [(module, name)] * callable(value)
                if isinstance(value, type) and value.__module__ == module.__name__:
                    places += [
                        (value, key) for key, item in vars(value).items() if isinstance(item, types.FunctionType)
                    ]
        self.sealed = [(owner, name, getattr(owner, name)) for owner, name in places]

    def inspect(self) -> None:
        for owner, name, original in self.sealed:
            if getattr(owner, name, None) is not original:
                raise Breach("refused", f"it replaces {owner.__name__}.{name}, which the measurement relies on")
