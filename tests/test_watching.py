"""The guards' watch over a model's containers."""

import collections
import random

from torch import nn

from burnish.runtime.watching import Watch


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
