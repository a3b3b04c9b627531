"""What a model or an agent is told. It sees code, shapes, times and verdicts, and is given no tensors."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from burnish.agent import notes
from burnish.keys import redacted
from burnish.problem.draft import Draft, difference
from burnish.problem.screening import MODULES
from burnish.search.attempts import Attempt, Lineage
from burnish.search.campaign import Campaign
from burnish.search.result import COMPILER
from burnish.search.strategies import Step
from burnish.search.targets import Target

RELATIVES, LISTED, DIFF_LINES = 3, 12, 60

_RULES = f"""\
- The kernel is held against an fp64 oracle on many hidden inputs and weights, NaN and infinity among them. \
Its error may be about twice the reference's own, so lower precision fails.
- Weights are copied into it by name, and they change between trials. Anything derived from them belongs \
in a method `prepare(self)`, which is called after each copy and is not timed.
- Return new tensors on every call, and change only the inputs that the reference changes. Cache no results, \
start no threads, and do not wait for the device.
- Import only {", ".join(MODULES)}. Use no files, no `getattr`, and no global settings.
- Make tile sizes named constants, and list values for the tuner to try, as in `KNOBS = {{"BLOCK": [64, 128, 256]}}`."""
_ON_A_GPU = "Write Triton, with PyTorch's library calls where those are better, or write CUDA C++."
_ON_A_CPU = "There is no GPU. Write PyTorch: Triton and CUDA cannot be timed here."
_CUDA = """\
CUDA C++ is compiled by NVRTC, with no host code and no PyTorch headers. It comes as kernel.cu, with kernel.toml \
to say how to launch it. Strings there are Python expressions over the inputs, the weights and the file's constants \
(such as `constexpr int TILE = 64;`, which the tuner will vary), with `torch` and `cdiv`:

```toml
returns = ["out"]
[buffers]
out = "torch.empty_like(x)"
[[launch]]
kernel = "scale"
grid = ["cdiv(x.numel(), 256)"]
block = [256]
shared_bytes = 0
arguments = ["x", "out", "x.numel()"]
```"""
_LABELS = """\
Diagnosis: what limits this kernel, in one line, from the figures above.
Idea: the one change that you make, in one line that would help on another problem too."""
_CODE = """\
Then give either the whole file in a fenced block, or edits, each of whose SEARCH text occurs exactly once:

<<<<<<< SEARCH
the lines as they are
=======
the lines as they should be
>>>>>>> REPLACE"""


def shown(lineage: Lineage, step: Step) -> Draft:
    """The code that a step starts from. A reply that had none leaves its parent's."""
    return next(own.draft for own in (step.parent, *lineage.ancestors(step.parent), lineage.start) if own.draft)


def for_model(campaign: Campaign, target: Target, step: Step, brief: bool = False) -> str:
    """With `brief`, for a model whose context is short."""
    files = shown(campaign.lineage(target), step).files
    code = "\n\n".join(f"{name}:\n\n{_fence(text, PurePath(name).suffix)}" for name, text in files.items())
    sections = _sections(campaign, target, step, brief, _fence(target.reference, ".py"), code)
    return _joined(sections | {"Your reply": f"Begin with these lines:\n\n{_labels(step)}\n\n{_CODE}"})


def for_agent(campaign: Campaign, target: Target, step: Step, ending: str) -> str:
    """The code is in files beside it."""
    code = f"It is in {' and '.join(shown(campaign.lineage(target), step).files)}."
    return _joined(
        _sections(campaign, target, step, False, "It is in problem.py.", code) | {"When you are done": ending}
    )


def workspace_ending(step: Step) -> str:
    return (
        "Leave your kernel in this folder, under the same names, and exit. Burnish then judges it; nothing that you "
        "report counts. `burnish check problem.py FILE` tries a kernel on random values. In NOTES.md, write these "
        f"lines:\n\n{_labels(step)}"
    )


def _labels(step: Step) -> str:
    lines = [_LABELS]
    lines += ["Next: another idea, to try after this one. Give up to three such lines."] * step.wants_ideas
    lines += ["Guidance: a better version of the guidance above, for whoever comes next."] * bool(step.guidance)
    return "\n".join(lines)


def _joined(sections: dict[str, str]) -> str:
    return redacted("\n\n".join(f"# {title}\n\n{text}" for title, text in sections.items() if text)) + "\n"


def _fence(text: str, suffix: str) -> str:
    marks = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    language = {".py": "python", ".toml": "toml", ".diff": "diff"}.get(suffix, "cuda")
    return f"{marks}{language}\n{text.rstrip()}\n{marks}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us"


def _sections(campaign: Campaign, target: Target, step: Step, brief: bool, reference: str, code: str) -> dict[str, str]:
    lineage, on_gpu = campaign.lineage(target), campaign.workshop.card is not None
    kinds, bottleneck = campaign.facts(target)
    draft = shown(lineage, step)
    language = "Keep it in its files and its language." if target.is_users else _ON_A_GPU if on_gpu else _ON_A_CPU
    task = f"Make a kernel faster. It must compute what the reference's `Model` does. {language}"
    task += f" It defines `{draft.entry}`." * (not draft.is_cuda)
    sections = {"Task": task, "Rules": _RULES + f"\n\n{_CUDA}" * (on_gpu and not brief and not target.is_users)}
    sections |= {"Device": _device(campaign), "Reference": reference, "The kernel to change": code}
    sections["Profile"] = _profile(target, lineage, step.parent, bottleneck)
    if not brief:
        sections["Other attempts"] = _relatives(target, lineage, step.parent, draft)
        sections["Notes from Burnish's own kernels"] = _bullets(notes.relevant(kinds, bottleneck, on_gpu))
        sections["Lessons from earlier searches"] = _bullets(
            lesson.technique
            + (f" (gained {lesson.gain:.2f}x on {lesson.device or 'some device'})" if lesson.gain else "")
            for lesson in campaign.lessons.relevant(kinds, bottleneck, on_gpu)
        )
    return sections | {"This step": _instruction(step)}


