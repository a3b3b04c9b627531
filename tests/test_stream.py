"""The stream skeleton, against eager."""

import math
import os
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from subjects import SPECIAL, Subject, launches
from torch import nn, randn

from burnish.compiler.compile import Form
from burnish.compiler.skeletons.stream import StreamSchedule
from burnish.graph import rewrites

pytestmark = pytest.mark.triton
BASE = StreamSchedule(64, 32, 4, 2, whole=64)


def streamed(subject, schedule=BASE):
    return subject.tuned(lambda key, menu: schedule if "stream" in key else menu.chosen, Form(streams=True))


def distance(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)


def windowed(q, k, v):
    k, v = (t.repeat_interleave(2, dim=1) for t in (k, v))
    scores = 5 * torch.tanh(q @ k.mT / 20)
    hidden = (distance(q, k) < 0) | (distance(q, k) >= 40)
    return scores.masked_fill(hidden, -math.inf).float().softmax(-1).to(q.dtype) @ v


def by_hand(q, k, v):
    scores = torch.einsum("bhid,bgjd->bhij", q, k[:, :1]) / 5 - distance(q, k).abs() / 9
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return ((weights / weights.sum(-1, keepdim=True)).to(v.dtype) @ v[:, :1]).transpose(1, 2).flatten(2)


ATTENTION = {
    "window, soft cap and groups": (windowed, True),
    "softmax by hand, with slopes": (by_hand, False),
    "library, causal": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), True),
    "library, with rows all masked": (
        lambda q, k, v: F.scaled_dot_product_attention(q[:, :2], k, v, distance(q, k) > 3),
        True,
    ),
    "no softmax, gated": (lambda q, k, v: ((q[:, 2:] @ k.mT).relu().tril() @ v) * q[:, :2, :, :1].sigmoid(), True),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.sampled
def test_attention_never_stores_its_scores(name, dtype):
    function, skips = ATTENTION[name]
    subject = Subject(function, *(randn(1, h, 131, d).to(dtype) for h, d in ((4, 24), (2, 24), (2, 40))))
    candidate = subject.assert_right(streamed(subject), SPECIAL)
    text = candidate.modules["region_0"]
    assert "131, 131)" not in text and text.partition("_repair(")[0].count("for start") == 1
    assert dtype == torch.float32 or len(launches(candidate)) == 1
    assert ("for start in range(first, end" in text) == skips


def paged(q, keys, values, table, lengths):
    k, v = (pages[table].flatten(1, 2) for pages in (keys, values))
    scores = torch.einsum("bkgd,btkd->bkgt", q, k).float() / 4
    past_end = torch.arange(k.shape[1], device=q.device) >= lengths[:, None]
    weights = scores.masked_fill(past_end[:, None, None], -math.inf).softmax(-1)
    return torch.einsum("bkgt,btkd->bkgd", weights.to(q.dtype), v).flatten(1, 2)


@pytest.mark.parametrize("parts", [1, 3])
def test_decoding_over_a_paged_cache(parts):
    cache = [randn(20, 16, 2, 32).half() for _ in range(2)]
    subject = Subject(paged, randn(2, 2, 3, 32).half(), *cache, torch.randperm(20).view(2, 10), torch.tensor([150, 37]))
    text = subject.assert_right(streamed(subject, StreamSchedule(16, 16, 2, 2, 64, parts))).modules["region_0"]
    assert "(2, 160, 2, 32)" not in text and "in range(first" in text


