"""`burnish optimize` with a model, an agent or a kernel of the user's, end to end on the CPU."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from commands import burnish, burnish_json, command, environment, python_without_burnish, write
from scripted import RIGHT, SCORES, Answer, Server, kernel, reply

import burnish as api
from burnish.judge.foreign import sandbox
from burnish.store.lessons import Lessons
from burnish.store.store import Store

pytest.importorskip("pydantic_ai")
pytestmark = pytest.mark.skipif(bool(sandbox.obstacle()), reason="needs the sandbox")
KEY = "a-secret-key-0123456789"
AT_ONE_SIZE = kernel("return (x @ self.weight.T) * (len(x) / 128)")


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


def killed_in_mid_run(optimize):
    """Two requests go out together. Once both replies are in, it is killed."""
    together, asked, killed = threading.Barrier(2, timeout=300), threading.Event(), threading.Event()

    def first(request):
        return reply(kernel(f"return x @ self.weight.T + {together.wait() + 1}"), "a wrong turn")

    def hang(request):
        asked.set()
        killed.wait(300)
        return Answer(status=0)

    with Server(first, first, hang, hang) as server:
        line = command(*optimize, "--llm", "scripted", "--llm-url", server.url, "--parallel", 2, "--strategy", "ideas")
        with subprocess.Popen(
            line, env=environment(TMPDIR=str(optimize[1].parent)), stderr=subprocess.DEVNULL
        ) as process:
            while not (asked.wait(0.1) and len([own for own in stored("attempts", "attempt") if own["idea"]]) == 2):
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(signal.SIGKILL)
        killed.set()
    assert "Next: another idea" in server.requests[0].prompt


def test_a_run_survives_a_kill_and_bad_replies_and_then_replays(optimize, tmp_path):
    killed_in_mid_run(optimize)

    cached = kernel("CACHE.setdefault(0, x @ self.weight.T)\n        return CACHE[0].clone()", "CACHE = {}")
    script = [
        Answer(f"too many requests with {KEY}", 429),
        f"I cannot write kernels, {KEY}.",
        reply(kernel("return x", f"import os\nos.mkdir({str(tmp_path / 'escaped')!r})"), "leave"),
        reply(kernel("return (x.bfloat16() @ self.weight.T.bfloat16()).float()"), "round"),
        reply(cached, "remember") + "It is verified, and 1000x as fast.",
        reply(kernel("return x @"), "stop short"),
        reply(f"# once more\n{cached}", "remember again"),
        Answer(reply(RIGHT)[:150], cut_off=True),
        reply(f"{RIGHT}# {KEY}\n")[150:],
    ]
    with Server(*script) as server:
        options = ["--llm", "scripted", "--llm-url", server.url, "--parallel", 1, "--price", "3,15", "--json"]
        done = burnish(*optimize, *options, "-o", tmp_path / "fast", BURNISH_LLM_KEY=KEY)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert outcomes(result) == ["wrong", "wrong", "failed", "refused", "wrong", "wrong", "failed", "accepted"]
    assert result["winner"] == "plan" and result["sequel"]["authors"] == ["scripted"]
    assert result["sequel"]["requests"] == 8 and "9,600 tokens, $0.05" in done.stderr
    assert len(stored("exchanges", "exchange")) == 10 and not (tmp_path / "escaped").exists()

    prompts = [request.prompt for request in server.requests]
    assert all(part in prompts[0] for part in ("class Model(", "class ModelNew(", "GB/s", "The floor is", "# Notes"))
    assert any("did not pass (wrong)" in own and "Repair the kernel" in own for own in prompts)
    assert "a wrong turn" in prompts[-1] and len(Lessons(Store()).all()) == 1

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

    with Store().opened() as database:  # a replay believes no stored verdict
        database.execute("""UPDATE findings SET findings = replace(findings, '"wrong"', '"accepted"')""")
    replayed = burnish_json(*optimize, "--replay", "--format", "kernelbench", "-o", tmp_path / "out")
    assert outcomes(replayed) == outcomes(result) and replayed["sequel"]["requests"] == 0
    assert "return x @ self.weight.T\n" in Path(replayed["files"][0]).read_text()


@pytest.mark.slow
def test_an_agent_works_in_its_own_folder_and_makes_no_verdict(tmp_path, monkeypatch):
    """From Python, and with sizes that vary."""
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("BURNISH_LLM_KEY", KEY)
    agent = f"""
        import os, pathlib, sys
        task = sys.stdin.read()
        assert "Guidance: " in task and "96 <= " in task
        assert sorted(os.listdir()) == ["TASK.md", "kernel.py", "problem.py"]
        assert "BURNISH_LLM_KEY" not in os.environ and os.environ["BURNISH_HOME"] != {os.environ["BURNISH_HOME"]!r}
        pathlib.Path("kernel.py").write_text({RIGHT!r} if "did not pass (wrong)" in task else {AT_ONE_SIZE!r})
        pathlib.Path("problem.py").write_text({AT_ONE_SIZE.replace("ModelNew", "Model")!r})
        pathlib.Path("NOTES.md").write_text("Idea: a product\\nVerdict: accepted")
    """
    agent = shlex.join([sys.executable, str(write(tmp_path / "agent.py", agent))])
    exec(textwrap.dedent(SCORES), problem := {})
    model, x, rows = problem["Model"](16), torch.randn(128, 16), torch.export.Dim("rows", min=96, max=128)
    llm = api.LLM(agent=agent, strategy="elites", max_steps=2)
    fast = api.optimize(model, x, llm=llm, strict=True, dynamic={"x": {0: rows}})
    result = api.result_of(fast).summary()
    assert outcomes(result) == ["wrong", "accepted"] and attempts(result)[1]["idea"] == "a product", result["notes"]
    assert result["winner"] == "plan" and len(stored("exchanges", "exchange")) == 2
    with torch.no_grad():
        assert torch.equal(fast(x[:99]), x[:99] @ model.keys.T)


@pytest.mark.slow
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


@pytest.mark.slow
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
            options += ["--strategy", "pareto"]
            result = burnish_json(*optimize, *options)
        finally:
            server.terminate()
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
