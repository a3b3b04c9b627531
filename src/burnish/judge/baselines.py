"""The PyTorch paths that a result is measured against."""

from typing import Any

EAGER = "eager"
COMPILE = "torch.compile"
FP8 = "eager in fp8"
"""What sets the allowed error under `--precision fp8`."""

INDUCTOR_OPTIONS: dict[str, dict[str, Any]] = {
    COMPILE: {},
    "coordinate descent": {"coordinate_descent_tuning": True, "freezing": True},
    "max-autotune": {"max_autotune": True, "coordinate_descent_tuning": True, "freezing": True},
}

CANDIDATES = (EAGER, COMPILE)
"""Those that `optimize` tries, and may itself return."""
ALL = (EAGER, *INDUCTOR_OPTIONS)
