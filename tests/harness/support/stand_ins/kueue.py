"""Kueue 0.15.0 for Jobs and JobSets: GPU quota, priorities, preemption within a queue, and deactivation.

A ClusterQueue has one flavor here, and no cohort. Other modules add the rest, by the methods without an
underscore.
"""

from hashlib import sha1
from typing import ClassVar

from support.kube_api import Object
from support.kube_kinds import KUEUE, holds, is_going, labels
from support.kube_objects import GPU
from support.stand_ins.controller import Controller, tried_again

QUEUE, PRIORITY = f"{KUEUE}queue-name", f"{KUEUE}priority-class"


class Kueue(Controller):
    follows = (
        *("Job", "JobSet", "PriorityClass"),
        *("Workload", "LocalQueue", "ClusterQueue", "WorkloadPriorityClass"),
    )
    admits: ClassVar = {"Job": QUEUE, "JobSet": QUEUE}

    def admit(self, kind: str, thing: Object) -> None:
        if _is_queued(thing):
            thing["spec"]["suspend"] = True

    def reconcile(self) -> None:
        for kind in ("Job", "JobSet"):
            for job in filter(_is_queued, self.seen[kind]):
                with tried_again():
                    self._follow(kind, job)
        for queue in self.seen["ClusterQueue"]:
            self._schedule(queue)

    def may_reserve(self, workload: Object) -> bool:
        return True

    def is_ready(self, workload: Object) -> bool:
        """Whether it is admitted as soon as it has quota."""
        return True

    def assignments(self, workload: Object, flavor: str) -> list[Object]:
        sets = workload["spec"]["podSets"]
        return [{"name": one["name"], "count": one["count"], "flavors": {GPU: flavor}} for one in sets]

    def started(self, kind: str, job: Object, workload: Object) -> Object:
        """The spec that the job runs with."""
        return job["spec"] | {"suspend": False}

    def evict(self, workload: Object, reason: str) -> Object:
        return self.report("Workload", workload, ("Evicted", True, reason))

    def free_quota(self, workload: Object) -> None:
        """Once the pods of an evicted one have stopped."""
        lost = ("QuotaReserved", False, "Pending"), ("Admitted", False, "NoReservation")
        requeued = ("Requeued", workload["spec"].get("active", True), holds(workload, "Evicted")["reason"])
        self.report("Workload", workload, *lost, requeued, admission=None)

    def _follow(self, kind: str, job: Object) -> None:
        """The job runs while its Workload is admitted, whatever its owner writes in `suspend`."""
        ended = holds(job, "Failed") or holds(job, "Complete") or holds(job, "Completed")
        if not (found := self.seen.owned("Workload", job)):
            if not ended:
                self._enqueue(kind, job)
            return
        workload, active = found[0], found[0]["spec"].get("active", True)
        if ended:
            reason = "Failed" if holds(job, "Failed") else "Succeeded"
            self.report("Workload", workload, ("Finished", True, reason))
            return
        if not active and not holds(workload, "Evicted"):
            workload = self.evict(workload, "Deactivated")
        evicted = holds(workload, "Evicted")
        suspend = bool(evicted) or not holds(workload, "Admitted")
        if bool(job["spec"].get("suspend")) != suspend:
            spec = job["spec"] | {"suspend": True} if suspend else self.started(kind, job, workload)
            self.update(kind, job, spec=spec)
        elif evicted and holds(workload, "QuotaReserved") and not _is_active(job):
            self.free_quota(workload)

    def _enqueue(self, kind: str, job: Object) -> None:
        meta = job["metadata"]
        roles = job["spec"].get("replicatedJobs") or [{"name": "main", "replicas": 1, "template": job}]
        sets = [
            {"name": role["name"], "count": role["replicas"] * spec.get("parallelism", 1)}
            | {"template": spec["template"]}
            for role in roles
            for spec in [role["template"]["spec"]]
        ]
        spec = {"queueName": labels(job)[QUEUE], "podSets": sets, "active": True, "priority": 0}
        own, of_pods = labels(job).get(PRIORITY), sets[0]["template"]["spec"].get("priorityClassName")
        if name := own or of_pods:
            source = "WorkloadPriorityClass" if own else "PriorityClass"
            if not (found := self.seen.named(source, name)):
                return
            group = "kueue.x-k8s.io" if own else "scheduling.k8s.io"
            reference = {"group": group, "kind": source, "name": name}
            spec |= {"priority": found["value"], "priorityClassRef": reference}
        name = f"{kind.lower()}-{meta['name']}-{sha1(meta['uid'].encode()).hexdigest()[:5]}"
        self.create("Workload", name, (kind, job), spec, labels={f"{KUEUE}job-uid": meta["uid"]})

    def _schedule(self, queue: Object) -> None:
        """BestEffortFIFO: by priority and then age, and what does not fit blocks nothing."""
        name, [flavor] = queue["metadata"]["name"], queue["spec"]["resourceGroups"][0]["flavors"]
        quota = next(int(one["nominalQuota"]) for one in flavor["resources"] if one["name"] == GPU)
        own = [one for one in self.seen["Workload"] if self._queue_of(one) == name]
        # The quota of an inactive one is free at once, though its pods may still run.
        own = [one for one in own if one["spec"].get("active", True) and not holds(one, "Finished")]
        own.sort(key=lambda one: (-one["spec"]["priority"], one["metadata"]["creationTimestamp"]))
        admitted = [one for one in own if holds(one, "QuotaReserved")]
        free = quota - sum(map(_gpus, admitted))
        preempts = queue["spec"].get("preemption", {}).get("withinClusterQueue") == "LowerPriority"
        for workload in (one for one in own if one not in admitted and self.may_reserve(one)):
            lower = [one for one in admitted if one["spec"]["priority"] < workload["spec"]["priority"]]
            if (lacking := _gpus(workload) - free) <= 0:
                self._reserve(workload, name, flavor["name"])
                return
            if preempts and lacking <= sum(map(_gpus, lower)):
                while lacking > 0:
                    lacking -= _gpus(victim := lower.pop())
                    if not holds(victim, "Evicted"):
                        self.evict(victim, "Preempted")
                return
            self.report("Workload", workload, ("QuotaReserved", False, "Pending"))

    def _reserve(self, workload: Object, queue: str, flavor: str) -> None:
        given = self.assignments(workload, flavor)
        said = [("QuotaReserved", True, "QuotaReserved")]
        said += [("Admitted", True, "Admitted")] if self.is_ready(workload) else []
        said += [("Evicted", False, "QuotaReserved")] if holds(workload, "Evicted") else []
        admission = {"clusterQueue": queue, "podSetAssignments": given}
        self.report("Workload", workload, *said, admission=admission)

    def _queue_of(self, workload: Object) -> str:
        local = self.seen.named(
            "LocalQueue", workload["spec"]["queueName"], workload["metadata"]["namespace"]
        )
        return local["spec"]["clusterQueue"] if local else ""


def _is_queued(job: Object) -> bool:
    return QUEUE in labels(job) and not is_going(job) and not job["metadata"].get("ownerReferences")


def _is_active(job: Object) -> bool:
    status = job.get("status", {})
    return any(one.get("active") for one in status.get("replicatedJobsStatus", [status]))


def _gpus(workload: Object) -> int:
    return sum(
        one["count"] * int(container.get("resources", {}).get("limits", {}).get(GPU, 0))
        for one in workload["spec"]["podSets"]
        for container in one["template"]["spec"]["containers"]
    )
