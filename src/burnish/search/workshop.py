"""What searches on one machine share: the store, the workers, and the facts about the device."""

import functools
import importlib.metadata
import threading
from pathlib import Path
from typing import Self

import torch

import burnish
from burnish.device import cards
from burnish.device.ceilings import Ceilings
from burnish.errors import BurnishError
from burnish.judge.builders import Builders
from burnish.judge.judge import Judge
from burnish.judge.workers import Nursery
from burnish.problem.candidate import digest
from burnish.problem.problem import Problem
from burnish.search.costs import Experience
from burnish.search.result import Machine
from burnish.store.store import Store


@functools.cache
def source_digest() -> str:
    return digest([path.read_bytes() for path in sorted(Path(burnish.__file__).parent.rglob("*.py"))])


class Workshop:
    def __init__(
        self, device: str, target: str | None = None, started: Nursery | None = None, cores: int | None = None
    ) -> None:
        """`started` is a compiling nursery that has had a head start. `cores` are for compiling; by default, all."""
        self._started, self._cores = started, cores
        if target and device != "cpu":
            raise BurnishError("--target checks kernels in Triton's interpreter, so it needs --device cpu.")
        self.device, self.timed = device, target is None
        self.card = cards.target_card(target) if target else cards.card_of(device)
        self.generates = bool(target) or cards.can_generate_for(self.card)
        self.store = Store()
        self.machine = Machine(
            device=self.card.name if self.card and self.timed else cards.cpu_name(),
            target=self.card.name if self.card and target else None,
            burnish=burnish.__version__,
            torch=str(torch.__version__),
            triton=importlib.metadata.version("triton") if cards.has_triton() else None,
        )
        self._ceilings: Ceilings | None = None
        self._lock = threading.Lock()
        self._nurseries: list[Nursery] = []
        self.builders: Builders | None = None

    @property
    def identity(self) -> str:
        """What verdicts are valid for. Any change to Burnish's own code is a new one."""
        return digest(self.machine, source_digest())

    @functools.cached_property
    def experience(self) -> Experience:
        assert self.card is not None
        return Experience(self.store, self.card)

    def judge(self, problem: Problem) -> Judge:
        """Workers start only now, so a result from the store needs none."""
        with self._lock:
            if not self._nurseries:
                self._nurseries.append(self._started or Nursery("compiles" if self.generates else "runs"))
                if self.card and self.generates:
                    self.builders = Builders(self._nurseries[0], self.card, self.timed, self._cores)
                if not self.timed:
                    self._nurseries.append(Nursery("interprets"))
        return Judge(problem, self.card, self._nurseries[-1], self.store.home)

    def ceilings(self, judge: Judge) -> Ceilings:
        """A CPU may be busy with other work, so it is measured in every run, and its best figures are kept."""
        if self._ceilings is None:
            key = f"ceilings of {self.machine.device}"
            found = [Ceilings.model_validate_json(known)] if (known := self.store.fact(key)) else []
            if not found or self.device == "cpu":
                found.append(judge.ceilings())
            self._ceilings = Ceilings(
                **{name: max(getattr(one, name) for one in found) for name in Ceilings.model_fields}
            )
            self.store.save_fact(key, self._ceilings.model_dump_json())
        return self._ceilings

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self.builders:
            self.builders.close()
        for nursery in self._nurseries:
            nursery.close()
