"""A candidate: Python source and its knobs, whoever wrote it."""

import functools
import hashlib
import linecache
import re
import sys
import types
from typing import Any

from pydantic import BaseModel, ConfigDict

REPAIR = "_repair"
"""In the name of a kernel that seldom has work to do, and so may spill registers."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


class Candidate(BaseModel):
    """Source that defines two functions.

    `prepare(weights)` takes the frozen weights by name and returns whatever `run` wants of them. It never sees inputs.
    `run(packed, state, inputs)` takes that result, the buffers that the model writes to, and the input tensors. It
    returns the outputs as a flat tuple.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    source: str
    modules: dict[str, str] = {}  # sibling files, which `source` imports with `from . import NAME`
    knobs: dict[str, Any] = {}
    rewrites: tuple[str, ...] = ()  # the algebraic identities that it relies on

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.source, sorted(self.modules.items()))

    @property
    def launches(self) -> int:
        """Of Triton kernels, as they stand in `run`."""
        return self.source.rpartition("def run(")[2].count(",)](")

    @property
    def adds_atomically(self) -> bool:
        """But for the counter with which the compiler's programs wait for each other."""
        return any(
            re.search(r"atomic_?[aA]dd\((?!counter_ptr)", text) for text in (self.source, *self.modules.values())
        )

    def followed_by(self, code: str, name: str | None = None) -> "Candidate":
        changes = {"source": f"{self.source}\n\n{code}\n", "name": name or self.name}
        return Candidate.model_validate(self.model_dump() | changes)

    def load(self) -> types.ModuleType:
        """Import the source into this process."""
        name = f"burnish_candidate_{self.digest}"
        if f"{name}.plan" not in sys.modules:
            package = sys.modules[name] = types.ModuleType(name)
            package.__path__ = []
            for part, source in (self.modules | {"plan": self.source}).items():
                module = _execute(name, part, source) if "from ." in source else _standalone(source)
                sys.modules[f"{name}.{part}"] = vars(package)[part] = module
        return sys.modules[f"{name}.plan"]


@functools.cache
def _standalone(source: str) -> types.ModuleType:
    """Plans that differ in one region share the kernels of the others, which are then loaded once."""
    return _execute(f"burnish_file_{digest(source)}", "kernels", source)


def _execute(package: str, name: str, source: str) -> types.ModuleType:
    module = types.ModuleType(f"{package}.{name}")
    module.__package__, module.__file__ = package, f"{package}/{name}.py"
    # Triton reads a kernel's text back through `inspect`, which looks here before it looks on disk.
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
    exec(compile(source, module.__file__, "exec"), vars(module))
    sys.modules[module.__name__] = module
    return module
