"""The rows skeleton, against eager."""

import pytest
import torch
import torch.nn.functional as F
from subjects import CARD, SPECIAL, Subject, launches
from torch import nn, randn

from burnish.compiler.skeletons.rows import RowsSchedule

pytestmark = pytest.mark.triton


def add_rmsnorm(x, residual, weight):
    residual = x + residual
    h = residual.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype), residual


def image():
    return randn(3, 12, 7, 9)


ONE_KERNEL = {
    "broadcast": lambda: (lambda x, y: (x * y + 1).relu(), randn(5, 1, 33), randn(7, 1)),
    "transpose": lambda: (lambda x, y: x.T.contiguous() + y, randn(45, 70), randn(70, 45)),
    "strided": lambda: (lambda x: x[1:, ::3].sin(), randn(9, 50)),
    "softmax": lambda: (lambda x: x.softmax(-1), randn(37, 100)),
    "softmax over channels": lambda: (lambda x: x.softmax(1), image()),
    "log_softmax": lambda: (lambda x: (x * 3).log_softmax(0), randn(21, 40)),
    "logsumexp": lambda: (lambda x: x.logsumexp((1, 3)), image()),
    "add_rmsnorm": lambda: (add_rmsnorm, *(randn(shape).bfloat16() for shape in [(19, 200), (19, 200), (200,)])),
    "layer_norm": lambda: (nn.LayerNorm(90), randn(2, 11, 90) + 100),
    "rms_norm": lambda: (nn.RMSNorm(48).half(), randn(30, 48).half()),
    "group_norm": lambda: (nn.GroupNorm(4, 12), image()),
    "group_norm, channels last": lambda: (nn.GroupNorm(3, 12), image().to(memory_format=torch.channels_last)),
    "instance_norm": lambda: (nn.InstanceNorm2d(12, affine=True), image()),
    "batch_norm": lambda: (nn.BatchNorm2d(12).eval(), image()),
    "normalize": lambda: (lambda x: F.normalize(x, dim=1), randn(40, 77)),
    "variance": lambda: (lambda x: (x.std(1), x.mean(1)), randn(70, 31)),
    "argmax": lambda: (lambda x: (*x.max(1), x.argmin(1)), randn(33, 65)),
    "argmax of all": lambda: (lambda x: x.argmax(), randn(13, 17)),
    "product": lambda: (lambda x: (1 + x / 9).prod(1), randn(70, 12)),
    "any": lambda: (lambda x: ((x > 2).any(1), (x < 2).all(1), (x > 0).sum(1)), randn(70, 40)),
    "cumsum": lambda: (lambda x: x.cumsum(1) * 2, randn(9, 130)),
    "cumprod down": lambda: (lambda x: (1 + x / 9).cumprod(0), randn(19, 70)),
    "cumsum from the end": lambda: (lambda x: x.flip(1).cumsum(1).flip(1), randn(9, 130)),
    "softmax, flipped": lambda: (lambda x: x.softmax(2).flip(0, 2) + x, randn(3, 5, 40)),
    "cumsum of softmax": lambda: (lambda x: x.softmax(1).cumsum(1), randn(9, 50)),
    "cat and pad": lambda: (
        lambda x, y: F.pad(torch.cat([x.exp(), y], 1), (2, 1, 0, 3), value=2.0),
        randn(6, 5),
        randn(6, 9),
    ),
    "roll and flip": lambda: (lambda x: x.roll((2, -1), (0, 1)) - x.flip(1).repeat(1, 1), randn(11, 14)),
    "max_pool": lambda: (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), image()),
    "avg_pool": lambda: (lambda x: F.avg_pool2d(x, 4, 2, 1), image()),
    "embedding": lambda: (nn.Sequential(nn.Embedding(50, 24), nn.LayerNorm(24)), torch.randint(50, (6, 5))),
    "index": lambda: (
        lambda x, i, j: x[i, :, j] + 1,
        randn(5, 30, 7),
        torch.tensor([0, -1, 3]),
        torch.tensor([6, 2, -7]),
    ),
    "cross_entropy": lambda: (
        lambda x, y: F.cross_entropy(x, y, reduction="none"),
        randn(70, 45),
        torch.randint(45, (70,)),
    ),
    "triangle": lambda: (lambda x: x.tril(1).masked_fill(x > 1, -2.0), randn(13, 15)),
    "integers": lambda: (lambda i: (i // 7, i % -5, (i >> 1) & 3, i.float() / 3), torch.randint(-99, 99, (9, 40))),
    "matrix times vector": lambda: (lambda w, x: (w @ x).tanh(), randn(70, 150), randn(150) / 9),
    "all pairs": lambda: (lambda p: ((p[None] - p[:, None]).pow(2).sum(-1) + 1).pow(-1.5).sum(1), randn(70, 3)),
    "quantise": lambda: (lambda x: (x / (x.abs().amax(1, keepdim=True) / 127)).round().to(torch.int8), randn(9, 70)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_fuses_into_one_kernel(name):
    subject = Subject(*ONE_KERNEL[name]())
    assert subject.left_to_pytorch == []
    assert len(launches(subject.assert_right())) == 1


ACTIVATIONS = [
    *(F.silu, F.mish, F.gelu, F.softplus, F.elu, F.selu, F.hardswish, F.hardsigmoid, F.hardtanh, F.leaky_relu),
    *(F.softsign, F.logsigmoid, F.relu6, torch.tanh, torch.sigmoid, torch.erf, torch.exp, torch.expm1, torch.sign),
    *(torch.cos, torch.floor, torch.round, torch.nan_to_num, lambda x: F.gelu(x, approximate="tanh")),
    *(
        lambda x: x.abs().log1p(),
        lambda x: x.abs() ** 0.3,
        lambda x: 2**x,
        lambda x: x % 1.5,
        lambda x: x.clamp(min=-1),
    ),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations_on_every_kind_of_input(dtype):
    from burnish.judge.draws import TRIALS

    subject = Subject(lambda x: [function(x) for function in ACTIVATIONS], randn(5, 200).to(dtype))
    assert subject.left_to_pytorch == []
    subject.assert_right(trials=TRIALS)


SCHEDULES = [
    RowsSchedule(1, 512, 4),
    RowsSchedule(4, 64, 2),
    RowsSchedule(2, 64, 2, lanes=True),
    RowsSchedule(1, 128, 1, parts=3),
    RowsSchedule(4, 32, 1, parts=3, lanes=True),
    RowsSchedule(2, 16, 1, parts=19),
]
LONG_ROWS = {
    "softmax": lambda x: (3 * x.tanh()).softmax(1),
    "moments": lambda x: F.layer_norm(x, x.shape[1:]),
    "argmin": lambda x: tuple(x.round().min(1)),
    "cumsum": lambda x: x.cumsum(1),
    "two passes": lambda x: (x - x.mean(1, keepdim=True)).abs().amax(1),
}


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize("name", LONG_ROWS)
@pytest.mark.sampled
def test_every_way_along_a_row(name, schedule):
    subject = Subject(LONG_ROWS[name], randn(7, 300))
    subject.assert_right(subject.with_rows(schedule), SPECIAL)


@pytest.mark.parametrize("name", ["softmax", "moments", "two passes"])
def test_programs_that_exchange_results_read_the_row_once(name):
    subject = Subject(LONG_ROWS[name], randn(7, 300))
    candidate = subject.assert_right(
        subject.with_rows(RowsSchedule(1, 64, 1, parts=5, exchange=True, early=CARD.has_tma)), SPECIAL
    )
    assert candidate.modules["region_0"].count("tl.load(x_ptr") == 1


def test_ties_go_to_the_first_index_under_every_schedule():
    x = randn(7, 300).round()
    subject = Subject(lambda x: x.argmin(1), x)
    for schedule in SCHEDULES:
        assert torch.equal(subject.run(subject.with_rows(schedule))[0].cpu(), x.argmin(1))


def test_masked_rows_of_a_softmax_stay_zero():
    x = randn(7, 300)
    x[:, :200] = -torch.inf
    subject = Subject(lambda x: x.softmax(1), x)
    for schedule in (*SCHEDULES, RowsSchedule(1, 64, 1, parts=5, exchange=True, streams=True)):
        torch.testing.assert_close(subject.run(subject.with_rows(schedule))[0].cpu(), x.softmax(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.norm(),
        lambda x: x.sum(0) + x.sum(1)[:1],
        lambda x: F.mse_loss(x, x.flip(0)),
        lambda x: x.flip(1).cumsum(1).flip(1),
        lambda x: x - x.mean(0) - x.mean(1, keepdim=True),
    ],
)
def test_programs_of_several_kernels(function):
    Subject(function, randn(70, 130)).assert_right()


def test_batch_norm_in_training_updates_its_buffers():
    subject = Subject(nn.BatchNorm2d(12), image())
    assert set(subject.graph.state.values()) == {"running_mean", "running_var", "num_batches_tracked"}
    assert subject.left_to_pytorch == []
    subject.assert_right()


def test_scatter_add():
    subject = Subject(
        lambda x, i: torch.zeros_like(x).index_add(0, i, x * 2).relu(), randn(30, 20), torch.randint(30, (30,))
    )
    assert subject.left_to_pytorch == []
    subject.assert_right()


def test_unknown_operators_stay_pytorch_calls():
    subject = Subject(lambda x: torch.fft.rfft(x.relu() + 1).abs().i0().exp(), randn(5, 32) / 32)
    assert "fft_rfft" in subject.left_to_pytorch and "i0" in subject.left_to_pytorch
    subject.assert_right()


@pytest.mark.parametrize("reduction", [0, 1, 2])
def test_the_gradient_of_a_loss_over_classes_is_fused(reduction):
    def backward(gradient, x, target, weight):
        weight = weight if reduction else None
        sparse = torch.ops.aten.nll_loss_backward(gradient, x, target, weight, reduction, 3, x.abs().mean())
        return sparse - x.exp() * sparse.sum(1, keepdim=True)

    target = torch.tensor([0, 3, 6, 3, 2])
    subject = Subject(backward, torch.randn(() if reduction else (5,)), torch.randn(5, 7), target, torch.rand(7))
    assert subject.left_to_pytorch == []
    subject.assert_right()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 9, 11), ([3, 3], [2, 2], [1, 1], [1, 1], False)),
        ((3, 9, 8), ([2, 3], [], [0, 0], [1, 1], True)),
        ((1, 2, 9, 8), ([2, 2], [3, 1], [1, 0], [1, 2], False)),
        ((1, 2, 5, 6, 7), ([2] * 3, [2] * 3, [0] * 3, [1] * 3, True)),
    ],
)
def test_the_gradient_of_a_max_pool_is_gathered(shape, options):
    name = f"max_pool{len(options[0])}d_with_indices"

    def backward(x):
        y, indices = getattr(torch.ops.aten, name)(x, *options)
        return getattr(torch.ops.aten, f"{name}_backward")(y.cos(), x, *options, indices)

    subject = Subject(backward, torch.randn(shape))
    assert f"{name}_backward" not in subject.left_to_pytorch
    subject.assert_right()


def test_the_gradient_of_a_softmax_keeps_its_infinities():
    def gradient(given, x):
        return torch.ops.aten._softmax_backward_data(given, x.sigmoid(), 1, x.dtype)

    Subject(gradient, randn(9, 70), randn(9, 70)).assert_right(trials=SPECIAL)
