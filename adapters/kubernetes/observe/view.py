"""The observed state of the cluster at one moment: its racks, gangs and Rackward's own records."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Budget, Node, Pod
from rackward.adapters.kubernetes.observe.gang_members import SortedPods
from rackward.adapters.kubernetes.observe.gangs import Gang, is_leaving
from rackward.adapters.kubernetes.observe.kueue import Quotas
from rackward.adapters.kubernetes.observe.pod_fit import selects
from rackward.adapters.kubernetes.observe.records import Record
from rackward.events.jobs import job_name
from rackward.events.settings import DEFAULT_POOL
from rackward.state.cluster import Cluster


class KubeView(Struct, frozen=True):
    nodes: Mapping[str, Node]
    rack_label: str
    rack_of: Mapping[str, str]  # the fleet
    gangs: Mapping[str, Gang]  # by name; a workload has one before it has pods
    pods: SortedPods
    every_pod: Sequence[Pod]  # but the tests
    tests: Sequence[Pod]  # of the site's test. They give way to any job, so they take no room.
    quotas: Quotas
    finished: Sequence[str]  # the uids of workloads that succeeded, and have since been deleted
    budgets: Sequence[Budget]
    records: Mapping[str, Record]  # by job
    released: frozenset[str]  # pools
    alive_until: float | None  # when Rackward counts as down, unless it writes again
    guard: Mapping[str, str]  # what was last noted of the admission policy; empty if there is none

    @property
    def gated(self) -> list[Gang]:
        """The gangs that have pods at Rackward's gate."""
        return [gang for gang in (*self.gangs.values(), *self.pods.unclaimed) if gang.gated]

    def pools_written(self, cluster: Cluster) -> set[str]:
        return {name for name, pool in cluster.pools.items() if pool.writes} - self.released

    def pool_of(self, gang: Gang) -> str:
        """As far as Kubernetes alone can tell."""
        own = (record.pool for record in self.records.values() if job_name(record.job) == gang.name)
        return next(own, "") or gang.annotations.get(names.POOL, "").strip() or DEFAULT_POOL

    def budget_against(self, pods: Collection[Pod]) -> str:
        """A disruption budget that would not let all these pods go, once they run.

        A dry run would ask for each alone.
        """
        counted, staying = Counter[int](), [pod for pod in pods if not is_leaving(pod)]
        namespaces = {pod.metadata.namespace for pod in staying}
        for budget in (each for each in self.budgets if each.metadata.namespace in namespaces):
            covered = {
                n: pod for n, pod in enumerate(staying) if selects(budget.spec.selector, pod.metadata.labels)
            }
            counted.update(covered.keys())
            # The API server refuses to evict a pod that has two budgets.
            if covered and (
                len(covered) > _evictions(budget, covered.values()) or any(counted[n] > 1 for n in covered)
            ):
                return budget.metadata.name
        return ""


def _evictions(budget: Budget, pods: Collection[Pod]) -> int:
    """How many it allows once these pods run. Where that cannot be foreseen, it is none."""
    spec, coming = budget.spec, sum(pod.status.phase != "Running" for pod in pods)
    if not coming:
        return budget.status.disruptions_allowed
    if isinstance(spec.min_available, int):
        return budget.status.current_healthy + coming - spec.min_available
    # maxUnavailable needs a controller with a scale, which a Job is not.
    scaled = all((owner := pod.metadata.controller) and owner.kind != "Job" for pod in pods)
    return spec.max_unavailable if scaled and isinstance(spec.max_unavailable, int) else 0


def by_name(found: Collection[Gang]) -> dict[str, Gang]:
    gangs: dict[str, Gang] = {}
    for gang in sorted(found, key=lambda gang: (gang.meta.created, gang.meta.uid)):
        if gang.name in gangs:  # workloads of different kinds can share a name
            name = f"{gang.name}/{gang.meta.uid[:8]}"
            gangs[name] = replace(gang, name=name)
        else:
            gangs[gang.name] = gang
    return gangs
