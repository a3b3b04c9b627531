"""What a schedule must know about a GPU."""

import importlib.util
import os
import platform
from dataclasses import dataclass
from typing import Any

import torch

from burnish.errors import BurnishError


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most that one program may use
    gfx: str | None = None  # the architecture, of an AMD card

    @property
    def has_tma(self) -> bool:
        return self.capability >= (9, 0) and not self.gfx


TARGETS = {
    "a10": Card("NVIDIA A10", (8, 6), 72, 101376),
    "a100": Card("NVIDIA A100", (8, 0), 108, 166912),
    "b200": Card("NVIDIA B200", (10, 0), 148, 232448),
    "h100": Card("NVIDIA H100", (9, 0), 132, 232448),
    "h200": Card("NVIDIA H200", (9, 0), 132, 232448),
    "l4": Card("NVIDIA L4", (8, 9), 58, 101376),
    "l40s": Card("NVIDIA L40S", (8, 9), 142, 101376),
    "mi300x": Card("AMD Instinct MI300X", (9, 4), 304, 65536, "gfx942"),
    "rtx3090": Card("NVIDIA GeForce RTX 3090", (8, 6), 82, 101376),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 101376),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 101376),
}


def target_card(name: str) -> Card:
    if name.lower() not in TARGETS:
        raise BurnishError(f"Unknown target {name}. Choose from: {', '.join(TARGETS)}.")
    if not has_triton():
        raise BurnishError("--target needs Triton, which is not installed. It exists for Linux only.")
    return TARGETS[name.lower()]


def choose_device(name: str | None) -> str:
    """`cpu` or `cuda:N`. With no name, the first GPU if there is one."""
    if name == "all":
        raise BurnishError("One problem runs on one card. burnish bench takes --device all, to share out many.")
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise BurnishError(f"Unknown device {name}. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return "cpu"
    if device.type != "cuda":
        raise BurnishError(f"Burnish does not support {device.type} devices. Use cpu, cuda or cuda:N.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise BurnishError(f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs here.")
    return f"cuda:{device.index or 0}"


def card_of(device: str) -> Card | None:
    if device == "cpu":
        return None
    found: Any = torch.cuda.get_device_properties(device)
    return Card(
        found.name, (found.major, found.minor), found.multi_processor_count, found.shared_memory_per_block_optin
    )


def can_generate_for(card: Card | None) -> bool:
    """Generated kernels need Triton, and an NVIDIA card with bfloat16 tensor cores."""
    return card is not None and card.capability >= (8, 0) and torch.version.hip is None and has_triton()


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_name() -> str:
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}, {cores()} cores)"
