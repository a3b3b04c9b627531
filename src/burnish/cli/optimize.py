"""`burnish optimize`"""

import atexit
import contextlib
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.cli import shared
from burnish.errors import BurnishError
from burnish.judge.workers import Nursery
from burnish.search import budget as budgets

if TYPE_CHECKING:
    from burnish.problem.problem import Problem
    from burnish.search.live import Options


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
    dynamic: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LOW..HIGH", help="A module constant that is a size, which may vary in that range."),
    ] = None,
    dtype: shared.Dtype = None,
    evaluate: shared.Eval = False,
    train: Annotated[
        bool, typer.Option("--train", help="Tune the forward and backward passes, for the store.")
    ] = False,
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
    from burnish.search.live import Options
    from burnish.search.optimize import reuse_or_optimize
    from burnish.search.workshop import Workshop

    seconds = budgets.seconds(budget)
    settings = shared.settings(device or ("cpu" if target else None), dtype, evaluate, precision, domains)
    task = shared.problem(problem, overrides, settings, dynamic)
    if train and dynamic:
        raise BurnishError("--train takes no --dynamic. Its sizes vary as the backend's do, once they change.")
    if train:
        options = Options(budget=seconds, target=target, output=output, domains=settings.domains)
        return _for_training(task, replace(options, precision=settings.precision), as_json)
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


def _for_training(task: "Problem", options: "Options", as_json: bool) -> None:
    """Dynamo traces the model, so it runs in this process."""
    from burnish import backend, training
    from burnish.report import tables

    with shared.progress_display() as progress, contextlib.redirect_stdout(sys.stderr):
        instance = task.load()
        training.optimize(instance.model, instance.args, instance.kwargs, replace(options, progress=progress))
    if as_json:
        graphs = [vars(own) | {"result": own.result and own.result.summary()} for own in backend.outcomes]
        shared.show_json({"problem": task.name, "graphs": graphs})
        return
    for result in filter(None, (own.result for own in backend.outcomes)):
        shared.show(tables.result_view(result))
    print('The results are in the store, where torch.compile(model, backend="burnish") will find them.')
