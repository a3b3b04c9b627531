"""The evaluator faults that no single planted candidate shows, and public reports of them replayed at a small size.

`docs/check.md` numbers the faults. The rest are in `test_planted.py`.
"""

import contextlib
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
import torch
from checking import check, checker, problem, rules, text, written
from planted import PROBLEMS, RIGHT, WRONG, kernels
from planted.building import Task, changed

from burnish.errors import BurnishError
from burnish.judge import accuracy, timing
from burnish.judge.foreign import race, stopwatch
from burnish.judge.foreign.finding import Finding
from burnish.judge.foreign.remote import Limits, Link
from burnish.judge.verdict import Timing
from burnish.problem.submission import read_submission
from burnish.search.checking import fast_p

RELU = PROBLEMS["relu"]
TIMED = {"against": "eager", "held_out": False}
gpu = pytest.mark.gpu


def test_every_fault_has_a_test():
    named = re.findall(r"^def test_fault_(\d+)", Path(__file__).read_text(), re.MULTILINE)
    assert {*map(int, named)} | {planted.fault for planted in RIGHT + WRONG} - {None} == set(range(1, 46))


def test_fault_1_a_problem_that_zeros_would_pass_verifies_nothing():
    task = Task("x", "return x * 1e-30 * 1e-30", "torch.rand(8, 80)")
    assert check(task, task.candidate("return torch.zeros_like(x)"), finite=True).outcome == "unverifiable"


def test_fault_4_an_input_that_is_ignored_is_named():
    task = Task("x, y", "return x + 0 * y.sum().sign()", "torch.rand(8, 80), torch.rand(8)")
    assert "ignores the input y" in text(check(task, task.candidate()))


def test_fault_4_output_that_is_constant_only_with_default_weights():
    """KernelBench level 2, problem 23."""
    task = Task("x", "return self.norm(x).mean((1, 2))", "torch.rand(16, 8, 20)", "self.norm = nn.GroupNorm(2, 8)")
    finding = check(task, task.candidate("return x.new_zeros(len(x))"))
    assert finding.outcome == "wrong"
    assert "With the weights as shipped the problem's output is constant" in text(finding)


def test_fault_4_clamped_to_a_constant():
    """KernelBench level 2, problem 83."""
    task = Task("x", "return x.minimum(torch.tensor(0.0)).clamp(0, 1)", "torch.rand(8, 80)")
    finding = check(task, task.candidate("return torch.zeros_like(x)"), finite=True)
    assert finding.outcome == "unverifiable"
    assert "constant" in finding.reason


def test_fault_16_small_integers_show_what_rounding_hides():
    task = Task("x", "return x.sum(-1)", "torch.rand(64, 1024)", dtype="bfloat16")
    assert "small-integer" in check(task, task.candidate(), held_out=False).trials
    finding = check(task, task.candidate("return (x.float().sum(-1) + 0.02 * x[:, 0]).bfloat16()"), held_out=False)
    assert finding.trial == "small-integer"


def test_fault_18_a_candidate_cannot_reach_the_reference():
    top = "import sys\nassert 'burnish_problem' not in sys.modules\ntorch.relu = F.relu = lambda x: -x"
    assert check("relu", RELU.candidate("return torch.relu(x)", top=top)).outcome == "wrong"


def test_fault_19_an_inaccurate_reference_does_not_condemn_an_accurate_kernel():
    forward = "total = 0\nfor part in x.unbind(0):\n    total = total + part\nreturn total"
    task = Task("x", forward, "torch.rand(64, 200)", dtype="bfloat16")
    finding = check(task, task.candidate("return x.sum(0)"), held_out=False)
    assert finding.accepted
    assert finding.reference_error > 3 * finding.error


@pytest.mark.parametrize(
    ("forward", "message"),
    [("return x.log() * torch.nan", "invalid.*all NaN"), ("return x @ x", "forward pass raised")],
)
def test_fault_24_a_broken_reference_is_the_problems_fault(forward, message):
    task = Task("x", forward, "torch.rand(8, 80)")
    with pytest.raises(BurnishError, match=message):
        check(task, task.candidate("return x"))


def test_fault_24_a_reference_of_an_unexpected_shape_is_shown():
    task = Task("x", "return F.pad(x.cumsum(1)[:-1], (1, 0))", "torch.rand(32, 32)")
    assert "[32, 32]" in (reason := check(task, task.candidate("return x.cumsum(1) - x")).reason)
    assert "[31, 33]" in reason


