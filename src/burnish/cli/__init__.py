"""The command line. Commands import PyTorch only once they run, so that help is instant."""

import sys

import typer

from burnish import __version__
from burnish.cli import agent, bench, check, doctor, lessons, optimize, profile, report
from burnish.errors import BurnishError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(optimize.optimize)
app.command()(check.check)
app.command()(profile.profile)
app.command()(bench.bench)
app.command()(report.report)
app.command()(agent.mcp)
app.command()(doctor.doctor)
app.add_typer(agent.app, name="agent")
app.add_typer(lessons.app, name="lessons")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"burnish {__version__}")
        raise typer.Exit


@app.callback()
def _root(version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version.")) -> None:
    """Turn PyTorch code into readable, verified kernels that beat torch.compile."""


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every locale has a µ
    try:
        app(prog_name="burnish")
    except BurnishError as error:
        print(f"burnish: {error}", file=sys.stderr)
        sys.exit(2)
