"""What people have said and done, and how Kubernetes looks. The checker holds one against the other."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from everyday.kubernetes.manifests import AIDE, PRIORITIES, WORK
from support.kube_api import Object
from support.kube_kinds import JOBSET, KUBEFLOW, LWS, RAY, holds, is_going, labels
from support.kube_objects import INDEX, is_running

RACKWARDS = "rackward.dev/"
OPERATORS = "example.org/"  # the prefix of the operator's taints
RAYS = ("RayCluster", "RayJob")
# The marks that order the ranks. A pod has those of the first line whose last mark it has.
_RANKS = (
    (f"{LWS}worker-index",),
    (f"{JOBSET}job-global-index", INDEX),
    (f"{RAY}replica-host-index",),
    (f"{KUBEFLOW}replica-type", f"{KUBEFLOW}replica-index"),
    ("apps.kubernetes.io/pod-index",),
    (f"{RACKWARDS}rank",),
)


@dataclass
class Work:
    name: str
    kind: str
    asked: dict[str, Any]  # with the size and the groups that it was last scaled to
    ended: bool = False  # by its owner
    suspended: bool = False
    budget_since: float = math.inf

    @property
    def priority(self) -> int:
        return PRIORITIES[self.asked.get("priority", "")]


@dataclass
class Trouble:
    """A cordon, a taint or a fault, until the operator ends it."""

    kind: str
    node: str
    since: float
    known_since: float = math.inf  # of a fault: since when its node must get no work


@dataclass
class Record:
    work: dict[str, Work] = field(default_factory=dict)
    troubles: dict[str, Trouble] = field(default_factory=dict)
    once_faulty: set[str] = field(default_factory=set)
    # The gangs that an act, a fault or kube-scheduler has cost a pod. Rackward may stop them to repair them.
    hurt: set[str] = field(default_factory=set)
    rackward: str = "absent"  # or "enforcing", "released" or "dead"

    @property
    def faulty(self) -> set[str]:
        return {one.node for one in list(self.troubles.values()) if one.kind == "fault"}


@dataclass
class Gang:
    """A workload, or one group of a LeaderWorkerSet, or one replica of Ray's."""

    work: str
    size: int
    pods: list[Object]  # those that have not ended, in the order of their ranks

    @property
    def running(self) -> list[Object]:
        return list(filter(is_running, self.pods))

    @property
    def nodes(self) -> list[str]:
        return [node_of(pod) for pod in self.running]

    @property
    def is_whole(self) -> bool:
        """A pod that is still terminating beside its replacement, as on a dead node, does not count."""
        staying = [pod for pod in self.pods if not is_going(pod)]
        ranks = {rank_of(pod) or pod["metadata"]["uid"] for pod in self.running}
        return len(ranks) == len(staying) == self.size

    def runs_on(self, nodes: list[str]) -> bool:
        """In that order, if its pods have ranks."""
        return self.nodes == nodes if all(map(rank_of, self.running)) else sorted(self.nodes) == sorted(nodes)


class Scene:
    """Kubernetes at one moment."""

    def __init__(self, record: Record, objects: Mapping[str, list[Object]]) -> None:
        self.named = {kind: {one["metadata"]["name"]: one for one in all_} for kind, all_ in objects.items()}
        self.nodes = self.named["Node"]
        self.pods = [pod for pod in objects["Pod"] if pod["status"]["phase"] in ("Pending", "Running")]
        grouped = defaultdict(list)
        self.ranks = [pod for pod in self.pods if AIDE not in labels(pod)]
        for pod in sorted(self.ranks, key=rank_of):
            if (work := record.work.get(labels(pod).get(WORK, ""))) and work.kind != "Pod":
                grouped[gang_of(pod)].append(pod)
        self.gangs = {}
        for name, pods in grouped.items():
            work = record.work[labels(pods[0])[WORK]]
            # A group's leader has the size of its revision, and its workers that of the day they were made.
            size = pods[-1]["metadata"].get("annotations", {}).get(f"{LWS}size", work.asked["size"])
            self.gangs[name] = Gang(work.name, int(size), pods)
        used = set(map(node_of, self.ranks))
        self.idle = {
            name
            for name, node in self.nodes.items()
            if name not in used | record.once_faulty
            and not node["spec"].get("unschedulable")
            and all(key.startswith(RACKWARDS) for key in taints_of(node))
        }

    def object_of(self, work: Work) -> Object | None:
        return self.named[work.kind].get(work.name)

    def has_ended(self, work: Work) -> bool:
        if not (thing := self.object_of(work)):
            return True
        if work.kind == "Pod":
            return thing["status"]["phase"] in ("Failed", "Succeeded")
        if work.kind == "RayJob":
            return thing.get("status", {}).get("jobDeploymentStatus") in ("Failed", "Complete")
        return any(holds(thing, end) for end in ("Failed", "Complete", "Completed", "Succeeded"))

    def pods_of(self, work: Work) -> list[Object]:
        return [pod for pod in self.pods if labels(pod).get(WORK) == work.name]

    def runs_whole(self, work: Work) -> bool:
        if work.kind == "Pod":
            return any(map(is_running, self.pods_of(work)))
        gangs = [gang for gang in self.gangs.values() if gang.work == work.name]
        count = work.asked.get("groups", 1) if self.object_of(work) else -1
        return len(gangs) == count and all(gang.is_whole for gang in gangs)

    def quota_of(self, work: Work) -> Object | None:
        for one in self.named["Workload"].values():
            if any(owner["name"] == work.name for owner in one["metadata"].get("ownerReferences", ())):
                return one
        return None


def node_of(pod: Object) -> str:
    return pod["spec"].get("nodeName", "")


def taints_of(node: Object) -> set[str]:
    return {taint["key"] for taint in node["spec"].get("taints", ())}


def gang_of(pod: Object) -> str:
    marks = (WORK, f"{LWS}group-index", f"{RAY}worker-group-replica-index", AIDE)
    return "-".join(filter(None, map(labels(pod).get, marks)))


def rank_of(pod: Object) -> tuple[str, ...]:
    """For sorting, and empty if it has none."""
    marks = pod["metadata"].get("annotations", {}) | labels(pod)
    keys = next((keys for keys in _RANKS if keys[-1] in marks), ())
    return tuple(marks.get(key, "").zfill(8) for key in keys)
