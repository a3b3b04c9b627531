"""The store's formats, and its lessons."""

import contextlib
import json
import shutil
import sqlite3

import pytest
from commands import ROOT
from typer.testing import CliRunner

from burnish import BurnishError
from burnish.cli import app
from burnish.search.result import Result
from burnish.store.journal import Exchange, Journal
from burnish.store.lessons import Lessons
from burnish.store.store import FORMAT, Store


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return {
            name: database.execute(f"SELECT * FROM {name}").fetchall()
            for name in ("runs", "candidates", "verdicts", "facts")
        }


def test_a_store_of_format_1_opens_whole(tmp_path):
    before = rows(shutil.copy(ROOT / "tests/stored/format-1.sqlite", tmp_path / "store.sqlite"))
    store = Store(tmp_path)
    assert rows(store.path) == before and all(before.values())
    assert Result.model_validate_json(store.run("rmsnorm")).problem == "rmsnorm"
    assert store.verdict("a region", store.candidate(before["candidates"][0][0])).accepted
    Journal(store).save_exchange("a task", exchange := Exchange(author="a model", prompt="?", reply="!"))
    assert Journal(Store(tmp_path)).exchanges("a task") == [exchange] and Lessons(store).all() == []
    with store.opened() as database:
        assert database.execute("PRAGMA user_version").fetchone() == (FORMAT,)


def lessons(*arguments):
    return CliRunner().invoke(app, ["lessons", *arguments], catch_exceptions=False).stdout


def test_users_list_and_edit_lessons():
    assert "no lessons" in lessons()
    lessons("add", "[bold]split K", "--kind", "product", "--bottleneck", "memory", "--gain", "1.4")
    lessons("add", "another")
    lessons("edit", "1", "--gain", "1.5")
    lessons("remove", "2")
    assert "[bold]split K" in lessons() and "1.50x" in lessons()
    assert [(own["id"], own["kinds"], own["gain"]) for own in json.loads(lessons("--json"))] == [(1, ["product"], 1.5)]
    for arguments, message in [
        (["remove", "2"], "no lesson 2"),
        (["remove", "9" * 30], "no lesson"),
        (["add", "x", "--kind", "gemm"], "Choose from: product"),
        (["edit", "1", "--bottleneck", "luck"], "bottleneck"),
        (["edit", "1", "--gain", "nan"], "gain"),
    ]:
        with pytest.raises(BurnishError, match=message):
            lessons(*arguments)


def test_lessons_are_retrieved_by_kind_bottleneck_and_device():
    kept = Lessons(Store())
    kept.add(technique="other bottleneck", kinds=["product"], bottleneck="compute", gain=9)
    for gain in (1.1, 1.2):
        kept.add(technique="fits", kinds=["product"], bottleneck="memory", gain=gain, on_gpu=True)
    kept.add(technique="other kind", kinds=["scan"], bottleneck="memory")
    kept.add(technique="for a CPU", kinds=["product"], on_gpu=False)
    found = kept.relevant(["product"], "memory", on_gpu=True)
    assert [(own.technique, own.gain) for own in found] == [("fits", 1.2), ("other bottleneck", 9)]
