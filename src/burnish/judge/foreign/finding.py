"""A verdict on foreign code, with what was measured beside it."""

from pydantic import Field, computed_field

from burnish.judge.foreign.protocol import Fitting, KernelFacts
from burnish.judge.verdict import Timing, Verdict
from burnish.problem.submission import Constraints


class Finding(Verdict):
    candidate: str = ""
    baselines: dict[str, Timing] = Field(default_factory=dict)  # timed in turns with the candidate
    floor: float | None = None  # seconds
    megahertz: tuple[int, int] | None = None  # the GPU's lowest and highest clock during the timing
    kernels: list[KernelFacts] = Field(default_factory=list)
    held_out: tuple[str, ...] = ()  # the other sizes and strides that it passed
    constraints: Constraints = Constraints()
    notes: tuple[str, ...] = ()
    seed: int = 0  # which reproduces every draw
    sandboxed: bool = True
    seconds: float = 0.0  # that the check took
    fitting: Fitting = Field(default=Fitting(), exclude=True)  # by its own account

    @property
    def best_baseline(self) -> str | None:
        return min(self.baselines, key=lambda name: self.baselines[name].seconds, default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float | None:
        """Over the fastest baseline."""
        best = self.best_baseline
        return self.baselines[best].seconds / self.timing.seconds if best and self.timing else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sol_score(self) -> float | None:
        best = self.best_baseline
        if not (best and self.timing) or self.floor is None:
            return None
        return sol_score(self.timing.seconds, self.baselines[best].seconds, self.floor)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def custom_share(self) -> float | None:
        """Of its GPU time, the part in kernels of its own."""
        total = sum(kernel.seconds for kernel in self.kernels)
        return sum(kernel.seconds for kernel in self.kernels if kernel.custom) / total if total else None

    def __bool__(self) -> bool:
        return self.accepted


def sol_score(seconds: float, baseline: float, floor: float) -> float:
    """SOL-ExecBench's score: 0.5 at the baseline, and 1 at the floor. Here a time under the floor also scores 1."""
    if seconds <= floor or baseline <= floor:
        return float(seconds <= floor)
    return 1 / (1 + (seconds - floor) / (baseline - floor))
