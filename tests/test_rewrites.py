"""Each rewrite holds for all weights and inputs."""

import random

import pytest
import torch
import torch.nn.functional as F
from rewriting import With, calls, cases, declines, flops, normed, products, rewritten, subject_of, upsampled
from subjects import Subject, Then
from torch import nn, randn

from burnish.graph import rewrites, source
from burnish.graph.floor import work_of
from burnish.graph.rewrites.einsum import as_matmul
from burnish.judge.draws import TRIALS


def grown(x, dims=(1, 1, 1), turn=1):
    pieces, y = [x], x
    for dim in dims:
        pieces.append(y.tanh().mean(dim, keepdim=True).expand_as(x))
        y = torch.cat(pieces[::turn], dim)
    return y


def filled(x, count):
    out = x.sin()
    for t in range(count):
        out[t] = x[t - 1] * 2
    return out


REWRITTEN = {
    "stack_assignments": lambda: (lambda x: filled(x, 8), randn(9, 3)),
    "complex_as_pairs": lambda: (lambda x: torch.fft.fft(x).abs(), randn(4, 8)),
    "extend_concatenation": lambda: (grown, randn(2, 3, 5)),
    "sort_scatter": lambda: (
        With(lambda to, x: x[:4].index_add(0, to, x), nn.Parameter(torch.randint(4, (30,)), False)),
        randn(30, 5),
    ),
    "slice_before_product": lambda: (Then(nn.Linear(9, 30), lambda y: y.tanh()[:, -1]), randn(7, 5, 9)),
    "sum_before_product": lambda: (Then(nn.Linear(9, 30), lambda y: y.sum(1)), randn(70, 9)),
    "reorder_products": lambda: (lambda q, k, v: q @ k.mT @ v, *(randn(2, 60, 5) for _ in range(3))),
    "fold_batch_norm": lambda: (normed(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8)), randn(2, 3, 9, 9)),
    "pool_into_convolution": lambda: (nn.Sequential(nn.Conv2d(3, 8, 3), nn.AvgPool2d(2)), randn(2, 3, 9, 9)),
    "upsample_into_convolution": lambda: (upsampled(nn.Conv2d(3, 8, 3, padding=1), 2), randn(2, 3, 9, 9)),
    "drop_dead_work": lambda: (lambda x: x.sigmoid().relu() * 2, randn(9, 30)),
    "merge_max_pools": lambda: (lambda x: F.max_pool2d(F.max_pool2d(x, 2), 3), randn(2, 3, 19, 23)),
    "diagonal_as_scale": lambda: (lambda d, b: torch.diag(d) @ b, randn(9), randn(9, 30)),
    "factor_low_rank_norm": lambda: (
        lambda w, b, a: (w + b @ a).norm(dim=1),
        randn(200, 30),
        randn(200, 3),
        randn(3, 30),
    ),
    "fold_scales": lambda: (Then(nn.Linear(9, 30), lambda y: y / 3), randn(7, 9)),
    "merge_siblings": lambda: (With(lambda f, g, x: f(x) * g(x), nn.Linear(9, 30), nn.Linear(9, 30)), randn(7, 9)),
    "fold_input_scales": lambda: (nn.Sequential(nn.LayerNorm(9), nn.Linear(9, 30)), randn(7, 9)),
    "channels_last": lambda: (normed(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), randn(2, 3, 9, 9)),
}
DECLINED = {
    "stack_assignments": lambda: (lambda x: filled(x, 8), randn(40, 3)),
    "complex_as_pairs": lambda: (lambda x: torch.fft.ifft(torch.fft.fft(x) * torch.fft.fft(x.sin())), randn(4, 8)),
    "extend_concatenation": lambda: (lambda x: grown(x, turn=-1), randn(2, 3, 5)),
    "sort_scatter": lambda: (lambda x, to: x[:4].index_add(0, to, x), randn(30, 5), torch.randint(4, (30,))),
    "slice_before_product": lambda: (Then(nn.Linear(9, 30), lambda y: y.softmax(1)[:, -1]), randn(7, 5, 9)),
    "sum_before_product": lambda: (Then(nn.Linear(9, 30), lambda y: (y * y.flip(1)).sum(1)), randn(70, 9)),
    "reorder_products": lambda: (lambda q, k, v: ((s := q @ k.mT) @ v, s), *(randn(2, 60, 5) for _ in range(3))),
    "fold_batch_norm": lambda: (normed(nn.Linear(9, 8), nn.BatchNorm1d(8)), randn(2, 8, 9)),
    "pool_into_convolution": lambda: (nn.Sequential(nn.Conv2d(3, 8, 3), nn.AvgPool2d(2, 2, 1)), randn(2, 3, 9, 9)),
    "upsample_into_convolution": lambda: (upsampled(nn.Conv2d(3, 8, 3), 2, "bilinear"), randn(2, 3, 9, 9)),
    "drop_dead_work": lambda: (lambda x: x.tanh().relu() * 2, randn(9, 30)),
    "merge_max_pools": lambda: (lambda x: F.max_pool2d(F.max_pool2d(x, 2, 3), 2), randn(2, 3, 19, 23)),
    "diagonal_as_scale": lambda: (lambda d, b: torch.diag(d, 1) @ b, randn(8), randn(9, 30)),
    "factor_low_rank_norm": lambda: (lambda w, b, a: (w + b @ a).norm(1, 1), randn(20, 30), randn(20, 3), randn(3, 30)),
    "fold_scales": lambda: (With(lambda f, s, x: f(x) * s, nn.Linear(9, 7), randn(7, 1)), randn(7, 9)),
    "merge_siblings": lambda: (With(lambda f, x: f(f(x)), nn.Linear(30, 30)), randn(2, 30)),
    "fold_input_scales": lambda: (With(lambda f, t, x: f(x - t), nn.Linear(9, 30), randn(9)), randn(7, 9)),
    "channels_last": lambda: (F.conv1d, randn(2, 3, 9), randn(4, 3, 3)),
}


