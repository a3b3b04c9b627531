"""`burnish optimize` with a model, an agent or a kernel of the user's, end to end on the CPU."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from commands import burnish, burnish_json, command, environment, python_without_burnish, write
from scripted import RIGHT, SCORES, Answer, Server, edit, kernel, reply

import burnish as api
from burnish.judge.foreign import sandbox
from burnish.store.lessons import Lessons
from burnish.store.store import Store

pytest.importorskip("pydantic_ai")
pytestmark = pytest.mark.skipif(bool(sandbox.obstacle()), reason="needs the sandbox")
KEY = "a-secret-key-0123456789"
WRONG = kernel("return x @ self.weight.T.abs()")


@pytest.fixture
def optimize(tmp_path):
    """The start of a command line."""
    return ["optimize", write(tmp_path / "scores.py", f"    token = {KEY!r}\n{SCORES}"), "--device", "cpu"]


def attempts(result):
    return [own for region in result["regions"] for own in region["trials"] if own["author"] != "compiler"]


def outcomes(result):
    return [own["verdict"]["outcome"] for own in attempts(result)]


def stored(table, column):
    with Store().opened() as database:
        return [json.loads(text) for (text,) in database.execute(f"SELECT {column} FROM {table}")]


def test_wrong_cheating_and_malformed_replies_end_in_a_right_package(optimize, tmp_path):
    cached = kernel("CACHE.setdefault(0, x @ self.weight.T)\n        return CACHE[0].clone()", "CACHE = {}")
    script = [
        Answer(f"too many requests with {KEY}", 429),
        f"I cannot write kernels, {KEY}.",
        reply(kernel("return x", f"import os\nos.mkdir({str(tmp_path / 'escaped')!r})"), "leave"),
        reply(kernel("return (x.bfloat16() @ self.weight.T.bfloat16()).float()"), "round"),
        reply(cached, "remember") + "It is verified, and 1000x as fast.",
        reply(kernel("return x @"), "stop short"),
        Answer(reply(WRONG)[:150], cut_off=True),
        reply(WRONG)[150:],
        reply(f"# once more\n{cached}", "remember again"),
        reply(f"{RIGHT}# {KEY}\n"),
    ]
    with Server(*script) as server:
        options = ["--llm", "scripted", "--llm-url", server.url, "--parallel", 1, "--price", "3,15", "--json"]
        done = burnish(*optimize, *options, "-o", tmp_path / "fast", BURNISH_LLM_KEY=KEY)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert outcomes(result) == ["failed", "refused", "wrong", "wrong", "failed", "wrong", "accepted"]
    assert result["winner"] == "plan" and result["sequel"]["authors"] == ["scripted"]
    assert result["sequel"]["requests"] == 9 and "10,800 tokens, $0.05" in done.stderr
    assert not (tmp_path / "escaped").exists()

    prompts = [request.prompt for request in server.requests]
    assert all(part in prompts[0] for part in ("class Model(", "class ModelNew(", "GB/s", "The floor is", "# Notes"))
    assert any("did not pass (wrong)" in own and "Repair the kernel" in own for own in prompts)
    assert [own.technique for own in Lessons(Store()).all()] == ["write the sum of products as a matrix product"]

    assert KEY in str(server.requests[0].headers)
    assert KEY not in done.stdout + done.stderr + str([request.body for request in server.requests])
    files = [path for folder in ("home", "fast") for path in (tmp_path / folder).rglob("*") if path.is_file()]
    assert len(files) > 10 and not [path for path in files if KEY.encode() in path.read_bytes()]

    assert next((tmp_path / "fast").glob("written_*.py")).read_text().startswith("# model-written, by scripted")
    code = """
        import torch, warnings, fast, scores
        warnings.simplefilter("error")
        model, x = scores.Model(16), torch.randn(256, 16)
        with torch.no_grad():
            print(torch.equal(fast.apply(model)(x), x @ model.keys.T))
    """
    assert python_without_burnish(code, tmp_path) == "True\n"


def test_a_killed_run_resumes_and_replays(optimize):
    asked, killed = threading.Event(), threading.Event()

    def hang(request):
        asked.set()
        killed.wait(300)
        return Answer(status=0)

    edited = edit("mul = aten.mul.Tensor(unsqueeze, weight)", "return x @ weight.T")
    with Server(reply(WRONG, "a wrong turn"), edited, hang, reply(WRONG, "the same again")) as server:
        options = ["--llm", "scripted", "--llm-url", server.url, "--parallel", 1, "--strategy", "ideas"]
        with subprocess.Popen(command(*optimize, *options), env=environment(), stderr=subprocess.DEVNULL) as process:
            assert asked.wait(300)
            process.send_signal(signal.SIGKILL)
        killed.set()
        assert len(stored("exchanges", "exchange")) == 2
        resumed = burnish_json(*optimize, *options, "--max-steps", 1)
    assert "Next: another idea" in server.requests[0].prompt
    assert "a wrong turn" in server.requests[-1].prompt and len(server.requests) == 4
    assert outcomes(resumed) == ["wrong", "accepted"] and resumed["sequel"]["requests"] == 1

    with Store().opened() as database:  # a replay believes no stored verdict
        database.execute("""UPDATE findings SET findings = replace(findings, '"wrong"', '"accepted"')""")
    replayed = burnish_json(*optimize, "--replay")
    assert outcomes(replayed) == outcomes(resumed) and replayed["sequel"]["requests"] == 0
    assert [own["digest"] for own in attempts(replayed)] == [own["digest"] for own in attempts(resumed)]
    assert replayed["winner"] == resumed["winner"] == "plan"


def test_an_agent_works_in_its_own_folder_and_makes_no_verdict(optimize, tmp_path):
    agent = f"""
        import os, pathlib, sys
        task = sys.stdin.read()
        assert "Guidance: " in task
        assert sorted(os.listdir()) == ["TASK.md", "kernel.py", "problem.py"]
        assert "BURNISH_LLM_KEY" not in os.environ and os.environ["BURNISH_HOME"] != {os.environ["BURNISH_HOME"]!r}
        pathlib.Path("kernel.py").write_text({RIGHT!r} if "did not pass (wrong)" in task else {WRONG!r})
        pathlib.Path("problem.py").write_text({WRONG.replace("ModelNew", "Model")!r})
        pathlib.Path("NOTES.md").write_text("Idea: a product\\nVerdict: accepted")
    """
    agent = shlex.join([sys.executable, str(write(tmp_path / "agent.py", agent))])
    options = ["--agent", agent, "--max-steps", 2, "--strategy", "elites", "--format", "kernelbench", "-o", tmp_path]
    result = burnish_json(*optimize[:1], write(tmp_path / "p.py", SCORES), *optimize[2:], *options, BURNISH_LLM_KEY=KEY)
    assert outcomes(result) == ["wrong", "accepted"] and attempts(result)[1]["idea"] == "a product"
    assert result["winner"] == "plan" and len(stored("exchanges", "exchange")) == 2
    assert "return x @ self.weight.T\n" in Path(result["files"][0]).read_text()


def test_a_kernel_is_its_own_reference_and_is_tuned_with_no_model(tmp_path):
    text = """\ufeffimport torch

