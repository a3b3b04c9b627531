"""Keys for language models, which only the request that needs one may carry."""

import os

FOR_ANY_URL = "BURNISH_LLM_KEY"
OF_PROVIDERS = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "google": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
}
VARIABLES = (FOR_ANY_URL, "ANTHROPIC_AUTH_TOKEN", *(name for names in OF_PROVIDERS.values() for name in names))
_SHORTEST = 8
"""Local servers take placeholders such as "none", which are no secret and may well occur in code."""


def keyless_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in VARIABLES}


def redacted(text: str) -> str:
    for key in sorted((os.environ.get(name, "").strip() for name in VARIABLES), key=len, reverse=True):
        if len(key) >= _SHORTEST:
            text = text.replace(key, "[key]")
    return text
