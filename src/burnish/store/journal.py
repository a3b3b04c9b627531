"""What models and agents were asked, what they wrote, and what the judge found.

A *task* stands for what a region computes, and so outlives an upgrade. A *context* also stands for the machine and for
the compiler's best there, against which attempts are timed.
"""

from pydantic import BaseModel

from burnish.store.store import Store


class Exchange(BaseModel):
    author: str
    prompt: str
    reply: str
    cut_off: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None  # dollars


class Journal:
    def __init__(self, store: Store) -> None:
        self.store = store

    def save_exchange(self, task: str, exchange: Exchange) -> None:
        with self.store.opened() as database:
            database.execute("INSERT INTO exchanges (task, exchange) VALUES (?, ?)", (task, exchange.model_dump_json()))

    def exchanges(self, task: str) -> list[Exchange]:
        with self.store.opened() as database:
            rows = database.execute("SELECT exchange FROM exchanges WHERE task = ? ORDER BY id", (task,))
            return [Exchange.model_validate_json(text) for (text,) in rows]

    def save_attempt(self, task: str, attempt: str) -> int:
        """Returns its number."""
        with self.store.opened() as database:
            return (
                database.execute("INSERT INTO attempts (task, attempt) VALUES (?, ?)", (task, attempt)).lastrowid or 0
            )

    def save_findings(self, context: str, attempt: int, findings: str) -> None:
        with self.store.opened() as database:
            database.execute("REPLACE INTO findings VALUES (?, ?, ?)", (context, attempt, findings))

    def is_judged(self, attempt: int) -> bool:
        """In any context."""
        with self.store.opened() as database:
            return bool(database.execute("SELECT 1 FROM findings WHERE attempt = ?", (attempt,)).fetchone())

    def attempts(self, task: str, context: str) -> list[tuple[int, str, str | None]]:
        """In order, each with its number, and with its findings if it has been judged in this context."""
        query = """SELECT id, attempts.attempt, findings FROM attempts
            LEFT JOIN findings ON findings.attempt = id AND context = ? WHERE task = ? ORDER BY id"""
        with self.store.opened() as database:
            return database.execute(query, (context, task)).fetchall()
