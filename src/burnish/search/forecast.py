"""A guess at how waiting attempts will score, from how like changes did. It only orders them: the judge decides."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from burnish.search.attempts import Attempt, Lineage

SPREAD, NOISE, FAILURE = 0.35, 0.06, -0.7
"""In the logarithm of a gain: of a change that nothing is known of; of a timing; and what a failure counts as."""
REMEMBERED = 200


@dataclass(frozen=True)
class Forecast:
    score: float
    doubt: float  # a standard deviation of its logarithm

    @property
    def hope(self) -> float:
        """What is unsure ranks high, and so goes to the GPU."""
        return self.score * math.exp(2 * self.doubt)


def _features(lineage: Lineage, attempt: Attempt) -> frozenset[str]:
    """What it changes."""
    if attempt.knobs:
        return frozenset(
            word for name, value in attempt.knobs.items() for word in (name, f"{name}={value}", f"={value}{name}")
        )
    base = lineage.base(attempt).draft
    added = set(attempt.draft.text.splitlines() if attempt.draft else ()) - set(base.text.splitlines() if base else ())
    return frozenset(re.findall(r"[\w.]{2,}", " ".join([attempt.idea.lower(), *added])))


def _likeness(rows: Sequence[frozenset[str]], columns: Sequence[frozenset[str]]) -> np.ndarray:
    shares = [[len(one & other) / len(one | other) if one | other else 1.0 for other in columns] for one in rows]
    return SPREAD**2 * np.array(shares).reshape(len(rows), len(columns))


def forecast(lineage: Lineage, waiting: Sequence[Attempt]) -> list[Forecast]:
    """A Gaussian process, whose kernel is the share of words that two changes have in common."""
    known = [own for own in lineage if own.draft and own.parent and (own.score or own.failed)][-REMEMBERED:]
    gains = np.array([math.log(lineage.gain(own)) if own.score else FAILURE for own in known])
    seen, new = ([_features(lineage, own) for own in group] for group in (known, waiting))
    across = _likeness(seen, new)
    weights = np.linalg.solve(_likeness(seen, seen) + NOISE**2 * np.eye(len(seen)), across)
    doubts = np.sqrt(np.maximum(SPREAD**2 - (weights * across).sum(0), 0))
    return [
        Forecast(lineage.worth(lineage.base(own)) * math.exp(mean), float(doubt))
        for own, mean, doubt in zip(waiting, gains @ weights, doubts)
    ]
