"""Kernels as text: replies, duplicates, screening, knobs and patches."""

import subprocess

import pytest
from commands import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import RIGHT, edit, kernel, reply

from burnish.agent.replies import Unusable, draft_in, remarks_in
from burnish.problem.draft import LARGEST, Draft, OwnKernel, difference
from burnish.problem.screening import objections
from burnish.search.knobs import knobs_of, neighbours

SHOWN = Draft.of(kernel("return (x[:, None] * self.weight).sum(-1)"))
CUDA = "__global__ void k(float* x) {}\n"
LAUNCH = 'returns = ["x"]\n[[launch]]\nkernel = "k"\ngrid = [1]\nblock = [1]\narguments = ["x"]\n'
EXAMPLES = ROOT / "examples/model_written"
seeded = settings(max_examples=60, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    "text",
    [
        reply(RIGHT),
        reply(RIGHT).replace("\n", "\r\n"),
        f"```\n{RIGHT}```",
        f"~~~py\n{RIGHT}~~~\nUse it so:\n```python\nModelNew()(x)\n```",
        f"<think>\n```python\n{kernel('return 0')}```\n</think>\n{reply(RIGHT)}",
        "1. The file:\n" + "".join(f"   {line}\n" for line in f"```python\n{RIGHT}```".splitlines()),
        edit("(x[:, None] * self.weight).sum(-1)", "x @ self.weight.T"),
        "```diff\n"
        + edit("        return (x[:, None] * self.weight).sum(-1)  ", "        return x @ self.weight.T")
        + "```",
    ],
)
def test_replies_as_models_write_them(text):
    assert draft_in(text, SHOWN) == Draft.of(RIGHT)


@pytest.mark.parametrize(
    ("text", "flaw"),
    [
        ("I would fuse the two.", "neither"),
        (reply(RIGHT)[:-20], "neither"),
        ("```python\nx = 1\n```", "defines ModelNew"),
        (edit("import torch", "import math") + edit("self.weight)", "0)")[:-20], "neither"),
        (edit("nowhere", "x"), "does not occur"),
        (edit("torch", "x"), "occurs 4 times"),
        (f"```cuda\n{CUDA}```", "launch description"),
        ("x" * (LARGEST + 1), "too long"),
    ],
    ids=range(8),
)
def test_a_malformed_reply_is_told_why(text, flaw):
    with pytest.raises(Unusable, match=flaw):
        draft_in(text, SHOWN)


def test_a_reply_may_change_the_language_unless_the_kernel_is_the_users():
    text = f"```cuda\n{CUDA}```\n```toml\n{LAUNCH}```"
    cuda = draft_in(text, SHOWN)
    assert cuda.submission().launches.launch[0].kernel == "k"
    assert draft_in(edit("grid = [1]", "grid = [2]"), cuda).submission().launches.launch[0].grid == [2]
    with pytest.raises(Unusable, match="must stay"):
        draft_in(text, SHOWN, keeps_form=True)


@seeded
@given(st.lists(st.sampled_from([*reply(RIGHT).splitlines(), *edit("", "\\1").splitlines(), "```", "\0", "\x1b[2J"])))
def test_any_jumble_gives_a_draft_or_a_reason(lines):
    text = "\n".join(lines)
    assert "\x1b" not in str(remarks_in("Idea: " + text)["idea"])
    try:
        assert draft_in(text, SHOWN).fingerprint
    except Unusable as flaw:
        assert str(flaw)