@pytest.mark.parametrize(("parts", "width"), [(1, 48), (3, 16), (17, 16)])
@pytest.mark.sampled
def test_each_rows_statistics_come_with_its_attention(parts, width):
    def attention(q, k, v):
        scores = (q @ k.mT).float() / 4
        return (scores.softmax(-1).half() @ v).tanh(), scores.logsumexp(-1).T

    subject = Subject(attention, randn(2, 9, width).half(), *randn(2, 2, 272, width).half())
    candidate = subject.assert_right(streamed(subject, StreamSchedule(16, 16, 2, 2, 64, parts, pieces=True)), SPECIAL)
    assert "9, 272)" not in candidate.modules["region_0"].partition("def run")[2]
    assert parts > 1 or len(launches(candidate)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("use", ["normalises", "scales the result", "entropy", "best few"])
def test_what_else_follows_from_the_scores(use):
    def attention(q, k, v):
        scores = q @ k.mT
        total, weights = scores.logsumexp(-1, keepdim=True), scores.softmax(-1)
        return {
            "normalises": lambda: ((scores - total).exp() @ v, total),
            "scales the result": lambda: (weights @ v * total, total),
            "entropy": lambda: (weights @ v, (weights * (total - scores)).sum(-1)),
            "best few": lambda: scores.masked_fill(scores < scores.topk(3)[0][..., -1:], -math.inf).softmax(-1) @ v,
        }[use]()

    subject = Subject(attention, randn(2, 20, 16), *randn(2, 2, 100, 16))
    assert "through 2 dots" in subject.assert_right(streamed(subject)).modules["region_0"]


def test_latent_heads_load_their_cache_once():
    def latent(q, q_rope, cache, rope):
        return ((q @ cache.mT + q_rope @ rope.mT) / 9).softmax(-1) @ cache

    subject = Subject(latent, *(randn(2, n, d).bfloat16() for n in (5, 200) for d in (48, 16)))
    candidate = subject.assert_right(streamed(subject, StreamSchedule(16, 16, 2, 2, 64, 13)))
    text = candidate.modules["region_0"]
    assert len(launches(candidate)) == 2
    assert text.count("tl.dot(") == 3 and text.count("tl.load(x_1_ptr") == 1


class Block(nn.Module):
    def __init__(self, forward, *sizes):
        super().__init__()
        self.layers, self.run = nn.ModuleList(nn.Linear(*size) for size in sizes), forward
        self.norm = nn.LayerNorm(sizes[0][0])

    def forward(self, x):
        return self.run(x, self.norm, *self.layers)


CHAINS = {
    "norm and wide hidden layer": lambda: Block(lambda x, n, a, b: x + b(F.gelu(a(n(x)))), (24, 150), (150, 24)),
    "narrow layers": lambda: Block(lambda x, n, a, b, c: c(b(a(x).tanh()).tanh()), (24, 40), (40, 40), (40, 3)),
    "gated siblings": lambda: Block(lambda x, n, a, b: (lambda z: F.silu(a(z)) * b(z))(n(x)), (24, 150), (24, 150)),
    "halves": lambda: Block(lambda x, n, a, b: b(F.glu(a(x))).log_softmax(-1), (24, 300), (150, 20)),
    "low rank": lambda: Block(lambda x, n, a, b: b(a(x.repeat(1, 1, 7)).relu()), (168, 12), (12, 150)),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.sampled
def test_a_chain_of_thin_layers_is_one_kernel(name, dtype):
    subject = Subject(CHAINS[name]().to(dtype), randn(3, 50, 24).to(dtype))
    assert len(launches(subject.assert_right(streamed(subject), SPECIAL))) == 1 + (dtype == torch.float32)  # its repair


@pytest.mark.parametrize(("width", "dtype"), [(96, torch.bfloat16), (37, torch.float32)])
def test_a_width_between_powers_of_two_is_held_in_two_pieces(width, dtype):
    model = Block(lambda x, n, a, b: x.mT + b(F.gelu(a(n(x.mT)))), (width, 150), (150, width))
    subject = Subject(model.to(dtype), randn(2, width, 70).to(dtype))
    text = subject.assert_right(streamed(subject, replace(BASE, whole=128, pieces=True)), SPECIAL).modules["region_0"]
    assert "_rest" in text and "by_rows(" in text


def two_gates(x, norm, a, b, c, d):
    z = norm(x)
    return a(z) * b(z).sigmoid(), (c(z) * d(z).tanh()).sum(-1)


@pytest.mark.parametrize("merged", [False, True])
def test_siblings_take_their_rows_once(merged):
    subject = Subject(Block(two_gates, *[(24, 70)] * 4).half(), randn(3, 50, 24).half())
    if merged:
        subject.rewrite(rewrites.merge_siblings)
    candidate = subject.assert_right(streamed(subject), SPECIAL)
    assert len(launches(candidate)) == 1 and candidate.modules["region_0"].count("tl.load(x_ptr") == 1


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (3, torch.bfloat16), (70, torch.float32)])
def test_a_wide_gate_ends_in_its_products_epilogue(tokens, dtype):
    model = Block(lambda x, _, a, b: F.silu(a(x)) * b(x), (300, 270), (300, 270))
    subject = Subject(model.to(dtype), randn(tokens, 300).to(dtype))
    subject.rewrite(rewrites.merge_siblings)
    whole = subject.tuned(lambda _, menu: replace(menu.chosen, splits=1))
    assert "540)" not in subject.assert_right(whole, SPECIAL).modules["region_0"].partition("def run(")[2]
    subject.assert_right(subject.tuned(lambda _, menu: replace(menu.chosen, splits=2, persistent=0, sweep=1)))


@pytest.mark.parametrize("components", [2, 3])
def test_an_all_pairs_sum_weighs_each_pair_once(components):
    def field(probes, charges, strength):
        offset = probes[:, None] - charges
        return (offset * (strength * (offset.square().sum(-1) + 0.1).rsqrt())[..., None]).sum(1).T

    subject = Subject(field, randn(259, components), randn(301, components), randn(301))
    assert subject.assert_right(trials=SPECIAL).modules["region_0"].count("tl.rsqrt(") == 1


def test_a_kernel_matrix_is_never_formed():
    subject = Subject(
        lambda x, y, w: (-torch.cdist(x, y).square() / 40).exp() @ w, randn(70, 20), randn(150, 20), randn(150, 12)
    )
    assert "(70, 150)" not in subject.assert_right(streamed(subject)).modules["region_0"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("BURNISH_TEST_PROGRAMS", "12"))))
def test_random_streams(seed):
    choose = random.Random(seed).choice
    dtype, (rows, keys), (depth, width) = (
        choose([torch.bfloat16, torch.float16, torch.float32]),
        *([choose(sizes) for _ in range(2)] for sizes in ([3, 33, 70, 140], [16, 20, 40, 64])),
    )
    score = choose(
        [lambda s: s / 4, lambda s: (s / 4).tanh(), lambda s: (s / 4).masked_fill(distance(s, s.mT) < -9, -math.inf)]
    )
    weigh = choose([lambda s: s.softmax(-1), torch.sigmoid, lambda s: s.exp() / s.exp().sum(-1, keepdim=True)])
    after = choose([torch.tanh, lambda y: F.layer_norm(y, y.shape[-1:]), lambda y: y.square().sum(-1)])
    inputs = (randn(2, *size).to(dtype) for size in ((rows, depth), (keys + 10, depth), (keys + 10, width)))
    subject = Subject(lambda q, k, v: after(weigh(score(q @ k.mT)) @ v), *inputs)
    subject.assert_right(subject.tuned(lambda _, menu: choose([*menu.seeds, *menu.neighbours]), Form(streams=True)))


def test_very_wide_heads_are_taken_only_with_few_keys():
    few, many = (Subject(F.scaled_dot_product_attention, randn(2, 20, 300), *randn(2, 2, n, 300)) for n in (24, 700))
    assert many.left_to_pytorch and not few.left_to_pytorch
    few.assert_right(few.first())
