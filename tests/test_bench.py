"""`burnish bench`: shards, results files, and figures that count every problem."""

import statistics

import pytest
from commands import DENSE, ROOT, burnish, burnish_json, write

from burnish import BurnishError
from burnish.search.records import read_records, summarise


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
