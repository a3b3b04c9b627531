"""Problems to prompt with, and the sandboxed judge to score the replies."""

import ast
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from burnish.errors import BurnishError
from burnish.judge.foreign.finding import Finding
from burnish.problem.fences import python_in
from burnish.problem.formats import solutions
from burnish.problem.problem import Settings
from burnish.problem.python_file import FileProblem
from burnish.report.tables import duration
from burnish.rl.reward import Reward
from burnish.search import suite
from burnish.search.checking import Rules
from burnish.search.fleet import Fleet, kind_of
from burnish.search.station import Station

Messages = list[dict[str, str]]
Reply = str | Messages
"""Text, or a conversation that ends with it."""

PROMPT = """\
Write a faster version of this PyTorch model, with Triton or CUDA kernels of your own.

```python
{source}
```

Reply with one Python file in a fenced block. It defines `ModelNew`, which is built and called as `Model` is, has the \
same parameters, and is as accurate."""


class Environment:
    def __init__(
        self,
        *paths: str | Path,
        device: str | None = None,
        ray: str | None = None,
        reward: Callable[[Finding], float] | None = None,
        prompt: str = PROMPT,
        overrides: Mapping[str, Any] | None = None,
        evaluate: bool = False,
        **rules: Any,
    ) -> None:
        """`paths` are as for `burnish bench`, and `rules` are options of `burnish.check`."""
        self.score, self.prompt = reward or Reward(), prompt
        self.rules = replace(Rules(require_kernel=True, held_out=False, timeout=120), **rules)
        settings = Settings(device=kind_of(device, ray), eval=evaluate)
        if ray is None:
            self.rules.validate(settings.device)
        constants = {name: str(value) for name, value in (overrides or {}).items()}
        self.problems: dict[str, FileProblem] = {}
        for entry in suite.entries([*map(Path, paths)], constants, [settings]):
            if entry.fault or entry.problem.name in self.problems:
                raise BurnishError(
                    entry.fault or f"Two problems are named {entry.problem.name}. Give a folder above both."
                )
            self.problems[entry.problem.name] = entry.problem
        self.fleet, self.lock = Fleet.of(device, ray), threading.Lock()

    def _problem(self, name: str) -> FileProblem:
        if name not in self.problems:
            raise BurnishError(f"There is no problem named {name!r}. Their names are the keys of `problems`.")
        return self.problems[name]

    def messages(self, problem: str) -> Messages:
        source = ast.unparse(self._problem(problem).parse())
        return [{"role": "user", "content": self.prompt.replace("{source}", source)}]

    def rows(self) -> list[dict[str, Any]]:
        """A data set, with the columns that `reward` takes."""
        return [{"prompt": self.messages(name), "problem": name} for name in self.problems]

    def judge(self, replies: Sequence[Reply], problems: Sequence[str]) -> list[Finding]:
        """On all the cards at once. Equal replies to one problem are judged once."""
        pairs = zip(replies, problems, strict=True)
        jobs = [(self._problem(name).name, python_in(_text(reply))) for reply, name in pairs]
        distinct = sorted(set(jobs))  # a worker keeps its last problem loaded
        with self.lock:
            findings = dict(zip(distinct, self.fleet.map(self._check, distinct, _unjudged)))
        return [findings[job] for job in jobs]

    def _check(self, station: Station, job: tuple[str, str]) -> Finding:
        problem, code = self.problems[job[0]], job[1]
        try:
            return station.check(problem, solutions.of_text("reply", code, problem), self.rules)
        except BurnishError as error:
            return _unjudged(station, job, str(error))

    def reward(self, completions: Sequence[Reply], problem: Sequence[str], **unused: Any) -> list[float]:
        """A reward function as TRL calls one."""
        return [*map(self.score, self.judge(completions, problem))]

    def reset(self, problem: str, turns: int = 4) -> "Episode":
        if turns < 1:
            raise BurnishError("An episode has at least one turn.")
        return Episode(self, problem, turns, self.messages(problem))

    def step(self, episodes: Sequence["Episode"], replies: Sequence[Reply]) -> list["Step"]:
        """One turn of each episode, judged side by side."""
        if any(episode.done for episode in episodes):
            raise BurnishError("That episode is over. Start another with reset().")
        findings = self.judge(replies, [episode.problem for episode in episodes])
        for episode, reply, finding in zip(episodes, replies, findings):
            done = len(episode.steps) + 1 == episode.turns
            episode.steps.append(step := Step(_feedback(finding), self.score(finding), done, finding))
            episode.messages.append({"role": "assistant", "content": _text(reply)})
            episode.messages += [{"role": "user", "content": step.feedback}] * (not done)
        return [episode.steps[-1] for episode in episodes]

    def close(self) -> None:
        self.fleet.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass(frozen=True)
class Step:
    feedback: str
    reward: float
    done: bool
    verdict: Finding


@dataclass
class Episode:
    """A conversation about one problem. `messages` is always the next prompt."""

    environment: Environment
    problem: str
    turns: int
    messages: Messages
    steps: list[Step] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return len(self.steps) >= self.turns

    def step(self, reply: Reply) -> Step:
        return self.environment.step([self], [reply])[0]

    def returns(self, discount: float = 0.4) -> list[float]:
        """Each turn's reward, with those that it led to."""
        rewards = [step.reward for step in self.steps]
        return [sum(own * discount**later for later, own in enumerate(rewards[turn:])) for turn in range(len(rewards))]


def _text(reply: Reply) -> str:
    return reply if isinstance(reply, str) else reply[-1]["content"]


def _unjudged(station: Station, job: tuple[str, str], reason: str) -> Finding:
    warnings.warn(f"A reply to {job[0]} could not be judged, and earns nothing: {reason}", stacklevel=1)
    return Finding(outcome="unverifiable", reason=reason)


def _feedback(finding: Finding) -> str:
    if not finding.accepted:
        return " ".join([f"Not accepted ({finding.outcome}): {finding.reason.rstrip('.')}.", *finding.notes, "Fix it."])
    lines = ["It is correct."]
    if finding.timing and finding.speedup:
        speed = f"{finding.speedup:.2f}x the speed of {finding.best_baseline}"
        lines.append(f"It takes {duration(finding.timing.seconds)}, which is {speed}.")
    lines += [f"The floor is {duration(finding.floor)}."] * bool(finding.floor)
    lines += [f"Your own kernels take {finding.custom_share or 0:.0%} of its GPU time."] * bool(finding.kernels)
    lines += [
        f"{kernel.name[:80]}: {kernel.diagnosis}" for kernel in finding.kernels if kernel.custom and kernel.diagnosis
    ]
    return " ".join([*lines, *finding.notes, "Make it faster."])
