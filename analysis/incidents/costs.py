"""Adds up an incident's faults and outages: its moments, and the node-hours that it lost."""

from collections.abc import Iterable, Sequence

from rackward.analysis.goodput.job_account import LATE_REPORT, Interruption
from rackward.analysis.incidents.incident import Hit, Incident, Kind
from rackward.analysis.incidents.outages import Case, Cause, Outage
from rackward.events import decisions as d
from rackward.state.cluster import Cluster
from rackward.state.fold.plans import HOUR
from rackward.state.views import host_name, job_state

REPAIRS = (
    d.NodeSwapped,
    d.SliceMoved,
    d.JobResized,
    d.JobDegraded,
    d.PlanStarted,
    d.JobRequeued,
    d.ActionAdvised,
)
_REPAIR_TYPES = {kind.__struct_config__.tag for kind in (*REPAIRS, d.JobHung)}


def share_out(interruptions: Sequence[Interruption], outages: Sequence[Outage]) -> None:
    """Gives each of one job's interruptions to the outages that it overlaps."""
    for outage in outages:
        outage.measured = []
    for each in interruptions:
        for slack in (0.0, LATE_REPORT):
            if own := [outage for outage in outages if _overlaps(outage, each, slack)]:
                for outage in own:
                    outage.measured.append((each, 1 / len(own)))
                break


def _overlaps(outage: Outage, interruption: Interruption, slack: float) -> bool:
    return outage.since <= interruption.until + slack and (
        outage.until is None or interruption.since <= outage.until
    )


def summarise(cluster: Cluster, first: Case, cases: list[Case], end: float) -> Incident:
    of_nodes = [
        case
        for case in cases
        if not isinstance(case, Cause) and (not case.hang or case.fault.verdict_at is not None)
    ]
    failed = {case.fault.node for case in of_nodes if not case.mild and case.fault.verdict_at is not None}
    faults = [case.fault for case in of_nodes if not (case.mild and case.fault.node in failed)]
    racks = {case.fault.node: case.fault.rack for case in cases if case.fault.node}
    racks |= first.racks if isinstance(first, Cause) else {}
    in_racks = sorted(set(racks.values()))
    outages = list(dict.fromkeys(outage for case in cases for outage in case.outages))
    hits = [_hit_of(cluster, outage, cases, end) for outage in outages]
    began = min(at for case in cases for at in (case.began_at, *(step.at for step in case.steps)))
    if first.fault.verdict_at is None and not isinstance(first, Cause):
        # With no signal to go by, it began at the job's last step.
        began = min([began, *(each.since for outage in outages for each, _ in outage.measured)])
    # An outage that an earlier fault began has steps that are not this one's.
    since = min((step.seq for case in cases for step in case.steps), default=0)
    parts = (*(case.steps for case in cases), *(outage.steps for outage in outages))
    steps = {step for each in parts for step in each if step.seq >= since}
    decisions = (step.at for step in steps if step.type in _REPAIR_TYPES)
    return Incident(
        id=first.id,
        kind=_kind(first),
        rack=in_racks[0] if len(in_racks) == 1 else "",
        nodes=sorted(racks) if isinstance(first, Cause) else list(racks),
        reason=first.fault.reason,
        began_at=began,
        signal_at=_earliest(fault.signal_at for fault in faults),
        verdict_at=_earliest(fault.verdict_at for fault in faults),
        decided_at=_earliest(decisions),
        running_at=_once_all([hit.running_at for hit in hits if hit.role == "repaired" and hit.interrupted]),
        returned_at=_once_all([fault.returned_at for fault in faults]),
        faults=faults,
        jobs=hits,
        timeline=sorted(steps),
        lost_node_hours=sum(hit.lost_node_hours for hit in hits),
        down_node_hours=sum(_seconds_out(case, end) for case in of_nodes) / HOUR,
        hang=first.hang,
        fabric=first.fabric if isinstance(first, Cause) else None,
        racks=in_racks,
    )


def _kind(first: Case) -> Kind:
    if isinstance(first, Cause):
        return "switch" if first.fabric else "test"
    return "rack" if first.group else "hang" if first.hang else "fault"


def _seconds_out(case: Case, end: float) -> float:
    until = _earliest((case.out_until, case.fault.returned_at))
    return 0.0 if case.fault.verdict_at is None else (end if until is None else until) - case.fault.verdict_at


def _hit_of(cluster: Cluster, outage: Outage, cases: list[Case], end: float) -> Hit:
    until, job = end if outage.until is None else outage.until, outage.job
    ended = outage.until is not None and not outage.resumed and job.phase == "ended"
    killed = ended and job.outcome == "failed"
    interrupted, redone = outage.interrupted or bool(outage.measured), None
    restart = 0.0
    if outage.measured:
        down = sum(each.until - each.since for each, _ in outage.measured)
        redone = sum(each.redone * part for each, part in outage.measured)
        lost = redone + sum(each.held * part for each, part in outage.measured)
    else:
        down = max(until - outage.since, 0.0) if interrupted else 0.0
        lost = down if outage.freed_at is None else min(outage.freed_at - outage.since, down)
        restart = (outage.resumed and outage.left) * outage.restart_time
    if killed:  # it has its restart to come, once its owner submits it again
        restart = outage.restart_time
    restart = min(restart, max(min(outage.ran_until, end) - until, 0.0))  # as far as that time has passed
    share = sum(case in cases for case in outage.cases) / len(outage.cases)
    if outage.until is not None:
        # A launcher's swap is over before the log has it, and only the job's steps show that it stopped.
        swapped = any(step.type == "node_swapped" for step in outage.steps)
        by_steps = outage.measured and outage.outcome == "ran on"
        outcome = ("swapped" if swapped else "restarted") if by_steps else outage.outcome
    elif not interrupted:
        outcome = "not seen to stop"
    else:
        outcome = f"still {job_state(job)}" if job.spec.managed else f"left to {host_name(cluster)}"
    nodes = (job.spec.min_nodes and len(outage.seen)) or job.spec.nodes
    size = job.full_size if outage.measured else nodes * job.share  # goodput's seconds are at the full size

    def missing(since: float, to: float) -> float:
        return job.share * sum(each.node_seconds(since, to) for each in outage.shortfalls)

    # Nodes that it is without count once. Goodput's seconds leave them out already.
    stopped = size * lost - (0.0 if outage.measured else missing(outage.since, outage.since + lost))
    assumed, shrunk = size * restart - missing(until, until + restart), missing(outage.since, end)
    return Hit(
        job=job.id,
        role=outage.role,
        nodes=nodes,
        outcome=outcome,
        down_seconds=down,
        lost_node_hours=(stopped + assumed + shrunk) * share / HOUR,
        running_at=outage.until if outage.resumed and interrupted else None,
        interrupted=interrupted,
        ended=ended,
        ran_seconds=max(until - outage.started_at, 0.0) if killed and outage.started_at else None,
        redone_seconds=redone,
        shrunk_node_hours=shrunk * share / HOUR,
        assumed_node_hours=assumed * share / HOUR,
    )


def _earliest(times: Iterable[float | None]) -> float | None:
    return min((at for at in times if at is not None), default=None)


def _once_all(times: list[float | None]) -> float | None:
    return None if None in times else max((at for at in times if at is not None), default=None)