@pytest.mark.parametrize("name", rewrites.REWRITES)
def test_a_rewrite_holds_for_all_values_and_declines_where_it_would_not(name):
    subject = Subject(*REWRITTEN[name]())
    candidate = subject.assert_right(
        source.as_pytorch(rewrites.apply(subject.graph, rewrites.REWRITES[name])), TRIALS[:6]
    )
    assert subject.run(candidate)[0].is_contiguous()
    assert rewrites.apply(Subject(*DECLINED[name]()).graph, rewrites.REWRITES[name]) is None


SUMS = {
    "scaled outputs": lambda: (lambda x, w: (x @ w.T / 2).sum(1, keepdim=True) * 1.5, randn(70, 20), randn(90, 20)),
    "mean of rows": lambda: (Then(nn.Linear(20, 90), lambda y: (y * 2 + 1).mean(1)), randn(4, 33, 20)),
    "everything": lambda: (Then(nn.Linear(20, 90), lambda y: y.mean()), randn(70, 20) + 1),
    "pooled features": lambda: (Then(nn.Linear(20, 96), lambda y: F.avg_pool1d(y[:, None], 8)[:, 0]), randn(70, 20)),
    "residual": lambda: (lambda x, w, r: (r - x @ w).sum(-2), randn(3, 40, 20), randn(3, 20, 50), randn(40, 1)),
    "global pool": lambda: (
        Then(nn.Conv2d(3, 24, (3, 4), (2, 1), (1, 2), (1, 2)), lambda y: F.adaptive_avg_pool2d(y, 1)),
        randn(5, 3, 15, 18),
    ),
    "transposed": lambda: (
        Then(nn.ConvTranspose3d(4, 24, 3, 2, 1, 1), lambda y: (y * 0.5).mean((2, 3, 4))),
        randn(5, 4, 5, 6, 7),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SUMS)
def test_sums_move_in_front_of_a_linear_map(name, dtype):
    model, *inputs = SUMS[name]()
    subject = Subject(model.to(dtype) if isinstance(model, nn.Module) else model, *(x.to(dtype) for x in inputs))
    changed = rewrites.apply(subject.graph, rewrites.REWRITES["sum_before_product"])
    before, after = (work_of(graph).half_flops + work_of(graph).float_flops for graph in (subject.graph, changed))
    assert after <= before / 8
    subject.assert_right(source.as_pytorch(changed), TRIALS[:6])


def test_batch_norm_folds_into_a_transposed_convolution():
    subject = Subject(normed(nn.ConvTranspose2d(3, 8, 3, 2), nn.BatchNorm2d(8)), randn(2, 3, 9, 9))
    subject.assert_right(source.as_pytorch(rewrites.apply(subject.graph, rewrites.REWRITES["fold_batch_norm"])))


def last_layer(mix, norm, up, down, x):
    x = x + mix(x.cumsum(1))
    return norm(x + down(F.gelu(up(norm(x)))))[:, -1:]


def test_a_last_layer_works_on_the_one_token_that_is_read():
    model = With(last_layer, nn.Linear(20, 20), nn.LayerNorm(20), nn.Linear(20, 50), nn.Linear(50, 20))
    subject = Subject(model, randn(4, 33, 20))
    assert 33 * flops(rewritten(subject, "slice_before_product")) == flops(subject.graph)


def test_a_convolution_with_live_weights_puts_its_channels_last():
    subject = Subject(lambda x, w: F.conv2d(F.conv2d(x, w).relu(), w), randn(2, 4, 9, 9), randn(4, 4, 3, 3))
    assert "contiguous" in [node.op for node in rewritten(subject, "channels_last").nodes]


def test_siblings_stay_apart_where_an_epilogue_would_need_its_own_pass():
    model = With(lambda f, g, x: (f(x).relu(), g(x)), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 32, 1))
    assert declines("merge_siblings", model, randn(2, 8, 9, 11))


