"""What each home gets: its files, by their paths under the output folder."""

import ast
import base64
import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import BurnishError
from burnish.export import traces
from burnish.export.bundle import bundled
from burnish.package import writer
from burnish.problem.candidate import digest
from burnish.problem.formats.definitions import Facts
from burnish.problem.formats.matching import batch_name
from burnish.problem.python_file import FileProblem
from burnish.report.tables import markdown
from burnish.search.agreement import Agreement
from burnish.search.result import Result

AUTHOR = "burnish"
_TAKES = {"sol": ("sol", "flashinfer"), "flashinfer": ("sol", "flashinfer"), "gpumode": ("gpumode",)}
_TITLES = {"sol": "a SOL-ExecBench or FlashInfer-Bench definition", "gpumode": "a GPU MODE task"}


@dataclass(frozen=True)
class Solved:
    """One case of a task."""

    problem: FileProblem
    result: Result
    agreement: Agreement | None = None  # needed for a trace


Files = Mapping[str, str | bytes]


def has_traces(home: str) -> bool:
    return home in ("sol", "flashinfer")


def admit(home: str, problem: FileProblem) -> None:
    """Raises if no result for the problem could be written for that home."""
    if home in _TAKES and not (problem.task and problem.task.format in _TAKES[home]):
        raise BurnishError(f"--format {home} needs {_TITLES[_TAKES[home][0]]}, and {problem.origin} is none.")
    if home == "kernelbench" and problem.task and problem.task.format != "kernelbench":
        raise BurnishError(f"--format kernelbench needs a problem file, and {problem.origin} is in another format.")


def files_for(home: str, cases: Sequence[Solved]) -> Files:
    """`cases` are of one task. Homes that take one model get the first."""
    admit(home, cases[0].problem)
    return _HOMES[home](cases)


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII).strip("_") or "task"


def _kernelbench(cases: Sequence[Solved]) -> Files:
    """The model is built as the reference is, so that the same seed gives it the same weights."""
    problem, result = cases[0].problem, cases[0].result
    entry = """
class ModelNew(Model):
    def __new__(cls, *args, **kwargs):
        return burnish_bundle.apply(Model(*args, **kwargs))
"""
    source = f"{ast.unparse(problem.parse())}\n\n\n{bundled([result])}\n{entry}"
    if name := batch_name(problem.origin):
        return {f"{name}_sample_0_kernel.py": source}
    name = _slug(problem.name.rpartition("/")[2])  # MultiKernelBench takes a model's reply
    return {f"{name}.py": source, f"{name}.txt": f"```python\n{source}```\n"}


def _function(cases: Sequence[Solved], entry: str, parameters: str) -> str:
    assert cases[0].problem.task is not None
    reference = cases[0].problem.task.model
    call = f"def {entry}({parameters}):\n    return burnish_function({parameters})\n"
    kernels = bundled([case.result for case in cases])
    return f"{reference}\n\n{kernels}burnish_function = burnish_bundle.Function(Model())\n\n\n{call}"


def _gpumode(cases: Sequence[Solved]) -> Files:
    task = cases[0].problem.task
    assert task is not None
    return {f"{_slug(task.category)}/{_slug(task.name)}/submission.py": _function(cases, "custom_kernel", "data")}


def _solution(cases: Sequence[Solved], name: str, spec: dict[str, object]) -> str:
    definition = _facts(cases).definition
    parameters = ", ".join(own if own.isidentifier() else f"input_{n}" for n, own in enumerate(definition.inputs))
    solution = {
        "name": name,
        "definition": definition.name,
        "author": AUTHOR,
        "description": f"Made by Burnish {cases[0].result.machine.burnish} for {len(cases)} workloads.",
        "spec": spec | {"entry_point": "main.py::burnish_run", "destination_passing_style": False, "dependencies": []},
        "sources": [{"path": "main.py", "content": _function(cases, "burnish_run", parameters)}],
    }
    return json.dumps(solution, indent=1) + "\n"


def _facts(cases: Sequence[Solved]) -> Facts:
    assert cases[0].problem.task is not None
    return cases[0].problem.task.facts


def _has_kernels(cases: Sequence[Solved]) -> bool:
    return any(
        case.result.winner == "plan" and case.result.candidate and case.result.candidate.modules for case in cases
    )


def _traces(cases: Sequence[Solved], solution: str, home: str) -> str:
    lines = (traces.line(case.problem, case.result, case.agreement, solution, home) for case in cases if case.agreement)
    return "".join(lines)


def _sol(cases: Sequence[Solved]) -> Files:
    folder = _slug(_facts(cases).definition.name)
    name = f"{AUTHOR}_{folder}"
    spec: dict[str, object] = {
        "languages": ["triton" if _has_kernels(cases) else "pytorch"],
        "target_hardware": ["LOCAL"],
    }
    return {
        f"{folder}/solution.json": _solution(cases, name, spec),
        f"{folder}/traces.jsonl": _traces(cases, name, "sol"),
    }


def _flashinfer(cases: Sequence[Solved]) -> Files:
    definition, machine = _facts(cases).definition, cases[0].result.machine
    place = f"{AUTHOR}/{_slug(definition.op_type or 'other')}/{_slug(definition.name)}"
    name, language = f"{AUTHOR}_{_slug(definition.name)}", "triton" if _has_kernels(cases) else "python"
    spec: dict[str, object] = {"language": language, "target_hardware": [machine.target or machine.device]}
    return {
        f"solutions/{place}/{name}.json": _solution(cases, name, spec),
        f"traces/{place}.jsonl": _traces(cases, name, "flashinfer"),
    }


def _hf_kernels(cases: Sequence[Solved]) -> Files:
    """A package, as the one build of a kernel repository."""
    problem, result = cases[0].problem, cases[0].result
    name = re.sub(r"[^a-z0-9]+", "-", problem.name.partition("[")[0].lower()).strip("-")
    name = name if re.match(r"[a-z].", name) else f"kernel-{name}".rstrip("-")
    with tempfile.TemporaryDirectory() as scratch:
        writer.write(Path(scratch), problem.settings, None, result, markdown(result))
        paths = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        files = {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}
    backend, module = result.interface["device"], name.replace("-", "_")
    hashes = {path: base64.b64encode(hashlib.sha256(content).digest()).decode() for path, content in files.items()}
    metadata = {
        "name": name,
        "id": f"_{module}_{backend}_{digest(sorted(files.items()))[:8]}",
        "version": 1,
        "license": "unknown",  # that is for the model's owner to say
        "python-depends": [],
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": hashes},
    }
    files["metadata.json"] = json.dumps(metadata, indent=1).encode() + b"\n"
    return {f"{name}/build/torch-{backend}/{path}": content for path, content in files.items()}


_HOMES: dict[str, Callable[[Sequence[Solved]], Files]] = {
    "kernelbench": _kernelbench,
    "sol": _sol,
    "flashinfer": _flashinfer,
    "gpumode": _gpumode,
    "hf-kernels": _hf_kernels,
}
