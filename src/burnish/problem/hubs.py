"""`hf:NAME` and `timm:NAME`, for people who have no problem file: one is written for them."""

import importlib.util
from importlib import resources
from pathlib import Path

from burnish.errors import BurnishError
from burnish.problem.candidate import digest

LIBRARIES = {"hf": "transformers", "timm": "timm"}


def is_named(text: str) -> bool:
    return text.startswith(tuple(f"{hub}:" for hub in LIBRARIES))


def problem_file(text: str, home: Path) -> Path:
    """It is written under `home`. The name enters it only as a string literal."""
    hub, _, name = text.partition(":")
    if not name:
        raise BurnishError(f"{text} names no model. Write, for example, hf:openai-community/gpt2 or timm:resnet18.")
    if importlib.util.find_spec(LIBRARIES[hub]) is None:
        raise BurnishError(f"{text} needs {LIBRARIES[hub]}, which is not installed.")
    folder = Path(name).expanduser()
    template = resources.files(__package__).joinpath(f"templates/{hub}.py.txt").read_text("utf-8")
    source = template.replace("NAME", ascii(str(folder.resolve()) if folder.is_dir() else name))
    path = home / "problems" / f"{hub}_{digest(source)}.py"
    if not path.exists() or path.read_text("utf-8") != source:
        path.parent.mkdir(exist_ok=True)
        path.write_text(source, "utf-8")
    return path
