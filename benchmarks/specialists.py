"""Burnish beside kernels that specialists wrote, on one operator of the suite. Prints a line of JSON for each.

    python benchmarks/specialists.py attention_softcap_window

It needs a GPU, liger-kernel for Liger's, and helion for Helion's. Several may run at once: they take turns on the card.
Each specialist gets its weights repacked and its block mask built beforehand, untimed. Helion tunes its kernels for
HELION_AUTOTUNE_BUDGET_SECONDS, or else until it is done.
"""

import contextlib
import functools
import json
import runpy
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import burnish
from burnish.device.lock import exclusive
from burnish.errors import describe
from burnish.judge.timing import race
from burnish.runtime.trees import tensors_in
from burnish.store.store import default_home

LOCK = default_home() / "gpu-0.lock"


def flex_window(problem, model):
    window, length, attend = problem["window"], problem["length"], torch.compile(flex_attention, dynamic=False)
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < window), None, None, length, length)
    return lambda q, k, v: attend(q, k, v, lambda s, *_: 50 * torch.tanh(s / 50), mask, enable_gqa=True)


def gated(attend):
    @torch.compile(dynamic=False)
    def forward(q, k, v, gate, bias, keep):
        return gate.sigmoid() * attend(*(x.transpose(1, 2) for x in (q, k, v)), bias, keep).transpose(1, 2)

    return lambda problem, model: forward


def flex_bias(q, k, v, bias, keep):
    return flex_attention(q, k, v, lambda s, r, h, i, j: s + bias[h, i, j] + 1e9 * (keep[r, j] - 1))


def sdpa_bias(q, k, v, bias, keep):
    return F.scaled_dot_product_attention(q, k, v, bias + 1e9 * (keep[:, None, None] - 1))


def liger_norm(problem, model):
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return lambda x, residual: LigerFusedAddRMSNormFunction.apply(x, residual, model.weight, 1e-6)


def liger_loss(problem, model):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return functools.partial(LigerFusedLinearCrossEntropyLoss(reduction="none"), model.head.weight.detach())


def helion(name):
    def make(problem, model):
        import helion_kernels

        return functools.partial(getattr(helion_kernels, name), *map(torch.Tensor.detach, model.parameters()))

    return make


def pytorch_int4(problem, model):
    packed = torch._convert_weight_to_int4pack(model.packed << 4 | model.packed >> 4, 8)
    scales = model.scales[..., 0].T
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, problem["group"], scales_and_zeros)


def grouped_matmul(problem, model):
    top, experts = problem["top_k"], torch.arange(problem["experts"], device="cuda")

    @torch.compile(dynamic=False)
    def forward(x, logits):
        share, chosen = logits.softmax(-1).topk(top)
        share = (share / share.sum(-1, keepdim=True)).to(x.dtype)
        order = chosen.flatten().argsort()
        ends = (chosen.flatten() <= experts[:, None]).sum(1).int()
        gate, up = F.grouped_mm(x[order // top], model.up.mT, offs=ends).chunk(2, -1)
        y = F.grouped_mm(F.silu(gate) * up, model.down.mT, offs=ends)
        return (torch.empty_like(y).index_copy(0, order, y).view(len(x), top, -1) * share[..., None]).sum(1)

    return forward


SPECIALISTS = {
    "attention_softcap_window": {"FlexAttention": flex_window},
    "attention_pair_bias": {"FlexAttention": gated(flex_bias), "SDPA": gated(sdpa_bias)},
    "add_rmsnorm": {"Liger": liger_norm, "Helion": helion("add_rmsnorm")},
    "softmax_wide": {"Helion": helion("capped_softmax")},
    "linear_cross_entropy": {"Liger": liger_loss},
    "int4_linear": {"PyTorch's int4 matmul": pytorch_int4},
    "moe": {"PyTorch's grouped matmul": grouped_matmul},
}


def distance(got, expected):
    got, expected = (tensors_in(results)[0].float() for results in (got, expected))
    return float((got - expected).norm() / expected.norm())


def main(name):
    problem = runpy.run_path(str(Path(__file__).parents[1] / f"workloads/ops/{name}.py"))
    torch.set_grad_enabled(False)
    with torch.device("cuda"):
        model, inputs = problem["Model"]().eval(), problem["get_inputs"]()
    ours = functools.partial(burnish.optimize(model, *inputs, strict=True), *inputs)
    for label, make in SPECIALISTS[name].items():
        row = {"problem": name, "specialist": label, "card": torch.cuda.get_device_name()}
        try:
            calls = {"burnish": ours, "theirs": functools.partial(make(problem, model), *inputs)}
            with exclusive(LOCK) if label == "Helion" else contextlib.nullcontext():  # its first call times kernels
                results = {side: call() for side, call in calls.items()}
            with exclusive(LOCK):
                for side, timing in zip(calls, race(list(calls.values()), "cuda", 0.4, both_ways=True)):
                    row[side] = {"seconds": timing.seconds, "from_eager": distance(results[side], model(*inputs))}
        except Exception as error:
            row["failure"] = describe(error)
        print(json.dumps(row))


if __name__ == "__main__":
    main(sys.argv[1])
