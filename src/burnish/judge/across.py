"""The calls on which a plan is tried across the range of its sizes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from burnish.graph.graph import Graph
from burnish.judge import domains, draws
from burnish.judge.case import Case, Runner
from burnish.judge.verdict import Verdict
from burnish.problem.sizes import PREFIX, Range
from burnish.problem.tensors import tiled

PADDINGS = ("right", "left", "no")


@dataclass(frozen=True)
class Call:
    name: str
    graph: Graph  # at its sizes
    inputs: Callable[[], list[torch.Tensor]]  # made when needed, for the sake of memory


def check(
    verdict: Verdict,
    example: Case,
    runner: Runner,
    calls: Iterable[Call],
    reordered: bool = False,
    trials: Sequence[draws.Trial] = (draws.EXAMPLE, draws.SIGNED),
) -> Verdict:
    """The `verdict` on the example, with these calls among its trials; or why one of them fails."""
    for call in calls if verdict.accepted else ():
        case = Case(call.graph, example.reference, example.tensors, example.state, call.inputs(), example.domains)
        case.give_way = example.give_way
        if (found := case.check(runner, trials, reordered)).outcome == "wrong":
            return found.model_copy(update={"reason": f"with {call.name}, {found.reason}"})
        verdict = verdict.model_copy(update={"trials": (*verdict.trials, *[call.name] * bool(found.trials))})
    return verdict


def calls(graph: Graph, case: Case, others: Sequence[list[torch.Tensor]]) -> Iterator[Call]:
    """The user's `others`; and the example resized, with each kind of padding in turn if it has masks."""
    example, known = case.inputs, case.domains
    for number, inputs in enumerate(others, 2):
        values = {name: inputs[place].shape[dim] for name, (place, dim) in graph.size_places.items()}
        yield Call(f"example {number}", graph.at(values), functools.partial(_copies, inputs))
    if not graph.sizes:
        return
    masks = {name for name, tensor in zip(graph.inputs, example) if known[name] == "discrete" and _is_mask(tensor)}
    named: dict[str, tuple[dict[str, int], str]] = {}  # a short range has some points twice
    for values, padding in zip(_points(graph.sizes), itertools.cycle(PADDINGS)):
        parts = [f"{name.removeprefix(PREFIX)}={value}" for name, value in values.items()]
        named.setdefault(" ".join(parts + [f"and {padding} padding"] * bool(masks)), (values, padding))
    for name, (values, padding) in named.items():
        fixed = graph.at(values)
        yield Call(name, fixed, functools.partial(_resized, fixed, example, dict.fromkeys(masks, padding)))


def _points(ranges: Sequence[Range]) -> list[dict[str, int]]:
    """Whole blocks, one element more, and a last block partly filled; then the corners."""

    def whole(own: Range) -> int:
        return 2 ** ((own.high - 1).bit_length() - 1)

    choices: list[Callable[[Range], int]] = [whole, lambda own: whole(own) + 1, lambda own: own.high // 3 | 1]
    choices += [lambda own: own.high, lambda own: own.low]
    choices += [lambda own, one=one: own.high if own is one else own.low for one in ranges[: 4 * (len(ranges) > 1)]]
    return [{own.name: min(max(choice(own), own.low), own.high) for own in ranges} for choice in choices]


def _copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(draws.duplicate, tensors))


def _is_mask(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and bool(tensor.any() & ((tensor == 0) | (tensor == 1)).all())


def _resized(graph: Graph, example: Sequence[torch.Tensor], paddings: Mapping[str, str]) -> list[torch.Tensor]:
    limits, inputs = domains.index_limits(graph), []
    for name, tensor in zip(graph.inputs, example):
        meta = graph.metas[name]
        values = _mask(meta.shape, paddings[name]) if name in paddings else tiled(tensor, meta.shape)
        if name in limits:  # they may index something that has shrunk
            values = values.fmod(limits[name])
        inputs.append(meta.empty(tensor.device).copy_(values))
    return inputs


def _mask(shape: Sequence[int], padding: str) -> torch.Tensor:
    rows, length = shape
    kept = torch.randint(1, length + 1, (rows, 1), generator=torch.Generator().manual_seed(0), device="cpu")
    mask = torch.arange(length, device="cpu") < (length if padding == "no" else kept)
    return mask.flip(-1) if padding == "left" else mask
