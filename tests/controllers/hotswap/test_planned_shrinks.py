"""A job with a least size goes without a slice that must leave its nodes, and has nowhere to go."""

import pytest

from rackward.analysis.story import tell
from rackward.analysis.windows import remaining, window_of
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.jobs import Terms
from support.recording import Recording
from support.scenario import Scenario, span

HOUR = 3600


def training(racks="a b c d", terms=None, restart_safe=True, min_nodes=32):
    s = Recording(racks)
    s.submit("llm", 64, terms, slice=16, min_nodes=min_nodes, restart_safe=restart_safe)
    return s


def window(s, *racks, after=0):
    return s.tell(*(f.MaintenanceRequested(rack, s.world.now + after) for rack in racks))


def story(s):
    return "\n".join(line for entry in s.entries for line in tell(entry, s.cluster))


def fate(s, rack):
    [job] = remaining(s.cluster, rack, s.world.now, s.world.now + HOUR)
    return f"{job.fate} {job.why}"


def test_it_saves_and_shrinks_in_time_for_a_window_and_grows_back():
    s = training()
    window(s, "b", after=HOUR)
    assert fate(s, "b") == "moves to another rack, or out by shrinking if none has room"
    assert not s.wait(HOUR - 1000).of(d.PlanStarted)

    decided = s.wait(1000)

    assert decided.jobs(d.StopOrdered) == ["llm"]
    assert decided.one(d.JobResized).reason.text == (
        "b has a maintenance window, and no other rack has room; its least size is 32"
    )
    assert "llm is to save, stop and go on without 1 slice" in story(s)
    assert decided.one(d.MaintenanceOpened).remaining == ()
    assert s.on_host("llm") == [*span("a", 1, 16), *span("d", 1, 16), *span("c", 1, 16)]
    s.tell(f.RackResumeRequested("b"))
    s.wait(HOUR)
    assert (s.state("llm"), len(s.on_host("llm"))) == ("running", 64)


def test_it_stops_once_to_move_the_slice_that_has_room_and_drop_the_other():
    s = training("a b c d e")
    window(s, "a", "b", after=HOUR)
    s.wait(HOUR)

    assert s.racks("llm") == {"c": 16, "d": 16, "e": 16}
    assert s.log.jobs(d.StopOrdered) == ["llm"]


def test_it_stays_at_its_least_size():
    s = training(min_nodes=48)
    window(s, "a")
    s.wait(HOUR)
    window(s, "b")

    assert not s.wait(HOUR).of(d.PlanStarted)
    assert (len(s.nodes("llm")), fate(s, "b")) == (48, "moves once another rack has room")


@pytest.mark.parametrize(
    ("a", "b", "emptied"), [(2 * HOUR, HOUR, {"b"}), (HOUR, HOUR, set()), (60, 30, set())]
)
def test_with_two_windows_and_one_slice_to_spare_only_the_shrink_that_comes_is_promised(a, b, emptied):
    s = training(min_nodes=48)
    s.tell(f.MaintenanceRequested("a", s.world.now + a), f.MaintenanceRequested("b", s.world.now + b))
    told = {rack: window_of(s.cluster, s.cluster.racks[rack]).remaining[0].why for rack in "ab"}

    s.wait(3 * HOUR)

    assert {rack for rack in told if "by shrinking" in told[rack]} == emptied
    assert told.keys() - s.racks("llm").keys() == emptied


@pytest.mark.parametrize("carries_on", [True, False])
def test_one_that_may_not_be_stopped_shrinks_only_if_it_carries_on(carries_on):
    s = training(terms=Terms(carries_on=carries_on), restart_safe=False)
    assert fate(s, "a").startswith("moves out by shrinking" if carries_on else "stays")
    window(s, "a")
    s.wait(HOUR)

    assert len(s.on_host("llm")) == (48 if carries_on else 64)
    assert not s.log.of(d.StopOrdered)


def test_a_window_that_ends_while_it_saves_calls_the_shrink_off():
    s = training()
    assert window(s, "a").one(d.PlanStarted).drops == (0,)

    assert s.tell(f.RackResumeRequested("a")).of(d.PlanAbandoned)
    s.wait(HOUR)
    assert (s.state("llm"), s.log.of(d.JobResized)) == ("running", [])


@pytest.mark.parametrize("node", ["a01", "d01"])
def test_a_fault_while_it_saves_is_repaired_and_the_rack_still_emptied(node):
    s = training()
    window(s, "a")
    s.break_nodes(node)
    s.wait(HOUR)

    assert (s.state("llm"), s.racks("llm")) == ("running", {"b": 16, "c": 16, "d": 16})


def test_a_drain_with_no_deadline_costs_no_slice_and_says_what_is_left():
    s = training()
    s.drain(*span("a", 1, 4))
    s.wait(24 * HOUR)

    assert len(s.nodes("llm")) == 64
    assert "the drain for llm is only partly done: it is still on a03, a04, which it" in story(s)
    assert "is complete" not in story(s)


def test_nodes_that_are_to_go_down_cost_a_slice_only_when_that_is_near():
    s = training()
    due = s.world.now + 24 * HOUR
    s.tell(*(f.SignalRaised(node, "aws:maintenance", "drain", due=due) for node in span("a", 1, 4)))
    assert not s.wait(23 * HOUR).of(d.JobResized)

    s.wait(HOUR - 60)

    assert s.racks("llm") == {"b": 16, "c": 16, "d": 16}


def test_observe_mode_advises_it_once():
    s = Scenario("a b", mode="observe")
    s.hosted("llm", [*span("a", 1, 16), *span("b", 1, 16)], slice=16, min_nodes=16, restart_safe=True)
    window(s, "a")
    s.wait(HOUR)

    assert s.log.one(d.ActionAdvised).action == "shrink"
