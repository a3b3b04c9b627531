"""What paid on earlier problems."""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel, Field

from burnish.errors import BurnishError
from burnish.keys import redacted
from burnish.problem.submission import validated
from burnish.store.store import Store


class Lesson(BaseModel):
    id: int = Field(default=0, exclude=True)
    technique: str = Field(min_length=1, max_length=1000)
    bottleneck: str = Field("", pattern="^(memory|compute|launches|)$")
    kinds: list[str] = []  # of operators, such as "product"
    gain: float | None = Field(None, gt=0, allow_inf_nan=False)  # as measured, over what it was applied to
    device: str = ""  # the name of the card or CPU that it was measured on
    on_gpu: bool | None = None


class Lessons:
    def __init__(self, store: Store) -> None:
        self.store = store

    def all(self) -> list[Lesson]:
        with self.store.opened() as database:
            rows = database.execute("SELECT id, lesson FROM lessons ORDER BY id").fetchall()
        return [Lesson.model_validate_json(text).model_copy(update={"id": number}) for number, text in rows]

    def relevant(self, kinds: Collection[str], bottleneck: str, on_gpu: bool, most: int = 4) -> list[Lesson]:
        """Those that share most with a region, and then those that gained most. One with no kinds suits any."""

        def fit(lesson: Lesson) -> float:
            shared = len(set(lesson.kinds) & set(kinds)) / len({*lesson.kinds, *kinds}) if lesson.kinds else 0.5
            return shared and shared + 0.5 * (lesson.bottleneck in ("", bottleneck))

        found = [lesson for lesson in self.all() if lesson.on_gpu in (None, on_gpu) and fit(lesson)]
        distinct: dict[str, Lesson] = {}
        for lesson in sorted(found, key=lambda lesson: (-fit(lesson), -(lesson.gain or 1))):
            distinct.setdefault(lesson.technique.casefold(), lesson)
        return list(distinct.values())[:most]

    def add(self, **fields: Any) -> int:
        text = redacted(validated(Lesson, fields, "The lesson").model_dump_json())
        with self.store.opened() as database:
            return database.execute("INSERT INTO lessons (lesson) VALUES (?)", (text,)).lastrowid or 0

    def edit(self, number: int, **changes: Any) -> None:
        text = redacted(validated(Lesson, self._get(number).model_dump() | changes, "The lesson").model_dump_json())
        with self.store.opened() as database:
            database.execute("UPDATE lessons SET lesson = ? WHERE id = ?", (text, number))

    def remove(self, number: int) -> None:
        self._get(number)
        with self.store.opened() as database:
            database.execute("DELETE FROM lessons WHERE id = ?", (number,))

    def _get(self, number: int) -> Lesson:
        if (found := next((lesson for lesson in self.all() if lesson.id == number), None)) is None:
            raise BurnishError(f"There is no lesson {number}. `burnish lessons` lists them.")
        return found
