"""Capture, regions, and graphs printed as PyTorch calls."""

import functools
import pickle
import pickletools
import sys

import pytest
import torch
import torch.nn.functional as F
from subjects import Subject
from torch import nn, randn

from burnish.graph import source
from burnish.graph.capture import NotCapturable, capture, ignores_mode
from burnish.graph.execute import bind, observed
from burnish.graph.floor import work_of
from burnish.graph.graph import LAYERS, Names
from burnish.judge import domains
from burnish.problem import pickling
from burnish.problem.problem import Instance, Settings
from burnish.runtime import binding, trees


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", randn(6))
        self.register_buffer("second", randn(6))

    def forward(self, x):
        old = self.first.clone()
        self.first.copy_(self.second)
        self.second = old + x.sum(0)
        x[1:].add_(old)
        return old, x * self.first


AWKWARD = {
    "writes": lambda: (Stateful(), randn(3, 6)),
    "branch": lambda: (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1, randn(9, 9)),
    "shapes from values": lambda: (lambda x, n: x[x > 0].sum() * n.max().item() + x, randn(9, 9), torch.tensor([3, 1])),
    "dropout": lambda: (nn.Sequential(nn.Linear(9, 40), nn.Dropout(0.3), nn.Tanh()), randn(20, 9)),
    "literals": lambda: (
        lambda x: torch.minimum(x, torch.tensor(0.3)) + torch.tensor([1.0, 2.0]).to(x.device),
        randn(50, 2),
    ),
    "recurrent": lambda: (nn.GRU(5, 7), randn(4, 3, 5)),
    "attention": lambda: (
        lambda q: F.scaled_dot_product_attention(q, q * 2, q).transpose(1, 2).flatten(2),
        randn(1, 2, 9, 8),
    ),
    "views out": lambda: (lambda x: ((x + 1).T, x[0], x.exp().chunk(2), 3), randn(8, 10)),
    "fp64": lambda: (lambda x: x.exp().sum(0), randn(8, 10).double()),
    "empty": lambda: (lambda x, y: (torch.cat([x, y]) * 2, x + 1), randn(0, 4), randn(20, 4)),
}


@pytest.mark.triton
@pytest.mark.parametrize("name", AWKWARD)
def test_any_exportable_model_goes_through(name):
    subject = Subject(*AWKWARD[name]())
    subject.assert_right(source.as_pytorch(subject.graph))
    subject.assert_right()


def test_repeated_layers_are_one_region():
    subject = Subject(nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(300, 300), nn.GELU()))), randn(8, 300))
    assert len(subject.layout.regions) == 4 and len(subject.compilers) == 1


def test_work_on_weights_alone_is_prepared_but_never_handed_to_the_caller():
    class Model(nn.Linear):
        def forward(self, x):
            return x @ self.weight.tanh().T, self.bias * 2

    assert [node.op for node in Subject(Model(16, 16), randn(8, 16)).layout.prepared] == ["tanh", "permute"]


def test_the_floor_counts_each_byte_and_product_once():
    work = work_of(Subject(nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 32, bias=False)), torch.arange(8)).graph)
    assert (work.nbytes, work.float_flops) == (8 * 8 + 4 * (8 * 16 + 16 * 32 + 8 * 32), 2 * 8 * 16 * 32)


class Holder:
    def __init__(self, total):
        self.total, self.scale = total, 2


def test_an_objects_tensors_are_inputs_that_may_be_written_to_but_not_replaced():
    def adding(x, holder):
        return holder.total.add_(x * holder.scale).sum(), holder

    def replacing(x, holder):
        holder.total = holder.total + x
        return holder.total.sum()

    def graph_of(function, holder):
        return capture(Instance(binding.Function(function), (torch.ones(3), holder), {}, Settings())).graph

    graph = graph_of(adding, holder := Holder(torch.zeros(3)))
    assert graph.written == {graph.inputs[1]} and graph.outputs[1] == trees.stand_in(0) and not holder.total.any()
    with pytest.raises(NotCapturable, match="replaces what it holds"):
        graph_of(replacing, holder)
    holder.itself = holder
    assert not trees.is_holder(holder)


