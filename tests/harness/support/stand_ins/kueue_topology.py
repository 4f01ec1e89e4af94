"""Kueue 0.19.2's topology-aware scheduling, from its scheduler, topology ungater and node controller.

A Topology here has the levels of racks and of nodes, and a pod takes a whole node. A Job may require a rack
for all its pods or for each slice. As in Kueue, a Workload that did not fit is tried again only two seconds
after a node or an admission has changed.
"""

import time
from collections import defaultdict
from typing import Any

from support.kube_api import Object
from support.kube_kinds import KUEUE, holds, is_going, labels
from support.kube_objects import CLIQUE, GPU, HOSTNAME, condition, index_of
from support.stand_ins.controller import marked, tried_again
from support.stand_ins.kueue_pods import KueueWithPods

_GATE, _WORKLOAD = {"name": f"{KUEUE}topology"}, f"{KUEUE}workload"
_BATCH = 1.0  # before the second pass, and before pods are ungated


def assigned_nodes(workload: Object) -> list[str]:
    """In the order of ranks. It reads the real Kueue's Workloads too."""
    sets = (workload.get("status", {}).get("admission") or {}).get("podSetAssignments", ())
    runs = (run for one in sets for run in one.get("topologyAssignment", {}).get("slices", ()))
    values = (run["valuesPerLevel"][-1] for run in runs)
    packed = (one.get("individual") or {"roots": [one["universal"]]} for one in values)
    return [one.get("prefix", "") + root + one.get("suffix", "") for one in packed for root in one["roots"]]


