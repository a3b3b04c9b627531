"""`burnish check`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from burnish.cli import shared


class Against(StrEnum):
    NONE = "none"
    EAGER = "eager"
    COMPILE = "compile"
    ALL = "all"


FixedSizes = Annotated[bool, typer.Option("--fixed-sizes", help="Try no sizes but the example's.")]
Finite = Annotated[bool, typer.Option("--finite", help="Try no NaN or infinity.")]
NoSandbox = Annotated[bool, typer.Option("--no-sandbox", help="Run candidates unconfined. Only for code you trust.")]
Timeout = Annotated[str, typer.Option(help="The most time for each candidate, compiling included.")]


def check(
    problem: Annotated[Path, typer.Argument(help="A file that defines Model and get_inputs(), or a task.")],
    candidates: Annotated[
        list[str], typer.Argument(help="file.py with ModelNew, file.py:function, file.cu, or a package's folder.")
    ],
    against: Annotated[
        Against, typer.Option(help="The baselines to time beside. none times nothing.")
    ] = Against.COMPILE,
    train: Annotated[bool, typer.Option("--train", help="Check gradients too, and time both passes.")] = False,
    fixed_sizes: FixedSizes = False,
    finite: Finite = False,
    require_kernel: Annotated[
        bool, typer.Option("--require-kernel", help="Refuse a candidate that leaves all the work to PyTorch.")
    ] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run compute-sanitizer.")] = False,
    no_sandbox: NoSandbox = False,
    timeout: Timeout = "5m",
    memory: Annotated[
        float | None, typer.Option(help="The most host memory for each candidate, in GiB. Half the machine's.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeat an earlier check's values.")] = None,
    overrides: shared.Overrides = None,
    dtype: shared.Dtype = None,
    evaluate: shared.Eval = False,
    device: shared.Device = None,
    precision: shared.Precision = shared.PrecisionName.DEFAULT,
    domains: shared.Domains = None,
    as_json: shared.Json = False,
) -> None:
    """Say whether kernels are right, and how fast."""
    from burnish.problem.formats.solutions import read_solution
    from burnish.report.verdicts import findings_view
    from burnish.search.checking import Checker, Rules, fast_p

    settings = shared.settings(device, dtype, evaluate, precision, domains)
    task = shared.problem(problem, overrides, settings)
    submissions = [read_solution(candidate, task) for candidate in candidates]
    baselines: Any = against.value
    rules = Rules(
        against=baselines,
        train=train,
        fixed_sizes=fixed_sizes,
        finite=finite,
        require_kernel=require_kernel,
        sanitize=sanitize,
        sandbox=not no_sandbox,
        timeout=shared.seconds("--timeout", timeout),
        memory=memory,
        seed=seed,
    )
    rules.validate(settings.device)
    with shared.progress_display() as progress, Checker(settings.device, progress) as checker:
        findings = checker.check_all(task, submissions, rules)
    if as_json:
        verdicts = [finding.model_dump(mode="json") for finding in findings]
        machine = checker.workshop.machine.model_dump()
        shared.show_json({"problem": task.name, "machine": machine, "verdicts": verdicts, "fast_p": fast_p(findings)})
    else:
        shared.show(findings_view(findings))
    raise typer.Exit(0 if all(findings) else 1)
