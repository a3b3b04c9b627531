"""What only a GPU can show."""

import pytest
import torch
from commands import DENSE, burnish_json, python_without_burnish, write
from subjects import Subject

from burnish.compiler.skeletons.main_loop import ProductSchedule

pytestmark = pytest.mark.gpu


def test_from_a_file_to_a_package_that_stands_alone(tmp_path):
    problem = write(tmp_path / "dense.py", DENSE.replace("40, 24", "4099, 2050").replace("48", "3001"))
    result = burnish_json("optimize", problem, "-o", tmp_path / "fast", CXX="g++")
    assert result["winner"] == "plan" and result["regions"][0]["chosen"] == "generated kernels"
    python_without_burnish("import fast.test_package as t; t.test_matches_the_original_with_other_weights()", tmp_path)


@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.mem_get_info()[1] < 2**36, reason="needs 64 GiB")
def test_tensors_past_two_to_the_31():
    x = torch.randn(2**16 + 64, 2**15, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(2**15, 32, dtype=torch.bfloat16, device="cuda") / 181
    rows = [0, 2**16 - 1, 2**16, -1]

    def check(function, *inputs, schedule=None):
        subject = Subject(function, *inputs)
        (got,) = subject.run(subject.with_contraction(schedule) if schedule else subject.candidate())
        expected = function(inputs[0][rows].float(), *(tensor.float() for tensor in inputs[1:]))
        torch.testing.assert_close(got[rows].float(), expected, rtol=2e-2, atol=2e-2)

    check(torch.sin, x)
    check(lambda x: x.log_softmax(1), x)
    check(torch.matmul, x, w)
    check(torch.matmul, x, w, schedule=ProductSchedule(64, 32, 64, 4, 3, tma=False))
    check(torch.matmul, x[:, :32].contiguous(), w.T.contiguous())


def test_an_exchange_gives_the_same_result_every_time_on_a_busy_card():
    x = torch.randn(37, 200_003, device="cuda")
    subject = Subject(lambda x: x.softmax(1), x)
    candidate = subject.assert_right()
    assert "wait_for_all" in candidate.modules["region_0"]
    busy, other = torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream()
    expected = [subject.run(candidate, x * scale)[0] for scale in (1, 3)]
    for round_ in range(200):
        with torch.cuda.stream(other):
            torch.mm(busy[: 64 * (round_ % 20 + 1)], busy)
        assert torch.equal(subject.run(candidate, x * (1, 3)[round_ % 2])[0], expected[round_ % 2])
