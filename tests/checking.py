"""One warm checker for all the tests that a process runs, and files for it to check."""

import atexit
import dataclasses
import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from planted import PROBLEMS

from burnish.judge.foreign import sandbox
from burnish.problem.problem import Settings
from burnish.problem.python_file import FileProblem
from burnish.problem.submission import read_submission
from burnish.search.checking import Checker, Rules

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
SANDBOXED = sandbox.obstacle() is None
needs_sandbox = pytest.mark.skipif(not SANDBOXED, reason="this system has no sandbox")


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return Path(folder.name)


@functools.cache
def checker():
    with mock.patch.dict(os.environ, BURNISH_HOME=str(_folder() / "home"), PLANTED_TOKEN="planted-secret"):
        made = Checker(DEVICE)
    atexit.register(made.close)
    return made


def written(source, name="candidate.py"):
    path = Path(tempfile.mkdtemp(dir=_folder()), name)
    path.write_text(source)
    return path


@functools.cache
def problem(task, precision="default"):
    """`task` is a `Task`, or the name of a planted one."""
    task = PROBLEMS.get(task, task)
    settings = Settings(device=DEVICE, dtype=getattr(torch, task.dtype), precision=precision)
    return FileProblem(name="problem", path=written(task.source, "problem.py"), settings=settings)


def rules(**chosen):
    return dataclasses.replace(Rules(against="none", sandbox=SANDBOXED, seed=1), **chosen)


def check(task, candidate, precision="default", **chosen):
    """`candidate` is a file's text, or a path."""
    path = written(candidate) if "\n" in str(candidate) else candidate
    return checker().check(problem(task, precision), read_submission(path), rules(**chosen))


def text(finding):
    return " ".join([finding.reason, *finding.notes])