class KueueWithTopology(KueueWithPods):
    follows = (*KueueWithPods.follows, "Node")
    heeds_taints = True  # before 0.17, only a node that is not Ready is replaced

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._timers: dict[tuple[str, str], float] = {}
        self._inadmissible: dict[str, object] = {}  # by uid: the fleet in which it did not fit

    def reconcile(self) -> None:
        super().reconcile()
        for workload in filter(assigned_nodes, self.seen["Workload"]):
            if holds(workload, "Admitted") and not (
                holds(workload, "Evicted") or holds(workload, "Finished")
            ):
                with tried_again():
                    workload = self._second_pass(self._judge_nodes(workload))
                    if not holds(workload, "Evicted"):
                        self._ungate(workload)
        if self._timers:
            self.seen.changed.set()

    def may_reserve(self, workload: Object) -> bool:
        if not super().may_reserve(workload):
            return False
        return not self._is_tas(workload) or self._may_fit(workload) or self._may_preempt(workload)

    def assignments(self, workload: Object, flavor: str) -> list[Object]:
        given = super().assignments(workload, flavor)
        return _placed(given, self._choose(workload)) if self._is_tas(workload) else given

    def started(self, kind: str, job: Object, workload: Object) -> Object:
        spec = super().started(kind, job, workload)
        if assigned_nodes(workload) and _GATE not in (gates := _gates(spec["template"])):
            template = marked(spec["template"], {}, {_WORKLOAD: workload["metadata"]["name"]})
            spec["template"] = template | {"spec": template["spec"] | {"schedulingGates": [*gates, _GATE]}}
        return spec

    def evict(self, workload: Object, reason: str) -> Object:
        return self.report("Workload", super().evict(workload, reason), unhealthyNodes=None)

    def _waited(self, what: str, thing: Object, seconds: float) -> bool:
        key = (what, thing["metadata"]["uid"])
        if time.monotonic() < self._timers.setdefault(key, time.monotonic() + seconds):
            return False
        del self._timers[key]
        return True

    # The scheduler

    def _is_tas(self, workload: Object) -> bool:
        queue = self.seen.named("ClusterQueue", self._queue_of(workload))
        name = queue["spec"]["resourceGroups"][0]["flavors"][0]["name"] if queue else ""
        return "topologyName" in (self.seen.named("ResourceFlavor", name) or {}).get("spec", {})

    def _may_preempt(self, workload: Object) -> bool:
        """Only for quota here, and not for nodes."""
        queue = self.seen.named("ClusterQueue", self._queue_of(workload))
        admitted = (one for one in self.seen["Workload"] if holds(one, "QuotaReserved"))
        outranks = any(one["spec"]["priority"] < workload["spec"]["priority"] for one in admitted)
        return outranks and queue["spec"]["preemption"]["withinClusterQueue"] == "LowerPriority"

    def _reserve(self, workload: Object, queue: str, flavor: str) -> None:
        if not self._is_tas(workload) or self._choose(workload):
            super()._reserve(workload, queue, flavor)

    def _may_fit(self, workload: Object) -> bool:
        uid, fleet = workload["metadata"]["uid"], self._free(workload)
        if uid in self._inadmissible:
            timed = ("requeue", uid) in self._timers
            if not (timed or self._inadmissible[uid] != fleet) or not self._waited("requeue", workload, 2):
                return False
            del self._inadmissible[uid]
        if not self._choose(workload):
            self._inadmissible[uid] = fleet
        return uid not in self._inadmissible

    def _free(self, workload: Object) -> dict[str, list[str]]:
        """By rack. Only a pod that TAS has not placed counts by itself."""
        live = (one for one in self.seen["Workload"] if one["spec"]["active"] and not holds(one, "Finished"))
        used = {name for one in live for name in assigned_nodes(one)}
        others = (pod for pod in self.seen["Pod"] if not _workload_of(pod) and not _has_ended(pod))
        used |= {pod["spec"].get("nodeName") for pod in others if GPU in str(pod["spec"]["containers"])}
        free = defaultdict(list)
        for node in sorted(self.seen["Node"], key=lambda node: node["metadata"]["name"]):
            if _is_listed(node) and _tolerates(workload, node) and node["metadata"]["name"] not in used:
                free[labels(node)[CLIQUE]].append(node["metadata"]["name"])
        return free

    def _choose(self, workload: Object) -> list[str]:
        """Best fit: the tightest rack that holds all the slices that are left, or else the roomiest."""
        [pods], free, chosen = workload["spec"]["podSets"], self._free(workload), []
        asked = pods["template"].get("metadata", {}).get("annotations", {})
        whole = asked.get(f"{KUEUE}podset-required-topology") == CLIQUE
        size = pods["count"] if whole else int(asked.get(f"{KUEUE}podset-slice-size", 1))
        while left := pods["count"] - len(chosen):
            racks = sorted(free, key=lambda rack: (len(free[rack]), rack))
            roomiest = max(racks, key=lambda rack: len(free[rack]) // size, default="")
            nodes = free.pop(next((rack for rack in racks if len(free[rack]) >= left), roomiest), [])
            if len(nodes) < size:
                return []
            chosen += nodes[: min(len(nodes) // size * size, left)]
        return sorted(chosen)

    def _second_pass(self, workload: Object) -> Object:
        """One try, in the rack of the node. It fails too if another node of the gang is not listed."""
        if not (unhealthy := _unhealthy(workload)) or not self._waited("second pass", workload, _BATCH):
            return workload
        nodes = {node["metadata"]["name"]: node for node in self.seen["Node"]}
        kept = [name for name in assigned_nodes(workload) if name != unhealthy[0]]
        free = self._free(workload)[labels(nodes[unhealthy[0]])[CLIQUE]]
        # The request for one node loses the slice's level, so it needs a level of the pod set's own.
        asked = workload["spec"]["podSets"][0]["template"]["metadata"].get("annotations", {})
        has_level = any(f"{KUEUE}podset-{how}-topology" in asked for how in ("required", "preferred"))
        if not (free and has_level) or not all(_is_listed(nodes[name]) for name in kept):
            return self.evict(workload, "NodeFailures")
        admission = workload["status"]["admission"]
        sets = _placed(admission["podSetAssignments"], sorted([*kept, free[0]]))
        admission = admission | {"podSetAssignments": sets}
        return self.report("Workload", workload, admission=admission, unhealthyNodes=None)

    # The node controller and the ungater

    def _pods(self, workload: Object) -> list[Object]:
        name = workload["metadata"]["name"]
        return [pod for pod in self.seen["Pod"] if _workload_of(pod) == name and not _has_ended(pod)]

    def _judge_nodes(self, workload: Object) -> Object:
        pods, own = [pod for pod in self._pods(workload) if not is_going(pod)], assigned_nodes(workload)
        for node in self.seen["Node"]:
            name = node["metadata"]["name"]
            bad = not holds(node, "Ready") or (self.heeds_taints and not _tolerates(workload, node))
            marked_now = _unhealthy(workload)
            if name in own and bad and not any(pod["spec"].get("nodeName") == name for pod in pods):
                if marked_now and name not in marked_now:
                    return self.evict(workload, "NodeFailures")
                workload = self.report("Workload", workload, unhealthyNodes=[{"name": name}])
            elif name in marked_now:
                workload = self.report("Workload", workload, unhealthyNodes=None)
            stuck = [pod for pod in pods if _hostname(pod) == name and not pod["spec"].get("nodeName")]
            for pod in stuck if self.heeds_taints and (bad or name not in own) else ():
                failed = {"phase": "Failed", "conditions": [condition("TerminatedByKueue", "True")]}
                self.update("Pod", pod, "/status", status=pod["status"] | failed)
        return workload

    def _ungate(self, workload: Object) -> None:
        """By rank while the pods that are ungated agree with that, and else to any node that has none."""
        pods, nodes = sorted(self._pods(workload), key=index_of), assigned_nodes(workload)
        gated = [pod for pod in pods if _GATE in _gates(pod)]
        if not gated or not self._waited("ungate", workload, _BATCH):
            return
        taken = {_hostname(pod): index_of(pod) for pod in pods if pod not in gated}
        in_order = all(nodes[rank] == name for name, rank in taken.items())
        by_rank = in_order and len({*map(index_of, pods)}) == len(pods)
        open_nodes = (
            [nodes[index_of(pod)] for pod in gated] if by_rank else [n for n in nodes if n not in taken]
        )
        for pod, name in zip(gated, open_nodes, strict=False):
            if name not in _unhealthy(workload):
                selector = pod["spec"].get("nodeSelector", {}) | {HOSTNAME: name}
                gates = [gate for gate in _gates(pod) if gate != _GATE]
                self.update(
                    "Pod", pod, spec=pod["spec"] | {"nodeSelector": selector, "schedulingGates": gates}
                )


def _placed(sets: list[Object], nodes: list[str]) -> list[Object]:
    run = {"domainCount": len(nodes), "podCounts": {"universal": 1}}
    run["valuesPerLevel"] = [{"individual": {"prefix": "r", "roots": [name[1:] for name in nodes]}}]
    return [sets[0] | {"topologyAssignment": {"levels": [HOSTNAME], "slices": [run]}}]


def _unhealthy(workload: Object) -> list[str]:
    return [one["name"] for one in workload["status"].get("unhealthyNodes", ())]


def _is_listed(node: Object) -> bool:
    return bool(holds(node, "Ready")) and not node["spec"].get("unschedulable")


def _tolerates(workload: Object, node: Object) -> bool:
    own = workload["spec"]["podSets"][0]["template"]["spec"].get("tolerations", ())
    return all(
        any(
            one.get("key", taint["key"]) == taint["key"]
            and (one.get("operator") == "Exists" or one.get("value") == taint.get("value"))
            for one in own
        )
        for taint in node["spec"].get("taints", ())
    )


def _gates(pod: Object) -> list[Object]:
    return pod["spec"].get("schedulingGates") or []


def _hostname(pod: Object) -> str:
    return pod["spec"].get("nodeSelector", {}).get(HOSTNAME, "")


def _workload_of(pod: Object) -> str:
    return pod["metadata"].get("annotations", {}).get(_WORKLOAD, "")


def _has_ended(pod: Object) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")
