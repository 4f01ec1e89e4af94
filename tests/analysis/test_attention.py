"""What needs a person, and when it stops needing one."""

import shlex

import pytest

from rackward.analysis.attention import DEGRADED_AFTER, DOWN_AFTER, LOSS_SHOWN_FOR, SILENT_AFTER, attention
from rackward.analysis.attention_since import CLEARED, since_then
from rackward.events import facts as f
from rackward.events.progress import Culprit, Evidence, StepAt
from rackward.events.reasons import PLAYERS
from rackward.events.settings import Settings, ValidationSettings
from rackward.state.snapshot import dump, restore
from support.scenario import Scenario, span

DAY = 86_400


def items(s):
    found = attention(s.cluster, s.world.now)
    assert found == attention(restore(dump(s.cluster)), s.world.now)
    for item in found:  # a command only reads
        assert item.command.startswith(
            tuple(f"rackward {c}" for c in ("status", "explain", "node history", "doctor"))
        )
    return found


def kinds(s):
    return [item.kind for item in items(s)]


def only(s, kind):
    [item] = (item for item in items(s) if item.kind == kind)
    return item


def hang(s, job):
    s.tell(f.ProgressSeen(job, StepAt(5, 0.0), saved=StepAt(4, 1.0)))
    s.wait(100)
    s.tell(f.JobStalled(job, 100.0, "training", "learned", Evidence(Culprit(1, "a02", "behind"), "/stacks")))


def test_a_repair_that_works_needs_nobody():
    s = Scenario("a b")
    s.submit("llm", 16)
    s.break_nodes("a03")
    s.wait(DEGRADED_AFTER + 1)
    assert s.state("llm") == "running" and items(s) == []


def test_a_job_that_fails_by_itself_is_its_owners_business():
    s = Scenario("a b")
    s.submit("llm", 16)
    s.crash("llm")
    s.wait(600)
    s.fail("a03")
    assert s.cluster.jobs["llm"].outcome == "failed" and items(s) == []


@pytest.mark.parametrize("opted_in", [True, False])
@pytest.mark.parametrize("crash_first", [True, False])
def test_a_job_is_lost_whichever_comes_first_its_crash_or_the_verdict(crash_first, opted_in):
    s = Scenario("a b", delay=1)
    s.hosted("14#1", span("a", 1, 4), kind="hosted" if opted_in else "foreign", labels={"user": "ada"})
    s.host_says("14#1", repair="none")
    for step in [lambda: s.signal("a03", "fatal"), lambda: s.crash("14#1")][:: -1 if crash_first else 1]:
        step()
        s.wait(2)
    lost = only(s, "job_lost")
    assert (lost.title, lost.affects) == ("Job 14 is lost", "Job 14 (4 nodes, user ada).")
    assert "a03" in lost.happened and ("has not opted in" in lost.done) != opted_in
    assert (lost.id, lost.link) == ("job_lost:14%231", "#/job/14%231")
    s.wait(LOSS_SHOWN_FOR)
    assert "job_lost" not in kinds(s)


def test_a_lost_job_that_is_submitted_again_needs_nobody():
    s = Scenario("a b")
    s.foreign("llm#1", span("a", 1, 4))
    s.signal("a03", "fatal")
    s.crash("llm#1")
    assert kinds(s) == ["job_lost"]
    s.wait(5)
    s.foreign("llm#2", span("b", 1, 4))
    assert kinds(s) == []


@pytest.mark.parametrize("name", ["a b; $(reboot)'", "--help"])
def test_the_command_is_quoted_for_a_shell(name):
    s = Scenario("a b")
    s.foreign(name, span("a", 1, 4))
    s.signal("a03", "fatal")
    s.crash(name)
    words = shlex.split(only(s, "job_lost").command)
    assert words == ["rackward", "explain", *["--"] * name.startswith("-"), name]


def test_a_job_is_listed_once_it_has_been_degraded_for_long_and_until_it_is_repaired():
    s = Scenario("a", degraded_timeout=DAY)
    s.submit("llm", 16)
    s.fail("a17", "a18")
    s.break_nodes("a03")
    s.wait(DEGRADED_AFTER - 1)
    assert kinds(s) == []
    s.wait(1)
    first = only(s, "job_degraded")
    s.wait(60)
    assert "it has lost a03" in first.happened and only(s, "job_degraded").id == first.id
    s.mend("a03")
    s.wait(600)
    assert kinds(s) == []


def test_in_observe_mode_it_says_what_rackward_would_have_done():
    s = Scenario("a b", mode="observe")
    s.hosted("llm", span("a", 1, 16), restart_safe=True)
    s.signal("a03", "fatal")
    s.wait(DOWN_AFTER)
    assert "It would swap a03 for a17 at rank 2 of llm." in only(s, "job_degraded").done
    assert "It would keep it out of service" in only(s, "node_down").done


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_a_hang_is_listed_once(mode):
    s = Scenario("a b", mode=mode)
    s.hosted("llm", span("a", 1, 16), restart_safe=True)
    hang(s, "llm")
    item = only(s, "job_hung")
    assert "/stacks" in item.happened
    assert ("has restarted it" if mode == "enforce" else "would stop the job and restart it") in item.done


