"""The fold: the cluster after one more entry of the log. It is total and deterministic."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import assert_never, get_args

from rackward.events import decisions as d
from rackward.events.commit import Entry
from rackward.events.errors import BrokenLogError
from rackward.events.facts import (
    AnyRequest,
    JobSubmitted,
    MemoKept,
    ProgressFact,
    ProgressSeen,
    VerdictRequested,
)
from rackward.state.cluster import Changes, Cluster
from rackward.state.fold import fleet, health, plans, risk
from rackward.state.fold.facts import fold_fact
from rackward.state.fold.intent import edit_node, open_nodes
from rackward.state.fold.jobs import fold_job
from rackward.state.fold.validation import fold_validation
from rackward.state.index.upkeep import refresh
from rackward.state.records import Hold, Skipped

KEPT_SKIPPED = 10
_NOT_FROM_BACKEND = frozenset((*get_args(AnyRequest), *get_args(ProgressFact), JobSubmitted, MemoKept))
_INCONSISTENT = (LookupError, ValueError, ArithmeticError)


def fold(cluster: Cluster, entry: Entry) -> Changes:
    """Applies `entry` to `cluster`, and says what it touched."""
    fold_records(cluster, entry)
    try:
        refresh(cluster, cluster.changes)
    except _INCONSISTENT as error:
        raise _inconsistent(entry.seq, error) from error
    return cluster.changes


def fold_records(cluster: Cluster, entry: Entry) -> None:
    """Applies `entry` to the ledger alone. No record depends on an index, so a rebuild indexes once."""
    ledger, commit = cluster.ledger, entry.commit
    seq = entry.seq
    _check_order(cluster, entry)
    ledger.seq, ledger.time, ledger.commit_id = seq, entry.at, commit.id
    if commit.offset > ledger.offset:
        ledger.offset = commit.offset
    cluster.changes = Changes()
    if entry.decision:
        ledger.decision_seq, ledger.decision_id = entry.seq, commit.id
        try:
            for index, event in enumerate(commit.events):
                _decision(cluster, event, f"{seq}.{index}")  # type: ignore[arg-type]  # `decode` has checked
        except _INCONSISTENT as error:
            raise _inconsistent(entry.seq, error) from error
        return
    if entry.stray:
        ledger.decision_seq = entry.seq
    if entry.problem:
        cluster.count("skipped")
        ledger.skipped = [*ledger.skipped[1 - KEPT_SKIPPED :], Skipped(entry.seq, entry.problem)]
    else:
        for index, event in enumerate(commit.events):
            if type(event) not in _NOT_FROM_BACKEND:
                ledger.last_fact_at = entry.at
            fold_fact(cluster, event, f"{seq}.{index}", commit.by)  # type: ignore[arg-type]
        if not cluster.changes.jobs:
            cluster.changes.routine = all(type(event) is ProgressSeen for event in commit.events)


@contextmanager
def folding(entry: Entry) -> Iterator[None]:
    """Wraps the fold of an entry that no controller need have written, as an export can be edited."""
    if entry.unread:
        raise BrokenLogError(entry.problem)
    try:
        yield
    except (LookupError, ArithmeticError) as error:
        raise _inconsistent(entry.seq, error) from error


def _inconsistent(seq: int, error: Exception) -> BrokenLogError:
    return BrokenLogError(
        f"the commit at sequence {seq} does not fit the log before it ({error!r}). "
        "Restore the log from a whole copy."
    )


def _check_order(cluster: Cluster, entry: Entry) -> None:
    ledger = cluster.ledger
    if entry.seq != ledger.seq + 1:
        raise BrokenLogError(
            f"the log goes from sequence {ledger.seq} to {entry.seq}, so history is missing. "
            "Restore it from a whole copy."
        )
    if entry.decision and entry.commit.prev != ledger.decision_id:
        raise BrokenLogError(
            f"the decision at sequence {entry.seq} does not follow the one at {ledger.decision_seq}, "
            "so the log has lost or gained a decision. Restore it from a whole copy."
        )


def _decision(cluster: Cluster, event: d.Decision, ref: str) -> None:
    asked = cluster.inbox.pop(event.cause, None)
    if asked and isinstance(asked.request, VerdictRequested) and asked.request.verdict != "return":
        edit_node(cluster, asked.request.node).open_requests -= 1
    if isinstance(event, d.JobDecision):
        fold_job(cluster, event, ref)
        return
    if isinstance(event, d.AnyVerdict):
        fleet.judge(cluster, event, ref)
        return
    if isinstance(event, d.ValidationDecision):
        fold_validation(cluster, event, ref)
        return
    match event:
        case d.NodesHeld():
            old, began, since = cluster.pools[event.pool].hold, cluster.time, cluster.time
            if old and old.job == event.job:
                began, since = old.began, old.since if old.racks == event.racks else since
            _hold(cluster, event.pool, Hold(event.job, event.racks, began, since, event.for_moves))
        case d.HoldReleased():
            _hold(cluster, event.pool, None)
        case d.ReserveSet():
            fleet.set_reserve(cluster, event)
        case d.SparesOpened():
            open_nodes(cluster, cluster.pools[event.pool], event.job, event.nodes)
            cluster.jobs[event.job].given_spares = bool(event.nodes)
        case d.NodeRacked():
            fleet.rack_node(cluster, event.node, event.rack, event.switch, ref)
        case d.NodeRemoved():
            fleet.rack_node(cluster, event.node, "", "", ref)
        case d.SwitchBlamed():
            risk.blame_switch(cluster, event, ref)
        case d.NodeFlagged():
            edit_node(cluster, event.node).flagged = event.rack
        case d.SignalDropped():
            health.drop_signal(cluster, event, ref)
        case d.RemedyOrdered():
            health.order_remedy(cluster, event, ref)
        case d.RemedyAbandoned():
            health.abandon_remedy(cluster, event)
        case d.MaintenanceSet() | d.MaintenanceOpened() | d.MaintenanceEnded():
            fleet.set_window(cluster, event, ref)
        case d.PlanStarted():
            plans.start_plan(cluster, event, ref)
        case d.PlanCompleted() | d.PlanAbandoned():
            plans.close_plan(cluster, event)
        case d.ActionAdvised():
            plans.advise(cluster, event)
        case d.IncidentOpened() | d.IncidentClosed():
            fleet.set_incident(cluster, event, ref)
        case d.BreakerTripped() | d.BreakerReset():
            fleet.set_breaker(cluster, event, ref)
        case d.SilenceNoticed() | d.SilenceEnded():
            cluster.ledger.silent = isinstance(event, d.SilenceNoticed)
            cluster.changes.everything = True
        case d.PolicySet():
            fleet.set_policy(cluster, event, ref)
        case d.Paused():
            fleet.pause(cluster, event, ref)
        case d.Resumed():
            fleet.resume(cluster, event)
        case d.RequestDeclined():
            pass
        case _:
            assert_never(event)


def _hold(cluster: Cluster, name: str, hold: Hold | None) -> None:
    pool = cluster.pools[name]
    old = pool.hold
    if old and hold and old.job == hold.job:
        cluster.changes.racks.update(rack for rack, _ in old.racks.items() ^ hold.racks.items())
        cluster.changes.racks.update(rack for rack, _ in old.all_racks.items() ^ hold.all_racks.items())
    else:
        cluster.changes.racks.update(old.all_racks if old else (), hold.all_racks if hold else ())
    pool.hold = hold
    cluster.changes.pools.add(name)
