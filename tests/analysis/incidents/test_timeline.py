"""Faults, their timelines and their cost, from a log alone."""

import pytest

from rackward.analysis.incidents.post_mortem import Tariff, fates, markdown, recovery_text
from rackward.cli.commands.incidents import _lines
from rackward.events import facts as f
from rackward.events.jobs import Terms
from rackward.events.progress import Evidence, StepAt
from support.recording import Recording, incidents
from support.scenario import span
from support.surveyed import surveyed


def test_a_fault_has_its_signal_verdict_decision_and_recovery_and_their_cost():
    fleet = Recording("a", delay=10)
    fleet.running("llm", 16, "a")
    began = fleet.world.now
    fleet.signal("a03", "flaky")
    fleet.wait(3630)
    fleet.clear("a03")

    [found] = incidents(fleet)

    moments = (found.signal_at, found.verdict_at, found.decided_at, found.running_at, found.returned_at)
    assert [at - began for at in moments] == [0, 30, 30, 40, 3630]
    assert [step.type for step in found.timeline] == [
        *("signal_raised", "node_failed", "node_swapped", "running", "node_returned")
    ]
    assert (found.lost_node_hours, found.down_node_hours) == (pytest.approx(16 * 340 / 3600), 1)


def test_a_borrower_that_gives_way_is_hit_and_loses_no_node_time_while_it_queues():
    fleet = Recording("a")
    fleet.running("llm", 16, "a")
    fleet.running("small", 2, "a", restart_safe=True)
    fleet.fail("a03")
    fleet.wait(7200)

    [found] = incidents(fleet)

    assert [(hit.job, hit.role, hit.outcome) for hit in found.jobs] == [
        ("llm", "repaired", "swapped"),
        ("small", "stopped", "still queued"),
    ]
    assert found.jobs[1].lost_node_hours == pytest.approx(2 * 30 / 3600)


def test_a_racks_faults_are_one_incident_and_every_fault_is_in_one():
    fleet = Recording("a b c")
    fleet.running("llm", 16, "a")
    fleet.fail("c01")
    fleet.fail("a01")
    fleet.wait(20)
    fleet.fail(*span("a", 2, 6))
    fleet.wait(20)
    fleet.fail("a07")
    fleet.wait(200)
    fleet.fail("a08")

    found = incidents(fleet)

    assert [(each.kind, each.nodes) for each in found] == [
        ("fault", ["c01"]),
        ("rack", span("a", 1, 7)),
        ("fault", ["a08"]),
    ]
    assert [hit.outcome for hit in found[1].jobs] == ["swapped", "moved"]


def test_faults_that_overlap_share_the_cost_of_one_outage():
    fleet = Recording("a b", delay=60)
    fleet.running("llm", 32, "a b")
    fleet.fail("a01", "b01")
    fleet.wait(400)

    assert [each.lost_node_hours for each in incidents(fleet)] == [pytest.approx(32 * 360 / 3600 / 2)] * 2


def test_a_name_stays_text_in_the_post_mortem():
    name = "<img src=x onerror=alert(1)> [a](http://b) | `c` \x1b[31m"
    fleet = Recording("a")
    fleet.running(name, 16, "a")
    fleet.tell(f.SignalRaised("a01", "s", "fatal", "line\n# heading"))
    fleet.wait(300)

    text = "\n".join(markdown(incidents(fleet)[0], Tariff(4, 2.0)))

    assert r"\<img src=x onerror=alert(1)\> \[a\](http\://b) \| \`c\`" in text
    assert "\x1b" not in text and "\n# heading" not in text
    assert "5.3 GPU-hours (costing 10.67)" in text


def test_a_job_that_never_stopped_costs_nothing():
    fleet = Recording("a", mode="observe")
    fleet.hosted("14", 16)
    fleet.fail("a03")
    fleet.wait(600)
    [meanwhile] = incidents(fleet)
    fleet.bring_back("a03")

    [found] = incidents(fleet)

    assert [fates(each.jobs)[0] for each in (meanwhile, found)] == [
        "job 14 (not seen to stop)",
        "job 14 (ran on)",
    ]
    assert meanwhile.lost_node_hours == found.lost_node_hours == 0
    assert recovery_text(found) == "no job stopped" and found.down_node_hours == pytest.approx(1 / 6)
    assert "running" not in [step.type for step in found.timeline]


