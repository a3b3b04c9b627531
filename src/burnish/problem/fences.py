"""The code in a language model's reply."""

import re

FENCE = re.compile(r"^( *)(`{3,}|~{3,}) *([\w+]*)[^\n`]*\n(.*?)^ *\2 *$", re.M | re.S)
_SUFFIXES = dict.fromkeys(("cuda", "cu", "cpp", "c++", "c"), ".cu") | {"toml": ".toml"}
_SUFFIXES |= dict.fromkeys(("python", "python3", "py", "triton", ""), ".py")


def answer_in(reply: str) -> str:
    """Without the reasoning that some servers leave in it."""
    return reply.rpartition("</think>")[2].replace("\r\n", "\n")


def fenced(reply: str) -> list[tuple[str, str]]:
    """Each block of code, with the suffix of a file in its language."""
    return [
        (_SUFFIXES[language.lower()], re.sub(rf"(?m)^ {{0,{len(indent)}}}", "", code))
        for indent, _, language, code in FENCE.findall(answer_in(reply))
        if language.lower() in _SUFFIXES
    ]


def python_in(reply: str) -> str:
    """The last block that names `ModelNew`, since drafts come first; or the last in Python; or else all of it."""
    blocks = [code for suffix, code in fenced(reply) if suffix == ".py"]
    return ([code for code in blocks if "ModelNew" in code] or blocks or [answer_in(reply)])[-1]
