"""GPU MODE's task folders."""

from pathlib import Path

import yaml
from pydantic import BaseModel, Field, JsonValue

from burnish.errors import BurnishError
from burnish.problem.formats.task import Task, filled, making_room, read_text, require, with_cases
from burnish.problem.submission import validated


class _File(BaseModel):
    name: str
    source: str


class _Description(BaseModel):
    files: list[_File]
    benchmarks: list[dict[str, JsonValue]] = Field(min_length=1)
    multi_gpu: bool = False


def read(path: Path) -> Task:
    try:
        found = validated(_Description, yaml.safe_load(read_text(path)), str(path))
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('"<unicode string>", ', "").split())
        raise BurnishError(f"{path} is not valid YAML: {cause}") from error
    if found.multi_gpu:
        raise BurnishError(f"{path}: multi_gpu: the task spans several GPUs, and a problem runs on one.")
    places = {file.name: path.parent / file.source for file in found.files if file.source != "@SUBMISSION@"}
    if "reference.py" not in places:
        raise BurnishError(f"{path}: files: none is named reference.py.")
    files = {name: read_text(place) for name, place in places.items() if name.endswith(".py") and "/" not in name}
    files.pop("eval.py", None)
    require(files["reference.py"], places["reference.py"], "ref_kernel", "generate_input")
    # Evaluators are handed their cases as text, and some pass on "False" as it stands, which is true.
    as_text = [
        {key: "False" if value is False else value for key, value in case.items()}
        for case in found.benchmarks
        if any(value is False for value in case.values())
    ]
    cases, folder = found.benchmarks + as_text, path.absolute().parent
    model = making_room(files["reference.py"]) + filled("gpumode")
    inputs = with_cases(cases, model, "def get_inputs():\n    return [generate_input(**chosen)]\n")
    return Task(
        format="gpumode",
        path=path,
        name=folder.name,
        category=folder.parent.name,
        model=model,
        inputs=inputs,
        cases=len(cases),
        files=files,
    )
