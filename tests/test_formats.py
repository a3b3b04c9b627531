"""Reading the field's tasks and solutions."""

import copy
import json
import sys
import types

import pytest
import tasks
import torch
from checking import DEVICE, checker, rules
from commands import DENSE, write

from burnish import BurnishError
from burnish.cli import shared
from burnish.graph.capture import capture
from burnish.problem.formats import task_files
from burnish.problem.formats.solutions import read_solution
from burnish.problem.formats.task import filled
from burnish.problem.problem import Settings
from burnish.search import suite


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("utils", None)


def load(path, *overrides, **settings):
    return shared.problem(path, overrides, Settings(**settings)).load()


def shapes(instance):
    return [tuple(tensor.shape) for tensor in instance.inputs]


def test_a_definition_by_any_of_its_paths(tmp_path):
    folder, definition = tasks.sol(tmp_path / "task"), tasks.flashinfer(tmp_path / "set")
    traces = tmp_path / "set/workloads/norm/scaled_rows.jsonl"
    for path in (folder, folder / "definition.json", folder / "workload.jsonl", tmp_path / "set", definition, traces):
        instance = load(path, "case=1")
        assert shapes(instance) == [(9, 24), (9, 1)] and instance.args[2] == 0.5
    x, rstd = instance.inputs
    y, total = instance.call(instance.inputs)  # the axis F has left the reference's own F alone
    assert rstd.min() > 0 and torch.equal(total, x.sum(-1)) and y.shape == (9, 12)
    assert shapes(load(folder, "rows=2")) == [(2, 24), (2, 1)]
    assert shared.problem(folder, [], Settings(), ["rows=1..16"]).load().sizes[0].high == 16
    with pytest.raises(BurnishError, match="case must be from 0 to 1"):
        load(folder, "case=2")


def test_stored_and_custom_inputs(tmp_path):
    from safetensors.torch import save_file

    save_file({"k": torch.full((5, 24), 7.0)}, write(tmp_path / "blob/x.safetensors", ""))
    custom = (
        "def make(axes, device):\n    import torch\n    return {'rstd': torch.full((axes['rows'], 1), axes['scale'])}\n"
    )
    definition = tasks.DEFINITION | {"custom_inputs_entrypoint": "make"}
    definition["reference"] += custom
    workload = copy.deepcopy(tasks.WORKLOADS[0])
    workload["inputs"] |= {"x": {"type": "safetensors", "path": "blob/x.safetensors", "tensor_key": "k"}}
    workload["inputs"] |= {"rstd": {"type": "custom"}}
    x, rstd = load(tasks.sol(tmp_path / "task", definition, [workload])).inputs
    assert (x == 7).all() and (rstd == 0.5).all()
    with pytest.raises(BurnishError, match=r"x is \[5, 24\] in .*, but the axes make it \[6, 24\]"):
        load(tmp_path / "task", "rows=6")


def test_a_gpumode_task_that_builds_a_module_in_every_call(tmp_path):
    folder = tasks.gpumode(tmp_path / "set/task")
    instance = load(folder)
    assert shapes(instance) == [(20, 16), (16, 16)] and instance.call(instance.inputs).min() < 0
    assert not any("uniform" in node.op for node in capture(instance).graph.nodes)
    assert load(folder, "case=1").args[0][2] == {"masked": True}  # as an evaluator that keeps "False" as text has it


def test_robust_kbench_forward_and_backward(tmp_path):
    folder = tasks.robust(tmp_path / "power")
    forward = load(folder, "case=2")
    assert shapes(forward) == [(6, 4)] and forward.model.power == 3
    backward = load(folder / "func_backward.py")
    gradient, x, weight = backward.inputs
    expected = 2 * gradient * x * weight * weight, (2 * gradient * x * x * weight).sum(0)
    torch.testing.assert_close(backward.call(backward.inputs), expected)
    assert capture(backward).graph.nodes


