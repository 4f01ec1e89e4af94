"""The spec and terms of a gang that Kueue's topology-aware scheduling places."""

import math
from collections.abc import Container
from itertools import groupby

from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Taint
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.kueue_slices import slice_asked
from rackward.adapters.kubernetes.observe.kueue_topology import KUEUE
from rackward.adapters.kubernetes.observe.pod_fit import amounts, gpus_in, requests_of, tolerates
from rackward.adapters.kubernetes.observe.tas_gangs import pod_specs, standing_of
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.observe.workloads.blueprint import Role
from rackward.adapters.kubernetes.options import Options
from rackward.events.jobs import MAX_ROLE_NAME, MAX_ROLES, JobSpec, RoleSpec, Terms

_BARRED = Taint(key=names.BARRED, value="true", effect="NoSchedule")


def tas_spec(spec: JobSpec, gang: Gang, observed: KubeView, options: Options) -> JobSpec:
    """Kueue's annotations give the slices. Where they require none, Kueue keeps no two pods together."""
    if spec.partial or not gang.has_workload or _shares_nodes(gang, observed, options):
        return replace(spec, kind="foreign", partial=True)
    parts = [list(part) for _, part in groupby(gang.roles, _group_of)]
    roles = tuple(_role_spec(part, observed.rack_labels) for part in parts)
    if len(sizes := {role.slice or 1 for role in roles}) == 1 or len(roles) > MAX_ROLES or gang.problem:
        return replace(spec, slice=math.gcd(*sizes) or 1, roles=())
    return replace(spec, slice=None, roles=roles, min_nodes=None)


def _group_of(role: Role) -> object:
    """Kueue places the pod sets of a group as one, as a leader with its workers."""
    return role.template.metadata.annotations.get(f"{KUEUE}podset-group-name") or id(role)


def _role_spec(part: list[Role], rack_labels: Container[str]) -> RoleSpec:
    nodes, last = sum(role.count for role in part), part[-1]
    # For a JobSet, a slice with no size is one of its Jobs.
    asked = {f"{KUEUE}podset-slice-size": str(last.each)} | last.template.metadata.annotations
    size = math.gcd(slice_asked(asked, nodes, rack_labels) or 1, nodes)
    return RoleSpec(part[0].name[:MAX_ROLE_NAME] or "unnamed", nodes, size)


def _shares_nodes(gang: Gang, observed: KubeView, options: Options) -> bool:
    """Kueue packs pods that leave GPUs over, so its ranks would not have a node each."""
    quota, resources = observed.quotas.of(gang), options.gpu_resources
    places = (*(quota.hostnames if quota else ()), *(pod.spec.node_name for _, pod in gang.pods))
    node = next(filter(None, map(observed.nodes.get, places)), None)
    whole = gpus_in(amounts(node.status.capacity), resources) if node else 0
    return any(0 < gpus_in(requests_of(pod.spec), resources) < whole for pod in gang.templates)


def tas_terms(terms: Terms, gang: Gang, quota: Quota | None) -> Terms:
    """Kueue alone decides when it starts, and has its own deadline for pods that do not."""
    admitted = standing_of(quota) == "admitted"
    running = {rank for rank, pod in gang.live if pod.spec.node_name} | gang.succeeded
    why = terms.why_not_running
    if admitted and len(running) < gang.size and not gang.ending:
        why = why or "some of its pods have yet to start where Kueue has put them"
    terms = replace(
        terms,
        host_chooses=True,
        blocked_by="Kueue",
        not_running="starting" if why else "",
        why_not_running=why,
        excluded=(*terms.excluded, *(quota.unhealthy_nodes if quota else ())),
    )
    if obstacle := _why_no_repair(gang, quota):
        return replace(terms, stoppable=False, repair="none", protection=obstacle)
    return terms


def _why_no_repair(gang: Gang, quota: Quota | None) -> str:
    if any(tolerates(spec.tolerations, _BARRED) for spec in pod_specs(gang)):
        return f"its pods tolerate the taint {names.BARRED}, so Kueue would keep them on a failed node"
    if quota is None:
        return "Kueue places it, and Rackward finds no Workload for it"
    return gang.fragile
