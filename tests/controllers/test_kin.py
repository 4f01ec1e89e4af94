"""Slices that their host keeps apart, as Kubernetes does under `exclusive-topology`, never share a rack."""

import random
from itertools import combinations

import pytest

from rackward.analysis.status import status_of
from rackward.events import decisions as d
from rackward.events.jobs import Kin, Limits, RoleSpec, Terms
from support.scenario import Scenario, span

ALONE = Kin(("sets",), "sets", "its annotation")
SOCIABLE = Kin(("sets",))


def submit(s, name, nodes, kin=ALONE, **spec):
    return s.submit(name, nodes, Terms(kin=kin), **spec)


def reason(s, name):
    return status_of(s.cluster).jobs[name].reason


def test_jobs_that_are_placed_in_one_pass_get_a_rack_each_and_others_fill_those_racks():
    s = Scenario("a b")
    s.pause()
    for name in ("one", "two", "three"):
        submit(s, name, 4)
    s.submit("plain", 4)

    s.resume()

    assert [s.racks(name) for name in ("one", "two", "three", "plain")] == [{"a": 4}, {"b": 4}, {}, {"a": 4}]
    assert "its annotation keeps it out of" in reason(s, "three")
    s.finish("two")
    assert s.racks("three") == {"b": 4}


def test_a_job_that_only_its_kin_keep_waiting_holds_no_nodes():
    s = Scenario("a")
    submit(s, "one", 4)
    submit(s, "two", 4)

    s.wait(86_400)

    assert not s.log.of(d.NodesHeld)


@pytest.mark.parametrize(("first", "second"), [(ALONE, SOCIABLE), (SOCIABLE, ALONE)])
def test_it_is_enough_that_one_of_two_asks_to_be_alone(first, second):
    s = Scenario("a")
    submit(s, "one", 4, first)

    submit(s, "two", 4, second)
    submit(s, "stranger", 4, Kin(("others",), "others"))

    assert (s.state("two"), s.state("stranger")) == ("queued", "running")
    whose = "its annotation" if second is ALONE else "other workloads have its annotation, which"
    assert f"since {whose} keeps it out of a" in reason(s, "two")


def test_a_role_that_is_alone_shares_no_rack_with_another_role_whose_slices_do_share():
    s = Scenario("a b c")
    roles = (RoleSpec("prefill", 4, 2), RoleSpec("decode", 8, 4))

    s.submit("serve", 12, Terms(roles=(Limits(kin=ALONE), Limits(kin=SOCIABLE))), roles=roles)
    submit(s, "next", 2, SOCIABLE)

    racks = [name[0] for name in s.nodes("serve")]
    assert len({racks[0], racks[2], racks[4]}) == 3 and racks[4] == racks[8]
    assert s.racks("next") == {racks[4]: 2}


def test_two_slices_that_move_at_once_do_not_take_the_same_rack():
    s = Scenario({"a": 4, "b": 4, "c": 18, "d": 18})
    submit(s, "one", 4)
    submit(s, "two", 4)

    s.break_nodes("a01", "b01")
    s.wait(60)

    assert {*s.racks("one"), *s.racks("two")} == {"c", "d"}


def test_defrag_moves_no_job_beside_its_kin():
    s = Scenario("a b", spares=0)
    submit(s, "one", 4, restart_safe=True)
    submit(s, "two", 4, restart_safe=True)

    s.submit("large", 16, priority=1)
    s.wait(600)

    assert s.racks("one").keys().isdisjoint(s.racks("two"))


def test_a_slice_that_the_host_dictates_may_fill_a_rack_but_no_more():
    s = Scenario("a b")

    submit(s, "full", 18, slice=18)
    rejected = submit(s, "over", 19, slice=19).one(d.JobRejected)

    assert s.nodes("full") == span("a", 1, 18)
    assert rejected.reason.text == "its annotation keeps 19 nodes in one rack, and a rack has 18"


@pytest.mark.parametrize("seed", range(12))
def test_through_faults_and_defrag_no_rack_has_slices_that_clash(seed):
    s, dice, live = Scenario("a b c d e", defrag_after=1), random.Random(seed), {}
    for step in range(60):
        roll = dice.random()
        if roll < 0.5:
            size, kin = dice.choice([2, 4, 8, 16]), dice.choice([ALONE, ALONE, SOCIABLE, None])
            live[name := f"j{step}"] = kin
            nodes, priority = size * dice.choice([1, 2]), dice.randrange(3)
            submit(s, name, nodes, kin, slice=size, restart_safe=True, priority=priority)
        elif roll < 0.75 and live:
            s.cancel(name := dice.choice(sorted(live)))
            del live[name]
        else:
            s.fail(*dice.sample(span(dice.choice("abcde"), 1, 18), 2))
        s.wait(400)
        slices = [
            (rack, kin)
            for name, kin in live.items()
            if kin and (job := s.cluster.jobs[name]).nodes
            for first in job.slice_starts
            for rack in s.cluster.racks_of(job, job.ranks_of(first))
        ]
        assert not [a for a, b in combinations(slices, 2) if a[0] == b[0] and a[1].clashes(b[1])]
