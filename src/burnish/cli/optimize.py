"""`burnish optimize`"""

import atexit
import contextlib
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from burnish.cli import check, formats, shared
from burnish.errors import BurnishError
from burnish.judge.workers import Nursery
from burnish.search import budget as budgets
from burnish.search.llm import LLM, STRATEGY_NAMES, USUAL_COST

if TYPE_CHECKING:
    from burnish.agent.sequel import Continuation
    from burnish.problem.draft import OwnKernel
    from burnish.problem.problem import Problem, Settings
    from burnish.problem.python_file import FileProblem
    from burnish.search.live import Options
    from burnish.search.result import Result

Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write the result here, as a package.")]
From = Annotated[str | None, typer.Option("--from", metavar="KERNEL", help="Start from your own file.py or file.cu.")]
Dynamic = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=LOW..HIGH", help="A module constant that is a size, which may vary in that range."),
]


def optimize(
    problem: Annotated[
        str | None, typer.Argument(help="A file that defines Model and get_inputs(); a task; hf:NAME; timm:NAME.")
    ] = None,
    output: Output = None,
    home: formats.Format = None,
    budget: shared.Budget = budgets.DEFAULT,
    target: Annotated[
        str | None, typer.Option(help="With no GPU, write untimed kernels for h100, a100, rtx4090...")
    ] = None,
    overrides: shared.Overrides = None,
    dynamic: Dynamic = None,
    dtype: shared.Dtype = None,
    evaluate: shared.Eval = False,
    train: Annotated[
        bool, typer.Option("--train", help="Tune the forward and backward passes, for the store.")
    ] = False,
    device: shared.Device = None,
    precision: shared.Precision = shared.PrecisionName.DEFAULT,
    domains: shared.Domains = None,
    llm: Annotated[
        str | None, typer.Option(metavar="NAME", help="Go on with a model: openai:NAME, anthropic:NAME, google:NAME.")
    ] = None,
    llm_url: Annotated[str | None, typer.Option(metavar="URL", help="The server that has that model.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="COMMAND", help="Go on with a coding agent.")] = None,
    replay: Annotated[bool, typer.Option("--replay", help="Judge the recorded attempts again, with no model.")] = False,
    kernel: From = None,
    task: Annotated[
        str | None, typer.Option(metavar="WORDS", help="Have the model write the problem file, for you to confirm.")
    ] = None,
    strategy: Annotated[str, typer.Option(help=f"How to choose a parent: {', '.join(STRATEGY_NAMES)}.")] = LLM.strategy,
    llm_budget: Annotated[str, typer.Option(help="How long to go on after the compiler.")] = str(LLM.budget),
    max_steps: Annotated[int | None, typer.Option(help="The most kernels to ask for.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens, in and out together.")] = LLM.max_tokens,
    max_cost: Annotated[
        float | None, typer.Option(help=f"The most dollars: {USUAL_COST:g}, where the price is known.")
    ] = None,
    price: Annotated[str | None, typer.Option(metavar="IN,OUT", help="Dollars for a million tokens.")] = None,
    reply_tokens: Annotated[int, typer.Option(help="The most tokens in one reply.")] = LLM.reply_tokens,
    parallel: Annotated[int, typer.Option(help="The most requests at once.")] = LLM.parallel,
    no_sandbox: check.NoSandbox = False,
    as_json: shared.Json = False,
) -> None:
    """Find faster, verified kernels for a problem."""
    limits: dict[str, Any] = {"max_steps": max_steps, "max_tokens": max_tokens, "max_cost": max_cost}
    limits |= {"price": _rates(price), "reply_tokens": reply_tokens, "parallel": parallel}
    further = LLM(llm, llm_url, agent, replay, strategy, llm_budget, sandbox=not no_sandbox, **limits)
    further.validate()
    goes_on = bool(llm or agent or replay or kernel)
    if further != LLM() and not goes_on:
        raise BurnishError("The options of a search beyond the compiler need --llm, --agent, --replay or --from.")
    if goes_on and (target or train):
        raise BurnishError("--llm, --agent, --replay and --from time inference, so they take no --target or --train.")
    if task is not None and not (llm and problem and task.strip()):
        raise BurnishError("--task needs some words, --llm, and the name of a new problem file to write.")
    if not (problem or kernel):
        raise BurnishError("Give a problem file, or a kernel with --from.")
    if train and home:
        raise BurnishError("--train takes no --format. Its results are for the store.")
    if train and dynamic:
        raise BurnishError("--train takes no --dynamic. Its sizes vary as the backend's do, once they change.")
    nursery = Nursery()  # it imports PyTorch while this process does
    atexit.register(nursery.zygote.process.kill)  # in case it is never needed

    from burnish.agent.sequel import Continuation
    from burnish.search.live import Options
    from burnish.search.optimize import key_of, reuse_or_optimize
    from burnish.search.workshop import Workshop

    seconds = budgets.seconds(budget)
    settings = shared.settings(device or ("cpu" if target else None), dtype, evaluate, precision, domains)
    sequel = Continuation(further, settings.device, kernel) if goes_on else None
    if sequel and task and problem:
        _confirmed(task, Path(problem), sequel)
    found = problem_or_kernel(problem, sequel.kernel if sequel else None, overrides, settings, dynamic)
    if train:
        options = Options(budget=seconds, target=target, output=output, domains=settings.domains)
        return _for_training(found, replace(options, precision=settings.precision), as_json)
    admit(output, home, found)
    with shared.progress_display() as progress:
        with Workshop(settings.device, target, nursery) as workshop:
            result = reuse_or_optimize(found, key_of(found), workshop, seconds, progress)
        if sequel:
            result = sequel.run(found, found.content_key(), result, progress)
    deliver(result, found, output, home, as_json, target=target)
    if result.sequel and result.sequel.start and not result.sequel.start.accepted and not result.sequel.patch:
        raise typer.Exit(1)


def problem_or_kernel(
    problem: str | None,
    kernel: "OwnKernel | None",
    overrides: list[str] | None,
    settings: "Settings",
    dynamic: list[str] | None,
) -> "FileProblem":
    """With no problem, the kernel is its own reference."""
    from burnish.search import standalone
    from burnish.store.store import Store

    if problem or not kernel:
        return shared.problem(problem or "", overrides, settings, dynamic)
    found = shared.problem(standalone.problem_file(kernel.draft, Store().home), overrides, settings, dynamic)
    return replace(found, name=Path(kernel.draft.main).stem)


def admit(output: Path | None, home: formats.Home | None, problem: "FileProblem") -> None:
    """Refuses, before the work, what could not be written after it."""
    from burnish.package import writer

    if home:
        formats.admit(home, output, [problem])
    elif output:
        writer.replaceable_files(output)


def deliver(
    result: "Result",
    problem: "FileProblem",
    output: Path | None,
    home: formats.Home | None,
    as_json: bool,
    more: dict[str, Any] | None = None,
    target: str | None = None,
) -> None:
    from burnish.package import writer
    from burnish.report import tables
    from burnish.search.workshop import Workshop

    package, written = None if home else output, []
    if package:
        writer.write(package, problem.settings, problem, result, tables.markdown(result))
    elif home and output:
        with Workshop(problem.settings.device, target) as workshop:
            written = [str(path) for path in formats.write(home, output, problem, result, workshop)]
    if as_json:
        shared.show_json(result.summary() | {"package": package and str(package), "files": written} | (more or {}))
        return
    shared.show(tables.result_view(result))
    if result.sequel and result.sequel.patch:
        apply = f"patch --binary -p1 -d {shlex.quote(result.sequel.patch_folder)}"
        where = f" < {shlex.quote(str(package / writer.PATCH))}" if package else f"\n\n{result.sequel.patch}"
        print(f"To change your own file: {apply}{where}")
    if package and not (result.sequel and result.sequel.alone):
        print(f"Wrote {package}. Import it, and call apply(model).")
    elif output:
        print(f"Wrote {', '.join(written) or output}.")


def _rates(text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        return ()


def _confirmed(task: str, path: Path, sequel: "Continuation") -> None:
    """A problem file runs with the user's permissions, and says what is right. So the user reads it first."""
    from burnish.agent.words import problem_for

    assert sequel.client is not None
    if path.exists() or path.suffix != ".py" or not path.parent.is_dir():
        raise BurnishError(f"--task writes a new .py file in a folder that exists, and {path} is not one.")
    text = problem_for(task, sequel.client, budgets.seconds(sequel.options.budget))
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise BurnishError(f"Cannot write {path}: {error.strerror}.") from error
    print(f"{text}\nThat is {path}. Is it the task, and may it be run? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise BurnishError(f"{path} was not run. Edit it, and run this again without --task.")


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
