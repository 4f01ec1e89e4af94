"""The other LeaderWorkerSets that one starts with, by its annotation."""

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.workloads.leader_worker_set import LEADER_WORKER_SET
from rackward.events.jobs import MAX_ROLES

STARTS_WITH = f"{names.PREFIX}starts-with"
_SET = "disaggregatedset.x-k8s.io/"


def partners_of(gang: Gang) -> tuple[str, ...]:
    """As services are named. In a DisaggregatedSet the annotation names roles, of the same revision."""
    if gang.kind != LEADER_WORKER_SET:
        return ()
    labels = gang.meta.labels
    prefix = f"{labels[f'{_SET}name']}-{labels.get(f'{_SET}revision')}-" if f"{_SET}name" in labels else ""
    named = {prefix + word[:253] for word in gang.annotations.get(STARTS_WITH, "").replace(",", " ").split()}
    return tuple(f"{gang.namespace}/{name}" for name in sorted(named - {gang.meta.name})[:MAX_ROLES])