@pytest.mark.parametrize(
    "model",
    [
        lambda: Then(nn.Linear(20, 90), lambda y: (2 * y.float())[:, :-1].logsumexp(-1)),
        lambda: Then(nn.Linear(20, 90), lambda y: y[..., 3:60:2]),
        lambda: Then(nn.Linear(20, 90, bias=False), lambda y: y[1:, 2][:, :7]),
        lambda: lambda x: (x @ x[0].T.contiguous())[-1],
        lambda: With(lambda f, x: (f(x) * x.pow(2).mean(-1, True).rsqrt()).softmax(-1)[:, 0], nn.Linear(20, 9)),
    ],
)
def test_only_the_kept_part_of_a_product_is_computed(model):
    subject = Subject(model(), randn(4, 33, 20))
    changed = rewrites.apply(subject.graph, rewrites.REWRITES["slice_before_product"])
    assert work_of(changed).float_flops < work_of(subject.graph).float_flops
    subject.assert_right(source.as_pytorch(changed), TRIALS)


NORMS = {
    "linalg.norm": lambda w, b, a: torch.linalg.norm(w + 2 * (b @ a), dim=1),
    "columns": lambda w, b, a: torch.linalg.vector_norm(b @ a / 4 - w, dim=0, keepdim=True),
    "pow": lambda w, b, a: torch.addmm(w, b, a, alpha=0.5).pow(2).sum(-1),
    "square": lambda w, b, a: (w - torch.einsum("or,ri->oi", b, a)).float().square().sum(1).sqrt(),
    "times itself": lambda w, b, a: ((t := w.T.add(F.linear(a.T, b), alpha=3)) * t).sum(0),
}


@cases(NORMS)
def test_a_low_rank_update_is_not_formed_for_its_norm(name, dtype):
    model = With(NORMS[name], randn(131, 150) / 10, randn(131, 5) / 10)
    graph = rewritten(subject_of(model, randn(5, 150) / 10, dtype=dtype), "factor_low_rank_norm")
    assert all(
        graph.metas[node.outputs[0]].numel < 1000 for node in graph.nodes if not node.is_view and node.op != "_to_copy"
    )


def test_a_16_bit_factored_norm_survives_an_update_that_cancels_the_weight():
    b, a = randn(200, 4).bfloat16(), randn(4, 90).bfloat16()
    subject = Subject(lambda w, b, a: (w + b @ a).norm(dim=1), randn(200, 90).bfloat16() / 20 - b @ a, b, a)
    subject.assert_right(source.as_pytorch(rewrites.apply(subject.graph, rewrites.REWRITES["factor_low_rank_norm"])))


def test_the_judge_turns_down_a_factored_norm_where_the_update_cancels_the_weight():
    b, a = randn(200, 4), randn(4, 90)
    subject = Subject(lambda w, b, a: (w + b @ a).norm(dim=1), randn(200, 90) / 100 - b @ a, b, a)
    graph = rewrites.apply(subject.graph, rewrites.REWRITES["factor_low_rank_norm"])
    assert subject.verdict(source.as_pytorch(graph)).outcome == "wrong"


