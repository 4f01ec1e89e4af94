"""Fences as Kueue's topology-aware scheduling can live with them.

Kueue takes any taint that a gang does not tolerate for a failure of that node, and fails a pod that is
pending there. So a node that it has assigned gets no taint unless it is out of service. And a node that is
held for such a gang must be open to it: by a taint that it alone tolerates, or else for a moment by none.
"""

from dataclasses import dataclass

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.observe.gangs import Gang, is_bound
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.reports import Reporter
from rackward.adapters.kubernetes.observe.tas_gangs import own_taint_value, standing_of
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.state.cluster import Cluster
from rackward.state.records import Job


def is_out_of_service(cluster: Cluster, name: str) -> bool:
    node = cluster.nodes.get(name)
    rack = cluster.racks.get(node.rack) if node else None
    return node is None or node.health in ("failed", "draining") or rack is None or rack.out_of_service


def assigned_nodes(gang: Gang, quota: Quota) -> set[str]:
    """Where Kueue has the gang, or kube-scheduler if the Topology has no level for nodes."""
    bound = [pod.spec for _, pod in gang.pods if is_bound(pod)]
    by_hostname = {spec.node_selector.get(names.HOSTNAME): spec.node_name for spec in bound}
    return {by_hostname.get(name, name) for name in quota.hostnames} or {spec.node_name for spec in bound}


def nodes_to_leave(cluster: Cluster, job: Job, gang: Gang, quota: Quota) -> list[str]:
    """In the order in which Kueue is to replace them, so first the one that it has given up already."""
    given_up = quota.unhealthy_nodes
    unwanted = assigned_nodes(gang, quota).difference(job.nodes)
    leaving = (name for name in unwanted if name in given_up or is_out_of_service(cluster, name))
    return sorted(leaving, key=lambda name: (name not in given_up, name))


def nodes_to_open(cluster: Cluster, job: Job, gang: Gang, quota: Quota) -> list[str]:
    """What Kueue needs for its next step: one node of the same rack, or else all that are new."""
    assigned, leaving = assigned_nodes(gang, quota), nodes_to_leave(cluster, job, gang, quota)
    new = [name for name in job.nodes if name and name not in assigned]
    if quota.hostnames and not leaving:
        return []
    rack = cluster.nodes[leaving[0]].rack if leaving and leaving[0] in cluster.nodes else ""
    return [name for name in new if cluster.nodes[name].rack == rack and quota.hostnames][:1] or new


@dataclass
class TasFences:
    observed: KubeView
    cluster: Cluster
    reporter: Reporter

    def value_for(self, name: str, key: str, holder: str) -> str | None:
        """For the node's taint. Empty for the usual one, and None if it must have no taint."""
        node, job = self.observed.nodes.get(name), self.cluster.jobs.get(holder)
        hostname = node.metadata.labels.get(names.HOSTNAME, name) if node else name
        users = set(self.observed.assigned.get(hostname, {}).values())
        if key == names.BARRED:
            return None if users and not is_out_of_service(self.cluster, name) else ""
        gang = self.reporter.gang_of(self.observed, holder) if job and job.terms.host_chooses else None
        if job is None or gang is None or (quota := self.observed.quotas.of(gang)) is None:
            return None if users else ""
        if standing_of(quota) == "out" or users - {quota.metadata.uid}:
            return None  # a preemptor must be able to have these nodes
        return own_taint_value(gang) or (None if users or self._is_open(name, job, gang, quota) else "")

    def _is_open(self, name: str, job: Job, gang: Gang, quota: Quota) -> bool:
        """With no taint of its own, a node is open only while Kueue can make use of it for the gang."""
        if job.lost or job.stop is not None or name not in job.nodes:
            return False
        match standing_of(quota):
            case "admitted":
                return name in nodes_to_open(self.cluster, job, gang, quota) or not quota.hostnames
            case "paused":
                return has_stopped(gang, quota)
            case _:
                return True


def has_stopped(gang: Gang, quota: Quota) -> bool:
    return quota.status.admission is None and not any(is_bound(pod) for _, pod in gang.pods)
