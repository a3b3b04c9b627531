"""Traces, as SOL-ExecBench and FlashInfer-Bench keep them. The times in them are Burnish's own."""

import datetime
import json
from typing import Any

from burnish.judge import baselines
from burnish.problem.formats.definitions import Tolerance
from burnish.problem.python_file import FileProblem
from burnish.search.agreement import Agreement
from burnish.search.result import OURS, Result


def line(problem: FileProblem, result: Result, agreement: Agreement, solution: str, home: str) -> str:
    assert problem.task is not None
    workload, machine = problem.task.facts.workloads[problem.own_case], result.machine
    passed = _passes(agreement, workload.tolerance or Tolerance(), home)
    ours, reference = (result.timings[name].seconds * 1e3 for name in (OURS, baselines.EAGER))
    performance = {"latency_ms": ours, "reference_latency_ms": reference, "speedup_factor": reference / ours}
    libraries = {"torch": machine.torch, "triton": machine.triton, "burnish": machine.burnish}
    evaluation = {
        "status": "PASSED" if passed else "INCORRECT_NUMERICAL",
        "log": "Checked and timed by Burnish's judge, and not by the benchmark's own evaluator.",
        "timestamp": datetime.datetime.now(datetime.UTC).isoformat(),
        "environment": {"hardware": machine.device, "libs": {name: own for name, own in libraries.items() if own}},
        "correctness": {"max_absolute_error": agreement.absolute, "max_relative_error": agreement.relative},
        "performance": performance if passed else None,
    }
    trace: dict[str, Any] = {"definition": problem.task.name, "workload": workload.model_dump(exclude_unset=True)}
    return json.dumps(trace | {"solution": solution, "evaluation": evaluation}) + "\n"


def _passes(agreement: Agreement, tolerance: Tolerance, home: str) -> bool:
    if home == "flashinfer":
        return agreement.finite and not agreement.negative_infinity and agreement.within_either == 1
    finite = agreement.finite and (tolerance.allow_negative_inf or not agreement.negative_infinity)
    capped = tolerance.max_error_cap is None or agreement.absolute <= tolerance.max_error_cap
    return finite and capped and agreement.within_sum >= tolerance.required_matched_ratio
