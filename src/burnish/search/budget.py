"""Reading a time budget."""

import math
import re

from burnish.errors import BurnishError

DEFAULT = "2m"
_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_TERM = r"(\d+\.?\d*|\.\d+)\s*(sec|min|[smh]?)\s*"


def seconds(budget: str | float) -> float:
    """From a number of seconds, or text such as `45s`, `2m` or `1h30m`."""
    text = str(budget).strip().lower()
    terms = re.findall(_TERM, text) if len(text) < 24 and re.fullmatch(f"({_TERM})+", text) else []
    total = sum(float(number) * _UNITS[unit] for number, unit in terms)
    if not 0 < total < math.inf:
        raise BurnishError(f"The budget {budget!r} is not a time. Write it as 45s, 2m or 1h.")
    return total
