"""SOL-ExecBench's and FlashInfer-Bench's definitions, with their workloads or traces."""

import ast
import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from burnish.errors import BurnishError
from burnish.problem.formats.task import (
    Task,
    filled,
    json_lines,
    making_room,
    read_json,
    require,
    with_cases,
)
from burnish.problem.submission import validated

Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e2m1fn_x2",
    "int64", "int32", "int16", "int8", "bool",
]  # fmt: skip


class Axis(BaseModel):
    type: Literal["const", "var", "expr"]
    value: Annotated[int, Field(ge=0)] | None = None
    expression: Annotated[str, Field(pattern=r"^[\w\s+\-*/%()]+$")] | None = None


class Operand(BaseModel):
    shape: list[str] | None = None
    dtype: Dtype
    description: str | None = None


class Definition(BaseModel):
    name: str = Field(min_length=1)
    op_type: str | None = None
    axes: dict[str, Axis]
    inputs: dict[str, Operand]
    outputs: dict[str, Operand] = Field(min_length=1)
    reference: str
    custom_inputs_entrypoint: str | None = None

    @property
    def expressions(self) -> dict[str, str]:
        return {name: axis.expression for name, axis in self.axes.items() if axis.type == "expr" and axis.expression}


class Source(BaseModel):
    """Of an input's values."""

    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: str | None = None
    tensor_key: str | None = None


class Tolerance(BaseModel):
    model_config = ConfigDict(extra="allow")

    max_atol: float = 0.01
    max_rtol: float = 0.01
    required_matched_ratio: float = 0.99
    max_error_cap: float | None = None
    allow_negative_inf: bool = False


class Workload(BaseModel):
    uuid: str
    axes: dict[str, Annotated[int, Field(ge=0)]]
    inputs: dict[str, Source] = {}
    tolerance: Tolerance | None = None


@dataclass(frozen=True)
class Facts:
    definition: Definition
    workloads: list[Workload]  # one for each case


_NEEDED = {"const": ["value"], "expr": ["expression"], "scalar": ["value"], "safetensors": ["path", "tensor_key"]}


def read(path: Path) -> Task:
    """`path` is a definition, or a file of workloads or traces."""
    file = _definition_of(path) if path.suffix == ".jsonl" else path
    definition = read_json(file, Definition)
    _check_definition(definition, file)
    listing = path if path.suffix == ".jsonl" else _workloads_of(file, definition)
    workloads = _read_workloads(listing, definition)
    fixed = {name: axis.value for name, axis in definition.axes.items() if axis.type == "const"}
    given = [{name: _located(own, listing) for name, own in workload.inputs.items()} for workload in workloads]
    operands = {name: (own.shape, own.dtype, own.description or "") for name, own in definition.inputs.items()}
    model = making_room(definition.reference) + filled("definition", outputs=list(definition.outputs))
    inputs = filled(
        "workload",
        operands=operands,
        expressions=definition.expressions,
        given=given,
        custom=definition.custom_inputs_entrypoint,
        sampling=definition.op_type == "sampling",
    )
    return Task(
        format="flashinfer" if _dataset_of(file) else "sol",
        path=path,
        name=definition.name,
        category=definition.op_type or file.absolute().parent.parent.name,
        model=model,
        inputs=with_cases([workload.axes | fixed for workload in workloads], model, inputs),
        cases=len(workloads),
        facts=Facts(definition, workloads),
    )


def _complete(part: Axis | Source, where: str) -> None:
    for name in _NEEDED.get(part.type, ()):
        if getattr(part, name) is None:
            raise BurnishError(f"{where} {name}: the type {part.type} needs one.")


def _check_definition(definition: Definition, path: Path) -> None:
    for name, axis in definition.axes.items():
        _complete(axis, f"{path}: axes {name}")
        for unknown in set(re.findall(r"\b[^\W\d]\w*", axis.expression or "")) - definition.axes.keys():
            raise BurnishError(f"{path}: axes {name} expression: there is no axis {unknown}.")
    for side, operands in (("inputs", definition.inputs), ("outputs", definition.outputs)):
        for name, operand in operands.items():
            for unknown in (size for size in operand.shape or () if size not in definition.axes and not size.isdigit()):
                raise BurnishError(f"{path}: {side} {name} shape: there is no axis {unknown}.")
    require(definition.reference, f"{path}: reference", *filter(None, ["run", definition.custom_inputs_entrypoint]))
    for run in (node for node in ast.parse(definition.reference).body if isinstance(node, ast.FunctionDef)):
        taken, given = [own.arg for own in run.args.args], [*definition.inputs]
        if run.name == "run" and taken != given and sorted(taken) == sorted(given):  # as after sorting a file's keys
            raise BurnishError(f"{path}: inputs: they must be in the order that run takes them: {', '.join(taken)}.")


def _dataset_of(path: Path) -> Path | None:
    """The root of the FlashInfer-Bench data set that it lies in."""
    parts = (folder for folder in path.absolute().parents if folder.name in ("definitions", "workloads", "traces"))
    return next((part.parent for part in parts if (part.parent / "definitions").is_dir()), None)


def _named(folder: Path, kind: str | None, name: str) -> Path | None:
    usual = folder / (kind or "") / name
    return usual if usual.is_file() else next(folder.rglob(glob.escape(Path(name).name)), None)


def _definition_of(path: Path) -> Path:
    if (beside := path.with_name("definition.json")).is_file():
        return beside
    root = _dataset_of(path)
    if root and (found := _named(root / "definitions", path.parent.name, f"{path.stem}.json")):
        return found
    raise BurnishError(f"{path} has no definition: neither {beside} nor definitions/**/{path.stem}.json is there.")


def _workloads_of(path: Path, definition: Definition) -> Path:
    root, name = _dataset_of(path), f"{definition.name}.jsonl"
    if root is None:
        return path.with_name("workload.jsonl")
    return _named(root / "workloads", definition.op_type, name) or root / "workloads" / name


def _read_workloads(path: Path, definition: Definition) -> list[Workload]:
    """A trace stands for its workload."""
    found: dict[str, Workload] = {}
    for where, line in json_lines(path):
        traced = isinstance(line, dict) and "workload" in line
        if traced and line.get("definition") != definition.name:
            raise BurnishError(f"{where}: definition: it is {line.get('definition')}, not {definition.name}.")
        workload = validated(Workload, line["workload"] if traced else line, where)
        for name, axis in definition.axes.items():
            if axis.type == "var" and name not in workload.axes:
                raise BurnishError(f"{where}: axes: it gives no value for {name}.")
        for name, source in workload.inputs.items():
            _complete(source, f"{where}: inputs {name}")
            if name not in definition.inputs:
                raise BurnishError(f"{where}: inputs {name}: the definition has no such input.")
            if source.type == "custom" and not definition.custom_inputs_entrypoint:
                raise BurnishError(f"{where}: inputs {name}: the definition has no custom_inputs_entrypoint.")
        found.setdefault(workload.model_dump_json(), workload)
    if not found:
        raise BurnishError(f"{path} holds no workloads.")
    return list(found.values())


def _located(source: Source, listing: Path) -> dict[str, Any]:
    """A file's path is relative to one of the folders that hold the workloads."""
    fields = source.model_dump(exclude_none=True)
    places = (folder / source.path for folder in listing.absolute().parents if source.path)
    return fields | next(({"path": str(place)} for place in places if place.is_file()), {})
