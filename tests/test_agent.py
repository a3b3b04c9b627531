"""What a coding agent drives: the commands, and the MCP server through the real client."""

import asyncio
import json
import subprocess
import sys

import pytest
import torch
from commands import ROOT, burnish, burnish_json, command, environment, write
from scripted import RIGHT, SCORES, kernel
from subjects import DEVICE, QUICK, Subject, Then

from burnish.graph import classes
from burnish.judge.foreign import sandbox
from burnish.judge.foreign.protocol import Fitting
from burnish.problem.candidate import Candidate
from burnish.problem.draft import Draft
from burnish.problem.screening import objections
from burnish.search import carrying

needs_sandbox = pytest.mark.skipif(bool(sandbox.obstacle()), reason="needs the sandbox")
WITHOUT_EXTRAS = """import sys
sys.modules.update(dict.fromkeys(["pydantic_ai", "mcp", "openai", "anthropic", "genai_prices", "cuda"]))
from burnish.cli import main
main()"""


def without_extras(*arguments):
    line = [sys.executable, "-c", WITHOUT_EXTRAS, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=environment())


@needs_sandbox
def test_the_commands_which_need_no_extra(tmp_path):
    problem = [write(tmp_path / "scores.py", SCORES), "--device", "cpu"]
    fetched = without_extras("agent", "fetch", *problem, "-o", tmp_path / "work")
    assert fetched.returncode == 0, fetched.stderr
    (folder,) = (tmp_path / "work").iterdir()
    assert folder.name in fetched.stdout and "burnish agent submit" in (folder / "TASK.md").read_text()
    text = (folder / "kernel.py").read_text()
    wrong = write(tmp_path / "wrong.py", text.replace("[-1])", "[-1]) + 1"))
    lines = [line for line in text.splitlines() if " = aten." not in line] + ["# Idea: one product"]
    right = folder / "kernel.py"
    right.write_text("\ufeff" + "\r\n".join(lines).replace("return (sum,)", "return x @ weight.T"), "utf-8")
    done = without_extras("agent", "submit", *problem, wrong, right, "--json")
    assert done.returncode == 1, done.stderr
    result = json.loads(done.stdout)
    assert [(own["outcome"], own["idea"]) for own in result["attempts"]] == [("wrong", ""), ("accepted", "one product")]


def test_a_missing_extra_is_named(tmp_path):
    assert "pip install '.[mcp]'" in without_extras("mcp").stderr
    options = ["--llm", "m", "--llm-url", "http://127.0.0.1/v1"]
    done = without_extras("optimize", write(tmp_path / "scores.py", SCORES), *options)
    assert done.returncode == 2 and "pip install '.[llm]'" in done.stderr


@needs_sandbox
def test_the_real_mcp_client(tmp_path):
    mcp = pytest.importorskip("mcp")
    problem = {"problem": str(write(tmp_path / "scores.py", "    print('noise')\n" + SCORES))}
    problem["options"] = {"device": "cpu"}

    async def session(client):
        async def call(tool, **arguments):
            answer = await client.call_tool(tool, arguments)
            while not answer.is_error and answer.structured_content.get("status") == "running":
                answer = await client.call_tool("job", {"number": answer.structured_content["job"]})
            return answer.content[0].text if answer.is_error else answer.structured_content

        tools = {tool.name for tool in (await client.list_tools()).tools}
        assert tools == {"profile", "fetch", "submit", "history", "lessons", "export", "job"}
        started = (await client.call_tool("profile", problem | {"seconds": 0})).structured_content
        assert started["status"] == "running"
        region = (await call("job", number=started["job"]))["regions"][0]["region"]
        assert "It has: " + region in await call("fetch", **problem, region="nowhere")
        assert "Which region" in await call("submit", **problem, source=RIGHT)
        assert "cannot be an author" in await call("submit", **problem, source=RIGHT, region=region, author="compiler")
        assert "no job 99" in await call("job", number=99)

        header = (await call("fetch", **problem, region=region))["files"]["kernel.py"].splitlines(True)[0]
        for source, outcome in (kernel("return x"), "wrong"), (RIGHT, "accepted"):
            (attempt,) = (await call("submit", **problem, source=header + source, idea="a product"))["attempts"]
            assert attempt["outcome"] == outcome
        files = (await call("fetch", **problem, region=region))["files"]
        assert files["kernel.py"].endswith(RIGHT) and "- a product (gained " in files["TASK.md"]
        history = (await call("history", **problem))["attempts"]
        assert [own["outcome"] for own in history] == ["accepted", "wrong", "accepted"]
        assert [own["technique"] for own in (await call("lessons"))["lessons"]] == ["a product"]
        assert "did not write" in await call("export", **problem, folder=str(tmp_path))
        assert (await call("export", **problem, folder=str(tmp_path / "fast")))["sequel"]["authors"]

    async def connected():
        program, *arguments = command("mcp")
        async with mcp.Client(mcp.StdioServerParameters(command=program, args=arguments, env=environment())) as client:
            await session(client)

    asyncio.run(connected())
    assert (tmp_path / "fast/plan.py").is_file()


