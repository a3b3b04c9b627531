"""`--format`: what each home gets runs without Burnish, and runs the kernels."""

import json

import pytest
import tasks
from commands import DENSE, burnish, python_without_burnish, write

from burnish import BurnishError
from burnish.cli import formats, shared
from burnish.export.folder import Folder
from burnish.problem.problem import Settings
from burnish.search import suite
from burnish.search.bench import Bench
from burnish.search.checking import Rules
from burnish.search.fleet import Fleet
from burnish.search.station import Search

STRICT = """
    import json, warnings, torch
    warnings.filterwarnings("error", "Running the")
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BURNISH_HOME", str(tmp_path_factory.mktemp("home")))
        with Fleet.of("cpu", target="h100") as made:
            yield made


def written(fleet, task, output, *homes):
    """Kernels for an H100, which then run in the interpreter."""
    entries, search = suite.entries([task], {}, [Settings()]), Search(budget=5, against=(), baseline_seconds=1)
    records = Bench(fleet=fleet, search=search, rules=Rules(), needs_source=True).run(entries, [])
    assert all(record.result.winner == "plan" for record in records)
    return [path for home in homes for path in formats.write_bench(home, output, entries, records)]


@pytest.mark.triton
def test_kernelbench_and_hf_kernels(fleet, tmp_path):
    task = write(tmp_path / "level2/7_Dense.py", DENSE)
    paths = written(fleet, task, tmp_path / "out", "kernelbench", "hf-kernels")
    assert paths[0].name == "level_2_problem_7_sample_0_kernel.py"
    build = tmp_path / "out/kernel-7-dense/build"
    assert json.loads((build / "torch-cuda/metadata.json").read_text())["backend"] == {"type": "cuda"}
    code = f"""
    import importlib, runpy, sys
    from level_2_problem_7_sample_0_kernel import ModelNew
    task = runpy.run_path({str(task)!r})
    models = []
    for build in (task["Model"], ModelNew):  # weights are matched by the seed alone
        torch.manual_seed(42)
        models.append(build(*task["get_init_inputs"]()).to("cpu", torch.float32))
    sys.path.append({str(build)!r})
    models.append(importlib.import_module("torch-cuda").apply(models[0]))
    x = task["get_inputs"]()
    with torch.no_grad():
        for fast in models[1:]:
            torch.testing.assert_close(fast(*x), models[0](*x))
            assert fast._accelerator.packed
    """
    python_without_burnish(STRICT + code, tmp_path / "out", TRITON_INTERPRET="1")


@pytest.mark.triton
def test_a_gpumode_submission_has_every_case_and_falls_back_on_others(fleet, tmp_path):
    (path,) = written(fleet, tasks.gpumode(tmp_path / "set/task"), tmp_path / "out", "gpumode")
    assert path == tmp_path / "out/set/task/submission.py"
    write(path.with_name("utils.py"), "OFFSET = 1.5")
    code = """
    import submission
    reference, calls = submission.ref_kernel, []
    submission.burnish_function.model.register_forward_hook(lambda *call: calls.append(call))
    for rows, masked in [(20, False), (20, True), (20, False), (20, True), (21, True)]:
        data = torch.randn(rows, 16), {"weight": torch.randn(16, 16)}, {"masked": masked}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.testing.assert_close(submission.custom_kernel(data), reference(data))
        assert len(calls) == sum("Running the reference" in str(own.message) for own in caught) == (rows == 21)
    """
    python_without_burnish(STRICT + code, path.parent, TRITON_INTERPRET="1")


def test_solutions_and_traces_go_into_a_data_set_and_are_read_back(tmp_path):
    root, results = tmp_path / "set", tmp_path / "results.jsonl"
    tasks.flashinfer(root)
    done = burnish("bench", root, "--against", "eager", "--results", results, "--format", "flashinfer", "-o", root)
    assert done.returncode == 0, done.stderr
    solution = json.loads((root / "solutions/burnish/norm/scaled_rows/burnish_scaled_rows.json").read_text())
    traces = root / "traces/burnish/norm/scaled_rows.jsonl"
    lines = [json.loads(line) for line in traces.read_text().splitlines()]
    assert [line["workload"] for line in lines] == tasks.WORKLOADS
    for line in lines:
        assert line["solution"] == solution["name"] and line["evaluation"]["status"] == "PASSED"
        assert line["evaluation"]["performance"]["latency_ms"] > 0
    assert shared.problem(traces, [], Settings()).task.cases == 2
    entries = list(suite.with_solutions(suite.entries([root], {}, [Settings()]), root / "solutions"))
    assert len(entries) == 2 and all(
        b"def burnish_run(x, rstd, scale)" in e.submission.files["main.py"] for e in entries
    )


def test_only_burnishs_own_files_are_replaced(tmp_path):
    notes = write(tmp_path / "notes.txt", "mine")
    Folder(tmp_path).write({"a/b.py": "one"})
    Folder(tmp_path).write({"a/b.py": "two"})
    assert (tmp_path / "a/b.py").read_text() == "two"
    (tmp_path / "a/b.py").write_text("edited")
    for name in ("notes.txt", "a/b.py"):
        with pytest.raises(BurnishError, match="is not as Burnish wrote it"):
            Folder(tmp_path).write({"new.py": "three", name: "three"})
    assert notes.read_text() == "mine" and (tmp_path / "a/b.py").read_text() == "edited"
    assert not (tmp_path / "new.py").exists()


def test_a_home_that_cannot_take_the_task_is_refused_before_the_search(tmp_path):
    problem = shared.problem(write(tmp_path / "p.py", DENSE), [], Settings())
    with pytest.raises(BurnishError, match="needs a GPU MODE task"):
        formats.admit(formats.Home.GPUMODE, tmp_path / "out", [problem])
    with pytest.raises(BurnishError, match="needs -o"):
        formats.admit(formats.Home.KERNELBENCH, None, [problem])
