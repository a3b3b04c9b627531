"""One call of a candidate, or of the problem's own model, in a process for NVIDIA's tools to watch."""

import pickle
import sys
from pathlib import Path

import torch

from burnish.judge import draws
from burnish.judge.foreign import adapters, cell, guards
from burnish.judge.foreign.examiner import brief_for
from burnish.runtime import binding


def main(job: Path) -> None:
    problem, submission, quarters, names = pickle.loads(job.read_bytes())
    torch.cuda.set_device(problem.settings.device)
    torch.set_grad_enabled(False)
    instance = problem.load()
    forward = instance.call
    torch.zeros(1, device=problem.settings.device).add_(1).item()  # the tool connects now, before it no longer could
    if submission is not None:
        tensors = {key: tensor.detach() for key, tensor in binding.named_tensors(instance.model).items()}
        brief = brief_for(instance, submission, names, tensors, [])
        cell.move_in(quarters)
        guards.BAND = 0  # to the sanitizer, a band is valid memory
        adapter = adapters.adapt(brief, quarters.sources)
        adapter.load(tensors)
        adapter.prepare()
        forward = adapter.forward
    for watched in (False, True):
        inputs = [draws.duplicate(tensor) for tensor in instance.inputs]
        torch.cuda.synchronize()
        if watched:
            torch.cuda.profiler.start()
        forward(inputs)
        torch.cuda.synchronize()
    torch.cuda.profiler.stop()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
