"""Finding which settings a model reads from objects that are no modules, such as a configuration."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import nn

from burnish.runtime import binding


@contextlib.contextmanager
def settings_read(model: nn.Module) -> Iterator[dict[str, dict[str, str]]]:
    """Once it ends: for each such object, by path, the settings that were read from it."""
    helpers = binding.helpers_in(model)
    read: dict[int, set[str]] = {id(helper): set() for helper in helpers.values()}

    def noting(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def get(self: Any, name: str) -> Any:
            read.get(id(self), set()).add(name)
            return original(self, name)

        return get

    found: dict[str, dict[str, str]] = {}
    with contextlib.ExitStack() as stack:
        kinds: set[Any] = {type(helper) for helper in helpers.values()}
        for kind in kinds:
            try:
                stack.enter_context(mock.patch.object(kind, "__getattribute__", noting(kind.__getattribute__)))
            except TypeError:  # a built-in class, whose every attribute then counts
                read.update((id(helper), set(vars(helper))) for helper in helpers.values() if type(helper) is kind)
        yield found
    for path, helper in helpers.items():
        values = {name: getattr(helper, name, None) for name in sorted(read[id(helper)]) if not name.startswith("__")}
        if plain := {
            name: text
            for name, value in values.items()
            if not callable(value) or name in vars(helper)
            if (text := binding.setting(value))
        }:
            found[path] = plain
