"""Errors that reach the user as one message."""


class BurnishError(Exception):
    """Something that the user can put right. The command line prints the message and exits with status 2."""


def describe(error: BaseException, limit: int = 400) -> str:
    """One line that names an exception and its cause."""
    text = " ".join(str(error).partition("Set TORCHDYNAMO_VERBOSE")[0].split())
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
