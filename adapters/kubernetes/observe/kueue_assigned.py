"""The Workloads to which Kueue's topology-aware scheduling has assigned each node."""

from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.tables import Groups


class AssignedNodes(Groups[str, str]):
    """By hostname, the uid of each Workload that is admitted there. Its key has the API's version."""

    def follow(self, old: Quota | None, new: Quota | None, changed: Changed) -> None:
        before, after = _claims(old), _claims(new)
        for hostname, path, _ in before - after:
            self.put(hostname, path, None)
        for hostname, path, uid in after - before:
            self.put(hostname, path, uid)
        changed.nodes.update(hostname for hostname, _, _ in before ^ after)


def _claims(quota: Quota | None) -> set[tuple[str, str, str]]:
    if quota is None or not quota.is_held or quota.holds("Evicted") or quota.holds("Finished"):
        return set()
    path = quota.path
    return {(hostname, path, quota.metadata.uid) for hostname in quota.hostnames}
