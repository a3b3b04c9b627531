"""A candidate's last trials: on sizes and strides that the problem does not show."""

import copy
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from burnish.graph.capture import NotCapturable, capture
from burnish.graph.graph import Graph
from burnish.judge import draws
from burnish.judge.case import Wrong
from burnish.judge.court import Court
from burnish.judge.foreign import shapes, strict
from burnish.judge.foreign.remote import Stopped
from burnish.judge.foreign.strict import Rejected, StrictCase
from burnish.problem.problem import Instance
from burnish.problem.submission import Constraints

_free_axes: weakref.WeakKeyDictionary[Court, list[shapes.Axis]] = weakref.WeakKeyDictionary()


@dataclass
class HeldOut:
    """`sizes` and `strides` yield a description of each form that the candidate passes, and raise if it fails one."""

    court: Court
    constraints: Constraints
    names: list[str]  # of the inputs
    case_for: Callable[[Instance, Graph | None], StrictCase]
    attempt: Callable[[StrictCase, Sequence[draws.Trial], str], object]
    notes: list[str]

    def _variant(self, inputs: list[torch.Tensor], same_graph: bool = False) -> StrictCase | None:
        """The problem on other inputs, if the reference takes them with the same weights."""
        instance, graph = copy.copy(self.court.instance), self.court.whole.graph
        instance.args, instance.kwargs = instance.arguments(inputs)
        try:
            if graph is not None and not same_graph:
                captured = capture(instance)
                graph, constants = captured.graph, self.court.constants
                alike = captured.constants.keys() == constants.keys() and all(
                    torch.equal(value, constants[key]) for key, value in captured.constants.items()
                )
                if not alike or not set(graph.weights.values()) <= self.court.tensors.keys():
                    return None
            case = self.case_for(instance, graph)
            case.draw(draws.EXAMPLE)
        except (NotCapturable, RuntimeError, ValueError, IndexError, AssertionError, Wrong):
            return None
        return case

    def _axes(self) -> list[shapes.Axis]:
        """Those that the reference lets vary."""
        whole = self.court.whole
        if self.court not in _free_axes:
            axes = _free_axes[self.court] = []
            for ways in shapes.groupings(whole.inputs, [whole.domains[name] for name in whole.input_names]):
                if self._runs(ways[0]):
                    axes.append(ways[0])
                else:
                    axes += filter(self._runs, ways[1:])
        return _free_axes[self.court]

    def _runs(self, axis: shapes.Axis) -> bool:
        whole = self.court.whole
        state = {key: draws.duplicate(whole.tensors[key]) for key in whole.state}
        for size in (axis.size + 1, 2 * axis.size):
            try:
                whole.reference(state)([*map(draws.duplicate, shapes.resized(whole.inputs, {axis: size}))])
                return True
            except Exception:
                continue
        return False

    def sizes(self, rng: random.Random) -> Iterator[str]:
        whole, sizes, names = self.court.whole, self.constraints.sizes, self.names
        if sizes == "fixed":
            return
        ranges = shapes.declared(sizes, names, whole.inputs) if isinstance(sizes, dict) else None
        # Indices that were valid may not be once a table shrinks, and a bad one would spoil the CUDA context.
        indices = [name for name, t in zip(whole.input_names, whole.inputs) if t.dtype in (torch.int32, torch.int64)]
        shrink = not indices and not any(not t.is_floating_point() and t.dim() for t in whole.tensors.values())
        elements = max((tensor.numel() for tensor in whole.inputs), default=0)
        choices = {}
        for axis in self._axes():
            allowed = next((ranges[place] for place in axis.places if place in ranges), None) if ranges else None
            if ranges is None or allowed:
                choices[axis] = shapes.sizes_for(axis, allowed, elements, shrink, rng)
        plans = [dict(zip(choices, column)) for column in dict.fromkeys(zip(*choices.values()))]
        if ranges and len(choices) > 1:  # every axis at its largest at once might not fit
            plans[-1:] = [{axis: options[-1]} for axis, options in choices.items()]
        tried = False
        for plan in plans:
            case = self._variant(shapes.resized(whole.inputs, plan))
            if case is None:  # then at least those axes that the reference takes alone at this size
                plan = {axis: size for axis, size in plan.items() if len(plan) > 1 and self._takes({axis: size})}
                case = self._variant(shapes.resized(whole.inputs, plan)) if plan else None
            if case is None:
                continue
            tried = True
            where = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in zip(names, case.inputs))
            try:
                self.attempt(case, [draws.SIGNED, strict.NEGATIVE], f"held-out sizes: {where}")
                yield where
            except (Rejected, Wrong, Stopped) as failure:
                if ranges is None and _declines(failure):
                    self.notes.append(f"It declines other sizes, so only the example's are verified: {failure}.")
                    return
                if ranges is None:
                    self.notes.append(
                        'If it is meant for the example\'s sizes only, declare CONSTRAINTS = {"sizes": "fixed"}.'
                    )
                raise
        if not tried:
            self.notes.append("No other sizes were tried, because the reference takes none with the same weights.")

    def _takes(self, plan: dict[shapes.Axis, int]) -> bool:
        return self._variant(shapes.resized(self.court.whole.inputs, plan)) is not None

    def strides(self) -> Iterator[str]:
        """Only a candidate that claims any strides is rejected here: the problem's own inputs have the example's."""
        inputs = self.court.whole.inputs
        if self.constraints.strides == "example" or not any(tensor.dim() for tensor in inputs):
            return
        if (case := self._variant([*map(shapes.strided, inputs)], same_graph=True)) is None:
            return
        notes = list(self.notes)
        try:
            self.attempt(case, [draws.SIGNED], "held-out strides")
            yield "other strides"
        except (Rejected, Wrong, Stopped):
            if self.constraints.strides == "any":
                raise
            self.notes[:] = [*notes, "It needs inputs with the example's strides, and fails on others."]


def _declines(failure: Exception) -> bool:
    """Whether it refused the sizes cleanly, as an assertion does, and did not fault on them."""
    return isinstance(failure, Stopped) and failure.outcome == "failed" and "CUDA" not in str(failure)
