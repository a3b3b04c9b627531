"""Reading a reply: a few labelled lines, and either fenced files or edits."""

import re
from typing import Any

from burnish.judge.foreign.protocol import printable
from burnish.problem.draft import LARGEST, Draft
from burnish.problem.fences import answer_in, fenced, parts_of

_SEARCH, _DIVIDER, _REPLACE = (
    re.compile(f"^{mark}.*\n?", re.M) for mark in ("<{5,9} ?SEARCH", "={5,9} *$", ">{5,9} ?REPLACE")
)


class Unusable(Exception):
    """Why a reply gives no kernel, in words for its author."""


def remarks_in(reply: str) -> dict[str, Any]:
    """As fields of an `Attempt`."""
    prose = parts_of(answer_in(reply)[:LARGEST])[0]

    def labelled(label: str) -> list[str]:
        found = re.findall(rf"^[ \t#*>\d.-]*{label}[ *]*:[ *]*\n?(\S.*)", prose, re.M | re.I)
        return [printable(text.strip())[:400] for text in found]

    singles = {"diagnosis": "Diagnosis", "idea": "Idea", "new_guidance": "Guidance"}
    return {name: next(iter(labelled(label)), "") for name, label in singles.items()} | {
        "next_ideas": labelled("Next")[:3]
    }


def _edits(reply: str) -> list[list[str]]:
    """Each as the old text and the new. One that is incomplete voids them all."""
    edits = [_REPLACE.split(part, 1) for part in _SEARCH.split(answer_in(reply))[1:]]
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
