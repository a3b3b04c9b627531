"""A kernel as text that a person, a model or the tuner can change."""

import ast
import difflib
import functools
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from burnish.errors import BurnishError
from burnish.problem.candidate import Candidate, digest
from burnish.problem.submission import Submission, read_submission

LARGEST = 2**20
"""Bytes, over all its files."""


class Draft(BaseModel):
    model_config = ConfigDict(frozen=True)

    files: dict[str, str]  # by relative path, with plain line endings
    main: str = "kernel.py"
    entry: str = "ModelNew"

    @classmethod
    def of(cls, source: str) -> "Draft":
        return cls(files={"kernel.py": source})

    @classmethod
    def read(cls, given: str | Path) -> "Draft":
        """`file.py`, `file.py:name` or `file.cu`, with the files that it needs."""
        found = read_submission(given)
        if found.form == "package":
            raise BurnishError(f"{given} is a folder. Give file.py, file.py:function or file.cu.")
        files = dict(found.files)
        if found.form == "cuda":
            files[Path(given).with_suffix(".toml").name] = Path(given).with_suffix(".toml").read_bytes()
        if sum(map(len, files.values())) > LARGEST:
            raise BurnishError(f"{given} is larger than {LARGEST // 2**20} MiB, with the files that it needs.")
        try:
            texts = {name: content.decode("utf-8-sig").replace("\r\n", "\n") for name, content in files.items()}
        except UnicodeError as error:
            raise BurnishError(f"{given}, or a file that it needs, is not UTF-8 text.") from error
        return cls(files=texts, main=found.main, entry=found.entry)

    @property
    def is_cuda(self) -> bool:
        return self.main.endswith(".cu")

    @property
    def text(self) -> str:
        return "\n".join(self.files.values())

    @property
    def candidate(self) -> Candidate:
        """As the store keeps it."""
        others = {name: text for name, text in self.files.items() if name != self.main}
        return Candidate(name=self.main, source=self.files[self.main], modules=others)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Blind to comments, docstrings and layout."""
        return digest(self.entry, sorted(_essence(name, text) for name, text in self.files.items()))

    def changed(self, files: dict[str, str]) -> "Draft":
        return Draft(files=self.files | files, main=self.main, entry=self.entry)

    def in_place_of(self, other: "Draft") -> "Draft":
        """Under the other's names, so that the two can be compared."""
        if self.is_cuda != other.is_cuda:
            raise BurnishError(f"{self.main} cannot take the place of {other.main}, which is in another language.")
        names = {self.main: other.main, self.main.removesuffix(".cu") + ".toml": other.main[:-3] + ".toml"}
        return other.changed({names.get(name, name): text for name, text in self.files.items()})

    def write(self, folder: Path) -> str:
        """Returns what `read` takes."""
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        return str(folder / self.main) + f":{self.entry}" * (self.entry != "ModelNew")

    def submission(self) -> Submission:
        with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
            try:
                return read_submission(self.write(Path(folder)))
            except BurnishError as error:
                raise BurnishError(str(error).replace(folder + os.sep, "")) from error


def _essence(name: str, text: str) -> str:
    if not name.endswith(".py"):
        comment = r"#.*" if name.endswith(".toml") else r"//.*|/\*(?s:.*?)\*/"
        return " ".join(re.sub(rf"""("(?:\\.|[^"\\\n])*")|{comment}""", r"\1", text).split())
    try:
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, (ast.Module, ast.FunctionDef, ast.ClassDef)) and ast.get_docstring(node):
                del node.body[0]
        return ast.dump(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return text


@dataclass(frozen=True)
class OwnKernel:
    """The user's, to start from."""

    draft: Draft
    folder: Path
    saved: dict[str, str]  # its files as they were found, byte order marks and line endings included

    @classmethod
    def read(cls, given: str | Path, device: str) -> "OwnKernel":
        draft, folder = Draft.read(given), Path(given).parent
        if device == "cpu" and (draft.is_cuda or "@triton." in draft.text):
            raise BurnishError(f"{given} can be timed only on a GPU. `burnish check` checks Triton without one.")
        return cls(draft, folder, {name: (folder / name).read_bytes().decode() for name in draft.files})


def difference(old: Draft, new: Draft, saved: Mapping[str, str] | None = None) -> str:
    """A unified diff. Given the files of `old` as they are `saved`, it applies to those."""
    lines: list[str] = []
    for name in dict.fromkeys((*old.files, *new.files)):
        before, after = (re.findall(r".*\n|.+", draft.files.get(name, "")) for draft in (old, new))
        if saved and before:
            exact = re.findall(r".*\n|.+", saved[name])
            before, after = exact, _saved_like(exact, before, after)
        lines += difflib.unified_diff(before, after, f"a/{name}" if before else "/dev/null", f"b/{name}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _saved_like(saved: list[str], before: list[str], after: list[str]) -> list[str]:
    """Lines that stay keep their bytes, and new ones end as the first does."""
    ending = "\r\n" if saved[0].endswith("\r\n") else "\n"
    bare = [saved[0].removeprefix("\ufeff"), *saved[1:]]
    lines = []
    for change, start, end, low, high in difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        lines += bare[start:end] if change == "equal" else [line.replace("\n", ending) for line in after[low:high]]
    return [saved[0].removesuffix(bare[0]) + lines[0], *lines[1:]] if lines else []
