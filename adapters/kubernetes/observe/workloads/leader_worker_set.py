"""A LeaderWorkerSet. Each of its groups is a gang."""

from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import replace

from rackward.adapters.kubernetes.api.objects import Condition, Meta, Part, Pod, is_true
from rackward.adapters.kubernetes.observe.workloads.blueprint import (
    Blueprint,
    Domain,
    Role,
    Tie,
    WorkloadKind,
    number_on,
)
from rackward.adapters.kubernetes.observe.workloads.serving import Serving, count_of
from rackward.events.jobs import Kin

LWS = "leaderworkerset.sigs.k8s.io/"
_EXCLUSIVE, _SUB_EXCLUSIVE = f"{LWS}exclusive-topology", f"{LWS}subgroup-exclusive-topology"
_SUB_SIZE, _SUB_TYPE = f"{LWS}subgroup-size", f"{LWS}subgroup-policy-type"
_LATER = "subgroups"  # the role of the workers after the leader's subgroup
_MAX_EMPTY_GROUPS = 4096


class _Subgroups(Part, frozen=True, kw_only=True):
    sub_group_size: int = 0
    sub_group_policy_type: str = ""


class _Group(Part, frozen=True, kw_only=True):
    size: int = 1
    leader_template: Pod | None = None
    worker_template: Pod = field(default_factory=Pod)
    sub_group_policy: _Subgroups | None = None


class _Budget(Part, frozen=True, kw_only=True):
    max_unavailable: int | str = 1
    max_surge: int | str = 0


class _Rollout(Part, frozen=True, kw_only=True):
    rolling_update_configuration: _Budget = field(default_factory=_Budget)


class _Status(Part, frozen=True, kw_only=True):
    ready_replicas: int = 0
    conditions: tuple[Condition, ...] = ()


class LeaderWorkerSet(WorkloadKind, frozen=True):
    name_label, group_label = f"{LWS}name", f"{LWS}group-index"
    selector = (name_label, group_label)

    def read(self, meta: Meta, spec: dict[str, Any]) -> Blueprint:
        group = msgspec.convert(spec.get("leaderWorkerTemplate"), _Group)
        worker = _annotated(group.worker_template, group, meta)
        leader = _annotated(group.leader_template, group, meta) if group.leader_template else worker
        # Even without LeaderReady, the workers may wait for the leader's node.
        found = Blueprint(self, meta, _roles(leader, worker, group.size, leader, meta.namespace), staged=True)
        if not isinstance(groups := spec.get("replicas", 1), int):
            return found
        # A group that restarts has no pods for a moment, and must keep its nodes.
        return replace(found, groups=tuple(map(str, range(min(groups, _MAX_EMPTY_GROUPS)))))

    def serving(self, spec: dict[str, Any], status: dict[str, Any]) -> Serving:
        budget = msgspec.convert(spec.get("rolloutStrategy", {}), _Rollout).rolling_update_configuration
        replicas, seen = msgspec.convert(spec.get("replicas", 1), int), msgspec.convert(status, _Status)
        return Serving(
            replicas,
            seen.ready_replicas,
            count_of(budget.max_unavailable, replicas, round_up=False),
            count_of(budget.max_surge, replicas, round_up=True),
            is_true(seen.conditions, "UpdateInProgress"),
        )

    def locate(self, pod: Pod, roles: dict[str, Role]) -> tuple[str, int]:
        worker = number_on(pod, f"{LWS}worker-index")
        if not worker:
            return "leader", 0
        if _LATER in roles and worker > roles["worker"].count:
            return _LATER, worker - 1 - roles["worker"].count
        return "worker", worker - 1

    def follows(self, pod: Pod) -> Tie | None:
        label, index = pod.metadata.annotations.get(_EXCLUSIVE), number_on(pod, f"{LWS}worker-index")
        return Tie(label, index) if label and index else None

    def anchored_by(self, pod: Pod) -> str:
        notes = pod.metadata.annotations
        if number_on(pod, f"{LWS}worker-index"):
            return ""
        return notes.get(_EXCLUSIVE) or ("" if _leads_no_subgroup(pod) else notes.get(_SUB_EXCLUSIVE, ""))

    def made_for_other_size(self, pod: Pod, size: int) -> bool:
        return number_on(pod, f"{LWS}size") not in (size, None)

    def as_made(self, blueprint: Blueprint, pods: list[Pod], size_before: int | None) -> Blueprint:
        """A group is of the revision that its pods were made from, until it is restarted."""
        if not blueprint.roles:
            return blueprint
        leader = next((pod for pod in pods if not number_on(pod, f"{LWS}worker-index")), None)
        # Those that are older than their leader are of the group before it, and are about to go.
        since = leader.metadata.created if leader else ""
        workers = [pod for pod in pods if pod is not leader and pod.metadata.created >= since]
        # Below a partition, LeaderWorkerSet 0.7 gives a new leader the old size, but its workers today's.
        if workers:
            size = number_on(workers[-1], f"{LWS}size")
        elif leader and leader.spec.scheduling_gates:
            size = None
        else:
            size = size_before or (number_on(leader, f"{LWS}size") if leader else None)
        size = size or sum(role.count for role in blueprint.roles)
        first, last = blueprint.roles[0].template, blueprint.roles[-1].template
        if first is last:  # one template serves both roles, so any pod shows what it was
            first = last = next(iter(workers), leader or last)
        model, namespace = leader or blueprint.roles[0].template, blueprint.meta.namespace
        roles = _roles(leader or first, (workers or [last])[-1], size, model, namespace)
        return replace(blueprint, roles=roles)


