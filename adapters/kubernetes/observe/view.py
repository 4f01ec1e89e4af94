"""The observed state of the cluster at one moment: its racks, gangs and Rackward's own records."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.informer import Key, T
from rackward.adapters.kubernetes.api.objects import Budget, Node, Pod
from rackward.adapters.kubernetes.observe.admission_check import Checks, checks_in
from rackward.adapters.kubernetes.observe.budgets import files_for
from rackward.adapters.kubernetes.observe.changes import Changed, Journal
from rackward.adapters.kubernetes.observe.devices.node_devices import NodeDevices
from rackward.adapters.kubernetes.observe.extras import CHECKS, FLAVORS, Extra
from rackward.adapters.kubernetes.observe.gangs import Gang, is_leaving
from rackward.adapters.kubernetes.observe.kueue import Quotas
from rackward.adapters.kubernetes.observe.pod_fit import selects
from rackward.adapters.kubernetes.observe.pod_index import OtherPods
from rackward.adapters.kubernetes.observe.rack_labels import RackLabels
from rackward.adapters.kubernetes.observe.records import Record
from rackward.adapters.kubernetes.observe.tables import members
from rackward.adapters.kubernetes.observe.workloads.blueprint import Ending
from rackward.events.settings import DEFAULT_POOL
from rackward.state.cluster import Cluster


class KubeView(Struct, frozen=True):
    """It never changes. Look things up in it, and do not go through all of them for each change."""

    nodes: Mapping[str, Node]
    devices: Mapping[str, NodeDevices]  # by node, where it has ResourceSlices
    rack_label: str
    rack_labels: RackLabels
    rack_of: Mapping[str, str]  # the fleet
    gangs: Mapping[str, Gang]  # by name; a workload has one before it has pods
    gated_gangs: Collection[Gang]
    pods: OtherPods
    pods_on: Mapping[str, Mapping[Key, Pod]]  # all but the tests, by node; "" has those that are on none
    unschedulable: Collection[Pod]
    tests: Collection[Pod]  # of the site's test. They give way to any job, so they take no room.
    quotas: Quotas
    assigned: Mapping[str, Mapping[str, str]]  # see `AssignedNodes`
    endings: Mapping[str, Ending]  # of workloads that have ended and since been deleted, by uid
    budgets: Mapping[str, Mapping[str, Budget]]  # by `filed_under` and name
    records: Mapping[str, Record]  # by job
    records_of: Mapping[str, Mapping[str, Record]]  # by gang and job
    released: frozenset[str]  # pools
    alive_until: float | None  # when Rackward counts as down, unless it writes again
    guard: Mapping[str, str]  # what was last noted of the admission policy; empty if there is none
    extras: Mapping[Extra[Any], Mapping[Key, Any]]
    journal: Journal
    serial: int

    def changes_since(self, other: "KubeView | None") -> Changed:
        if other is None or other.journal is not self.journal:
            return Changed(everything=True)
        return self.journal.between(other.serial, self.serial)

    def objects(self, extra: Extra[T]) -> Mapping[Key, T]:
        return self.extras[extra]

    @property
    def checks(self) -> Checks:
        return checks_in(self.objects(CHECKS).values(), self.objects(FLAVORS).values())

    @property
    def every_pod(self) -> Iterator[Pod]:
        return members(self.pods_on)

    @property
    def gated(self) -> list[Gang]:
        """The gangs that have pods at Rackward's gate, oldest first."""
        return oldest_first(self.gated_gangs)

    def pools_written(self, cluster: Cluster) -> set[str]:
        return {name for name, pool in cluster.pools.items() if pool.writes} - self.released

    def pool_of(self, gang: Gang) -> str:
        """As far as Kubernetes alone can tell."""
        own = (record.pool for record in self.records_of.get(gang.name, {}).values())
        return next(own, "") or gang.annotations.get(names.POOL, "").strip() or DEFAULT_POOL

    def budget_against(self, pods: Collection[Pod]) -> str:
        """A disruption budget that would not let all these pods go, once they run.

        A dry run would ask for each alone.
        """
        if not self.budgets:
            return ""
        counted, staying = Counter[int](), [pod for pod in pods if not is_leaving(pod)]
        budgets = (each for file in files_for(staying) for each in self.budgets.get(file, {}).values())
        for budget in sorted(budgets, key=lambda each: each.metadata.name):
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


def oldest_first(gangs: Iterable[Gang]) -> list[Gang]:
    return sorted(gangs, key=lambda gang: (gang.meta.created, gang.meta.uid, gang.name))
