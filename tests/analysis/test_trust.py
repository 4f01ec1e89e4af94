"""What status, explain, the story, the report and the metrics say of proving and quarantine."""

import pytest

from rackward.analysis.explain.outlook import of_job, of_node, of_rack
from rackward.analysis.selection import Selection
from rackward.analysis.status import status_of
from rackward.analysis.story import tell
from rackward.analysis.text import to_the_second
from rackward.cli.render.live_frame import Frame
from rackward.cli.render.rack_map import print_status
from rackward.console.rack_view import view_of
from rackward.events import facts as f
from rackward.events.commit import type_name
from rackward.events.settings import Settings, ValidationSettings
from rackward.operations.validation_checks import stuck_test_checks
from rackward.runtime.telemetry.readings import read_state
from rackward.state.cluster import Cluster
from rackward.state.faults import incident_ends
from rackward.state.fold.entries import fold
from support.recording import Recording
from support.surveyed import surveyed

DAY = 86_400


def proving(racks="a b", **validation):
    s = Recording(racks, settings=Settings(validation=ValidationSettings(**validation)))
    s.fail("a01")
    s.bring_back("a01")
    return s


def answer(s, result, detail=""):
    s.tell(f.ValidationFinished(next(iter(s.cluster.ledger.tests)), result, detail))


def gauges(s):
    return {name.removeprefix("pool."): value for name, _, value in read_state(s.cluster)}


def live(s):
    return "\n".join(Frame(status_of(s.cluster)).lines("", "", [], 200, 40))


@pytest.fixture
def status(capsys):
    def printed(s):
        print_status(s.cluster, s.world.now)
        return capsys.readouterr().out

    return printed


def test_a_proving_node_is_drawn_listed_and_counted_with_its_test(status):
    s = proving()
    s.wait(120)
    text = status(s)
    assert "a  ^................." in text and "^ proving" in text and "the test is running" in text
    assert "a01      2 min  before it returns" in text
    assert [(test.nodes, test.occasion) for test in status_of(s.cluster).tests] == [(("a01",), "proving")]
    assert view_of(s.cluster, "a").cells.startswith("^.") and "tests: 1 running" in live(s)
    assert (gauges(s)["proving_nodes"], gauges(s)["tests_running"]) == (1, 1)
    answer(s, "passed")
    assert "proving" not in status(s) and gauges(s)["proving_nodes"] == 0
    assert "a risk of 1.00" in of_node(s.cluster, s.cluster.nodes["a01"], s.world.now).summary


def test_a_job_that_waits_for_a_proving_node_says_so():
    s = Recording("a", settings=Settings(validation=ValidationSettings()), spares=0)
    s.fail("a01")
    s.bring_back("a01")
    s.submit("first", 2)
    s.submit("llm", 16)
    outlook = of_job(s.cluster, s.cluster.jobs["llm"], s.world.now)
    assert "a01 would make room, but is proving" in outlook.summary


def test_a_test_that_keeps_proving_nothing_is_stuck_and_says_how_to_skip_it(status):
    s = proving()
    answer(s, "inconclusive", "no dcgmi")
    assert gauges(s)["stuck_nodes"] == 0
    s.wait(60)
    answer(s, "inconclusive", "no dcgmi")
    assert gauges(s)["stuck_nodes"] == 1
    assert "its last 2 tests proved nothing (no dcgmi); the test will be run again" in status(s)
    ways = of_node(s.cluster, s.cluster.nodes["a01"], s.world.now).would_change
    assert "`rackward node return --untested a01`, which skips the test" in ways
    s.pause()
    assert "the test waits until `rackward resume`" in status(s)


def test_the_time_of_a_retry_is_the_one_at_which_it_comes(status):
    s = proving()
    answer(s, "inconclusive", "no dcgmi")
    s.wait(60)
    answer(s, "inconclusive", "no dcgmi")
    s.wait(1)
    s.fail("a01")
    s.wait(1)
    s.bring_back("a01")
    answer(s, "inconclusive", "no dcgmi")

    assert f"will be run again at {to_the_second(s.world.now + 60)}" in status(s)
    s.wait(60)
    assert s.cluster.nodes["a01"].test


def test_a_stuck_rack_test_says_why_its_nodes_stay_out(status):
    s = Recording("a b", settings=Settings(validation=ValidationSettings(tests_racks=True)))
    s.tell(f.MaintenanceRequested("a"))
    s.tell(f.RackResumeRequested("a"))
    while test := next(iter(s.cluster.ledger.tests.values()), None):
        answer(s, "passed" if test.occasion == "control" else "failed", "3 GB/s")
    assert f"will be run again at {to_the_second(s.world.now + 3600)}" in status(s)
    assert "its test is stuck" in status(s) and "every group of a fails" in status(s)
    assert "rack test stuck: a" in live(s) and gauges(s)["stuck_nodes"] == 18
    outlook = of_rack(s.cluster, s.cluster.racks["a"])
    assert outlook.state == "proving" and "every group of a fails" in outlook.would_change[0]


