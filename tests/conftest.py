"""Without a GPU, generated kernels run in Triton's interpreter. With one, the same tests run them on it."""

import collections
import importlib.util
import itertools
import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests already run on every core

import torch

GPU = torch.cuda.is_available()
TRITON = importlib.util.find_spec("triton") is not None
if TRITON and not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from burnish.runtime import interpreter

    interpreter.repair()


def is_left_to_the_full_run(item, number):
    """A sampled test runs half of its cases, by the parity of their numbers' bits, which no table's width repeats."""
    sampled = item.get_closest_marker("sampled") and "BURNISH_TEST_PROGRAMS" not in os.environ
    return item.get_closest_marker("slow") or (sampled and number.bit_count() % 2)


def pytest_collection_modifyitems(items):
    numbers = collections.defaultdict(itertools.count)
    for item in items:
        if is_left_to_the_full_run(item, next(numbers[item.function])) and not (
            GPU or "BURNISH_TEST_ALL" in os.environ
        ):
            item.add_marker(pytest.mark.skip(reason="needs BURNISH_TEST_ALL=1"))
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("triton") and not TRITON:
            item.add_marker(pytest.mark.skip(reason="needs Triton"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    os.environ["PYTEST_CURRENT_TEST"] = ""  # an environment that changes would need new zygotes for every test