def _device(campaign: Campaign) -> str:
    workshop, ceilings = campaign.workshop, campaign.checker.ceilings(campaign.site.problem)
    machine, card = workshop.machine, workshop.card
    lines = [f"{machine.device}, with PyTorch {machine.torch}" + f" and Triton {machine.triton}" * bool(card) + "."]
    if card:
        lines.append(
            f"Compute capability {card.capability[0]}.{card.capability[1]}, {card.processors} multiprocessors, "
            f"{card.shared_bytes // 1024} KiB of shared memory for a block, and {'TMA' if card.has_tma else 'no TMA'}."
        )
    lines.append(
        f"Measured: {ceilings.bytes_per_second / 1e9:,.0f} GB/s; products at {ceilings.half_flops / 1e12:.3g} TFLOP/s "
        f"in 16 bits and {ceilings.float_flops / 1e12:.3g} in {'TF32' if card else 'fp32'}."
    )
    return " ".join([*lines, "Calls are timed from a cold cache."])


def _profile(target: Target, lineage: Lineage, parent: Attempt, bottleneck: str) -> str:
    lines = [f"The compiler's best takes {_micro(target.seconds)}. Speeds below are relative to it."]
    if target.work and target.floor:
        flops = target.work.half_flops + target.work.float_flops
        lines.append(
            f"The floor is {_micro(target.floor)}, for {target.work.nbytes / 1e6:.3g} MB and {flops / 1e9:.3g} GFLOP "
            f"of products, so the likely bottleneck is {bottleneck}. The floor knows no algebra or masks."
        )
    if target.graph and target.graph.sizes:
        ranges = ", ".join(f"{own.low} <= {own.name} <= {own.high}" for own in target.graph.sizes)
        lines.append(f"It must work wherever {ranges}.")
    elif not target.is_users:
        lines.append("It need only work for the reference's shapes and strides.")
    lines.append(f"The kernel to change {standing(target, parent)}")
    for kernel in parent.finding.kernels[:6] if parent.finding else ():
        shape = f", {kernel.blocks} blocks of {kernel.threads} threads" * bool(kernel.threads)
        lines.append(f"{kernel.name[:70]}: {_micro(kernel.seconds)}{shape}. {kernel.diagnosis}".rstrip())
    return _bullets(lines)


def standing(target: Target, attempt: Attempt) -> str:
    """What the judge said, as the rest of a sentence."""
    if (finding := attempt.finding) is None:
        return "has not been judged."
    if not finding.accepted:
        where = f"with {list(target.shapes)[len(attempt.findings) - 1]}, " if len(attempt.findings) > 1 else ""
        remedies = [note for note in finding.notes if "CONSTRAINTS" not in note]
        return " ".join([f"did not pass ({finding.outcome}): {where}{finding.reason.rstrip('.')}.", *remedies])
    if attempt.author == COMPILER:
        return "is the compiler's best."
    if not attempt.speedups:
        return "is right, but could not be timed."
    if len(attempt.speedups) == 1:
        return f"is right, and runs at {attempt.score:.2f}x."
    each = (f"{speedup:.2f}x with {name}" for name, speedup in zip(target.shapes, attempt.speedups))
    return f"is right, and runs at {', '.join(each)}."


def _relatives(target: Target, lineage: Lineage, parent: Attempt, draft: Draft) -> str:
    """What has been tried; and, as differences from this kernel, the fastest others and the slowest."""
    tried = [own for own in lineage if own.findings and own.kind in ("change", "repair") and own is not parent]
    lines = [
        f"{own.idea.rstrip('.') or f'Attempt {own.id}'}: it {standing(target, own)[:300]}" for own in tried[-LISTED:]
    ]
    others = [own for own in lineage.ranked if own is not parent and own.score and own.draft != draft]
    parts = [_bullets(lines)] * bool(lines)
    for own in others if len(others) <= RELATIVES else [*others[: RELATIVES - 1], others[-1]]:
        changes = difference(draft, own.draft or draft).splitlines()
        text = "\n".join(changes[:DIFF_LINES] + ["(and more)"] * (len(changes) > DIFF_LINES))
        parts.append(f"Attempt {own.id} {standing(target, own)} It differs so:\n\n{_fence(text, '.diff')}")
    return "\n\n".join(parts)


def _instruction(step: Step) -> str:
    if step.kind == "repair":
        what = "Repair the kernel from the verdict in the profile."
        what += f" Keep to its idea: {step.idea}" * bool(step.idea)
    elif step.idea:
        what = f"Implement this idea: {step.idea}"
    else:
        what = "Diagnose what limits the kernel, choose one idea that has not been tried, and implement it."
    return " ".join(filter(None, [what, step.hint])) + f"\n\nGuidance: {step.guidance}" * bool(step.guidance)
