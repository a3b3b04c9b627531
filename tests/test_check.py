"""`burnish check` and `burnish.check`: the forms that a candidate takes, and what users see."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checking import DEVICE, SANDBOXED, check, checker, rules, text, written
from planted import PROBLEMS
from planted.building import Task
from torch import nn

import burnish
from burnish.cli import shared
from burnish.device import cuda_cpp
from burnish.errors import BurnishError
from burnish.problem.problem import Settings
from burnish.problem.python_file import FileProblem
from burnish.problem.submission import read_submission
from burnish.report.verdicts import findings_view

EXAMPLES = Path(__file__).parents[1] / "examples" / "kernels"
SMALL = FileProblem(
    name="rmsnorm",
    path=EXAMPLES / "rmsnorm.py",
    overrides={"rows": "5", "width": "100"},
    settings=Settings(device=DEVICE),
)
RELU = PROBLEMS["relu"]
needs_cuda_core = pytest.mark.skipif(
    not importlib.util.find_spec("cuda") or not importlib.util.find_spec("cuda.core"), reason="needs cuda-core"
)


def run(*arguments):
    command = [sys.executable, "-m", "burnish", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_the_command_line_gives_every_candidate_a_verdict():
    right, wrong = written(RELU.candidate()), written(RELU.candidate("y = x.relu()\ny[3, 5] = 9\nreturn y"))
    options = ["--against", "eager", "--json"] + ["--no-sandbox"] * (not SANDBOXED)
    done = run("check", written(RELU.source), wrong, right, *options)
    assert done.returncode == 1, done.stderr
    first, second = json.loads(done.stdout)["verdicts"]
    assert (first["outcome"], first["trial"], first["output"], first["index"]) == (
        "wrong",
        "example",
        "output 0",
        [3, 5],
    )
    assert (second["outcome"], second["candidate"]) == ("accepted", str(right))
    assert second["speedup"] > 0
    assert len(second["held_out"]) == 3


def test_bad_input_is_one_message_and_status_2():
    done = run("check", written(RELU.source), "missing.py")
    assert (done.returncode, done.stderr) == (2, "burnish: Cannot read missing.py: No such file or directory.\n")


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("k.txt", "", "is no candidate"),
        ("k.cu", "", "needs a launch description"),
        ("k.py", "CONSTRAINTS = dict(finite=True)", "must be a literal"),
        ("k.py", "CONSTRAINTS = {'finit': True}", "finit: Extra inputs"),
        ("k.py", "CONSTRAINTS = {'sizes': {'x.0': {'min': 0}}}", "x.0 min: Input should be greater"),
        ("k.py", "CONSTRAINTS = {'files': ['../*.py']}", "its folder has none"),
        ("k.py", "CONSTRAINTS = {'sizes': {'y.0': {}}}", r"The inputs are: x \[16, 256\]"),
        ("k.py", "CONSTRAINTS = {'sizes': {'x.1': {'multiple_of': 3}}}", "256, outside the declared range"),
    ],
)
def test_a_bad_declaration_is_bad_input(name, source, message):
    with pytest.raises(BurnishError, match=message):
        check("relu", written(source, name))


@pytest.mark.parametrize(("source", "message"), [("def f(:\n", "SyntaxError"), ("x = 1\n", "defines no ModelNew")])
def test_a_file_that_does_not_load_is_rejected(source, message):
    finding = check("relu", source)
    assert finding.outcome == "failed"
    assert message in finding.reason


def test_a_seed_repeats_a_verdict_and_none_gives_new_values():
    source = RELU.candidate("return x.clone()")
    first, other = (check("relu", source, seed=None) for _ in range(2))
    assert first.reason != other.reason
    assert check("relu", source, seed=first.seed).reason == first.reason


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("rmsnorm_triton.py", marks=pytest.mark.triton),
        pytest.param("rmsnorm_triton.py:rmsnorm", marks=pytest.mark.triton),
        pytest.param("rmsnorm.cu", marks=[pytest.mark.gpu, needs_cuda_core]),
        pytest.param("rmsnorm_inline.py", marks=pytest.mark.gpu),
    ],
)
def test_the_examples(name, capsys):
    finding = checker().check(SMALL, read_submission(EXAMPLES / name), rules(against="eager", require_kernel=True))
    assert finding.accepted, finding.reason
    assert DEVICE == "cpu" or (finding.timing.in_graph and finding.custom_share == 1)
    shared.show(findings_view([finding]))
    assert "accepted" in capsys.readouterr().out


@needs_cuda_core
def test_cuda_cpp_compiles_with_its_siblings_and_names_its_errors():
    path = written('#include "twice.cuh"\ntemplate <class T> __global__ void k(T* x) { *x = twice(*x); }', "k.cu")
    path.with_name("twice.cuh").write_text("__device__ float twice(float x) { return 2 * x; }")
    assert cuda_cpp.compile_file(path, ["k<float>"], (9, 0)).code
    path.with_name("twice.cuh").write_text("")
    with pytest.raises(Exception, match='"twice" is undefined'):
        cuda_cpp.compile_file(path, ["k<float>"], (9, 0))


def test_nested_arguments_and_results_that_are_no_tensors():
    forward = "return {'sum': pair[0] * scale + pair[1], 'count': len(pair), 'none': None}"
    task = Task("pair, scale", forward, "(torch.rand(9, 70), torch.rand(9, 70)), 2.5")
    assert (finding := check(task, task.candidate())).accepted, finding.reason
    assert "output 1 is 3" in check(task, task.candidate(forward.replace("len(pair)", "3"))).reason


def test_a_model_that_cannot_be_captured_gets_the_weaker_check():
    task = Task("x", "return x * 2 if x.sum().item() != 0 else x", "torch.rand(9, 70)")
    assert "cannot be captured" in (finding := check(task, task.candidate("return x + x"))).basis
    assert finding.accepted
    assert not check(task, task.candidate("return x * 2.1")).accepted


def test_a_custom_backward_pass_is_checked():
    task = Task("x", "return F.silu(self.norm(x))", "torch.randn(32, 24)", "self.norm = nn.BatchNorm1d(24)")
    top = """
        class Silu(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return F.silu(x)

            @staticmethod
            def backward(ctx, gradient):
                (x,) = ctx.saved_tensors
                return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
    """
    right, wrong = (
        task.candidate("return Silu.apply(self.norm(x))", top=source)
        for source in (top, top.replace("(1 + x *", "(1 - x *"))
    )
    assert "gradients" in (finding := check(task, right, train=True, held_out=False)).trials, finding.reason
    assert check(task, wrong, held_out=False).accepted
    assert check(task, wrong, train=True).output == "the gradient of x"


@pytest.mark.triton
def test_in_python_with_modules_functions_and_paths():
    spec = importlib.util.spec_from_file_location("rmsnorm_example", EXAMPLES / "rmsnorm_triton.py")
    example = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    reference, x = nn.RMSNorm(64, eps=1e-6).to(DEVICE), torch.randn(4, 64, device=DEVICE)
    options = {"against": "none", "sandbox": SANDBOXED, "held_out": False}
    for candidate in (example.ModelNew(64), example.rmsnorm, f"{EXAMPLES}/rmsnorm_triton.py:rmsnorm"):
        assert (finding := burnish.check(reference, candidate, x, **options)), text(finding)
    assert not burnish.check(reference, lambda x, weight: x * weight, x, **options)
    assert burnish.check(lambda x, by: x * by, lambda x, by: by * x, x, by=3, **options)
    assert bool((reference.weight == 1).all())
    with pytest.raises(BurnishError, match="A candidate is"):
        burnish.check(reference, 3, x, **options)


@pytest.mark.triton
@pytest.mark.slow
def test_a_package_is_a_candidate(tmp_path):
    source = written(
        Task("x", "return self.norm(x).relu()", "torch.rand(6, 96)", "self.norm = nn.LayerNorm(96)").source
    )
    done = run("optimize", source, "--target", "h100", "-o", tmp_path / "fast")
    assert done.returncode == 0, done.stderr
    task = FileProblem(name="norm", path=source, settings=Settings(device=DEVICE))
    if DEVICE != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the package is for an H100")
    finding = checker().check(task, read_submission(tmp_path / "fast"), rules(require_kernel=True))
    assert finding.accepted, finding.reason
    other = FileProblem(name="other", path=written(source.read_text().replace("(6,", "(7,")), settings=task.settings)
    assert "fell back" in checker().check(other, read_submission(tmp_path / "fast"), rules()).reason


@pytest.mark.gpu
def test_an_autotuned_kernel_in_python():
    import triton
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], key=["n"])
    @triton.jit
    def double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, at < n), at < n)

    def candidate(x):
        out = torch.empty_like(x)
        double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
        return out

    x = torch.randn(1000, device=DEVICE)
    candidate(x)
    finding = burnish.check(lambda x: x + x, candidate, x, against="eager", held_out=False, sandbox=SANDBOXED)
    assert finding, finding.reason


@pytest.mark.gpu
@needs_cuda_core
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer_finds_a_read_that_changes_no_result():
    stray = "  if (weight[width + threadIdx.x] == 12345.0f) out[0] = 0;\n  float squares"
    path = written((EXAMPLES / "rmsnorm.cu").read_text().replace("  float squares", stray), "k.cu")
    shutil.copy(EXAMPLES / "rmsnorm.toml", path.with_suffix(".toml"))
    finding = checker().check(SMALL, read_submission(path), rules(sanitize=True, held_out=False))
    assert "memcheck reports: Invalid __global__ read" in finding.reason


@pytest.mark.slow
def test_a_candidate_that_uses_torch_compile_runs_compiled():
    top = "@torch.compile\ndef relu(x):\n    return x.relu() if torch.compiler.is_compiling() else -x"
    finding = check("relu", RELU.candidate("return relu(x)", top=top), held_out=False, against="eager")
    assert finding.accepted, finding.reason
