"""A region of a model as a problem of its own."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from burnish.problem.problem import Instance
from burnish.problem.python_file import FileProblem


@dataclass(frozen=True, kw_only=True)
class RecordedProblem(FileProblem):
    """A problem file whose weights and inputs give way to those that the whole model had there."""

    values: Path

    def read(self) -> Instance:
        instance = super().read()
        weights, args, kwargs = torch.load(self.values, weights_only=True)
        for name, tensor in weights.items():
            instance.model.get_parameter(name).data = tensor
        return replace(instance, args=args, kwargs=kwargs, shapes=())
