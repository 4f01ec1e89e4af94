from dataclasses import replace

import pytest

from benchmarks.parts.kueue import Outcome, compare

SWAP = Outcome(racks=2, seconds=3.0, restarted=0, others=18, preempted=0)
EVICTION = Outcome(racks=2, seconds=9.0, restarted=31, others=22, preempted=1)


def test_both_sides_are_told_in_the_same_terms():
    row = compare("fault", SWAP, EVICTION)

    assert row.met
    assert row.measured.endswith(
        "alone: 9.0 s, 2 racks, 31 healthy pods restarted, 1 of 22 other jobs preempted"
    )


@pytest.mark.parametrize("flaw", [{"racks": 3}, {"restarted": 1}, {"preempted": 1}])
def test_a_repair_that_costs_more_than_its_own_pod_misses_the_target(flaw):
    assert compare("fault", replace(SWAP, **flaw), EVICTION).met is False