@pytest.mark.parametrize("tokens", [(9,), (3, 5)])
def test_an_adapted_layer_reads_its_weight_once(tokens):
    def adapted(base, x, a, b, magnitude):
        norm = torch.linalg.norm(base.weight + 2 * (b @ a), dim=1)
        return (magnitude / norm) * (base(x) + 2 * (x @ a.T @ b.T))

    inputs = randn(*tokens, 120), randn(4, 120) / 50, randn(130, 4) / 50, torch.rand(130)
    subject = subject_of(With(adapted, nn.Linear(120, 130, bias=False)), *inputs, dtype=torch.float32)
    graph = rewritten(subject, "factor_low_rank_norm", "merge_siblings")
    assert len(products(graph)) == 5
    assert calls(graph).count("cat") == 1


SIBLINGS = {
    "returned": lambda: (
        With(lambda q, k, v, x: (q(x), k(x), v(x).mT), nn.Linear(9, 30), nn.Linear(9, 7, False), nn.Linear(9, 11)),
        randn(3, 15, 9),
    ),
    "spelled apart": lambda: (
        With(
            lambda u, v, w, x: (x @ u).relu() * F.linear(x, 2 * v) + torch.einsum("bi,oi->bo", x, w),
            *(randn(shape) for shape in [(9, 30), (30, 9), (30, 9)]),
        ),
        randn(15, 9),
    ),
    "branches": lambda: (
        With(lambda f, g, x: (f(x).relu(), g(x)), nn.Conv2d(3, 5, 3, 2), nn.Conv2d(3, 9, 3, 2)),
        randn(2, 3, 9, 11),
    ),
    "transposed": lambda: (
        With(lambda f, g, x: f(x) * g(x), nn.ConvTranspose1d(3, 9, 3, 2), nn.ConvTranspose1d(3, 9, 3, 2)),
        randn(2, 3, 21),
    ),
    "one weight": lambda: (With(lambda f, x, y: (f(x), f(y.sin())), nn.Linear(40, 90)), randn(2, 3, 40), randn(40)),
}


@cases(SIBLINGS)
def test_siblings_become_one_contraction(name, dtype):
    assert len(products(rewritten(subject_of(*SIBLINGS[name](), dtype=dtype), "merge_siblings"))) == 1


def test_siblings_that_wait_for_each_other_stay_apart():
    def crossed(f, g, x, y):
        return g(f(x)), f(g(y))

    subject = Subject(With(crossed, nn.Linear(40, 40), nn.Linear(40, 40)), randn(3, 40), randn(2, 40))
    assert len(products(rewritten(subject, "merge_siblings"))) == 3


@pytest.mark.parametrize(
    "case",
    [
        lambda: (With(lambda f, g, x: (f(x), g(x)), nn.Conv1d(4, 6, 3), nn.Conv1d(4, 6, 1)), randn(2, 4, 9)),
        lambda: (With(lambda f, g, x: (f(x), g(x)), *(nn.Conv1d(4, 6, 3, groups=2) for _ in "fg")), randn(2, 4, 9)),
        lambda: (lambda x, u, v: (x @ u, x @ v), randn(3, 40), randn(40, 40), randn(40, 40)),  # a copy on each call
        lambda: (With(lambda f, x: f(x) + f(F.dropout(x)), nn.Linear(40, 90)), randn(2, 40)),
    ],
)
def test_unlike_siblings_stay_apart(case):
    assert declines("merge_siblings", *case())


FOLDED = {
    "a chain": lambda: (
        With(lambda f, s, t, x: 1 - (t + f(x) * 0.3 - 2) / s.exp(), nn.Linear(20, 90), randn(90), randn(1, 90)),
        randn(3, 7, 20),
    ),
    "no bias": lambda: (With(lambda w, x: -(x @ w) * torch.tensor(0.7) + 1, randn(20, 90)), randn(15, 20)),
    "convolution": lambda: (
        With(lambda f, s, t, x: t - f(x) * s, nn.Conv2d(4, 30, 3, groups=2), randn(30, 1, 1), randn(1)),
        randn(2, 4, 9, 9),
    ),
    "transposed groups": lambda: (
        With(lambda f, s, x: s.view(1, -1, 1) * f(x), nn.ConvTranspose1d(4, 30, 2, 2, groups=2), randn(30)),
        randn(2, 4, 19),
    ),
}


