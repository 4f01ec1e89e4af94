"""Every kind of workload that Rackward watches."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from rackward.adapters.kubernetes.api.objects import Owner, Part, Workload
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint, Role, WorkloadKind
from rackward.adapters.kubernetes.observe.workloads.job import JOB
from rackward.adapters.kubernetes.observe.workloads.jobset import JOB_SET
from rackward.adapters.kubernetes.observe.workloads.kubeflow import KUBEFLOW_JOBS
from rackward.adapters.kubernetes.observe.workloads.leader_worker_set import LEADER_WORKER_SET
from rackward.adapters.kubernetes.observe.workloads.ray import RAY_CLUSTER
from rackward.adapters.kubernetes.observe.workloads.stateful_set import STATEFUL_SET

_WITH_PODS = (JOB, STATEFUL_SET, JOB_SET, LEADER_WORKER_SET, RAY_CLUSTER, *KUBEFLOW_JOBS)
KINDS = (*_WITH_PODS, *(wrapper for kind in _WITH_PODS for wrapper in kind.wrappers))
_BY_NAME = {(kind.group, kind.name): kind for kind in KINDS}


class _Status(Part, frozen=True, kw_only=True):
    start_time: datetime | None = None


def kind_of(owner: Owner | None) -> WorkloadKind | None:
    return _BY_NAME.get((owner.api_version.partition("/")[0], owner.kind)) if owner else None


def read_blueprint(kind: WorkloadKind, workload: Workload) -> Blueprint:
    """One that cannot be read has no roles."""
    try:
        status = msgspec.convert(workload.status or {}, dict[str, Any])
        started, ending = msgspec.convert(status, _Status).start_time, kind.ending(status)
        found = kind.read(workload.metadata, msgspec.convert(workload.spec, dict[str, Any]))
        found = replace(found, serving=kind.serving(msgspec.convert(workload.spec, dict[str, Any]), status))
    except msgspec.ValidationError as error:
        return Blueprint(kind, workload.metadata, unreadable=str(error)[:200])
    if found.time_limit is not None and started and not found.suspended:
        found = replace(found, ends_at=started.timestamp() + found.time_limit)
    group_roles = {group: _with_pods(roles) for group, roles in found.group_roles.items()}
    return replace(found, roles=_with_pods(found.roles), group_roles=group_roles, ending=ending)


def _with_pods(roles: tuple[Role, ...]) -> tuple[Role, ...]:
    return tuple(role for role in roles if role.count > 0)
