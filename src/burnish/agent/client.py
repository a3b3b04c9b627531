"""Asking a language model, through rate limits, outages and replies that are cut off."""

import asyncio
import random
import threading
import time
from collections.abc import Callable
from typing import Any

from burnish.agent.providers import Endpoint
from burnish.agent.spending import Meter, most_tokens
from burnish.errors import BurnishError, describe
from burnish.judge.foreign.protocol import printable
from burnish.keys import redacted
from burnish.search.llm import LLM, USUAL_COST
from burnish.search.variation import GRACE_SECONDS, Finished
from burnish.store.journal import Exchange

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0
STRANGE_TRIES = 4
"""For what is neither a rate limit nor an outage: a server that has never answered, or answers that are no replies."""
CONTINUATIONS = 2
GO_ON = "Your reply was cut off. Continue from its very next character, and repeat nothing."


class Refused(Finished):
    """Asking again would not help."""


class TooLong(Refused):
    pass


class Client:
    def __init__(self, options: LLM) -> None:
        assert options.name is not None
        self.endpoint, self.reply_tokens = Endpoint.of(options.name, options.url), options.reply_tokens
        self.name, rates = redacted(self.endpoint.model), options.price
        price = (lambda sent, got: (sent * rates[0] + got * rates[1]) / 1e6) if rates else self.endpoint.price()
        if options.max_cost and price is None:
            raise BurnishError(f"--max-cost needs the price of {self.name}, which is not known. Give it with --price.")
        self.meter = Meter(options.max_tokens, options.max_cost or USUAL_COST, price)
        self.reached, self.trouble = False, ""  # whether the server has ever answered; and the last failure
        self.refusal: Refused | None = None
        self.closed = threading.Event()

    def ask(self, prompt: str, deadline: float, record: Callable[[Exchange], None]) -> str:
        """The reply, with no key in it. Each part is recorded as it comes."""
        reply = ""
        for _ in range(1 + CONTINUATIONS):
            try:
                exchange = self._insisting([redacted(prompt), *[reply, GO_ON] * bool(reply)], deadline)
            except Finished:
                if not reply:
                    raise
                break
            record(exchange)
            reply = redacted(reply + exchange.reply)
            if not (exchange.cut_off and exchange.reply):
                break
        return reply

    def _insisting(self, turns: list[str], deadline: float) -> Exchange:
        failures = strange = 0
        while not self.closed.is_set():
            with self.meter.holding(most_tokens("".join(turns)), self.reply_tokens):
                if time.monotonic() >= deadline:
                    break
                try:
                    return self._exchange(turns, deadline + GRACE_SECONDS - time.monotonic())
                except Exception as error:
                    failures, strange = failures + 1, strange + (not self._will_pass(error))
                    asked_for = getattr(error, "retry_after", None) or 0
            if strange >= STRANGE_TRIES:
                raise self._refused("gave no reply")
            backoff = min(FIRST_PAUSE * 2 ** min(failures - 1, 10), LONGEST_PAUSE) * random.Random().uniform(0.7, 1)
            self.closed.wait(min(max(asked_for, backoff), deadline - time.monotonic()))
        raise Finished("its time ran out" + f", and the last request had failed: {self.trouble}" * bool(failures))

    def _exchange(self, turns: list[str], seconds: float) -> Exchange:
        try:
            response = asyncio.run(asyncio.wait_for(self._request(turns, seconds), seconds))
        except TimeoutError:  # it may be billed all the same
            self.meter.charge(most_tokens("".join(turns)), self.reply_tokens)
            raise
        self.reached, self.trouble, text = True, "", response.text or ""
        sent = response.usage.input_tokens or most_tokens("".join(turns))  # some servers do not count
        got = response.usage.output_tokens or most_tokens(text)
        return Exchange(
            author=self.name,
            prompt=turns[-1],
            reply=redacted(text.encode(errors="replace").decode()),
            cut_off=response.finish_reason == "length",
            input_tokens=sent,
            output_tokens=got,
            cost=self.meter.charge(sent, got),
        )

    async def _request(self, turns: list[str], seconds: float) -> Any:
        from pydantic_ai.direct import model_request
        from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart

        messages = [
            ModelResponse([TextPart(text)]) if place % 2 else ModelRequest.user_text_prompt(text)
            for place, text in enumerate(turns)
        ]
        settings: Any = {"max_tokens": self.reply_tokens, "timeout": seconds + 1}
        async with self.endpoint.connect() as model:
            return await model_request(model, messages, model_settings=settings, instrument=False)

    def _will_pass(self, error: Exception) -> bool:
        """Whether it is a rate limit or an outage. Raises if there is no point in another try."""
        from pydantic_ai import exceptions

        self.trouble = printable(redacted(describe(error, 100_000))[:300])
        status = getattr(error, "status_code", None)
        self.reached |= status is not None
        if isinstance(error, exceptions.ModelContextWindowExceededError) or status == 413:
            raise TooLong(f"the prompt is too long for {self.name}: {self.trouble}") from None
        passing = isinstance(error, (exceptions.ModelConnectionError, TimeoutError)) and self.reached
        passing |= status in (408, 409, 429) or (status or 0) >= 500
        if isinstance(error, exceptions.ModelQuotaExceededError) or (status is not None and not passing):
            raise self._refused("refused") from None
        return passing

    def _refused(self, how: str) -> Refused:
        self.refusal = Refused(f"{self.name} {how}: {self.trouble}")
        return self.refusal
