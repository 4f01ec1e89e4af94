"""Kueue 0.19.2 for groups of plain pods and of a LeaderWorkerSet, which it holds at a gate of its own.

The pods of a group are all alike here, and get no finalizer and no topology.
"""

from typing import ClassVar

from support.kube_api import Object
from support.kube_kinds import KUEUE, LWS, VERSIONS, holds, is_going, labels, make, url
from support.stand_ins.controller import marked, tried_again
from support.stand_ins.kueue import QUEUE
from support.stand_ins.kueue_checks import KueueWithChecks

GROUP, TOTAL = f"{KUEUE}pod-group-name", f"{KUEUE}pod-group-total-count"
_GATES = _GATE, _ = {"name": f"{KUEUE}admission"}, {"name": f"{KUEUE}topology"}


class KueueWithPods(KueueWithChecks):
    follows = (*KueueWithChecks.follows, "Pod", "LeaderWorkerSet")
    admits: ClassVar = KueueWithChecks.admits | {"Pod": QUEUE, "LeaderWorkerSet": QUEUE}

    def admit(self, kind: str, thing: Object) -> None:
        if kind == "Pod":
            thing["spec"]["schedulingGates"] = [*thing["spec"].get("schedulingGates", ()), *_GATES]
        elif kind == "LeaderWorkerSet":
            group = thing["spec"]["leaderWorkerTemplate"]
            for key in group.keys() & {"leaderTemplate", "workerTemplate"}:
                group[key] = marked(group[key], {QUEUE: labels(thing)[QUEUE]}, {})
        else:
            super().admit(kind, thing)

    def reconcile(self) -> None:
        super().reconcile()
        pods = [pod for pod in self.seen["Pod"] if QUEUE in labels(pod)]
        for lws in (
            one for one in self.seen["LeaderWorkerSet"] if QUEUE in labels(one) and not is_going(one)
        ):
            meta, group = lws["metadata"], lws["spec"]["leaderWorkerTemplate"]
            for index in map(str, range(lws["spec"].get("replicas", 1))):
                marks = {f"{LWS}name": meta["name"], f"{LWS}group-index": index}
                own = [pod for pod in pods if marks.items() <= labels(pod).items()]
                name = f"leaderworkerset-{meta['name']}-{index}-{meta['uid'][:5]}"
                self._group(name, "LeaderWorkerSet", [lws], group["workerTemplate"], group["size"], own)
        for name in {labels(pod)[GROUP] for pod in pods if GROUP in labels(pod)}:
            own = [pod for pod in pods if labels(pod).get(GROUP) == name]
            if len(own) == int(own[0]["metadata"]["annotations"][TOTAL]) or self._workload(name, own[0]):
                self._group(name, "Pod", own, {"spec": own[0]["spec"]}, len(own), own)

    def _workload(self, name: str, owner: Object) -> Object | None:
        return self.seen.named("Workload", name, owner["metadata"]["namespace"])

    def _group(
        self, name: str, kind: str, owners: list[Object], template: Object, size: int, pods: list[Object]
    ) -> None:
        with tried_again():
            if workload := self._workload(name, owners[0]):
                self._hold_or_start(workload, pods)
                return
            if started := [pod for pod in pods if _GATE not in pod["spec"].get("schedulingGates", ())]:
                for pod in started:  # their Workload was deleted
                    self.delete("Pod", pod)
                return
            sets = [{"name": "main", "count": size, "template": template}]
            spec = {"queueName": labels(owners[0])[QUEUE], "podSets": sets, "active": True, "priority": 0}
            workload = make("Workload", name, spec=spec)
            workload["metadata"]["ownerReferences"] = [
                {"apiVersion": VERSIONS[kind], "kind": kind, "name": meta["name"], "uid": meta["uid"]}
                for meta in (owner["metadata"] for owner in owners)
            ]
            collection = url("Workload", namespace=owners[0]["metadata"]["namespace"])
            self.seen.note("Workload", self.api.post(collection, workload))

    def _hold_or_start(self, workload: Object, pods: list[Object]) -> None:
        if not workload["spec"].get("active", True) and not holds(workload, "Evicted"):
            workload = self.evict(workload, "Deactivated")
        held = [pod for pod in pods if _GATE in pod["spec"].get("schedulingGates", ())]
        started = [pod for pod in pods if pod not in held and not is_going(pod)]
        if holds(workload, "Evicted"):
            for pod in started:
                self.delete("Pod", pod)
            if not started and holds(workload, "QuotaReserved"):
                self.free_quota(workload)
        elif holds(workload, "Admitted"):
            for pod in held:
                gates = [gate for gate in pod["spec"]["schedulingGates"] if gate not in _GATES]
                self.update(
                    "Pod", pod, spec=self.flavored(pod["spec"], workload) | {"schedulingGates": gates}
                )
