"""Limits on tokens and money. A request is sent only if they would hold however long its reply is."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from burnish.search.variation import Finished

Price = Callable[[int, int], float]
"""Dollars, for so many tokens in and out."""


def most_tokens(text: str) -> int:
    """Code takes about three bytes for a token."""
    return len(text.encode()) // 2 + 50


@dataclass
class Meter:
    max_tokens: int
    max_cost: float
    price: Price | None
    requests: int = 0
    tokens: int = 0
    dollars: float = 0.0
    held: list[tuple[int, float]] = field(default_factory=list)  # for requests that are under way
    changed: threading.Condition = field(default_factory=threading.Condition)

    @property
    def cost(self) -> float | None:
        return self.dollars if self.price else None

    def totals(self) -> dict[str, Any]:
        """As fields of a `Sequel`."""
        return {"requests": self.requests, "tokens": self.tokens, "cost": self.cost}

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens" + (f", ${self.dollars:.2f}" if self.price else "")

    @contextlib.contextmanager
    def holding(self, tokens_in: int, tokens_out: int) -> Iterator[None]:
        """Waits for other requests to end, if only their share stands in the way."""
        own = tokens_in + tokens_out, self.price(tokens_in, tokens_out) if self.price else 0.0
        with self.changed:
            while limit := self._exceeded([*self.held, own]):
                if not self.held:
                    raise Finished(f"one more request could have gone over {limit}")
                self.changed.wait()
            self.held.append(own)
        try:
            yield
        finally:
            with self.changed:
                self.held.remove(own)
                self.changed.notify_all()

    def _exceeded(self, shares: list[tuple[int, float]]) -> str:
        if self.tokens + sum(tokens for tokens, _ in shares) > self.max_tokens:
            return f"--max-tokens {self.max_tokens}"
        return f"--max-cost {self.max_cost:g}" * (self.dollars + sum(cost for _, cost in shares) > self.max_cost)

    def charge(self, tokens_in: int, tokens_out: int) -> float | None:
        cost = self.price(tokens_in, tokens_out) if self.price else None
        with self.changed:
            self.requests += 1
            self.tokens += tokens_in + tokens_out
            self.dollars += cost or 0
        return cost
