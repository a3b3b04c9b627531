"""Sizes that vary, through the doors that users take."""

import importlib
import json
import runpy

import pytest
import torch
from commands import burnish as run
from commands import burnish_json, write
from subjects import DEVICE
from torch import nn
from torch.export import Dim

import burnish

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::burnish.FallbackWarning")]
OPTIONS = {"target": "h100", "budget": 15} if DEVICE == "cpu" else {"budget": 10}
POOLED = """
    import torch
    from torch import nn

    batch, length, width = 2, 9, 24

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.linear = nn.Embedding(30, width), nn.Linear(width, width)

        def forward(self, ids, mask):
            return (self.linear(self.tokens(ids)).tanh() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def get_inputs():
        return [torch.randint(30, (batch, length)), torch.ones(batch, length, dtype=torch.long)]
"""


def call(batch, length):
    return torch.randint(30, (batch, length), device=DEVICE), torch.ones(batch, length, dtype=torch.long, device=DEVICE)


@pytest.fixture
def problem(tmp_path):
    return write(tmp_path / "pooled.py", POOLED)


def test_a_package_takes_any_size_in_its_range_and_no_other(problem, tmp_path, monkeypatch):
    options = [text for name, value in OPTIONS.items() for text in (f"--{name}", value)]
    ranges = ["--dynamic", "batch=1..4", "--dynamic", "length = 2..40"]
    burnish_json("optimize", problem, *ranges, "-o", tmp_path / "any_size", *options)
    trials = json.loads((tmp_path / "any_size/manifest.json").read_text())["trials"]
    assert {"batch=4 length=40 and right padding", "batch=1 length=2 and left padding"} < set(trials)
    assert any("no padding" in trial for trial in trials)

    monkeypatch.syspath_prepend(tmp_path)
    package, model = importlib.import_module("any_size"), runpy.run_path(problem)["Model"]().to(DEVICE)
    fast = package.warmup(package.apply(model, strict=True))
    for inputs in (call(*sizes) for sizes in [(1, 2), (3, 17), (4, 40)] * 3):
        torch.testing.assert_close(fast(*inputs), model(*inputs))
    with pytest.raises(package.FallbackError, match="length is 41, but one size from 2 to 40 was verified"):
        fast(*call(2, 41))
    with pytest.raises(package.FallbackError, match="batch is 1 and 2"):
        fast(call(2, 9)[0], call(1, 9)[1])


def test_real_batches_show_what_varies_and_are_verified(problem):
    model = runpy.run_path(problem)["Model"]().to(DEVICE)
    ids, mask = call(2, 20)
    fast = burnish.optimize(model, *call(2, 9), examples=[{"mask": mask, "ids": ids}, call(2, 5)], **OPTIONS)
    assert {"example 2", "example 3"} < set(burnish.result_of(fast).verdict.trials)
    torch.testing.assert_close(fast(*(inputs := call(2, 13))), model(*inputs))
    with pytest.warns(burnish.FallbackWarning, match="the input .* is"):
        fast(*call(3, 13))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": True}, "dynamic takes"),
        ({"dynamic": {"y": {0: Dim("batch", max=8)}}}, "names 'y', but the inputs are: input"),
        ({"dynamic": {"input": {0: Dim("batch")}}}, "needs a name and a max"),
        ({"dynamic": {"input": {2: Dim("batch", max=8)}}}, "dimension 2 of input, which has 2"),
        ({"dynamic": {"input": [Dim("batch", max=2), None]}}, "batch is 3 in the example"),
        ({"dynamic": {"input": [Dim("size", max=8)] * 2}}, "named size differ"),
        ({"dynamic": {"input": {0: Dim("batch", max=8)}}, "examples": [torch.ones(9, 4)]}, "Example 2 has shapes"),
        ({"examples": [torch.ones(9, 4).half()]}, "Example 2 differs"),
        ({"examples": torch.ones(9, 4)}, "examples takes a list"),
    ],
)
def test_a_bad_range_is_refused_at_once(options, message):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.optimize(nn.Linear(4, 4), torch.ones(3, 4), **options)


@pytest.mark.parametrize(
    ("option", "message"),
    [("batch=4", "NAME=LOW..HIGH"), ("bach=1..4", "Did you mean batch"), ("width=1..40", "no input's shape depends")],
)
@pytest.mark.sampled
def test_a_bad_range_on_the_command_line_is_named(problem, option, message):
    done = run("optimize", problem, "--dynamic", option)
    assert done.returncode == 2 and message in done.stderr