@pytest.mark.parametrize(
    "unit", ["```python\n", "<<<<<<< SEARCH\n=======\n", " ", "Idea" + " " * 500, "`"], ids=range(5)
)
def test_a_model_that_repeats_itself_for_a_megabyte(unit):
    text = unit * (LARGEST // len(unit))
    assert not remarks_in(text)["idea"]
    with pytest.raises(Unusable):
        draft_in(text, SHOWN)


def test_labels_in_markdown():
    found = remarks_in("**Diagnosis:** slow\n## Idea:\nfuse\n- Next: tile\n- Next: split\n```python\n# Idea: no\n```")
    assert (found["diagnosis"], found["idea"], found["next_ideas"]) == ("slow", "fuse", ["tile", "split"])


def test_duplicates_differ_only_in_comments_and_layout():
    assert Draft.of(f'"""New!"""\n{RIGHT}  # really').fingerprint == Draft.of(RIGHT).fingerprint != SHOWN.fingerprint
    one, same, other = (
        Draft(files={"k.cu": text}, main="k.cu") for text in (CUDA, f"// new\n{CUDA}\n", CUDA.replace("float", "int"))
    )
    assert one.fingerprint == same.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    "line",
    ["import os", "from torch import hub", "open('x')", "torch.save(1, 'x')", "torch.mm = None", "x.__class__", "eval"],
)
def test_code_that_does_more_than_compute_is_screened(line):
    assert objections(Draft.of(f"{RIGHT}\n{line}\n")) and not objections(Draft.of(RIGHT))


@pytest.mark.parametrize(
    "name", ["monarch_linear.py", "message_passing.py", "nbody.cu", "transpose/after/transpose.cu"]
)
def test_the_examples_pass_the_screen_and_have_knobs(name):
    draft = Draft.read(EXAMPLES / name)
    assert not objections(draft) and "odel-written" in draft.text
    found = [own.fingerprint for _, own in neighbours(draft)]
    assert len({draft.fingerprint, *found}) == len(found) + 1 > 2


def test_only_declared_knobs_change():
    draft = Draft.of("é, A, BLOCK = 'é', 4, 8\nKNOBS = {'A': [2, 4, 64]}\n")
    assert [own.text.splitlines()[0] for _, own in neighbours(draft)] == [f"é, A, BLOCK = 'é', {n}, 8" for n in (2, 64)]


def test_a_triton_tile_is_a_knob_only_if_the_grid_follows_it():
    fixed, follows = (f"import triton\nk[{grid}](x, BLOCK=64)\n" for grid in ("(8,)", "lambda m: (n // m['BLOCK'],)"))
    assert list(knobs_of(Draft.of(fixed))) == ["k.num_warps"]
    assert list(knobs_of(Draft.of(follows))) == ["k.BLOCK", "k.num_warps"]
    assert "(x, BLOCK=64, num_warps=8)" in next(neighbours(Draft.of(fixed)))[1].text


def test_a_launch_follows_the_constants_of_its_cuda_file():
    changed, draft = next(neighbours(Draft.read(EXAMPLES / "transpose/after/transpose.cu")))
    assert changed == {"TILE": 64} and draft.submission().launches.buffers["TILE"] == "64"
    files = {"k.cu": f"#define THREADS 128\n{CUDA}", "k.toml": LAUNCH.replace("block = [1]", "block = [128]")}
    _, draft = next(neighbours(Draft(files=files, main="k.cu")))
    assert "THREADS 256" in draft.text and "block = [256]" in draft.text


lines = st.lists(st.sampled_from(["a = 1", "b = 'é'", "", "c = 3  ", "# \f"]), min_size=1, max_size=8).filter(any)


@seeded
@given(lines, lines, st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]), st.booleans())
def test_a_patch_applies_to_the_file_as_it_is_saved(tmp_path_factory, old, new, ending, mark, ends):
    path = tmp_path_factory.mktemp("patch") / "mine.py"
    path.write_bytes((mark + ending.join(old) + ending * ends).encode())
    own = OwnKernel.read(path, "cpu")
    wanted = own.draft.changed({"mine.py": "\n".join(new) + "\n"})
    if patch := difference(own.draft, wanted, own.saved):
        subprocess.run(["patch", "--binary", "-p1", "-s", "-d", path.parent], input=patch.encode(), check=True)
    assert Draft.read(path) == wanted and path.read_bytes().startswith(mark.encode())
