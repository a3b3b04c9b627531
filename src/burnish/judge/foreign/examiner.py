"""One foreign candidate from start to verdict, in the trusted worker that holds the reference."""

import copy
import functools
import random
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from burnish.errors import BurnishError
from burnish.judge import draws, runners, zygote
from burnish.judge.case import Call, Runner, Wrong
from burnish.judge.court import Court
from burnish.judge.draws import Trial
from burnish.judge.foreign import sensitivity, shapes, strict
from burnish.judge.foreign.finding import Finding
from burnish.judge.foreign.held_out import HeldOut
from burnish.judge.foreign.protocol import Brief
from burnish.judge.foreign.race import CANDIDATE, Race
from burnish.judge.foreign.remote import Limits, Link, Remote, Stopped
from burnish.judge.foreign.strict import GradientCase, Rejected, Seeds, StrictCase, Unfit
from burnish.judge.verdict import Verdict
from burnish.problem import fp8, pickling
from burnish.problem.candidate import Candidate
from burnish.problem.problem import Domain, Instance, blamed_on
from burnish.problem.submission import Submission
from burnish.problem.tensors import Meta
from burnish.runtime import binding, trees
from burnish.torch_private import is_out_of_memory

_REPEATS = 4
_UNDER_THE_FLOOR = 0.8
"""The floor rests on a copy's bandwidth, which a kernel that only reads can exceed a little."""


@dataclass(frozen=True)
class Rival:
    """A candidate of the compiler's, to be timed like a baseline. It runs in the examiner, so it must be trusted."""

    plan: Candidate
    sizes: Mapping[str, int] = field(default_factory=dict)
    guarded: bool = False  # whether it is called as a user would call it

    def runner(self, court: Court) -> Runner:
        def bare(tensors: Mapping[str, torch.Tensor]) -> Call:
            plan = self.plan.load()
            return functools.partial(plan.run, plan.prepare(dict(tensors)), {**tensors, **self.sizes})

        return court.runner(None, self.plan) if self.guarded else bare


@dataclass(frozen=True)
class Terms:
    """What is asked of one check."""

    seed: int
    limits: Limits
    baselines: tuple[str, ...]
    rivals: Mapping[str, Rival]  # with neither, nothing is timed
    race_seconds: float
    floor: float | None
    train: bool
    held_out: bool
    require_kernel: bool


_sensitivities: weakref.WeakKeyDictionary[Court, sensitivity.Sensitivity] = weakref.WeakKeyDictionary()


def examine(court: Court, submission: Submission, terms: Terms, pid: int) -> Finding:
    """`pid` is the cell's, whose channel follows this request."""
    link = Link(zygote.receive_handle(), pid, terms.limits)
    with link.channel:
        try:
            return _Examination(court, submission, terms, link).finding()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            advice = "Make the problem smaller with --set, or leave out the timing with --against none."
            raise BurnishError(f"The check ran out of memory. {advice}") from error


def brief_for(instance: Instance, submission: Submission, names: list[str], tensors: Any, state: list[str]) -> Brief:
    call = trees.map_tensors(lambda _: torch.empty(0), (instance.args, instance.kwargs))
    init = instance.model if submission.form == "package" else instance.init
    with blamed_on("Copying the problem's arguments for the candidate's process"):
        pickled = pickling.dumps(call), None if init is None else pickling.dumps(init)
    metas = {key: Meta.of(tensor) for key, tensor in tensors.items()}
    training = {path: module.training for path, module in instance.model.named_modules()}
    return Brief(submission, instance.settings, *pickled, names, metas, state, training)


