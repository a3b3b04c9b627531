"""`burnish optimize` and `burnish doctor`, end to end."""

import subprocess
import sys

import pytest
from commands import DENSE, ROOT, burnish, burnish_json, write
from typer.testing import CliRunner

from burnish import BurnishError
from burnish.cli import app
from burnish.search import budget


def test_help_does_not_import_torch():
    code = "import sys, burnish.cli; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert "optimize" in burnish("--help").stdout


def test_the_example_is_rewritten_without_a_cpp_compiler_and_then_reused(tmp_path):
    arguments = ["optimize", ROOT / "examples/linear_attention.py", "--device", "cpu", "-o", tmp_path / "fast"]
    first = burnish_json(*arguments)
    assert first["rewrites"] == ["reorder_products"] and first["verdict"]["outcome"] == "accepted"
    assert "torch.compile" in first["failures"] and not first["from_store"]
    again = burnish(*arguments)
    assert again.returncode == 0
    assert all(word in again.stdout for word in ("eager", "Burnish", "floor", "error", "From the store"))


@pytest.mark.triton
@pytest.mark.slow
def test_a_changed_import_is_not_answered_from_the_store(tmp_path):
    write(tmp_path / "helper.py", "def act(x): return x.relu()")
    problem = write(
        tmp_path / "p.py",
        "    from helper import act" + DENSE.replace(".softmax(-1)", "").replace("self.norm(", "act("),
    )
    arguments = ["optimize", problem, "--target", "a100"]
    assert "relu" in burnish_json(*arguments)["regions"][0]["label"]
    write(tmp_path / "helper.py", "def act(x): return x.sigmoid()")
    second = burnish_json(*arguments)
    assert "sigmoid" in second["regions"][0]["label"] and second["timings"] == {}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Model", "class Other", "defines no Model"),
        ("return self.norm(", "raise ValueError('no [bold]good'); (", "at line 15: ValueError: no [bold]good"),
        ("return self.norm(", "torch.empty(2**50); (", "ran out of memory"),
        ("return self.norm(", "import os; os.abort(); (", "its process died"),
    ],
)
@pytest.mark.sampled
def test_a_broken_problem_gets_one_message(tmp_path, old, new, message):
    done = burnish("optimize", write(tmp_path / "p.py", DENSE.replace(old, new)), "--device", "cpu")
    assert done.returncode == 2 and done.stdout == ""
    assert message in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, [], "No such file"),
        ("def broken(:", [], "line 1: syntax error"),
        (DENSE, ["--set", "row=3"], "Did you mean rows?"),
        (DENSE, ["--set", "rows"], "NAME=VALUE"),
        (DENSE, ["--dtype", "int3"], "Unknown dtype"),
        (DENSE, ["--device", "cuda:99"], "no device cuda:99"),
        (DENSE, ["--target", "gtx280"], "Unknown target"),
        (DENSE, ["--budget", "soon"], "not a time"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_options_are_refused_before_any_work(tmp_path, text, options, message):
    path = write(tmp_path / "p.py", text) if text else tmp_path / "p.py"
    error = CliRunner().invoke(app, ["optimize", str(path), *options]).exception
    assert isinstance(error, BurnishError) and message in str(error)


@pytest.mark.triton
@pytest.mark.slow
def test_a_problem_too_large_for_the_interpreter_is_refused(tmp_path):
    done = burnish(
        "optimize", write(tmp_path / "p.py", DENSE), "--set", "rows=50000", "--target", "h100", "--budget", "2s"
    )
    assert done.returncode == 2 and "Raise --budget" in done.stderr


@pytest.mark.parametrize(("text", "seconds"), [("45", 45), ("45s", 45), ("2m", 120), ("1h30m", 5400), (0.5, 0.5)])
def test_budgets(text, seconds):
    assert budget.seconds(text) == seconds


def test_doctor():
    facts = burnish_json("doctor")
    assert "without torch.compile" in facts["Optimize for the CPU"]