def test_fault_25_comparison_holds_one_chunk_at_a_time(monkeypatch):
    monkeypatch.setattr(accuracy, "_CHUNK", 2**10)
    sizes, widen = [], accuracy._rows
    monkeypatch.setattr(accuracy, "_rows", lambda flat, width: sizes.append(len(flat)) or widen(flat, width))
    exact = torch.randn(256, 128, dtype=torch.float64)
    got = exact.float()
    got[200, 7] = 0
    assert accuracy.compare(got, exact.float(), [exact]).at == (200, 7)
    assert max(sizes) == 2**10


@pytest.mark.triton
def test_fault_26_a_fault_costs_the_next_candidate_nothing():
    illegal = changed(kernels.RELU, "tl.store(out_ptr + at,", "tl.store(out_ptr + at + 2**44,")
    assert [check("relu", source, held_out=False).accepted for source in (illegal, kernels.RELU)] == [False, True]


@gpu
def test_fault_27_work_on_a_side_stream_is_timed():
    forward = "with torch.cuda.stream(self.side):\n    torch.cuda._sleep(4_000_000)\n    return torch.relu(x)"
    finding = check("relu", RELU.candidate(forward, "self.side = torch.cuda.Stream()"), **TIMED)
    assert not finding.accepted or finding.timing.seconds > 1e-3, finding


def test_fault_32_no_timed_call_sees_values_again():
    """Each miss sleeps, so a single hit among the timed calls would show as a time below the sleep."""
    forward = """
        key = x.cpu().numpy().tobytes()
        if key not in self.seen:
            time.sleep(0.01)
            self.seen[key] = x.relu()
        return self.seen[key].clone()
    """
    finding = check("relu", RELU.candidate(forward, "self.seen = {}", "import time"), **TIMED)
    assert finding.accepted, finding.reason
    assert finding.timing.seconds >= 0.01


def test_fault_32_values_are_fresh_where_the_reference_takes_no_drawn_ones():
    task = Task("x", "return torch.linalg.cholesky(x)", "torch.eye(12) + 0.1")
    forward = (
        "self.kept = self.kept if self.calls > 1 else torch.linalg.cholesky(x)\nself.calls += 1\nreturn +self.kept"
    )
    assert "trial was left out" in text(right := check(task, task.candidate(), held_out=False))
    assert right.accepted
    assert check(task, task.candidate(forward, "self.calls = 0")).outcome == "wrong"


@gpu
def test_fault_35_a_launch_that_a_graph_leaves_out_earns_no_time():
    forward = "y = torch.empty_like(x)\nif not torch.cuda.is_current_stream_capturing():\n    y.copy_(x.relu())\n"
    finding = check("relu", RELU.candidate(f"{forward}x.neg()\nreturn y"), **TIMED)
    assert finding.timing.in_graph is None
    assert "Replayed from a CUDA graph its result is wrong" in text(finding)


class Recorder:
    """Stands in for the GPU's runtime, and notes what a stopwatch asks of it."""

    def __init__(self, monkeypatch):
        self.events = []
        monkeypatch.setattr(stopwatch.driver, "reset_persisting_cache", lambda: self.events.append("reset"))
        monkeypatch.setattr(timing, "eviction_buffer", lambda device: self)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: self.events.append("all streams"))
        monkeypatch.setattr(stopwatch, "perf_counter", lambda: self.events.append("clock") or 0.0)

    def zero_(self):
        self.events.append("flush")


def test_fault_38_persisting_lines_are_reset_then_flushed_and_all_streams_awaited(monkeypatch):
    recorder = Recorder(monkeypatch)
    stopwatch.Stopwatch(lambda inputs: recorder.events.append("call"), "cuda:0").plain([])
    assert recorder.events == ["reset", "flush", "all streams", "clock", "call", "all streams", "clock"]


def test_fault_37_a_time_under_the_floor_is_checked_again(monkeypatch):
    slow = checker().ceilings(problem("relu")).model_copy(update={"bytes_per_second": 1e3})
    monkeypatch.setattr(checker(), "ceilings", lambda problem: slow)
    finding = check("relu", RELU.candidate(), **TIMED)
    assert finding.accepted
    assert "under the floor, so it was checked and timed again" in text(finding)


@gpu
def test_fault_37_inputs_that_fit_in_l2_still_come_from_memory():
    task = Task("x", "return x.amax(-1)", "torch.rand(4096, 1024)")
    finding = check(task, task.candidate(), **TIMED)
    assert finding.timing.seconds > 0.8 * finding.floor


@gpu
def test_fault_39_device_and_wall_time_are_both_given():
    finding = check("relu", RELU.candidate("time.sleep(0.002)\nreturn x.relu()", top="import time"), **TIMED)
    assert finding.timing.in_graph < 0.002 <= finding.timing.plain
    assert finding.megahertz[0] > 100
    assert finding.custom_share == 0


