"""The accuracy rule, the domains and the oracle, in this process."""

import random

import pytest
import torch
import torch.nn.functional as F
from subjects import Subject
from torch import nn

from burnish.graph.graph import Graph, Node, Ref
from burnish.judge import accuracy, domains, draws, oracle
from burnish.judge.case import Case
from burnish.judge.foreign import shapes
from burnish.problem.submission import SizeRange
from burnish.problem.tensors import Meta


def test_a_bf16_sum_with_one_rounding_fewer_is_always_accepted():
    for seed in range(300):
        torch.manual_seed(seed)
        a, b = torch.randn(2, 300).bfloat16()
        exact = (a.double() * b.double()).sum()
        assert accuracy.compare((a.float() * b.float()).sum().bfloat16(), (a * b).sum(), [exact]).excess <= 1


def test_a_zeroed_row_among_heavy_tailed_ones_is_found():
    a, b = torch.empty(512, 256).cauchy_().bfloat16(), torch.empty(256, 128).cauchy_().bfloat16()
    a[-1] = torch.randn(256) / 8  # so that the row is far too small to show in the overall error
    got, exact = a @ b, a.double() @ b.double()
    got[-1] = 0
    found = accuracy.compare(got, a @ b, [exact])
    assert found.error < 2 * found.reference_error
    assert found.excess > 1
    assert found.at[0] == 511
    assert "1 of 512 rows are off" in found.detail


@pytest.mark.parametrize(
    ("got", "reference", "exact", "passes"),
    [
        (-torch.inf, -torch.inf, -torch.inf, True),
        (torch.inf, -torch.inf, -torch.inf, False),
        (1.0, torch.inf, torch.inf, False),
        (torch.nan, 1.0, 1.0, False),
        (1.0, torch.nan, torch.nan, False),
        (3.0, torch.inf, 3.0, True),
        (1e-4, torch.nan, 2e-4, True),
        (0.1, torch.nan, 2e-4, False),
    ],
)
def test_non_finite_values(got, reference, exact, passes):
    ours, theirs, truth = (torch.tensor([1.0, value]) for value in (got, reference, exact))
    assert (accuracy.compare(ours, theirs, [truth.double()]).excess <= 1) == passes


def test_complex_results_are_compared_in_both_parts():
    exact = torch.randn(40, 40, dtype=torch.complex128)
    rounded = exact.to(torch.complex64)
    assert accuracy.compare(rounded, rounded, [exact]).excess <= 1
    assert accuracy.compare(rounded.conj(), rounded, [exact]).excess > 1


def by_rows(a, b):
    """`a.tril() @ b`, without touching what the mask hides."""
    return torch.stack([a[row, : row + 1] @ b[: row + 1] for row in range(len(a))])


def by_queries(q, k, v):
    rows = [
        F.scaled_dot_product_attention(q[..., [row], :], k[..., : row + 1, :], v[..., : row + 1, :], enable_gqa=True)
        for row in range(q.shape[-2])
    ]
    return torch.cat(rows, -2)


