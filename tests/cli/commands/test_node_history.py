"""`node history`, on exports."""

import json
from pathlib import Path

import pytest

from rackward.events import facts as f
from rackward.events.settings import Settings, ValidationSettings
from support.recording import Recording, exported

HOUR, DAY = 3600.0, 86_400.0


@pytest.fixture
def history(cli):
    def run(fleet, *words):
        return cli.run(
            "node", "history", *words, "--log", exported(cli.home / "log.jsonl", fleet.entries)
        ).stdout

    return run


def outage(fleet, node, seconds, detail="Xid 79: GPU has fallen off the bus"):
    fleet.tell(f.SignalRaised(node, "kernel:xid-79", "fatal", detail))
    fleet.wait(seconds)
    fleet.clear(node, "kernel:xid-79")


def test_the_riskiest_come_first_and_an_old_fault_weighs_less(history):
    fleet = Recording("a")
    outage(fleet, "a01", HOUR)
    fleet.wait(14 * DAY - HOUR)
    fleet.fail("a02")
    nodes = json.loads(history(fleet, "--json"))["nodes"]
    assert [(name, own["risk"]) for name, own in nodes.items()] == [("a02", 1.0), ("a01", 0.5)]
    assert (nodes["a01"]["out_seconds"], nodes["a02"]["faults"][0]["back_at"]) == (HOUR, None)
    assert [line.split()[:5] for line in history(fleet).splitlines()[1:3]] == [
        ["a02", "a", "failed", "1.00", "1"],
        ["a01", "a", "healthy", "0.50", "1"],
    ]


def test_a_record_has_every_fault_though_the_state_keeps_only_the_latest(history):
    fleet = Recording("a", max_quarantined=0)
    for _ in range(70):
        outage(fleet, "a01", HOUR)
        fleet.wait(DAY)
    assert len(fleet.cluster.nodes["a01"].faults) < 70
    record = history(fleet, "a01")
    assert "1970-01-12T13:46:40Z  Fault 1, in rack a: kernel:xid-79: Xid 79: GPU has fallen off" in record
    assert "1970-01-12T14:46:40Z  Back in service" in record
    assert record.count("Out of service for 1 h.") == 70 and "[70 reports]" in record


def test_a_fault_that_is_excused_later_says_why(history):
    fleet = Recording("a b c d e f")
    for number in range(1, 6):
        fleet.break_nodes(f"a0{number}")
    record = history(fleet, "a01")
    assert "Risk:    0.00" in record and "1 (1 not counted)" in record
    assert "It does not count, because it was part of an incident of its whole rack." in record


def test_no_failure_of_a_broken_test_counts(history):
    fleet = Recording("a", settings=Settings(validation=ValidationSettings()))
    fleet.tell(*(f.ValidationRequested(node) for node in ("a01", "a02", "a03")))
    for test in list(fleet.cluster.ledger.tests):
        fleet.tell(f.ValidationFinished(test, "failed", "no driver"))
    nodes = json.loads(history(fleet, "a[01-03]", "--json"))["nodes"].values()
    assert {(own["risk"], own["tests"][0]["excuse"]) for own in nodes} == {(0, "the test itself was broken")}
    assert "no driver\n                          It does not count, because the test" in history(fleet, "a03")


def test_a_quarantine_is_shown_with_its_end(history):
    fleet = Recording("a b")
    for _ in range(4):
        fleet.wait(3 * DAY - HOUR)
        outage(fleet, "a01", HOUR)
    assert "State:   quarantined until 1970-02-07T12:46:40Z" in history(fleet, "a01")
    fleet.wait(14 * DAY)
    assert "1970-02-07T12:46:40Z  Quarantine ended" in history(fleet, "a01")


def test_a_remedy_is_shown_with_its_result(history):
    fleet = Recording("a", remediation="rackward")
    fleet.signal("a01", "fatal")
    order = fleet.cluster.nodes["a01"].remedy.order
    fleet.tell(f.RemedyStarted("a01", order, "me"), f.RemedyFinished("a01", order, False, "no BMC"))
    assert "Remedy failed: no BMC" in history(fleet, "a01")


def test_a_signals_text_stays_text(history):
    fleet = Recording("a")
    outage(fleet, "a01", 1, "\x1b[2J\nFault 2")
    for words in ((), ("a01",)):
        assert "\\x1b[2J\\nFault 2" in history(fleet, *words)


def test_a_node_with_no_faults_has_a_record_and_an_unknown_one_is_refused(cli, history):
    fleet = Recording("a")
    assert history(fleet) == "No node has had a fault or a test.\n"
    assert "Faults:  0" in history(fleet, "a01")
    assert "did you mean 'a01'" in cli.error("node", "history", "A01", "--log", "log.jsonl")
    assert "a is a rack" in cli.error("node", "history", "a", "--log", "log.jsonl")


def test_an_export_of_format_1_has_its_faults(cli):
    export = Path(__file__).parents[2] / "harness/frozen/format-1/export.jsonl"
    events = map(json.loads, export.read_text().splitlines())
    failed = {event["node"] for event in events if event.get("type") == "node_failed"}
    nodes = json.loads(cli.run("node", "history", "--json", "--log", export).stdout)["nodes"]
    assert failed and failed <= {name for name, own in nodes.items() if own["faults"]}


def test_a_fault_during_a_quarantine_does_not_end_it(history):
    fleet = Recording("a b")
    for _ in range(5):
        fleet.wait(3 * DAY)
        outage(fleet, "a01", HOUR)
    record = history(fleet, "a01")
    assert (record.count("Quarantined:"), record.count("so far")) == (1, 1)
    assert "Still out of service at fault 5." in record
    assert "Quarantine ended" not in record and "enough faults" not in record


def test_a_node_that_was_spared_a_quarantine_says_why(history):
    fleet = Recording("a b", max_quarantined=0.01)
    for _ in range(4):
        fleet.wait(3 * DAY)
        outage(fleet, "a01", HOUR)
        outage(fleet, "b01", HOUR)
        fleet.fail("b02")
        fleet.tell(f.VerdictRequested("b02", "return"))
    assert "enough faults" not in history(fleet, "a01")
    assert history(fleet, "b01").count("a quarantine, but its pool was at `max_quarantined`") == 1
    assert history(fleet, "b02").count("a quarantine, but an operator returned it") == 1


def test_no_failure_of_a_broken_test_of_racks_counts(history):
    fleet = Recording("a b", settings=Settings(validation=ValidationSettings(tests_racks=True)))
    fleet.tell(f.MaintenanceRequested("a"))
    fleet.tell(f.RackResumeRequested("a"))
    while not fleet.cluster.pools["default"].testing.rack_broken:
        fleet.tell(f.ValidationFinished(next(iter(fleet.cluster.ledger.tests)), "failed"))
    nodes = json.loads(history(fleet, "--json"))["nodes"].values()
    assert {test["excuse"] for own in nodes for test in own["tests"]} == {"the test itself was broken"}
    assert "Test failed (b[01-02] to check the test itself)" in history(fleet, "b01")