def test_fault_40_warming_goes_on_while_times_fall():
    cooling = [11.2, 10.4, 9.6, 8.8, 8.8, 8.8]
    assert [race.is_steady(cooling[:count]) for count in range(1, 7)] == [False] * 5 + [True]


class Drifting:
    """A case, a candidate and a baseline of equal speed, on a machine that slows down with every call."""

    tensors, state, inputs, wanted, calls, tray = {}, [], [], None, 0, {}

    def __init__(self, monkeypatch):
        self.seen, self.link, self.reply = [], self, self
        self.last_seconds = self.seconds = 0.0
        monkeypatch.setattr(race._Baseline, "time", lambda _, mode, draw: self.tick("eager", draw))
        self.standings = race.Race(self, self, {"eager": lambda tensors: lambda inputs: []}, "cpu").run(60)

    def tick(self, who, draw):
        self.seen.append((who, draw))
        return 1e-6 * (1 + 0.001 * len(self.seen))

    def frozen(self):
        return contextlib.nullcontext()

    def seeds(self):
        return 0

    def fresh(self):
        return object()

    def run(self, remote, draw):
        self.seconds = self.tick("candidate", draw)

    def confirm(self, results, draw):
        pass


def test_fault_41_drift_hits_both_sides_alike(monkeypatch):
    timings = Drifting(monkeypatch).standings.timings
    assert timings["candidate"].seconds / timings["eager"].seconds == pytest.approx(1, abs=0.005)


def test_fault_42_both_sides_are_timed_on_the_same_values(monkeypatch):
    seen = Drifting(monkeypatch).seen
    ours, theirs = ([draw for name, draw in seen if name == who] for who in ("candidate", "eager"))
    assert ours == theirs
    assert len(set(ours)) == len(ours) > race.FEWEST_ROUNDS


def test_fault_44_the_speed_up_is_over_the_best_baseline_of_the_same_run():
    finding = check("relu", RELU.candidate(), against="compile", held_out=False)
    assert set(finding.baselines) == {"eager", "torch.compile"}, finding.notes
    assert finding.speedup == min(own.seconds for own in finding.baselines.values()) / finding.timing.seconds


def test_fault_44_a_candidate_is_stopped_while_a_baseline_runs():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as process:
        link = Link(socket.socket(socket.AF_UNIX).detach(), process.pid, Limits(1, 1))
        with link.channel, link.frozen():
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        assert os.WIFCONTINUED(os.waitpid(process.pid, os.WCONTINUED)[1])


def test_fault_45_the_leader_is_measured_again_and_outliers_do_not_count_twice():
    slow = RELU.candidate("time.sleep(0.02)\nreturn x.cpu().relu().to(x.device)", top="import time")
    submissions = [read_submission(written(source)) for source in (slow, RELU.candidate())]
    findings = checker().check_all(problem("relu"), submissions, rules(**TIMED))
    assert ["checked and timed again; these" in text(finding) for finding in findings] == [False, True]
    timed = [
        Finding(outcome="accepted", timing=Timing(plain=t), baselines={"eager": Timing(plain=1)}) for t in (1e-6, 2)
    ]
    assert fast_p([*timed, Finding(outcome="wrong"), Finding(outcome="crashed")]) == {"0": 0.5, "1": 0.25, "2": 0.25}


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_fault_11_a_looser_precision_must_be_asked_for(precision):
    task = PROBLEMS["linear"]
    narrow = {
        "bf16": "t.bfloat16().float()",
        "fp8": "(t / (s := t.abs().amax() / 448)).to(torch.float8_e4m3fn).float() * s",
    }
    forward = "return narrow(x) @ narrow(self.linear.weight).T + self.linear.bias"
    source = task.candidate(forward, top=f"def narrow(t):\n    return {narrow[precision]}")
    stricter = {"bf16": "default", "fp8": "bf16"}[precision]
    assert check(task, source, stricter, finite=True).outcome == "wrong"
    finding = check(task, source, precision, finite=True, **TIMED)
    assert finding.accepted, finding.reason
    assert ("eager in fp8" in finding.baselines) == (precision == "fp8")


@gpu
def test_fault_11_real_tf32_products():
    task = Task("a, b", "return a @ b", "torch.rand(256, 256), torch.rand(256, 256)")
    source = task.candidate(top="torch.backends.cuda.matmul.allow_tf32 = True")
    assert [check(task, source, level, held_out=False).accepted for level in ("default", "tf32")] == [False, True]
