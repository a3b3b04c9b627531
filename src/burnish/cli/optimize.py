"""`burnish optimize`"""

import atexit
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli import shared
from burnish.judge.workers import Nursery
from burnish.search import budget as budgets


def optimize(
    problem: Annotated[
        str, typer.Argument(help="A Python file that defines Model and get_inputs(); hf:NAME; or timm:NAME.")
    ],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the result here, as a package.")] = None,
    budget: shared.Budget = budgets.DEFAULT,
    target: Annotated[
        str | None, typer.Option(help="With no GPU, write untimed kernels for h100, a100, rtx4090...")
    ] = None,
    overrides: shared.Overrides = None,
    dtype: shared.Dtype = None,
    evaluate: shared.Eval = False,
    device: shared.Device = None,
    precision: shared.Precision = shared.PrecisionName.DEFAULT,
    domains: shared.Domains = None,
    as_json: shared.Json = False,
) -> None:
    """Find faster, verified kernels for a problem."""
    nursery = Nursery()  # it imports PyTorch while this process does
    atexit.register(nursery.process.kill)  # in case it is never needed

    from burnish.package import writer
    from burnish.report import tables
    from burnish.search.optimize import reuse_or_optimize
    from burnish.search.workshop import Workshop

    seconds = budgets.seconds(budget)
    settings = shared.settings(device or ("cpu" if target else None), dtype, evaluate, precision, domains)
    task = shared.problem(problem, overrides, settings)
    if output:
        writer.replaceable_files(output)
    with Workshop(settings.device, target, nursery) as workshop, shared.progress_display() as progress:
        key = f"{task.content_key()} {task.path.resolve()}"  # its folder decides what its imports mean
        result = reuse_or_optimize(task, key, workshop, seconds, progress)
    if output:
        writer.write(output, settings, task, result, tables.markdown(result))
    if as_json:
        shared.show_json(result.summary() | {"package": output and str(output)})
        return
    shared.show(tables.result_view(result))
    if output:
        print(f"Wrote {output}. Import it, and call apply(model).")
