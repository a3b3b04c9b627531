"""Whether a card has room for the copies of a model's weights that a search makes."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import torch

COPIES = 5
"""Two workers have the weights and their repacked forms, and one has a trial's as well."""
PATIENCE = 60.0
"""Seconds for which a worker that was killed may still hold its memory."""


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors if tensor.layout == torch.strided}.values())


def is_crowded(device: str, weight_bytes: int, held: int) -> bool:
    """`held` says how many of those copies exist already. A cap on PyTorch's memory counts as the card's size."""
    if device == "cpu":
        return False
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total - torch.cuda.memory_reserved(device)
    return min(free, allowed) < (COPIES - held) * weight_bytes


@contextlib.contextmanager
def on_the_host(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Those that have their memory to themselves leave the card, and come back at other addresses."""
    distinct = {id(tensor): tensor for tensor in tensors if tensor.is_cuda and tensor.layout == torch.strided}.values()
    owners = Counter(tensor.untyped_storage().data_ptr() for tensor in distinct)
    alone = [t for t in distinct if owners[t.data_ptr()] == 1 and t.nbytes == t.untyped_storage().nbytes()]
    devices = [tensor.device for tensor in alone]
    try:
        for tensor in alone:
            tensor.data = tensor.data.cpu()
        torch.cuda.empty_cache()
        yield
    finally:
        deadline = time.monotonic() + PATIENCE
        for tensor, device in zip(alone, devices):
            while tensor.device != device:
                try:
                    tensor.data = tensor.data.to(device)
                except torch.OutOfMemoryError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.2)
