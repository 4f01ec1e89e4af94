"""The fold takes the steps of the tables, and no others."""

from typing import get_args

import pytest
from msgspec.structs import replace

from frozen.fixtures import fixture_of
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Commit, Entry
from rackward.events.jobs import JobSpec
from rackward.events.reasons import Reason
from rackward.events.settings import Settings
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from rackward.state.records import Queued
from rackward.state.snapshot import dump
from rackward.state.transitions import JOB_LIFE, NODE_HEALTH

WHY = {"cause": "", "reason": Reason("test")}
ADMIT, PLACE = d.JobAdmitted("j", "default", "hosted", 1, **WHY), d.JobPlaced("j", ("n1",), **WHY)
END = d.JobEnded("j", "cancelled", **WHY)
WAY_TO = {"submitted": [], "queued": [ADMIT], "placed": [ADMIT, PLACE], "ended": [ADMIT, PLACE, END]}
DECISIONS = [
    replace(ADMIT, priority=1),
    PLACE,
    END,
    d.JobRejected("j", **WHY),
    d.JobAdopted("j", ("n2",), **WHY),
    d.JobRequeued("j", **WHY),
    d.PlacementWithdrawn("j", 60, **WHY),
    d.RankLost("j", 0, "n1", **WHY),
    d.NodeSwapped("j", 0, "n1", "n2", "a", **WHY),
    d.SliceMoved("j", 0, ("n2",), "a", "a", **WHY),
    d.JobResized("j", 1, ("n1", "n2"), **WHY),
    d.JobDegraded("j", (0,), **WHY),
    d.JobRestarted("j", **WHY),
    d.JobHung("j", "learned", by_launcher=True, **WHY),
    d.StopOrdered("j", "p", 60, **WHY),
]


def commit(cluster, *events):
    decision = isinstance(events[0], d.BaseDecision)
    fold(cluster, Entry(cluster.seq + 1, 0, decision, Commit(2, "", events)))


def cluster_with_job(phase):
    cluster = Cluster()
    commit(cluster, d.PolicySet(Settings(mode="enforce"), **WHY))
    commit(cluster, f.JobSubmitted("j", JobSpec(name="j", nodes=1)))
    racked = [d.NodeRacked(node, "a", **WHY) for node in ("n1", "n2")]
    commit(cluster, *racked, *WAY_TO[phase], d.PlanStarted("p", "drain", "j", (), ("j",), **WHY))
    return cluster


def test_the_tables_name_every_decision_of_their_kind():
    in_table = {step for steps in JOB_LIFE.values() for step in steps} - {"opted out"}

    assert in_table == set(get_args(d.JobDecision)) == set(map(type, DECISIONS))
    assert set(NODE_HEALTH) == {kind for kind in get_args(d.Decision) if issubclass(kind, d.Verdict)}


@pytest.mark.parametrize("phase", JOB_LIFE)
def test_a_job_takes_the_step_in_the_table_and_any_other_decision_changes_nothing(phase):
    for event in DECISIONS:
        cluster, untouched = cluster_with_job(phase), cluster_with_job(phase)
        job, step = cluster.jobs["j"], JOB_LIFE[phase].get(type(event))
        before = job.state

        commit(cluster, event)
        commit(untouched, d.RequestDeclined(**WHY))

        assert (dump(cluster) == dump(untouched)) == (step is None), event
        assert (job.state is before) == (step in (None, "stays")), event
        assert job.phase == (phase if step in (None, "stays") else step), event
        assert {node.name for node in cluster.nodes.values() if node.job} == set(job.nodes) - {None}


def test_a_running_job_that_is_opted_out_gives_up_its_intended_nodes():
    cluster = cluster_with_job("placed")

    commit(cluster, replace(ADMIT, kind="foreign"))

    assert (cluster.jobs["j"].state, cluster.nodes["n1"].job) == (Queued(), "")


def test_a_job_keeps_its_place_at_the_front_until_it_is_placed():
    cluster = cluster_with_job("placed")

    commit(cluster, d.JobRequeued("j", front=True, **WHY), ADMIT, d.JobRequeued("j", **WHY))
    assert cluster.jobs["j"].state == Queued(front=True)

    commit(cluster, PLACE, d.JobRequeued("j", **WHY))
    assert cluster.jobs["j"].state == Queued()


def without_words(job):
    hang = job.training.hang and replace(
        job.training.hang, event=replace(job.training.hang.event, reason=None)
    )
    return replace(job, why=None, training=replace(job.training, hang=hang))


@pytest.mark.parametrize("number", [1, 2], ids="format-{}".format)
def test_the_fold_reads_a_reason_only_for_its_words(number, monkeypatch):
    monkeypatch.setattr(Reason, "text", "words")
    cluster, blind = Cluster(), Cluster()

    for entry in fixture_of(number).fold_onto(Cluster()):
        events = [replace(e, reason=Reason("test")) if entry.decision else e for e in entry.commit.events]
        fold(cluster, entry)
        fold(blind, replace(entry, commit=replace(entry.commit, events=events)))

        assert blind.nodes == cluster.nodes
        assert [*map(without_words, blind.jobs.values())] == [*map(without_words, cluster.jobs.values())]
        assert blind.ledger.totals == cluster.ledger.totals
