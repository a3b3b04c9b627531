"""Tiles that a mask makes zero are skipped."""

import re

import pytest
import torch
from subjects import DEVICE, Subject
from torch import randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from burnish.compiler.form import Form
from burnish.compiler.skeletons.main_loop import ProductSchedule
from burnish.compiler.skeletons.stream import StreamSchedule
from burnish.judge.draws import TRIALS

pytestmark = pytest.mark.triton


def distance(x):
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return rows[:, None] - columns


MASKED = {
    "lower result": lambda a, b: torch.tril(a @ b),
    "upper result, scaled": lambda a, b: (a @ b * 2).triu(5).sum(1),
    "lower factor": lambda a, b: a.tril() @ b,
    "both factors": lambda a, b: a.triu(-3) @ b.triu(),
    "band": lambda a, b: a.masked_fill(distance(a).abs() > 9, 0) @ b,
    "band as a product": lambda a, b: (a * ((distance(a) >= 0) & (distance(a) < 20))) @ b,
    "mask of ones": lambda a, b: torch.where(torch.ones_like(b).tril().bool(), a @ b, -1.0),
}


@pytest.mark.parametrize("scheme", ["native", "split"])
@pytest.mark.parametrize("name", MASKED)
@pytest.mark.sampled
def test_masked_tiles_are_skipped(name, scheme):
    dtype = torch.float32 if scheme == "split" else torch.bfloat16
    subject = Subject(MASKED[name], randn(2, 100, 100).to(dtype), randn(2, 100, 100).to(dtype))
    schedule = ProductSchedule(32, 32, 16 if scheme == "split" else 32, 2, 2, scheme, splits=1 + (name == "band"))
    candidate = subject.assert_right(subject.with_contraction(schedule), [*TRIALS[:2], TRIALS[-1]])
    assert re.search(r"first_k\w* = tl.maximum", candidate.modules["region_0"])


def test_skipped_tiles_are_never_read():
    subject = Subject(lambda a, b: a.tril() @ b, randn(96, 96).half(), randn(96, 40).half())
    poisoned = torch.cat([randn(64, 40), torch.full((32, 40), torch.nan)]).half()
    (result,) = subject.run(subject.with_contraction(ProductSchedule(32, 32, 32, 2, 2)), subject.inputs[0], poisoned)
    assert result.isnan().any(1).tolist() == [False] * 64 + [True] * 32 and result.device == torch.device(DEVICE)


def test_a_mask_that_differs_from_row_to_row_and_comes_from_data_skips_nothing():
    subject = Subject(lambda a, b, keep: (a * keep) @ b, randn(64, 64), randn(64, 64), randn(64, 64) > 0)
    assert "first_k" not in subject.assert_right().modules["region_0"]


@pytest.mark.parametrize("length", [64, 77])
def test_attention_never_reads_the_padding_on_either_side(length):
    def attend(q, v, keep):
        return torch.nn.functional.scaled_dot_product_attention(q, q, v, keep[:, None, None])

    place = torch.arange(length)
    keep = torch.stack([place < 20, place >= 40, place < 0, place % 9 == 3])
    subject = Subject(attend, randn(4, 2, length, 16).half(), randn(4, 2, length, 16).half(), keep)
    candidate = subject.tuned(lambda key, menu: StreamSchedule(32, 16, 4, 2, whole=16), Form(streams=True))
    with sdpa_kernel(SDPBackend.MATH):  # not every fused kernel gives zeros for a row that is all padding
        subject.assert_right(candidate, [*TRIALS[:2], TRIALS[-1]])
    q, v, _ = subject.inputs
    v[0, :, 32:], v[1, :, :32] = torch.nan, torch.nan
    assert subject.run(candidate, q, v, keep)[0].isfinite().all()
