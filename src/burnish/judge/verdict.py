"""What the judge says of a candidate."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Outcome = Literal["accepted", "wrong", "unverifiable", "failed", "crashed", "timed out", "pruned", "refused", "slower"]


class Timing(BaseModel):
    """Median seconds for one call from a cold cache."""

    model_config = ConfigDict(frozen=True)

    plain: float | None = None
    in_graph: float | None = None  # replayed from a CUDA graph
    peak_bytes: int | None = None  # GPU memory at the peak of one call, beyond what was in use before it

    @property
    def seconds(self) -> float:
        return min(time for time in (self.plain, self.in_graph) if time is not None)


class Verdict(BaseModel):
    model_config = ConfigDict(frozen=True)

    outcome: Outcome
    reason: str = ""
    error: float | None = None  # relative L2 distance from the oracle, on the example inputs
    reference_error: float | None = None  # the same for the original model
    basis: str = ""  # what stood for the truth
    trials: tuple[str, ...] = ()  # those that it passed, and that zeros would not have
    timing: Timing | None = None
    trial: str | None = None  # the one that it failed
    output: str | None = None  # the result that was wrong there
    index: tuple[int, ...] | None = None  # an element of it that shows the fault

    @property
    def accepted(self) -> bool:
        return self.outcome == "accepted"
