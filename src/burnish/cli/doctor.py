"""`burnish doctor`"""

import importlib.metadata
import platform
import shutil

from burnish import __version__
from burnish.cli import shared
from burnish.errors import BurnishError


def _installed(name: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=name))


def doctor(as_json: shared.Json = False) -> None:
    """Say what this machine can do."""
    import torch

    from burnish import torch_private
    from burnish.device import cards
    from burnish.judge.foreign import sandbox
    from burnish.report.tables import table
    from burnish.store.store import Store

    gpus = [card for number in range(torch.cuda.device_count()) if (card := cards.card_of(f"cuda:{number}"))]
    triton, cpp = cards.has_triton(), torch_private.cpp_compiler()
    try:
        store = str(Store().path)
    except BurnishError as error:
        store = str(error)
    if not gpus:
        missing = "this PyTorch is built without CUDA" if torch.version.cuda is None else "PyTorch sees no GPU"
    elif not any(map(cards.can_generate_for, gpus)):
        missing = "they need an NVIDIA card of compute capability 8.0 or more" if triton else "Triton is not installed"
    else:
        missing = "" if shutil.which("gcc") or shutil.which("clang") else "Triton needs gcc or clang to launch kernels"
    facts = {
        "Burnish": __version__,
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        "Triton": importlib.metadata.version("triton") if triton else "not installed",
        "CPU": f"{cards.cpu_name()}, {platform.system()}",
        "GPUs": ", ".join(f"{card.name} (sm_{card.capability[0]}{card.capability[1]})" for card in gpus) or "none",
        "Store": store,
        "Generate and tune GPU kernels": f"no: {missing}" if missing else "yes",
        "Write untimed kernels with --target": f"yes: {', '.join(cards.TARGETS)}" if triton else "no: it needs Triton",
        "Optimize for the CPU": "yes" if cpp else "yes, but without torch.compile, which needs a C++ compiler",
        "Sandbox for foreign code": f"no: {obstacle}" if (obstacle := sandbox.obstacle()) else "yes",
        "Check .cu files": "yes" if gpus and _installed("cuda-core") else "no: it needs a GPU, and cuda-core",
        "Search with --llm": "yes" if _installed("pydantic-ai-slim") else "no: it needs the llm extra",
        "Serve MCP": "yes" if _installed("mcp") else "no: it needs the mcp extra",
    }
    if as_json:
        shared.show_json(facts)
    else:
        shared.show(table(["", ""], facts.items(), left=2))
