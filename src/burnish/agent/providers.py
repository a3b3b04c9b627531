"""From a model's name to its provider, its key and its price."""

import contextlib
import functools
import importlib.util
import os
import re
from dataclasses import dataclass
from typing import Any

from burnish import keys
from burnish.agent.spending import Price
from burnish.errors import BurnishError

_BY_NAME = {"openai": r"gpt-|o\d|chatgpt", "anthropic": "claude", "google": "gemini"}
_LIBRARIES = {"openai": "openai", "anthropic": "anthropic", "google": "google.genai"}


@dataclass(frozen=True)
class Endpoint:
    provider: str  # whose protocol it speaks
    model: str
    url: str | None

    @classmethod
    def of(cls, name: str, url: str | None) -> "Endpoint":
        """Whatever is missing shows now, before any search."""
        prefix, colon, rest = name.partition(":")
        if colon and (prefix := "google" if prefix == "gemini" else prefix) in _BY_NAME:
            found = cls(prefix, rest, url)
        elif provider := "openai" if url else next((p for p, start in _BY_NAME.items() if re.match(start, name)), None):
            found = cls(provider, name, url)
        else:
            raise BurnishError(
                f"Cannot tell who serves the model {keys.redacted(name)!r}. Write openai:NAME, anthropic:NAME or "
                "google:NAME, or give a server with --llm-url."
            )
        found._validate()
        return found

    def _validate(self) -> None:
        if not self.model:
            raise BurnishError(f"--llm needs a model's name after {self.provider}:.")
        if self.url is not None:
            if re.search(r"//[^/]*@|\?", self.url):
                raise BurnishError(f"--llm-url may hold no password or query. Put the key in {keys.FOR_ANY_URL}.")
            if not re.fullmatch(r"https?://([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/\S*)?", self.url):
                raise BurnishError("--llm-url takes an address such as http://localhost:8000/v1.")
        elif not self._key():
            raise BurnishError(f"The model {self.model} needs a key in {keys.OF_PROVIDERS[self.provider][0]}.")
        if not re.fullmatch(r"[!-~]*", self._key()):
            raise BurnishError("The key for the model has spaces or characters that are not ASCII in it.")
        for library in ("pydantic_ai", _LIBRARIES[self.provider]):
            if not (importlib.util.find_spec(library.partition(".")[0]) and importlib.util.find_spec(library)):
                raise BurnishError(f"--llm needs {library}. In Burnish's folder, run: pip install '.[llm]'")

    def _key(self) -> str:
        """A provider's key goes only to that provider."""
        names = [keys.FOR_ANY_URL] if self.url else keys.OF_PROVIDERS[self.provider]
        return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")

    def connect(self) -> Any:
        """A model of pydantic-ai's, for one event loop. It does not retry, so that Burnish sees each failure."""
        where: dict[str, Any] = {"api_key": self._key() or "none", "base_url": self.url}
        if self.provider == "google":
            from pydantic_ai.models.google import GoogleModel
            from pydantic_ai.providers.google import GoogleProvider

            return GoogleModel(self.model, provider=GoogleProvider(**where))
        if self.provider == "anthropic":
            from pydantic_ai.models.anthropic import AnthropicModel
            from pydantic_ai.providers.anthropic import AnthropicProvider

            anthropic = AnthropicProvider(**where)
            anthropic.client.max_retries = 0
            return AnthropicModel(self.model, provider=anthropic)
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        openai = OpenAIProvider(**where)
        openai.client.max_retries = 0
        return OpenAIChatModel(self.model, provider=openai)

    def price(self) -> Price | None:
        """From the list that comes with pydantic-ai, if the model is on it."""
        with contextlib.suppress(LookupError):
            _listed(self.provider, self.model, 1, 1)
            return functools.partial(_listed, self.provider, self.model)
        return None


def _listed(provider: str, model: str, tokens_in: int, tokens_out: int) -> float:
    from genai_prices import Usage, calc_price

    usage = Usage(input_tokens=tokens_in, output_tokens=tokens_out)
    return float(calc_price(usage, model, provider_id=provider).total_price)
