"""`burnish profile`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from burnish.cli import check, shared


class Against(StrEnum):
    EAGER = "eager"
    COMPILE = "compile"
    ALL = "all"


def profile(
    problem: Annotated[Path, typer.Argument(help="A file that defines Model and get_inputs(), or a task.")],
    candidate: Annotated[str | None, typer.Argument(help="Check this too, and diagnose its kernels.")] = None,
    ncu: Annotated[bool, typer.Option("--ncu", help="Diagnose from hardware counters, with Nsight Compute.")] = False,
    against: Annotated[Against, typer.Option(help="The baselines to time.")] = Against.COMPILE,
    fixed_sizes: check.FixedSizes = False,
    finite: check.Finite = False,
    no_sandbox: check.NoSandbox = False,
    timeout: check.Timeout = "5m",
    overrides: shared.Overrides = None,
    dtype: shared.Dtype = None,
    evaluate: shared.Eval = False,
    device: shared.Device = None,
    precision: shared.Precision = shared.PrecisionName.DEFAULT,
    domains: shared.Domains = None,
    as_json: shared.Json = False,
) -> None:
    """Show where the time goes, and how far the floor is."""
    from burnish.problem.formats.solutions import read_solution
    from burnish.report.verdicts import profile_view
    from burnish.search import profiling
    from burnish.search.checking import Checker, Rules

    settings = shared.settings(device, dtype, evaluate, precision, domains)
    task = shared.problem(problem, overrides, settings)
    submission = read_solution(candidate, task) if candidate else None
    baselines: Any = against.value
    seconds = shared.seconds("--timeout", timeout)
    rules = Rules(against=baselines, fixed_sizes=fixed_sizes, finite=finite, sandbox=not no_sandbox, timeout=seconds)
    with shared.progress_display() as progress, Checker(settings.device, progress) as checker:
        result = profiling.profile(checker, task, submission, rules, ncu)
    if as_json:
        shared.show_json(result.model_dump(mode="json"))
    else:
        shared.show(profile_view(result))
    raise typer.Exit(0 if result.candidate is None or result.candidate.accepted else 1)
