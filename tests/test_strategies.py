"""Choosing the next step, and the order of judging, on lineages whose speeds are made up."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.agent import notes
from burnish.judge.foreign.finding import Finding
from burnish.judge.verdict import Timing
from burnish.problem.draft import Draft
from burnish.search import strategies, traits
from burnish.search.attempts import Attempt, Lineage
from burnish.search.forecast import forecast
from burnish.search.kinds import KINDS
from burnish.search.llm import STRATEGY_NAMES
from burnish.search.result import COMPILER
from burnish.search.strategies import STRATEGIES, Step, next_step

WRONG, UNJUDGED = [0], []


class Made(Lineage):
    def __init__(self, shapes=1):
        super().__init__(None)
        self.start = self.add(None, [1] * shapes, kind="start", author=COMPILER)

    def add(self, parent, speedups, text=None, **fields):
        number = len(self.attempts) + 1
        findings = [
            Finding(outcome="accepted", timing=Timing(plain=1 / own), baselines={"best": Timing(plain=1)})
            if own
            else Finding(outcome="wrong")
            for own in speedups
        ]
        fields = {"kind": "change", "author": "a model", "draft": Draft.of(text or f"x = {number}")} | fields
        self.attempts[number] = Attempt(id=number, parent=parent and parent.id, findings=findings, **fields)
        return self.attempts[number]

    def steps(self, strategy, count):
        pending = []
        for seed in range(count):
            pending.append(strategy(self, pending, random.Random(seed)))
        return pending


def test_the_beam_favours_the_leader_and_drops_the_slow():
    made = Made()
    best, second, third, _ = (made.add(made.start, [speed]) for speed in (2, 1.8, 1.7, 1.2))
    made.add(best, [1.99], kind="knobs")
    parents = [step.parent.id for step in made.steps(strategies.beam, 12)]
    assert set(parents) == {best.id, second.id, third.id} and parents.count(best.id) > parents.count(third.id)


def test_elites_keep_a_slower_kernel_of_another_kind():
    made = Made()
    beaten, best = (made.add(made.start, [speed], f"tl.load({speed})") for speed in (1.9, 2))
    other = made.add(made.start, [1.5], "tl.dot(a, b); tl.atomic_add(c)")
    assert traits.cell_of(other.draft.text) == (2, 3, 3) and traits.cell_of("# tl.dot") == (0, 0, 0)
    steps = made.steps(strategies.elites, 30)
    assert {step.parent.id for step in steps} == {made.start.id, best.id, other.id} and beaten.score > other.score
    assert all(step.hint.startswith("No kernel so far") for step in steps)


def test_guidance_evolves_from_what_gained():
    made = Made()
    for first, speed, new in zip(strategies.FIRST_GUIDANCE, (1.3, 0.8, 0.9), ("good", "bad", "")):
        made.add(made.start, [speed], guidance=first, new_guidance=new)
    assert made.steps(strategies.elites, 1)[0].guidance == "good"
    made.add(made.start, WRONG, guidance="good")
    assert made.steps(strategies.elites, 1)[0].guidance == strategies.FIRST_GUIDANCE[0]


def test_the_tree_goes_deep_where_it_pays_and_still_widens():
    made = Made()
    good, poor = made.add(made.start, [2]), made.add(made.start, [0.5])
    deeper = made.add(good, [3])
    parents = [step.parent.id for step in made.steps(strategies.tree, 20)]
    assert parents[0] == deeper.id and {made.start.id, good.id} < set(parents)
    assert parents.count(deeper.id) > parents.count(poor.id)


def test_a_bug_does_not_refute_an_idea_but_slowness_does():
    made = Made()
    made.add(made.start, [0.7], idea="slow", next_ideas=["suggested"])
    made.add(made.start, WRONG, idea="buggy")
    assert [step.idea for step in made.steps(strategies.ideas, 3)] == ["buggy", "suggested", ""]
    made.add(made.start, WRONG, idea="buggy")
    assert made.steps(strategies.ideas, 1)[0].idea == "suggested"


def test_pareto_keeps_the_winner_of_each_shape():
    made = Made(2)
    small, large, _ = (made.add(made.start, speeds) for speeds in ([3, 0.5], [1, 2], [1, 1.9]))
    steps = made.steps(strategies.pareto, 20)
    assert {step.parent.id for step in steps} == {small.id, large.id} and "mend the losses" in steps[0].hint


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_a_failure_is_repaired_first_but_not_for_ever(name):
    made, kinds = Made(), []
    last = made.add(made.start, WRONG, idea="an idea")
    assert next_step(STRATEGIES[name], made, [Step(last, "repair")], random.Random(0)).kind == "change"
    for _ in range(3):
        step = next_step(STRATEGIES[name], made, [], random.Random(0))
        kinds.append((step.kind, step.parent is last))
        last = made.add(step.parent, WRONG, kind=step.kind, idea=step.idea)
    assert kinds == [("repair", True), ("repair", True), ("change", False)]


def test_steps_that_run_together_get_different_prompts():
    steps = Made().steps(lambda *given: next_step(strategies.beam, *given), 3)
    assert len({step.hint for step in steps}) == 3


speeds = st.sampled_from([WRONG, UNJUDGED, [0.5, 2], [1, 1], [1.5, 0.9], [3, 3]])


@pytest.mark.parametrize("name", STRATEGY_NAMES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(speeds, st.sampled_from(["a", "b", ""]), st.booleans()), max_size=12))
def test_every_step_starts_from_a_working_kernel_or_repairs_a_broken_one(name, outcomes):
    made = Made(2)
    for seed, (speedups, idea, tuned) in enumerate(outcomes):
        step = next_step(STRATEGIES[name], made, [], random.Random(seed))
        assert step.parent.failed if step.kind == "repair" else step.parent.score > 0
        made.add(step.parent, speedups, kind="knobs" if tuned else step.kind, idea=idea, next_ideas=[idea + "+"])


def test_the_forecast_learns_and_sends_what_it_does_not_know_to_the_judge():
    made = Made()
    for number in range(3):
        made.add(made.start, [1.5], f"fused_pass(one, sweep)  # {number}")
        made.add(made.start, [0.4], f"atomic_adds(every, element)  # {number}")
    texts = "fused_pass(one, sweep)", "atomic_adds(every, element)", "something_new()"
    good, bad, unknown = forecast(made, [made.add(made.start, UNJUDGED, text) for text in texts])
    assert good.score > unknown.score > bad.score
    assert unknown.hope > 1.5 > bad.hope and unknown.doubt > 3 * good.doubt


def test_notes_are_found_by_kind_and_bottleneck():
    assert "fp16 halves" in " ".join(notes.relevant(["product", "fp32"], "compute", True)[:2])
    assert "fp16 halves" not in " ".join(notes.relevant(["product", "fp32"], "memory", True))
    assert {kind for note in notes.ON_GPUS + notes.ON_CPUS for kind in note.kinds.split()} <= set(KINDS)
