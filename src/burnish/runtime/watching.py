"""Noticing, on every call, that one of a model's thousands of attributes, hooks or parameters is another object."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch._C._dynamo.guards import dict_version


class _Members:
    def __init__(self, containers: Iterable[Any]) -> None:
        self.views = [own.values() if isinstance(own, dict) else own for own in containers]
        self.held = self._now()

    def _now(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self.views))

    def are_the_same(self) -> bool:
        now = self._now()
        return len(now) == len(self.held) and all(map(operator.is_, now, self.held))


class Watch:
    """Containers, and what they held. Most are empty, or are dicts that nothing has been stored in since."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self.empty = [own for own in containers if not own]
        self.dicts = [own for own in containers if own and type(own) is dict]
        self.versions = list(map(dict_version, self.dicts))
        self.in_dicts = _Members(self.dicts)
        self.in_others = _Members(own for own in containers if own and type(own) is not dict)

    def is_unchanged(self) -> bool:
        if (versions := list(map(dict_version, self.dicts))) != self.versions:
            if not self.in_dicts.are_the_same():
                return False
            self.versions = versions
        return not any(self.empty) and self.in_others.are_the_same()
