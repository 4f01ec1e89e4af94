"""Kubernetes Events that tell a gang's owner what Rackward does with it, and why it waits or is degraded."""

from collections.abc import Awaitable, Collection, Iterator, Mapping

from rackward.adapters.base.protocol import JobIntent, Notice, Runtime
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.records import Record
from rackward.adapters.kubernetes.observe.terms import ignored_annotations
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.jobs import job_name
from rackward.events.roles import slice_sizes
from rackward.files.messages import first_few
from rackward.state.cluster import Cluster

_REPEAT_EVERY = 1800.0  # the API server drops an Event after an hour


class EventRecorder:
    def __init__(self, cache: ClusterCache, runtime: Runtime) -> None:
        self._cache, self._runtime = cache, runtime
        self._notices: dict[str, tuple[Notice, float]] = {}  # by gang, with when it was last told
        self._annotations_checked: dict[str, str] = {}  # the job of each gang

    async def tell(self, observed: KubeView, gang: Gang | None, notice: Notice) -> None:
        now = self._runtime.now()
        if (last := self._notices.get(name := job_name(notice.job))) and last[0].job == notice.job:
            del self._notices[name]
        if gang is not None and notice.topic:
            self._notices[name] = (notice, now)
            reason, message = _notice_event(notice, observed.quotas.of(gang))
            once_for = f"{notice.job} {message} {now // _REPEAT_EVERY}"
            await writes.emit_event(
                self._cache, gang, reason, message, once_for, warn=notice.topic != "waiting"
            )

    def refresh(
        self, observed: KubeView, name: str, job: str, pools: Collection[str]
    ) -> Iterator[Awaitable[None]]:
        """Repeats what still holds of a gang, and names the annotations that were not understood, once."""
        cluster, gang = self._runtime.cluster, observed.gangs.get(name)
        if name in self._notices:
            notice, at = self._notices[name]
            if notice.job != job or self._runtime.now() > at + _REPEAT_EVERY:
                yield self.tell(
                    observed, gang if notice.job == job and notice.pool in pools else None, notice
                )
        if gang is None:
            self._annotations_checked.pop(name, None)
        elif self._annotations_checked.get(name) != job:
            known = cluster.jobs.get(job)
            if known is not None and known.phase != "submitted" and cluster.pool_of(known).name in pools:
                self._annotations_checked[name] = job
                if known.spec.managed and (ignored := ignored_annotations(gang)):
                    message = f"Rackward ignores {', '.join(ignored)}"
                    yield writes.emit_event(self._cache, gang, "AnnotationIgnored", message, job, warn=True)


def intent_event(
    intent: JobIntent, before: Record, rack_of: Mapping[str, str], cluster: Cluster
) -> tuple[str, str]:
    """The Event's reason and message."""
    why = f": {intent.reason}" if intent.reason else ""
    left_behind = (cluster.nodes.get(name) for name in before.nodes if name and name not in intent.nodes)
    faults = [f"{node.name}: {node.reason}" for node in left_behind if node and node.health != "healthy"]
    why += f" ({'; '.join(faults[:3])})" if faults else ""
    if intent.want != "run":
        reason, message = {
            "stop": ("Stopping", "Its pods are evicted, and their replacements wait"),
            "queue": ("Requeued", "Its pods are deleted, and it waits to be placed again"),
            "end": ("Cancelled", "It is cancelled"),
        }[intent.want]
        return reason, message + why
    if waiting := [str(rank) for rank, name in enumerate(intent.nodes) if name is None]:
        return "Degraded", f"Rank {first_few(waiting)} waits for a node{why}"
    if len(before.nodes) != len(intent.nodes):
        racks = list(dict.fromkeys(rack_of.get(name or "", "?") for name in intent.nodes))
        sizes = slice_sizes(intent.roles)
        return "Placed", f"{len(intent.nodes)} pods in slices of {sizes}, on rack {first_few(racks)}{why}"
    pairs = enumerate(zip(before.nodes, intent.nodes, strict=True))
    moved = [(rank, old, new) for rank, (old, new) in pairs if old != new]
    if not moved:
        return "Resumed", f"It runs on the same nodes{why}"
    homes = {rack_of.get(name or "") for name in before.nodes}
    left = any(rack_of.get(new or "") not in ({rack_of.get(old)} if old else homes) for _, old, new in moved)
    steps = [f"{rank}{f' from {old}' if old else ''} to {new}" for rank, old, new in moved]
    return "SliceMoved" if left else "NodeSwapped", f"Rank {first_few(steps)}{why}"


def _notice_event(notice: Notice, quota: Quota | None) -> tuple[str, str]:
    reason, text = notice.topic.capitalize(), notice.text
    if notice.topic != "rejected":
        return reason, text
    if words := [word for word in ("slice", "class", "pool", "spread") if word in text][:1]:
        text += f". That is set by the annotation {names.PREFIX}{words[0]}"
    if quota is not None:
        meta = quota.metadata
        text += (
            ". Its Kueue Workload is deactivated, to free its quota. Once that is corrected, run: "
            f"kubectl -n {meta.namespace} patch workload {meta.name} --type=merge -p "
            """'{"spec":{"active":true}}'"""
        )
    return reason, text
