"""Reading a reply: a few labelled lines, and either fenced files or edits."""

import re
from typing import Any

from burnish.judge.foreign.protocol import printable
from burnish.problem.draft import LARGEST, Draft

_OPENING = re.compile(r"( *+)(`{3,}+|~{3,}+) *+([\w+]*+)[^`]*")
_SEARCH, _DIVIDER, _REPLACE = (
    re.compile(f"^{mark}.*\n?", re.M) for mark in ("<{5,9} ?SEARCH", "={5,9} *$", ">{5,9} ?REPLACE")
)
_SUFFIXES = dict.fromkeys(("cuda", "cu", "cpp", "c++", "c"), ".cu") | {"toml": ".toml"}
_SUFFIXES |= dict.fromkeys(("python", "python3", "py", "triton", ""), ".py")


class Unusable(Exception):
    """Why a reply gives no kernel, in words for its author."""


def _answer(reply: str) -> str:
    """Without the reasoning that some servers leave in it."""
    return reply.rpartition("</think>")[2].replace("\r\n", "\n")


def remarks_in(reply: str) -> dict[str, Any]:
    """As fields of an `Attempt`."""
    prose = _parts(_answer(reply)[:LARGEST])[0]

    def labelled(label: str) -> list[str]:
        found = re.findall(rf"^[ \t#*>\d.-]*{label}[ *]*:[ *]*\n?(\S.*)", prose, re.M | re.I)
        return [printable(text.strip())[:400] for text in found]

    singles = {"diagnosis": "Diagnosis", "idea": "Idea", "new_guidance": "Guidance"}
    return {name: next(iter(labelled(label)), "") for name, label in singles.items()} | {
        "next_ideas": labelled("Next")[:3]
    }


def _parts(answer: str) -> tuple[str, list[tuple[str, str]]]:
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
    return [(_SUFFIXES[language], code) for language, code in _parts(_answer(reply))[1] if language in _SUFFIXES]


def _edits(reply: str) -> list[list[str]]:
    """Each as the old text and the new. One that is incomplete voids them all."""
    edits = [_REPLACE.split(part, 1) for part in _SEARCH.split(_answer(reply))[1:]]
    pairs = [_DIVIDER.split(edit[0], 1) for edit in edits]
    return pairs if all(len(own) == 2 for own in (*edits, *pairs)) else []


def draft_in(reply: str, shown: Draft, keeps_form: bool = False) -> Draft:
    """`shown` is the kernel that the prompt had. With `keeps_form`, Python may not become CUDA C++, nor the reverse."""
    if len(reply) > LARGEST:
        raise Unusable("the reply is too long")
    if edits := _edits(reply):
        for old, new in edits:
            shown = _edited(shown, old, new)
        return shown
    blocks, defines = fenced(reply), re.compile(rf"^(?:(?:class|def) +{shown.entry}\b|{shown.entry} *=)", re.M)
    wanted = {".py": defines.search, ".cu": re.compile("__global__").search, ".toml": re.compile(r"\[launch\]").search}
    files = {suffix: code for suffix, code in blocks if wanted[suffix](code)}  # the last of each
    own = {suffix: [name for name in shown.files if name.endswith(suffix)] for suffix in files}
    own = {suffix: [shown.main] if shown.main in names else names for suffix, names in own.items()}
    if files and all(len(names) == 1 for names in own.values()):
        return shown.changed({own[suffix][0]: code for suffix, code in files.items()})
    if ".py" in files and not shown.is_cuda:
        return shown.changed({shown.main: files[".py"]})
    if files and keeps_form:
        raise Unusable(f"the kernel must stay in its files: {', '.join(shown.files)}")
    if ".py" in files:
        return Draft.of(files[".py"])
    if files.keys() == {".cu", ".toml"}:
        return Draft(files={f"kernel{suffix}": code for suffix, code in files.items()}, main="kernel.cu")
    if files:
        raise Unusable("CUDA C++ needs both a `cuda` block and a `toml` block with its launch description")
    if blocks:
        raise Unusable(f"no fenced block is a whole file that defines {shown.entry}")
    raise Unusable("the reply has neither a complete fenced file nor a complete edit")


def _edited(draft: Draft, old: str, new: str) -> Draft:
    """Spaces at the ends of lines do not count."""
    lines = "".join(rf"{re.escape(line.rstrip())}[ \t]*(?:\n|\Z)" for line in old.splitlines())
    found = [(name, match) for name, text in draft.files.items() for match in re.finditer(f"(?m)^{lines}", text)]
    if not found:  # a part of a line
        part, new = re.escape(old.strip()), new.strip()
        found = [(name, match) for name, text in draft.files.items() for match in re.finditer(part, text)]
    if len(found) != 1 or not old.strip():
        how = f"occurs {len(found)} times" if found else "does not occur"
        raise Unusable(f"the SEARCH text {old.strip()[:120]!r} {how} in the kernel, and must occur once")
    name, match = found[0]
    return draft.changed({name: match.string[: match.start()] + new + match.string[match.end() :]})
