"""A RayCluster, also one that a RayJob or a RayService owns, as KubeRay 1.7 runs it.

The head is a gang, and so is each replica of a worker group, so that scaling leaves the others alone. When
one pod of a replica of several hosts goes, KubeRay deletes the rest and creates the replica again.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import replace

from rackward.adapters.base.opt_in import node_count
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Kind, Meta, Part, Pod
from rackward.adapters.kubernetes.observe.gangs import has_gate, is_live
from rackward.adapters.kubernetes.observe.workloads.blueprint import (
    Blueprint,
    Ending,
    Role,
    Share,
    WorkloadKind,
    Wrapper,
    is_of_kind,
    number_on,
)
from rackward.adapters.kubernetes.observe.workloads.ray_replicas import HOST_INDEX, deal

_HEAD = ""  # its group, since a worker group may have any name
_SLICE = f"{names.PREFIX}slice"
_MAX_EMPTY_REPLICAS = 4096
_ENDINGS: dict[str, Ending] = {"Complete": "finished", "Failed": "failed"}


class _Group(Part, frozen=True, kw_only=True):
    group_name: str = ""
    replicas: int | None = None
    min_replicas: int | None = None
    max_replicas: int | None = None
    num_of_hosts: int = 1
    suspend: bool | None = None
    template: Pod = field(default_factory=Pod)

    @property
    def wanted(self) -> int:
        asked, least, most = self.replicas or 0, self.min_replicas or 0, self.max_replicas
        return 0 if self.suspend else least if asked < least else asked if most is None else min(asked, most)


class _ClusterSpec(Part, frozen=True, kw_only=True):
    head_group_spec: _Group = field(default_factory=_Group)
    worker_group_specs: tuple[_Group, ...] | None = None
    suspend: bool | None = None


class RayJob(Wrapper, frozen=True):
    has_helpers = True  # its submitter

    def ending(self, status: dict[str, Any]) -> Ending:
        return _ENDINGS.get(str(status.get("jobDeploymentStatus")), "")


RAY_JOB = RayJob("RayJob", "ray.io/v1")
RAY_SERVICE = Wrapper("RayService", "ray.io/v1")


class RayCluster(WorkloadKind, frozen=True):
    group_label = role_label = "ray.io/group"
    selector = ("ray.io/cluster", group_label)
    wrappers = (RAY_JOB, RAY_SERVICE)
    has_helpers = True  # workers wait for the head, and the autoscaler runs in it

    def read(self, meta: Meta, spec: dict[str, Any]) -> Blueprint:
        cluster = msgspec.convert(spec, _ClusterSpec)
        roles: dict[str, tuple[Role, ...]] = {
            _HEAD: (Role("head", 1, _sliced(cluster.head_group_spec.template, 1)),)
        }
        for group in cluster.worker_group_specs or ():
            if group.group_name:
                roles[group.group_name] = (_workers(group, meta),)
        return Blueprint(self, meta, suspended=bool(cluster.suspend), groups=tuple(roles), group_roles=roles)

    def group_of(self, pod: Pod) -> str:
        return _HEAD if _is_head(pod) else pod.metadata.labels.get(self.group_label) or "?"

    def split(
        self, workload: Blueprint, group: str, pods: list[Pod], before: Mapping[str, list[Pod]]
    ) -> dict[str, Share]:
        blueprint = workload.of_group(group)
        if group == _HEAD:
            return {"head": (replace(blueprint, fragile=_head_fragility(workload.meta)), pods)}
        if not blueprint.roles:
            return {group: (blueprint, pods)}
        [role], pin = blueprint.roles, f"{workload.meta.name}-{group}-"
        marks = ((pod.metadata.uid, pod.metadata.annotations.get(names.PINNED, "")) for pod in pods)
        pinned = {uid: number for uid, mark in marks if (number := _number_after(pin, mark)) is not None}
        last = {n: own for name, own in before.items() if (n := _number_after(f"{group}-", name)) is not None}
        dealt = deal(pods, role.count, min(role.gangs, _MAX_EMPTY_REPLICAS), pinned, last)
        return {f"{group}-{number}": (blueprint, own) for number, own in dealt.items()}

    def locate(self, pod: Pod, roles: dict[str, Role]) -> tuple[str, int | None]:
        if _is_head(pod):
            return "head", 0
        return "worker", 0 if roles["worker"].count == 1 else number_on(pod, HOST_INDEX)

    def as_made(self, blueprint: Blueprint, pods: list[Pod], size_before: int | None) -> Blueprint:
        """A replica keeps its hosts when `numOfHosts` changes, until KubeRay creates it again."""
        live = [pod for pod in pods if is_live(pod) and HOST_INDEX in pod.metadata.labels]
        if not (live and blueprint.roles):
            return blueprint
        [role], highest = blueprint.roles, max(number_on(pod, HOST_INDEX) or 0 for pod in live)
        size = size_before if size_before and not all(map(has_gate, live)) else max(role.count, highest + 1)
        if size == role.count:
            return blueprint
        return replace(blueprint, roles=(replace(role, count=size, template=_sliced(role.template, size)),))

    @property
    def deleted_to_cancel(self) -> tuple[Kind, ...]:
        """A RayJob is one piece of work. A cluster or a service goes on with its other replicas."""
        return (RAY_JOB,)


RAY_CLUSTER = RayCluster("RayCluster", "ray.io/v1")


def _is_head(pod: Pod) -> bool:
    return pod.metadata.labels.get("ray.io/node-type") == "head"


def _workers(group: _Group, cluster: Meta) -> Role:
    """Replicas of one host have no NVLink in common, unless an annotation says how many belong together."""
    asked = cluster.annotations | group.template.metadata.annotations
    if group.num_of_hosts > 1:
        cut = asked.keys() & {_SLICE, f"{names.PREFIX}class"}
        template = group.template if cut else _sliced(group.template, group.num_of_hosts)
        return Role("worker", group.num_of_hosts, template, gangs=group.wanted)
    size = node_count(asked.get(names.NODES, asked.get(_SLICE, "")).strip()) or 1
    return Role("worker", size, group.template, gangs=-(-group.wanted // size))


def _sliced(template: Pod, size: int) -> Pod:
    meta = template.metadata
    return replace(template, metadata=replace(meta, annotations=meta.annotations | {_SLICE: str(size)}))


def _number_after(prefix: str, name: str) -> int | None:
    rest = name.removeprefix(prefix)
    return int(rest) if rest != name and rest.isascii() and rest.isdigit() and len(rest) < 10 else None


def _head_fragility(cluster: Meta) -> str:
    if cluster.controller and is_of_kind(cluster.controller, RAY_JOB):
        return "it is the head of a RayJob, which fails when its head is deleted"
    if cluster.annotations.get("ray.io/disable-provisioned-head-restart") == "true":
        return "ray.io/disable-provisioned-head-restart keeps KubeRay from creating the head again"
    return ""
