"""From a task in words to a problem file. None of the file is run here: the user reads it first."""

import ast
import functools
import time

from burnish.agent.client import Client
from burnish.errors import BurnishError
from burnish.problem.candidate import digest
from burnish.problem.draft import Draft
from burnish.problem.fences import fenced
from burnish.problem.screening import objections
from burnish.search.variation import Finished
from burnish.store.journal import Journal
from burnish.store.store import Store

TRIES = 3
_PROMPT = """\
Write a PyTorch file that states the task below, as plainly as you can. It will be the reference for faster kernels.

- Sizes are constants at the top. Where the task gives none, choose typical ones.
- It defines `class Model(torch.nn.Module)`, with any weights as parameters.
- It defines `get_inputs()`, which returns a list of random example inputs on the CPU, and `get_init_inputs()`, \
which returns a list of the constructor's arguments.
- It imports only torch and math, and touches no files.

Reply with the file in one fenced block.

# Task

{task}
"""


def problem_for(task: str, client: Client, seconds: float) -> str:
    record = functools.partial(Journal(Store()).save_exchange, digest("words", task))
    deadline, prompt = time.monotonic() + seconds, _PROMPT.format(task=task)
    flaw = text = ""
    for _ in range(TRIES):
        again = f"\n# Your last file\n\n```python\n{text}```\n\nIt could not be used, because {flaw}.\n" * bool(flaw)
        try:
            reply = client.ask(prompt + again, deadline, record)
        except Finished as reason:
            raise BurnishError(f"No problem file was written, because {reason}.") from None
        text = max((code for suffix, code in fenced(reply) if suffix == ".py"), key=len, default="")
        if not (flaw := _flaw(text)):
            return f"# Model-written, from a task in words.\n\n{text}"
    raise BurnishError(f"{client.name} wrote no usable problem file in {TRIES} tries. In the last, {flaw}.")


def _flaw(text: str) -> str:
    if not text:
        return "there is no fenced block of Python"
    if not all(letter.isprintable() or letter in "\n\t" for letter in text):
        return "it has characters that a terminal would hide"
    try:
        defined = {getattr(statement, "name", None) for statement in ast.parse(text).body}
    except (SyntaxError, RecursionError) as error:
        return f"it has a syntax error: {error}"
    if missing := sorted({"Model", "get_inputs"} - defined):
        return f"it defines no {' and no '.join(missing)}"
    found = sorted(objections(Draft.of(text)) - {"uses .manual_seed"})
    return f"it {' and '.join(found)}" if found else ""
