"""Memory that the examiner and a cell both map, on the problem's device. Only raw values cross it."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from burnish.device import driver
from burnish.problem.tensors import Meta

_ALIGNMENT, _PAGE = 256, 2**21


@dataclass(frozen=True)
class Layout:
    """Where each tensor lies. The examiner alone decides this."""

    slots: dict[str, tuple[int, Meta]]
    size: int

    @classmethod
    def of(cls, metas: Mapping[str, Meta]) -> "Layout":
        slots, end = {}, 0
        for name, meta in metas.items():
            slots[name] = (end, meta)
            end += -(-meta.numel * meta.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return cls(slots, (end // _PAGE + 1) * _PAGE)


def allocate(size: int, device: str) -> int:
    """A file descriptor for the memory, which the caller closes."""
    if device != "cpu":
        return driver.allocate_shareable(size, torch.device(device).index)
    if not hasattr(os, "memfd_create"):
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    import fcntl

    descriptor = os.memfd_create("burnish", os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # or a cell could pull it from under the examiner
    return descriptor


def views(descriptor: int, layout: Layout, device: str) -> dict[str, torch.Tensor]:
    """A contiguous tensor over each slot."""
    if device == "cpu":
        raw = torch.frombuffer(mmap.mmap(descriptor, layout.size), dtype=torch.uint8)
    else:
        raw = torch.as_tensor(driver.Mapping(descriptor, layout.size, torch.device(device).index), device=device)
    return {
        name: raw[start : start + meta.numel * meta.dtype.itemsize].view(meta.dtype).view(meta.shape)
        for name, (start, meta) in layout.slots.items()
    }
