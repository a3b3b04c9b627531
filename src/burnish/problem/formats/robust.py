"""robust-kbench's tasks. A backward task is a function from the output's gradient to the others."""

import itertools
from pathlib import Path

from pydantic import BaseModel, Field, JsonValue

from burnish.errors import BurnishError
from burnish.problem.formats.task import Task, filled, making_room, read_json, read_text, require, with_cases

WAYS = ("forward", "backward")
Configs = list[dict[str, JsonValue]]


class _Settings(BaseModel):
    single_init_configs: Configs = Field(min_length=1)
    single_input_configs: Configs = Field(min_length=1)
    single_shared_configs: Configs = Field(min_length=1)
    multi_init_configs: Configs = []
    multi_input_configs: Configs = []
    multi_shared_configs: Configs = []


def read(path: Path) -> Task:
    way, source, folder = path.stem.removeprefix("func_"), read_text(path), path.absolute().parent
    require(source, path, "Model", "get_inputs", "forward_fn", *["AutogradFunction"] * (way == "backward"))
    found = read_json(config := path.with_name(f"config_{way}.json"), _Settings)
    single = itertools.product(found.single_init_configs, found.single_input_configs, found.single_shared_configs)
    multi = itertools.product(found.multi_init_configs, found.multi_input_configs, found.multi_shared_configs)
    cases: Configs = []
    keys = []
    for init, inputs, shared in (*single, *multi):
        for key in (init.keys() & inputs.keys()) - shared.keys():
            if init[key] != inputs[key]:
                raise BurnishError(f"{config}: {key} has one value for the model and another for its inputs.")
        if (case := init | inputs | shared) not in cases and (case or not cases):
            cases.append(case)
            keys.append(([*init | shared], [*inputs | shared]))
    model = source if way == "forward" else making_room(source) + filled("gradients")
    return Task(
        format="robust-kbench",
        path=path,
        name=f"{folder.name}/{way}",
        category=way,
        model=model,
        inputs=with_cases(cases, model, filled(f"robust_{way}", keys=keys)),
        cases=len(cases),
    )
