"""The contraction skeleton, against eager."""

import ast
import dataclasses
import math
import re

import pytest
import torch
import torch.nn.functional as F
from subjects import CARD, SPECIAL, Subject, launches
from torch import nn, randn

from burnish.compiler.compile import Choice
from burnish.compiler.form import Form
from burnish.compiler.skeletons.main_loop import ProductSchedule
from burnish.judge.draws import TRIALS

pytestmark = pytest.mark.triton

BASE = ProductSchedule(64, 64, 32, 4, 2)
SPLIT = dataclasses.replace(BASE, scheme="split")


class Dense(nn.Module):
    def __init__(self, epilogue, inputs=72, outputs=160, dtype=torch.bfloat16):
        super().__init__()
        self.linear, self.epilogue = nn.Linear(inputs, outputs, dtype=dtype), epilogue

    def forward(self, x):
        return self.epilogue(self.linear(x))


def nearest(x, c):
    return tuple(((x * x).sum(1, keepdim=True) - 2 * x @ c.T + (c * c).sum(1)).min(1))


EPILOGUES = {
    "gelu": (lambda y: F.gelu(y) * 2, 1),
    "group_norm": (lambda y: F.group_norm(y, 10).relu(), 1),
    "max_pool": (lambda y: F.max_pool1d(y[:, None], 4)[:, 0], 1),
    "row sum": (lambda y: y.sigmoid().sum(1), 2),
    "column max": (lambda y: y.amax(0), 2),
    "total": (lambda y: y.square().mean(), 2),
    "logsumexp": (lambda y: y.logsumexp(1).tanh(), 2),
    "variance": (lambda y: y.std(1), 2),
    "pool, then sum": (lambda y: F.max_pool1d(y[:, None], 2).sum(2), 2),
    "softmax": (lambda y: y.softmax(1), 2),
    "batch statistics": (lambda y: F.batch_norm(y, None, None, training=True), 2),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_join_the_kernel(name):
    epilogue, count = EPILOGUES[name]
    subject = Subject(Dense(epilogue), randn(100, 72).bfloat16())
    candidate = subject.assert_right(subject.with_contraction(BASE), SPECIAL)
    assert len(launches(candidate)) == count
    if name not in ("gelu", "group_norm", "softmax", "batch statistics"):
        assert "(100, 160)" not in candidate.modules["region_0"], "the full product is stored"


VARIANTS = [
    {"tma": False, "pack": False},
    {"swap": True},
    {"splits": 2, "k": 16},
    {"persistent": True, "tma_store": True},
    {"sweep": 3},
    {"sweep": 2, "lanes": True},
    {"n": 256, "warps": 8},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.sampled
def test_every_form_of_the_loop(variant, dtype):
    split = dtype == torch.float32 and "persistent" not in variant
    subject = Subject(Dense(lambda y: (y.relu(), y.logsumexp(1), y.amax(0)), 75, dtype=dtype), randn(100, 75).to(dtype))
    subject.assert_right(subject.with_contraction(dataclasses.replace(SPLIT if split else BASE, **variant)), SPECIAL)


PRODUCTS = {
    "batched": lambda: (torch.matmul, randn(2, 3, 40, 24), randn(2, 3, 24, 56)),
    "broadcast": lambda: (torch.matmul, randn(3, 40, 24), randn(24, 50)),
    "transposed": lambda: (lambda a, b: a.T @ b.T, randn(40, 48), randn(33, 40)),
    "sliced": lambda: (lambda a, b: a[8:, 8:40] @ b[::2], randn(48, 48), randn(64, 35)),
    "einsum": lambda: (lambda a, b: torch.einsum("bikh,bjkh->bijh", a, b), randn(2, 20, 18, 3), randn(2, 21, 18, 3)),
    "written out": lambda: (lambda a, b: (a[:, None] * b[None]).sum(-1), randn(40, 30), randn(50, 30)),
    "prologue": lambda: (lambda a, b: F.layer_norm(a, [40]).relu() @ (b * 2), randn(50, 40), randn(40, 45)),
    "few tokens": lambda: (lambda a, b: F.linear(a, b), randn(3, 600), randn(130, 600)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.sampled
def test_spellings_of_a_product(name, dtype):
    function, *inputs = PRODUCTS[name]()
    subject = Subject(function, *(tensor.to(dtype) for tensor in inputs))
    assert "tl.dot" in subject.assert_right().modules["region_0"]
    subject.assert_right(subject.with_contraction(SPLIT if dtype == torch.float32 else BASE))


def test_the_library_keeps_the_product_and_we_take_the_rest():
    subject = Subject(Dense(lambda y: y.softmax(1)), randn(2, 50, 72).bfloat16())
    candidate = subject.assert_right(subject.candidate(Choice(Form(library=True))))
    assert "aten.linear" in candidate.modules["region_0"] and len(launches(candidate)) == 1


@pytest.mark.parametrize("variant", [{}, {"sweep": 3, "lanes": True, "registers": True}, {"sweep": 2}], ids=str)
def test_nearest_centroid(variant):
    subject = Subject(nearest, randn(130, 64), randn(150, 64))
    candidate = subject.assert_right(subject.with_contraction(dataclasses.replace(SPLIT, **variant)), TRIALS)
    assert "(130, 150)" not in candidate.modules["region_0"]


def test_cross_entropy_never_stores_the_logits():
    labels = torch.randint(200, (70,))
    labels[::7] = -100
    subject = Subject(
        lambda h, w, y: F.cross_entropy(F.linear(h, w).float(), y, reduction="none"),
        *(randn(70, 32).bfloat16(), randn(200, 32).bfloat16() / 4, labels),
    )
    assert "(70, 200)" not in subject.assert_right(subject.with_contraction(BASE)).modules["region_0"]


def token_losses(logits, labels):
    return logits.logsumexp(-1) - logits.gather(-1, labels[..., None])[..., 0]


NEVER_STORED = {
    "cdist": lambda h, w, y: tuple(torch.cdist(h.flatten(0, 1), w).min(1)),
    "cosine": lambda h, w, y: (F.normalize(h, dim=-1) @ F.normalize(w, dim=-1).T).argmax(-1),
    "nearest of each column": lambda h, w, y: torch.einsum("btd,vd->vbt", h, w).flatten(1).amax(1),
    "gather": lambda h, w, y: token_losses(h @ w.T, y),
    "log_softmax": lambda h, w, y: -(h @ w.T / 0.7).log_softmax(-1).gather(2, y[..., None]).mean(),
    "soft cap": lambda h, w, y: F.cross_entropy((30 * torch.tanh(F.linear(h, w) / 30)).flatten(0, 1), y.flatten()),
    "classes second": lambda h, w, y: F.cross_entropy(F.linear(h, w).transpose(1, 2), y, reduction="none"),
}


@pytest.mark.parametrize("name", NEVER_STORED)
def test_other_spellings_never_store_the_product(name):
    subject = Subject(NEVER_STORED[name], randn(3, 23, 41), randn(203, 41) / 6, torch.randint(203, (3, 23)))
    assert subject.left_to_pytorch == []
    text = subject.assert_right(subject.with_contraction(SPLIT)).modules["region_0"]
    allocations = re.findall(r"torch.empty(?:_strided)?\(\s*(\(.*?\))", text)
    assert max(math.prod(ast.literal_eval(shape)) for shape in allocations) < 66 * 203


def wide_range():
    return randn(70, 64) * 10.0 ** torch.randint(-15, 15, (70, 64))


def with_infinities():
    x = randn(70, 64)
    x[3, 5], x[40, 0], x[41, 1], x[69, 63] = torch.inf, -torch.inf, torch.nan, 3e38
    return x


HARD = {
    "wide rows": lambda: (wide_range(), torch.eye(64)),
    "wide columns": lambda: (torch.eye(64), wide_range().T),
    "inverse scales": lambda: (randn(70, 64) * (s := 10.0 ** torch.linspace(-12, 12, 64)), randn(64, 90) / s[:, None]),
    "infinities": lambda: (with_infinities(), randn(64, 90).clamp(-1, 1)),
    "infinity times zero": lambda: (with_infinities(), torch.zeros(64, 90)),
    "tiny and huge": lambda: (randn(70, 64) * 1e-30, randn(64, 90) * 1e30),
    "tiny": lambda: (randn(70, 64) * 1e-17, randn(64, 90) * 1e-17),
    "positive": lambda: (torch.rand(70, 2048), torch.rand(2048, 90)),
}


@pytest.mark.parametrize("sweep", [1, 2])
@pytest.mark.parametrize("name", HARD)
@pytest.mark.sampled
def test_split_product_is_as_good_as_fp32_in_every_element(name, sweep):
    a, b = HARD[name]()
    subject = Subject(torch.matmul, a, b)
    schedule = dataclasses.replace(SPLIT, n=32, sweep=sweep if a.shape[1] == 64 else 1)
    (got,) = subject.run(subject.with_contraction(schedule))
    got, exact, size = got.cpu().double(), a.double() @ b.double(), a.double().abs() @ b.double().abs()
    finite = exact.isfinite()
    torch.testing.assert_close(got[~finite], exact[~finite], equal_nan=True)
    assert ((got - exact).abs()[finite] <= 2**-20 * size[finite]).all()


def test_ordinary_values_do_not_take_the_slow_path():
    a, b = randn(70, 64), randn(64, 90)
    a[5], a[6, 3], b[:, 7] = 0, 1e-12, 0
    subject = Subject(torch.matmul, a, b)
    candidate = subject.with_contraction(SPLIT)
    poisoned = candidate.modules["region_0"].replace("exact + subtotal", 'exact * float("nan")')
    assert poisoned != candidate.modules["region_0"]
    (got,) = subject.run(type(candidate)(name="poisoned", source=candidate.source, modules={"region_0": poisoned}))
    assert got.isfinite().all()


def test_a_card_without_tma_gets_pointer_loads():
    card = dataclasses.replace(CARD, capability=(8, 0))
    subject = Subject(Dense(torch.relu, dtype=torch.float32), randn(100, 72), card=card)
    assert "TensorDescriptor" not in subject.assert_right(subject.with_contraction(SPLIT)).modules["region_0"]


def test_a_contrastive_loss_never_stores_its_logits():
    def loss(a, b):
        logits, own = a @ b.T, torch.arange(len(a), device=a.device)
        return F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own), (a * torch.eye(*a.shape, device=a.device))

    subject = Subject(loss, *randn(2, 130, 16).half())
    assert subject.left_to_pytorch == []
    assert all("(130, 130)" not in text.partition("def run")[2] for text in subject.assert_right().modules.values())
