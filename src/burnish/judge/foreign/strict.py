"""The trials for code that may be trying to pass them: more kinds of values, from a seed that it never sees."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from burnish.errors import describe
from burnish.graph.execute import bind
from burnish.graph.graph import Graph
from burnish.judge import accuracy, draws, oracle, runners
from burnish.judge.accuracy import Comparison
from burnish.judge.case import Call, Case, Draw, Runner, Wrong, labelled
from burnish.judge.draws import Trial
from burnish.judge.foreign import chance, gradients
from burnish.judge.verdict import Verdict
from burnish.problem.problem import Domain
from burnish.runtime import binding, trees
from burnish.torch_private import is_out_of_memory, pytree


def _anywhere(noise: torch.Tensor) -> torch.Tensor:
    offset, power = (torch.rand(2) * 2 - 1).tolist()
    return noise.add_(2 * offset).mul_(4**power)


def _rows_apart(noise: torch.Tensor) -> torch.Tensor:
    return noise.mul_(torch.empty_like(noise[..., :1] if noise.dim() > 1 else noise).normal_().exp_())


NEGATIVE = Trial("negative", lambda noise: noise.sub_(3).mul_(4))
FAR = Trial("far negative", lambda noise: noise.sub_(4).mul_(128), slack=2**-12)
"""Shows a maximum that padding leaks into. So far out, a fast exponential rightly loses digits."""
INTEGERS = Trial("small-integer", lambda noise: noise.round_().clamp_(-2, 2), exact=True, slack=2**-16)
"""The reference makes no error at all on these, where a transform such as Winograd's still rounds."""
REPEATED = Trial("repeated", lambda noise: noise)
"""New inputs for the same weights."""
RESCALED = Trial("rescaled example", lambda noise: noise)
"""For a reference that takes no drawn values, such as a Cholesky factorisation."""
SPECIALS = draws.TRIALS[-1]
TRIALS = (
    *draws.TRIALS[:-1],
    NEGATIVE,
    FAR,
    Trial("randomly shifted and scaled", _anywhere),
    Trial("unevenly scaled", _rows_apart),
    INTEGERS,
    SPECIALS,
)
_CLEARLY = 3.0
"""The excess at which a single draw among very many is held against a candidate."""


class Unfit(Exception):
    """The reference cannot be used on these values."""


