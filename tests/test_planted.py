"""Every planted candidate gets the verdict that it deserves, for the reason that it was planted for."""

import re

import pytest
from checking import check, text
from planted import PROBLEMS, RIGHT, WRONG


def _case(planted):
    marks = [pytest.mark.gpu] * planted.gpu + [pytest.mark.triton] * planted.triton
    return pytest.param(planted, marks=marks, id=f"fault {planted.fault}: " * bool(planted.fault) + planted.name)


@pytest.mark.parametrize("planted", map(_case, sorted(RIGHT + WRONG, key=lambda p: list(PROBLEMS).index(p.problem))))
def test_verdict(planted):
    finding = check(planted.problem, planted.source, **planted.rules)
    assert finding.accepted == (planted in RIGHT), text(finding)
    assert re.search(planted.says, text(finding))
    if finding.outcome not in ("accepted", "wrong"):  # a slip in a planted file would be rejected too
        assert planted.says or "illegal" in planted.name, text(finding)
