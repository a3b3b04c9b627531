"""Checking foreign candidates: the workers, the cells and their folders, kept warm from one check to the next."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from burnish.device import cards
from burnish.device.ceilings import Ceilings
from burnish.device.lock import exclusive
from burnish.errors import BurnishError
from burnish.graph.floor import work_of
from burnish.judge import baselines, diagnosis
from burnish.judge.foreign import cell, examiner, sandbox, tools
from burnish.judge.foreign.finding import Finding
from burnish.judge.foreign.protocol import Quarters, printable
from burnish.judge.foreign.remote import Limits
from burnish.judge.judge import LOADING_SECONDS, Judge
from burnish.judge.workers import Nursery, WorkerFailure, last_words
from burnish.keys import keyless_environment
from burnish.problem.problem import Problem
from burnish.problem.submission import Submission
from burnish.search.optimize import BASELINE_SECONDS
from burnish.search.workshop import Workshop

Against = Literal["none", "eager", "compile", "all"]
BASELINES: dict[str, tuple[str, ...]] = {
    "none": (),
    "eager": (baselines.EAGER,),
    "compile": baselines.CANDIDATES,
    "all": baselines.ALL,
}
RACE_SECONDS = 0.5
KEPT_CACHES = 200
THRESHOLDS = (0.0, 1.0, 2.0)
_STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
"""Left to itself, glibc goes by a process's past, so the same call may pay for new pages on one side of a race only."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What a check asks, beyond the problem's own settings."""

    against: Against = "compile"  # the baselines; "none" leaves out the timing
    train: bool = False
    held_out: bool = True  # a search should leave this off until its last check
    fixed_sizes: bool = False  # as if the candidate had declared it
    finite: bool = False  # likewise
    require_kernel: bool = False
    sanitize: bool = False
    sandbox: bool = True
    timeout: float = 300.0  # seconds of the candidate's own time
    memory: float | None = None  # GiB; by default, half of the machine's
    seed: int | None = None  # by default, a new secret for each check

    def validate(self, device: str) -> None:
        if self.against not in BASELINES:
            raise BurnishError(f"Unknown baselines {self.against!r}. Choose from: {', '.join(BASELINES)}.")
        if not self.timeout > 0 or not (self.memory is None or self.memory > 0):
            raise BurnishError("The limits on time and memory must be above zero.")
        if self.sandbox and (obstacle := sandbox.obstacle()):
            raise BurnishError(
                f"Candidates run in a sandbox, and this system has none: {obstacle}. If you have read the code and "
                "trust it, pass --no-sandbox (in Python, sandbox=False)."
            )
        if self.sanitize:
            if device == "cpu":
                raise BurnishError("--sanitize needs a GPU.")
            tools.find("compute-sanitizer")


class Checker:
    """Checks candidates one after another, for any problems on one device."""

    def __init__(self, device: str, progress: Callable[[str], None] = lambda text: None, kept: int = 1) -> None:
        """The workers of the last `kept` problems stay loaded."""
        self.device, self.progress, self.kept = device, progress, kept
        self.workshop = Workshop(device)
        self.home = self.workshop.store.home
        interprets = device == "cpu" and cards.has_triton()
        allocator = _STEADY_MALLOC if device == "cpu" else {}
        self.workers = Nursery("interprets" if interprets else "compiles", keyless_environment() | allocator)
        shared = {"TRITON_CACHE_DIR": str(self.home / "driver"), "HOME": str(Path.home()), **allocator}
        self.cells = Nursery("interprets" if interprets else "launches", sandbox.clean_environment() | shared)
        self._judges: dict[Judge, dict[str, str]] = {}  # the latest last; each with why a baseline cannot be had

    def judge(self, problem: Problem) -> Judge:
        if (judge := next((own for own in self._judges if own.problem == problem), None)) is None:
            judge = Judge(problem, self.workshop.card, self.workers, self.home)
            self.progress("loading and capturing")
        self._judges[judge] = self._judges.pop(judge, {})
        for oldest in list(self._judges)[: -self.kept]:
            oldest.close()
            del self._judges[oldest]
        return judge

    def ceilings(self, problem: Problem) -> Ceilings:
        return self.workshop.ceilings(self.judge(problem))

    def rivals(self, problem: Problem, against: Against) -> tuple[tuple[str, ...], list[str]]:
        """The baselines that compile, and a note for each that does not."""
        judge, names = self.judge(problem), BASELINES[against]
        names += (baselines.FP8,) * (bool(names) and problem.settings.precision == "fp8")
        unavailable = self._judges[judge]
        for name in names:
            if name in baselines.INDUCTOR_OPTIONS and name not in unavailable:
                self.progress(f"compiling the baseline {name}")
                if failure := judge.compile_baseline(name, BASELINE_SECONDS):
                    unavailable[name] = f"The baseline {name} {failure.outcome}: {failure.reason}."
        notes = [unavailable[name] for name in names if name in unavailable]
        return tuple(name for name in names if name not in unavailable), notes

    def check_all(self, problem: Problem, submissions: Sequence[Submission], rules: Rules) -> list[Finding]:
        """The fastest of several has partly won by luck, so its figures come from a check of its own."""
        findings = [self.check(problem, submission, rules) for submission in submissions]
        confirmed: set[int] = set()
        while len(timed := [place for place, finding in enumerate(findings) if finding.speedup]) > 1:
            if (best := max(timed, key=lambda place: findings[place].speedup or 0)) in confirmed:
                break
            again = dataclasses.replace(rules, sanitize=False, seed=None if rules.seed is None else rules.seed + 1)
            second = self.check(problem, submissions[best], again)
            notes = (*second.notes, "It led, so it was checked and timed again; these are the second figures.")
            findings[best] = second.model_copy(update={"notes": notes})
            confirmed.add(best)
        return findings

    def check(
        self, problem: Problem, submission: Submission, rules: Rules, beside: Mapping[str, examiner.Rival] | None = None
    ) -> Finding:
        """Those `beside` it are timed like further baselines."""
        rules.validate(self.device)
        start, submission = time.monotonic(), _assuming(submission, rules)
        if submission.form == "cuda" and self.device == "cpu":
            raise BurnishError(f"{submission.name} is CUDA C++, which needs a GPU to run.")
        judge = self.judge(problem)
        graph = judge.survey().graph
        interpreted = self.device == "cpu" and any(b"triton" in source for source in submission.files.values())
        rivals, notes = self.rivals(problem, "eager" if interpreted and rules.against != "none" else rules.against)
        memory = rules.memory * 2**30 if rules.memory else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
        terms = examiner.Terms(
            seed=secrets.randbits(52) if rules.seed is None else rules.seed,
            limits=Limits(rules.timeout, int(memory)),
            baselines=rivals,
            rivals=beside or {},
            race_seconds=RACE_SECONDS,
            floor=work_of(graph).floor(self.ceilings(problem)) if graph and (rivals or beside) else None,
            train=rules.train,
            held_out=rules.held_out,
            require_kernel=rules.require_kernel,
        )
        self.progress(f"checking {submission.name}")
        with self.quarters(submission, rules) as quarters:
            finding = self._in_cell(judge, submission, terms, quarters)
            if finding.accepted and rules.sanitize:
                finding = self._sanitized(finding, self.job(problem, submission, quarters, rules))
            if finding.outcome not in ("accepted", "wrong"):  # a build that was cut short leaves its lock behind
                shutil.rmtree(quarters.cache, ignore_errors=True)
        diagnosis.annotate(finding.kernels, self.workshop.card)
        facts = {"candidate": submission.name, "constraints": submission.constraints, "seed": terms.seed}
        facts |= {"sandboxed": rules.sandbox, "seconds": time.monotonic() - start, "notes": (*finding.notes, *notes)}
        return finding.model_copy(update=facts)

    def _in_cell(self, judge: Judge, submission: Submission, terms: examiner.Terms, quarters: Quarters) -> Finding:
        with contextlib.closing(self.cells.spawn()) as prisoner:
            prisoner.connection.send((cell.serve, (quarters,)))  # and nothing is ever received from it here
            arguments, seconds = (submission, terms, prisoner.pid), terms.limits.seconds + LOADING_SECONDS
            try:
                finding = judge.ask(
                    examiner.examine, *arguments, seconds=seconds, handles=[prisoner.connection.fileno()]
                )
            except WorkerFailure as failure:
                judge.close()
                return Finding(outcome="unverifiable", reason=f"the judge's own worker {failure.outcome}: {failure}")
            if finding.outcome == "crashed":
                return finding.model_copy(update={"reason": f"{finding.reason}: {printable(last_words(prisoner.log))}"})
            return finding

    def job(
        self, problem: Problem, submission: Submission | None, quarters: Quarters | None, rules: Rules
    ) -> tools.Job:
        survey = self.judge(problem).survey()
        names = survey.graph.inputs if survey.graph else survey.interface["inputs"]
        return tools.Job(problem, submission, quarters, list(names), rules.timeout)

    def _sanitized(self, finding: Finding, job: tools.Job) -> Finding:
        for tool in tools.SANITIZERS:
            self.progress(f"running compute-sanitizer's {tool}")
            try:
                with exclusive(self.judge(job.problem).lock):
                    error = tools.sanitize(tool, job)
            except tools.ToolFailure as failure:
                return Finding(outcome="unverifiable", reason=f"compute-sanitizer's {tool} failed: {failure}")
            if error:
                return Finding(outcome="wrong", reason=f"compute-sanitizer's {tool} reports: {error}", trial=tool)
        return finding.model_copy(update={"trials": (*finding.trials, *tools.SANITIZERS)})

    @contextlib.contextmanager
    def quarters(self, submission: Submission, rules: Rules) -> Iterator[Quarters]:
        """The candidate's files, copied out of their folder, and the two places where it may write."""
        caches = self.home / "caches"
        cache = caches / submission.digest
        cache.mkdir(parents=True, exist_ok=True)
        cache.touch()
        with contextlib.suppress(FileNotFoundError):  # another process may be pruning too
            for stale in sorted(caches.iterdir(), key=lambda path: -path.stat().st_mtime)[KEPT_CACHES:]:
                shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="burnish-", ignore_cleanup_errors=True) as folder:
            sources, scratch = Path(folder, "sources"), Path(folder, "scratch")
            sources.mkdir()
            scratch.mkdir()
            for name, content in submission.files.items():
                (sources / name).parent.mkdir(parents=True, exist_ok=True)
                (sources / name).write_bytes(content)
            yield Quarters(sources, scratch, cache, rules.sandbox)

    def close(self) -> None:
        for judge in self._judges:
            judge.close()
        self.workers.close()
        self.cells.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _assuming(submission: Submission, rules: Rules) -> Submission:
    assumed = ({"sizes": "fixed"} if rules.fixed_sizes else {}) | ({"finite": True} if rules.finite else {})
    return dataclasses.replace(submission, constraints=submission.constraints.model_copy(update=assumed))


def fast_p(findings: Sequence[Finding]) -> dict[str, float]:
    """The share that is right and more than p times as fast as the best baseline, which no outlier can skew."""
    return {
        f"{p:g}": sum(found.accepted and (p == 0 or (found.speedup or 0) > p) for found in findings) / len(findings)
        for p in THRESHOLDS
    }
