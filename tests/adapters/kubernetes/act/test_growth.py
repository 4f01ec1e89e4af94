"""Where the pods go that are added to a running gang."""

import pytest

from rackward.adapters.kubernetes.act.growth import choose_nodes
from rackward.events.jobs import JobSpec, Terms
from rackward.events.roles import one_role
from rackward.state.records import Job


def racks_of_added(size, slice, idle, spread=False, excluded=()):
    """Four ranks run in rack a, and each rack keeps two spares. A node's name starts with its rack."""
    spec = JobSpec(name="j", nodes=size, spread=spread)
    job = Job("j", spec, Terms(excluded=excluded), 0, 0.0, "", roles=one_role(size, slice))
    there = {rank: f"a-busy{rank}" for rank in range(4)}
    free = {rack: [f"{rack}{n}" for n in range(count)] for rack, count in idle.items()}
    nodes = choose_nodes(job, there, free, dict.fromkeys(there.values(), "a"), 2)
    chosen = list(filter(None, nodes))
    assert nodes[:4] == [None] * 4 and len(set(chosen)) == len(chosen) and not {*chosen} & {*excluded}
    return "".join(name[0] if name else "-" for name in nodes[4:])


@pytest.mark.parametrize(
    ("size", "slice", "idle", "racks"),
    [
        (8, 8, {"a": 6, "b": 18}, "aaaa"),
        (8, 8, {"a": 5, "b": 18}, "----"),  # that would take a spare
        (8, 4, {"a": 14, "b": 6}, "aaaa"),
        (8, 4, {"a": 5, "b": 18, "c": 7}, "cccc"),
        (12, 6, {"a": 8, "b": 18}, "aabbbbbb"),  # the slice that has begun goes first
        (12, 4, {"a": 6, "b": 5}, "aaaa----"),
    ],
)
def test_a_slice_is_completed_in_its_rack_and_a_new_one_gets_one_rack(size, slice, idle, racks):
    assert racks_of_added(size, slice, idle) == racks


def test_a_gang_that_spreads_gets_another_rack_for_a_new_slice():
    assert racks_of_added(8, 4, {"a": 14, "b": 18}, spread=True) == "bbbb"


def test_nodes_that_do_not_suit_its_pods_are_passed_over():
    assert racks_of_added(6, 6, {"a": 4}, excluded=("a0", "a1")) == "aa"
    assert racks_of_added(6, 6, {"a": 4}, excluded=("a0", "a1", "a2")) == "--"