def test_each_call_of_a_tritonbench_test_is_a_case(tmp_path):
    path = tasks.tritonbench(tmp_path / "shifted.py")
    assert shapes(load(path)) == [(70,)]
    second = load(path, "case=1")
    assert torch.equal(second.call(second.inputs), second.inputs[0].tanh() + 2) and shapes(second) == [(7, 10)]
    with pytest.raises(BurnishError, match="there is no case 2"):
        load(path, "case=2")


def test_groups_of_inputs(tmp_path):
    path = tasks.groups(tmp_path / "scan.py")
    assert [shapes(load(path, *case)) for case in ([], ["case=1"])] == [[(3, 2)], [(8, 2)]]


def test_an_exported_program(tmp_path):
    model = tasks.exported(path := tmp_path / "gated.pt2")
    instance, key = load(path, eval=True), shared.problem(path, [], Settings()).content_key()
    x, gate = instance.inputs
    assert torch.equal(instance.call(instance.inputs), model(x, gate=gate))
    assert len(capture(instance).graph.weights) == 2
    torch.manual_seed(1)
    tasks.exported(path)
    assert shared.problem(path, [], Settings()).content_key() != key


def every_format(root):
    write(root / "level1/3_dense.py", DENSE)
    write(root / "level1/helper.py", "def get_inputs_to_dump(): ...")
    tasks.sol(root / "sol/rows")
    tasks.flashinfer(root / "set")
    tasks.gpumode(root / "mode/relu")
    tasks.robust(root / "robust/power")
    tasks.tritonbench(root / "T/shifted.py")
    tasks.groups(root / "npu/scan.py")
    return root


def test_a_folder_of_every_format_reads_alike_as_windows_saves_it(tmp_path):
    def read(root):
        entries = suite.entries([root], {}, [Settings()])
        return {entry.problem.name: (entry.category, shapes(entry.problem.load())) for entry in entries}

    clean = read(every_format(tmp_path / "clean"))
    assert len(task_files(tmp_path / "clean")) == 8 and len(clean) == 15
    assert clean["sol/rows[case=1]"] == ("norm", [(9, 24), (9, 1)]) and clean["level1/3_dense"][0] == "level1"
    for file in every_format(tmp_path / "windows").rglob("*.*"):
        if file.name != "scan.json":  # the task reads that itself
            text = "\n" + file.read_text().replace("}\n{", "}\n \n{") + "\n\n"
            file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert read(tmp_path / "windows") == clean


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("sol/rows/definition.json", '"name"', "name", r"definition.json is not valid JSON: .* line 2"),
        ("sol/rows/definition.json", '"float32"', '"float33"', r"definition.json: inputs x dtype: Input should be"),
        ("sol/rows/definition.json", '"value"', '"size"', r"definition.json: axes F value: the type const needs one"),
        ("sol/rows/definition.json", "F // 2", "G // 2", "axes half expression: there is no axis G"),
        ("sol/rows/definition.json", "def run", "def walk", "definition.json: reference defines no run"),
        ("sol/rows/definition.json", "run(x, rstd,", "run(rstd, x,", "inputs: they must be in the order that run"),
        ("sol/rows/definition.json", "def run", "def (", "reference, line 3: syntax error"),
        (
            "sol/rows/workload.jsonl",
            '"rows": 9',
            '"cols": 9',
            "workload.jsonl, line 2: axes: it gives no value for rows",
        ),
        (
            "sol/rows/workload.jsonl",
            '"rows": 5',
            '"rows": "many"',
            "line 1: axes rows: Input should be a valid integer",
        ),
        ("sol/rows/workload.jsonl", '"scale"', '"shift"', "line 1: inputs shift: the definition has no such input"),
        ("mode/relu/task.yml", "benchmarks:", "tests:", "task.yml: benchmarks: Field required"),
        ("mode/relu/task.yml", "files:", "files: [", "task.yml is not valid YAML"),
        ("mode/relu/task.yml", "../helpers.py", "lost.py", "Cannot read .*lost.py"),
        ("mode/relu/task.yml", "files:", "multi_gpu: true\nfiles:", "spans several GPUs"),
        ("robust/power/config_forward.json", "single_init", "one_init", "json: single_init_configs: Field required"),
        ("T/shifted.py", "test_results = test_shifted()", "", "no test is run"),
    ],
)
def test_a_malformed_task_gets_its_file_field_and_cause(tmp_path, file, old, new, message):
    path = every_format(tmp_path / "all") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BurnishError, match=message):
        load(path if path.suffix == ".py" else path.parent)
    assert sum(bool(entry.fault) for entry in suite.entries([tmp_path / "all"], {}, [Settings()])) == 1


