"""What a search beyond the compiler is asked to do. The command line reads its defaults here, so it imports little."""

import math
from dataclasses import dataclass

from burnish.errors import BurnishError
from burnish.search import budget as budgets

STRATEGY_NAMES = ("beam", "elites", "tree", "ideas", "pareto")
USUAL_COST = 5.0


@dataclass(frozen=True)
class LLM:
    name: str | None = None  # such as "anthropic:claude-sonnet-4-5"
    url: str | None = None
    agent: str | None = None  # a command, in place of a model
    replay: bool = False  # judge the recorded attempts again, and ask for none
    strategy: str = "beam"
    budget: str | float = "10m"
    max_steps: int | None = None
    max_tokens: int = 1_000_000
    max_cost: float | None = None  # dollars; `USUAL_COST` where the price is known
    price: tuple[float, float] | None = None  # dollars for a million tokens in, and out
    reply_tokens: int = 16_000
    parallel: int = 3
    sandbox: bool = True

    def validate(self) -> None:
        budgets.seconds(self.budget)
        if sum(map(bool, (self.name, self.agent, self.replay))) > 1:
            raise BurnishError("Choose one of --llm, --agent and --replay.")
        if self.url and not self.name:
            raise BurnishError("--llm-url needs --llm, with the name of a model that the server has.")
        if self.strategy not in STRATEGY_NAMES:
            raise BurnishError(f"Unknown strategy {self.strategy!r}. Choose from: {', '.join(STRATEGY_NAMES)}.")
        for name in ("max_steps", "max_tokens", "max_cost", "reply_tokens", "parallel"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise BurnishError(f"--{name.replace('_', '-')} must be above zero.")
        if self.price is not None and not (len(self.price) == 2 and all(0 <= own < math.inf for own in self.price)):
            raise BurnishError("--price takes the dollars for a million tokens in and out, such as 3,15.")
