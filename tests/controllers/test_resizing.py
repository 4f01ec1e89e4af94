"""A job with a least size shrinks, starts small and grows back, by whole slices."""

import pytest

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.jobs import Terms
from rackward.events.sizes import without_slices
from support.scenario import Scenario, span

CARRIES_ON = Terms(carries_on=True)


def shrunk(terms=CARRIES_ON, **spec):
    """Its rack a has lost three nodes, and no other rack is free."""
    s = Scenario("a b c")
    s.submit("llm", 48, slice=16, min_nodes=20, **spec)
    s.set_terms("llm", terms)
    s.break_nodes("a01")
    s.wait(600)
    s.break_nodes("a02")
    s.wait(600)
    return s, s.break_nodes("a03")


def saves(s, step, every=3600.0):
    at = f.StepAt(step, 0.0)
    launched = f.RanksLaunched("llm", "launcher", 0, "running")
    return s.tell(launched, f.ProgressSeen("llm", at, saved=at, save_every=every))


def test_the_last_slices_fill_the_holes():
    assert without_slices("aabbccdd", 2, {0}) == list("ddbbcc")
    assert without_slices("aabbccdd", 2, {2, 6}) == list("aacc")
    assert without_slices("aabbccdd", 2, {0, 2}) == list("ccdd")


def test_a_job_goes_on_without_the_slice_that_has_no_spare_left():
    s, decided = shrunk()

    assert (decided.one(d.JobResized).was, decided.of(d.JobDegraded)) == (48, [])
    assert s.state("llm") == "running"
    assert s.nodes("llm") == [*span("c", 1, 16), *span("b", 1, 16)]


def test_the_nodes_that_it_leaves_go_to_other_jobs():
    s, _ = shrunk()
    s.submit("small", 3)

    assert s.racks("small") == {"a": 3}


def test_it_never_goes_below_its_least_size_in_whole_slices():
    s, _ = shrunk()
    for node in span("b", 1, 3):
        s.wait(600)
        s.break_nodes(node)

    assert s.state("llm") == "degraded"
    assert len(s.log.of(d.JobResized)) == 1


def test_a_free_rack_is_better_than_shrinking():
    s = Scenario("a b c")
    s.submit("llm", 32, slice=16, min_nodes=16)

    decided = s.break_nodes("a01", "a02", "a03")

    assert decided.of(d.SliceMoved)
    assert not decided.of(d.JobResized)


def test_other_slices_are_repaired_in_the_same_commit():
    s = Scenario("a b c d e f g h i j")
    s.submit("llm", 160, slice=16, min_nodes=16)
    s.break_nodes("a01", "a02")
    s.wait(600)

    s.break_nodes("a03", "j01")

    assert s.nodes("llm")[:16] == ["j17", *span("j", 2, 16)]


def test_it_grows_back_no_sooner_than_that_pays():
    s, _ = shrunk()
    s.mend("a03")
    s.bring_back("a03")

    assert not s.wait(119).of(d.JobResized)  # 32 nodes lose a minute, which 16 make up in two
    assert s.wait(2).of(d.JobResized)
    assert s.racks("llm") == {"a": 16, "b": 16, "c": 16}
    assert not s.log.of(d.StopOrdered)


def test_it_does_not_grow_just_before_its_time_limit():
    s, _ = shrunk(time_limit=1400.0)
    s.mend("a03")

    assert not s.wait(190).of(d.PlanStarted)


def test_a_job_that_saves_on_a_signal_is_stopped_first():
    s, _ = shrunk(Terms(), signal="USR1")
    s.mend("a03")

    decided = s.wait(3600)

    assert decided.jobs(d.StopOrdered) == ["llm"]
    assert len(s.nodes("llm")) == 48


def test_a_job_that_loses_a_rank_while_it_saves_is_repaired_before_it_grows():
    s, _ = shrunk(Terms(), signal="USR1", checkpoint_time=600.0)
    s.mend("a03")
    s.wait(700)
    assert s.cluster.jobs["llm"].stop

    s.break_nodes("b01")
    s.wait(7200)

    assert all(all(each.nodes) for each in s.log.of(d.JobResized)[1:])
    assert (s.state("llm"), len(s.nodes("llm"))) == ("running", 48)


