"""Each rewrite holds for all weights and inputs."""

import pytest
import torch
import torch.nn.functional as F
from kernels import Subject, Then
from torch import nn, randn

from burnish.graph import rewrites, source
from burnish.graph.floor import work_of
from burnish.judge.draws import TRIALS


def normed(layer, norm):
    return nn.Sequential(layer, norm, nn.ReLU()).eval()


REWRITTEN = {
    "slice_before_product": lambda: (Then(nn.Linear(9, 30), lambda y: y.tanh()[:, -1]), randn(7, 5, 9)),
    "sum_before_product": lambda: (Then(nn.Linear(9, 30), lambda y: y.sum(1)), randn(70, 9)),
    "reorder_products": lambda: (lambda q, k, v: q @ k.mT @ v, *(randn(2, 60, 5) for _ in range(3))),
    "fold_batch_norm": lambda: (normed(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8)), randn(2, 3, 9, 9)),
    "channels_last": lambda: (normed(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), randn(2, 3, 9, 9)),
}
DECLINED = {
    "slice_before_product": lambda: (Then(nn.Linear(9, 30), lambda y: y.softmax(1)[:, -1]), randn(7, 5, 9)),
    "sum_before_product": lambda: (Then(nn.Linear(9, 30), lambda y: (y * y.flip(1)).sum(1)), randn(70, 9)),
    "reorder_products": lambda: (lambda q, k, v: ((s := q @ k.mT) @ v, s), *(randn(2, 60, 5) for _ in range(3))),
    "fold_batch_norm": lambda: (normed(nn.Linear(9, 8), nn.BatchNorm1d(8)), randn(2, 8, 9)),
    "channels_last": lambda: (F.conv2d, randn(2, 3, 9, 9), randn(4, 3, 3, 3)),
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


@pytest.mark.parametrize(
    "model",
    [
        lambda: Then(nn.Linear(20, 90), lambda y: (2 * y.float())[:, :-1].logsumexp(-1)),
        lambda: Then(nn.Linear(20, 90), lambda y: y[..., 3:60:2]),
        lambda: Then(nn.Linear(20, 90, bias=False), lambda y: y[1:, 2][:, :7]),
        lambda: lambda x: (x @ x[0].T.contiguous())[-1],
    ],
)
def test_only_the_kept_part_of_a_product_is_computed(model):
    subject = Subject(model(), randn(4, 33, 20))
    changed = rewrites.apply(subject.graph, rewrites.REWRITES["slice_before_product"])
    assert work_of(changed).float_flops < work_of(subject.graph).float_flops
    subject.assert_right(source.as_pytorch(changed), TRIALS)
