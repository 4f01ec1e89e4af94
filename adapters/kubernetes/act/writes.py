"""The single writes that the adapter makes. Each names a uid, so none can reach an object's successor."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, TypeVar

import msgspec
import structlog
from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.api.objects import Node, Pod, Taint
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_leaving, is_live
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.records import Record, record_name
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.observe.workloads.kinds import kind_of

T = TypeVar("T")

_AT_ONCE = 16
_GONE = (404, 409)  # the object, or the one with that uid

logger = structlog.get_logger()


async def for_each(items: Iterable[T], write: Callable[[T], Awaitable[object]]) -> None:
    """In order, a few at a time. One that fails keeps no other from being made."""
    waiting, errors = iter(items), list[Exception]()

    async def work() -> None:
        for item in waiting:
            try:
                await write(item)
            except ApiError as error:
                errors.append(error)
                if not error.status:
                    return  # the server is down

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
    if errors:
        raise errors[0]


def _path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.metadata.namespace}/pods/{pod.metadata.name}"


async def ungate(
    cache: ClusterCache,
    pod: Pod,
    gang: str = "",
    node: Node | None = None,
    marks: Mapping[str, str] = {},
    within: Mapping[str, str] = {},
) -> None:
    """Pins the pod to `node`, or else leaves it to kube-scheduler, among the nodes with the labels `within`.

    `gang` marks it as that one's.
    """
    meta, spec = pod.metadata, pod.spec
    at = next(n for n, gate in enumerate(spec.scheduling_gates) if gate.name == names.GATE)
    steps: list[dict[str, Any]] = [
        {"op": "test", "path": "/metadata/uid", "value": meta.uid},
        {"op": "test", "path": f"/spec/schedulingGates/{at}/name", "value": names.GATE},
        {"op": "remove", "path": f"/spec/schedulingGates/{at}"},
    ]
    marks = {**marks, names.PINNED: gang.partition("/")[2]} if gang else {}
    if names.HOSTNAME in spec.node_selector and gang:
        marks[names.OWN_HOSTNAME] = "true"
    steps += _additions("/metadata/annotations", meta.annotations, marks)
    if node is not None:
        within = {names.HOSTNAME: node.metadata.labels.get(names.HOSTNAME, node.metadata.name)}
    if within:
        steps += _additions("/spec/nodeSelector", spec.node_selector, within)
        # It can take no other node's GPUs, so it need not wait for the fence on this one to move.
        fences = ({"key": k, "operator": "Exists", "effect": "NoSchedule"} for k in (names.SPARE, names.HELD))
        steps += _tolerations(pod, fences)
    try:
        await _patch(cache, pod, steps)
    except ApiError as error:
        if error.status != 422:
            raise
        # The watchdog or a release may have been first.
        now = await cache.newer_than(cache.pods, pod)
        if now is not None and now.metadata.uid == meta.uid and has_gate(now):
            raise


async def _patch(cache: ClusterCache, pod: Pod, patch: list[dict[str, Any]] | dict[str, Any]) -> None:
    if reply := await cache.api.call_unless([404], "PATCH", _path(pod), patch):
        cache.wrote(cache.pods, reply)


async def annotate(cache: ClusterCache, pod: Pod, marks: Mapping[str, str]) -> None:
    await _patch(cache, pod, {"metadata": {"uid": pod.metadata.uid, "annotations": marks}})


async def succeed(cache: ClusterCache, pod: Pod, reason: str, message: str) -> None:
    """For a pod that has no node, and so no kubelet to end it."""
    status = {"phase": "Succeeded", "reason": reason, "message": message}
    patch = {"metadata": {"uid": pod.metadata.uid}, "status": status}
    if reply := await cache.api.call_unless(_GONE, "PATCH", f"{_path(pod)}/status", patch):
        cache.wrote(cache.pods, reply)


async def tolerate(cache: ClusterCache, pod: Pod, taints: Iterable[Taint]) -> None:
    steps = _tolerations(pod, ({"key": t.key, "value": t.value, "effect": t.effect} for t in taints))
    await _patch(cache, pod, [{"op": "test", "path": "/metadata/uid", "value": pod.metadata.uid}, *steps])


def _tolerations(pod: Pod, more: Iterable[Mapping[str, str]]) -> list[dict[str, Any]]:
    first = [] if pod.spec.tolerations else [{"op": "add", "path": "/spec/tolerations", "value": []}]
    return [*first, *({"op": "add", "path": "/spec/tolerations/-", "value": each} for each in more)]


def _additions(path: str, present: Mapping[str, str], more: Mapping[str, str]) -> list[dict[str, Any]]:
    if more and not present:
        return [{"op": "add", "path": path, "value": more}]
    return [{"op": "add", "path": f"{path}/{key.replace('/', '~1')}", "value": more[key]} for key in more]


async def retire(cache: ClusterCache, pod: Pod, gang: str) -> None:
    """Takes a pod from its Job, which then replaces it at once, and does not count it as failed."""
    kind = kind_of(pod.metadata.controller)
    if kind is not None and kind.adoption_labels and names.RETIRED not in pod.metadata.labels:
        meta = {
            "uid": pod.metadata.uid,
            "labels": {**dict.fromkeys(kind.adoption_labels), names.RETIRED: "true"},
            "annotations": {names.PINNED: gang.partition("/")[2]},
        }
        await _patch(cache, pod, {"metadata": meta})


def _delete_options(uid: str, **more: object) -> dict[str, object]:
    return {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": uid}, **more}


async def delete_pod(cache: ClusterCache, pod: Pod, grace: int) -> None:
    options = _delete_options(pod.metadata.uid, gracePeriodSeconds=grace)
    await cache.api.call_unless(_GONE, "DELETE", _path(pod), options)


async def evict(cache: ClusterCache, pod: Pod, grace: int, dry_run: bool = False) -> None:
    options = _delete_options(pod.metadata.uid, gracePeriodSeconds=grace, dryRun=["All"] * dry_run)
    meta = {"name": pod.metadata.name, "namespace": pod.metadata.namespace}
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": meta, "deleteOptions": options}
    await cache.api.call_unless(_GONE, "POST", f"{_path(pod)}/eviction", body)


async def evict_preemptible(cache: ClusterCache, observed: KubeView, nodes: Container[str]) -> None:
    """kube-scheduler preempts only by priority, and only if the pod's class lets it."""
    pods = [pod for pod in observed.pods.preemptible if pod.spec.node_name in nodes and not is_leaving(pod)]
    await for_each(pods, lambda pod: evict(cache, pod, min(pod.spec.termination_grace_period_seconds, 30)))


