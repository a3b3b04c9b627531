"""Pools, sums and upsampling that become part of a convolution."""

import random

import pytest
import torch
import torch.nn.functional as F
from rewriting import With, calls, cases, declines, flops, rewritten, subject_of, upsampled
from subjects import DEVICE, Then
from torch import nn, randn

from burnish.graph import rewrites
from burnish.graph.execute import bind, execute

POOLED = {
    "odd sizes": lambda: (nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.AvgPool2d(2)), randn(2, 3, 13, 15)),
    "overlapping windows": lambda: (nn.Sequential(nn.Conv1d(4, 6, 5, groups=2), nn.AvgPool1d(3, 2)), randn(3, 4, 50)),
    "a chain, through a norm": lambda: (
        nn.Sequential(nn.ConvTranspose2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.AvgPool2d(2), nn.AvgPool2d(2)).eval(),
        randn(2, 3, 14, 17),
    ),
    "still transposed": lambda: (
        With(
            lambda conv, s, x: F.avg_pool2d(conv(x) * s / 3 - 1, 2),
            nn.ConvTranspose2d(4, 6, 5, 4, 1, 1, 2),
            randn(6, 1, 1),
        ),
        randn(2, 4, 5, 6),
    ),
    "adaptive, unbatched": lambda: (
        nn.Sequential(nn.Conv2d(3, 8, 4, padding="same"), nn.AdaptiveAvgPool2d((4, 6))),
        randn(3, 12, 12),
    ),
    "its own divisor": lambda: (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False, divisor_override=3)),
        randn(2, 3, 12, 12),
    ),
}


@cases(POOLED)
def test_an_average_pool_becomes_part_of_a_convolution(name, dtype):
    subject = subject_of(*POOLED[name](), dtype=dtype)
    graph = rewritten(subject, "pool_into_convolution")
    assert len(set(calls(graph)) - {"constant_pad_nd", "clone"}) == 1
    assert flops(graph) < flops(subject.graph)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: (nn.Conv2d(3, 8, 3), nn.AvgPool2d(2, ceil_mode=True)),  # the last window hangs over
        lambda: (nn.Conv2d(3, 8, 3), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        lambda: (nn.Conv2d(3, 8, 3), nn.AvgPool2d(3, 1)),  # more work
        lambda: (nn.Conv2d(3, 8, 2, dilation=3), nn.AvgPool2d(2)),  # gaps between the taps
        lambda: (nn.ConvTranspose2d(3, 8, 3, 3), nn.AvgPool2d(2)),
        lambda: (nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AvgPool2d(2)),
        lambda: (nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(4)),
        lambda: (nn.Conv2d(3, 8, 3), nn.AvgPool3d(2)),
    ],
)
def test_a_pool_stays_where_no_one_convolution_does_as_well(layers):
    assert declines("pool_into_convolution", nn.Sequential(*layers()), randn(2, 3, 11, 11))


PARTLY_SUMMED = {
    "height": lambda: (Then(nn.Conv2d(4, 24, 3, 2, 1, groups=2), lambda y: y.mean(2)), randn(3, 4, 31, 9)),
    "depth, through a norm": lambda: (
        Then(nn.Sequential(nn.ConvTranspose3d(4, 8, 3, 2, 1, 1), nn.BatchNorm3d(8)), lambda y: y.mean(2, True)).eval(),
        randn(2, 4, 15, 4, 5),
    ),
    "channels": lambda: (Then(nn.Conv2d(4, 24, 3, padding="same", groups=2), lambda y: y.sum(1)), randn(3, 4, 9, 9)),
    "channels and width": lambda: (
        Then(nn.ConvTranspose2d(4, 24, 3, 2, groups=4), lambda y: y.mean((1, 3))),
        randn(9, 4, 9, 9),
    ),
    "batch": lambda: (Then(nn.Conv1d(4, 24, 3), lambda y: y.sum(0)), randn(9, 4, 19)),
    "depthwise image": lambda: (Then(nn.Conv2d(24, 24, 3, groups=24), lambda y: y.mean((2, 3))), randn(9, 24, 9, 9)),
    "a pool of single taps": lambda: (nn.Sequential(nn.Conv2d(8, 8, 1), nn.AvgPool2d(2)), randn(2, 8, 10, 10)),
}


@cases(PARTLY_SUMMED)
def test_a_sum_over_some_dimensions_shrinks_a_convolution(name, dtype):
    subject = subject_of(*PARTLY_SUMMED[name](), dtype=dtype)
    assert flops(rewritten(subject, "sum_before_product")) <= flops(subject.graph) / 4