def test_other_bad_paths(tmp_path):
    with pytest.raises(BurnishError, match="holds 8 tasks"):
        load(every_format(tmp_path / "all"))
    with pytest.raises(BurnishError, match="no zip archive"):
        load(write(tmp_path / "a.pt2", "text"))
    with pytest.raises(BurnishError, match="has no definition"):
        load(write(tmp_path / "a.jsonl", "{}"))


def outcome(task, solution):
    problem = shared.problem(task, [], Settings(device=DEVICE))
    return checker().check(problem, read_solution(solution, problem), rules()).outcome


def test_solutions_to_a_definition(tmp_path):
    task = tasks.sol(tmp_path / "task")
    body = "import torch\ndef go(x, rstd, scale, y, total):\n    total.copy_(x.sum(-1))\n"
    right = body + "    y.copy_(torch.nn.functional.silu(x[:, :12]) * rstd * scale)\n"
    assert outcome(task, tasks.solution(tmp_path / "right.json", right)) == "accepted"
    assert outcome(task, tasks.solution(tmp_path / "wrong.json", body)) == "wrong"
    escaping = json.loads((tmp_path / "right.json").read_text())
    escaping["sources"][0]["path"] = "../main.py"
    with pytest.raises(BurnishError, match=r"sources 0 path: .* must be relative"):
        outcome(task, write(tmp_path / "escaping.json", json.dumps(escaping)))


def test_robust_kbench_kernels_in_either_layout(tmp_path):
    entries = suite.entries([tasks.robust(tmp_path / "power")], {"case": "0"}, [Settings(device="cuda")])
    kernels = [write(tmp_path / "run" / name, "// C++") for name in ("power/backward/kernel.cu", "power/forward.cu")]
    found = list(suite.with_solutions(entries, tmp_path / "run"))
    assert [entry.solution for entry in found] == [*map(str, kernels)] and all(entry.submission for entry in found)


def test_a_backward_kernel_is_timed_without_the_forward_pass(tmp_path):
    def backward(gradient, x, weight, power):
        inner = gradient * power * (x * weight) ** (power - 1)
        return inner * weight, (inner * x).sum(0)

    problem = shared.problem(tasks.robust(tmp_path / "power") / "func_backward.py", [], Settings())
    instance, names = problem.load(), {"extension": types.SimpleNamespace(backward=backward)}
    exec(problem.task.model + filled("kernel_backward"), names)
    solution = names["ModelNew"](*instance.init[0])
    for inputs in (instance.inputs, [tensor + 1 for tensor in instance.inputs]):
        torch.testing.assert_close(instance.call(inputs, solution), instance.call(inputs))
    assert "pow(" not in solution.saving.code and "pow." not in solution.saving.code


def test_solutions_to_gpumode_and_tritonbench(tmp_path):
    source = "from utils import OFFSET\ndef custom_kernel(data):\n    return data[0] @ data[1]['weight'].T + OFFSET\n"
    assert outcome(tasks.gpumode(tmp_path / "set/task"), write(tmp_path / "submission.py", source)) == "accepted"
    task = tasks.tritonbench(tmp_path / "T/shifted.py")
    replies = [f"Here:\n```python\n{tasks.SHIFTED.replace('tanh', name)}```" for name in ("tanh", "sin")]
    predictions = write(tmp_path / "p.jsonl", tasks.lines({"predict": r, "label": tasks.SHIFTED} for r in replies))
    entries = suite.with_solutions(suite.entries([task], {}, [Settings(device=DEVICE)]), predictions)
    assert [checker().check(e.problem, e.submission, rules()).outcome for e in entries] == ["accepted", "wrong"]
