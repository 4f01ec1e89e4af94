"""Incidents as `incidents` shows them: in GPU-hours and money, as JSON, and as a post-mortem in Markdown."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rackward.analysis.incidents.incident import Hit, Incident
from rackward.analysis.text import called, counted, host_list, plain
from rackward.events.groups import grouped
from rackward.events.jobs import job_name
from rackward.events.times import format_time, rough_duration
from rackward.state.cluster import Cluster

METHOD = (
    "A job whose steps are watched loses the time that it has its nodes between its last step and its next, "
    "and the work that it redoes. Any other job loses its nodes' time from the signal, or its crash if that "
    "came first, until it runs again or gives them up, and `restart_time` if it restarts. Its work since the "
    "last checkpoint is not known, and is not counted. A job that fails for good also loses `restart_time`, "
    "and one that is never seen to stop loses nothing. `restart_time` is assumed, and counts only as far as "
    "it has passed. A job that shrinks also loses the time of the nodes that it is without, until it has "
    "grown back or ended."
)
_NO_RECOVERY = {
    "unhit": "no job was hit",
    "ran on": "no job stopped",
    "ended": "a job ended",
    "under way": "not yet",
}


@dataclass(frozen=True)
class Tariff:
    gpus_per_node: int
    price: float | None  # of a GPU-hour

    def gpu_hours(self, node_hours: float) -> float:
        return round(node_hours * self.gpus_per_node, 3)

    def cost(self, node_hours: float) -> float | None:
        return None if self.price is None else round(node_hours * self.gpus_per_node * self.price, 2)

    def text(self, node_hours: float) -> str:
        cost = self.cost(node_hours)
        return f"{self.gpu_hours(node_hours):,.1f} GPU-hours" + (
            "" if cost is None else f" (costing {cost:,.2f})"
        )

    def loss(self, hits: Sequence[Hit]) -> str:
        """What these jobs lost, and the parts of it that are not time in which they were seen to be down."""
        parts = {
            "from running on fewer nodes": sum(hit.shrunk_node_hours for hit in hits),
            "assumed from restart_time": sum(hit.assumed_node_hours for hit in hits),
        }
        hours = {what: self.gpu_hours(part) for what, part in parts.items() if part > 0}
        said = [f"{f'{each:,.1f}' if each >= 0.05 else 'under 0.1'} {what}" for what, each in hours.items()]
        total = self.text(sum(hit.lost_node_hours for hit in hits))
        return f"{total}, with {' and '.join(said)}" if said else total


def gpus_per_node(cluster: Cluster) -> int:
    """By the policy of the pool with the most nodes."""
    return cluster.pools[max(sorted(cluster.pools), key=cluster.size.__getitem__)].policy.gpus_per_node


def _time(at: float | None) -> str | None:
    return None if at is None else format_time(at)


def recovery_seconds(incident: Incident) -> float | None:
    return None if incident.running_at is None else round(incident.running_at - incident.began_at, 6)


def recovery_text(incident: Incident) -> str:
    """How long it was until its jobs ran again, or why there is no such time."""
    seconds = recovery_seconds(incident)
    return _NO_RECOVERY[incident.recovery] if seconds is None else rough_duration(seconds)


def fates(hits: Sequence[Hit]) -> list[str]:
    """`llm (swapped, down for 30 s)`, once for each job."""
    jobs = grouped((hit.job, _fate(hit)) for hit in hits)
    return [f"{called(job)} ({'; then '.join(own)})" for job, own in jobs.items()]


def part_of(incident: Incident, hit: Hit) -> Literal["gave way", "hung", "lost a node"]:
    return "gave way" if hit.role == "stopped" else "hung" if incident.hang else "lost a node"


def _fate(hit: Hit) -> str:
    if hit.ran_seconds is not None:
        return f"failed for good, after running for {rough_duration(hit.ran_seconds)}"
    down = f", down for {rough_duration(hit.down_seconds)}" if hit.interrupted else ""
    redone = f", {rough_duration(hit.redone_seconds)} of work redone" if hit.redone_seconds else ""
    return f"{hit.outcome}{down}{redone}"


def document(incident: Incident, tariff: Tariff) -> dict[str, Any]:
    moments = ("began_at", "signal_at", "verdict_at", "decided_at", "running_at", "returned_at")
    return {
        **{
            key: getattr(incident, key)
            for key in ("id", "kind", "fabric", "rack", "racks", "nodes", "reason")
        },
        **{key: _time(getattr(incident, key)) for key in moments},
        "recovery_seconds": recovery_seconds(incident),
        "lost_gpu_hours": tariff.gpu_hours(incident.lost_node_hours),
        "lost_cost": tariff.cost(incident.lost_node_hours),
        "down_gpu_hours": tariff.gpu_hours(incident.down_node_hours),
        "hang": incident.hang,
        "faults": [
            {key: getattr(fault, key) for key in ("node", "reason", "doubted", "by_test", "quarantined")}
            | {key: _time(getattr(fault, key)) for key in ("signal_at", "verdict_at", "returned_at")}
            for fault in incident.faults
        ],
        "jobs": [
            {
                "job": job_name(hit.job),
                "id": hit.job,
                "role": hit.role,
                "nodes": hit.nodes,
                "outcome": hit.outcome,
                "interrupted": hit.interrupted,
                "ran_seconds": None if hit.ran_seconds is None else round(hit.ran_seconds, 6),
                "down_seconds": round(hit.down_seconds, 6),
                "measured": hit.redone_seconds is not None,
                "redone_seconds": round(hit.redone_seconds or 0.0, 6),
                "lost_gpu_hours": tariff.gpu_hours(hit.lost_node_hours),
                "shrunk_gpu_hours": tariff.gpu_hours(hit.shrunk_node_hours),
                "assumed_gpu_hours": tariff.gpu_hours(hit.assumed_node_hours),
            }
            for hit in incident.jobs
        ],
        "timeline": [
            {"at": format_time(step.at), "seq": step.seq, "type": step.type, "text": step.text}
            for step in incident.timeline
        ],
    }


def _of_switch(incident: Incident) -> str:
    """A node that is only suspect has not lost its links."""
    judged = {fault.node for fault in incident.faults if fault.verdict_at is not None}
    mild = len({fault.node for fault in incident.faults} - judged)
    nodes = counted(len(incident.nodes) - (mild if judged else 0), "node")
    more = f"; {mild} more had errors" if mild else ""
    if incident.fabric == "nvlink":
        trays = f"the switch trays of {incident.rack}"
        if not judged:
            return f"{trays} are suspect, as {nodes} had NVLink errors"
        return f"{trays} failed, and {nodes} lost NVLinks{more}"
    nodes += f" of {incident.rack or counted(len(incident.racks), 'rack')}"
    if not judged:
        return f"a network switch is suspect, as {nodes} had link errors"
    return f"a network switch failed, and {nodes} lost links{more}"


def headline(incident: Incident) -> str:
    if incident.fabric:
        return _of_switch(incident)
    nodes = counted(len(incident.nodes), "node")
    if incident.kind == "test":
        return f"the site's test was broken, and failed {nodes}"
    if incident.kind == "rack":
        return f"{nodes} of {incident.rack} failed together"
    if hang := incident.hang:
        blame = f" on {hang.culprit.node}" if hang.culprit else ""
        return f"{called(hang.job)} hung{blame}"
    return f"{incident.nodes[0]} failed{' its test' * incident.faults[0].by_test}"


def _inert(text: str) -> str:
    """No markup, HTML, link or mention survives a backslash before each mark that could start one."""
    return re.sub(r"([\\`*_\[\]<>|&~!#$@:.])(?!\s|$)|([\\`*_\[\]<>|&~$])", lambda m: f"\\{m[0]}", plain(text))


def markdown(incident: Incident, tariff: Tariff) -> Iterator[str]:
    yield from (f"# Incident {incident.id}: {_inert(headline(incident))}", "", "| | |", "| --- | --- |")
    yield f"| Began | {format_time(incident.began_at)} |"
    yield f"| Nodes | {_inert(host_list(incident.nodes)) if incident.nodes else 'none is to blame'} |"
    if len(incident.racks) > 1:
        yield f"| Racks | {_inert(host_list(incident.racks))} |"
    yield f"| Cause | {_inert(incident.reason)} |"
    if quarantined := [fault.node for fault in incident.faults if fault.quarantined]:
        yield f"| Quarantined | {_inert(host_list(quarantined))} |"
    yield f"| Until the jobs ran again | {recovery_text(incident)} |"
    if incident.hang and incident.hang.evidence:
        yield f"| Evidence | {_inert(incident.hang.evidence)} |"
    if incident.faults:
        yield f"| Nodes back | {_time(incident.returned_at) or 'not yet'} |"
    yield f"| Lost by jobs | {tariff.loss(incident.jobs)} |"
    yield f"| Out of service | {tariff.text(incident.down_node_hours)} |"
    if incident.jobs:
        yield from ("", "## Jobs", "", "| Job | Nodes | Part | Outcome | Down | Lost |", "|" + " --- |" * 6)
    for each in incident.jobs:
        part = part_of(incident, each)
        down, lost = rough_duration(each.down_seconds), tariff.loss([each])
        yield f"| {_inert(job_name(each.job))} | {each.nodes} | {part} | {each.outcome} | {down} | {lost} |"
    yield from ("", "## Timeline", "", "| Time | After | Sequence | Event |", "|" + " --- |" * 4)
    for step in incident.timeline:
        yield f"| {format_time(step.at)} | {after(incident, step.at)} | {step.seq} | {_inert(step.text)} |"
    yield from ("", "## Method", "", f"{METHOD} A node has {counted(tariff.gpus_per_node, 'GPU')}.")


def after(incident: Incident, at: float) -> str:
    seconds = max(at - incident.began_at, 0.0)
    return f"+{seconds:.3f} s" if seconds < 10 else f"+{rough_duration(seconds)}"
