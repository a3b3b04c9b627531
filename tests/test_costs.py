"""The cost model that orders a region's forms and schedules."""

import pytest
import torch
import torch.nn.functional as F
from subjects import Subject

from burnish.compiler.skeletons.rows import RowsSchedule
from burnish.device.cards import TARGETS
from burnish.search import costs
from burnish.search.costs import Advice, Experience, Race, Ranking, Situation, label
from burnish.search.schedules import ScheduleProposer
from burnish.store.store import Store

HERE = Situation("rows", (10.0, 10.0))
OPTIONS = [label(RowsSchedule(rows, 64, 4)) for rows in (1, 2, 4, 8)]


def race(*times, sizes=HERE.sizes):
    return Race(Situation("rows", sizes), {"kind": dict(zip(OPTIONS, times))})


def ranked(*races):
    return Advice(HERE, races).ranked("kind", OPTIONS)


def test_with_no_near_race_the_compilers_order_stands():
    for found in (ranked(), ranked(race(9, 9, 9, 1, sizes=(20.0, 20.0)))):
        assert found.start == 0 and sorted(found.order) == [0, 1, 2, 3]


def test_what_lost_clearly_is_dropped_and_what_is_unknown_is_tried():
    assert ranked(race(20, 10, 10.5), race(200, 100, 104)) == Ranking(1, [1, 2, 3])


def test_a_nearer_race_counts_for_more():
    assert ranked(race(10, 12, sizes=(14.0, 10.0)), race(12, 10, sizes=(11.0, 10.0))).start == 1


@pytest.mark.triton
def test_a_later_search_starts_from_what_an_earlier_one_learned():
    card = TARGETS["a100"]

    def proposer(rows, hurried=True):
        subject = Subject(F.linear, torch.randn(rows, 64).half(), torch.randn(256, 64).half(), card=card)
        (compiler,) = subject.compilers.values()
        return ScheduleProposer(compiler, advice=Experience(Store(), card).advice(compiler.graph), hurried=hurried)

    first = proposer(2048)
    tried = [*first.first(), *first.propose({})]
    times = {own.digest: 1.0 if own is tried[2] else 2.0 for own in tried}
    Experience(Store(), card).learn(first.compiler.graph, first.race(times))
    later = proposer(2560)
    assert later.first()[0].knobs == tried[2].knobs and len([*later.propose({})]) < len(tried) / 2
    assert len([*proposer(2048, hurried=False).propose({})]) == len(tried) - 1


@pytest.mark.triton
def test_no_advice_takes_a_stream_from_its_place():
    subject = Subject(lambda q, k: (q @ k.mT).softmax(-1) @ k, *torch.randn(2, 4, 256, 32).half())
    (compiler,) = subject.compilers.values()
    against = [Race(HERE, {"forms": {"streams": 9.0, "": 1.0}})] * 9
    assert ScheduleProposer(compiler, advice=Advice(HERE, against), hurried=True).roots[0].choice.form.streams


def test_the_races_that_come_with_burnish_serve_hopper_alone():
    assert not Experience(Store(), TARGETS["a100"]).families
    races = [own for family in Experience(Store(), TARGETS["h100"]).families.values() for own in family]
    assert sorted(own.to_json() for own in races) == costs.SHIPPED.read_text().splitlines()
    sizes = Situation.of(Subject(torch.exp, torch.ones(3)).graph).sizes
    assert {len(own.situation.sizes) for own in races} == {len(sizes)}
