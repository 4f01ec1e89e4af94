"""Kueue's Workloads, each of which holds the priority and the quota of a gang."""

from collections.abc import Iterable, Mapping
from copy import copy

from msgspec import field

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import (
    Condition,
    Kind,
    Meta,
    Named,
    Object,
    Part,
    Pod,
    Quantities,
    is_true,
)
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.kueue_topology import KUEUE, TopologyAssignment
from rackward.adapters.kubernetes.observe.tables import Groups

# Kueue 0.15 serves both.
QUOTA_KINDS = tuple(Kind("Workload", f"kueue.x-k8s.io/{version}") for version in ("v1beta1", "v1beta2"))
_NAMED_BY = (f"{KUEUE}prebuilt-workload-name", f"{KUEUE}pod-group-name")
_NO_GPUS = {"cpu", "memory", "pods", "ephemeral-storage"}
_GROUP_INDEX = f"{KUEUE}component-workload-index"


class PodSet(Part, frozen=True, kw_only=True):
    name: str = ""
    count: int = 1
    template: Pod = field(default_factory=Pod)


class _Spec(Part, frozen=True, kw_only=True):
    priority: int | None = None
    active: bool | None = None
    pod_sets: tuple[PodSet, ...] = ()


class Assignment(Part, frozen=True, kw_only=True):
    name: str = ""  # of the pod set
    flavors: dict[str, str] = field(default_factory=dict)  # by resource
    count: int | None = None
    resource_usage: Quantities = field(default_factory=dict)
    topology_assignment: TopologyAssignment | None = None
    delayed_topology_request: str | None = None


class _Admission(Part, frozen=True, kw_only=True):
    pod_set_assignments: tuple[Assignment, ...] = ()


class CheckState(Part, frozen=True, kw_only=True):
    name: str = ""
    state: str = ""
    message: str = ""
    retry_count: int = 0


class _Condition(Condition, frozen=True, kw_only=True):
    last_transition_time: str | None = None


class _RequeueState(Part, frozen=True, kw_only=True):
    requeue_at: str | None = None


class _Status(Part, frozen=True, kw_only=True):
    admission: _Admission | None = None
    conditions: tuple[_Condition, ...] = ()
    admission_checks: tuple[CheckState, ...] = ()
    requeue_state: _RequeueState | None = None
    unhealthy_nodes: tuple[Named, ...] = ()


class Quota(Object, frozen=True, kw_only=True):
    api_version: str = ""
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def is_held(self) -> bool:
        return self.status.admission is not None and self.spec.active is not False

    @property
    def assignments(self) -> tuple[Assignment, ...]:
        return self.status.admission.pod_set_assignments if self.status.admission else ()

    @property
    def hostnames(self) -> list[str]:
        """Where topology-aware scheduling has put its pods, but for those that ask for no GPUs."""
        own = (each for each in self.assignments if not {*each.resource_usage, *each.flavors} <= _NO_GPUS)
        placed = filter(None, (each.topology_assignment for each in own))
        return [name for each in placed for name in each.hostnames]

    @property
    def unhealthy_nodes(self) -> list[str]:
        """Those that Kueue is about to replace."""
        return [node.name for node in self.status.unhealthy_nodes]

    @property
    def evicted_for(self) -> str | None:
        """Kueue's reason, until it is admitted again."""
        found = (each for each in self.status.conditions if (each.type, each.status) == ("Evicted", "True"))
        return next((each.reason for each in found), None)

    @property
    def paused_for(self) -> str:
        """The job that Rackward has stopped by deactivating it."""
        return self.metadata.annotations.get(names.PAUSED, "")

    def holds(self, condition: str) -> bool:
        return is_true(self.status.conditions, condition)

    @property
    def keys(self) -> list[str]:
        """By which its gangs find it within their namespace."""
        meta = self.metadata
        # Each group of a LeaderWorkerSet has its own, named leaderworkerset-NAME-GROUP-HASH.
        group = meta.annotations.get(_GROUP_INDEX) or meta.name.rpartition("-")[0].rpartition("-")[2]
        owners = meta.owner_references
        return [meta.name, *(f"{o.uid}/{group}" if o.kind == "LeaderWorkerSet" else o.uid for o in owners)]

    def handles(self) -> list[str]:
        return [f"{self.metadata.namespace}/{key}" for key in self.keys]

    @property
    def path(self) -> str:
        return Kind("Workload", self.api_version).path(self.metadata.namespace, self.metadata.name)


def quota_keys(gang: Gang) -> list[str]:
    """The keys of which its Workload has one, the best first."""
    pod, owner = gang.pods[0][1].metadata if gang.pods else Meta(), gang.meta.controller
    # From Kueue 0.18 a pod names its Workload in an annotation, and before that in a label.
    named = (marks.get(key, "") for key in _NAMED_BY for marks in (pod.annotations, pod.labels))
    group = f"{gang.meta.uid}/{gang.name.rpartition('-')[2]}"
    return [key for key in (*named, group, gang.meta.uid, owner.uid if owner else "") if key]


class Quotas:
    def __init__(self, quotas: Iterable[Quota] = ()) -> None:
        self._table = Groups[str, Quota]()  # by NAMESPACE/KEY, and path
        for quota in quotas:
            self.swap(None, quota)
        self._found: Mapping[str, Mapping[str, Quota]] = self._table.snapshot()

    def swap(self, old: Quota | None, new: Quota | None) -> None:
        """It shows in the next snapshot."""
        for quota in filter(None, (old, new)):
            for handle in quota.handles():
                self._table.put(handle, quota.path, new if quota is new else None)

    def snapshot(self) -> "Quotas":
        self._found = self._table.snapshot()
        return copy(self)

    def of(self, gang: Gang) -> Quota | None:
        keys = quota_keys(gang) if self._found else ()
        found = next(filter(None, (self._found.get(f"{gang.namespace}/{key}") for key in keys)), {})
        return max(found.values(), key=lambda each: (each.metadata.created, each.path), default=None)


def has_kueues_gate(pod: Pod) -> bool:
    return any(gate.name == f"{KUEUE}admission" for gate in pod.spec.scheduling_gates)


def awaits_admission(gang: Gang) -> bool:
    return any(has_kueues_gate(pod) for _, pod in gang.live)
