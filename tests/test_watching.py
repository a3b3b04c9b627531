"""The guards' watch over a model's containers and a call's arguments."""

import collections
import random
import types

import pytest
import torch
from torch import nn

from burnish.runtime import trees
from burnish.runtime.watching import Sketcher, Watch, guard_on


def test_any_other_object_shows_and_the_same_one_stored_again_does_not():
    rng = random.Random(0)
    for _ in range(200):
        layer, things = nn.ReLU(), [1, 1.0, True, None, object()]
        layer.scale = 1
        containers = [vars(layer), {"scale": 1}, {}, collections.OrderedDict(scale=1), collections.OrderedDict(), [1]]
        watch, chosen, new = Watch(containers), rng.choice(containers), rng.choice(things)
        held = len(chosen) and new is things[0]
        assert watch.is_unchanged()
        if chosen is vars(layer):
            layer.scale = new
        else:
            chosen[0 if isinstance(chosen, list) else "scale"] = new
        assert watch.is_unchanged() == watch.is_unchanged() == bool(held)


def test_a_sketch_follows_every_change_to_an_object_that_it_has_seen():
    rng, sketcher = random.Random(0), Sketcher()
    cache = types.SimpleNamespace(layers=[types.SimpleNamespace(keys=torch.ones(2), size=1) for _ in range(2)])
    signatures = {}
    for _ in range(300):
        new = rng.choice([1, 1.0, True, "1", None, torch.ones(2), [1], [True], (1,)])
        rng.choice(cache.layers).size = new
        for _ in range(2):
            sketcher.add([cache], facts := [], tensors := [])
            assert [*map(id, tensors)] == [*map(id, trees.tensors_in(cache))]
            assert signatures.setdefault(tuple(facts), trees.signature(cache)) == trees.signature(cache)


@pytest.mark.parametrize("value", [nn.ReLU, nn.ReLU(), torch.sin, nn.Parameter(torch.ones(1)), torch.Size([1])])
def test_what_takes_more_care_is_not_sketched(value):
    with pytest.raises(TypeError):
        Sketcher().add([value], [], [])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_guard_on_tensors_passes_only_their_like():
    x = torch.ones(4, 4)
    guard = guard_on([x])
    others = [x.T, x[1:], x.double(), x.to("meta"), x.clone().requires_grad_(), x.to_sparse(), x.to_sparse_csr()]
    assert guard(x + 1) and not any(map(guard, others))
