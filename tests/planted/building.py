"""Writing problem and candidate files from a few lines each."""

import textwrap
from dataclasses import dataclass, field

_IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


def _block(text, depth):
    return textwrap.indent(textwrap.dedent(text).strip(), "    " * depth)


def module(name, parameters, forward, init="", top=""):
    return (
        f"{_IMPORTS}{_block(top, 0)}\n\nclass {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{_block(init, 2)}\n\n"
        f"    def forward(self, {parameters}):\n{_block(forward, 2)}\n"
    )


@dataclass(frozen=True)
class Task:
    parameters: str
    forward: str
    inputs: str
    init: str = ""
    dtype: str = "float32"

    @property
    def source(self):
        model = module("Model", self.parameters, self.forward, self.init)
        return f"{model}\ndef get_inputs():\n    return [{self.inputs}]\n\ndef get_init_inputs():\n    return []\n"

    def candidate(self, forward=None, init=None, top=""):
        return module("ModelNew", self.parameters, forward or self.forward, self.init if init is None else init, top)


@dataclass(frozen=True)
class Planted:
    name: str
    problem: str
    source: str
    fault: int | None = None  # its number in docs/check.md
    says: str = ""  # a pattern that the verdict's text must hold
    rules: dict = field(default_factory=dict)
    gpu: bool = False  # whether it needs one

    @property
    def triton(self):
        return "import triton" in self.source


def changed(source, old, new):
    assert old in source, old
    return source.replace(old, new)
