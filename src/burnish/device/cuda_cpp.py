"""Compiling CUDA C++ with NVRTC, and launching it on PyTorch's current stream."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

_STATIC_SHARED_BYTES = 48 * 1024


def compile_file(path: Path, kernels: Sequence[str], capability: tuple[int, int]) -> Any:
    """Object code with the named kernels, which may be C++ names such as `scale<float>`. Needs no GPU."""
    try:
        from cuda import pathfinder
        from cuda.core import Program, ProgramOptions
    except ImportError as error:
        raise ImportError("a .cu file needs cuda-core: pip install cuda-core") from error

    folders = [str(path.parent)]
    for library in ("cudart", "cccl"):
        with contextlib.suppress(RuntimeError):
            folders += filter(None, [pathfinder.find_nvidia_header_directory(library)])
    architecture = f"sm_{capability[0]}{capability[1]}" + "a" * (capability >= (9, 0))
    options = ProgramOptions(name=path.name, arch=architecture, std="c++17", include_path=folders, lineinfo=True)
    return Program(path.read_text(), "c++", options).compile("cubin", name_expressions=tuple(dict.fromkeys(kernels)))


def _argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if type(value) in (int, float):
        return np.int32(value) if type(value) is int else np.float32(value)
    return value


class Kernel:
    """Tensors are passed as pointers, Python's numbers as `int` and `float`, and NumPy's as their own type."""

    def __init__(self, code: Any, name: str) -> None:
        from cuda.core import Device

        Device(torch.cuda.current_device()).set_current()
        self.kernel, self.shared_limit = code.get_kernel(name), _STATIC_SHARED_BYTES

    def __call__(self, grid: Sequence[int], block: Sequence[int], shared_bytes: int, arguments: Sequence[Any]) -> None:
        from cuda.bindings import driver
        from cuda.core import LaunchConfig, Stream, launch

        if shared_bytes > self.shared_limit:
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.cuKernelSetAttribute(attribute, shared_bytes, self.kernel.handle, torch.cuda.current_device())
            self.shared_limit = shared_bytes
        stream = Stream.from_handle(torch.cuda.current_stream().cuda_stream)
        config = LaunchConfig(grid=tuple(grid), block=tuple(block), shmem_size=shared_bytes)
        launch(stream, config, self.kernel, *map(_argument, arguments))
