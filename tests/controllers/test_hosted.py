"""Work beside a host scheduler: hosted and foreign jobs, and how Rackward lets go of them."""

import pytest

from rackward.analysis.status import status_of
from rackward.events import decisions as d
from rackward.events import facts as f
from support.scenario import Scenario, span

either_host = pytest.mark.parametrize("repair", ["rank", "requeue"])


def fragmented(**options) -> Scenario:
    """27 nodes are free, and no rack has 16 of them."""
    s = Scenario("a b", **options)
    s.foreign("fixed", span("a", 1, 6))
    s.hosted("eval", span("b", 1, 3), restart_safe=True)
    return s


def degraded(**options) -> Scenario:
    """Rackward holds the 15 nodes that `llm` has left, and has no other for it."""
    s = Scenario({"a": 16}, **options)
    s.hosted("llm", 16)
    s.break_nodes("a01")
    assert s.state("llm") == "degraded"
    return s


# Adoption and spares


def test_a_hosted_job_is_adopted_where_it_runs_and_left_alone():
    s = Scenario("a b")

    adopted = s.hosted("llm", span("b", 3, 18)).one(d.JobAdopted)
    s.wait(3600)

    assert list(adopted.nodes) == s.nodes("llm") == span("b", 3, 18)
    assert s.spares() == ["b01", "b02"]
    assert not s.host.calls


def test_a_slice_that_the_host_split_runs_on_and_is_made_local_by_its_repair():
    s = Scenario("a b c")
    s.hosted("llm", span("a", 1, 8) + span("b", 1, 8))
    s.wait(3600)
    assert s.racks("llm") == {"a": 8, "b": 8}

    s.break_nodes("a01")

    assert list(s.racks("llm").values()) == [16]
    assert s.state("llm") == "running"


def test_a_job_that_may_not_be_stopped_moves_its_slice_once_no_rank_of_it_is_left_running():
    s = Scenario({"a": 4, "b": 4})
    s.submit("llm", 4)
    s.host_says("llm", stoppable=False)
    s.evict("llm", "a01")
    s.signal("a01", "cordon")
    assert s.state("llm") == "degraded"

    s.fleet.take_off(s.fleet.jobs["llm"], "held", s.world.now)
    s.fleet.tell(s.fleet.jobs["llm"], s.world.now)
    s.wait(60)

    assert (s.racks("llm"), s.state("llm")) == ({"b": 4}, "running")


def test_a_split_slice_that_may_not_be_stopped_gets_a_node_in_one_of_its_racks():
    s = Scenario("a b c")
    s.hosted("llm", span("a", 1, 8) + span("b", 1, 8))
    s.foreign("other", span("a", 9, 18))
    s.host_says("llm", stoppable=False)
    s.evict("llm", "a01")

    swap = s.signal("a01", "cordon").one(d.NodeSwapped)

    assert (swap.rack, s.racks("llm"), s.state("llm")) == ("b", {"a": 7, "b": 9}, "running")


@pytest.mark.parametrize(
    "spec", [{"kind": "foreign", "restart_safe": True}, {}, {"restart_safe": True, "interactive": True}]
)
def test_the_host_keeps_other_work_off_the_spares_until_their_job_ends(spec):
    s = Scenario("a b")
    s.hosted("llm", 32)

    s.hosted("small", 2, **spec)
    s.wait(7200)
    assert s.on_host("small") == []

    s.finish("llm")
    assert s.state("small") == "running"
    assert not s.host.fences


def test_fenced_spares_are_still_lent():
    s = Scenario("a")
    s.hosted("llm", 16)

    s.hosted("small", 2, restart_safe=True)

    assert s.nodes("small") == s.spares() == ["a17", "a18"]


def test_with_lending_off_the_spares_stay_idle():
    s = Scenario("a", lend_spares=False)
    s.hosted("llm", 16)

    s.hosted("small", 2, restart_safe=True)

    assert s.on_host("small") == []


def test_only_the_spares_of_a_rack_are_fenced():
    s = Scenario("a")
    s.hosted("llm", 8)

    for number in range(10):
        s.foreign(f"small-{number}", 1)

    assert len(s.fleet.on_node) == 16