@pytest.mark.triton
@pytest.mark.parametrize("whole", [False, True])
def test_generated_kernels_go_out_as_a_model_and_come_back_into_a_plan(whole):
    layers = torch.nn.Sequential(torch.nn.Linear(24, 32), torch.nn.LayerNorm(32))
    subject = Subject(Then(layers, lambda x: torch.special.i0e(x).softmax(-1)), torch.randn(20, 24))
    chosen = {key: own.compile(next(own.starts())).candidate for key, own in subject.compilers.items()}
    layout = carrying.as_one_region(subject.graph) if whole else subject.layout
    carried = {}
    for graph in (region.graph for region in layout.regions):
        own, graph, place = (subject.first(), subject.graph, graph) if whole else (chosen[graph.digest], graph, graph)
        text = classes.presented(own, graph, "*args, **kwargs" if whole else None)
        assert "@triton.jit" in text and not objections(Draft.of(text))
        fitting = Fitting(kind="class", paths={key: name for name, key in graph.weights.items()})
        signature = carrying.Signature.of_region(graph)
        carried[place.digest] = carrying.carried(Draft.of(text), signature, fitting, "model-written, by coding: x")
    assert len(chosen) > 1
    subject.assert_right(carrying.plan_of(layout, carried, ()))


@pytest.mark.triton
@pytest.mark.parametrize(
    ("workload", "sizes"),
    [("ops/monarch_linear.py", {"tokens": 128}), ("spellings/message_passing.py", {"nodes": 41, "edges": 300})],
)
def test_the_triton_examples_are_right(workload, sizes, monkeypatch):
    exec((ROOT / "workloads" / workload).read_text(), problem := {})
    problem |= sizes
    example = Candidate(
        name="", source=(ROOT / "examples/model_written" / workload.partition("/")[2]).read_text()
    ).load()
    for name, size in sizes.items():
        monkeypatch.setattr(example, name.upper(), size, raising=False)
    subject = Subject(problem["Model"](), *problem["get_inputs"]())

    def runner(tensors):
        new = example.ModelNew().to(DEVICE)
        new.load_state_dict(tensors)
        getattr(new, "prepare", list)()
        return lambda inputs: [new(*inputs)]

    with torch.no_grad():
        verdict = subject.case.check(runner, QUICK)
    assert verdict.accepted, verdict.reason


@needs_sandbox
@pytest.mark.gpu
def test_cuda_is_carried_into_a_package(tmp_path):
    files = ROOT / "workloads/ops/nbody.py", ROOT / "examples/model_written/nbody.cu"
    result = burnish_json("agent", "submit", *files, "--budget", "10s", "-o", tmp_path / "fast")
    assert result["attempts"][0]["outcome"] == "accepted" and result["sequel"]["authors"]
    assert burnish("check", files[0], tmp_path / "fast", "--against", "none").returncode == 0