def _annotated(template: Pod, group: _Group, lws: Meta) -> Pod:
    """With what the controller adds of topology, so that a template and a pod read alike."""
    notes = {_EXCLUSIVE: lws.annotations.get(_EXCLUSIVE)}
    if policy := group.sub_group_policy:
        notes[_SUB_SIZE], notes[_SUB_TYPE] = str(policy.sub_group_size), policy.sub_group_policy_type
        notes[_SUB_EXCLUSIVE] = lws.annotations.get(_SUB_EXCLUSIVE)
    merged = template.metadata.annotations | {key: value for key, value in notes.items() if value}
    return replace(template, metadata=replace(template.metadata, annotations=merged))


def _leads_no_subgroup(leader: Pod) -> bool:
    return leader.metadata.annotations.get(_SUB_TYPE) == "LeaderExcluded"


def _roles(leader: Pod, worker: Pod, size: int, model: Pod, namespace: str) -> tuple[Role, ...]:
    """`model` is a leader, or its template. The webhook's anti-affinities hold within a namespace."""
    groups, subgroups = f"LWS groups in {namespace}", f"LWS subgroups in {namespace}"
    each, notes = number_on(model, _SUB_SIZE), model.metadata.annotations
    kin = Kin((groups, subgroups) if each else (groups,))
    head, rest = Role("leader", 1, leader, kin=kin), Role("worker", size - 1, worker, kin=kin)
    roles = [head, rest]
    if label := notes.get(_EXCLUSIVE):
        kin = Kin(kin.families, groups, f"the annotation {_EXCLUSIVE}")
        roles = [replace(role, domain=Domain(label), kin=kin) for role in roles]
    elif each and (label := notes.get(_SUB_EXCLUSIVE)):
        kin = Kin(kin.families, subgroups, f"the annotation {_SUB_EXCLUSIVE}")
        rest = replace(rest, domain=Domain(label, each), kin=kin)
        if _leads_no_subgroup(model):
            roles = [replace(head, kin=Kin((groups,))), rest]
        else:
            # Where the workers alone fill the subgroups, the leader is one more in the first.
            beside = min(each if (size - 1) % each == 0 else each - 1, size - 1)
            roles = [
                replace(head, domain=Domain(label), kin=kin),
                replace(rest, count=beside, domain=Domain(label)),
                replace(rest, name=_LATER, count=size - 1 - beside),
            ]
    return tuple(role for role in roles if role.count > 0)


LEADER_WORKER_SET = LeaderWorkerSet("LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1")