def test_nodes_owed_as_spares_are_not_refilled_when_their_work_ends():
    s = Scenario("a")
    s.foreign("early", 2, duration=100)
    s.hosted("llm", 16)
    s.foreign("next", 2)

    s.wait(101)

    assert (s.spares(), s.state("next")) == (["a01", "a02"], "queued")


def test_a_job_that_the_host_requeues_is_adopted_again_where_it_restarts():
    s = Scenario("a b")
    s.hosted("llm", span("b", 1, 16))

    s.host.requeue(s.fleet.jobs["llm"], s.world.now)
    s.wait(120)

    assert (s.state("llm"), s.racks("llm")) == ("running", {"a": 16})
    assert s.spares() == ["a17", "a18"]
    assert list(s.host.fences) == ["a"]


# Repair, reclaim and defrag


@either_host
def test_a_hosted_job_gets_a_spare_while_a_rival_waits_for_its_nodes(repair):
    s = Scenario("a", repair=repair, delay=5)
    s.hosted("llm", 16)
    s.foreign("rival", 4, priority=9)

    s.break_nodes("a05")
    s.wait(60)

    assert s.on_host("llm") == [*span("a", 1, 4), "a17", *span("a", 6, 16)]
    assert (s.state("llm"), s.state("rival")) == ("running", "queued")


@pytest.mark.parametrize("seed", range(10))
def test_a_slow_refusing_host_repairs_a_hosted_job_and_not_a_foreign_one(seed):
    s = Scenario("a b c", repair="requeue", delay=1, refuse=0.3)
    s.host.random.seed(seed)
    s.hosted("llm", 32)
    s.foreign("other", span("c", 1, 16))
    s.wait(60)
    s.foreign("rival", 8)

    s.break_nodes("b03", "c03")
    s.wait(120)

    assert s.state("llm") == "running"
    assert set(s.nodes("llm")) == {*span("a", 1, 16), *span("b", 1, 17)} - {"b03"}
    assert s.on_host("other") == span("c", 1, 16)
    assert not s.host.asked_about("other")


def test_a_job_that_its_host_cannot_repair_is_left_to_the_host():
    s = Scenario("a")
    s.hosted("llm", 16, restart_safe=True)
    s.host_says("llm", repair="none")

    s.break_nodes("a01")
    s.wait(7200)

    assert not s.host.calls


@either_host
def test_a_reclaimed_borrower_goes_back_to_the_hosts_queue(repair):
    s = Scenario("a", repair=repair, delay=1)
    s.hosted("llm", 16)
    s.hosted("small", 2, restart_safe=True)
    s.foreign("rival", 1, priority=9)

    assert s.break_nodes("a01").jobs(d.StopOrdered) == ["small"]
    s.wait(60)
    assert s.nodes("llm") == ["a17", *span("a", 2, 16)]
    assert s.state("small") == s.state("rival") == "queued"

    s.mend("a01")
    assert s.nodes("small") == ["a01", "a18"]


@either_host
def test_defrag_clears_a_rack_for_a_pending_job_and_no_rival_takes_it(repair):
    s = fragmented(repair=repair, delay=1)
    s.hosted("llm", 16)
    s.foreign("rival", 16, priority=9)

    assert not s.wait(59).of(d.StopOrdered)
    s.wait(120)

    assert s.log.jobs(d.StopOrdered) == ["eval"]
    assert (s.racks("llm"), s.racks("eval")) == ({"b": 16}, {"a": 3})
    assert [s.state(job) for job in ("llm", "eval", "rival")] == ["running", "running", "queued"]


@either_host
def test_a_degraded_job_keeps_its_nodes_and_then_goes_back_to_the_host(repair):
    s = degraded(repair=repair)
    s.foreign("rival", 4)

    s.wait(1799)
    assert s.state("rival") == "queued"

    s.wait(2)
    assert (s.fleet.jobs["llm"].state, s.state("rival")) == ("pending", "running")


# Pending jobs


@pytest.mark.parametrize("why", ["dependency", "limit"])
def test_a_job_that_resources_do_not_block_earns_no_hold_or_defrag(why):
    s = fragmented()

    s.hosted("llm", 16, blocked_by=why)
    s.wait(7200)
    assert not s.log.of(d.NodesHeld) and not s.log.of(d.PlanStarted)

    s.host_says("llm", blocked_by="resources")
    s.wait(120)
    assert s.state("llm") == "running"


