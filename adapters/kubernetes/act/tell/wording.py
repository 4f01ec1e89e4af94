"""What is said of a gang: why it is as it is, and what would change that, in the words of its owner."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from textwrap import shorten
from typing import NamedTuple

from rackward.adapters.base.protocol import JobIntent, Notice
from rackward.adapters.kubernetes.names import PREFIX
from rackward.adapters.kubernetes.observe.gangs import Gang, unschedulable
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.kueue_flavors import ITS_FLAVOR
from rackward.events.roles import slice_sizes
from rackward.files.messages import first_few
from rackward.state.cluster import Cluster
from rackward.state.records import Job

_MOST_RACKS = 8
_LONGEST_WHY = 600  # an Event has 1,000 characters, and the advice comes last
# The core's sentences are those of `status`, for someone who has Rackward's commands and its config.
_REWORDINGS = [
    (re.compile(theirs), ours)
    for theirs, ours in {
        r"run until `rackward resume`": "run until an administrator confirms the fault",
        r"until `rackward (rack )?resume`": "until an administrator ends that",
        r"until `node return`": "until an administrator returns it",
        r"; `(node return|resume)\b[^;)]*": "",
        r"\bmax_slice (\d+)": r"the site's limit of \1",
        r"\b(hot_swap|lend_spares|max_stops_per_hour)\b": r"the site's setting \1",
        r"has no hang-after": f"has no annotation {PREFIX}hang-after",
        r"its hang-after": f"its annotation {PREFIX}hang-after",
        r"is not restart-safe": f"has no annotation {PREFIX}restart-safe",
    }.items()
]
_SOURCE = re.compile(r"\bkubernetes:(cordon: |(?=\w))")  # of a signal
_ENDS_WAIT = {
    "capacity": "It starts when enough nodes come free, and a higher priority would put it earlier in line",
    "fragmentation": "It starts when other jobs end, or are moved to make room",
    "hardware": "It starts when enough nodes are back in service",
    "hold": "A priority above that job's would put it first",
}
_OPTIONS = {"slice": "it would fit now", "restart-safe": "it could borrow spares"}
_SLICE, _POOL = f"the annotation {PREFIX}slice", f"the annotation {PREFIX}pool"
_AT_FAULT = {  # by the reason for a rejection
    **dict.fromkeys(("not_a_multiple", "slice_too_large"), _SLICE),
    **dict.fromkeys(("never_fits", "slices_never_fit", "roles_never_fit"), f"its size or {_SLICE}"),
    **dict.fromkeys(("unknown_pool", "several_pools"), _POOL),
    "too_few_nodes": f"its size or {_POOL}",
    "unknown_class": f"the annotation {PREFIX}class",
}


class Said(NamedTuple):
    reason: str  # of the Event, and of the condition
    message: str
    ranks: frozenset[int] = frozenset()  # those that it is most about


def without_source(text: str) -> str:
    return _SOURCE.sub("", text)


def racks_named(racks: Iterable[str]) -> str:
    """As in "rack a" or "racks a and b"."""
    *others, last = sorted(set(racks)) or ["?"]
    if len(others) >= _MOST_RACKS:
        return f"racks {first_few([*others, last], _MOST_RACKS)}"
    return f"racks {', '.join(others)} and {last}" if others else f"rack {last}"


def for_owner(text: str) -> str:
    text = without_source(text)
    for theirs, ours in _REWORDINGS:
        text = theirs.sub(ours, text)
    return text[:1].upper() + text[1:]


def of_notice(notice: Notice, job: Job, gang: Gang, quota: Quota | None) -> Said:
    why = shorten(for_owner(notice.text), _LONGEST_WHY)
    sentences = filter(None, (why, *_advice(notice, job, gang, quota)))
    return Said(notice.topic.capitalize(), ". ".join(sentences), frozenset(job.lost))


def _advice(notice: Notice, job: Job, gang: Gang, quota: Quota | None) -> Iterator[str]:
    if notice.topic == "rejected":
        yield from _for_rejection(job, gang, quota)
    elif notice.topic == "waiting":
        if notice.cause == "restriction":
            yield from _for_restriction(notice, job, gang)
        yield _for_own_wait(gang, quota) if notice.cause == "host" else _ENDS_WAIT.get(notice.cause, "")
        for word, _, value in (option.partition("=") for option in notice.options):
            yield f'Created again with the annotation {PREFIX}{word}: "{value}", {_OPTIONS[word]}'
    elif notice.topic == "stalled":
        yield "The stall ends with the next step in its log"
    elif notice.topic == "degraded" and job.lost and not job.plans:
        if job.terms.repair == "none":
            yield "To run it on other nodes, create it again"
        elif notice.cause != "pause":
            yield "It needs a healthy node in the same rack, or room for the whole slice in another"


def _for_restriction(notice: Notice, job: Job, gang: Gang) -> Iterator[str]:
    """Nothing where it is other workloads that keep it out."""
    own = (job.terms.restriction, *(role.restriction for role in job.terms.roles))
    causes = [cause for each in own if each and each in notice.text for cause in each.split(" and its ")]
    if not causes:
        return
    if any(ITS_FLAVOR in cause for cause in causes):
        yield "To use nodes outside that ResourceFlavor, it needs a queue with another"
        return
    for part in gang.by_slice().values():
        wishes = [(role.template.spec.node_selector, role.template.spec.affinity) for role in part]
        if any(each != wishes[0] for each in wishes):
            yield (
                "Templates of one slice size are one role, so these get only nodes that suit them all: "
                + first_few([role.name for role in part])
            )
    claims = {cause.removeprefix("its ").startswith("claim ") for cause in causes}
    what = " and ".join("a claim" if is_claim else "a pod template" for is_claim in sorted(claims))
    yield f"To use other nodes, create it again with {what} that allow{'s' * (len(claims) == 1)} them"


def _for_own_wait(gang: Gang, quota: Quota | None) -> str:
    """Where the workload itself is not ready."""
    if gang.suspended:
        return "It gets nodes once " + ("Kueue admits it" if quota else "it is no longer suspended")
    if gang.missing and not (gang.staged or gang.problem or gang.at_check):
        return f"It gets nodes once all its {gang.size} pods exist, and it lacks {gang.missing}"
    tried = next(filter(None, (unschedulable(pod) for _, pod in gang.live)), None)
    return f"The scheduler says: {shorten(tried.message, 300).rstrip('.')}" if tried and tried.message else ""


def _for_rejection(job: Job, gang: Gang, quota: Quota | None) -> Iterator[str]:
    if job.why and (what := _AT_FAULT.get(job.why.code)):
        what += f", or remove {PREFIX}spread" if job.why.data.get("spread") else ""
        at_fault = re.findall(rf"{re.escape(PREFIX)}\w+", what)
        if quota and any(key in pod.metadata.annotations for pod in gang.templates for key in at_fault):
            yield f"Change {what}"
            yield "Kueue undoes a patch of its pod template, so delete it and create it again"
            return
        yield f"Change {what}. If its pod template cannot be changed, create it again"
    if quota is not None:
        yield (
            "Its Kueue Workload is deactivated, to free its quota. Once that is corrected, run: "
            f"kubectl -n {quota.metadata.namespace} patch workload {quota.metadata.name} --type=merge -p "
            """'{"spec":{"active":true}}'"""
        )


def why_left(cluster: Cluster, job: str, nodes: Sequence[str]) -> str:
    """What is wrong with nodes that the job leaves, to end a sentence with."""
    known = filter(None, map(cluster.nodes.get, nodes))
    faults = [f"{node.name}: {node.reason}" for node in known if node.health != "healthy"]
    closed = set(cluster.jobs[job].terms.excluded if job in cluster.jobs else ())
    faults = faults or [f"{name} no longer takes its pods" for name in nodes if name in closed]
    return f" ({'; '.join(faults[:3])})" if faults else ""


def of_intent(
    intent: JobIntent, before: Sequence[str | None], rack_of: Mapping[str, str], cluster: Cluster
) -> Said:
    why = f": {intent.reason}" if intent.reason else ""
    why = for_owner(why + why_left(cluster, intent.job, sorted({*filter(None, before)} - {*intent.nodes})))
    if intent.want != "run":
        reason, message = {
            "stop": ("Stopping", "Its pods are evicted, and their replacements wait"),
            "queue": ("Requeued", "Its pods are deleted, and it waits to be placed again"),
            "end": ("Cancelled", "It is cancelled"),
        }[intent.want]
        return Said(reason, message + why)
    if waiting := [str(rank) for rank, name in enumerate(intent.nodes) if name is None]:
        return Said("Degraded", f"Rank {first_few(waiting)} waits for a node{why}")
    if len(before) != len(intent.nodes):
        racks = racks_named(rack_of.get(name or "", "?") for name in intent.nodes)
        size, asked, job = len(intent.nodes), intent.spec.asked, cluster.jobs.get(intent.job)
        if intent.spec.min_nodes and size < asked:
            rest = f"The other {asked - size} wait at the gate, and `rackward explain` says for what"
            return Said("Resized", f"It runs with {size} of its {asked} pods, on {racks}{why}. {rest}")
        # A job that is stopped to grow has no nodes in its record.
        if job and job.spec.min_nodes and (before or job.resized_at >= job.intent.at > 0):
            return Said("Resized", f"It runs with all its {size} pods, on {racks}{why}")
        pods = f"{size} pods in slices of {slice_sizes(intent.roles)}" if size > 1 else "1 pod"
        return Said("Placed", f"{pods}, on {racks}{why}")
    pairs = enumerate(zip(before, intent.nodes, strict=True))
    moved = [(rank, old, new) for rank, (old, new) in pairs if old != new]
    if not moved:
        return Said("Resumed", f"It runs on the same nodes{why}")
    homes = {rack_of.get(name or "") for name in before}
    left = any(rack_of.get(new or "") not in ({rack_of.get(old)} if old else homes) for _, old, new in moved)
    steps = [f"{rank}{f' from {old}' if old else ''} to {new}" for rank, old, new in moved]
    ranks = frozenset(rank for rank, _, _ in moved)
    return Said("SliceMoved" if left else "NodeSwapped", f"Rank {first_few(steps)}{why}", ranks)
