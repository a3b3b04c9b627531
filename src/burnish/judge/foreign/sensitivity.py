"""What the reference's output depends on. A constant one makes any speed-up meaningless."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from burnish.judge import accuracy, draws
from burnish.judge.case import Draw
from burnish.judge.foreign.strict import StrictCase, Unfit

_MOST_INPUTS = 12
_PROBES = (draws.SIGNED, draws.TRIALS[2], draws.TRIALS[4])  # signed, shifted and large


@dataclass(frozen=True)
class Sensitivity:
    constant: bool  # whatever the inputs and weights
    remarks: tuple[str, ...]


def examine(case: StrictCase) -> Sensitivity:
    free = [place for place, name in enumerate(case.input_names) if case.domains[name] != "fixed"]
    if not free:
        return Sensitivity(False, ("No input can be varied, so a result kept from an earlier call would pass.",))
    try:
        example, base = case.draw(draws.EXAMPLE), case.draw(draws.SIGNED)
        if not _moves(case, base, free):
            if not _differ(example, base) and not _differ(example, case.draw(_PROBES[-1])):
                return Sensitivity(True, ("The problem's output is constant.",))
            return Sensitivity(
                False, ("The problem's output ignores every input: only weights or chance can change it.",)
            )
        remarks = [
            f"The problem's output ignores the input {case.input_names[place]}."
            for place in (free[:_MOST_INPUTS] if len(free) > 1 else ())
            if case.domains[case.input_names[place]] != "discrete" or _is_unread(case, place)
            if not _moves(case, base, [place])
        ]
        if case.tensors and not _moves(case, example, free):
            remarks.append("With the weights as shipped the problem's output is constant. With others it is not.")
    except Unfit:
        return Sensitivity(False, ())
    return Sensitivity(False, tuple(remarks))


def _is_unread(case: StrictCase, place: int) -> bool:
    """Reordering a mask of ones changes nothing, so for such inputs only the graph can tell."""
    return case.graph is not None and case.input_names[place] not in case.graph.readers()


def _moves(case: StrictCase, base: Draw, places: list[int]) -> bool:
    for trial in _PROBES:
        torch.manual_seed(case.seeds())
        others = case.inputs_for(trial)
        inputs = [others[place] if place in places else tensor for place, tensor in enumerate(base.inputs)]
        if _differ(base, case.completed(dataclasses.replace(base, trial=trial, inputs=inputs, reference={}, exact=[]))):
            return True
    return False


def _differ(first: Draw, second: Draw) -> bool:
    """By more than rounding, which is all that the output of a constant problem shows in its own precision."""

    def best(draw: Draw, label: str) -> Any:
        return draw.exact[0][label] if draw.exact else draw.reference[label]

    for label, rounded in first.reference.items():
        ours, theirs = best(first, label), best(second, label)
        if not isinstance(ours, torch.Tensor):
            if ours != theirs:
                return True
        elif ours.layout != torch.strided or ours.shape != theirs.shape:
            return True
        elif not (ours.is_floating_point() or ours.is_complex()):
            if not torch.equal(ours, theirs):
                return True
        elif accuracy.compare(theirs, rounded, [ours]).excess > 1:
            return True
    return False