@torch.library.custom_op("tests::on_padded_rows", mutates_args=())
def on_padded_rows(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float32 or x.stride() != (0, 16, 1):
        raise RuntimeError("only fp32, with padded rows")
    return x.sum(0)


on_padded_rows.register_fake(lambda x: x.sum(0))


def test_a_call_with_no_fp64_form_gets_its_arguments_in_their_own_layout():
    subject = Subject(lambda x: on_padded_rows(F.pad(x.sin(), (0, 6))[:, :10].expand(2, 3, 10)), randn(3, 10))
    verdict = subject.verdict(source.as_pytorch(subject.graph))
    assert verdict.accepted and "except tests.on_padded_rows" in verdict.basis


def test_a_pickled_graph_names_no_module_of_the_users():
    graph = Subject(lambda x: x.T.clone(memory_format=torch.contiguous_format), torch.randn(3, 4)).graph
    pickled = pickle.dumps(graph)
    named = {argument for code, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)}
    assert "torch.contiguous_format" in named and pickle.loads(pickled) == graph
    assert all(name == "torch" or name.startswith("burnish.") for name in named & sys.modules.keys())


def test_an_input_with_a_reserved_name_answers_to_it():
    subject = Subject(lambda x, weights: x * weights, torch.randn(3), torch.randn(3))
    x, weights = subject.graph.inputs
    assert Names.spellings(subject.graph.inputs) == {"x": x, "weights": weights, weights: weights}
    found = domains.infer(subject.graph, dict(zip((x, weights), subject.inputs)), {"weights": "positive"})
    assert found == {x: "real", weights: "positive"}


@pytest.mark.parametrize("kind", ["buffer", "unread buffer", "growing buffer", "attribute", "unread attribute"])
def test_a_tensor_that_forward_replaces_is_never_taken_for_frozen(kind):
    class Keeping(nn.Module):
        def forward(self, x):
            old = x if "unread" in kind else self.kept
            self.kept = torch.cat([old, x]) if "growing" in kind else old.sin() + x
            return old

    model, x = nn.Sequential(Keeping()), randn(3)
    (model[0].register_buffer if "buffer" in kind else model[0].__setattr__)("kept", randn(3))
    instance = Instance(model, (x,), {}, Settings())
    if kind in ("growing buffer", "attribute"):
        with pytest.raises(NotCapturable, match=r"assigns a new tensor to 0\.kept"):
            capture(instance)
        return
    graph, state = capture(instance).graph, {"0.kept": model[0].kept.clone()}
    plan = source.as_pytorch(graph).load()
    for _ in range(3):
        torch.testing.assert_close(plan.run(plan.prepare({}), state, [x])[0], model(x))
        assert kind == "unread attribute" or torch.equal(state["0.kept"], model[0].kept)


@pytest.mark.parametrize("layer", [nn.GRU, nn.RNN, nn.LSTM, functools.partial(nn.LSTM, proj_size=3)])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_is_captured_in_one_step_with_its_real_layouts(layer, turned):
    model, x = layer(4, 6, 2, batch_first=turned, bidirectional=turned), randn(5, 7, 4)
    graph = capture(Instance(model, (x,), {}, Settings())).graph
    assert graph.nodes[-1].op in LAYERS
    assert observed(graph, bind(graph, dict(model.named_parameters()), [x])).metas == graph.metas


def test_the_mode_of_a_module_that_a_function_calls_counts():
    class Moody(nn.Module):
        def forward(self, x):
            return x.sin() if self.training else x.cos()

    inner = Moody()
    instance = Instance(binding.Function(lambda x: inner(x) * 2), (randn(3),), {}, Settings())
    assert not ignores_mode(instance, capture(instance).graph) and inner.training


def test_capture_leaves_nothing_in_a_models_own_caches():
    cached, table, last = functools.cache(torch.ones), {}, None

    def model(x):
        nonlocal last
        last = torch.arange(3) if last is None else last
        return x * cached(3) + table.setdefault(3, torch.ones(3)) + last

    capture(Instance(binding.Function(model), (x := randn(3),), {}, Settings()))
    assert not table and last is None and torch.equal(model(x), x + 1 + torch.arange(3))


def test_a_parametrized_module_can_be_sent_to_a_worker():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), randn(3)
    assert torch.equal(pickle.loads(pickling.dumps(layer))(x), layer(x))


def test_long_arrays_that_print_alike_have_signatures_of_their_own():
    first, second = (torch.zeros(5000).index_fill(0, torch.tensor(place), 1).numpy() for place in (2000, 2001))
    assert trees.signature(first) == trees.signature(first.copy()) != trees.signature(second)