def test_a_node_that_keeps_failing_is_kept_out_but_one_that_an_operator_took_out_needs_nobody():
    s = Scenario("a b")
    s.fail("b01")
    s.drain("b02")
    while not s.cluster.nodes["a01"].pinned:
        s.wait(DOWN_AFTER)
        s.break_nodes("a01")
        s.mend("a01")
    assert [(item.kind, item.subject) for item in items(s)] == [("node_quarantined", "a01")]
    s.bring_back("a01")
    assert items(s) == []


def test_a_quarantine_says_when_it_ends():
    s = Scenario("a b")
    for _ in range(4):
        s.wait(3 * DAY)
        s.break_nodes("a01")
        s.mend("a01")
    assert "until 1970-02-07T13:46:40Z" in only(s, "node_quarantined").done


def test_a_rack_incident_names_its_nodes_and_jobs():
    s = Scenario("a b c d e f g h")
    s.running("llm", 4, "a")
    s.break_nodes(*span("a", 10, 15))
    item = only(s, "rack_incident")
    assert "a[10-15]" in item.happened and "llm" in item.affects and item.command == "rackward explain a"
    assert "`rackward rack drain a`" in item.todo
    s.wait(1200)
    assert kinds(s) == [] and since_then(s.cluster, item) == "Still out of service: a[10-15]."
    for node in span("a", 10, 15):
        s.mend(node)
    assert since_then(s.cluster, item) == CLEARED


def test_the_breaker_stands_for_the_nodes_that_it_doubts():
    s = Scenario("a b")
    s.tell(*(f.SignalRaised(node, "link", "fatal") for node in [*span("a", 1, 18), "b01"]), by="agent")
    s.wait(DOWN_AFTER)
    assert kinds(s) == ["breaker_tripped"]
    item = only(s, "breaker_tripped")
    assert "`rackward resume --pool=default` stops every job" in item.todo
    s.resume()
    assert since_then(s.cluster, item).startswith("Still out of service: a[01-18]")
    assert kinds(s) == ["node_down"] * 19


def test_a_failed_test_and_then_a_broken_one():
    s = Scenario("a b", settings=Settings(validation=ValidationSettings()))
    s.fail("a01")
    s.bring_back("a01")
    s.tell(f.ValidationFinished(next(iter(s.cluster.ledger.tests)), "failed", "3 GB/s"))
    assert "3 GB/s" in only(s, "test_failed").happened
    s.tell(f.ValidationRequested("a02"), f.ValidationRequested("a03"))
    while not s.cluster.pools["default"].testing.breaker:
        s.tell(f.ValidationFinished(next(iter(s.cluster.ledger.tests)), "failed", "no driver"))
    assert kinds(s) == ["test_broken"]


def test_a_node_that_is_down_names_the_job_that_is_still_on_it():
    s = Scenario("a b")
    s.foreign("theirs", span("a", 1, 4))
    s.signal("a03", "fatal")
    s.wait(DOWN_AFTER)
    item = only(s, "node_down")
    assert item.affects.endswith("Still on it: theirs.")
    s.fail("a03")
    assert "node_down" not in kinds(s) and "still out of service" in since_then(s.cluster, item)


@pytest.mark.parametrize("player", PLAYERS)
def test_a_played_fault_is_a_fault(player):
    s = Scenario("a b")
    s.tell(f.VerdictRequested("a01", "fail"), f.VerdictRequested("a02", "drain"), by=player)
    s.wait(DOWN_AFTER)
    assert only(s, "node_down").subject == "a01"


def test_a_requeue_does_not_pass_for_the_start_of_the_trouble():
    s = Scenario("a", degraded_timeout=1800)
    s.submit("llm", 18)
    s.break_nodes("a03")
    s.wait(DEGRADED_AFTER)
    first = only(s, "job_degraded")
    s.wait(1801)
    second = only(s, "job_degraded")
    assert second.title == "llm has been back in the queue for over 10 min" and "30 min" in second.happened
    assert since_then(s.cluster, first) == "The job is now in the queue."
    s.cancel("llm")
    assert since_then(s.cluster, second) == "The job has ended since, as cancelled."


@pytest.mark.parametrize(
    ("mode", "step"), [("enforce", "`rackward resume --pool=default`"), ("observe", "enforce")]
)
def test_where_rackward_may_not_act_it_says_how_to_let_it(mode, step):
    s = Scenario("a b", mode=mode)
    s.hosted("llm", span("a", 1, 16), restart_safe=True)
    if mode == "enforce":
        s.pause()
    s.signal("a03", "fatal")
    s.wait(DEGRADED_AFTER)
    assert step in only(s, "job_degraded").todo


def test_a_silence_keeps_its_id_when_its_reason_changes():
    s = Scenario("a")
    s.lose_source()
    s.wait(SILENT_AFTER - 1)
    assert kinds(s) == []
    s.wait(1)
    first = only(s, "backend_silent")
    s.tell(f.SourceLost("emulated", "refused"), by="emulated")
    assert only(s, "backend_silent").id == first.id
    s.sync()
    assert kinds(s) == []
