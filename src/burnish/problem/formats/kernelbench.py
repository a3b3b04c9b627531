"""KernelBench's and MultiKernelBench's tasks. They are problem files, but for those with groups of inputs."""

from dataclasses import replace
from pathlib import Path

from burnish.problem.formats.task import Task, filled, names_in, read_text


def read(path: Path) -> Task:
    task = Task(format="kernelbench", path=path, name=path.stem, category=path.absolute().parent.name)
    if b"get_input_groups" not in path.read_bytes() or "get_inputs" in names_in(source := read_text(path), path):
        return task
    source = source.replace("__file__", ascii(str(path.resolve())))  # its cases lie beside it
    return replace(task, model=source, inputs=filled("groups"))