def test_a_hold_keeps_the_hosts_other_jobs_off_nodes_as_they_come_free():
    s = Scenario("a")
    s.foreign("first", 9, duration=700)
    s.foreign("second", 9, duration=900)
    s.hosted("llm", 16)
    s.foreign("later", 9)

    assert s.wait(800).jobs(d.NodesHeld) == ["llm"]
    assert s.state("later") == "queued"

    s.wait(101)
    assert s.state("llm") == "running"
    assert not s.held()


@pytest.mark.parametrize("start", [Scenario.submit, Scenario.hosted])
def test_the_hosts_backlog_of_small_jobs_cannot_starve_a_large_one(start):
    s = Scenario("a")
    for number in range(60):
        s.foreign(f"small-{number}", 2, duration=300 + number)

    start(s, "llm", 16)
    s.wait(600 + 360)

    assert s.state("llm") == "running"


def test_a_repair_keeps_its_nodes_in_a_rack_that_is_held_for_another_job():
    s = Scenario("a", repair="requeue", delay=5)
    s.hosted("llm", 16)
    s.hosted("next", 8)
    assert s.wait(601).jobs(d.NodesHeld) == ["next"]

    s.break_nodes("a01")
    s.wait(60)

    assert (s.state("llm"), s.state("next")) == ("running", "queued")


def test_a_hold_ends_when_resources_no_longer_block_its_job():
    s = Scenario("a")
    s.foreign("first", 9)
    s.hosted("llm", 16)
    s.wait(601)
    s.foreign("later", 9)
    assert s.state("later") == "queued"

    assert s.host_says("llm", blocked_by="limit").jobs(d.HoldReleased) == ["llm"]

    assert s.state("later") == "running"


def test_a_defrag_is_called_off_when_resources_no_longer_block_its_job():
    s = fragmented()
    s.hosted("llm", 16)
    assert s.wait(70).of(d.PlanStarted)

    assert s.host_says("llm", blocked_by="limit").of(d.PlanAbandoned)
    s.wait(60)

    assert (s.state("eval"), s.nodes("eval")) == ("running", span("b", 1, 3))


@pytest.mark.parametrize(
    ("nodes", "spec"), [(64, {}), (40, {"slice": 20}), (33, {"slice": 16}), (48, {"workload_class": "odd"})]
)
def test_a_pending_job_is_never_rejected_and_one_that_cannot_fit_holds_nothing(nodes, spec):
    s = Scenario("a")

    s.hosted("huge", nodes, **spec)
    s.wait(7200)

    assert s.state("huge") == "queued"
    assert not s.held() and not s.host.calls


# Foreign jobs


def test_a_foreign_job_occupies_its_nodes():
    s = Scenario("a")
    s.foreign("other", 4)

    s.submit("llm", 16)
    assert s.state("llm") == "queued"

    s.finish("other")
    assert s.state("llm") == "running"


@pytest.mark.parametrize("event", [Scenario.break_nodes, Scenario.fail, Scenario.drain])
def test_a_foreign_job_is_not_repaired_and_has_no_spares(event):
    s = Scenario("a b")
    s.foreign("other", 16, restart_safe=True)
    assert not s.spares()

    event(s, "a01")
    s.wait(7200)

    assert s.on_host("other") == span("a", 1, 16)
    assert not s.host.calls


def test_a_foreign_job_is_neither_reclaimed_nor_moved():
    s = Scenario("a b")
    s.foreign("on-spares", ["a17", "a18"], restart_safe=True, priority=-1)
    s.foreign("in-the-way", span("b", 1, 3), restart_safe=True, priority=-1)
    s.hosted("llm", span("a", 1, 16))

    s.break_nodes("a01")
    s.wait(1200)

    assert s.state("llm") == "degraded"
    assert {intent.job for _, intent in s.host.calls} == {"llm"}


