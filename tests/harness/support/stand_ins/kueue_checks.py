"""Kueue 0.19.2's admission checks and flavors, as its controller for Workloads treats them."""

import time
from datetime import UTC, datetime

from support.kube_api import Object
from support.kube_kinds import holds
from support.kube_objects import condition, timestamp
from support.stand_ins.controller import tried_again
from support.stand_ins.kueue import Kueue

_REJECTED = "DeactivatedDueToAdmissionCheck"


class KueueWithChecks(Kueue):
    follows = (*Kueue.follows, "AdmissionCheck", "ResourceFlavor")

    def reconcile(self) -> None:
        for workload in self.seen["Workload"]:
            if workload["spec"].get("active", True) and not holds(workload, "Finished"):
                with tried_again():
                    self._check(workload)
        super().reconcile()

    def may_reserve(self, workload: Object) -> bool:
        checks = [self.seen.named("AdmissionCheck", name) for name in self._wanted(workload)]
        failed = any(one["state"] in ("Retry", "Rejected") for one in _states(workload))
        conditions = workload.get("status", {}).get("conditions", ())
        failed |= any((one["type"], one["reason"]) == ("Requeued", _REJECTED) for one in conditions)
        waits = failed or _requeue_at(workload) > time.time()
        return all(one and holds(one, "Active") for one in checks) and not waits

    def is_ready(self, workload: Object) -> bool:
        return {*self._wanted(workload)} <= {
            one["name"] for one in _states(workload) if one["state"] == "Ready"
        }

    def evict(self, workload: Object, reason: str) -> Object:
        rejections = [one["message"] for one in _states(workload) if one["state"] == "Rejected"]
        evicted = condition("Evicted", "True", _REJECTED if rejections else reason)
        evicted["message"] = ", ".join(rejections) or reason
        reset = [_pending(one["name"]) for one in _states(workload)]
        return self._set(workload, evicted, admissionChecks=reset)

    def free_quota(self, workload: Object) -> None:
        """After a rejection it leaves a reason that Kueue itself never takes back."""
        super().free_quota(workload)
        if (evicted := holds(workload, "Evicted"))["reason"] == _REJECTED:
            meta = workload["metadata"]
            freed = self.seen.named("Workload", meta["name"], meta["namespace"])
            self._set(freed, evicted | {"type": "Requeued", "status": "False"})

    def _set(self, workload: Object, new: Object, **fields: object) -> Object:
        status = workload.get("status", {})
        others = [one for one in status.get("conditions", ()) if one["type"] != new["type"]]
        return self.update(
            "Workload", workload, "/status", status=status | fields | {"conditions": [*others, new]}
        )

    def started(self, kind: str, job: Object, workload: Object) -> Object:
        spec = super().started(kind, job, workload)
        if kind == "Job":
            spec["template"] = spec["template"] | {"spec": self.flavored(spec["template"]["spec"], workload)}
        return spec

    def flavored(self, pod_spec: Object, workload: Object) -> Object:
        [name] = {*workload["status"]["admission"]["podSetAssignments"][0]["flavors"].values()}
        flavor, own = self.seen.named("ResourceFlavor", name).get("spec", {}), pod_spec.get("tolerations", [])
        return pod_spec | {
            "nodeSelector": pod_spec.get("nodeSelector", {}) | flavor.get("nodeLabels", {}),
            "tolerations": own + [one for one in flavor.get("tolerations", ()) if one not in own],
        }

    def _wanted(self, workload: Object) -> list[str]:
        queue = self.seen.named("ClusterQueue", self._queue_of(workload)) or {"spec": {}}
        rules = (queue["spec"].get("admissionChecksStrategy") or {}).get("admissionChecks", ())
        return sorted(rule["name"] for rule in rules)

    def _check(self, workload: Object) -> None:
        """In Kueue's order, by which a back-off is slept through before the eviction that should start it."""
        states, now, wanted = _states(workload), time.time(), self._wanted(workload)
        said = {one["state"] for one in states}
        delays = (
            _seconds(one["lastTransitionTime"]) + one["requeueAfterSeconds"]
            for one in states
            if one["state"] == "Retry" and "requeueAfterSeconds" in one
        )
        if (until := max(delays, default=0)) > max(now, _requeue_at(workload)):
            at = datetime.fromtimestamp(until, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            self.report("Workload", workload, requeueState={"requeueAt": at})
        elif _requeue_at(workload) > now:
            return
        elif _requeue_at(workload) and not holds(workload, "QuotaReserved"):
            self.report("Workload", workload, requeueState={})
        elif wanted != [one["name"] for one in states]:
            known = {one["name"]: one for one in states}
            synced = [known.get(name) or _pending(name) for name in wanted]
            self.report("Workload", workload, admissionChecks=synced or None)
        elif not holds(workload, "QuotaReserved") or holds(workload, "Evicted"):
            return
        elif "Rejected" in said:
            self.update("Workload", workload, spec=workload["spec"] | {"active": False})
        elif "Retry" in said:
            self.evict(workload, "AdmissionCheck")
        elif self.is_ready(workload):
            self.report("Workload", workload, ("Admitted", True, "Admitted"))


def _states(workload: Object) -> list[Object]:
    return workload.get("status", {}).get("admissionChecks", [])


def _pending(name: str) -> Object:
    return {"name": name, "state": "Pending", "message": "", "lastTransitionTime": timestamp()}


def _seconds(stamp: str | None) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0


def _requeue_at(workload: Object) -> float:
    return _seconds(workload.get("status", {}).get("requeueState", {}).get("requeueAt"))
