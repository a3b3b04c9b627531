"""A cost model that is learned from races. It only orders a region's forms and schedules: the GPU decides.

Each race says how its options did beside each other. A region's own are estimated from the races of regions of its
family, weighted by how near their sizes are. With no such race, the order is that of the compiler's model of the card.
"""

import collections
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from burnish.device.cards import Card
from burnish.graph.floor import flops_of
from burnish.graph.graph import Graph
from burnish.store.store import Store

FORMAT = 1
SHIPPED = resources.files("burnish.search") / "hopper.jsonl"
SPREAD, NOISE, PLACE = 0.2, 0.06, 0.01
"""In the logarithm of a time: of an option that nothing is known of; between like regions; and what each place in
the compiler's order counts for."""
REACH = 2.5
"""A race whose sizes are this many doublings away counts for about half."""
HOPELESS = 1.12
"""An option that is likely to take this many times the best one's time, even given the doubt, is not tried."""
REMEMBERED, CONSULTED = 4000, 40
"""Races: the latest in the store, and the nearest of those."""


@dataclass(frozen=True)
class Situation:
    family: str
    sizes: tuple[float, ...]  # in doublings

    @classmethod
    def of(cls, graph: Graph) -> "Situation":
        """Its largest contraction says most about a region; and then, how much else there is to do."""
        graph = graph.at()
        made = [(node, graph.metas[node.outputs[0]]) for node in graph.nodes if node.outputs and not node.is_view]
        main, out = max(made, key=lambda pair: (flops_of(graph, pair[0]), pair[1].numel))
        flops, numel = flops_of(graph, main), max(out.numel, 1)
        family, columns, taps, stride = "product" if flops else "rows", (1, *out.shape)[-1], 1, 1
        if flops and main.op.startswith("conv"):
            x, weight = (graph.metas[own.name] for own in main.args[:2])
            channels = 1 - len(weight.shape)
            columns, taps, stride = (
                out.shape[channels],
                math.prod(weight.shape[2:]),
                max(main.named["stride"], default=1),
            )
            family = "depthwise" if weight.shape[1] == 1 else "convolution"
            family += " channels last" * (x.strides[channels] == 1)
        elif "attention" in main.op:
            family = "attention"
        after = made[made.index((main, out)) + 1 :]
        reduces = any(meta.numel < out.numel or node.op.endswith(("_norm", "softmax")) for node, meta in after)
        others = sum(meta.numel for _, meta in made) / numel
        sizes = numel / max(columns, 1), columns, flops / numel, taps**2, stride**4, others, 8**reduces
        doublings = tuple(round(math.log2(max(size, 1)), 1) for size in sizes)
        return cls(f"{family} of {out.dtype.itemsize} bytes", doublings)


@dataclass(frozen=True)
class Race:
    situation: Situation
    times: Mapping[str, Mapping[str, float]]  # for each kind of choice, the seconds of each option

    def to_json(self) -> str:
        times = {kind: {key: float(f"{own:.3g}") for key, own in found.items()} for kind, found in self.times.items()}
        return json.dumps([self.situation.family, self.situation.sizes, times], separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Race":
        family, sizes, times = json.loads(text)
        return cls(Situation(family, tuple(sizes)), times)


def label(option: Any) -> str:
    """For a form or a schedule. A field that is added later, with a default, leaves it as it was."""
    fields = ((field, getattr(option, field.name)) for field in dataclasses.fields(option))
    own = (f"{field.name}={value}" for field, value in fields if value != field.default)
    return " ".join(own).replace("=True", "")


@dataclass(frozen=True)
class Ranking:
    start: int  # the place of the option to begin with: the first, unless another is likely to be faster
    order: list[int]  # of those worth trying, the most promising first


@dataclass(frozen=True)
class Advice:
    """For one region. Races that are added to the list later count too."""

    situation: Situation = Situation("", ())
    races: Sequence[Race] = ()

    def ranked(self, kind: str, labels: Sequence[str]) -> Ranking:
        """The options are in the compiler's order. One that little is known of ranks high, and so goes to the GPU."""
        mean, covariance = self._estimate(kind, labels)
        variances, best = covariance.diagonal(), int(np.argmin(mean))
        doubts = np.sqrt(np.maximum(variances + variances[:, None] - 2 * covariance, 0))  # of each difference
        start = int(np.argmin(mean + doubts[0] / 2))
        hopes = mean - mean[best] - doubts[best]
        order = np.argsort(mean + hopes, kind="stable").tolist()
        return Ranking(start, [start, *(own for own in order if own != start and hopes[own] < math.log(HOPELESS))])

    def _estimate(self, kind: str, labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The Gaussian posterior of the logarithms of their times, but for a term that each race has to itself."""
        near = [
            (math.exp(-((math.dist(self.situation.sizes, own.situation.sizes) / REACH) ** 2) / 2), own.times[kind])
            for own in self.races
            if kind in own.times
        ]
        races = [pair for pair in sorted(near, key=lambda pair: -pair[0])[:CONSULTED] if pair[0] > 0.04]
        known = dict.fromkeys([*labels, *(text for _, times in races for text in times)])
        places = {text: place for place, text in enumerate(known)}
        precision = np.eye(len(places)) / SPREAD**2
        evidence = precision @ (PLACE * np.minimum(np.arange(len(places)), len(labels)))
        for weight, times in races:
            own = [places[text] for text in times]
            contrasts = (np.eye(len(own)) - 1 / len(own)) * weight / NOISE**2
            precision[np.ix_(own, own)] += contrasts
            evidence[own] += contrasts @ np.log(list(times.values()))
        covariance, asked = np.linalg.inv(precision), [places[text] for text in labels]
        return (covariance @ evidence)[asked], covariance[np.ix_(asked, asked)]


class Experience:
    """The races on one kind of card: those in the store and, for Hopper, those that come with Burnish."""

    def __init__(self, store: Store, card: Card) -> None:
        self.store, self.prefix = store, f"race {FORMAT} on {card.name} of "
        shipped = SHIPPED.read_text().splitlines() if card.capability == (9, 0) and not card.gfx else []
        self.families: dict[str, list[Race]] = collections.defaultdict(list)
        for race in map(Race.from_json, [*shipped, *store.facts(self.prefix, REMEMBERED)]):
            self.families[race.situation.family].append(race)

    def advice(self, graph: Graph) -> Advice:
        situation = Situation.of(graph)
        return Advice(situation, self.families[situation.family])

    def learn(self, graph: Graph, race: Race) -> None:
        if race.times:
            self.families[race.situation.family].append(race)
            self.store.save_fact(self.prefix + graph.digest, race.to_json())