UPSAMPLED = {
    "2D": lambda: (upsampled(nn.Conv2d(8, 8, 3, padding=1), 2), randn(2, 8, 7, 9)),
    "1D": lambda: (upsampled(nn.Conv1d(8, 6, 5, groups=2), 3, "nearest-exact"), randn(2, 8, 17)),
    "3D": lambda: (upsampled(nn.Conv3d(4, 8, 3, padding="same"), (1, 2, 2)), randn(2, 4, 3, 4, 5)),
    "to a size": lambda: (
        Then(nn.Conv2d(8, 16, 3), lambda y: y, lambda x: F.interpolate(x, (14, 27))),
        randn(2, 8, 7, 9),
    ),
    "repeats": lambda: (
        Then(nn.Conv2d(8, 8, 3, padding=1), lambda y: y, lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, -1)),
        randn(2, 8, 7, 9),
    ),
}


@cases(UPSAMPLED, [torch.bfloat16])  # on a CPU, PyTorch's transposed convolutions add up fp16 in fp16
def test_upsampling_becomes_part_of_a_convolution(name, dtype):
    if dtype == torch.bfloat16 and DEVICE == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("without oneDNN's bfloat16, they add that up in 16 bits too")
    (only,) = calls(rewritten(subject_of(*UPSAMPLED[name](), dtype=dtype), "upsample_into_convolution"))
    assert only.startswith("conv_transpose")


@pytest.mark.parametrize(
    "before",
    [
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.interpolate(x, scale_factor=2.2),  # twice the size, but not each pixel twice
        lambda x: x[:, :2].repeat_interleave(2, 1),
        lambda x: x.repeat(1, 1, 2, 2),
    ],
)
def test_other_resampling_stays(before):
    assert declines("upsample_into_convolution", Then(nn.Conv2d(4, 8, 3), lambda y: y, before), randn(2, 4, 4, 4))


def random_geometry(rng):
    """A rewrite's name, and a model and an input that it might fit."""
    rank, groups = rng.choice([1, 1, 1, 2, 2, 3]), rng.choice([1, 2])

    def some(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    options = {
        "stride": some(1, 1, 2, 2, 4),
        "padding": some(0, 1, 2, 3),
        "dilation": some(1, 1, 1, 2),
        "groups": groups,
    }
    if transposed := rng.random() < 0.5:
        options["output_padding"] = tuple(map(rng.randrange, options["stride"]))
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(4, 6, some(1, 2, 3, 4, 5), **options)
    name, x = rng.choice(["pool", "pool", "upsample", "sum"]), randn(2, 4, *some(*range(18, 25)))
    if name == "pool":
        pool = getattr(nn, f"AvgPool{rank}d")(some(2, 3), rng.choice([None, some(2, 4)]), ceil_mode=rng.random() < 0.2)
        return "pool_into_convolution", nn.Sequential(layer, pool), x
    if name == "upsample":
        return "upsample_into_convolution", upsampled(layer, some(2.0, 3.0, 4.0)), x
    dims = rng.sample(range(rank + 2), rng.choice([1, 2]))
    return "sum_before_product", Then(layer, lambda y: y.sum(dims)), x


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(2))
def test_random_geometries_agree_with_eager_and_spread_nan_no_further(seed):
    rng, fitted = random.Random(seed), []
    for _ in range(45):
        name, model, x = random_geometry(rng)
        x.view(-1)[rng.randrange(x.numel())] = torch.nan
        subject = subject_of(model, x, dtype=torch.float64)
        if graph := rewrites.apply(subject.graph, rewrites.REWRITES[name]):
            fitted.append(name)
            (got,) = execute(graph, bind(graph, subject.tensors, subject.inputs))
            torch.testing.assert_close(got, model(*subject.inputs), equal_nan=True, msg=f"{name}: {model}")
    assert len(fitted) > 22 and len(set(fitted)) == 3


@pytest.mark.parametrize("pool", [nn.AvgPool2d(2), nn.AvgPool2d(3, 2), nn.AdaptiveAvgPool2d((3, 4))])
def test_a_pool_goes_before_a_convolution_with_one_tap(pool):
    subject = subject_of(nn.Sequential(nn.Conv2d(6, 10, 1, groups=2), pool), randn(2, 6, 9, 12))
    graph = rewritten(subject, "pool_into_convolution")
    assert "pool" in calls(graph)[0] and flops(graph) < flops(subject.graph) / 3
