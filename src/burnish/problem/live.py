"""Problems handed over as Python objects."""

import sys
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import torch

from burnish.problem.problem import Instance, Problem, blamed_on


@dataclass(frozen=True, kw_only=True)
class LiveProblem(Problem):
    """The caller's model and inputs, saved to a file that only this run's own workers read."""

    path: Path
    search_path: tuple[str, ...]

    @classmethod
    def save(cls, name: str, instance: Instance, path: Path) -> "LiveProblem":
        with blamed_on(f"{name}: copying the model for a worker process"):
            torch.save((instance.model, instance.args, instance.kwargs), path, pickle_module=cloudpickle)
        return cls(name=name, settings=instance.settings, path=path, search_path=tuple(sys.path))

    def read(self) -> Instance:
        sys.path[:] = self.search_path
        with blamed_on(f"{self.name}: loading the model in a worker process"):
            model, args, kwargs = torch.load(self.path, weights_only=False)
        return Instance(model, args, kwargs, self.settings)