def test_a_broken_test_is_shown_until_its_breaker_is_reset(status):
    s = proving()
    s.tell(f.ValidationRequested("a02"), f.ValidationRequested("a03"))
    while not s.cluster.pools["default"].testing.breaker:
        answer(s, "failed", "<b>no driver")
    assert "its test is broken, so nodes return untested: the test failed on 3 nodes" in status(s)
    assert "its test is broken" in live(s) and gauges(s)["test_breaker_tripped"] == 1
    assert "passed on none: <b>no driver" in surveyed(s)["trends"]["warnings"][0]
    s.resume()
    assert "its test is broken" not in status(s) and gauges(s)["test_breaker_tripped"] == 0


def test_a_quarantine_is_shown_with_the_time_at_which_it_really_ends(status):
    s = Recording("a b")
    for _ in range(4):
        s.wait(3 * DAY)
        s.break_nodes("a01")
        s.mend("a01")
    assert "a01 quarantined" in status(s) and "the quarantine ends at 1970-02-07T13:46:40Z" in status(s)
    assert surveyed(s)["trends"]["riskiest"]["rows"][0]["state"] == "quarantined until 1970-02-07"
    s.wait(14 * DAY - 1)
    assert gauges(s)["quarantined_nodes"] == 1
    s.wait(1)
    assert gauges(s)["quarantined_nodes"] == 0


def test_the_story_of_a_node_has_its_tests():
    s = proving()
    answer(s, "passed", "all is well")
    cluster, picked = Cluster(), []
    for entry in s.entries:
        indexes = Selection(nodes=frozenset(["a01"])).picks(entry, cluster)
        picked += [(type_name(entry.commit.events[i]), tell(entry, cluster)[i]) for i in indexes]
        fold(cluster, entry)
    assert [name for name, _ in picked[-5:]] == [
        *("proving_started", "validation_ordered", "validation_finished", "validation_ended", "node_proved")
    ]
    assert picked[-2][1].endswith("of a01 has passed: all is well")


def explained(s, node="a01"):
    outlook = of_node(s.cluster, s.cluster.nodes[node], s.world.now)
    return outlook.summary, "\n".join(outlook.would_change)


def test_a_node_that_backs_off_says_when_it_is_tested_and_how_to_do_that_now(status):
    s = proving()
    answer(s, "inconclusive", "no dcgmi")
    assert f"run again at {to_the_second(s.world.now + 60)}, or now with `node test`" in status(s)
    assert "`rackward node test a01`" in explained(s)[1]
    s.wait(59)
    assert not s.cluster.ledger.tests
    s.wait(1)
    answer(s, "inconclusive", "no dcgmi")
    s.pause()
    assert "`rackward resume`" in explained(s)[1] and "node test" not in explained(s)[1]


def test_an_incident_of_its_rack_is_shown_with_its_end(status):
    s = proving("a b c d e f")
    for number in range(2, 8):
        s.break_nodes(f"a0{number}")
    closes = to_the_second(incident_ends(s.cluster, s.cluster.racks["a"]))
    assert f"the test waits until the incident of a closes, at {closes}" in status(s)
    for node in ("a01", "a02", "a18"):
        summary, ways = explained(s, node)
        assert "incident" in summary and f"no new fault in a until {closes}" in ways


def test_a_broken_test_of_racks_is_shown_until_a_resume(status):
    s = Recording("a b", settings=Settings(validation=ValidationSettings(tests_racks=True)))
    s.tell(f.MaintenanceRequested("a"))
    s.tell(f.RackResumeRequested("a"))
    while not s.cluster.pools["default"].testing.rack_broken:
        answer(s, "failed", "no mpirun")
    assert "its test of racks is broken" in status(s) and "return untested" not in status(s)
    assert "no mpirun" in status_of(s.cluster).pools["default"].test_broken
    assert gauges(s)["test_breaker_tripped"] == 1
    assert [check.result for check in stuck_test_checks(s.cluster)] == ["failed"]
    cluster, told = Cluster(), []
    for entry in s.entries:
        told += tell(entry, cluster)
        fold(cluster, entry)
    assert any("the test of a is taken for broken, and skipped for a[01-18]" in line for line in told)
    s.resume()
    assert "is broken" not in status(s) and gauges(s)["test_breaker_tripped"] == 0


def test_a_node_that_failed_a_working_test_says_why_a_broken_one_keeps_it_out(status):
    s = proving()
    answer(s, "failed", "bad GPU")
    for node, result in (("b01", "passed"), ("b02", "failed"), ("b03", "failed")):
        s.tell(f.ValidationRequested(node))
        answer(s, result)
    while not s.cluster.pools["default"].testing.breaker:
        answer(s, "failed")
    s.bring_back("a01")
    assert "it failed the test before that broke; the test waits until it works again" in status(s)
    assert "a fix of the pool's broken test" in explained(s)[1]
