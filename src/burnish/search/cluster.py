"""Stations on a Ray cluster: an actor for each GPU, which holds a whole `LocalStation`."""

import contextlib
import importlib.util
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from burnish.device import cards
from burnish.errors import BurnishError, describe
from burnish.judge.foreign.finding import Finding
from burnish.problem.python_file import FileProblem, stage
from burnish.problem.submission import Submission, read_submission
from burnish.search.checking import Rules
from burnish.search.planning import Progress
from burnish.search.result import Machine
from burnish.search.station import Found, LocalStation, Search, StationAbsent, StationLost
from burnish.search.workshop import source_digest

STARTING_SECONDS = 120.0
"""How long an actor may wait for a card, and then take to start."""
MAX_SEATS = 64


class _Host:
    """The actor. Bad input comes back as a value, or Ray would wrap it in a traceback."""

    def open(self, kind: str, target: str | None) -> tuple[Machine, int, str]:
        import ray

        node = ray.get_runtime_context().get_node_id()
        gpus = next(own["Resources"].get("GPU", 1) for own in ray.nodes() if own["NodeID"] == node)
        cores = cards.cores() if kind == "cpu" else max(int(cards.cores() // gpus), 1)
        self.station = LocalStation(cards.choose_device(kind), cores, target)
        return self.station.machine, self.station.seats, source_digest()

    def answer(self) -> None:
        """That it is still there."""

    def call(self, method: str, problem: FileProblem, files: dict[str, bytes], *args: Any) -> Any:
        """The problem is read where it lies if this machine has it too, and otherwise from `files`."""
        try:
            folder = problem.path.parent
            if not all((folder / name).is_file() and (folder / name).read_bytes() == files[name] for name in files):
                problem = replace(problem, path=stage(files, self.station.workshop.store.home) / problem.path.name)
            return getattr(self.station, method)(problem, *args)
        except BurnishError as error:
            return error


def _quiet(text: str) -> None:
    pass


class RemoteStation:
    def __init__(
        self, kind: str, target: str | None, node: str | None, wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """One on the CPU keeps to its `node`. One on a GPU goes wherever a card is free."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.arguments = kind, target, node
        placement = NodeAffinitySchedulingStrategy(node, soft=False) if node else "DEFAULT"
        options = {"num_cpus": 0, "num_gpus": int(kind != "cpu"), "scheduling_strategy": placement}
        host: Any = ray.remote(_Host)
        self.actor = host.options(**options, max_concurrency=MAX_SEATS).remote()
        opening, deadline = self.actor.open.remote(kind, target), time.monotonic() + STARTING_SECONDS
        while wanted() and time.monotonic() < deadline and not ray.wait([opening], timeout=0.2)[0]:
            pass
        try:
            self.machine, seats, source = ray.get(opening, timeout=0.2)
        except ray.exceptions.RayError as error:
            self.close()
            raise StationLost(_cause(error)) from error
        self.seats = min(seats, MAX_SEATS)
        if source != source_digest():
            self.close()
            raise StationLost("its Burnish is not the same code as this one")

    def _call(self, method: str, problem: FileProblem, *args: Any) -> Any:
        import ray

        problem = replace(problem, path=problem.path.resolve())
        files = read_submission(problem.path).files if problem.path.suffix == ".py" else {}
        files = files | {problem.path.name: problem.path.read_bytes()}
        try:
            ray.get(self.actor.answer.remote())
        except ray.exceptions.RayError as error:
            raise StationAbsent(_cause(error)) from error
        try:
            answer = ray.get(self.actor.call.remote(method, problem, files, *args))
        except ray.exceptions.RayTaskError as error:
            raise BurnishError(f"{problem.name} failed on its worker: {_cause(error)}") from error
        except ray.exceptions.RayError as error:
            raise StationLost(_cause(error)) from error
        if isinstance(answer, BurnishError):
            raise answer
        return answer

    def optimize(self, problem: FileProblem, search: Search, progress: Progress) -> Found:
        progress(f"on {self.machine.device}")
        return self._call("optimize", problem, search, _quiet)

    def check(self, problem: FileProblem, submission: Submission, rules: Rules) -> Finding:
        return self._call("check", problem, submission, rules)

    def successor(self, wanted: Callable[[], bool]) -> "RemoteStation | None":
        self.close()
        with contextlib.suppress(StationLost):
            return RemoteStation(*self.arguments, wanted)
        return None

    def close(self) -> None:
        import ray

        ray.kill(self.actor)


def _cause(error: Exception) -> str:
    return describe(getattr(error, "cause", None) or error, 200)


def stations(address: str, kind: str, target: str | None) -> list[RemoteStation]:
    """Those that could be started. On the CPU a node has one, since two would disturb each other's timings."""
    if importlib.util.find_spec("ray") is None:
        raise BurnishError("--ray needs Ray. In the clone, run: pip install '.[ray]'")
    if address.strip() in ("", "local"):
        raise BurnishError("--ray takes the address of a running cluster. For this machine's GPUs, use --device all.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        if not ray.is_initialized():
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise BurnishError(f"Cannot join a Ray cluster at {address}: {describe(error)}") from error
    nodes = [node for node in ray.nodes() if node["Alive"]]
    places: list[str | None] = [node["NodeID"] for node in nodes if node["Resources"].get("CPU")]
    if kind != "cpu":
        places = [None] * int(sum(node["Resources"].get("GPU", 0) for node in nodes))
    if not places:
        raise BurnishError(f"The cluster at {address} has no {'CPU' if kind == 'cpu' else 'GPU'}s.")
    with ThreadPoolExecutor(len(places)) as threads:
        starting = [threads.submit(RemoteStation, kind, target, node) for node in places]
    if not (started := [future.result() for future in starting if not future.exception()]):
        raise BurnishError(f"No worker could be started at {address}: {starting[0].exception()}")
    return started
