"""Replays the races that come with Burnish, each advised only by the others. It needs no GPU.

python benchmarks/cost_model.py
"""

import math
import statistics

from burnish.search.costs import SHIPPED, Advice, Race
from burnish.search.schedules import FORMS

RACES = [Race.from_json(line) for line in SHIPPED.read_text().splitlines()]


def replayed(distance):
    """Races of five schedules or more, without the advice of those whose sizes lie within so many doublings."""
    for race in RACES:
        here = race.situation
        family = (own for own in RACES if own is not race and own.situation.family == here.family)
        advice = Advice(here, [own for own in family if math.dist(own.situation.sizes, here.sizes) >= distance])
        for kind, times in race.times.items():
            if kind != FORMS and len(times) >= 5:
                yield [own / min(times.values()) for own in times.values()], advice.ranked(kind, list(times))


for distance in (0, 2, 4):
    rows = [
        (times[0], times[ranking.start], min(times[place] for place in ranking.order), len(ranking.order) / len(times))
        for times, ranking in replayed(distance)
    ]
    first, start, kept, share = map(statistics.geometric_mean, zip(*rows))
    print(f"{distance} doublings, {len(rows)} races: timed first {first:.3f}, advised {start:.3f}, ", end="")
    print(f"best kept {kept:.3f}, share kept {share:.2f}")
