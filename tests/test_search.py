"""The judge's workers, the tuner and the store."""

import itertools
import math
import os
import sqlite3
import threading
import time
from concurrent.futures import Future, wait

import pytest
import torch
from commands import DENSE, write
from subjects import Subject

from burnish import BurnishError
from burnish.device import lock
from burnish.device.offline import Resources
from burnish.graph import source
from burnish.graph.regions import cut
from burnish.judge import builders, timing
from burnish.judge.court import Scope
from burnish.judge.verdict import Timing, Verdict
from burnish.judge.workers import Nursery, WorkerFailure
from burnish.problem.candidate import Candidate
from burnish.problem.problem import Settings
from burnish.problem.python_file import FileProblem
from burnish.search import optimize, planning
from burnish.search.in_context import InContext
from burnish.search.result import RegionResult, Result
from burnish.search.tuner import Tuner
from burnish.search.workshop import Workshop
from burnish.store.store import FORMAT, Store


def test_every_candidate_gets_a_verdict_whatever_it_does_to_the_worker(tmp_path):
    problem = FileProblem(name="p", path=write(tmp_path / "p.py", DENSE), settings=Settings())
    with Workshop("cpu") as workshop, workshop.judge(problem) as judge:
        graph = judge.survey().graph
        right = source.as_pytorch(graph)

        def planted(statement):
            return Candidate(
                name="", source=right.source.replace("    return (softmax", f"    {statement}\n    return (softmax")
            )

        outcomes = {
            "import ctypes; ctypes.string_at(0)": "crashed",
            "while True: pass": "timed out",
            "raise KeyError('gone')": "failed",
            "softmax[-1] = 0": "wrong",
            "pass": "accepted",
        }
        assert {text: judge.try_out(None, planted(text), seconds=4).outcome for text in outcomes} == outcomes
        hides_behind_defaults = Candidate(name="", source=right.source.replace("norm_weight, norm_bias", "None, None"))
        assert judge.try_out(None, hides_behind_defaults).accepted
        assert "on signed inputs" in judge.check(None, hides_behind_defaults).reason


class Scripted:
    """Stands for the proposer, the builders and the judge. A candidate's source is its time, or what goes wrong."""

    def __init__(self, *rounds, interrupt_after=None):
        self.rounds = [[Candidate(name="kernel", source=text) for text in texts] for texts in rounds]
        self.tried, self.interrupt_after = [], interrupt_after

    def first(self):
        return self.rounds[0][:1]

    def propose(self, times):
        return self.rounds[min(bool(times), len(self.rounds) - 1)]

    def parent(self, candidate):
        return None

    def submit(self, candidate, graph, rank=0):
        future = Future()
        future.set_result([Resources("kernel", 255, 4096 if "spills" in candidate.source else 0, 0, False)])
        return future

    def timing(self, candidate):
        return Timing(plain=float(candidate.source.split()[0]) if candidate.name == "kernel" else 10.0)

    def try_out(self, scope, candidate, bar):
        if len(self.tried) == self.interrupt_after:
            raise KeyboardInterrupt
        self.tried.append(candidate.source)
        return Verdict(outcome="accepted", timing=self.timing(candidate))

    def race(self, scope, contenders, seconds):
        return [self.timing(candidate) for candidate in contenders]

    def check(self, scope, candidate):
        return Verdict(outcome="wrong" if "inaccurate" in candidate.source else "accepted")


@pytest.fixture
def tune():
    import torch
    from subjects import Subject

    graph = Subject(torch.exp, torch.ones(3)).graph
    scope = Scope(graph, cut(graph, lambda node: True).regions[0])

    def run(script, seconds=60):
        tuner = Tuner(scope, script, script, script, Store(), "context", lambda trial: None)
        tuner.search(time.monotonic() + seconds)
        return tuner

    return run


def test_the_fastest_that_passes_wins_and_spills_never_run(tune):
    script = Scripted(["5", "1 spills", "2 inaccurate"], ["3", "4"])
    assert tune(script).winner()[0].source == "3"
    assert "1 spills" not in script.tried


def test_nothing_slower_than_pytorch_wins(tune):
    assert tune(Scripted(["11", "12"])).winner() is None


