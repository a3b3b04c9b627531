"""`burnish profile`, and reading what NVIDIA's tools print."""

import pytest
from checking import DEVICE, checker, problem, rules, written
from planted.building import Task

from burnish.cli import shared
from burnish.device.cards import TARGETS
from burnish.device.ceilings import Ceilings
from burnish.errors import BurnishError
from burnish.judge import diagnosis
from burnish.judge.foreign import tools, tracing
from burnish.judge.foreign.finding import sol_score
from burnish.judge.foreign.protocol import KernelFacts
from burnish.problem.submission import read_submission
from burnish.report.verdicts import profile_view
from burnish.search import profiling

H100 = TARGETS["h100"]
STACK = Task(
    "x",
    "for layer in self.layers:\n    x = layer(x).relu()\nreturn self.head(x).repeat(1, 500).sort().values",
    "torch.randn(8, 320)",
    "self.layers = nn.ModuleList(nn.Linear(320, 320) for _ in range(3))\nself.head = nn.Linear(320, 8)",
)


def test_regions_are_ranked_and_traced_to_their_source(capsys):
    candidate = read_submission(written(STACK.candidate()))
    result = profiling.profile(checker(), problem(STACK), candidate, rules(against="eager", held_out=False), ncu=False)
    gaps = [region.above_floor for region in result.regions]
    assert gaps == sorted(gaps, reverse=True)
    repeated = next(region for region in result.regions if region.repeats == 3)
    assert repeated.modules == ["layers.0", "layers.1", "layers.2"]
    assert "layer(x).relu()" in STACK.source.splitlines()[int(repeated.lines[0].rpartition(":")[2]) - 1]
    assert "sort" in [region.label for region in result.regions]
    assert result.sol_scores.keys() == {"eager", candidate.name}
    assert result.sol_scores["eager"] == pytest.approx(0.5)
    assert DEVICE == "cpu" or all(kernel.diagnosis for kernel in result.kernels if kernel.threads)
    shared.show(profile_view(result))
    assert "layers.0, layers.1 and 1 more" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bandwidth", "flops", "bound"), [(1e6, 1e15, "memory"), (1e15, 1e6, "compute"), (1e15, 1e15, "launches")]
)
def test_what_bounds_a_region(bandwidth, flops, bound):
    graph = checker().judge(problem(STACK)).survey().graph
    assert profiling.bound_of(graph, Ceilings(bytes_per_second=bandwidth, half_flops=flops, float_flops=flops)) == bound


@pytest.mark.skipif(DEVICE != "cpu", reason="needs no GPU")
def test_counters_need_a_gpu():
    with pytest.raises(BurnishError, match="--ncu needs a GPU"):
        profiling.profile(checker(), problem(STACK), None, rules(), ncu=True)


def test_the_sol_score():
    assert [sol_score(seconds, 3, 1) for seconds in (0.5, 1, 3, 7)] == [1, 1, 0.5, 0.25]


def test_a_diagnosis_without_counters():
    kernel = KernelFacts(name="k", seconds=1, registers=255, spilled_bytes=64, threads=256, blocks=16, shared_bytes=0)
    assert diagnosis.occupancy(kernel, H100) == (0.125, "255 registers a thread")
    words = diagnosis.diagnose(kernel, H100)
    assert "spills 64 bytes" in words
    assert "16 blocks for 132" in words


@pytest.mark.parametrize(
    ("counters", "words"),
    [
        ({"memory": 88, "compute": 20}, "Bound by memory"),
        ({"memory": 10, "compute": 80, "tensor_cores": 0}, "tensor cores are idle"),
        ({"memory": 10, "compute": 10, "stall_barrier": 9, "stall_long_scoreboard": 2}, "barriers"),
        ({"memory": 70, "compute": 10, "load_efficiency": 12.5}, "coalesce"),
    ],
)
def test_a_diagnosis_from_counters(counters, words):
    names = ["Kernel Name", tools.COUNTERS["nanoseconds"], *(tools.COUNTERS[name] for name in counters)]
    rows = [names, ["", "ns", *"%" * len(counters)], *[["k(float *, int)", "12,000", *counters.values()]] * 2]
    log = "==PROF== Connected\n" + "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)
    (kernel,) = tools.read_counters(log)
    assert (kernel.launches, kernel.seconds) == (2, pytest.approx(24e-6))
    assert words in diagnosis.diagnose(kernel, H100)


def test_a_trace_tells_custom_kernels_from_pytorchs():
    def kernel(name, origin):
        return {"cat": "kernel", "name": name, "dur": origin, "args": {"External id": origin, "block": [32, 4, 1]}}

    operator = {"cat": "cpu_op", "name": "aten::add", "args": {"External id": 1}}
    ours, theirs = tracing.read_trace([operator, kernel("add", 1), kernel("mine", 2)], {"mine": 8})
    assert (ours.name, ours.custom, ours.spilled_bytes, ours.threads, theirs.custom) == ("mine", True, 8, 128, False)


def test_the_sanitizers_first_error_is_quoted():
    lines = [
        "COMPUTE-SANITIZER",
        "Invalid __global__ read of size 4 bytes",
        "    at k+0x70 in k.cu:3",
        "",
        "ERROR SUMMARY: 1",
    ]
    log = "\n".join(f"========= {line}" for line in lines)
    assert tools.first_error(log) == "Invalid __global__ read of size 4 bytes at k+0x70 in k.cu:3"
    assert tools.first_error("========= ERROR SUMMARY: 0 errors") is None
