"""The two variation steps: a request to a model, and a run of a coding agent."""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from burnish import keys
from burnish.agent import prompts, replies
from burnish.agent.client import Client, TooLong
from burnish.errors import BurnishError
from burnish.judge.foreign.protocol import printable
from burnish.problem.draft import LARGEST, Draft
from burnish.search.attempts import Attempt
from burnish.search.campaign import Campaign
from burnish.search.strategies import Step
from burnish.search.targets import Target
from burnish.search.variation import Finished, Job
from burnish.store.journal import Exchange

IDLE_RUNS = 3
"""An agent that changes nothing so often in a row is not working."""


def _attempt(author: str, step: Step, words: str, draft: Draft | None, flaw: str = "") -> Attempt:
    remarks = replies.remarks_in(words)
    remarks["idea"] = step.idea or remarks["idea"]
    return Attempt(
        kind=step.kind, author=author, parent=step.parent.id, draft=draft, flaw=flaw, guidance=step.guidance, **remarks
    )


class ModelWriter:
    overlaps = True

    def __init__(self, client: Client, parallel: int) -> None:
        self.client, self.parallel = client, parallel
        self.brief = False  # once a prompt has been too long

    def job(self, campaign: Campaign, target: Target, step: Step) -> Job:
        full, brief = (prompts.for_model(campaign, target, step, short) for short in (False, True))
        shown = prompts.shown(campaign.lineage(target), step)
        record = functools.partial(campaign.journal.save_exchange, target.task)

        def write(deadline: float) -> Attempt:
            try:
                reply = self.client.ask(brief if self.brief else full, deadline, record)
            except TooLong:
                self.brief = True
                reply = self.client.ask(brief, deadline, record)
            try:
                return _attempt(self.client.name, step, reply, replies.draft_in(reply, shown, target.is_users))
            except replies.Unusable as flaw:
                return _attempt(self.client.name, step, reply, None, str(flaw))

        return write

    def status(self) -> str:
        return str(self.client.meter) + ", waiting for the server" * bool(self.client.trouble)

    def close(self) -> None:
        self.client.closed.set()


class AgentWriter:
    """It may use the device itself, so nothing is timed while it runs."""

    parallel, overlaps = 1, False

    def __init__(self, command: str) -> None:
        try:
            self.words = shlex.split(command)
        except ValueError as error:
            raise BurnishError(f"--agent is not a command: {error}.") from error
        if not self.words or not (program := shutil.which(self.words[0])):
            raise BurnishError(f"--agent: there is no program {(self.words or [''])[0]!r}.")
        self.name, self.words[0] = Path(self.words[0]).name, os.path.abspath(program)
        self.runs = self.idle = 0
        self.process: subprocess.Popen[bytes] | None = None

    def job(self, campaign: Campaign, target: Target, step: Step) -> Job:
        task = prompts.for_agent(campaign, target, step, prompts.workspace_ending(step))
        shown = prompts.shown(campaign.lineage(target), step)

        def write(deadline: float) -> Attempt:
            with tempfile.TemporaryDirectory(prefix="burnish-agent-", ignore_cleanup_errors=True) as name:
                (folder := Path(name, "workspace")).mkdir()
                (folder / "problem.py").write_text(target.reference, "utf-8")
                (folder / "TASK.md").write_text(task, "utf-8")
                shown.write(folder)
                status, output = self._run(folder, deadline)
                notes, draft = _text(folder / "NOTES.md") or "", _left_in(folder, shown, target.is_users)
            campaign.journal.save_exchange(target.task, Exchange(author=self.name, prompt=task, reply=output + notes))
            self.idle = (self.idle + 1) * (draft == shown)
            if draft == shown and (status or self.idle >= IDLE_RUNS):
                last = printable(output.strip().rpartition("\n")[2][:300])
                how = "ran out of time" if time.monotonic() >= deadline else f"exited with status {status}"
                raise Finished(f"{self.name} changed nothing, and {how}" + f": {last}" * bool(last))
            return _attempt(
                self.name, step, f"{notes}\n{output}", draft, "its files are gone, or are not plain text" * (not draft)
            )

        return write

    def _run(self, folder: Path, deadline: float) -> tuple[int, str]:
        """It has the user's environment, for its own keys, but a store of its own."""
        environment = {name: value for name, value in os.environ.items() if name != keys.FOR_ANY_URL}
        environment |= {"BURNISH_HOME": str(folder.parent / "home"), "PWD": str(folder)}
        with (folder / "TASK.md").open("rb") as task, tempfile.TemporaryFile() as log:
            try:
                self.process = process = subprocess.Popen(
                    self.words, cwd=folder, env=environment, stdin=task, stdout=log, stderr=log, start_new_session=True
                )
            except OSError as error:
                raise BurnishError(f"--agent: cannot run {self.name}: {error.strerror}.") from error
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            self.close()
            self.runs += 1
            log.seek(max(0, log.seek(0, os.SEEK_END) - LARGEST))
            return process.wait(), keys.redacted(log.read().decode(errors="replace"))

    def status(self) -> str:
        return f"{self.runs} runs of {self.name}"

    def close(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def _text(path: Path) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= LARGEST:
            return keys.redacted(path.read_text("utf-8-sig"))
    return None


def _left_in(folder: Path, shown: Draft, keeps_form: bool) -> Draft | None:
    forms = [shown]
    if not keeps_form:  # a kernel in the other language takes its place
        cuda = Draft(files={"kernel.cu": "", "kernel.toml": ""}, main="kernel.cu")
        forms.insert(0, Draft.of("") if shown.is_cuda else cuda)
    for form in forms:
        files = {name: text for name in form.files if (text := _text(folder / name)) is not None}
        if files.keys() == form.files.keys():
            return form.changed(files)
    return None