def test_with_no_budget_only_the_likeliest_is_tried(tune):
    script = Scripted(["5", "4"], ["3"])
    assert tune(script, seconds=-1).exhausted and script.tried == ["5"]


def test_with_no_budget_a_pruned_first_candidate_is_not_the_last(tune):
    assert tune(Scripted(["1 spills", "4"]), seconds=-1).winner()[0].source == "4"


def test_a_close_rival_takes_a_region_where_the_whole_plan_gains(tune):
    script = Scripted(["5", "5.1", "5.2 inaccurate", "9"])
    script.made = {candidate.digest: candidate for candidate in script.rounds[0]}
    in_place = {"5": 50, "5.1": 45, "5.2 inaccurate": 40, "9": 30}
    context = InContext({"a": tune(script)}, {"a": script}, lambda plans: [in_place[p["a"].source] for p in plans])
    chosen = {"a": script.rounds[0][0]}
    assert context.refined(chosen, {"a": 1.0}, time.monotonic() + 60)["a"].source == "5.1"
    assert context.refined(chosen, {"a": 1.0, "b": 99.0}, time.monotonic() + 60) is chosen


def test_builders_take_the_lowest_rank_first(monkeypatch):
    monkeypatch.setattr(builders, "cores", lambda: 1)
    gate, order = threading.Event(), []
    monkeypatch.setattr(builders.Builders, "_build", lambda self, name, graph: (gate.wait(), order.append(name)))
    pool = builders.Builders(None, None, False)
    futures = [pool.submit(name, None, rank) for rank, name in ((0, "a"), (7, "d"), (2, "b"), (2, "c"), (3, "dropped"))]
    futures.pop().cancel()
    gate.set()
    wait(futures)
    assert order == ["a", "b", "c", "d"]


def test_an_interrupted_search_resumes(tune):
    rounds = (["6", "5", "4"], ["3", "2"])
    with pytest.raises(KeyboardInterrupt):
        tune(first := Scripted(*rounds, interrupt_after=4))
    assert tune(second := Scripted(*rounds)).winner()[0].source == "2"
    assert sorted(first.tried + second.tried) == ["2", "3", "4", "5", "6"]


def test_a_store_that_cannot_be_read_is_left_alone():
    path = Store().path
    with sqlite3.connect(path) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(BurnishError, match="newer Burnish"):
        Store()
    path.write_text("not a database" * 100)
    with pytest.raises(BurnishError, match="Cannot use the store"):
        Store()
    assert path.read_text().startswith("not a database")


def test_a_region_goes_to_inductor_where_that_is_clearly_faster(tmp_path, monkeypatch):
    text = DENSE.replace("self.norm(self.linear(x) * scale).softmax(-1)", "(x * scale).sin().cos().abs().sqrt().tanh()")
    problem = FileProblem(name="p", path=write(tmp_path / "p.py", text), settings=Settings())
    monkeypatch.setattr(planning, "LONG_PLAN", 1)
    with Workshop("cpu") as workshop, workshop.judge(problem) as judge:
        survey = judge.survey()
        planner = planning.Planner(workshop, judge, survey, survey.graph, time.monotonic() + 600, lambda text: None)
        planner.layout = cut(survey.graph, lambda node: True)
        (region,) = planner.layout.regions
        key, scope = region.graph.digest, Scope(survey.graph, region)
        planner.reports[key] = RegionResult(label="", where="", repeats=1, before=1.0)
        tuners = {key: Tuner(scope, Scripted(), judge, None, workshop.store, "", lambda trial: None)}
        for seconds, chosen in ((0.99, False), (0.5, True)):
            monkeypatch.setattr(judge, "race", lambda *_, seconds=seconds: [Timing(plain=1.0), Timing(plain=seconds)])
            planner._ask_inductor(tuners)
            assert bool(planner.chosen) == chosen
        assert "torch.compile(run" in planner.plan().modules["region_0"] and planner.verdict(planner.plan()).accepted


