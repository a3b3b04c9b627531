"""Problems handed over as Python objects."""

import contextlib
import importlib.machinery
import inspect
import sys
from dataclasses import dataclass, field, replace

import cloudpickle
import torch

from burnish.problem import memory, pickling
from burnish.problem.problem import Instance, Problem, blamed_on
from burnish.runtime import binding


@dataclass(frozen=True, kw_only=True)
class LiveProblem(Problem):
    """The caller's model and inputs, saved to a file that only this run's own workers read."""

    content: str = ""  # a digest of that file, where one path serves several problems in turn
    search_path: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))

    def save(self, instance: Instance) -> None:
        # A module made by `exec` or loaded from a path cannot be imported by its name, so its classes go by value.
        homes = {inspect.getmodule(getattr(part, "function", part)) for part in instance.model.modules()}
        loose = [home for home in homes if home and "." not in home.__name__ and not _is_importable(home.__name__)]
        for home in loose:
            cloudpickle.register_pickle_by_value(home)
        try:
            with blamed_on(f"{self.name}: copying the model for a worker process"):
                torch.save(instance, self.path, pickle_module=pickling)
        finally:
            for home in loose:
                cloudpickle.unregister_pickle_by_value(home)

    def making_room(self, instance: Instance) -> contextlib.AbstractContextManager[None]:
        """A model that is taken over waits in the host's memory, if the workers need its place on the card."""
        tensors = list(binding.named_tensors(instance.model).values())
        crowded = memory.is_crowded(self.settings.device, memory.bytes_of(tensors), held=0)
        return memory.on_the_host(tensors) if crowded and self.settings.inplace else contextlib.nullcontext()

    def read(self) -> Instance:
        sys.path[:] = self.search_path
        with blamed_on(f"{self.name}: loading the model in a worker process"):
            return replace(torch.load(self.path, weights_only=False), settings=self.settings)


def _is_importable(name: str) -> bool:
    return name in sys.builtin_module_names or importlib.machinery.PathFinder.find_spec(name) is not None