@cases(FOLDED)
def test_scales_and_shifts_fold_into_weights_that_are_rounded_once(name, dtype):
    graph = rewritten(subject_of(*FOLDED[name](), dtype=dtype), "fold_scales")
    assert len(calls(graph)) == 1
    assert sum(node.op == "_to_copy" and node.kwargs["dtype"] == dtype for node in graph.nodes) <= 2


SCALED = {
    "layer norm": lambda: (nn.Sequential(nn.LayerNorm(21), nn.Linear(21, 90, bias=False)), randn(3, 7, 21)),
    "rms norm": lambda: (With(lambda n, w, x: n(x) / 3 @ w, nn.RMSNorm(21), randn(21, 90)), randn(15, 21)),
    "by hand": lambda: (With(lambda f, s, x: f(s * x.tanh()), nn.Linear(21, 90), randn(21)), randn(15, 21)),
}


@cases(SCALED)
def test_input_scales_fold_into_weights(name, dtype):
    graph = rewritten(subject_of(*SCALED[name](), dtype=dtype), "fold_input_scales")
    assert len(calls(graph)) == 2
    assert all(len(node.reads) == 1 for node in graph.nodes if "norm" in node.op)


def test_a_norm_folds_into_the_siblings_that_share_it_once_they_are_merged():
    model = With(lambda n, f, g, x: f(h := n(x)) * g(h), nn.LayerNorm(21), nn.Linear(21, 50), nn.Linear(21, 50))
    assert declines("fold_input_scales", model, randn(15, 21))
    rewritten(Subject(model, randn(15, 21)), "merge_siblings", "fold_input_scales")


DEAD = {
    "repeats": (lambda x: x.sin().mT * x.sin().mT + x.sin().mT, ["sin", "mul", "add"]),
    "size one": (lambda x: x.sum(1, True).amax(1, True).logsumexp(1, True).max(1)[0].cos(), ["sum", "cos"]),
    "single windows": (lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x, 1), (9, 11)).cos(), ["cos"]),
    "softmax of one": (lambda x: x[:, :1].softmax(1), ["sub", "add"]),
    "ranges": (lambda x: F.leaky_relu(x.relu().relu().tanh()).clamp(0, 2).abs(), ["relu", "tanh"]),
    "clamps": (lambda x: F.hardtanh(F.max_pool2d(x.clamp(-0.3, 0.7), 2)).clamp(max=0.8), ["clamp", "max_pool2d"]),
    "copies": (lambda x: F.dropout(x.clone().cos() * 1, 0.5, False) + 0, ["cos"]),
}


@cases(DEAD)
def test_dead_work_is_dropped(name, dtype):
    function, left = DEAD[name]
    assert calls(rewritten(subject_of(function, randn(2, 3, 9, 11), dtype=dtype), "drop_dead_work")) == left


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clone(),  # the caller may write to a result
        lambda x: x.clone()[1:],
        lambda x: (x.sin(), x.sin()),
        lambda x: torch.rand_like(x) - torch.rand_like(x),
        lambda x: x[:, :1].max(1)[1] * 2,
        lambda x: x.sigmoid().clamp(0.1, 1).cos(),
        lambda x: F.avg_pool1d(x, 3, 1, 1).cos(),
        lambda x: torch.max(x, x.cos()).sin(),
    ],
)
def test_work_that_shows_is_kept(function):
    assert declines("drop_dead_work", function, randn(9, 11))


def test_a_copy_of_what_is_then_overwritten_is_kept():
    def swap(x, y):
        old = x.clone()
        x.copy_(y.cos().clone())
        y.copy_(old)
        return x + y

    subject = Subject(swap, randn(9, 11), randn(9, 11))
    rewritten(subject, "drop_dead_work")


MAXIMA = {
    "pools": lambda x: F.max_pool2d(F.max_pool2d(F.max_pool2d(x, (2, 1)), 2), (1, 3)),
    "adaptive": lambda x: F.adaptive_max_pool2d(F.max_pool2d(x, 2), 1),
    "dimensions": lambda x: F.max_pool2d(x, 3).amax((-1, 2), True),
    "with unused indices": lambda x: F.max_pool1d(x[0], 2).max(-1)[0],
}


