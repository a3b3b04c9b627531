"""What the examiner and a cell say to each other. Requests are pickled; replies are JSON, and are not trusted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from burnish.problem.problem import Settings
from burnish.problem.submission import Submission
from burnish.problem.tensors import Meta

LONGEST_REPLY = 2**20


def printable(text: str) -> str:
    """A candidate's words, made fit for a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text[:2000])


Text = Annotated[str, AfterValidator(printable)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Mode = Literal["guarded", "bare", "plain", "capture", "replay"]
"""A call with poisoned allocations; one without; a timed one; capturing a CUDA graph; a timed replay of that."""


@dataclass(frozen=True)
class Quarters:
    """A cell's folders."""

    sources: Path  # read only
    scratch: Path  # removed afterwards
    cache: Path  # compiled kernels, kept for this candidate alone
    sandboxed: bool


@dataclass(frozen=True)
class Brief:
    """What a candidate is told of the problem."""

    submission: Submission
    settings: Settings
    call: bytes  # pickled: the example's arguments, with empty tensors
    init: bytes | None  # pickled: the arguments for a class, or the model for a package
    input_names: list[str]
    tensors: dict[str, Meta]  # weights and state by key
    state: list[str]
    training: dict[str, bool]  # by the path of each module


class KernelFacts(BaseModel):
    """One kernel's part in a call."""

    name: Text
    seconds: Amount
    launches: int = 1
    custom: bool = False  # launched by something other than a PyTorch operator
    registers: int | None = None  # per thread
    spilled_bytes: int | None = None
    shared_bytes: int | None = None
    threads: int | None = None  # per block
    blocks: int | None = None
    counters: dict[Text, float] = {}  # from Nsight Compute
    diagnosis: Text = ""


class Fitting(BaseModel):
    """What a candidate turned out to be, and where it takes each of the reference's weights and buffers."""

    kind: Literal["class", "module", "function"] = "function"
    paths: dict[Text, Text] = {}  # by key; a function's parameters have none


class Reply(BaseModel):
    fault: Literal["failed", "wrong", "refused"] | None = None
    text: Text = ""
    outputs: list[Text] = []  # the kind of each tensor, and the `repr` of anything else
    unmatched: list[Text] = []  # weights that the candidate has no place for
    fitting: Fitting = Fitting()
    seconds: Amount = 0.0
    interpreted: int = 0  # Triton launches that ran in the interpreter
    kernels: list[KernelFacts] = []
