"""An output folder that is shared with other files, such as a data set's. Only Burnish's own are ever replaced."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from burnish.errors import BurnishError
from burnish.files import replace_file

LEDGER = ".burnish-files"
"""A hash and a path on each line, noted before the file is written."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            (path / LEDGER).touch()
            self.ours = set((path / LEDGER).read_bytes().splitlines())
        except OSError as error:
            raise BurnishError(f"Cannot write to {path}: {error.strerror}.") from error

    def write(self, files: Mapping[str, str | bytes]) -> list[Path]:
        """Empty files are left out."""
        contents = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
        try:
            for name, path in ((name, self.path / name) for name in contents):
                if os.path.lexists(path) and not (path.is_file() and _entry(name, path.read_bytes()) in self.ours):
                    raise BurnishError(f"{path} is not as Burnish wrote it. Move it away, or choose another folder.")
            entries = {_entry(name, content) for name, content in contents.items()} - self.ours
            with (self.path / LEDGER).open("ab") as ledger:
                ledger.write(b"".join(b"\n" + entry for entry in entries))
            self.ours |= entries
            for name, content in contents.items():
                if content:
                    replace_file(self.path / name, content)
                else:
                    (self.path / name).unlink(missing_ok=True)
        except OSError as error:
            raise BurnishError(f"Cannot write to {self.path}: {error.strerror}.") from error
        return [self.path / name for name, content in contents.items() if content]


def _entry(name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()} {name}".encode()
