"""The code in a language model's reply."""

import re

_OPENING = re.compile(r"( *+)(`{3,}+|~{3,}+) *+([\w+]*+)[^`]*")
_SUFFIXES = dict.fromkeys(("cuda", "cu", "cpp", "c++", "c"), ".cu") | {"toml": ".toml"}
_SUFFIXES |= dict.fromkeys(("python", "python3", "py", "triton", ""), ".py")


def answer_in(reply: str) -> str:
    """Without the reasoning that some servers leave in it."""
    return reply.rpartition("</think>")[2].replace("\r\n", "\n")


def parts_of(answer: str) -> tuple[str, list[tuple[str, str]]]:
    """Its prose; and each complete block of code, with its language."""
    prose, blocks, lines = [], [], iter(answer.split("\n"))
    for line in lines:
        if not (opening := _OPENING.fullmatch(line)):
            prose.append(line)
            continue
        code = list[str]()
        for inner in lines:
            if inner.strip() == opening[2]:
                blocks.append((opening[3].lower(), "".join(code)))
                break
            code.append(inner.removeprefix(opening[1]) + "\n")
    return "\n".join(prose), blocks


def fenced(reply: str) -> list[tuple[str, str]]:
    """Each block of code, with the suffix of a file in its language."""
    return [(_SUFFIXES[language], code) for language, code in parts_of(answer_in(reply))[1] if language in _SUFFIXES]


def python_in(reply: str) -> str:
    """The last block that names `ModelNew`, since drafts come first; or the last in Python; or else all of it."""
    blocks = [code for suffix, code in fenced(reply) if suffix == ".py"]
    return ([code for code in blocks if "ModelNew" in code] or blocks or [answer_in(reply)])[-1]