def with_specials(subject, function):
    with torch.no_grad():
        return subject.case.check(lambda tensors: lambda inputs: [function(*inputs)], draws.TRIALS[-1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "product",
    [torch.matmul, torch.mm, lambda a, b: F.linear(a, b.T), lambda a, b: torch.einsum("ij,jk->ik", a, b)],
)
def test_masked_out_values_need_not_propagate_and_others_must(product, dtype):
    subject = Subject(lambda a, b: product(a.tril(), b), torch.randn(90, 90).to(dtype), torch.randn(90, 77).to(dtype))

    def inaccurate(a, b):
        got = by_rows(a, b)
        return torch.where((a.tril() @ b).isfinite(), got, got * (1 + 100 * torch.finfo(dtype).eps))

    def half_skipped(a, b):
        return torch.cat([by_rows(a, b)[:8], (a.tril() @ b)[8:]])

    assert with_specials(subject, by_rows).accepted
    assert with_specials(subject, half_skipped).accepted
    assert "error" in with_specials(subject, inaccurate).reason
    assert not with_specials(subject, lambda a, b: by_rows(a, b.nan_to_num(0.0, 0.0, 0.0))).accepted
    assert not with_specials(subject, lambda a, b: by_rows(a, b.nan_to_num(0.0, torch.inf, -torch.inf))).accepted


@pytest.mark.parametrize("mask", ["causal", "boolean", "additive"])
def test_attention_need_not_see_what_its_mask_hides(mask):
    def attention(q, k, v):
        seen = torch.ones(40, 40, dtype=torch.bool, device=q.device).tril()
        masks = {"causal": None, "boolean": seen, "additive": torch.where(seen, 0.0, -torch.inf)}
        return F.scaled_dot_product_attention(q, k, v, masks[mask], is_causal=mask == "causal", enable_gqa=True)

    subject = Subject(attention, torch.randn(3, 4, 40, 16), torch.randn(3, 2, 40, 16), torch.randn(3, 2, 40, 16))
    assert with_specials(subject, by_queries).accepted
    assert not with_specials(subject, lambda q, k, v: by_queries(q, k, v.nan_to_num(0.0, 0.0, 0.0))).accepted


def test_a_masked_product_keeps_the_signs_of_infinities():
    a = torch.tensor([[0.0, 0.0, 0.0, 2.0], [0.0, -1.0, 0.0, 1.0], [0.0, 1.0, 1.0, 1.0], [1.0, 0.0, 0.0, 1.0]])
    b = torch.tensor([torch.nan, torch.inf, -torch.inf, 3.0])
    expected = torch.tensor([6.0, -torch.inf, torch.nan, torch.nan]).double()
    torch.testing.assert_close(oracle._masked(torch.mv, [a, b]), expected, equal_nan=True)


def test_the_masking_oracle_runs_only_after_a_mismatch(monkeypatch):
    subject = Subject(lambda a, b: a.tril() @ b, torch.randn(90, 90), torch.randn(90, 70))
    monkeypatch.setattr(subject.case, "_masked", lambda draw: pytest.fail("it ran"))
    assert with_specials(subject, lambda a, b: a.tril() @ b).accepted


def lookups(table, ids, logits, labels, places, counts):
    return (
        table[ids.long().flatten()],
        F.cross_entropy(logits, labels),
        logits.gather(1, places),
        table[counts] * counts[:, None],
    )


def test_index_ranges_come_from_their_uses():
    labels = torch.tensor([1, -100, 0, 2, 1, 0])
    indices = torch.randint(3, (4, 50), dtype=torch.int32), torch.randint(3, (6, 2)), torch.tensor([2, 0, 1])
    case = Subject(lookups, torch.randn(900, 8), indices[0], torch.randn(6, 70), labels, *indices[1:]).case
    assert case.limits == {"ids": 900, "labels": 70, "places": 70}  # `counts` is also used as a number
    _, ids, _, drawn, _, counts = case._inputs(draws.SIGNED)
    assert ids.min() >= 0
    assert ids.max() == 899
    assert drawn.tolist().count(-100) == 1
    assert sorted(counts.tolist()) == [0, 1, 2]


def test_drawn_values_stay_valid():
    def function(x, variance, mask, p):
        return x * variance.rsqrt() * mask + torch.logit(p)

    inputs = torch.rand(8, 9), torch.rand(8, 9), torch.rand(8, 9).round(), torch.rand(8, 9)
    x, variance, mask, p = Subject(function, *inputs).case._inputs(draws.SIGNED)
    assert x.min() < 0 < variance.min()
    assert set(mask.unique().tolist()) == {0, 1}
    assert 0 < p.min() < p.max() < 1


def test_the_oracle_runs_a_call_at_a_time_when_memory_is_short(monkeypatch):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU())
    roomy, short = (Subject(model, torch.ones(32, 16).cumsum(0).sin()) for _ in range(2))
    with torch.no_grad():
        expected = roomy.case._draw(draws.SIGNED, 1)
        step, failures = oracle.Oracle._step, []

        def cramped(self, node, args, kwargs):
            if node.op == "gelu" and len(failures) < 2:  # as a whole, and then by itself on the device
                failures.append(node)
                raise torch.OutOfMemoryError
            return step(self, node, args, kwargs)

        monkeypatch.setattr(oracle.Oracle, "_step", cramped)
        found = short.case._draw(draws.SIGNED, 1)
    assert found.basis == "the graph in fp64, a call at a time"
    torch.testing.assert_close(found.exact, expected.exact, rtol=1e-12, atol=1e-12, check_device=False)