@pytest.mark.parametrize(("after", "hung"), [(600, 600), (86_400, 0)])
def test_a_job_that_fails_on_a_failed_node_hung_there_unless_it_lasted_for_hours(after, hung):
    fleet = Recording("a", mode="observe")
    fleet.hosted("14", 16)
    fleet.fail("a03")
    fleet.wait(after)
    fleet.crash("14")
    fleet.wait(300)

    assert incidents(fleet)[0].lost_node_hours == pytest.approx(16 * (hung + 300) / 3600)


@pytest.mark.parametrize("kind", ["hosted", "foreign"])
def test_a_job_that_ended_just_before_the_verdict_was_hit_and_has_a_cost(kind):
    fleet = Recording("a")
    fleet.hosted("14", 16, kind=kind)
    fleet.host_says("14", repair="none")
    fleet.wait(7200)
    fleet.crash("14")
    fleet.wait(4)
    assert fleet.state("14") == "finished"
    fleet.break_nodes("a03")
    fleet.wait(300)

    [found] = incidents(fleet)

    assert fates(found.jobs) == ["job 14 (failed for good, after running for 2 h)"]
    assert found.lost_node_hours == pytest.approx(16 * 300 / 3600, abs=1e-4)  # steps are timed to 1 ms
    assert (found.signal_at - found.began_at, recovery_text(found)) == (4, "a job ended")
    assert found.timeline[0].text == "job 14 has exited: failed"


@pytest.mark.parametrize(("node", "after"), [("a17", 4), ("a03", 120)])
def test_a_crash_on_other_nodes_or_long_before_is_not_the_faults(node, after):
    fleet = Recording("a")
    fleet.hosted("14", span("a", 1, 16))
    fleet.crash("14")
    fleet.wait(after)
    fleet.break_nodes(node)

    assert incidents(fleet)[0].jobs == []


def test_recovery_runs_from_a_crash_before_the_verdict_until_the_job_runs_and_a_requeue_is_no_swap():
    fleet = Recording("a", delay=10, repair="requeue")
    fleet.hosted("14", 16, restart_safe=True)
    fleet.crash("14")
    fleet.wait(4)
    fleet.break_nodes("a03")
    fleet.wait(60)

    [found] = incidents(fleet)

    assert fates(found.jobs) == ["job 14 (requeued with a new node, down for 14 s)"]
    assert recovery_text(found) == "14 s"
    assert any("swaps a03 for a17 at rank 2, by a requeue" in step.text for step in found.timeline)
    assert [step.at - found.began_at for step in found.timeline if step.text == "job 14 runs again"] == [14]


def test_the_headline_and_the_metric_count_until_the_job_runs_and_not_until_the_decision():
    fleet = Recording("a", delay=90)
    fleet.running("llm", 16, "a")
    fleet.signal("a03", "flaky")
    fleet.wait(600)
    found = surveyed(fleet)
    found.survey.measures.finish(found.cluster, found.now)

    assert found.survey.measures.recovery.median == 90
    assert ("Median time to restart", "2 min") in [
        (each["label"], each["value"]) for each in found["trends"]["figures"]
    ]


def test_a_job_that_ran_on_through_a_doubted_verdict_is_not_charged():
    fleet = Recording("a b c d")
    fleet.running("llm", 16, "a")
    fleet.tell(*(f.SignalRaised(node, "xid", "fatal") for node in ("a01", "d01", *span("c", 1, 18))))
    fleet.wait(60)
    fleet.clear("a01", "xid")
    fleet.wait(36_000)

    [hit] = [hit for found in incidents(fleet) for hit in found.jobs]

    assert (hit.outcome, hit.down_seconds, hit.lost_node_hours) == ("ran on", 0, 0)


