"""Which trace an event belongs to, on logs that the real controllers decide."""

import pytest
from msgspec.structs import replace

from rackward.controllers.roster import Roster
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import FORMAT, Commit, Entry
from rackward.events.reasons import because
from rackward.events.settings import Settings, ValidationSettings
from rackward.runtime.telemetry import lineage
from rackward.runtime.telemetry.lineage import Lineage
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold

TRACE, SPAN = "ab" * 16, "cd" * 8


class Traced:
    def __init__(self):
        self.cluster, self.lineage, self.roster = Cluster(), Lineage(), Roster()
        self.write([d.PolicySet(Settings(), cause="", reason=because("seeded"))])
        self.report([*(f.NodeSeen(f"n{n}", f"r{n // 18}") for n in range(72)), f.SourceSynced("test")])

    def write(self, events, trace=""):
        cluster, decision = self.cluster, isinstance(events[0], d.BaseDecision)
        commit = Commit(FORMAT, f"c{cluster.seq}", events, cluster.ledger.decision_id)
        entry = Entry(cluster.seq + 1, 1.0, decision, replace(commit, trace=trace))
        changes = fold(cluster, entry)
        self.roster.notice(changes)
        return self.lineage.add(cluster, entry, changes)

    def report(self, facts, trace=""):
        """The steps of the facts, and those of the decisions that follow with their parents."""
        steps, decided = list(self.write(facts, trace)), {}
        while proposal := self.roster.propose(self.cluster, 1.0):
            decided |= self.write(proposal[1])
        return steps, decided


def fault(node):
    return f.SignalRaised(node, "xid-79", "fatal")


def test_the_report_of_a_test_stays_in_the_trace_of_the_request_for_it():
    traced = Traced()
    traced.report([f.PolicyRequested(Settings(mode="enforce", validation=ValidationSettings()))])
    [request], _ = traced.report([f.ValidationRequested("n0")])
    [test] = traced.cluster.ledger.tests
    [report], decided = traced.report([f.ValidationFinished(test, "passed")])
    assert {step.trace_id for step in (report, *decided)} == {request.trace_id}


def test_two_faults_in_one_commit_are_two_traces_that_every_process_names_alike():
    (signals, verdicts), (elsewhere, _) = (Traced().report([fault("n0"), fault("n20")]) for _ in range(2))
    assert [(step.trace_id, step.span_id) for step in signals] == [(s.trace_id, s.span_id) for s in elsewhere]
    assert signals[0].trace_id != signals[1].trace_id
    for signal in signals:
        [verdict] = [step for step, parent in verdicts.items() if parent is signal]
        assert (verdict.trace_id, verdict.events[0].node) == (signal.trace_id, signal.events[0].node)


def test_a_fact_that_has_a_trace_passes_it_on():
    _, verdicts = Traced().report([fault("n0")], f"00-{TRACE}-{SPAN}-01")
    [(verdict, parent)] = verdicts.items()
    assert (verdict.trace_id, parent.span_id, parent.owed) == (int(TRACE, 16), int(SPAN, 16), False)


@pytest.mark.parametrize("trace", ["nonsense", f"00-{'0' * 32}-{SPAN}-01", f"00-{TRACE}-{SPAN}-01\n"])
def test_a_malformed_trace_is_ignored(trace):
    [signal], _ = Traced().report([fault("n0")], trace)
    assert signal.trace_id == Traced().report([fault("n0")])[0][0].trace_id


def test_a_decision_whose_cause_is_forgotten_starts_a_trace(monkeypatch):
    monkeypatch.setattr(lineage, "REMEMBERED", 1)
    signals, verdicts = Traced().report([fault("n0"), fault("n20")])
    [(verdict, parent)] = verdicts.items()
    assert parent is None and verdict.trace_id not in {signal.trace_id for signal in signals}
