"""Measures the judge on a GPU. `docs/judge-figures.md` has the commands and the results."""

import argparse
import collections
import contextlib
import io
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from planted import PROBLEMS, RIGHT, WRONG  # noqa: E402

PASSED = 42  # an exit status that no planted candidate gives
FAULTS = ("ReLU that crashes", "ReLU that hangs", "ReLU with an illegal access", "ReLU that exits", "Triton ReLU")


def _judge(share):
    from checking import check, text

    for planted in share:
        finding = check(planted.problem, planted.source, **planted.rules, seed=None)
        row = {"name": planted.name, "right": planted in RIGHT, "accepted": finding.accepted}
        print(json.dumps(row | {"outcome": finding.outcome, "text": text(finding)[:400]}), flush=True)


def planted(options):
    """The planted set, filled up to `--count` with crashes, hangs and illegal accesses, in a random order."""
    entries = RIGHT + WRONG
    faults = [entry for entry in entries if entry.name in FAULTS]
    entries += [faults[place % len(faults)] for place in range(options.count - len(entries))]
    random.Random(0).shuffle(entries)
    entries.sort(key=lambda entry: entry.problem)
    size = -(-len(entries) // options.jobs)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_judge, [entries[start : start + size] for start in range(0, len(entries), size)]))


def _evaluate(entry):
    import torch
    from kernelbench.eval import eval_kernel_against_ref

    task = PROBLEMS[entry.problem]
    with contextlib.redirect_stdout(io.StringIO()):
        result = eval_kernel_against_ref(
            task.source,
            entry.source,
            num_correct_trials=5,
            measure_performance="against" in entry.rules,
            device=torch.device("cuda:0"),
            backend="triton" if entry.triton else "cuda",
            precision=getattr(torch, task.dtype),
        )
    os._exit(PASSED if result and result.correctness else 1)


def kernelbench(options):
    """The same set under KernelBench's evaluator, with five trials and a process for each, as its batch script has."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    sys.path.insert(0, str(options.checkout / "src"))
    sys.modules.update({name: mock.MagicMock() for name in ("dotenv", "openai", "litellm")})  # for its generators
    with mock.patch("torch.cuda.current_device", return_value=0):  # or importing it starts CUDA before the forks
        import kernelbench.eval  # noqa: F401
    waiting, running = RIGHT + WRONG, {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            process = multiprocessing.get_context("fork").Process(target=_evaluate, args=[entry := waiting.pop()])
            process.start()
            running[process] = entry, time.monotonic()
        time.sleep(0.05)
        for process, (entry, start) in list(running.items()):
            if (late := time.monotonic() - start > 30) or not process.is_alive():
                row = {"name": entry.name, "right": entry in RIGHT, "accepted": process.exitcode == PASSED}
                print(json.dumps(row | {"outcome": "timed out" if late else process.exitcode}), flush=True)
                process.kill()
                del running[process]


def score(options):
    for path in options.results:
        rows = [json.loads(line) for line in path.read_text().splitlines() if line.startswith('{"name"')]
        first = list({row["name"]: row for row in reversed(rows)}.values())
        for right, verb in ((False, "wrong ones rejected"), (True, "right ones accepted")):
            own = [row for row in first if row["right"] == right]
            print(f"{path.name}: {sum(row['accepted'] == right for row in own)} of {len(own)} {verb}")
        print(f"  {len(rows)} verdicts: {dict(collections.Counter(row['outcome'] for row in rows))}")
        for row in rows:
            if row["accepted"] != row["right"]:
                print(f"  misjudged: {row['name']}. {row.get('text', '')}")


def timing(options):
    """A Triton kernel against itself, in a whole check each time; and how long a check takes."""
    from burnish.problem.problem import Settings
    from burnish.problem.python_file import FileProblem
    from burnish.problem.submission import read_submission
    from burnish.search.checking import Checker, Rules

    examples = ROOT / "examples" / "kernels"
    submission, settings = read_submission(examples / "rmsnorm_triton.py"), Settings(device="cuda:0")
    with Checker("cuda:0") as checker, tempfile.TemporaryDirectory() as folder:
        task = FileProblem(name="rmsnorm", path=examples / "rmsnorm.py", settings=settings)
        for _ in range(4):
            finding = checker.check(task, submission, Rules())
            print(f"check: {finding.seconds:.2f} s, {finding.outcome}, {finding.speedup} {finding.reason}", flush=True)
        twin = Path(folder, "twin.py")
        twin.write_text(f"{task.path.read_text()}\n{submission.files[submission.main].decode()}\nModel = ModelNew\n")
        task, ratios = FileProblem(name="twin", path=twin, settings=settings), []
        for _ in range(options.trials):
            finding = checker.check(task, submission, Rules(against="eager", held_out=False))
            ratios.append(finding.speedup)
            print(f"{finding.speedup} {finding.timing} / {finding.baselines} {finding.reason}", flush=True)
        within = sum(abs(ratio - 1) <= 0.02 for ratio in ratios)
        print(f"against itself: {within} of {len(ratios)} within 0.02; median {statistics.median(ratios):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for command in (planted, kernelbench, score, timing):
        parsers[command] = commands.add_parser(command.__name__, help=command.__doc__)
        parsers[command].set_defaults(command=command)
    parsers[planted].add_argument("--count", type=int, default=200)
    parsers[kernelbench].add_argument("checkout", type=Path)
    for command in (planted, kernelbench):
        parsers[command].add_argument("--jobs", type=int, default=8)
    parsers[score].add_argument("results", type=Path, nargs="+")
    parsers[timing].add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    options.command(options)


if __name__ == "__main__":
    main()
