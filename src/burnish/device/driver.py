"""The few calls of the CUDA driver that PyTorch does not offer."""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint64
from typing import Any

_PINNED = _POSIX_HANDLE = _ON_DEVICE = 1
_READ_WRITE = 3
_NONE = c_uint64(0)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        if status == 2:
            raise MemoryError("the GPU is out of memory")
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def reset_persisting_cache() -> None:
    """Lines marked as persisting would survive a flush of the L2 cache. Older cards have none, and refuse."""
    _library().cuCtxResetPersistingL2Cache()


def allocate_shareable(size: int, index: int) -> int:
    """A file descriptor for new GPU memory. `size` is a multiple of 2 MiB."""
    properties = (c_int * 8)(_PINNED, _POSIX_HANDLE, _ON_DEVICE, index)
    handle, descriptor = c_uint64(), c_int()
    _call("cuMemCreate", byref(handle), c_size_t(size), properties, _NONE)
    _call("cuMemExportToShareableHandle", byref(descriptor), handle, _POSIX_HANDLE, _NONE)
    _call("cuMemRelease", handle)
    return descriptor.value


class Mapping:
    """Shareable GPU memory in this process, for as long as a tensor made from it lives."""

    def __init__(self, descriptor: int, size: int, index: int) -> None:
        handle, self.address, self.size = c_uint64(), c_uint64(), c_size_t(size)
        _call("cuMemImportFromShareableHandle", byref(handle), ctypes.c_void_p(descriptor), _POSIX_HANDLE)
        _call("cuMemAddressReserve", byref(self.address), self.size, _NONE, _NONE, _NONE)
        _call("cuMemMap", self.address, self.size, _NONE, handle, _NONE)
        _call("cuMemRelease", handle)
        _call("cuMemSetAccess", self.address, self.size, (c_int * 3)(_ON_DEVICE, index, _READ_WRITE), c_size_t(1))
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address.value, False),
            "version": 2,
        }

    def __del__(self) -> None:
        _library().cuCtxSynchronize()
        _library().cuMemUnmap(self.address, self.size)
        _library().cuMemAddressFree(self.address, self.size)