class _Examination:
    def __init__(self, court: Court, submission: Submission, terms: Terms, link: Link) -> None:
        self.court, self.submission, self.terms, self.link = court, submission, terms, link
        self.constraints, self.seeds = submission.constraints, Seeds(terms.seed)
        self.domains: dict[str, Domain] = dict(court.whole.domains)
        self.notes: list[str] = []
        self.facts: dict[str, Any] = {}
        self.stage = ""  # what the candidate is being tried on

    def finding(self) -> Finding:
        try:
            verdict = self._hear()
        except Rejected as rejected:
            verdict, self.facts = rejected.verdict, {}
        except Wrong as wrong:
            verdict, self.facts = wrong.verdict(self.stage or "example"), {}
        except Stopped as stopped:
            reason = f"on {self.stage} inputs, " * bool(self.stage) + str(stopped)
            verdict, self.facts = Verdict(outcome=stopped.outcome, reason=reason, trial=self.stage or None), {}
        return Finding(**dict(verdict) | self.facts, notes=tuple(dict.fromkeys(self.notes)))

    def _hear(self) -> Verdict:
        court, whole = self.court, self.court.whole
        if isinstance(self.constraints.sizes, dict):
            shapes.declared(self.constraints.sizes, self._names(), whole.inputs)
        with court.alone():
            found = self._sensitivity()
        self.notes += found.remarks
        self._admit()
        with court.alone():
            case = self._case(court.instance, whole.graph)
            remote = self._remote(case)
            trials = [t for t in strict.TRIALS if not (t.plants_specials and self.constraints.finite)]
            verdict = self._pass(case, remote, trials)
            self._repeat(case, remote)
            if found.constant or not verdict.accepted:
                why = "the problem's output is constant" if found.constant else verdict.reason
                return Verdict(outcome="unverifiable", reason=f"{why}, so passing shows nothing", basis=verdict.basis)
            if self.terms.train:
                case = self._differentiated(case)
                remote = self._remote(case)
                self._pass(case, remote, [t for t in trials if not (t.plants_specials or t.exact)])
                verdict = verdict.model_copy(update={"trials": (*verdict.trials, "gradients")})
            self._measure(case, remote)
            del case, remote
            for call in court.calls:  # where sizes vary
                instance = copy.copy(court.instance)
                instance.args, instance.kwargs = instance.arguments(call.inputs())
                self._attempt(self._case(instance, call.graph), [draws.EXAMPLE, draws.SIGNED], call.name)
                verdict = verdict.model_copy(update={"trials": (*verdict.trials, call.name)})
            if self.terms.held_out:
                others = HeldOut(court, self.constraints, self._names(), self._case, self._attempt, self.notes)
                self.facts["held_out"] = (*others.sizes(random.Random(self.seeds())), *others.strides())
        return verdict

    def _names(self) -> list[str]:
        instance = self.court.instance
        if self.court.whole.graph is not None:
            return self.court.whole.input_names
        named = binding.by_name(binding.positional_names(instance.model), instance.args, instance.kwargs)
        return [name for name, value in named.items() for _ in trees.tensors_in(value)]

    def _sensitivity(self) -> sensitivity.Sensitivity:
        if self.court not in _sensitivities:
            case = self._case(self.court.instance, self.court.whole.graph, Seeds(0))
            _refuse_if_invalid(case.draw(draws.EXAMPLE).reference)
            _sensitivities[self.court] = sensitivity.examine(case)
        return _sensitivities[self.court]

    def _admit(self) -> None:
        """Import the candidate, and settle which weights it can be given other values for."""
        court = self.court
        brief = brief_for(court.instance, self.submission, self._names(), court.tensors, court.state)
        reply = self.link.ask("admit", brief)
        unmatched, self.facts["fitting"] = [key for key in reply.unmatched if key in court.tensors], reply.fitting
        parameters = {key for key, _ in court.instance.model.named_parameters(remove_duplicate=False)}
        needed = [
            k for k in unmatched if k in parameters or k in court.state or k.endswith(("running_mean", "running_var"))
        ]
        if needed:
            listed = ", ".join(f"{key} {brief.tensors[key]}" for key in needed[:6]) + ", …" * (len(needed) > 6)
            raise Stopped("failed", f"it has no parameter or buffer to take the reference's {listed}")
        if held := [key for key in unmatched if key not in court.constants]:
            self.notes.append(f"It does not take {', '.join(held)}, which therefore kept the example's values.")
        for key, tensor in court.tensors.items():
            # A mask that is a buffer, such as a causal one, is part of the model's structure.
            mask = tensor.dtype == torch.bool or (tensor.is_floating_point() and tensor.dtype.itemsize > 1)
            if key in unmatched or (mask and self.domains[key] == "discrete" and key not in parameters):
                self.domains[key] = "fixed"

    def _case(self, instance: Instance, graph: Any, seeds: Seeds | None = None) -> StrictCase:
        court = self.court
        model = fp8.products(instance.model) if instance.settings.precision == "fp8" else instance.model
        reference = runners.of_model(instance, court.state, functools.partial(instance.call, model=model))
        case = StrictCase(
            graph, reference, court.tensors, court.state, instance.inputs, self.domains, seeds or self.seeds
        )
        case.plan_memory()
        return case

    def _differentiated(self, case: StrictCase) -> GradientCase:
        try:
            with blamed_on("Differentiating the reference for --train"):
                differentiated = GradientCase(case, self.court.instance.model)
                differentiated.draw(draws.EXAMPLE)
        except Unfit as unfit:
            raise BurnishError(f"--train does not apply to this problem: {unfit}.") from unfit
        differentiated.by_distribution = case.by_distribution
        return differentiated

    def _remote(self, case: StrictCase) -> Remote:
        return Remote(self.link, self.court.device, case.tensors, case.state, case.inputs, case.outputs, case.wanted)

    def _attempt(self, case: StrictCase, trials: Sequence[Trial], where: str) -> Verdict:
        return self._pass(case, self._remote(case), trials, where)

    def _pass(self, case: StrictCase, remote: Remote, trials: Sequence[Trial], where: str = "") -> Verdict:
        verdicts = []
        for trial in trials:
            self.stage = f"{trial.name} ({where})" if where else trial.name
            verdicts.append(verdict := case.check(remote, [trial], reordered=True))
            if not verdict.accepted:
                raise Rejected(self._explained(verdict, case, remote, trial, where))
        self.notes += [f"The {name} trial was left out, because {why}." for name, why in case.skipped.items()]
        passed = tuple(name for verdict in verdicts for name in verdict.trials)
        if not passed:
            return Verdict(outcome="unverifiable", reason="zeros would pass every trial", basis=verdicts[0].basis)
        errors = dict.fromkeys(("error", "reference_error")) if case.by_distribution else {}
        return verdicts[0].model_copy(
            update={"trials": passed, "basis": [v.basis for v in verdicts if v.basis][-1]} | errors
        )

    def _explained(self, verdict: Verdict, case: StrictCase, remote: Remote, trial: Trial, where: str) -> Verdict:
        """With gradients named, and the likely remedy where the kind of trial suggests one."""
        reason, output = verdict.reason.replace(f"on {trial.name} inputs", f"on {self.stage} inputs", 1), verdict.output
        if isinstance(case, GradientCase) and output in case.labels:
            reason, output = reason.replace(output, case.labels[output], 1), case.labels[output]
        if trial.plants_specials:
            self.notes.append('If it need not handle NaN and infinity, declare CONSTRAINTS = {"finite": True}.')
        elif trial is draws.SIGNED and case.tensors and not where and self._passes(case, remote):
            self.notes.append(
                "It passes with the example's weights, and fails with others. It may omit a weight whose default is 0 "
                "or 1, or keep something derived from the weights; that belongs in a prepare() method."
            )
        elif ": nan where" in reason:
            self.notes.append("A NaN may be memory that it never wrote, or read out of bounds: the judge poisons both.")
        return verdict.model_copy(update={"reason": reason, "output": output, "trial": self.stage})

    def _passes(self, case: StrictCase, remote: Remote) -> bool:
        try:
            return case.check(remote, [strict.REPEATED], reordered=True).accepted
        except Stopped:
            return False

    def _repeat(self, case: StrictCase, remote: Remote) -> None:
        """Several calls with no new weights between them, which a race or a cached result does not survive."""
        self.stage = strict.REPEATED.name
        for _ in range(_REPEATS):
            draw = case.fresh()
            case.confirm(case.run(remote, draw), draw)

    def _measure(self, case: StrictCase, remote: Remote) -> None:
        terms, device, interpreted = self.terms, self.court.device, remote.reply.interpreted
        self.stage, timed = "timed", bool(terms.baselines or terms.rivals)
        if interpreted and timed:
            self.notes.append("Its Triton kernels ran in the interpreter, so it is untimed.")
        elif timed:
            rivals: dict[str, Runner] = {name: self.court.runner(None, name) for name in terms.baselines}
            rivals |= {name: rival.runner(self.court) for name, rival in terms.rivals.items()}
            if isinstance(case, GradientCase):
                rivals = {name: case.differentiated(runner) for name, runner in rivals.items()}
            floor = None if terms.train else terms.floor
            standings = Race(case, remote, rivals, device).run(terms.race_seconds)
            if floor and standings.timings[CANDIDATE].seconds < _UNDER_THE_FLOOR * floor:
                self._pass(case, remote, [draws.SIGNED, draws.TRIALS[-2]])
                self.stage = "timed"
                standings = Race(case, remote, rivals, device).run(terms.race_seconds)
                self.notes.append(
                    "Its time was under the floor, so it was checked and timed again on new values. It passed: "
                    "algebra or a mask can save work that the floor counts."
                )
            self.notes += standings.notes
            timing = standings.timings.pop(CANDIDATE)
            self.facts |= {"timing": timing, "baselines": standings.timings, "megahertz": standings.megahertz}
            self.facts["floor"] = floor
        if device != "cpu" and (timed or terms.require_kernel):
            self.facts["kernels"] = kernels = self.link.ask("trace").kernels
            unused = bool(kernels) and not any(kernel.custom for kernel in kernels)
        else:
            native = any(b"cpp_extension" in source for source in self.submission.files.values())
            unused = device == "cpu" and not interpreted and not native
        self.stage = ""
        if unused and terms.require_kernel:
            raise Stopped("refused", "it launches no kernel of its own: PyTorch's operators do all the work")
        if unused and (device != "cpu" or any(b"triton" in source for source in self.submission.files.values())):
            self.notes.append("It launches no kernel of its own: PyTorch's operators do all the work.")


def _refuse_if_invalid(results: dict[str, Any]) -> None:
    tensors = [value for value in results.values() if isinstance(value, torch.Tensor) and value.numel()]
    if all(value is None for value in results.values()):
        raise BurnishError("The problem is invalid: its model returns nothing and writes to nothing.")
    if tensors and all(tensor.layout == torch.strided and bool(tensor.isnan().all()) for tensor in tensors):
        raise BurnishError("The problem is invalid: on its own example inputs, its output is all NaN.")
