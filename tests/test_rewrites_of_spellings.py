"""Rewrites that only bring a program into a form that kernels can take."""

import pytest
import torch
from rewriting import calls, rewritten
from subjects import Subject
from torch import randn

pytestmark = pytest.mark.triton


def filled(x):
    out = torch.ones_like(x, dtype=torch.float16)
    for t in range(1, 10):
        out[:, t] += out[:, t - 1].sin() * x[:, t]
        out[:, -1:] = x[:, t : t + 1]
    out[:, 3] = 7
    return out


def test_assignments_become_a_stack():
    found = calls(rewritten(Subject(filled, randn(3, 12, 5)), "stack_assignments"))
    assert found.count("stack") == 1 and not [op for op in found if op.endswith("scatter")]


def rotated(x, turns):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[:, None]).flatten(2)


COMPLEX = {
    "rotary": lambda: (rotated, randn(5, 3, 8), randn(5, 4, dtype=torch.cfloat)),
    "power": lambda: (lambda z, w: ((z * w.conj()[None] - 2j).abs(), z.angle()), *randn(2, 6, 7, dtype=torch.cfloat)),
    "phases": lambda: (lambda a, b: 1 - (1j * a).exp() * torch.polar(b, a) + torch.complex(a, b) * b, *randn(2, 9)),
}  # fmt: skip


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_arithmetic_is_compiled_in_pairs(name):
    subject = Subject(*COMPLEX[name]())
    subject.cut(rewritten(subject, "complex_as_pairs"))
    assert set(subject.left_to_pytorch) <= {"clone"}
    subject.assert_right()


def test_an_empty_cache_is_left_out_of_a_concatenation():
    subject = Subject(lambda x: torch.cat([x.new_empty(0), x.sin()], -2).softmax(-1), randn(2, 3, 20))
    subject.cut(rewritten(subject, "drop_dead_work"))
    assert subject.left_to_pytorch == []
    subject.assert_right()
