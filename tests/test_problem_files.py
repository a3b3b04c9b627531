"""Reading problem files."""

import sys
import textwrap

import pytest
import torch
from commands import DENSE, ROOT, write

from burnish.problem.formats import task_files
from burnish.problem.problem import Settings
from burnish.problem.python_file import FileProblem


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def load(path, overrides=None, **settings):
    return FileProblem(name="p", path=path, overrides=overrides or {}, settings=Settings(**settings)).load()


def test_overrides_apply_before_the_constants_that_follow_from_them(tmp_path):
    path = write(
        tmp_path / "p.py",
        DENSE.replace(
            "scale = 2.0", "scale = 2.0; rows = rows * 2 if False else rows; width += 0; tall = 2 * rows"
        ).replace("randn(rows", "randn(tall"),
    )
    assert load(path, {"rows": "3", "width": "5"}).inputs[0].shape == (6, 5)


def test_dtype_and_mode(tmp_path):
    path = write(
        tmp_path / "p.py",
        DENSE.replace("[torch.randn(rows, width)]", "{'x': torch.randn(rows, width), 'n': torch.arange(3)}"),
    )
    instance = load(path, dtype=torch.bfloat16, eval=True)
    assert [tensor.dtype for tensor in instance.inputs] == [torch.bfloat16, torch.int64]
    assert instance.model.linear.weight.dtype == torch.bfloat16 and not instance.model.training
    assert load(path).model.training


def test_a_file_saved_on_windows(tmp_path):
    path = tmp_path / "p.py"
    path.write_bytes(b"\xef\xbb\xbf# caf\xc3\xa9" + textwrap.dedent(DENSE).replace("\n", "\r\n").encode())
    assert load(path, {"rows": "2"}).inputs[0].shape == (2, 24)


def test_the_suite_is_found_whole():
    assert len(task_files(ROOT / "workloads")) == 70
