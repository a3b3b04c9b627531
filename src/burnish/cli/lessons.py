"""`burnish lessons`"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from burnish.cli import shared
from burnish.errors import BurnishError

if TYPE_CHECKING:
    from burnish.store.lessons import Lessons

app = typer.Typer(rich_markup_mode=None)
Number = Annotated[int, typer.Argument(help="As the list shows it.")]
Bottleneck = Annotated[str | None, typer.Option(help="memory, compute or launches.")]
Kinds = Annotated[list[str] | None, typer.Option("--kind", help="An operator kind that it suits, such as product.")]
Gain = Annotated[float | None, typer.Option(help="The speed-up that it gave.")]


def _lessons() -> "Lessons":
    from burnish.store.lessons import Lessons
    from burnish.store.store import Store

    return Lessons(Store())


def _given(**fields: Any) -> dict[str, Any]:
    from burnish.search.kinds import KINDS

    for kind in set(fields["kinds"] or ()) - set(KINDS):
        raise BurnishError(f"Unknown kind {kind}. Choose from: {', '.join(KINDS)}.")
    return {name: value for name, value in fields.items() if value is not None}


@app.callback(invoke_without_command=True)
def listed(context: typer.Context, as_json: shared.Json = False) -> None:
    """List or edit what earlier searches learned. Prompts carry the lessons that suit."""
    if context.invoked_subcommand is None:
        from burnish.report.attempts import lessons_view

        found = _lessons().all()
        shared.show_json([dict(own) for own in found]) if as_json else shared.show(lessons_view(found))


@app.command()
def add(technique: str, bottleneck: Bottleneck = None, kinds: Kinds = None, gain: Gain = None) -> None:
    """Add one of your own."""
    number = _lessons().add(**_given(technique=technique, bottleneck=bottleneck, kinds=kinds, gain=gain))
    print(f"Added lesson {number}.")


@app.command()
def edit(
    number: Number,
    technique: Annotated[str | None, typer.Option(help="What to do.")] = None,
    bottleneck: Bottleneck = None,
    kinds: Kinds = None,
    gain: Gain = None,
) -> None:
    """Change one."""
    _lessons().edit(number, **_given(technique=technique, bottleneck=bottleneck, kinds=kinds, gain=gain))


@app.command()
def remove(number: Number) -> None:
    """Forget one."""
    _lessons().remove(number)
