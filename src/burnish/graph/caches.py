"""Export runs a model on tensors that have no values, and a model may keep those in a cache of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from burnish.runtime import binding
from burnish.runtime.watching import Watch, all_that_holds


@contextlib.contextmanager
def left_as_they_were(model: nn.Module) -> Iterator[None]:
    """The containers, globals and closures that it reads. A cached function that has had a miss forgets everything."""
    containers = [(own, own.copy(), Watch([own])) for own in all_that_holds(model) if isinstance(own, (dict, list))]
    outsides = [outside for _, _, outside in binding.modules_in(model)]
    names = [(scope, name, scope[name]) for own in outsides for scope, name in own.names if isinstance(scope, dict)]
    cells = [(cell, cell.cell_contents) for outside in outsides for cell in outside.cells]
    read: list[Any] = [value for *_, value in names] + [value for _, value in cells]
    cached = {value: value.cache_info().misses for value in read if hasattr(type(value), "cache_info")}
    try:
        yield
    finally:
        for container, before, watch in containers:
            if not watch.is_unchanged():
                container.clear()
                container.update(before) if isinstance(container, dict) else container.extend(before)
        for scope, name, value in names:
            scope[name] = value
        for cell, value in cells:
            cell.cell_contents = value
        for function, misses in cached.items():
            if function.cache_info().misses > misses:
                function.cache_clear()