def test_foreign_work_on_a_spare_just_promised_sends_the_rank_to_the_other():
    s = Scenario("a", delay=10)
    s.hosted("llm", 16)
    spare = s.break_nodes("a01").one(d.NodeSwapped).new
    s.wait(5)

    assert s.foreign("intruder", [spare]).one(d.RankLost).node == spare
    s.wait(60)

    assert s.nodes("llm") == ["a18", *span("a", 2, 16)]
    assert s.state("llm") == s.state("intruder") == "running"
    assert not s.host.asked_about("intruder")


def test_foreign_work_on_the_nodes_of_a_starting_job_sends_it_elsewhere():
    s = Scenario("a b", delay=10)
    s.submit("llm", 16)

    s.foreign("intruder", span("a", 1, 4))
    s.wait(60)

    assert (s.state("llm"), s.racks("llm")) == ("running", {"b": 16})


def test_foreign_work_on_a_rack_being_cleared_calls_the_plan_off():
    s = fragmented()
    s.hosted("llm", 16)
    s.wait(70)

    assert s.foreign("intruder", span("b", 10, 13)).of(d.PlanAbandoned)
    s.wait(60)

    assert (s.state("eval"), s.nodes("eval")) == ("running", span("b", 1, 3))


# Names


def test_a_late_report_on_an_old_job_does_not_touch_the_new_one_of_its_name():
    s = Scenario("a")
    s.hosted("train#1", 16)
    s.finish("train#1")
    s.hosted("train#2", 16)

    s.tell(f.AllocationSeen("train#1", 0, 1, tuple(span("a", 1, 16))), f.JobExited("train#1", 0, 2))
    s.break_nodes("a01")

    assert s.log.one(d.NodeSwapped).job == status_of(s.cluster).jobs["train"].id == "train#2"
    assert s.state("train#2") == "running"


def test_the_host_may_run_two_jobs_of_one_name():
    s = Scenario("a b")
    s.hosted("train#1", 16)
    s.hosted("train#2", 16)

    assert s.break_nodes("a01").jobs(d.NodeSwapped) == ["train#1"]
    assert [job.state for job in status_of(s.cluster).jobs.values()] == ["running", "running"]


# Withdrawal


def test_a_placement_that_does_not_start_is_withdrawn_and_its_nodes_go_to_the_next_job():
    s = Scenario("a")
    s.host.refuse = 1.0
    s.submit("llm", 16)
    s.submit("next", 16)
    assert not s.wait(299).of(d.PlacementWithdrawn)

    withdrawn = s.wait(1).one(d.PlacementWithdrawn)
    s.host.refuse = 0.0
    s.wait(30)

    assert withdrawn.job == "llm"
    assert "the emulated scheduler refused" in withdrawn.reason.text
    assert (s.state("llm"), s.state("next")) == ("queued", "running")


def test_a_withdrawn_job_waits_longer_each_time_and_starts_in_the_end():
    s = Scenario("a", refuse=1.0)
    start = s.world.now
    s.submit("llm", 16)

    withdrawals = s.wait(1900).of(d.PlacementWithdrawn)
    s.host.refuse = 0.0
    s.wait(1200)

    assert [event.until - start for event in withdrawals] == [300 + 300, 900 + 600, 1800 + 1200]
    assert s.state("llm") == "running"


# Pause, release and lapse


@either_host
@pytest.mark.parametrize("seconds", [61, 80, 90.5, 91.5])
def test_a_pause_finishes_a_defrag_that_is_under_way(repair, seconds):
    s = fragmented(repair=repair, delay=2)
    s.hosted("llm", 16)
    s.wait(seconds)

    s.pause()
    s.wait(120)

    assert s.state("eval") == s.state("llm") == "running"
    assert not any(fence.held for fence in s.host.fences.values())


@either_host
def test_a_pause_hands_a_degraded_job_back_to_the_host(repair):
    s = degraded(repair=repair)

    s.pause()
    assert s.fleet.jobs["llm"].state == "pending"
    assert not any(fence.held for fence in s.host.fences.values())

    s.mend("a01")
    assert s.state("llm") == "running"


def test_a_fault_during_a_pause_is_repaired_on_resume():
    s = Scenario("a")
    s.hosted("llm", 16)
    s.pause()

    s.break_nodes("a01")
    s.wait(60)
    assert not s.host.calls

    assert s.resume().one(d.NodeSwapped).old == "a01"