async def delete_workload(cache: ClusterCache, path: str, uid: str) -> None:
    await cache.api.call_unless(_GONE, "DELETE", path, _delete_options(uid, propagationPolicy="Background"))


async def scale_to_zero(cache: ClusterCache, path: str, uid: str) -> None:
    patch = {"metadata": {"uid": uid}, "spec": {"replicas": 0}}
    await cache.api.call_unless(_GONE, "PATCH", f"{path}/scale", patch)


async def deactivate(cache: ClusterCache, quota: Quota) -> None:
    """Kueue then suspends the workload, and gives its quota to the next."""
    patch = {"metadata": {"uid": quota.metadata.uid}, "spec": {"active": False}}
    await cache.api.call_unless(_GONE, "PATCH", quota.path, patch)


async def set_data(cache: ClusterCache, name: str, data: Mapping[str, str | None], label: str = "") -> None:
    """Changes some keys of one of the adapter's ConfigMaps, which it creates if need be."""
    path = f"{cache.own_path}/configmaps"
    if not (reply := await cache.api.call_unless([404], "PATCH", f"{path}/{name}", {"data": data})):
        meta = {"name": name, "labels": {label: "true"} if label else {}}
        values = {key: value for key, value in data.items() if value is not None}
        reply = await cache.api.call("POST", path, {"metadata": meta, "data": values})
    cache.wrote(cache.config_maps, reply)


async def save(cache: ClusterCache, record: Record) -> None:
    data = {"record": msgspec.json.encode(record).decode()}
    await set_data(cache, record_name(record.job), data, names.RECORD)


async def forget(cache: ClusterCache, job: str) -> None:
    await cache.api.call_unless([404], "DELETE", f"{cache.own_path}/configmaps/{record_name(job)}")


async def emit_event(
    cache: ClusterCache, gang: Gang, reason: str, message: str, once_for: str, warn: bool = False
) -> None:
    """Leaves an Event on what its owner created, which `kubectl describe` shows."""
    meta, kind = gang.meta, gang.kind
    part = gang.name.removeprefix(f"{meta.namespace}/")
    if gang.has_workload and part != meta.name:
        message = f"{'Group' if kind.group_label else 'Gang'} {part}: {message}"
    _, top = gang.chain[0]
    if not gang.has_workload:  # its `meta` is that of its oldest pod, which may be on its way out
        pods = (pod.metadata for pod in (*(pod for _, pod in gang.pods), *gang.followers) if is_live(pod))
        oldest = min(pods, key=lambda each: (each.created, each.name), default=meta)
        top = replace(top, name=oldest.name, uid=oldest.uid)
    about = {"apiVersion": top.api_version, "kind": top.kind, "name": top.name, "uid": top.uid}
    about["namespace"] = meta.namespace
    await _event(cache, about, reason, message, once_for, warn)


async def emit_node_event(
    cache: ClusterCache, name: str, reason: str, message: str, once_for: str, warn: bool
) -> None:
    """As a kubelet does, it gives the node's name for its uid."""
    about = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}
    await _event(cache, about, reason, message, once_for, warn)


async def _event(
    cache: ClusterCache, about: Mapping[str, str], reason: str, message: str, once_for: str, warn: bool
) -> None:
    """One that cannot be left is no reason to hold up a repair."""
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    event = {
        "metadata": {"name": f"rackward.{sha256(f'{reason} {once_for}'.encode()).hexdigest()[:24]}"},
        "involvedObject": about,
        "reason": reason,
        "message": message[:1000],
        "type": "Warning" if warn else "Normal",
        "source": {"component": "rackward"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    path = f"/api/v1/namespaces/{about.get('namespace', 'default')}/events"
    try:
        await cache.api.call_unless([409], "POST", path, event)
    except ApiError as error:
        logger.warning("could not leave an Event", about=about["name"], why=str(error))
