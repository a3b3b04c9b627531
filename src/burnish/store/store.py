"""The store. Every write is committed at once, so a run that is killed loses nothing that it had finished."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.judge.verdict import Verdict
from burnish.problem.candidate import Candidate

FORMAT = 2
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (
    key TEXT PRIMARY KEY, created TEXT DEFAULT CURRENT_TIMESTAMP, files TEXT NOT NULL, result TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS candidates (digest TEXT PRIMARY KEY, candidate TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS verdicts (
    context TEXT, candidate TEXT REFERENCES candidates, verdict TEXT NOT NULL, PRIMARY KEY (context, candidate)
);
CREATE TABLE IF NOT EXISTS facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS exchanges (
    id INTEGER PRIMARY KEY, created TEXT DEFAULT CURRENT_TIMESTAMP, task TEXT NOT NULL, exchange TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS exchanges_by_task ON exchanges (task);
CREATE TABLE IF NOT EXISTS attempts (id INTEGER PRIMARY KEY, task TEXT NOT NULL, attempt TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS attempts_by_task ON attempts (task);
CREATE TABLE IF NOT EXISTS findings (
    context TEXT, attempt INTEGER REFERENCES attempts, findings TEXT NOT NULL, PRIMARY KEY (attempt, context)
);
CREATE TABLE IF NOT EXISTS lessons (id INTEGER PRIMARY KEY AUTOINCREMENT, lesson TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
"""Format 1 had only the first four tables, so this also migrates it."""


def default_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BURNISH_HOME") or cache / "burnish").expanduser().absolute()


def _stamp(file: str) -> list[int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_mtime_ns, status.st_size]


class Store:
    def __init__(self, home: Path | None = None) -> None:
        self.home = home or default_home()
        self.path = self.home / "store.sqlite"
        with self.opened() as database:
            (found,) = database.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise BurnishError(
                    f"{self.path} was written by a newer Burnish. Upgrade, or set BURNISH_HOME elsewhere."
                )
            if found < FORMAT:
                database.executescript(_SCHEMA)

    @contextlib.contextmanager
    def opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds users' code
            with contextlib.closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                yield database
        except (OSError, sqlite3.Error) as error:
            raise BurnishError(
                f"Cannot use the store {self.path}: {error}. BURNISH_HOME chooses its folder."
            ) from error

    def _row(self, query: str, *values: str) -> Any:
        with self.opened() as database:
            return database.execute(query, values).fetchone()

    def run(self, key: str) -> str | None:
        """A finished run's result, unless a file that it read has changed since."""
        row = self._row("SELECT files, result FROM runs WHERE key = ?", key)
        return row[1] if row and all(_stamp(file) == stamp for file, stamp in json.loads(row[0]).items()) else None

    def save_run(self, key: str, files: Iterable[str], result: str) -> None:
        stamps = json.dumps({file: _stamp(file) for file in files})
        with self.opened() as database:
            database.execute("REPLACE INTO runs (key, files, result) VALUES (?, ?, ?)", (key, stamps, result))

    def runs(self) -> Iterator[str]:
        """Every saved result, the newest first."""
        with self.opened() as database:
            keys = database.execute("SELECT key FROM runs ORDER BY rowid DESC").fetchall()
        return (self._row("SELECT result FROM runs WHERE key = ?", key)[0] for (key,) in keys)

    def candidate(self, digest: str) -> Candidate | None:
        row = self._row("SELECT candidate FROM candidates WHERE digest = ?", digest)
        return Candidate.model_validate_json(row[0]) if row else None

    def verdict(self, context: str, candidate: Candidate) -> Verdict | None:
        """`context` stands for the machine, the region and the kind of check."""
        row = self._row("SELECT verdict FROM verdicts WHERE context = ? AND candidate = ?", context, candidate.digest)
        return Verdict.model_validate_json(row[0]) if row else None

    def save_verdict(self, context: str, candidate: Candidate, verdict: Verdict) -> None:
        with self.opened() as database:
            database.execute("REPLACE INTO candidates VALUES (?, ?)", (candidate.digest, candidate.model_dump_json()))
            database.execute(
                "REPLACE INTO verdicts VALUES (?, ?, ?)", (context, candidate.digest, verdict.model_dump_json())
            )

    def fact(self, key: str) -> str | None:
        """Something measured once, such as a card's ceilings."""
        row = self._row("SELECT value FROM facts WHERE key = ?", key)
        return row[0] if row else None

    def facts(self, prefix: str, most: int) -> list[str]:
        """The latest of those whose keys begin so."""
        query = "SELECT value FROM facts WHERE instr(key, ?) = 1 ORDER BY rowid DESC LIMIT ?"
        with self.opened() as database:
            return [value for (value,) in database.execute(query, (prefix, most))]

    def save_fact(self, key: str, value: str) -> None:
        with self.opened() as database:
            database.execute("REPLACE INTO facts VALUES (?, ?)", (key, value))
