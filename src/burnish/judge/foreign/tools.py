"""Running Nsight Compute and compute-sanitizer, and reading what they print."""

import contextlib
import csv
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import BurnishError
from burnish.judge.foreign import sandbox
from burnish.judge.foreign.protocol import KernelFacts, Quarters, printable
from burnish.keys import keyless_environment
from burnish.problem.problem import Problem
from burnish.problem.submission import Submission

SANITIZERS = ("memcheck", "racecheck", "synccheck")
STALLS = ("long_scoreboard", "short_scoreboard", "barrier", "math_pipe_throttle", "mio_throttle", "lg_throttle")
COUNTERS = {
    "nanoseconds": "gpu__time_duration.sum",
    "memory": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "l2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "compute": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor_cores": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "load_efficiency": "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "shared_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "local_stores": "smsp__inst_executed_op_local_st.sum",
    "registers": "launch__registers_per_thread",
    "threads": "launch__block_size",
    "blocks": "launch__grid_size",
} | {f"stall_{name}": f"smsp__average_warps_issue_stalled_{name}_per_issue_active.ratio" for name in STALLS}
_MOST_LAUNCHES = 60


class ToolFailure(Exception):
    """The tool ran, but has nothing to say of the kernels."""


@dataclass(frozen=True)
class Job:
    problem: Problem
    submission: Submission | None
    quarters: Quarters | None
    input_names: list[str]
    seconds: float


def find(tool: str) -> str:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if found := shutil.which(tool, path=os.pathsep.join(folders)):
        return found
    raise BurnishError(f"{tool} is not on the PATH. It comes with the CUDA toolkit.")


def _run(command: Sequence[str], job: Job, variables: dict[str, str]) -> tuple[int, str, str]:
    """The exit status, the tool's log, and the last line that the program printed."""
    with tempfile.TemporaryDirectory() as folder:
        order, log, printed = (Path(folder, name) for name in ("job", "log", "printed"))
        order.write_bytes(pickle.dumps((job.problem, job.submission, job.quarters, job.input_names)))
        start = f"import sys, runpy; sys.path.append({str(Path(__file__).parents[3])!r}); "
        start += "runpy.run_module('burnish.judge.foreign.solo', run_name='__main__')"
        with printed.open("wb") as output:
            process = subprocess.Popen(
                [*command, "--log-file", log, sys.executable, "-P", "-c", start, order],
                env=(sandbox.clean_environment() if job.submission else keyless_environment())
                | {"HOME": folder}
                | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = process.wait(job.seconds)
        except subprocess.TimeoutExpired as error:
            raise ToolFailure(f"it was still running after {job.seconds:g} s") from error
        finally:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        last = (printed.read_text(errors="replace").strip().splitlines() or [""])[-1]
        return status, log.read_text(errors="replace") if log.exists() else "", printable(last)


def sanitize(tool: str, job: Job) -> str | None:
    """The first error that one of compute-sanitizer's tools finds. Every tensor gets an allocation of its own."""
    command = [find("compute-sanitizer"), "--tool", tool, "--print-limit", "1", "--show-backtrace", "device"]
    status, log, last = _run([*command, "--report-api-errors", "no"], job, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    if found := first_error(log):
        return found.replace(f"{job.quarters.sources}/", "") if job.quarters else found
    if status or "SUMMARY" not in log or "not supported" in log:
        raise ToolFailure(last or printable(log[-300:]))
    return None


def first_error(log: str) -> str | None:
    lines = [line.removeprefix("=========").strip() for line in log.splitlines()]
    for place, line in enumerate(lines):
        if line.startswith(("Invalid ", "Error: Race", "Barrier error", "Out-of-range", "Misaligned")):
            following = [*lines[place : place + 5], ""]
            return printable(" ".join(following[: following.index("")]))
    return None


def counters(job: Job) -> list[KernelFacts]:
    """Each kernel of one call, slowest first."""
    command = [find("ncu"), "--csv", "--page", "raw", "--print-units", "base", "--profile-from-start", "off"]
    command += ["--clock-control", "none", "--launch-count", str(_MOST_LAUNCHES)]
    _, log, last = _run([*command, "--metrics", ",".join(COUNTERS.values())], job, {})
    if kernels := read_counters(log):
        return kernels
    errors = [line.removeprefix("==ERROR==").strip() for line in log.splitlines() if line.startswith("==ERROR==")]
    raise ToolFailure(printable(errors[0]) if errors else last or "it saw no kernel")


def read_counters(log: str) -> list[KernelFacts]:
    """A kernel that ran several times keeps the counters of its longest launch."""
    launches = []
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        values = {}
        for name, metric in COUNTERS.items():
            with contextlib.suppress(KeyError, ValueError):
                values[name] = float(row[metric].replace(",", ""))
        if "nanoseconds" in values:
            launches.append((row["Kernel Name"], values))
    found: dict[str, KernelFacts] = {}
    for name, values in sorted(launches, key=lambda launch: -launch[1]["nanoseconds"]):
        seconds = values.pop("nanoseconds") / 1e9
        if name in found:
            found[name].seconds += seconds
            found[name].launches += 1
        else:
            shape = {key: int(values.pop(key)) for key in ("registers", "threads", "blocks") if key in values}
            found[name] = KernelFacts.model_validate({"name": name, "seconds": seconds, "counters": values} | shape)
    return sorted(found.values(), key=lambda kernel: -kernel.seconds)
