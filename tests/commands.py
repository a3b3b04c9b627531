"""Running the command line as a user does."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
NO_CPP = {"CXX": "no-such-compiler"}
"""Without a C++ compiler, the CPU's `torch.compile` baseline fails at once. That keeps these tests quick."""

DENSE = """
    import torch
    from torch import nn

    rows, width = 40, 24
    scale = 2.0

    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.linear = nn.Linear(width, 48)
            self.norm = nn.LayerNorm(48)

        def forward(self, x):
            return self.norm(self.linear(x) * scale).softmax(-1)

    def get_inputs():
        return [torch.randn(rows, width)]

    def get_init_inputs():
        return [width]
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def environment(**extra):
    return {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | NO_CPP | extra


def command(*args):
    return [sys.executable, "-m", "burnish", *map(str, args)]


def burnish(*args, **extra):
    return subprocess.run(command(*args), capture_output=True, text=True, env=environment(**extra), timeout=600)


def burnish_json(*args, **extra):
    done = burnish(*args, "--json", **extra)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def python_without_burnish(code, folder, **extra):
    blocked = "import sys; sys.modules['burnish'] = None\n" + textwrap.dedent(code)
    done = subprocess.run(
        [sys.executable, "-c", blocked], cwd=folder, capture_output=True, text=True, env=environment(**extra)
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
