"""Burnish turns PyTorch code into readable, verified GPU kernels."""

from typing import TYPE_CHECKING, Any

from burnish.errors import BurnishError

if TYPE_CHECKING:
    from burnish.api import (
        LLM,
        CheckOptions,
        FallbackError,
        FallbackWarning,
        Options,
        check,
        fallbacks,
        optimize,
        result_of,
        warmup,
    )

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "BurnishError",
    "CheckOptions",
    "FallbackError",
    "FallbackWarning",
    "Options",
    "check",
    "fallbacks",
    "optimize",
    "result_of",
    "warmup",
]


def __getattr__(name: str) -> Any:
    """PyTorch takes seconds to import, and `burnish --help` should not."""
    if name not in __all__:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    from burnish import api

    return getattr(api, name)