def test_one_region_may_overlap_where_the_whole_plan_would_lose(tune):
    launch = "def run(): kernel[(1,)]()"
    scripts = {key: Scripted([f"5 {key} {launch}"]) for key in "ab"}
    for script in scripts.values():
        script.made = {own.digest: own for own in script.rounds[0]}
        script.overlapping = lambda plain: plain.followed_by("overlapped")

    def seconds(plan):
        return 100 - 5 * ("overlapped" in plan["a"].source) + 10 * ("overlapped" in plan["b"].source)

    context = InContext({key: tune(own) for key, own in scripts.items()}, scripts, lambda plans: [*map(seconds, plans)])
    chosen = context.overlapped({key: own.first()[0] for key, own in scripts.items()})
    assert seconds(chosen) == 100 and seconds(context.refined(chosen, {"a": 1, "b": 1}, math.inf)) == 95


def test_checks_share_the_card_and_a_timing_waits_for_them_all(tmp_path):
    path, timed = tmp_path / "lock", threading.Event()

    def time_something():
        with lock.exclusive(path):
            timed.set()

    with lock.shared(path):
        with lock.shared(path):
            threading.Thread(target=time_something, daemon=True).start()
        assert not timed.wait(0.2)
    assert timed.wait(30)


def test_checks_that_keep_coming_do_not_starve_a_timing(tmp_path):
    path, order = tmp_path / "lock", []

    def take(kind):
        with kind(path):
            order.append(kind)

    threads = [threading.Thread(target=take, args=[kind], daemon=True) for kind in (lock.exclusive, lock.shared)]
    with lock.shared(path):
        for thread in threads:
            thread.start()
            thread.join(0.2)
    for thread in threads:
        thread.join(30)
    assert order == [lock.exclusive, lock.shared]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [([20, 21, 900, 20, 2100], 20), ([20, 700, 900, 20, 2100], None), ([3000] * 5, None)],
    ids=["mostly clear", "mostly interrupted", "too long to tell"],
)
def test_samples_that_another_process_interrupted_rank_nothing(samples, expected):
    race, clock = timing.Race("cuda", both_ways=False), itertools.cycle(samples)
    race.entries, race.peaks = {(0, "in_graph"): None}, [None]
    race.clock = lambda calls: [next(clock) / 1e6 for _ in calls]
    found = race.beside_others(0)
    assert (found and round(found[0].seconds * 1e6)) == expected


class HostBound:
    """A judge on whose card every contender takes 1 s in a graph, and 5 s as a plain call unless it replays itself."""

    def __init__(self, outcome):
        self.outcome = outcome

    def check(self, scope, contender):
        return Verdict(outcome=self.outcome if isinstance(contender, Candidate) else "accepted")

    def race(self, scope, contenders, seconds):
        return [Timing(in_graph=1, plain=1.2 if "REPLAY" in getattr(own, "source", "") else 5) for own in contenders]


@pytest.mark.parametrize("baseline", ["eager", "torch.compile"])
@pytest.mark.parametrize("outcome", ["accepted", "wrong"])
def test_a_baseline_that_wins_only_inside_a_graph_is_replayed_from_one(baseline, outcome):
    graph, judge = Subject(lambda x: x.sin() * 2, torch.randn(4)).graph, HostBound(outcome)
    result = Result.model_construct(regions=[RegionResult(label="sin", where="", repeats=1, chosen="ours")], notes=[])
    winner = optimize._replayed_if_faster(result, baseline, judge.race(None, [baseline], 0)[0], graph, judge)
    if outcome == "wrong":
        assert winner == baseline and result.candidate is None
    else:
        assert winner is result.candidate and winner.load().REPLAY and result.regions[0].chosen is None
        assert ("torch.compile(" in winner.source) == (baseline == "torch.compile")


def test_searches_share_a_zygote_and_none_leaves_a_worker_behind(monkeypatch):
    with Nursery("runs") as first, Nursery("runs") as second:
        mine, theirs = first.spawn(), second.spawn()
        assert mine.call(os.getppid, seconds=60) == theirs.call(os.getppid, seconds=60)
        first.close()
        with pytest.raises(WorkerFailure, match="died"):
            mine.call(time.sleep, 30, seconds=60)
        monkeypatch.setenv("SETTING", "new")
        with Nursery("runs") as third:
            assert third.spawn().call(os.getenv, "SETTING", seconds=60) == "new"
        assert theirs.call(os.getenv, "SETTING", seconds=60) is None