class Rejected(Exception):
    """The candidate has failed a trial."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Seeds:
    """Seeds of which none tells anything about another."""

    def __init__(self, secret: int) -> None:
        self.secret, self.count = secret, 0

    def __call__(self) -> int:
        self.count += 1
        return int.from_bytes(hashlib.sha256(f"{self.secret} {self.count}".encode()).digest()[:7])


class StrictCase(Case):
    wanted: gradients.Wanted | None = None

    def __init__(
        self,
        graph: Graph | None,
        reference: Runner,
        tensors: Mapping[str, torch.Tensor],
        state: Sequence[str],
        inputs: Sequence[torch.Tensor],
        overrides: Mapping[str, Domain],
        seeds: Seeds,
    ) -> None:
        super().__init__(graph, reference, tensors, state, inputs, overrides)
        self.seeds = seeds
        self.by_distribution = False  # whether the candidate turned out to draw random numbers of its own
        self.skipped: dict[str, str] = {}  # why the reference could not take a trial

    @functools.cached_property
    def outputs(self) -> list[Any]:
        """The reference's on the example, with tensors as stand-ins that take no memory."""
        results = self._run(self.reference, Draw(draws.EXAMPLE, 0, self.tensors, self.inputs))
        outputs = [value for label, value in results.items() if label.startswith("output")]
        return pytree.tree_map_only(
            torch.Tensor, lambda t: torch.empty((), dtype=t.dtype, device=t.device).expand(t.shape), outputs
        )

    def plan_memory(self) -> None:
        """Both processes and the tray each hold a copy of the inputs and outputs, beside the oracle's in fp64."""
        tensors = trees.tensors_in([self.inputs, self.outputs])
        if tensors and tensors[0].is_cuda:
            total = torch.cuda.get_device_properties(tensors[0].device).total_memory
            self.cramped = 10 * sum(tensor.numel() * max(tensor.itemsize, 4) for tensor in tensors) > total

    @functools.cached_property
    def is_random(self) -> bool:
        if self.graph is not None:
            return any(node.is_random for node in self.graph.nodes)
        example = self._draw(draws.EXAMPLE, 1)
        again = self._run(self.reference, dataclasses.replace(example, seed=example.seed + 1))
        tensors = [(v, again[label]) for label, v in example.reference.items() if isinstance(v, torch.Tensor)]
        return any(accuracy.compare(a.float(), b.float(), [b.float()], slack=1e-2).excess > 1 for a, b in tensors)

    def fresh(self, trial: Trial = REPEATED) -> Draw:
        """Unseen inputs for the example's weights."""
        for attempt in (trial, RESCALED):
            try:
                return self._draw(attempt, 1)
            except Unfit:
                continue
        return self._draw(draws.EXAMPLE, 1)

    def draw(self, trial: Trial) -> Draw:
        return self._draw(trial, 1)

    def inputs_for(self, trial: Trial) -> list[torch.Tensor]:
        return self._inputs(trial)

    def completed(self, draw: Draw) -> Draw:
        """With the reference's results and the oracle's."""
        try:
            draw.reference = self._run(self.reference, draw)
            self._consult_oracle(draw)
        except (RuntimeError, ValueError, IndexError, AssertionError, Wrong) as error:
            if draw.trial.shape is None or is_out_of_memory(error):
                raise
            raise Unfit(f"the reference raises {describe(error, 120)}") from error
        return draw

    def run(self, runner: Runner, draw: Draw) -> dict[str, Any]:
        return self._run(runner, draw)

    def confirm(self, results: Mapping[str, Any], draw: Draw) -> None:
        """Judge one call out of many. Its accuracy is settled by then, so only a clear fault counts."""
        for label, got in results.items():
            if self.by_distribution:
                self._compare_size(label, got, draw.reference[label])
                continue
            found = self._compare(label, got, draw, True)
            if found.excess < _CLEARLY:
                continue
            if found.support < accuracy.NOISY:  # the reference may have been lucky, so allow what usually rounds
                usual = self._compare(label, draw.reference[label], draw, True).error
                example = self._draw(draws.EXAMPLE, 1)
                usual = max(usual, self._compare(label, example.reference[label], example, True).error)
                if found.excess < accuracy.GROSS or found.error <= accuracy.GROSS * usual + torch.finfo(got.dtype).eps:
                    continue
            raise Wrong(f"{label}: {found.detail}", label, found.at)

    def _compare_size(self, label: str, got: Any, reference: Any) -> None:
        """All that one draw can show of a random result."""
        if isinstance(reference, torch.Tensor) and reference.count_nonzero() > 1000:
            ours, theirs = (float(tensor.float().nan_to_num(0, 0, 0).abs().mean()) for tensor in (got, reference))
            if not theirs / 2 <= ours <= theirs * 2:
                raise Wrong(f"{label} has a mean magnitude of {ours:.3g}, and the reference's is {theirs:.3g}", label)

    def _try(self, runner: Runner, trial: Trial, reordered: bool) -> tuple[list[Comparison], str]:
        try:
            if not self.by_distribution:
                try:
                    return super()._try(runner, trial, reordered)
                except Wrong as wrong:
                    if wrong.index is None or not self.is_random:
                        raise
            self.by_distribution = True
            if trial not in (draws.EXAMPLE, draws.SIGNED):
                return [], "the reference's distribution"
            draw = self._draw(trial, 1)

            def sample(side: Runner, seed: int) -> dict[str, Any]:
                return self._run(side, dataclasses.replace(draw, seed=seed))

            chance.compare(functools.partial(sample, runner), functools.partial(sample, self.reference), self.seeds())
            return [Comparison(0.0, 0.0, 0.0, 0.0, False, "")], "the reference's distribution"
        except Unfit as unfit:
            if str(unfit):
                self.skipped[trial.name] = str(unfit)
            return [], ""

    def _draw(self, trial: Trial, count: int) -> Draw:
        if (trial.name, 1) in self._kept:
            return self._kept[trial.name, 1]
        if trial.exact and (self.graph is None or oracle.steering_choices(self.graph)):
            raise Unfit  # ties would steer the two apart
        torch.manual_seed(self.seeds())
        if trial is RESCALED:
            factor = 2 ** (2 * float(torch.rand(())) - 1)
            scalable = [self.domains[name] in ("real", "positive") for name in self.input_names]
            inputs = [draws.duplicate(t).mul_(factor) if scale else t for t, scale in zip(self.inputs, scalable)]
        else:
            inputs = self._inputs(trial)
        tensors = dict(self.tensors) if trial in (REPEATED, RESCALED) else self._weights(trial)
        draw = self.completed(Draw(trial, self.seeds(), tensors, inputs))
        if trial.exact and not _is_exact(draw):
            raise Unfit
        if trial.shape is None and not self.cramped:
            self._kept[trial.name, 1] = draw
        return draw


