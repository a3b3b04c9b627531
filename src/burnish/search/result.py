"""What a search found."""

import base64
import io
import time
from typing import Any, Literal

import torch
from pydantic import BaseModel

from burnish.device.ceilings import Ceilings
from burnish.graph.floor import Work
from burnish.judge.verdict import Timing, Verdict
from burnish.problem.candidate import Candidate

OURS = "Burnish"
COMPILER, TUNER, USER = "compiler", "tuner", "user"
"""Authors of candidates. Any other is the name of a model or an agent."""


class Machine(BaseModel):
    device: str  # the card's name, or the CPU's
    target: str | None = None  # the card that untimed kernels were written for
    burnish: str
    torch: str
    triton: str | None


class Trial(BaseModel):
    name: str
    knobs: dict[str, Any]
    verdict: Verdict
    digest: str | None = None  # of its source, which `Store.candidate` returns
    parent: str | None = None  # the digest of the candidate that it was made from
    author: str = COMPILER
    idea: str = ""  # what its author meant to change
    at: float | None = None  # when it was judged, in seconds since 1970

    @classmethod
    def of(cls, candidate: Candidate, verdict: Verdict, parent: str | None = None) -> "Trial":
        """One of the compiler's, judged just now."""
        own = {"name": candidate.name, "knobs": candidate.knobs, "digest": candidate.digest}
        return cls.model_validate(own | {"verdict": verdict, "parent": parent, "at": time.time()})


class RegionResult(BaseModel):
    label: str
    digest: str | None = None  # of its graph
    where: str  # the submodule or line that it first occurs in
    repeats: int
    reference: str | None = None  # a problem file for it; only regions that a model or an agent worked on have one
    work: Work | None = None
    floor: float | None = None
    before: float | None = None  # seconds as PyTorch calls
    after: float | None = None
    chosen: str | None = None  # the name of the candidate that replaced those calls
    trials: list[Trial] = []


class Sequel(BaseModel):
    """What a model, an agent or the tuner made of the compiler's result."""

    authors: list[str] = []  # of the code that the result holds
    gain: float | None = None  # over the compiler's result, in one race; None if that stands
    attempts: int = 0  # earlier runs' too
    accepted: int = 0
    requests: int = 0  # in this run, like the tokens and the cost
    tokens: int = 0
    cost: float | None = None  # dollars; None where the price is unknown
    start: Verdict | None = None  # on the user's own kernel
    patch: str | None = None  # to that kernel
    patch_folder: str = "."  # which its paths are relative to
    patched: dict[str, str] = {}  # its files, as the patch leaves them
    alone: bool = False  # whether the patch is the whole result, since no plan could call that kernel
    patch_gain: float | None = None


class Result(BaseModel):
    problem: str
    machine: Machine
    winner: Literal["plan", "torch.compile", "eager"]
    candidate: Candidate | None = None  # the best plan, even where it lost
    verdict: Verdict | None = None  # on that plan
    interface: dict[str, Any]  # see `runtime.guards.Kernels`
    constants: str | None = None  # see `pack_constants`
    timings: dict[str, Timing] = {}  # of the baselines and of `OURS`, in one race
    failures: dict[str, str] = {}  # baselines that could not be had
    compile_seconds: dict[str, float] = {}  # of the others, without their waits for the card
    work: Work | None = None
    ceilings: Ceilings | None = None
    floor: float | None = None
    generated_share: float | None = None  # of the winner's GPU time
    regions: list[RegionResult] = []
    left_to_pytorch: list[str] = []
    notes: list[str] = []
    seconds: float = 0.0  # to the result, baselines aside
    waited: float = 0.0  # of those, for the card
    budget: float = 0.0
    exhausted: bool = False  # whether the budget cut the search short
    from_store: bool = False
    sequel: Sequel | None = None

    @property
    def best_baseline(self) -> str | None:
        return min(self.timings.keys() - {OURS}, key=lambda name: self.timings[name].seconds, default=None)

    @property
    def speedup(self) -> float | None:
        """Over the fastest baseline that was tried."""
        best = self.best_baseline
        return self.timings[best].seconds / self.timings[OURS].seconds if best and OURS in self.timings else None

    def constants_file(self) -> bytes | None:
        return base64.b64decode(self.constants) if self.constants else None

    def constant_tensors(self) -> dict[str, torch.Tensor]:
        saved = self.constants_file()
        return torch.load(io.BytesIO(saved), weights_only=True) if saved else {}

    def summary(self) -> dict[str, Any]:
        """As JSON, without the source, and with the figures that follow from the rest."""
        fields = self.model_dump(mode="json", exclude={"candidate", "constants", "interface"})
        rewrites = list(self.candidate.rewrites) if self.candidate else []
        return fields | {"rewrites": rewrites, "best_baseline": self.best_baseline, "speedup": self.speedup}


def pack_constants(constants: dict[str, torch.Tensor]) -> str | None:
    if not constants:
        return None
    torch.save(constants, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()