def test_a_job_that_would_lose_work_stays_small():
    s, _ = shrunk(Terms())
    s.mend("a03")

    assert not s.wait(86_400).of(d.PlanStarted)


def test_the_rack_is_kept_until_the_next_regular_checkpoint():
    s, _ = shrunk(Terms())
    s.mend("a03")
    saves(s, 100)
    assert not s.wait(3599).of(d.JobResized)
    s.submit("later", 8)
    assert s.state("later") == "queued"

    assert saves(s, 200).of(d.JobResized)
    assert not s.log.of(d.StopOrdered)


def test_a_checkpoint_that_does_not_come_frees_the_rack():
    s, _ = shrunk(Terms())
    s.mend("a03")
    saves(s, 100)
    s.wait(1800)
    s.submit("later", 8)

    assert s.wait(3600).one(d.PlanAbandoned).reason.code == "no_checkpoint"
    assert s.state("later") == "running"


def test_a_repair_comes_before_a_growth_that_waits():
    s, _ = shrunk(Terms())
    s.mend("a03")
    saves(s, 100)
    s.wait(1800)

    assert s.break_nodes("b01", "b02", "b03").one(d.SliceMoved).rack == "a"


@pytest.mark.parametrize("priority", [-1, 0, 1])
def test_growth_stops_no_job_and_holds_the_rack_against_later_ones(priority):
    s, _ = shrunk()
    s.submit("first", 3, priority=priority, restart_safe=True)
    s.mend("a03")
    s.wait(7200)
    s.submit("later", 3, restart_safe=True)
    assert (s.state("first"), s.state("later")) == ("running", "queued")

    s.finish("first")

    assert len(s.nodes("llm")) == 48
    assert not s.log.of(d.StopOrdered)
    assert s.cluster.pools["default"].hold is None


def test_a_waiting_job_of_higher_priority_gets_the_rack_first():
    s, _ = shrunk()
    s.submit("urgent", 16, priority=5)
    s.wait(3600)

    s.mend("a03")
    s.wait(3600)

    assert (s.state("urgent"), len(s.nodes("llm"))) == ("running", 32)


def test_it_starts_as_large_as_fits_and_grows_by_all_that_comes_free():
    s = Scenario("a b c d")
    s.submit("other", 32)

    assert (
        s.submit("llm", 64, CARRIES_ON, slice=16, min_nodes=16).one(d.JobPlaced).reason.code == "starts_small"
    )
    assert len(s.nodes("llm")) == 32
    s.finish("other")

    assert len(s.wait(3600).one(d.JobResized).nodes) == 64


def test_only_its_least_size_must_fit_the_pool():
    s = Scenario("a b")
    s.submit("llm", 64, slice=16, min_nodes=32)
    s.submit("huge", 64, slice=16, min_nodes=48)

    assert (s.state("llm"), s.log.jobs(d.JobRejected)) == ("running", ["huge"])
    assert not s.wait(7200).of(d.NodesHeld)


def test_a_defrag_clears_racks_for_the_least_size():
    s = Scenario("a b")
    s.running("x", 4, "a", restart_safe=True)
    s.running("y", 4, "b", restart_safe=True)
    s.submit("llm", 32, slice=16, min_nodes=16)

    s.wait(900)

    assert len(s.nodes("llm")) == 16


def test_a_backend_that_cannot_resize_gets_the_job_whole():
    s, decided = shrunk(Terms(fixed_size="it is a StatefulSet"))

    assert decided.of(d.JobDegraded)
    assert not s.log.of(d.JobResized)


def test_a_requeued_job_asks_for_its_full_size_again():
    s, _ = shrunk()
    s.break_nodes("b01", "b02", "b03")
    s.wait(86_400)

    assert (s.state("llm"), s.cluster.jobs["llm"].spec.nodes) == ("queued", 48)


def test_observe_mode_advises_the_shrink():
    s = Scenario({"a": 16, "b": 16}, mode="observe")
    s.hosted("llm", [*span("a", 1, 16), *span("b", 1, 16)], slice=16, min_nodes=16)

    assert s.fail("a01").one(d.ActionAdvised).action == "shrink"
