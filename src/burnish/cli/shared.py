"""Options and output that several commands have."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from burnish.errors import BurnishError
from burnish.search import budget

if TYPE_CHECKING:
    from burnish.problem.problem import Settings
    from burnish.problem.python_file import FileProblem


class PrecisionName(StrEnum):
    DEFAULT = "default"
    TF32 = "tf32"
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"


Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Replace a module constant before the file runs."),
]
Domains = Annotated[
    list[str] | None,
    typer.Option(
        "--domain", metavar="NAME=KIND", help="A tensor's values: real, weight, saved, positive, unit, discrete, fixed."
    ),
]
Dtype = Annotated[str | None, typer.Option(help="Cast floating-point weights and inputs: fp32, bf16, fp16 or fp64.")]
Eval = Annotated[bool, typer.Option("--eval", help="Switch the model to evaluation mode.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")]
Precision = Annotated[PrecisionName, typer.Option(help="Allow less precise products, for the baselines too.")]
Budget = Annotated[str, typer.Option(help="How long to search each problem, such as 45s or 5m.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def pairs(option: str, texts: Sequence[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise BurnishError(f"{option} takes NAME=VALUE, not {text!r}.")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in texts or ())}


def seconds(option: str, text: str) -> float:
    try:
        return budget.seconds(text)
    except BurnishError as error:
        raise BurnishError(f"{option} takes a time such as 45s or 5m, not {text!r}.") from error


def settings(
    device: str | None,
    dtype: str | None,
    evaluate: bool,
    precision: PrecisionName,
    domains: Sequence[str] | None = None,
) -> "Settings":
    from burnish.device.cards import choose_device
    from burnish.problem.problem import DTYPES, Domain, Settings

    name = dtype and dtype.lower().removeprefix("torch.")
    if name not in (None, "as-written", *DTYPES):
        raise BurnishError(f"Unknown dtype {dtype}. Choose from: fp32, bf16, fp16, fp64, as-written.")
    kinds: dict[str, Any] = pairs("--domain", domains)
    for kind in set(kinds.values()) - set(get_args(Domain)):
        raise BurnishError(f"Unknown domain {kind}. Choose from: {', '.join(get_args(Domain))}.")
    level: Any = precision.value
    return Settings(
        device=choose_device(device), dtype=DTYPES.get(name or ""), eval=evaluate, precision=level, domains=kinds
    )


def ranges(texts: Sequence[str] | None) -> dict[str, tuple[int, int]]:
    found = {}
    for text in texts or ():
        match = re.fullmatch(r"\s*(\w+)\s*=\s*(\d+)\s*\.\.\s*(\d+)\s*", text)
        if not match or not 1 <= int(match[2]) < int(match[3]):
            raise BurnishError(f"--dynamic takes NAME=LOW..HIGH, such as batch=1..64, not {text!r}.")
        found[match[1]] = int(match[2]), int(match[3])
    return found


def problem(
    given: str | Path, overrides: Sequence[str] | None, settings: "Settings", dynamic: Sequence[str] | None = None
) -> "FileProblem":
    """In any format. A missing file, a syntax error or an unknown constant is reported before any worker starts."""
    from burnish.problem import formats, hubs
    from burnish.problem.python_file import FileProblem
    from burnish.store.store import Store

    home, named = Store().home, hubs.is_named(str(given))
    task = formats.read_task(hubs.problem_file(str(given), home) if named else Path(given))
    name = str(given) if named else task.name
    found = FileProblem.of(task, name, settings, home, overrides=pairs("--set", overrides), dynamic=ranges(dynamic))
    found.parse()
    return found


def show(view: Any) -> None:
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(view)


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[str], None]]:
    """A live status on a terminal. Elsewhere, a line for each new phase."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("starting") as status:
            yield lambda text: status.update(Text(text))
        return
    seen: set[str] = set()

    def log(text: str) -> None:
        if (phase := text.partition(": ")[0]) not in seen:
            seen.add(phase)
            console.print(Text(phase), soft_wrap=True)

    yield log
