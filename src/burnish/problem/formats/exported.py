"""Programs saved by `torch.export.save`."""

import hashlib
import zipfile
from pathlib import Path

from burnish.errors import BurnishError
from burnish.problem.formats.task import Task, filled


def read(path: Path) -> Task:
    if not zipfile.is_zipfile(path):
        raise BurnishError(f"{path} is not a program that torch.export.save wrote: it is no zip archive.")
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    model = filled("exported", path=str(path.resolve()), content=content)
    return Task(format="pt2", path=path, name=path.stem, category=path.absolute().parent.name, model=model)