@cases(MAXIMA)
def test_maxima_of_tiles_merge(name, dtype):
    assert len(calls(rewritten(subject_of(MAXIMA[name], randn(3, 5, 17, 19), dtype=dtype), "merge_max_pools"))) == 1


DIAGONALS = {
    "rows": lambda: (lambda d, b: torch.diag(d) @ b, randn(19), randn(19, 30)),
    "batched columns": lambda: (lambda d, b: b @ torch.diag_embed(d), randn(3, 19), randn(30, 19)),
}


@cases(DIAGONALS)
def test_a_diagonal_factor_is_a_scale(name, dtype):
    assert calls(rewritten(subject_of(*DIAGONALS[name](), dtype=dtype), "diagonal_as_scale")) == ["mul"]


def linear_attention(q, k, v):
    return torch.einsum("...ij,...je->...ie", torch.einsum("bid,bjd->bij", q, k), v)


SPELLINGS = {
    "reorder_products, einsum": lambda: (linear_attention, *(randn(2, 60, 5) for _ in range(3))),
    "reorder_products, linear": lambda: (
        nn.Sequential(nn.Linear(20, 90, False), nn.Linear(90, 30, False)),
        randn(3, 15, 20),
    ),
    "reorder_products, transposed": lambda: (lambda a, b, c: (a @ b).T @ c, randn(60, 5), randn(5, 70), randn(60, 4)),
    "slice_before_product": lambda: (
        lambda x, w: torch.einsum("oi,bti->bto", w, x)[:, -1],
        randn(7, 5, 9),
        randn(30, 9),
    ),
    "sum_before_product": lambda: (lambda x, w: torch.einsum("ab,cb", x, w).sum(1), randn(170, 9), randn(30, 9)),
}


@cases(SPELLINGS)
def test_products_are_rewritten_however_they_are_spelled(name, dtype):
    subject = subject_of(*SPELLINGS[name](), dtype=dtype)
    assert flops(rewritten(subject, name.split(",")[0])) < flops(subject.graph)


def test_an_einsum_that_no_rewrite_changes_stays_as_it_is():
    subject = Subject(lambda x, w: torch.einsum("bi,oi->bo", x.clone(), w), randn(17, 9), randn(30, 9))
    assert [node.op for node in rewritten(subject, "drop_dead_work").nodes] == ["einsum"]


def test_an_einsum_is_taken_for_a_matmul_only_if_it_is_one():
    rng, sizes, found = random.Random(0), dict(zip("abcd", (2, 3, 3, 2))), 0
    for _ in range(2000):
        terms = ["".join(rng.choices("abcd", k=rng.randint(1, 3))) for _ in range(2)]
        labels = sorted(set("".join(terms)))
        equation = ",".join(terms) + rng.choice(["", "->" + "".join(rng.sample(labels, len(labels) - 1))])
        operands = [randn([sizes[label] for label in term]) for term in terms]
        if factors := as_matmul(equation, [operand.shape for operand in operands]):
            left, right = (operands[operand].permute(order) for operand, order in factors)
            torch.testing.assert_close(left @ right, torch.einsum(equation, *operands))
            found += 1
    assert found > 20


def test_a_concatenation_that_grows_stays_in_our_kernels():
    subject = Subject(lambda x: grown(x, [1] * 11), randn(2, 3, 5))
    assert subject.left_to_pytorch == ["cat"] * 4
    subject.rewrite(rewrites.REWRITES["extend_concatenation"])
    assert subject.left_to_pytorch == []
    subject.assert_right()


@pytest.mark.parametrize(
    ("join", "shape"),
    [
        (lambda pieces: torch.concat(pieces, (1, -2)[len(pieces) % 2]), (2, 3, 5)),
        (torch.concatenate, (3, 5)),
        (torch.hstack, (3, 5)),
        (torch.hstack, (7,)),
        (torch.vstack, (3, 5)),
        (torch.dstack, (2, 3, 5)),
    ],
)
def test_a_concatenation_is_extended_however_it_is_spelled(join, shape):
    def grow(x):
        pieces, y = [x], x
        for _ in range(3):
            pieces.append(x * y.tanh().mean())
            y = join(pieces)
        return y

    graph = rewritten(Subject(grow, randn(shape)), "extend_concatenation")
    assert [len(node.named["tensors"]) for node in graph.nodes if "tensors" in node.named] == [2, 2, 2]
