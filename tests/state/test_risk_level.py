"""The level orders nodes as their risks do, whatever the date."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackward.state.records import Fault, Node
from rackward.state.risk import HALF_LIFE, NO_RISK, risk, risk_level

YEAR = 365 * 86_400


@given(st.lists(st.floats(0, 5 * YEAR), min_size=1, max_size=8), st.sampled_from([0, 57 * YEAR, 500 * YEAR]))
def test_the_level_gives_the_risk_at_any_later_time(times, epoch):
    faults = tuple(Fault(epoch + at, "", "") for at in sorted(times))
    now = faults[-1].at + YEAR
    expected = risk(Node("n", faults=faults), now)
    assert 2 ** (risk_level(faults) - now / HALF_LIFE) == pytest.approx(expected, rel=1e-6, abs=0)


def test_a_shared_fault_is_no_risk_and_one_at_time_zero_is():
    assert risk_level((Fault(5.0, "", "", "network"),)) == NO_RISK < risk_level((Fault(0.0, "", ""),))
