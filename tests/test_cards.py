"""Each skeleton's likeliest kernels compile for cards that are not here, within their limits."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from commands import environment
from torch import nn, randn

from burnish.compiler.compile import Choice, RegionCompiler, regions_of
from burnish.compiler.form import Form
from burnish.device import offline
from burnish.device.cards import TARGETS
from burnish.graph.capture import capture
from burnish.problem.problem import Instance, Settings
from burnish.runtime import binding
from burnish.search.tuner import screened

CARDS = ("a100", "l40s", "b200", "mi300x")
PROGRAMS = {
    "rows": lambda: (lambda x: (x.tanh() * x.sigmoid()).softmax(-1), randn(40, 3000).bfloat16()),
    "contraction": lambda: (lambda a, b: F.gelu(a @ b), randn(1000, 520).bfloat16(), randn(520, 2048).bfloat16()),
    "split": lambda: (torch.matmul, randn(500, 256), randn(256, 500)),
    "stream": lambda: (lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), randn(4, 8, 500, 64).half()),
    "convolution": lambda: (nn.Conv2d(32, 64, 3, padding=1).half(), randn(8, 32, 28, 28).half()),
    "window": lambda: (lambda x: F.max_pool2d(x, 3, 1), randn(8, 8, 200, 200)),
    "ordering": lambda: (lambda x: (x.topk(3)[0], x.sort()[0].cummax(-1)[1], x.logcumsumexp(-1)), randn(900, 100)),
    "wavefront": lambda: (nn.LSTM(64, 100, 2).bfloat16(), randn(9, 10, 64).bfloat16()),
}


def compile_all(card, names):
    for name in names:
        model, *inputs = PROGRAMS[name]()
        with torch.no_grad():
            graph = capture(Instance(binding.as_module(model), tuple(inputs), {}, Settings())).graph
        (region,) = (own for own in regions_of(graph).regions if own.reads)
        compiler = RegionCompiler(region.graph, card)
        candidate = compiler.compile(
            Choice(Form(spreads=True)) if name == "wavefront" else next(compiler.starts())
        ).candidate
        kernels = offline.compile_for(card, candidate, *region.graph.arguments, False)
        assert kernels and screened(kernels) is None, (name, kernels)


@pytest.mark.triton
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.sampled
def test_kernels_compile_for(card):
    """One process cannot both interpret and compile. By default each card takes half of the programs."""
    names = list(PROGRAMS)[CARDS.index(card) % 2 :: 2] if "BURNISH_TEST_PROGRAMS" not in os.environ else PROGRAMS
    done = subprocess.run([sys.executable, __file__, card, *names], env=environment(TRITON_INTERPRET="0"))
    assert done.returncode == 0


if __name__ == "__main__":
    compile_all(TARGETS[sys.argv[1]], sys.argv[2:])