@pytest.mark.parametrize("seconds", [61, 90.5, 91.5])
def test_a_release_during_a_defrag_leaves_nothing_held(seconds):
    s = fragmented(repair="requeue", delay=2)
    s.hosted("llm", 16)
    s.wait(seconds)

    s.release()
    s.wait(120)

    assert s.state("eval") == "running"
    assert s.fleet.jobs["llm"].state != "held"
    assert not (s.host.fences or s.cluster.plans or s.held())


def test_a_release_sticks_through_faults_restarts_and_policy_until_resume():
    s = Scenario("a")
    s.hosted("llm", 16)

    s.release()
    writes = s.host.writes
    s.break_nodes("a01")
    s.restart()
    s.set_policy(hold_after=5)
    s.set_mode("observe")
    s.set_mode("enforce")
    s.wait(1200)
    assert (s.host.writes, s.host.fences, s.host.released) == (writes, {}, {"default"})

    s.resume()
    assert s.nodes("llm") == ["a17", *span("a", 2, 16)]
    assert s.host.fences["a"].spares == ("a18",)


@pytest.mark.parametrize("start", [Scenario.submit, Scenario.hosted])
def test_a_job_that_ran_on_through_a_fault_in_a_released_pool_is_running_once_the_node_is_back(start):
    s = Scenario("a")
    start(s, "llm", 16)
    nodes = s.nodes("llm")
    s.release()
    s.fail(nodes[1])
    assert (s.state("llm"), s.on_host("llm")) == ("degraded", nodes)

    s.bring_back(nodes[1])

    assert (s.state("llm"), s.nodes("llm")) == ("running", nodes)


def test_a_release_made_on_the_host_alone_is_obeyed_until_resume():
    s = Scenario("a")
    s.hosted("llm", 16)

    s.host.release("default", s.world.now)
    s.wait(3600)
    assert status_of(s.cluster).pools["default"].release == "done"
    assert not s.host.fences

    s.resume()
    assert s.host.fences["a"].spares == ("a17", "a18")


def test_a_refused_release_is_tried_until_it_is_done():
    s = Scenario("a")
    s.hosted("llm", 16)
    s.host.refuse = 1.0

    s.release()
    s.wait(60)
    assert s.cluster.pools["default"].release == "asked"

    s.host.refuse = 0.0
    s.wait(30)
    assert (s.cluster.pools["default"].release, s.host.fences) == ("done", {})


def test_with_rackward_down_jobs_run_on_and_fences_lapse():
    s = Scenario("a")
    s.hosted("llm", 16)
    s.foreign("small", 2)

    s.down_for(899)
    assert s.on_host("small") == []

    s.down_for(2)
    assert (s.on_host("llm"), s.on_host("small")) == (span("a", 1, 16), ["a17", "a18"])

    s.restart()
    assert s.state("llm") == s.state("small") == "running"


def test_with_rackward_down_a_job_stopped_for_a_defrag_goes_back_to_the_host():
    s = fragmented()
    s.hosted("llm", 16)
    s.wait(70)

    s.down_for(901)
    assert s.on_host("eval") and s.on_host("llm")
    nodes = s.on_host("eval"), s.on_host("llm")

    s.restart()
    s.wait(600)
    assert (s.nodes("eval"), s.nodes("llm")) == nodes
    assert not s.cluster.plans


@either_host
def test_with_rackward_down_a_degraded_job_goes_back_to_the_host(repair):
    s = degraded(repair=repair)

    s.down_for(901)
    s.fleet.mend_node("a01", s.world.now)
    s.down_for(1)
    assert not s.on_host("llm")
    s.host.fences.clear()  # an operator puts the failed nodes back in service
    s.fleet.changed = True
    s.down_for(1)
    assert s.on_host("llm") == span("a", 1, 16)

    s.restart()
    assert s.state("llm") == "running"


def test_fences_that_have_lapsed_are_set_again_after_a_restart():
    s = Scenario("a")
    s.hosted("llm", 16)
    s.down_for(901)
    assert not s.host.fences

    s.restart()

    assert s.host.fences["a"].spares == ("a17", "a18")
