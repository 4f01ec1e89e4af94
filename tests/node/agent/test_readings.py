import pytest

from rackward.adapters.signals.findings import Finding, Reading, unread
from rackward.events import facts as f
from rackward.node.agent.outbox import Outbox
from rackward.node.agent.readings import Readings
from rackward.node.agent.state_file import AgentState

CLEAN, LOST = Reading(gpus=4), Reading([Finding("gpu-lost", "fatal")], gpus=4)
NO_TOOL = unread("nvidia-smi cannot be run")
CHECKED = f.NodeChecked("n", "agent")


@pytest.fixture
def facts_after(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    state = AgentState("n")
    outbox = Outbox(state, "boot", 0, 0)
    readings = Readings(state, outbox, "auto")

    def take(*taken):
        state.pending = []
        for reading in taken:
            readings.take(reading, 0)
        return state.pending

    return take


def test_a_machine_that_never_had_gpus_is_not_unknown(facts_after):
    assert facts_after(*[NO_TOOL] * 10) == []


def test_a_reading_that_stays_unknown_is_a_signal_and_clears_none(facts_after):
    assert [fact.signal for fact in facts_after(LOST, LOST)] == ["agent:gpu-lost"]
    assert facts_after(NO_TOOL, NO_TOOL) == []
    assert [(fact.signal, fact.severity) for fact in facts_after(NO_TOOL)] == [("agent:unreadable", "silent")]
    cleared = [f.SignalCleared("n", name) for name in ("agent:gpu-lost", "agent:unreadable")]
    assert facts_after(CLEAN) == [*cleared, CHECKED]


def test_a_check_and_a_clique_are_told_only_when_they_are_news(facts_after):
    assert facts_after(Reading(rack="u.1", gpus=4)) == [f.CliqueSeen("n", "u.1"), CHECKED]
    assert facts_after(CLEAN, Reading(rack="u.1", gpus=4)) == []
    assert facts_after(Reading(rack="u.2", gpus=4)) == [f.CliqueSeen("n", "u.2")]


def test_a_driver_that_hangs_is_a_signal_whatever_the_words(facts_after):
    stuck = unread("any words", hung=True)

    assert facts_after(stuck, stuck) == []
    assert facts_after(stuck) == [f.SignalRaised("n", "agent:hung", "silent", "any words")]


def test_a_node_is_checked_only_when_its_gpus_and_its_ports_are_both_well():
    state = AgentState("n")
    readings = Readings(state, Outbox(state, "boot", 0, 0), "auto", ("ports", "imex"))

    readings.take_ports(Reading(), 1, expected=True)
    readings.take_imex(Reading([Finding("imex-down", "cordon")]), 1)
    assert readings.clean_at is None
    for ports in (Reading([Finding("port-down", "flaky")]), unread("stuck")):
        readings.take_ports(ports, 2, expected=True)
        readings.take(CLEAN, 3)
        assert CHECKED not in state.pending and set(state.raised) == {"agent:port-down", "agent:imex-down"}

    readings.take_ports(Reading(), 4, expected=True)
    assert CHECKED in state.pending and readings.clean_at == 1 and set(state.raised) == {"agent:imex-down"}
    readings.take_imex(Reading(), 5)
    assert not state.raised
