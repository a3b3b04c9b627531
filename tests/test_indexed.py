"""Quantised weights, gathered weights and scatters, against eager."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from subjects import SPECIAL, Subject, launches
from torch import nn, randn

from burnish.graph import rewrites

pytestmark = pytest.mark.triton


class Frozen(nn.Module):
    def __init__(self, function, *buffers):
        super().__init__()
        self.function = function
        for place, buffer in enumerate(buffers):
            self.register_buffer(f"buffer_{place}", buffer)

    def forward(self, *inputs):
        return self.function(*self.buffers(), *inputs)


def bytes_of(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def nibbles(packed, scales, x):
    codes = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), scales.shape[1], -1)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))


def words_with_zero_points(packed, zeros, scales, x):
    codes = (packed[:, None] >> torch.arange(0, 30, 3, device=x.device)[:, None]) & 7
    groups = torch.arange(x.shape[1], device=x.device) // 40
    return x @ ((codes.flatten(0, 1) - zeros[groups]) * scales[groups])


def table(packed, levels, x):
    codes = torch.cat([(packed >> shift) & 3 for shift in (0, 2, 4, 6)], 1)
    return F.linear(x, levels[codes.long()]).relu()


def with_offsets(packed, scales, offsets, x):
    codes = torch.cat([packed % 16, packed // 16], 1).view(len(packed), scales.shape[1], -1)
    return F.linear(x, (codes.to(x.dtype) * scales + offsets).flatten(1))


def signed_bytes(codes, scales, x):
    return F.linear(x, codes.to(x.dtype) * scales)


def bytes_with_zero_points(codes, zeros, scales, x):
    return F.linear(x, (codes.int() - zeros).to(x.dtype) * scales)


QUANTISED = {
    "4 bits in long groups": lambda: (Frozen(nibbles, bytes_of(470, 192), torch.rand(470, 3, 1).half()), 384),
    "4 bits with offsets": lambda: (Frozen(with_offsets, bytes_of(470, 160), *randn(2, 470, 5, 1).half()), 320),
    "4 bits in groups": lambda: (Frozen(nibbles, bytes_of(470, 160), torch.rand(470, 5, 1).half()), 320),
    "3 bits with zero points": lambda: (
        Frozen(
            words_with_zero_points,
            torch.randint(2**30, (28, 470)).int(),
            torch.randint(8, (7, 470)).int(),
            torch.rand(7, 470).half(),
        ),
        280,
    ),
    "2 bits through a table": lambda: (Frozen(table, bytes_of(470, 75), randn(4).half()), 300),
    "8 bits with zero points": lambda: (
        Frozen(bytes_with_zero_points, bytes_of(270, 260), bytes_of(270, 1), torch.rand(270, 1)),
        260,
    ),
    "8 bits with signs": lambda: (Frozen(signed_bytes, bytes_of(270, 260).view(torch.int8), torch.rand(270, 1)), 260),
    "8 bits through a table": lambda: (
        Frozen(lambda codes, levels, x: x @ levels[codes.long()], bytes_of(260, 270), randn(256)),
        260,
    ),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(QUANTISED, itertools.cycle([torch.bfloat16, torch.float16]))))
@pytest.mark.sampled
def test_codes_are_repacked_once_and_unpacked_in_the_product(name, dtype):
    model, width = QUANTISED[name]()
    subject = Subject(model.to(dtype), randn(5, width).to(dtype))
    for pick in (0, -1):
        tuned = subject.tuned(lambda _, menu, pick=pick: [s for s in menu.seeds if s.fields > 1][pick])
        candidate = subject.assert_right(tuned, SPECIAL)
        run = candidate.modules["region_0"].partition("def run(")[2]
        assert "_words" in run and "words_kernel" not in run and subject.left_to_pytorch == []


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_8_bit_weights_can_be_read_as_they_lie(dtype):
    subject = Subject(
        Frozen(signed_bytes, (randn(300, 260) * 20).to(dtype), torch.rand(300, 1).half()), randn(5, 260).half()
    )
    candidate = subject.assert_right(subject.tuned(lambda _, menu: next(s for s in menu.seeds if s.fields == 1)))
    assert "aten._to_copy" not in candidate.source and "_words" not in candidate.modules["region_0"]


def test_a_difference_of_bytes_wraps_as_it_does_in_pytorch():
    model = Frozen(
        lambda codes, x, zeros: F.linear(x, (codes - zeros).to(x.dtype)), bytes_of(270, 260).view(torch.int8)
    )
    Subject(model, randn(5, 260).half(), bytes_of(270, 1).view(torch.int8)).assert_right()


def experts(up, down, x, logits):
    share, chosen = logits.softmax(-1).topk(2)
    gate, value = torch.einsum("td,tkhd->tkh", x, up[chosen]).chunk(2, dim=-1)
    return (torch.einsum("tkh,tkdh->tkd", F.silu(gate) * value, down[chosen]) * share[..., None]).sum(1)


def adapters(a, b, x, which):
    return x + (x[:, None] @ a[which] @ b.index_select(0, which))[:, 0]


GATHERED = {
    "experts": lambda: (Frozen(experts, randn(5, 60, 40) / 6, randn(5, 40, 30) / 6), randn(37, 40), randn(37, 5)),
    "adapters": lambda: (
        Frozen(adapters, randn(3, 90, 12) / 9, randn(3, 12, 90)),
        randn(50, 90),
        torch.randint(3, (50,)),
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", GATHERED)
def test_rows_that_chose_one_expert_share_a_tile(name, dtype):
    model, *inputs = GATHERED[name]()
    subject = Subject(model.to(dtype), *(x.to(dtype) if x.is_floating_point() else x for x in inputs))
    kernels = launches(subject.assert_right(trials=SPECIAL))
    assert sum("by_expert_kernel" in kernel and "repair" not in kernel for kernel in kernels) == 2
    assert sum(kernel.startswith("rank") for kernel in kernels) == 1


SCATTERS = {
    "index_add": lambda to, at, w, x: torch.zeros_like(x).index_add(0, to, x[at] * w),
    "scatter_add": lambda to, at, w, x: x.scatter_add(
        0, to[:, None].expand(-1, x.shape[1]), x.index_select(0, at)
    ).relu(),
    "index_put": lambda to, at, w, x: x.index_put((to - 30,), (x[at] - x[to]).tanh() * w, accumulate=True),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_onto_fixed_places_needs_no_atomics(name):
    places = (29 * torch.rand(700) ** 6).long()  # one place gets most, and the last gets none
    subject = Subject(Frozen(SCATTERS[name], places, torch.randint(30, (700,)), torch.rand(700, 1)), randn(30, 21))
    subject.rewrite(rewrites.sort_scatter)
    candidate = subject.assert_right(trials=SPECIAL)
    assert len(launches(candidate)) == 2 and "atomic" not in candidate.modules["region_0"]
    assert "each lane summing its own segment" in candidate.modules["region_0"]
    if name == "index_put":
        subject.assert_right(subject.tuned(lambda key, menu: next(own for own in menu.seeds if own.segments)))


@pytest.mark.parametrize("corners", [False, True])
def test_a_sample_at_nan_is_clamped_to_the_border_as_in_pytorch(corners):
    def sample(x, grid):
        return torch.nn.functional.grid_sample(x, grid, padding_mode="border", align_corners=corners) * 2

    grid = torch.randn(2, 5, 6, 2)
    grid[0, 1, 2, 0], grid[1, 3, 3, 1], grid[1, 0, 0, 0] = torch.nan, torch.nan, torch.inf
    subject = Subject(sample, torch.randn(2, 3, 7, 9), grid)
    assert subject.left_to_pytorch == []
    torch.testing.assert_close(subject.run(subject.candidate())[0], sample(*subject.inputs))
