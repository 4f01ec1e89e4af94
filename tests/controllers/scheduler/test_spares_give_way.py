"""Spares give way to a job that has waited for them alone, and to one that outranks all that they protect."""

import pytest

from rackward.analysis.drift import drift_of
from rackward.analysis.explain.outlook import of_job
from rackward.analysis.text import to_the_second
from rackward.events import decisions as d
from rackward.events.jobs import Terms
from rackward.state.fences import fence_of
from support.scenario import Scenario, span

either_placer = pytest.mark.parametrize("start", [Scenario.submit, Scenario.hosted])


@either_placer
def test_a_job_of_higher_priority_takes_the_spares_at_once(start):
    s = Scenario("a")
    s.submit("p", 8)
    s.submit("q", 8)

    decided = start(s, "hi", 2, priority=100)
    s.submit("lo", 2, priority=-5, restart_safe=True)

    assert (s.state("hi"), s.state("lo")) == ("running", "queued")
    [given] = decided.of(d.JobPlaced) + decided.of(d.SparesOpened)
    assert given.reason.text == "at priority 100, it outranks every job that the spares of a protect"


def test_it_must_outrank_every_job_that_they_protect():
    s = Scenario("a")
    s.submit("p", 8)
    s.submit("q", 8, priority=100)

    s.submit("hi", 2, priority=100)

    assert s.state("hi") == "queued"


def test_a_job_that_starts_in_the_same_pass_is_protected_too():
    s = Scenario("a")
    s.submit("p", 8)
    s.submit("leaves", 8, priority=9)
    s.submit("q", 8, priority=9)
    s.submit("middle", 2, priority=5)

    assert s.cancel("leaves").jobs(d.JobPlaced) == ["q"]


@either_placer
@pytest.mark.parametrize(("first", "second"), [(9, 9), (12, 6), (6, 12), (16, 2), (2, 16)])
def test_a_pair_that_fills_a_rack_exactly_shares_it_after_hold_after(start, first, second):
    s = Scenario("a")
    s.submit("first", first)
    start(s, "second", second)

    s.wait(600)

    assert s.state("second") == "running"


def test_the_wait_is_recorded():
    s = Scenario("a")
    s.submit("first", 9)
    s.submit("second", 9)
    assert not s.wait(599).of(d.JobPlaced)

    placed = s.wait(1).one(d.JobPlaced)

    assert placed.reason.text == "it has waited 10 min, and only the spares of a were in its way"


def test_the_scheduler_wakes_for_a_job_that_is_not_first_in_line():
    s = Scenario("a b")
    s.running("first", 12, "a")
    s.running("other", 8, "b")
    s.submit("large", 16, Terms(racks=("b",)))
    s.wait(100)
    s.submit("second", 6, Terms(racks=("a",)))

    assert s.wait(599).jobs(d.NodesHeld) == ["large"]
    assert s.wait(1).jobs(d.JobPlaced) == ["second"]


@either_placer
def test_a_job_that_spans_racks_keeps_its_spares_however_long_another_waits(start):
    s = Scenario("a b")
    s.submit("wide", 32)
    start(s, "small", 2)

    s.wait(86_400)

    assert s.state("small") == "queued"


@either_placer
def test_even_those_give_way_to_a_higher_priority(start):
    s = Scenario("a b")
    s.submit("wide", 32)

    start(s, "small", 2, priority=1)

    assert s.state("small") == "running"


def test_a_job_that_spans_racks_starts_without_its_spares_and_gets_them_as_they_come_free():
    s = Scenario("a b")
    s.running("in-a", 2, "a")
    s.submit("wide", 32)
    s.wait(600)
    assert s.state("wide") == "running"
    s.submit("next", 2)
    s.wait(600)

    s.cancel("in-a")

    assert (s.state("next"), s.spares()) == ("queued", ["a01", "a02", "b17", "b18"])


def test_a_job_takes_no_more_spares_than_it_must():
    s = Scenario("a b c")
    s.running("in-a", 16, "a")
    s.running("in-b", 16, "b")
    s.running("in-c", 12, "c")

    s.submit("loose", 5, slice=1, priority=1)

    assert s.racks("loose")["c"] == 4


def test_a_slice_moves_onto_spares_rather_than_stay_degraded():
    s = Scenario("a b")
    s.running("hit", 9, "a")
    s.running("beside", 7, "a")
    s.running("other", 9, "b")

    moved = s.fail("a17", "a18", "a01").one(d.SliceMoved)

    assert moved.reason.text.endswith("and the spares of b give way to it")
    assert s.racks("hit") == {"b": 9}


def waiting_on_host():
    s = Scenario("a")
    s.submit("llm", 16)
    s.hosted("small", 2)
    s.wait(599)
    assert s.state("small") == "queued"
    return s


def test_the_fence_opens_for_that_job_alone_and_its_start_is_no_drift():
    s = waiting_on_host()
    s.foreign("rival", 2)

    opened = s.wait(1).one(d.SparesOpened)

    assert opened.nodes == ("a17", "a18")
    assert (s.state("small"), s.state("rival")) == ("running", "queued")
    assert not s.cluster.pools["default"].opened
    assert not drift_of(s.cluster)


def test_the_nodes_are_spares_again_when_that_job_ends():
    s = waiting_on_host()
    s.foreign("rival", 2)
    s.wait(1)

    s.finish("small")

    assert s.state("rival") == "queued"
    assert fence_of(s.cluster, "a").spares == ("a17", "a18")


@pytest.mark.parametrize("change", [Scenario.pause, lambda s: s.host_says("small", blocked_by="limit")])
def test_the_fence_closes_again_if_the_job_is_not_to_start_after_all(change):
    s = waiting_on_host()
    s.host._first_fit = lambda *_: None  # the host is slow to start it
    s.wait(1)
    assert fence_of(s.cluster, "a").held == {"a17": "small", "a18": "small"}

    assert change(s).one(d.SparesOpened).nodes == ()
    assert (fence_of(s.cluster, "a").held, fence_of(s.cluster, "a").spares) == ({}, ("a17", "a18"))


def test_a_fault_takes_a_spare_that_is_open_to_a_job_that_has_not_started():
    s = waiting_on_host()
    s.host._first_fit = lambda *_: None
    s.wait(1)

    decided = s.fail("a01")

    assert (decided.jobs(d.NodeSwapped), decided.one(d.SparesOpened).nodes) == (["llm"], ())


def test_one_slice_that_its_host_has_scattered_does_not_keep_the_spares_of_every_rack():
    s = Scenario("a b")
    s.hosted("scattered", span("a", 1, 8) + span("b", 1, 8))
    s.submit("next", 10)
    assert s.state("next") == "queued"

    s.wait(600)

    assert s.state("next") == "running"


def test_explain_says_when_they_will_give_way():
    s = Scenario("a")
    s.submit("first", 9)
    s.submit("second", 9)

    outlook = of_job(s.cluster, s.cluster.jobs["second"], s.world.now)

    assert f"the spares, which give way to it from {to_the_second(s.world.now + 600)}" in outlook.would_change


def test_explain_says_when_they_will_not():
    s = Scenario("a b")
    s.submit("wide", 32)
    s.submit("small", 2)
    s.wait(600)

    outlook = of_job(s.cluster, s.cluster.jobs["small"], s.world.now)

    assert "are kept for a job that spans racks" in outlook.summary
    assert not any("give way" in line for line in outlook.would_change)
    assert "submitting it as restart-safe, so that it may borrow spares" in outlook.would_change
    assert "setting `spares` below 2, since only idle spares are in its way" in outlook.would_change