def test_a_fault_on_a_shared_node_costs_each_tenant_its_share():
    fleet = Recording("a")
    fleet.submit("one", 1, gpus=1)
    fleet.submit("two", 1, gpus=2)
    fleet.break_nodes("a01")
    fleet.wait(3600)
    [incident] = incidents(fleet)
    lost = {hit.job: hit.lost_node_hours * 3600 for hit in incident.jobs}
    assert lost == pytest.approx({"one": 300 / 4, "two": 300 / 2})


def burst():
    fleet = Recording("a b c d")
    fleet.running("llm", 16, "a")
    for nodes in (["d01"], ["a01", *span("c", 1, 18)]):  # the first is doubted only once the rest follow
        fleet.tell(*(f.SignalRaised(node, "xid", "fatal") for node in nodes))
    return fleet


def test_a_doubted_burst_is_listed_as_one_and_each_of_its_timelines_says_so():
    found = incidents(burst())

    shown = "\n".join(_lines(found, Tariff(4, None), False))
    assert "the breaker doubts the verdicts on 20 nodes" in shown and "Hit llm (not seen to stop)" in shown
    assert "has failed" not in shown
    whole = "\n".join(_lines(found, Tariff(4, None), True))
    assert whole.count("the breaker doubts the verdict") == len(found) == 3


def test_a_timeline_says_when_the_doubt_ended():
    fleet = burst()
    fleet.fail("a01")
    assert [each.nodes for each in incidents(fleet) if not each.faults[0].doubted] == [["a01"]]
    fleet.resume()

    found = incidents(fleet)

    shown = "\n".join(_lines(found, Tariff(4, None), False))
    assert not any(fault.doubted for each in found for fault in each.faults)
    assert "a01 has failed, and the breaker does not doubt it" in shown
    assert shown.count("no longer doubts") == 2


def stalled():
    fleet = Recording("a")
    fleet.fleet.tell_steps = lambda job, now: None
    fleet.running("llm", 16, "a")
    fleet.wait(1000)
    fleet.tell(f.ProgressSeen("llm", StepAt(1000, 0), first=StepAt(1, 999), step_time=1))
    fleet.wait(120)
    fleet.tell(f.JobStalled("llm", 120, evidence=Evidence(kept_in="llm.hang")))
    fleet.wait(480)
    return fleet


def test_a_stall_that_ends_in_a_crash_is_a_hang_from_the_last_step():
    fleet = stalled()
    fleet.tell(f.JobStalled("llm", 600, passed="learned"))
    fleet.crash("llm")

    [found] = incidents(fleet)

    assert (found.kind, found.hang.evidence, found.began_at) == ("hang", "llm.hang", fleet.world.now - 600)
    assert found.lost_node_hours >= 16 * 600 / 3600


@pytest.mark.parametrize(("left", "hangs"), [(0, 1), (3600, 0)])
def test_a_stalled_job_that_finishes_has_hung_only_if_its_time_limit_ended_it(left, hangs):
    fleet = stalled()
    fleet.set_terms("llm", Terms(ends_at=fleet.world.now + left))
    fleet.finish("llm")

    assert [each.lost_node_hours for each in incidents(fleet)] == [pytest.approx(16 * 600 / 3600)] * hangs


def test_a_crash_after_a_stall_has_ended_is_no_hang():
    fleet = stalled()
    fleet.tell(f.ProgressSeen("llm", StepAt(1001, 0)))
    fleet.crash("llm")

    assert not incidents(fleet)


@pytest.mark.parametrize("verdict_first", [False, True])
def test_a_stall_a_crash_and_a_verdict_are_one_incident(verdict_first):
    fleet = stalled()
    acts = [lambda: fleet.crash("llm"), lambda: fleet.fail("a03")]
    for act in acts[:: -1 if verdict_first else 1]:
        act()
        fleet.wait(2)

    assert [each.nodes for each in incidents(fleet)] == [["a03"]]
