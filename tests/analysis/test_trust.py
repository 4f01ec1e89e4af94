"""What status, explain, the story, the report and the metrics say of proving and quarantine."""

import pytest

from rackward.analysis.explain.outlook import of_job, of_node, of_rack
from rackward.analysis.selection import Selection
from rackward.analysis.status import status_of
from rackward.analysis.story import tell
from rackward.cli.render.live_frame import Frame
from rackward.cli.render.rack_map import print_status
from rackward.console.page import render
from rackward.console.rack_view import view_of
from rackward.console.survey import Survey
from rackward.events import facts as f
from rackward.events.commit import type_name
from rackward.events.settings import Settings, ValidationSettings
from rackward.runtime.telemetry.readings import read_state
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from support.recording import Recording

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


def page(s):
    survey, cluster = Survey(), Cluster()
    for entry in s.entries:
        survey.apply(cluster, entry)
    survey.finish(cluster, cluster.time)
    return render(survey, cluster, "log")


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


def test_a_stuck_rack_test_says_why_its_nodes_stay_out(status):
    s = Recording("a b", settings=Settings(validation=ValidationSettings(tests_racks=True)))
    s.tell(f.MaintenanceRequested("a"))
    s.tell(f.RackResumeRequested("a"))
    while s.cluster.ledger.tests:
        answer(s, "failed", "3 GB/s")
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
    assert "passed on none: &lt;b&gt;no driver" in page(s)
    s.resume()
    assert "its test is broken" not in status(s) and gauges(s)["test_breaker_tripped"] == 0


def test_a_quarantine_is_shown_with_the_time_at_which_it_really_ends(status):
    s = Recording("a b")
    for _ in range(4):
        s.wait(3 * DAY)
        s.break_nodes("a01")
        s.mend("a01")
    assert "a01 quarantined" in status(s) and "the quarantine ends at 1970-02-07T13:46:40Z" in status(s)
    assert "quarantined until 1970-02-07" in page(s)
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