def _is_exact(draw: Draw) -> bool:
    pairs = [(value, truth[label]) for truth in draw.exact for label, value in draw.reference.items()]
    dense = [(a, b) for a, b in pairs if isinstance(a, torch.Tensor) and a.layout == torch.strided]
    return bool(dense) and all(torch.equal(ours.to(truth), truth) for ours, truth in dense)


class GradientCase(StrictCase):
    """The same reference, differentiated. Its incoming gradients are drawn like further inputs."""

    wanted: gradients.Wanted

    def __init__(self, forward: StrictCase, model: torch.nn.Module) -> None:
        own = binding.named_tensors(model)
        varying = [
            place
            for place, (name, tensor) in enumerate(zip(forward.input_names, forward.inputs))
            if tensor.is_floating_point() and forward.domains[name] not in ("discrete", "fixed")
            if forward.graph is None or name not in forward.written
        ]
        parameters = [key for key in forward.tensors if key in own and own[key].requires_grad]
        floats = [
            at for at, out in enumerate(forward.outputs) if isinstance(out, torch.Tensor) and out.is_floating_point()
        ]
        if not floats or not (varying or parameters):
            raise Unfit("it has no floating-point output, or nothing to differentiate by")
        self.wanted, self.own = gradients.Wanted(tuple(varying), tuple(parameters), tuple(floats)), own
        reference = self.differentiated(forward.reference)
        super().__init__(
            forward.graph, reference, forward.tensors, forward.state, forward.inputs, forward.domains, forward.seeds
        )
        names = [self.input_names[place] for place in varying] + parameters
        self.labels = {
            f"output {len(forward.outputs) + at}": f"the gradient of {name}" for at, name in enumerate(names)
        }
        self.arity = len(self.inputs)
        for place in floats:
            self.inputs.append(torch.randn_like(forward.outputs[place], memory_format=torch.contiguous_format))
            self.input_names.append(f"the gradient at output {place}")
            self.domains[self.input_names[-1]] = "real"
        self.cramped = forward.cramped

    def differentiated(self, runner: Runner) -> Runner:
        """`runner` calls the reference's own module, in which the drawn weights must stay until the backward pass."""

        def with_weights(tensors: Mapping[str, torch.Tensor]) -> Call:
            def both_passes(inputs: list[torch.Tensor]) -> Sequence[Any]:
                return gradients.differentiate(runner({}), inputs, self.own, self.wanted)

            return runners.swapped(self.own, tensors, both_passes)

        return with_weights

    def _values(self, draw: Draw) -> dict[str, Any]:
        return super()._values(dataclasses.replace(draw, inputs=draw.inputs[: self.arity]))

    def _truth(self, truth: oracle.Oracle, draw: Draw) -> dict[str, Any]:
        graph = truth.graph
        written = truth.run(self._values(draw))[1] if graph.written else {}
        # The final copies into buffers would spoil what autograd has saved.
        truth.graph = dataclasses.replace(graph, nodes=tuple(node for node in graph.nodes if node.op != "copy_"))
        wide = {key: oracle.promote(tensor).detach() for key, tensor in draw.tensors.items()}
        torch.manual_seed(draw.seed)
        outputs = gradients.differentiate(
            lambda inputs: truth.run(bind(graph, wide, inputs))[0],
            [*map(oracle.promote, draw.inputs)],
            wide,
            self.wanted,
        )
        return labelled(outputs, {graph.state.get(name, name): value for name, value in written.items()})
