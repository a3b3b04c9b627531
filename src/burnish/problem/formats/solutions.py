"""Other people's solutions, in each format, as submissions for the sandboxed judge."""

import dataclasses
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from burnish.errors import BurnishError
from burnish.problem.fences import python_in
from burnish.problem.formats.task import Task, filled, making_room, read_json, read_text, retargeted
from burnish.problem.python_file import FileProblem
from burnish.problem.submission import Constraints, Submission, read_submission

ADAPTER = "burnish_adapter.py"
NATIVE = (".cu", ".cpp", ".cc", ".cxx", ".c")
AS_GIVEN = Constraints(sizes="fixed", strides="example", finite=True)
"""The field's tasks ask for no more."""


def _inside(path: str) -> str:
    if not (parts := PurePosixPath(path).parts) or parts[0].startswith("/") or ".." in parts or "\0" in path:
        raise ValueError("it must be relative, and stay within the solution")
    return str(PurePosixPath(path))


class _SourceFile(BaseModel):
    path: Annotated[str, AfterValidator(_inside)]
    content: str


class _Flags(BaseModel):
    cflags: list[str] = []
    cuda_cflags: list[str] = ["-O3", "--use_fast_math"]
    ld_flags: list[str] = []


class _Spec(BaseModel):
    entry_point: str = Field(pattern=r"^.+::\w+$")
    destination_passing_style: bool = True
    language: str | None = None  # FlashInfer-Bench's field
    binding: str | None = None
    compile_options: _Flags | None = None


class Solution(BaseModel):
    definition: str
    spec: _Spec
    sources: list[_SourceFile] = Field(min_length=1)


def read_solution(given: str | Path, problem: FileProblem) -> Submission:
    """Whatever `read_submission` takes, or a solution in the format of the problem's task."""
    path, task = Path(given), problem.task
    if path.suffix == ".json":
        return _of_definition(path, problem)
    if path.suffix == ".txt":
        return of_text(str(given), python_in(read_text(path)), problem)
    if task and task.format == "robust-kbench" and path.suffix in NATIVE and not path.with_suffix(".toml").exists():
        return _of_extension(path, task, problem.settings.device)
    if path.suffix == ".py" and task and task.format in ("gpumode", "tritonbench"):
        source = read_text(path)
        return read_submission(given) if "ModelNew" in source else of_text(str(given), source, problem)
    return read_submission(given)


def of_text(name: str, source: str, problem: FileProblem) -> Submission:
    """Python that defines `ModelNew`, or else what the task's format asks for."""
    task, device = problem.task, problem.settings.device
    if task is None or task.format not in ("gpumode", "tritonbench") or "ModelNew" in source:
        return _submission(name, {ADAPTER: source}, device)
    if task.format == "gpumode":
        files = {**task.files, "submission.py": source, ADAPTER: "from submission import custom_kernel\n"}
        return dataclasses.replace(_submission(name, files, device), entry="custom_kernel")
    return _submission(name, {ADAPTER: making_room(source) + filled("entry") + "\n\nModelNew = Model\n"}, device)


def _submission(name: str, files: dict[str, str], device: str) -> Submission:
    texts = {path: retargeted(text, device) if path.endswith(".py") else text for path, text in files.items()}
    encoded = {path: text.encode(errors="replace") for path, text in texts.items()}
    return Submission(name=name, form="python", files=encoded, main=ADAPTER, constraints=AS_GIVEN)


def _building(sources: list[str], flags: _Flags, where: Path, device: str) -> str:
    if device == "cpu" and any(source.endswith(".cu") for source in sources):
        raise BurnishError(f"{where} is CUDA C++, which needs a GPU to run.")
    return filled("extension", sources=sources, flags=flags.model_dump())


def _of_extension(path: Path, task: Task, device: str) -> Submission:
    building = _building([path.name], _Flags(), path, device)
    adapter = f"{task.model}\n\n{building}\n\n{filled(f'kernel_{task.category}')}"
    return _submission(str(path), {path.name: read_text(path), ADAPTER: adapter}, device)


def _of_definition(path: Path, problem: FileProblem) -> Submission:
    solution, task, device = read_json(path, Solution), problem.task, problem.settings.device
    if task is None or task.format not in ("sol", "flashinfer") or solution.definition != task.name:
        raise BurnishError(f"{path}: definition: it solves {solution.definition}, which {problem.origin} is not.")
    spec, files = solution.spec, {source.path: source.content for source in solution.sources}
    file, _, function = spec.entry_point.rpartition("::")
    if file not in files:
        raise BurnishError(f"{path}: spec entry_point: {file} is not among its sources.")
    if file.endswith(".py"):
        name = f"candidate.{file.removesuffix('.py').replace('/', '.')}"
        loading = f"import importlib\n\nextension = importlib.import_module({name!a})\n"
    elif spec.binding == "tvm-ffi" or (spec.language and spec.binding is None):
        raise BurnishError(f"{path}: spec binding: C++ is taken with the torch binding only, and this has tvm-ffi.")
    else:
        sources = [source for source in files if source.endswith(NATIVE)]
        loading = _building(sources, spec.compile_options or _Flags(), path, device)
    definition: Any = task.facts.definition
    calling = filled(
        "solution",
        function=function,
        destinations=spec.destination_passing_style,
        axes={name: axis.value for name, axis in definition.axes.items()}
        | task.facts.workloads[problem.own_case or 0].axes,
        expressions=definition.expressions,
        inputs=[operand.shape or [] for operand in definition.inputs.values()],
        outputs={name: (operand.shape or [], operand.dtype) for name, operand in definition.outputs.items()},
    )
    return dataclasses.replace(_submission(str(path), files | {ADAPTER: f"{loading}\n{calling}"}, device), entry="call")
