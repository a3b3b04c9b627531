"""Compiling a function and judging the result in this process, on the GPU or in the interpreter."""

import dataclasses

import torch

from burnish.compiler.compile import Choice, RegionCompiler, regions_of
from burnish.device.cards import TARGETS, card_of
from burnish.graph import rewrites, source
from burnish.graph.capture import capture
from burnish.graph.execute import bind, observed
from burnish.judge import across, draws, runners
from burnish.judge.case import Case
from burnish.problem import varying
from burnish.problem.problem import Instance, Settings
from burnish.runtime import binding

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
# In the interpreter, a card with few multiprocessors makes small tensors take the paths of large ones.
CARD = card_of(DEVICE) or dataclasses.replace(TARGETS["h100"], processors=8)
QUICK = (draws.EXAMPLE, draws.SIGNED)
SPECIAL = (draws.EXAMPLE, draws.TRIALS[-1])


class Subject:
    def __init__(self, model, *inputs, card=CARD, tf32=False, dynamic=None):
        """`dynamic` gives the dimensions of each input that vary, as `torch.export` takes them."""
        model = binding.as_module(model).to(DEVICE)
        self.inputs = [tensor.to(DEVICE) for tensor in inputs]
        instance = Instance(model, tuple(self.inputs), {}, Settings(device=DEVICE))
        if dynamic:
            instance.shapes = varying.from_dims(dict(enumerate(self.inputs)), dict(enumerate(dynamic)))
        captured = capture(instance)
        known = {key: tensor.detach() for key, tensor in binding.named_tensors(model).items()} | captured.constants
        graph = captured.graph
        self.tensors = {key: known[key] for key in (*graph.weights.values(), *graph.state.values())}
        self.graph = observed(
            graph, {name: draws.duplicate(t) for name, t in bind(graph, self.tensors, self.inputs).items()}
        )
        self.card, self.tf32 = card, (False, tf32)
        self.cut(self.graph)
        state = list(graph.state.values())
        reference, fixed = runners.of_model(instance, state, instance.call), dict.fromkeys(captured.constants, "fixed")
        self.case = Case(self.graph.at(), reference, self.tensors, state, self.inputs, fixed)
        self.calls = list(across.calls(self.graph, self.case, []))

    def cut(self, graph):
        self.layout = regions_of(graph)
        self.compilers = {
            r.graph.digest: RegionCompiler(r.graph, self.card, self.tf32) for r in self.layout.regions if r.reads
        }

    def rewrite(self, rule):
        self.cut(rewrites.apply(self.graph, rule))

    @property
    def left_to_pytorch(self):
        return [step.op for step in self.layout.calls if not step.is_view and step.op != "copy_"]

    @property
    def menus(self):
        (compiler,) = self.compilers.values()
        return compiler.compile(Choice()).menus

    def candidate(self, choice=None):
        chosen = {key: compiler.compile(choice or Choice()).candidate for key, compiler in self.compilers.items()}
        return source.plan(self.layout, chosen, "test")

    def tuned(self, pick, form=None):
        """With `pick(key, menu)` as the schedule of each contraction and window, in every region."""
        chosen = {}
        for digest, compiler in self.compilers.items():
            start = Choice(form) if form else Choice()
            menus = compiler.compile(start).menus
            changes = {key: pick(key, menu) for key, menu in menus.items() if "×" not in key}
            chosen[digest] = compiler.compile(start.changed(changes)).candidate
        return source.plan(self.layout, chosen, "test")

    def first(self):
        """The likeliest candidate for every region."""
        chosen = {key: compiler.compile(next(compiler.starts())).candidate for key, compiler in self.compilers.items()}
        return source.plan(self.layout, chosen, "test")

    def with_contraction(self, schedule):
        key = next(key for key in self.menus if "contraction" in key)
        return self.candidate(Choice().changed({key: schedule}))

    def with_rows(self, schedule):
        return self.candidate(Choice().changed({next(iter(self.menus)): schedule}))

    def run(self, candidate, *inputs):
        plan = candidate.load()
        return plan.run(
            plan.prepare(self.tensors), self.tensors, [tensor.to(DEVICE) for tensor in inputs] or self.inputs
        )

    def verdict(self, candidate=None, trials=QUICK):
        plan = (candidate or self.candidate()).load()

        def runner(tensors):
            packed = plan.prepare(tensors)
            return lambda inputs: plan.run(packed, tensors, inputs)

        with torch.no_grad():
            verdict = self.case.check(runner, trials)
            return across.check(verdict, self.case, runner, self.calls, trials=[draws.SIGNED])

    def assert_right(self, candidate=None, trials=QUICK, constant=False):
        """With `constant`, a program whose output is all zeros is allowed."""
        candidate = candidate or self.candidate()
        verdict = self.verdict(candidate, trials)
        assert verdict.outcome in ("accepted", *["unverifiable"] * constant), "\n".join(
            [verdict.reason, *candidate.modules.values()]
        )
        return candidate


def every_opening(proposer):
    """The first candidates, and the seeds of every form."""
    return [*proposer.first(), *proposer.propose({"another": 1.0})]


def launches(candidate):
    """The kernels that one call launches."""
    runs = (text[text.index("def run(") :] for text in candidate.modules.values())
    return [line.split("[")[0].strip() for run in runs for line in run.splitlines() if ",)](" in line]


class Then(torch.nn.Module):
    def __init__(self, layer, after, before=lambda x: x):
        super().__init__()
        self.layer, self.after, self.before = layer, after, before

    def forward(self, x):
        return self.after(self.layer(self.before(x)))
