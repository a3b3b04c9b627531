"""`burnish bench`: shards, results files, and figures that count every problem."""

import statistics
import subprocess

import pytest
from checking import SANDBOXED
from commands import DENSE, ROOT, burnish, burnish_json, command, environment, write

from burnish import BurnishError
from burnish.judge.verdict import Timing
from burnish.search.bench import LAST
from burnish.search.records import Record, Results, read_records, summarise
from burnish.search.result import OURS, Machine, Result

RELU = "import torch\nModel = torch.nn.ReLU\ndef get_inputs():\n    return [torch.randn(8, 16)]\n"


@pytest.mark.slow
def test_shards_merge_and_resume(tmp_path):
    write(tmp_path / "suite/a.py", DENSE)
    write(tmp_path / "suite/deeper/b[red].py", DENSE.replace("return self.norm(", "raise ValueError('broken'); ("))
    write(tmp_path / "suite/helper.py", "VALUE = 1")
    files = [tmp_path / "1.jsonl", tmp_path / "2.jsonl"]
    common = ["bench", tmp_path / "suite", "--device", "cpu", "--set", "rows=8"]
    shards = [burnish_json(*common, "--shard", f"{n}/2", "--results", files[n - 1])["problems"] for n in (1, 2)]
    assert [[row["problem"] for row in shard] for shard in shards] == [["a"], ["deeper/b[red]"]]
    assert set(shards[0][0]["result"]["failures"]) == {"torch.compile", "coordinate descent", "max-autotune"}

    merged = tmp_path / "all.jsonl"
    whole = files[0].read_text()
    merged.write_text(whole + files[1].read_text() + whole[:100])  # the last writer was killed
    resumed = burnish_json(*common, "--results", merged)
    assert resumed["problems"][0] == shards[0][0]
    (summary,) = resumed["summaries"]
    assert summary["failures"] == ["deeper/b[red]"] and summary["problems"] == 2
    assert summary["geomean"] == pytest.approx(statistics.geometric_mean([shards[0][0]["speedup"], 1]))
    assert len(read_records([merged])) == 2
    assert "Failed: deeper/b[red]" in burnish("bench", "--results", files[0], "--results", files[1]).stdout


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("operators-h200", 24),
        ("kernelbench-level1-h200", 18),
        ("kernelbench-level2-h200", 25),
        ("kernelbench-level2-bf16-h200", 25),
        ("kernelbench-matmul-bf16-h100", 12),
        ("byte-weights-h200", 1),
    ],
)
def test_the_published_results_still_open(name, count):
    records = read_records([ROOT / f"benchmarks/{name}.jsonl"])
    (summary,) = summarise(records.values())
    assert len(records) == count and f"{summary.geomean:.2f}x" in (ROOT / "docs/benchmarks.md").read_text()


def test_a_file_that_holds_something_else_is_not_written_to(tmp_path):
    notes = write(tmp_path / "notes.txt", "my notes")
    done = burnish("bench", write(tmp_path / "a.py", DENSE), "--results", notes)
    assert done.returncode == 2 and "line 1, is not a result" in done.stderr and notes.read_text() == "my notes"
    with pytest.raises(BurnishError, match="Cannot read"):
        read_records([tmp_path / "absent.jsonl"])


def test_a_line_that_was_cut_anywhere_costs_no_other(tmp_path):
    machine = Machine(device="µ\u2028card", burnish="0", torch="0", triton=None)
    first, second = (Record(key=key, problem="é\u2028", dtype="x", machine=machine, failure='"') for key in "ab")
    path = tmp_path / "results.jsonl"
    Results([path]).add(first)
    whole = path.read_bytes()
    for end in range(len(whole)):
        path.write_bytes(whole + whole[:end])
        Results([path]).add(second)
        assert read_records([path]) == {"a": first, "b": second}


def test_a_killed_bench_resumes_with_no_results_file(tmp_path):
    gate = f"import os, time\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.05)\n"
    write(tmp_path / "suite/a.py", RELU)
    write(tmp_path / "suite/b.py", gate + RELU)
    arguments = "bench", tmp_path / "suite", "--device", "cpu", "--against", "eager"
    with subprocess.Popen(command(*arguments), env=environment(), stderr=subprocess.PIPE, text=True) as first:
        assert any(line.startswith("1 of 2 done") for line in first.stderr)
        first.kill()
    (finished,) = read_records([*(tmp_path / "home").glob("bench-*.jsonl")]).values()
    (tmp_path / "go").touch()
    rows = burnish_json(*arguments)["problems"]
    assert rows[0]["result"]["seconds"] == finished.result.seconds and rows[1]["result"]
    assert len(read_records([tmp_path / "home" / LAST])) == 2


def test_scoring_a_folder_of_solutions(tmp_path):
    for name in ("level1/1_relu.py", "level1/2_unsolved.py", "level2/1_relu.py"):
        write(tmp_path / "suite" / name, f"# {name}\n{RELU}")
    answer = "import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x.{}\n"
    write(tmp_path / "run/level_1_problem_1_sample_0_kernel.py", answer.format("clamp(min=0)"))
    write(tmp_path / "run/level_1_problem_1_sample_1_kernel.py", answer.format("abs()"))
    write(tmp_path / "run/level2/1_relu.txt", f"Here it is:\n```python\n{answer.format('relu()')}```\nDone.")
    options = ["--solutions", tmp_path / "run", "--against", "eager", *["--no-sandbox"] * (not SANDBOXED)]
    scored = burnish_json("bench", tmp_path / "suite", *options)
    outcomes = [row["failure"] or row["finding"]["outcome"] for row in scored["problems"]]
    assert outcomes == ["accepted", "wrong", "It has no solution.", "accepted"]
    (summary,) = scored["summaries"]
    assert summary["problems"] == 3 and summary["fast_p"]["0"] == pytest.approx(0.5)
    assert {name: own["fast_p"]["0"] for name, own in summary["categories"].items()} == {"level1": 0.25, "level2": 1}
    assert scored["problems"][0]["sol_score"] > 0 == scored["problems"][1]["sol_score"]


def test_fast_p_and_the_sol_score():
    machine = Machine(device="card", burnish="0", torch="0", triton=None)

    def record(name, ours):
        timings = {"eager": Timing(plain=9), "torch.compile": Timing(plain=5), OURS: Timing(plain=ours or 1)}
        result = Result(problem=name, machine=machine, winner="plan", interface={}, timings=timings, floor=1)
        fields = {"result": result} if ours else {"failure": "broken"}
        return Record(key=name, problem=name, dtype="x", machine=machine, **fields)

    (summary,) = summarise([record("a/floor", 1), record("a/between", 3), record("b/tie", 5), record("b/none", None)])
    assert summary.fast_p == {"0": 0.75, "1": 0.5, "2": 0.25}
    assert summary.sol_score == pytest.approx((1 + 2 / 3 + 0.5 + 0) / 4)
    assert summary.categories["b"].sol_score == 0.25 and summary.categories["a"].fast_p["1"] == 1
