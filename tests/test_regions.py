"""Where a whole model is cut into regions, and what it keeps of its weights."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from rewriting import With
from subjects import SPECIAL, Subject, launches
from torch import nn, randn

from burnish.graph import rewrites
from burnish.graph.floor import activation_bytes
from burnish.runtime import trees

pytestmark = pytest.mark.triton


def stored(subject):
    return [region.graph.metas[ref.name] for region in subject.layout.regions for ref in region.graph.outputs]


def by_library(q, mask):
    return F.scaled_dot_product_attention(q, q, q, mask)


def by_hand(q, mask):
    return (q @ q.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ q


@pytest.mark.parametrize("attend", [by_library, by_hand])
def test_a_mask_that_layers_share_is_never_stored(attend):
    def model(mix, q, keep):
        place, batch = (torch.arange(size, device=q.device) for size in keep.shape[::-1])
        mask = (place[:, None] >= place) & keep[batch[:, None, None, None], place]
        for _ in range(3):
            q = mix(attend(q, mask))
        return q

    keep = torch.arange(70) < torch.tensor([[70], [41]])
    subject = Subject(With(model, nn.Linear(16, 16)).bfloat16(), randn(2, 2, 70, 16).bfloat16(), keep)
    assert not any(meta.dtype == torch.bool and meta.numel >= 70 * 70 for meta in stored(subject))
    subject.assert_right(subject.first())


def test_a_mask_keeps_the_value_that_its_source_had():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(16, 16)
            self.register_buffer("seen", torch.tensor([9]))

        def forward(self, q):
            mask = (torch.arange(20, device=q.device) <= self.seen).expand(20, 20)
            q = self.mix(by_library(q, mask))
            self.seen.index_add_(0, self.seen * 0, self.seen * 0 + 5)
            return by_library(q, mask)

    subject = Subject(Counting(), randn(1, 2, 20, 16))
    subject.assert_right(subject.first())


def test_positions_that_come_out_the_same_everywhere_are_a_constant():
    def model(x):
        place = torch.arange(x.shape[-1], device=x.device)
        return x * ((place.diff(prepend=place[:1] - 1) != 1).cumsum(0) + place.cumsum(0))

    subject = Subject(model, randn(3, 40))
    subject.rewrite(rewrites.REWRITES["drop_dead_work"])
    assert [node.op for node in subject.layout.graph.nodes].count("cumsum") == 1
    subject.assert_right()


def test_repeated_heads_are_never_stored():
    def model(project, q, x):
        shared = project(x)[:, :, None].expand(-1, -1, 4, -1, -1).reshape(q.shape)
        return F.scaled_dot_product_attention(q, shared, shared)

    subject = Subject(With(model, nn.Linear(16, 16)).half(), randn(1, 8, 40, 16).half(), randn(1, 2, 40, 16).half())
    assert [meta.numel for meta in stored(subject)] == [2 * 40 * 16, 8 * 40 * 16]
    subject.assert_right(subject.first())


def test_a_gate_of_channels_is_applied_by_the_convolution_after_it():
    def model(gate, project, x):
        return project(x * gate(x.mean((2, 3), keepdim=True)).sigmoid())

    x = randn(2, 16, 9, 7).contiguous(memory_format=torch.channels_last)
    subject = Subject(With(model, nn.Conv2d(16, 16, 1), nn.Conv2d(16, 24, 1)), x)
    assert subject.layout.regions[-1].label == "mul + conv2d"
    subject.assert_right(subject.first(), SPECIAL)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.down = nn.LayerNorm(200), *(nn.Linear(200, 200) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(normed := self.norm(x))) * self.up(normed))


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("lean", [False, True])
def test_a_lean_plan_keeps_no_copy_of_a_large_weight(tokens, lean):
    subject = Subject(Block(), randn(tokens, 200))
    graph = dataclasses.replace(subject.graph, lean=lean)
    for rule in rewrites.REWRITES.values():
        graph = rewrites.apply(graph, rule) or graph
    subject.cut(graph)
    candidate = subject.assert_right(subject.first())
    own = {tensor.data_ptr() for tensor in subject.tensors.values()}
    packed = trees.tensors_in(candidate.load().prepare(subject.tensors))
    assert launches(candidate) and (sum(t.nbytes for t in packed if t.data_ptr() not in own) < 2**16) == lean


def test_a_view_keeps_its_base_alive():
    graph = Subject(lambda x: (x.sin()[0] + x.cos().exp()).sum(), randn(10, 100)).graph
    assert activation_bytes(graph) == 3 * 4000


def test_a_table_of_frequencies_is_worked_out_once_by_pytorch():
    def model(project, x, place):
        return project(x) * (place * 500000 ** (-torch.arange(0, 64, 2, device=x.device) / 64)).cos()

    subject = Subject(With(model, nn.Linear(8, 32)), randn(1, 8), torch.tensor([1500]))
    assert [node.op for node in subject.layout.prepared] == ["arange", "neg", "div", "pow"]
    subject.assert_right(subject.first())


def test_a_view_that_the_compiler_cannot_take_comes_before_its_readers():
    def program(x, w):
        y = x @ w
        return y + y.as_strided((8, 8), (1, 8)).sin()

    subject = Subject(program, randn(8, 8), randn(8, 8))
    assert len(subject.layout.regions) == 2
    subject.assert_right()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        for number in range(5):
            self.register_buffer(f"count_{number}", torch.tensor(number))

    def forward(self, x):
        for count in self.buffers():
            x = x.sin() * count
            count += 1
        return x


def test_the_counters_of_many_layers_share_their_launches():
    candidate = Subject(Counting(), randn(40, 30)).assert_right()
    assert len(launches(candidate)) == 2 and "aten.copy_" not in candidate.source


def test_a_long_chain_of_thin_products_is_cut_where_queries_meet_keys():
    def layers(x, *weights):
        for w in weights:
            q, k, v = (x @ w.repeat(1, 3)).chunk(3, -1)
            x = ((((q @ k.mT).softmax(-1) @ v) @ w).relu() @ w).tanh()
        return x

    regions = Subject(layers, randn(2, 40, 16), *randn(5, 16, 16)).layout.regions
    assert [[node.op for node in region.nodes if not node.is_view][:2] for region in regions[1:]] == [
        ["matmul", "softmax"]
    ] * 4
    assert len({region.graph.digest for region in regions[1:-1]}) == 1