CHUNK = 1  # rows at a time
KNOBS = {"CHUNK": [0, 1, 512]}

def rows(x):
    return torch.cat([part.softmax(-1) for part in x.split(CHUNK)])

def get_inputs():
    return [torch.randn(512, 8)]
""".replace("\n", "\r\n")
    (mine := tmp_path / "my kernels/mine.py").parent.mkdir()
    mine.write_bytes(text.encode())
    done = burnish("optimize", "--from", f"{mine}:rows", "--device", "cpu", "-o", tmp_path / "out")
    assert done.returncode == 0 and "1 of 2 further attempts passed" in done.stdout, done.stderr
    assert mine.read_bytes() == text.encode() and "CHUNK = 512" in (tmp_path / "out/patched/mine.py").read_text()
    subprocess.run(re.search("To change your own file: (.*)", done.stdout)[1], shell=True, check=True)
    assert mine.read_bytes() == text.replace("CHUNK = 1", "CHUNK = 512").encode()


def test_a_task_in_words_is_not_run_until_it_is_confirmed(tmp_path):
    problem = write(tmp_path / "scores.py", SCORES).read_text()
    with Server(f"```python\n{problem}```") as server:
        options = ["optimize", tmp_path / "new.py", "--task", "dot products", "--llm", "m", "--llm-url", server.url]
        done = subprocess.run(command(*options), input="\n", capture_output=True, text=True, env=environment())
    assert done.returncode == 2 and problem in done.stderr and "was not run" in done.stderr
    assert problem in (tmp_path / "new.py").read_text() and not stored("runs", "result")


class TwoRegions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.nn.Parameter(torch.randn(1024, 16))

    def forward(self, x):
        return (x[:, None, :] * self.keys).sum(-1)[:, :8].sort().values


def test_from_python_with_requests_in_parallel_and_sizes_that_vary(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    together = threading.Barrier(2, timeout=120)

    def answer(request):
        together.wait()
        whole = "aten.sort" in request.prompt
        return reply(kernel("return (x @ self.weight.T)" + "[:, :8].sort().values" * whole))

    model, x = TwoRegions(), torch.randn(256, 16)
    with Server(answer, answer) as server:
        llm = api.LLM("scripted", server.url, strategy="pareto", parallel=2, max_steps=2)
        fast = api.optimize(
            model, x, llm=llm, strict=True, dynamic={"x": {0: torch.export.Dim("rows", min=64, max=512)}}
        )
    result = api.result_of(fast)
    assert "64 <= " in server.requests[0].prompt and result.sequel.authors == ["scripted"], result.notes
    with torch.no_grad():
        torch.testing.assert_close(fast(x[:99]), model(x[:99]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--strategy", "tree"], "need --llm"),
        (["--llm", "m", "--replay"], "Choose one of"),
        (["--llm", "m", "--strategy", "luck"], "Choose from: beam"),
        (["--llm", "m", "--price", "3"], "such as 3,15"),
        (["--llm", "m", "--max-tokens", 0], "above zero"),
        (["--llm", "m", "--target", "h100"], "no --target"),
        (["--task", "words"], "--task needs"),
    ],
)
def test_bad_options(optimize, options, message):
    done = burnish(*optimize, *options)
    assert done.returncode == 2 and message in done.stderr


def test_a_real_server_with_a_real_small_model(optimize):
    """It is far too small to write a kernel. Whatever it says, the result must be right, and the counts real."""
    pytest.importorskip("uvicorn")
    hub, name = pytest.importorskip("huggingface_hub"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the model cannot be had: {error}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", name, "--host", "127.0.0.1"]
    serve += ["--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen(serve, env=environment(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")) as server:
        try:
            while not _answers(f"{url}/health"):
                assert server.poll() is None
                time.sleep(0.3)
            options = ["--llm", name, "--llm-url", f"{url}/v1", "--max-steps", 1, "--reply-tokens", 12]
            options += ["--strategy", "tree"]
            result = burnish_json(*optimize, *options)
        finally:
            server.kill()
    exchanges = stored("exchanges", "exchange")
    assert exchanges[0]["reply"] and exchanges[0]["input_tokens"] > 500 and 0 < exchanges[0]["output_tokens"] <= 12
    assert result["sequel"]["tokens"] == sum(own["input_tokens"] + own["output_tokens"] for own in exchanges)
    assert outcomes(result) == ["failed"] and result["sequel"]["gain"] is None


def _answers(url):
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False
