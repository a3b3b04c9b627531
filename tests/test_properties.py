"""Random programs at odd sizes, under random schedules, against eager."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from subjects import Subject, every_opening

from burnish.graph import source
from burnish.search.schedules import ScheduleProposer

pytestmark = pytest.mark.triton

SEEDS = range(int(os.environ.get("BURNISH_TEST_PROGRAMS", "40")))
SIZES = [1, 2, 3, 4, 6, 7, 12, 16, 17, 24, 33, 40]


class Program:
    """Each step takes earlier values by number, so the same steps can be replayed on any tensors."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtype = self.random.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        self.inputs, self.steps, self.shapes = [], [], []
        self.new_input([self.random.choice(SIZES) for _ in range(self.random.randint(2, 3))])
        kinds = [self.unary, self.binary, self.binary, self.view, self.view, self.move, self.reduce, self.normalise]
        others = [self.product, self.product, self.order, self.scatter]
        for _ in range(self.random.randint(2, 7)):
            recent = self.random.choice([len(self.steps) - 1] * 3 + [self.random.randrange(len(self.steps))])
            if len(self.shapes[recent]) and math.prod(self.shapes[recent]) < 20000:
                self.random.choice([*kinds, *others])(recent, list(self.shapes[recent]))
        self.outputs = sorted({len(self.steps) - 1, self.random.randrange(len(self.steps))})

    def __call__(self, *inputs):
        values = self.values(inputs)
        return [values[number] * 1.5 for number in self.outputs]

    def values(self, inputs):
        values = []
        for function, operands in self.steps:
            values.append(inputs[operands] if function is None else function(*(values[n] for n in operands)))
        return values

    def add(self, function, operands):
        self.steps.append((function, operands))
        self.shapes.append(self.values(self.inputs)[-1].shape)
        return len(self.steps) - 1

    def new_input(self, shape, scale=1.0):
        order = self.random.sample(range(len(shape)), len(shape)) if self.random.random() < 0.3 else range(len(shape))
        stored = torch.randn([shape[dim] for dim in order]) * scale
        self.inputs.append(stored.to(self.dtype).permute([list(order).index(dim) for dim in range(len(shape))]))
        return self.add(None, len(self.inputs) - 1)

    def unary(self, x, shape):
        self.add(self.random.choice([torch.tanh, F.silu, F.gelu, torch.relu, torch.neg, torch.sin, torch.abs]), [x])

    def binary(self, x, shape):
        same = [n for n, other in enumerate(self.shapes) if len(other) == len(shape) and n != x]
        same = [n for n in same if all(a in (b, 1) or b == 1 for a, b in zip(self.shapes[n], shape))]
        y = self.random.choice(same) if same else self.new_input([self.random.choice([s, s, 1]) for s in shape])
        self.add(self.random.choice([torch.add, torch.mul, torch.maximum, torch.sub]), [x, y])

    def view(self, x, shape):
        dim, order = self.random.randrange(len(shape)), self.random.sample(range(len(shape)), len(shape))
        factor = self.random.choice([n for n in range(1, shape[dim] + 1) if shape[dim] % n == 0])
        start, step = self.random.randrange(shape[dim]) // 2, self.random.randint(1, 3)
        choices = [
            lambda t: t.permute(order),
            lambda t: t.unflatten(dim, (factor, -1)),
            lambda t: t.flatten(max(dim - 1, 0), dim),
            lambda t: t.reshape(shape[::-1]),
            lambda t: t[(slice(None),) * dim + (slice(start, None, step),)],
        ]
        self.add(self.random.choice(choices), [x])

    def move(self, x, shape):
        dim, amount = self.random.randrange(len(shape)), self.random.randint(1, 5)
        choices = [
            lambda t: t.roll(amount, dim),
            lambda t: t.flip(dim),
            lambda t: F.pad(t, (amount, 1), value=0.5),
            lambda t: torch.cat([t, t.cos()], dim),
            lambda t: t.repeat_interleave(2, dim),
            lambda t: t.index_select(dim, torch.arange(9, device=t.device) * amount % shape[dim]),
        ]
        self.add(self.random.choice(choices), [x])

    def reduce(self, x, shape):
        dims = self.random.sample(range(len(shape)), self.random.randint(1, min(2, len(shape))))
        function = self.random.choice([torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp])
        keep = self.random.random() < 0.6
        self.add(lambda t: function(t, dims, keepdim=keep), [x])

    def normalise(self, x, shape):
        dim = self.random.randrange(len(shape))
        choices = [lambda t: t.softmax(dim), lambda t: t.cumsum(dim), lambda t: t - t.mean(dim, keepdim=True)]
        self.add(self.random.choice(choices + [lambda t: F.layer_norm(t, shape[-1:])] * (shape[-1] > 4)), [x])

    def order(self, x, shape):
        dim = self.random.randrange(len(shape))
        count, largest = self.random.randint(1, min(shape[dim], 5)), self.random.random() < 0.5
        choices = [
            lambda t: t.topk(count, dim, largest)[0],
            lambda t: t.sort(dim, largest)[0],
            lambda t: t.kthvalue(count, dim)[0],
            lambda t: t.cummax(dim)[0],
            lambda t: t.logcumsumexp(dim),
        ]
        if 1 < shape[dim] <= 64:
            self.add(self.random.choice(choices), [x])

    def scatter(self, x, shape):
        dim, count = self.random.randrange(len(shape)), self.random.choice([2, 12])

        def places(t):
            return (
                (torch.arange(t.numel(), device=t.device) * 5 % shape[dim])
                .view(shape)
                .narrow(dim, 0, min(count, shape[dim]))
            )

        choices = [
            lambda t: t.scatter(dim, places(t), 0.5),
            lambda t: F.adaptive_avg_pool1d(t.reshape(-1, shape[-1]), 5),
        ]
        if self.dtype == torch.float32:
            choices += [
                lambda t: t.scatter_add(dim, places(t), t.cos()),
                lambda t: t.scatter_reduce(dim, places(t), t.cos(), "amax", include_self=count == 2),
            ]
        self.add(self.random.choice(choices), [x])

    def product(self, x, shape):
        batch = shape[:-2] if self.random.random() < 0.5 else []
        self.add(torch.matmul, [x, self.new_input([*batch, shape[-1], self.random.choice(SIZES)], shape[-1] ** -0.5)])


def any_schedule(compiler, chooser):
    proposer = ScheduleProposer(compiler)
    compiled = proposer.made[chooser.choice(every_opening(proposer)).digest]
    options = [(key, other) for key, menu in compiled.menus.items() for other in (*menu.neighbours, *menu.seeds)]
    return proposer.compiled(compiled.choice.changed(dict(chooser.sample(options, min(len(options), 1))))).candidate


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed):
    torch.manual_seed(seed)
    program = Program(seed)
    subject = Subject(lambda *inputs: program(*inputs), *program.inputs)
    assert subject.left_to_pytorch == []
    subject.assert_right(subject.candidate(), constant=True)
    chosen = {key: any_schedule(compiler, program.random) for key, compiler in subject.compilers.items()}
    subject.assert_right(source.plan(subject.layout, chosen, "random schedules"), constant=True)
