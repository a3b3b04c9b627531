"""`burnish mcp`: the steps of `burnish agent` as tools. Each runs as a job, one at a time, and a long one is polled."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, ConfigDict, Field

from burnish import __version__
from burnish.agent.desk import Desk, desk_for
from burnish.cli import optimize, shared
from burnish.errors import BurnishError
from burnish.package import writer
from burnish.problem.draft import LARGEST, Draft, OwnKernel
from burnish.report.tables import markdown
from burnish.search import budget
from burnish.store.lessons import Lessons
from burnish.store.store import Store

_INSTRUCTIONS = """Burnish's compiler makes fast, verified kernels for a PyTorch problem file, and you improve on them.
Call profile, fetch a region, change its kernel, submit it, and repeat; then export. Burnish alone judges and times.
A tool that answers with the status "running" is still at work: call job with its number."""
_ENDING = "Call submit with the kernel's text and a one-line idea. Only that verdict counts."
LONGEST_WAIT = 50.0

Answer = dict[str, Any]
Wait = Annotated[float, Field(ge=0, le=LONGEST_WAIT, description="Seconds to wait before answering with a job.")]


class Options(BaseModel):
    """As on the command line. Give the same ones in every call for a problem."""

    model_config = ConfigDict(extra="forbid")

    set: list[str] = Field(default=[], description="NAME=VALUE, for the file's constants")
    dynamic: list[str] = Field(default=[], description="NAME=LOW..HIGH, for constants that are sizes")
    dtype: str | None = None
    eval: bool = False
    device: str | None = None
    precision: shared.PrecisionName = shared.PrecisionName.DEFAULT
    domain: list[str] = []
    start_from: str | None = Field(default=None, description="The user's own kernel, as --from takes it")
    budget: str = Field(default=budget.DEFAULT, description="For the compiler's own search")


class Tools:
    def __init__(self, sandbox: bool) -> None:
        self.sandbox, self.thread, self.numbers = sandbox, ThreadPoolExecutor(1), itertools.count(1)
        self.jobs: dict[int, Future[Answer]] = {}
        self.doing = ""
        self.stack = contextlib.ExitStack()
        self.open: tuple[Any, Desk] | None = None  # the last problem's workers stay warm

    def _desk(self, problem: str, options: Options) -> Desk:
        settings = shared.settings(options.device, options.dtype, options.eval, options.precision, options.domain)
        own = OwnKernel.read(options.start_from, settings.device) if options.start_from else None
        given = None if problem == options.start_from else problem
        task = optimize.problem_or_kernel(given, own, options.set, settings, options.dynamic)
        key = task, task.content_key(), options.budget, own
        if self.open is None or self.open[0] != key:
            self.open = None
            self.stack.close()
            progress = functools.partial(setattr, self, "doing")
            self.open = key, self.stack.enter_context(desk_for(task, options.budget, progress, self.sandbox, own))
        return self.open[1]

    def _start(self, problem: str, options: Options | None, seconds: float, work: Callable[[Desk], Answer]) -> Answer:
        number = next(self.numbers)
        self.jobs[number] = self.thread.submit(lambda: work(self._desk(problem, options or Options())))
        return self.job(number, seconds)

    def job(self, number: int, seconds: Wait = 20) -> Answer:
        """Wait for a job. Returns its result once it is done."""
        if (future := self.jobs.get(number)) is None:
            raise ToolError(f"There is no job {number}.")
        if not wait([future], seconds).done:
            return {"job": number, "status": "running", "doing": self.doing if future.running() else "waiting its turn"}
        try:
            return {"job": number, "status": "done", **future.result()}
        except BurnishError as error:
            raise ToolError(str(error)) from error

    def profile(self, problem: str, options: Options | None = None, seconds: Wait = 20) -> Answer:
        """Run the compiler on a problem file, and list the regions of its result by how much they could gain."""
        return self._start(problem, options, seconds, Desk.profile)

    def fetch(
        self, problem: str, region: str, attempt: int | None = None, options: Options | None = None, seconds: Wait = 20
    ) -> Answer:
        """A region's task, its reference and its best kernel, or that attempt's. The region "whole" is the model."""

        def work(desk: Desk) -> Answer:
            return {"files": desk.fetch(desk.targets([region])[0], _ENDING, attempt)}

        return self._start(problem, options, seconds, work)

    def submit(
        self,
        problem: str,
        source: Annotated[str, Field(max_length=LARGEST, description="Python that defines ModelNew, or CUDA C++")],
        idea: str = "",
        launch: Annotated[str | None, Field(description="For CUDA C++, its launch description in TOML")] = None,
        region: Annotated[str | None, Field(description="Needed if the source's first line names none")] = None,
        author: str = "a coding agent",
        tune_seconds: Annotated[float, Field(ge=0, description="For tuning its knobs")] = 0,
        options: Options | None = None,
        seconds: Wait = 20,
    ) -> Answer:
        """Have a kernel judged in a sandbox, and timed against the compiler's best."""
        draft = (
            Draft(files={"kernel.cu": source, "kernel.toml": launch}, main="kernel.cu") if launch else Draft.of(source)
        )

        def work(desk: Desk) -> Answer:
            return {"attempts": desk.submit(desk.target_of(draft, region), draft, author, idea, tune_seconds)}

        return self._start(problem, options, seconds, work)

    def history(
        self, problem: str, region: str | None = None, options: Options | None = None, seconds: Wait = 20
    ) -> Answer:
        """What has been tried, and how it did."""
        return self._start(problem, options, seconds, lambda desk: desk.history([region] if region else None))

    def lessons(self) -> Answer:
        """What paid on earlier problems."""
        return {"lessons": [dict(lesson) for lesson in Lessons(Store()).all()]}

    def export(self, problem: str, folder: str, options: Options | None = None, seconds: Wait = 20) -> Answer:
        """Check and race the whole model with the best kernels, and write it to a new folder as a package."""

        def work(desk: Desk) -> Answer:
            writer.replaceable_files(Path(folder))
            result, task = desk.export(), desk.problem
            writer.write(Path(folder), task.settings, task, result, report := markdown(result))
            sequel = result.sequel and result.sequel.model_dump(mode="json")
            return {
                "package": str(Path(folder).absolute()),
                "speedup": result.speedup,
                "sequel": sequel,
                "report": report,
            }

        return self._start(problem, options, seconds, work)


def serve(sandbox: bool) -> None:
    server, tools = MCPServer("burnish", instructions=_INSTRUCTIONS, version=__version__), Tools(sandbox)
    for tool in (tools.profile, tools.fetch, tools.submit, tools.history, tools.lessons, tools.export, tools.job):
        server.add_tool(tool)
    try:
        server.run()
    finally:
        tools.thread.shutdown(cancel_futures=True)
        tools.stack.close()
