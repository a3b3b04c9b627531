"""`burnish agent`: the steps of a search, for a coding agent to take itself."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from burnish.cli import check, formats, optimize, shared
from burnish.errors import BurnishError
from burnish.search import budget as budgets

if TYPE_CHECKING:
    from burnish.agent.desk import Desk

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Improve on the compiler's kernels, step by step.")
Opener = Callable[[], contextlib.AbstractContextManager["Desk"]]
Regions = Annotated[list[str] | None, typer.Option("--region", "-r", help="A region's name, or whole.")]
_ENDING = """Run `burnish agent submit PROBLEM FILE...`, with the options that fetched this. Keep the kernel's \
first line, which names its region. Add a line `# Idea: ...` that says what you changed. \
Only that command's verdict counts."""


def _opener(
    problem: Annotated[str, typer.Argument(help="A Python file that defines Model and get_inputs().")],
    budget: Annotated[str, typer.Option(help="For the compiler, if the store has no result.")] = budgets.DEFAULT,
    kernel: optimize.From = None,
    overrides: shared.Overrides = None,
    dynamic: optimize.Dynamic = None,
    dtype: shared.Dtype = None,
    evaluate: shared.Eval = False,
    device: shared.Device = None,
    precision: shared.Precision = shared.PrecisionName.DEFAULT,
    domains: shared.Domains = None,
    no_sandbox: check.NoSandbox = False,
) -> Opener:
    @contextlib.contextmanager
    def opened() -> Iterator["Desk"]:
        from burnish.agent.desk import desk_for
        from burnish.problem.draft import OwnKernel

        settings = shared.settings(device, dtype, evaluate, precision, domains)
        own = OwnKernel.read(kernel, settings.device) if kernel else None
        task = optimize.problem_or_kernel(None if problem == kernel else problem, own, overrides, settings, dynamic)
        with shared.progress_display() as progress, desk_for(task, budget, progress, not no_sandbox, own) as desk:
            yield desk

    return opened


def _step(function: Callable[..., None]) -> None:
    """Make a command of it, with the parameters of `_opener` in place of its first."""
    common, own = inspect.signature(_opener).parameters, list(inspect.signature(function).parameters.values())[1:]

    @functools.wraps(function)
    def command(**given: Any) -> None:
        function(_opener(**{name: given.pop(name) for name in common}), **given)

    problem, *options = common.values()
    parameters = [part.replace(kind=part.KEYWORD_ONLY) for part in (problem, *own, *options)]
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {part.name: part.annotation for part in parameters}
    app.command()(command)


@_step
def profile(opened: Opener, as_json: shared.Json = False) -> None:
    """List the regions of the compiler's result, by how much they could gain."""
    from burnish.report.attempts import regions_view

    with opened() as desk:
        found = desk.profile()
    shared.show_json(found) if as_json else shared.show(regions_view(found))


@_step
def fetch(
    opened: Opener,
    output: Annotated[Path, typer.Option("--output", "-o", help="Each region gets a folder in this one.")],
    regions: Regions = None,
    attempt: Annotated[int | None, typer.Option(help="Take this attempt's kernel, and not the best.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Write regions out, each with its reference, its best kernel and a task."""
    from burnish.report.attempts import regions_view

    with opened() as desk:
        fetched = {target.name: desk.fetch(target, _ENDING, attempt) for target in desk.targets(regions)}
        found = desk.profile()
    folders = {name: str(_written(output, name, files)) for name, files in fetched.items()}
    if as_json:
        return shared.show_json(found | {"folders": folders})
    shared.show(regions_view(found))
    print(f"Wrote {', '.join(folders.values())}.")


def _written(output: Path, name: str, files: dict[str, str]) -> Path:
    """In a folder that is new, so that no edit is lost."""
    folder, number = output / name, 1
    try:
        while folder.exists():
            folder = output / f"{name}-{(number := number + 1)}"
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text, "utf-8")
    except OSError as error:
        raise BurnishError(f"Cannot write to {folder}: {error.strerror}.") from error
    return folder


@_step
def submit(
    opened: Opener,
    kernels: Annotated[list[str], typer.Argument(help="file.py with ModelNew, file.py:function or file.cu.")],
    region: Annotated[str | None, typer.Option("--region", "-r", help="If their first lines name none.")] = None,
    idea: Annotated[str, typer.Option(help="What changed, in one line. A gain makes it a lesson.")] = "",
    author: Annotated[str, typer.Option(help="The model or agent that wrote them.")] = "a coding agent",
    tune: Annotated[str | None, typer.Option(help="Tune each one's knobs for so long, such as 30s.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Then export, to this folder.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Have kernels judged, and timed against the compiler's best."""
    from burnish.package import writer
    from burnish.problem.draft import Draft
    from burnish.report.attempts import attempts_view

    drafts, tuning = [Draft.read(kernel) for kernel in kernels], shared.seconds("--tune", tune) if tune else 0
    if output:
        writer.replaceable_files(output)
    entries, passed = [], True
    with opened() as desk:
        for name, draft, target in [(k, d, desk.target_of(d, region)) for k, d in zip(kernels, drafts)]:
            first, *tuned = desk.submit(target, draft, author, idea, tuning)
            entries += [first | {"file": name}, *tuned]
            passed &= first["outcome"] == "accepted"
            if not as_json:
                shared.show(attempts_view([first | {"file": name}, *tuned]))
        result = desk.export() if output else None
    if result:
        optimize.deliver(result, desk.problem, output, None, as_json, {"attempts": entries})
    elif as_json:
        shared.show_json({"attempts": entries})
    raise typer.Exit(0 if passed else 1)


@_step
def history(
    opened: Opener,
    regions: Regions = None,
    exchanges: Annotated[bool, typer.Option("--exchanges", help="Print every prompt and reply, as JSON.")] = False,
    as_json: shared.Json = False,
) -> None:
    """List what has been tried, and how it did."""
    from burnish.report.attempts import attempts_view

    with opened() as desk:
        found = desk.history(regions, exchanges)
    shared.show_json(found) if as_json or exchanges else shared.show(attempts_view(found["attempts"]))


@_step
def export(
    opened: Opener, output: optimize.Output = None, home: formats.Format = None, as_json: shared.Json = False
) -> None:
    """Check and race the whole model with the best kernels, and write it as a package."""
    with opened() as desk:
        optimize.admit(output, home, desk.problem)
        result = desk.export()
    optimize.deliver(result, desk.problem, output, home, as_json)


def mcp(no_sandbox: check.NoSandbox = False) -> None:
    """Serve the steps of `burnish agent` to a coding agent, over MCP on standard input and output."""
    import importlib.util

    if importlib.util.find_spec("mcp") is None:
        raise BurnishError("This needs the MCP SDK. In Burnish's folder, run: pip install '.[mcp]'")
    from burnish.mcp import serve

    serve(not no_sandbox)