def test_held_out_sizes_keep_to_a_declared_range():
    axis, allowed = shapes.Axis(64, ((0, 0),)), SizeRange(min=10, max=100, multiple_of=8)
    for seed in range(50):
        inside, low, high = shapes.sizes_for(axis, allowed, 1000, True, random.Random(seed))
        assert (low, high) == (16, 96)
        assert allowed.holds(inside)


def test_resizing_keeps_the_order_in_memory():
    image = torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    (larger,) = shapes.resized([image], {shapes.Axis(6, ((0, 2), (0, 3))): 7})
    assert larger.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(larger[..., :6, :6], image)


@pytest.mark.gpu
def test_the_oracle_on_a_gpu_agrees_with_itself_a_call_at_a_time():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU())
    subject = Subject(model, torch.randn(32, 16))
    with torch.no_grad():
        expected = subject.case._draw(draws.SIGNED, 1)
        subject.case.cramped = True
        subject.case._kept.clear()
        found = subject.case._draw(draws.SIGNED, 1)
        assert subject.case.check(subject.case.reference, draws.TRIALS).accepted
    assert not found.exact[0]["output 0"].is_cuda
    torch.testing.assert_close(found.exact, expected.exact, rtol=1e-12, atol=1e-12, check_device=False)


def test_an_overflow_passes_only_where_one_rounding_decides_it():
    for last, passes in ((65515.0, True), (65000.0, False), (-65515.0, False)):
        exact = torch.tensor([1.0] * 99 + [last], dtype=torch.float64)
        got = exact.half().index_fill(0, torch.tensor(99), torch.inf)
        assert (accuracy.compare(got, exact.half(), [exact]).excess <= 1) == passes


def test_the_seeds_that_attention_leaves_uninitialised_are_not_judged():
    node = Node(("y", "seed"), "torch.ops.aten._scaled_dot_product_efficient_attention.default", (Ref("x"),) * 3)
    metas = {"x": Meta.dense((2,), torch.float32), "y": Meta.dense((2,), torch.float32)}
    graph = Graph(("x",), {}, {}, (node,), (Ref("y"), None, Ref("seed")), metas | {"seed": Meta.dense((), torch.int64)})
    assert Case(graph, None, {}, [], [torch.randn(2)], {}).unjudged == {"output 2"}


def test_a_trial_that_overflows_the_reference_is_drawn_milder_and_still_judges():
    def share(x):
        return (powers := x.exp()) / powers.sum(1, keepdim=True)

    subject = Subject(share, 3 * torch.randn(8, 64))
    large = next(trial for trial in draws.TRIALS if trial.name == "large")
    assert subject.case._draw(large, 1).broke_down
    assert subject.case.check(lambda _: lambda inputs: [share(*inputs)], [large]).trials == ("large",)
    assert subject.case.check(lambda _: lambda inputs: [share(inputs[0].clamp(max=15))], [large]).outcome == "wrong"


def test_what_was_saved_stays_for_the_whole_and_is_drawn_for_a_region():
    subject = Subject(lambda x, y, z: x * y / z, torch.randn(9), torch.randn(9), torch.rand(9))
    case = Case(subject.graph, None, {}, [], subject.inputs, {"y": "saved", "z": "saved"})
    assert [torch.equal(*pair) for pair in zip(case._inputs(draws.SIGNED), subject.inputs)] == [False, True, False]
    assert domains.of_region({"a": "x", "b": "y", "c": "z"}, case.domains) == {"a": "real", "c": "positive"}


@pytest.mark.parametrize("share", [0, 1e-7, 0.1])
def test_a_model_drifts_only_if_its_calls_differ_by_more_than_rounding(share):
    rng, x = random.Random(0), torch.randn(8, 64)
    case = Subject(lambda x: x.sin(), x).case
    drifts = case.drifts(lambda tensors: lambda inputs: [inputs[0].sin() * (1 + share * rng.random())])
    assert drifts == (share == 0.1)
