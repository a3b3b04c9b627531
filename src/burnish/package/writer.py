"""Writing a package without ever destroying a file that Burnish did not write, or that someone has edited since."""

import ast
import hashlib
import json
import os
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.keys import redacted
from burnish.problem.problem import Settings
from burnish.problem.python_file import FileProblem
from burnish.search.result import Result

FORMAT = 1
MANIFEST, PATCH, PATCHED = "manifest.json", "kernel.patch", "patched"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()  # Git may have changed the line endings


def replaceable_files(folder: Path) -> list[str]:
    """The files of an earlier package in `folder`. Raises if a package may not be written there."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BurnishError(f"Cannot write a package to {folder}: {nearest} is not a folder that you can write to.")
    if nearest != folder or not any(folder.iterdir()):
        return []
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, hashes = int(manifest["burnish_package"]), dict(manifest["files"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BurnishError(f"{folder} holds files that Burnish did not write. Choose a new or empty folder.") from error
    if version > FORMAT:
        raise BurnishError(f"{folder} holds a package from a newer Burnish. Choose another folder.")
    present = [name for name in hashes if os.path.lexists(folder / name)]
    for name in present:
        path = folder / name
        ours = (
            path.is_file()
            and path.resolve() == folder.resolve() / name
            and path.resolve().is_relative_to(folder.resolve())
        )
        if not ours or _hash(path.read_bytes()) != hashes[name]:
            raise BurnishError(f"{path} has changed since Burnish wrote it. Move it away, or choose another folder.")
    return [*present, MANIFEST]


def write(folder: Path, settings: Settings, problem: FileProblem | None, result: Result, report: str) -> None:
    files = _contents(problem, result) | {"report.md": report.encode()}
    files[MANIFEST] = json.dumps(_manifest(folder, settings, problem, result, files), indent=1).encode() + b"\n"
    old = replaceable_files(folder)
    for name in files.keys() - old:
        if os.path.lexists(folder / name) or ((folder / name).parent.is_symlink() and "/" in name):
            raise BurnishError(f"{folder / name} is in the way, and Burnish did not write it. Move it away.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:  # a full disk must not leave half a package
            for number, content in enumerate(files.values()):
                Path(staging, str(number)).write_bytes(content)
            for number, name in enumerate(files):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(staging, str(number)).replace(folder / name)
        for name in set(old) - files.keys():
            (folder / name).unlink()
    except OSError as error:
        raise BurnishError(f"Cannot write a package to {folder}: {error.strerror}.") from error


def _contents(problem: FileProblem | None, result: Result) -> dict[str, bytes]:
    templates, runtime = resources.files(__package__) / "templates", resources.files("burnish.runtime")
    files = {name: (templates / f"{name}.txt").read_bytes() for name in ("__init__.py", "test_package.py")}
    files |= {f"_runtime/{file.name}": file.read_bytes() for file in runtime.iterdir() if file.name.endswith(".py")}
    if result.winner == "plan" and result.candidate:
        sources = result.candidate.modules | {"plan": result.candidate.source}
        files |= {f"{name}.py": source.encode() for name, source in sources.items()}
        if constants := result.constants_file():
            files["constants.pt"] = constants
    if result.sequel and result.sequel.patch:
        texts = {PATCH: result.sequel.patch} | {f"{PATCHED}/{n}": text for n, text in result.sequel.patched.items()}
        files |= {name: redacted(text).encode() for name, text in texts.items()}
    if problem:
        files["problem.py"] = redacted(f"{ast.unparse(problem.parse())}\n").encode()
    return files


def _manifest(
    folder: Path, settings: Settings, problem: FileProblem | None, result: Result, files: dict[str, bytes]
) -> dict[str, Any]:
    verdict = result.verdict if result.winner == "plan" else None
    source = problem.path.resolve().parent if problem else None
    return {
        "burnish_package": FORMAT,
        "problem": result.problem,
        "winner": result.winner,
        "machine": result.machine.model_dump(),
        "settings": {
            "dtype": settings.dtype and str(settings.dtype).removeprefix("torch."),
            "eval": settings.eval,
            "precision": settings.precision,
            "folder": source and os.path.relpath(source, folder.resolve()),
        },
        "timed": bool(result.timings),
        "seconds": {name: timing.seconds for name, timing in result.timings.items()},
        "errors": verdict
        and {"ours": verdict.error or 0, "reference": verdict.reference_error or 0, "against": verdict.basis},
        "trials": verdict and verdict.trials,
        "knobs": result.candidate.knobs if verdict and result.candidate else {},
        "interface": result.interface,
        "files": {name: _hash(content) for name, content in files.items()},
    }
