"""Trying a candidate against a reference, inside a worker."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from burnish.graph.execute import bind
from burnish.graph.graph import Graph, Node, Ref
from burnish.judge import accuracy, domains, draws, oracle
from burnish.judge.accuracy import Comparison
from burnish.judge.draws import Trial
from burnish.judge.verdict import Verdict
from burnish.problem.problem import Domain
from burnish.problem.tensors import Meta
from burnish.runtime import trees
from burnish.torch_private import copy_each, is_out_of_memory

Call = Callable[[list[torch.Tensor]], Sequence[Any]]
Runner = Callable[[Mapping[str, torch.Tensor]], Call]
"""Takes weights and state by key, and returns a function from input tensors to flat outputs."""

POOLED_DRAWS = 16
"""The most that are drawn when one cannot decide."""
MAX_KEPT_BYTES = 2**27
"""A draw up to this size is kept for the next candidate."""
MAX_KEPT_EXAMPLE_BYTES = 2**33
"""The same for the example, on which far more candidates are tried."""
MAX_COUNTERS = 4096
MILDEST = 1 / 16


class Wrong(Exception):
    """A result that no rounding explains."""

    def __init__(self, text: str, output: str | None = None, index: Sequence[int] | None = None) -> None:
        super().__init__(text)
        self.output, self.index = output, None if index is None else tuple(index)

    def verdict(self, trial: str) -> Verdict:
        reason = f"on {trial} inputs, {self}"
        return Verdict(outcome="wrong", reason=reason, trial=trial, output=self.output, index=self.index)


@dataclass
class Draw:
    trial: Trial
    seed: int
    tensors: dict[str, torch.Tensor]
    inputs: list[torch.Tensor]
    reference: dict[str, Any] = field(default_factory=dict)  # results by label
    exact: list[dict[str, Any]] = field(default_factory=list)  # empty where there is no oracle
    basis: str = ""
    masked: "Draw | None" = None  # the same, had masked-out values not propagated; worked out only when needed

    @functools.cached_property
    def broke_down(self) -> bool:
        """Whether the reference has NaN where the oracle has a number, or an infinity where that number would fit."""
        floats = (
            (own, self.exact[0][label])
            for label, own in self.reference.items()
            if self.exact and isinstance(own, torch.Tensor) and own.dtype.is_floating_point and own.itemsize > 1
        )
        for own, truth in floats:
            if own.layout == torch.strided and not own.sum(dtype=torch.float64).isfinite():
                size = truth.to(own.device).abs()
                if ((own.isnan() & size.isfinite()) | (own.isinf() & (size < torch.finfo(own.dtype).max))).any():
                    return True
        return False


class Case:
    """A reference with its example values. The whole problem is one, and so is each region."""

    def __init__(
        self,
        graph: Graph | None,
        reference: Runner,
        tensors: Mapping[str, torch.Tensor],
        state: Sequence[str],
        inputs: Sequence[torch.Tensor],
        overrides: Mapping[str, Domain],
    ) -> None:
        self.graph, self.reference = graph, reference
        self.tensors, self.state, self.inputs = dict(tensors), list(state), list(inputs)
        self.input_names = list(graph.inputs) if graph else [f"input {place}" for place in range(len(inputs))]
        self.written = graph.written if graph else set(self.input_names)
        self.domains = domains.infer(graph, self.tensors | dict(zip(self.input_names, inputs)), overrides)
        self.limits = domains.index_limits(graph) if graph else {}
        self.unjudged = _bookkeeping(graph) if graph else set()
        self.cramped = False  # whether the oracle should spare the device's memory from the start
        self.draws_weights = True  # or else every trial has the example's, for lack of memory
        self.give_way: Callable[[], None] = lambda: None  # called between the steps of a check
        self._milder: dict[str, Trial] = {}
        self._kept: dict[tuple[str, int], Draw] = {}

    def check(
        self, runner: Runner, trials: Sequence[Trial], reordered: bool = False, patience: float = math.inf
    ) -> Verdict:
        """`reordered` says that the candidate changes the order of sums, which can turn an infinity into NaN."""
        passed: list[str] = []
        first, basis = None, ""
        start = time.monotonic()
        for done, trial in enumerate(trials):
            if passed and (time.monotonic() - start) * (done + 1) / done > patience:
                break
            try:
                found, basis = self._try(runner, trial, reordered)
            except Wrong as wrong:
                return wrong.verdict(trial.name)
            first = first or max(found, key=lambda comparison: comparison.error, default=None)
            if not all(comparison.void for comparison in found):
                passed.append(trial.name)
        unverifiable = not passed and len(trials) > 1
        return Verdict(
            outcome="unverifiable" if unverifiable else "accepted",
            reason="zeros would have passed every trial" if unverifiable else "",
            error=first.error if first else None,
            reference_error=first.reference_error if first else None,
            basis=basis + ", on the model's own weights" * (not self.draws_weights),
            trials=tuple(passed),
        )

    def drifts(self, model: Runner) -> bool:
        """Whether the model's results change from call to call by something that its graph lacks, such as Python's own
        random numbers. Atomic sums change them too, so the model is then judged against its graph."""
        example = Draw(draws.EXAMPLE, 0, self.tensors, self.inputs)
        with contextlib.suppress(Wrong):
            if all(map(_are_equal, *(self._run(model, example).values() for _ in range(2)))):
                return False
        return not self.check(model, [draws.EXAMPLE]).accepted

    def timed_call(self, runner: Runner) -> Callable[[], Any]:
        """A call on the example values, with its own copy of whatever it writes to.

        Counters are set back each time, or a place in a cache would soon lie beyond its end.
        """
        tensors = self.with_own_state(self.tensors)
        call = runner(tensors)
        inputs = [draws.duplicate(t) if name in self.written else t for name, t in zip(self.input_names, self.inputs)]
        pairs = [*zip(inputs, self.inputs), *((tensors[key], self.tensors[key]) for key in self.state)]
        counters = [(own, first) for own, first in pairs if own is not first and _may_count(own) and self.graph]
        if not counters:
            return lambda: call(inputs)
        own, first = map(list, zip(*counters))

        def from_the_start() -> Any:
            copy_each(own, first)
            return call(inputs)

        return from_the_start

    def _try(self, runner: Runner, trial: Trial, reordered: bool) -> tuple[list[Comparison], str]:
        """Draw until the trial is decided. Raises `Wrong` if it is decided against the candidate."""
        history: dict[str, list[Comparison]] = {}
        for count in range(1, POOLED_DRAWS + 1):
            draw = self._sound_draw(trial if count == 1 or trial.shape else draws.SIGNED, count)
            results = self._run(runner, draw)
            found = {label: self._compare(label, got, draw, reordered) for label, got in results.items()}
            for label, comparison in found.items():
                history.setdefault(label, []).append(comparison)
            small = any(isinstance(got, torch.Tensor) and got.numel() < 8 for got in results.values())
            failing = [label for label, past in history.items() if not accuracy.passes_when_pooled(past)]
            if not failing and (count >= 3 or not small or trial.shape is None):
                break
            for label in failing:
                worst = max(history[label], key=lambda comparison: comparison.excess)
                decided = worst.excess >= accuracy.GROSS or history[label][0].support >= accuracy.NOISY
                if decided or count == POOLED_DRAWS:
                    raise Wrong(f"{label}: {worst.detail}", label, worst.at)
        return [past[0] for past in history.values()], draw.basis

    def _sound_draw(self, trial: Trial, count: int) -> Draw:
        """Values on which the reference overflows on its way are beyond the model's range, and so are drawn milder."""
        while True:
            trial = self._milder.get(trial.name, trial)
            draw = self._draw(trial, count)
            plain = trial in (draws.EXAMPLE, draws.SIGNED) or trial.plants_specials or trial.exact
            if plain or trial.strength <= MILDEST or not draw.broke_down:
                return draw
            self._kept.pop((trial.name, count), None)
            self._milder[trial.name] = replace(trial, strength=trial.strength / 2)

    def _draw(self, trial: Trial, count: int) -> Draw:
        if (trial.name, count) in self._kept:
            return self._kept[trial.name, count]
        seed = 1000 * draws.TRIALS.index(replace(trial, strength=1.0)) + count
        torch.manual_seed(seed)
        draw = Draw(trial, seed, self._weights(trial), self._inputs(trial))
        draw.reference = self._run(self.reference, draw)
        self._consult_oracle(draw)
        tensors = trees.tensors_in([draw.tensors, draw.inputs, draw.reference, draw.exact])
        most = MAX_KEPT_BYTES if trial.shape else MAX_KEPT_EXAMPLE_BYTES
        if count == 1 and sum(t.numel() * t.element_size() for t in tensors) <= most:
            self._kept[trial.name, count] = draw
        return draw

    def _weights(self, trial: Trial) -> dict[str, torch.Tensor]:
        chosen = draws.for_weights(trial)
        drawn = (key for key in self.tensors if self.draws_weights or key in self.state)
        return self.tensors | {key: draws.draw(self.tensors[key], self.domains[key], chosen) for key in drawn}

    def _inputs(self, trial: Trial) -> list[torch.Tensor]:
        named = zip(self.input_names, self.inputs)
        return [draws.draw(tensor, self.domains[name], trial, self.limits.get(name)) for name, tensor in named]

    def with_own_state(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {**tensors, **{key: draws.duplicate(tensors[key]) for key in self.state}}

    def _run(self, runner: Runner, draw: Draw) -> dict[str, Any]:
        """Everything that a call leaves behind, by label."""
        self.give_way()
        tensors, inputs = self.with_own_state(draw.tensors), [draws.duplicate(tensor) for tensor in draw.inputs]
        call = runner(tensors)
        torch.manual_seed(draw.seed)
        outputs = call(inputs)
        if draw.reference and len(outputs) != (wanted := sum(label.startswith("output") for label in draw.reference)):
            raise Wrong(f"it returns {len(outputs)} values, and the reference returns {wanted}")
        written = {key: tensors[key] for key in self.state}
        for name, before, after in zip(self.input_names, draw.inputs, inputs):
            if name in self.written:
                written[name] = after
            elif before.layout == torch.strided and not bool(((before == after) | (before != before)).all()):
                raise Wrong(f"it changes the input {name}, which the reference leaves alone", name)
        return labelled(outputs, written)

    def _values(self, draw: Draw) -> dict[str, Any]:
        assert self.graph is not None
        torch.manual_seed(draw.seed)
        values = bind(self.graph, draw.tensors, draw.inputs)
        return values | {name: draws.duplicate(values[name]) for name in self.graph.written if name in values}

    def _consult_oracle(self, draw: Draw, masking: bool = False) -> None:
        weaker = "the reference itself, at its dtype's tolerance"
        if self.graph is None:
            draw.basis = f"{weaker}: the model cannot be captured"
            return
        pins = oracle.reference_choices(self.graph, self._values(draw)) if oracle.steering_choices(self.graph) else {}
        for frugal in (True,) if self.cramped else (False, True):
            try:
                for pinned in (pins, {}) if pins else ({},):
                    truth = oracle.Oracle(self.graph, pinned, frugal=frugal, masking=masking, give_way=self.give_way)
                    draw.exact.append(self._truth(truth, draw))
                break
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                draw.exact = []
        else:
            draw.basis = f"{weaker}: fp64 does not fit in memory"
            return
        draw.basis = "the graph in fp64" + ", a call at a time" * frugal
        draw.basis += f", except {', '.join(sorted(truth.unpromoted))}" * bool(truth.unpromoted)

    def _masked(self, draw: Draw) -> Draw | None:
        """The results if zero times NaN were zero in contractions, as it is for a kernel that skips masked tiles.

        The reference has no such mode. It is credited with the error that it makes once the planted values are gone.
        """
        if draw.masked is None and self.graph is not None and any(map(oracle.is_maskable, self.graph.nodes)):
            masked = replace(draw, reference={}, exact=[])
            inputs = [
                draws.duplicate(tensor).nan_to_num_(0.0, 0.0, 0.0) if self.domains[name] == "real" else tensor
                for name, tensor in zip(self.input_names, draw.inputs)
            ]
            clean = replace(draw, inputs=inputs, exact=[])
            self._consult_oracle(masked, masking=True)
            self._consult_oracle(clean)
            if not len(masked.exact) == len(clean.exact) == len(draw.exact):  # memory ran out
                return None
            for label, rounded in self._run(self.reference, clean).items():
                if isinstance(rounded, torch.Tensor) and (rounded.is_floating_point() or rounded.is_complex()):
                    truth, clean_truth = (side.exact[0][label].to(rounded.device) for side in (masked, clean))
                    masked.reference[label] = truth + (rounded - clean_truth)
            draw.masked = masked
        return draw.masked

    def _truth(self, truth: oracle.Oracle, draw: Draw) -> dict[str, Any]:
        outputs, written = truth.run(self._values(draw))
        return labelled(outputs, {truth.graph.state.get(name, name): value for name, value in written.items()})

    def _compare(self, label: str, got: Any, draw: Draw, reordered: bool) -> Comparison:
        self.give_way()
        reference = draw.reference[label]
        if label in self.unjudged:
            return Comparison(0.0, 0.0, 0.0, math.inf, True, "")
        if not isinstance(reference, torch.Tensor):
            if isinstance(got, torch.Tensor) or got != reference:
                raise Wrong(f"{label} is {got!r}, and the reference's is {reference!r}", label)
            return Comparison(0.0, 0.0, 0.0, math.inf, True, "")
        if not isinstance(got, torch.Tensor) or kind(got) != kind(reference):
            raise Wrong(f"{label} is {kind(got)}, and the reference's is {kind(reference)}", label)
        exact = [results[label] for results in draw.exact]
        if reference.layout != torch.strided:
            got, reference, *exact = (tensor.to_dense() for tensor in (got, reference, *exact))
        if not (reference.is_floating_point() or reference.is_complex()):
            return self._compare_discrete(label, got, reference, [truth.to(got.device) for truth in exact], draw)
        lenient = reordered and draw.trial.plants_specials
        if exact:
            slack = accuracy.ROUNDINGS + draw.trial.slack
            found = accuracy.compare(got, reference, exact, slack=slack, any_non_finite=lenient)
            if found.excess == math.inf and draw.trial.plants_specials and (masked := self._masked(draw)):
                others = [results[label] for results in (masked.reference, *masked.exact)]
                reference, *exact = accuracy.unmasked(got, [reference, *exact], others)
                found = accuracy.compare(got, reference, exact, slack=slack, any_non_finite=lenient)
            return found
        tolerance = 4 * max(torch.finfo(reference.dtype).eps, 2**-12)  # a convolution may use TF32
        return accuracy.compare(got, reference, [reference], slack=tolerance, any_non_finite=lenient)

    def _compare_discrete(
        self, label: str, got: torch.Tensor, reference: torch.Tensor, exact: list[torch.Tensor], draw: Draw
    ) -> Comparison:
        differs = got != reference
        for truth in exact:
            differs &= got != truth
        if count := int(differs.sum()):
            at = differs.nonzero()[0].tolist()
            sample = f"at {at} it has {got[tuple(at)].item()} for {reference[tuple(at)].item()}"
            choice = self._choice_behind(label) if exact else None
            if choice is not None:
                if not self._only_near_ties(choice, got, exact[-1], draw):
                    raise Wrong(f"{label}: {count} indices differ, and not all are near-ties; {sample}", label, at)
            else:  # a threshold may fall on either side of a rounding about as often as it does for the reference
                flips = int((reference != exact[-1]).sum()) if exact else 0
                rounds = self.graph is None or any(meta.dtype.is_floating_point for meta in self.graph.metas.values())
                if count > (accuracy.OVERALL * flips + 1e-5 * got.numel()) * rounds:
                    raise Wrong(f"{label}: {count} values differ; {sample}", label, at)
        return Comparison(0.0, 0.0, 0.0, math.inf, not bool(reference.any()), "")

    def _choice_behind(self, label: str) -> Node | None:
        assert self.graph is not None
        output = self.graph.outputs[int(label.split()[1])] if label.startswith("output") else None
        node = self.graph.producers().get(output.name) if isinstance(output, Ref) else None
        return node if node is not None and oracle.is_choice(node) else None

    def _only_near_ties(self, choice: Node, got: torch.Tensor, best: torch.Tensor, draw: Draw) -> bool:
        """Whether each index scores as well as the oracle's, within the error of the reference's own scores."""
        assert self.graph is not None
        scores_meta, dim = self.graph.metas[choice.args[0].name], choice.named["dim"]
        if not bool(((got >= 0) & (got < (scores_meta.numel if dim is None else scores_meta.shape[dim]))).all()):
            return False
        if (
            dim is not None
            and got.dim() == len(scores_meta.shape)
            and bool((got.sort(dim).values.diff(dim=dim) == 0).any())
        ):
            return False
        seen: list[torch.Tensor] = []

        def watch(node: Node, scores: torch.Tensor) -> None:
            if node is choice:
                seen.extend(oracle.chosen_scores(node, scores, indices).double() for indices in (got, best))

        oracle.Oracle(self.graph, watch=watch).run(self._values(draw))
        oracle.reference_choices(self.graph, self._values(draw), watch)
        ours, top, rounded_ours, rounded_top = seen
        noise = torch.maximum((rounded_ours - ours).abs(), (rounded_top - top).abs()).nan_to_num(0.0, 0.0)
        allowed = 2 * accuracy.PER_ROW * torch.maximum(noise, noise.median()) + accuracy.ROUNDINGS * top.abs()
        return bool(((ours == top) | ((ours - top).abs() <= allowed) | (ours.isnan() & top.isnan())).all())


def _bookkeeping(graph: Graph) -> set[str]:
    """The labels of the seeds that the library's attention keeps for its backward pass. With no dropout, it leaves
    them uninitialised. Only the backend's forward graphs return them."""
    results = (name for node in graph.nodes if node.op.startswith("_scaled_dot_product") for name in node.outputs)
    seeds = {Ref(name) for name in results if name in graph.metas and not graph.metas[name].dtype.is_floating_point}
    return {
        f"output {place}" for place, output in enumerate(graph.outputs) if isinstance(output, Ref) and output in seeds
    }


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first.to_dense(), second.to_dense())
    return first == second


def _may_count(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= MAX_COUNTERS


def labelled(outputs: Sequence[Any], written: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    labelled = {f"output {place}": value for place, value in enumerate(outputs)}
    return labelled | {f"the new value of {name}": tensor for name, tensor in written.items()}


def kind(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    return f"{Meta.dense(tuple(value.shape), value.dtype)} on {value.device}"
