"""JobSet: its Jobs, suspension, restarts, and exclusive placement. Its only order is `dependsOn`."""

from collections.abc import Iterator
from hashlib import sha1
from typing import ClassVar

from support.kube_api import Object
from support.kube_kinds import JOBSET, holds, is_going, labels
from support.kube_objects import index_of
from support.stand_ins.controller import Controller, DeniedError, keep_apart, marked, tried_again

ATTEMPT, ROLE = f"{JOBSET}restart-attempt", f"{JOBSET}replicatedjob-name"
KEY, PRIORITY, EXCLUSIVE = f"{JOBSET}job-key", f"{JOBSET}priority", f"alpha.{JOBSET}exclusive-topology"


class JobSets(Controller):
    follows = ("JobSet", "Job", "Pod", "Node")
    admits: ClassVar = {"JobSet": "", "Pod": KEY}

    def admit(self, kind: str, thing: Object) -> None:
        if kind == "Pod":
            self._admit_pod(thing)
            return
        for role in thing["spec"]["replicatedJobs"]:
            role.setdefault("replicas", 1)
            role["template"]["spec"].setdefault("completionMode", "Indexed")
            role["template"]["spec"]["template"]["spec"].setdefault("restartPolicy", "OnFailure")

    def _admit_pod(self, pod: Object) -> None:
        """Under exclusive placement, a Job's first pod takes a domain, and only then may the others exist."""
        meta = pod["metadata"]
        priority = meta["labels"][PRIORITY] = str(pod["spec"]["priority"])
        if not (topology := meta["annotations"].get(EXCLUSIVE)):
            return
        if index_of(pod) == 0:
            equals = {"key": PRIORITY, "operator": "In", "values": [priority]}
            keep_apart(pod, topology, KEY, equals, namespaceSelector={})
            return
        own = (one for one in self.seen["Pod"] if labels(one).get(KEY) == labels(pod)[KEY])
        leaders = [one for one in own if index_of(one) == 0 and not is_going(one)]
        if [one["metadata"].get("ownerReferences") for one in leaders] != [meta["ownerReferences"]]:
            raise DeniedError("expected 1 leader pod")
        if not (node := self.seen.named("Node", leaders[0]["spec"].get("nodeName", ""))):
            raise DeniedError("leader pod not yet scheduled")
        pod["spec"].setdefault("nodeSelector", {})[topology] = labels(node)[topology]

    def reconcile(self) -> None:
        for jobset in self.seen["JobSet"]:
            if not is_going(jobset):
                with tried_again():
                    self._keep(jobset)

    def _keep(self, jobset: Object) -> None:
        status, jobs = jobset.get("status", {}), self.seen.owned("Job", jobset)
        current = [job for job in jobs if int(labels(job)[ATTEMPT]) == status.get("restarts", 0)]
        active = [job for job in current if not (holds(job, "Failed") or holds(job, "Complete"))]
        ended = "terminalState" in status
        for job in active if ended else (job for job in jobs if job not in current):
            if not is_going(job):
                self.delete("Job", job)
        wanted = dict(_jobs(jobset))
        if ended:
            return
        if failed := [job for job in current if holds(job, "Failed")]:
            self._fail_or_restart(jobset, failed)
            return
        if len(current) == len(wanted) and not active:
            self.report("JobSet", jobset, ("Completed", True, "AllJobsCompleted"), terminalState="Completed")
            return
        suspend = bool(jobset["spec"].get("suspend"))
        for name in sorted(wanted.keys() - {job["metadata"]["name"] for job in jobs}):
            if _may_start(jobset, labels(wanted[name])[ROLE], current):
                spec = wanted[name]["spec"] | {"suspend": suspend}
                self.create("Job", name, ("JobSet", jobset), spec, **wanted[name]["metadata"])
        for job in active:
            if job["spec"]["suspend"] != suspend:
                self.update("Job", job, spec=job["spec"] | {"suspend": suspend})
        said = [("Suspended", suspend, "SuspendedJobs" if suspend else "ResumeJobs")]
        counts = [
            {
                "name": role["name"],
                "active": sum(
                    bool(job["status"].get("active")) for job in active if labels(job)[ROLE] == role["name"]
                ),
            }
            for role in jobset["spec"]["replicatedJobs"]
        ]
        said = said if suspend or holds(jobset, "Suspended") else []
        self.report("JobSet", jobset, *said, restarts=status.get("restarts", 0), replicatedJobsStatus=counts)

    def _fail_or_restart(self, jobset: Object, failed: list[Object]) -> None:
        policy, status = jobset["spec"].get("failurePolicy"), jobset.get("status", {})
        rules = (rule for rule in (policy or {}).get("rules", ()) if any(_applies(rule, j) for j in failed))
        action = next(rules, {"action": "RestartJobSet"})["action"]
        counted, counts = status.get("restartsCountTowardsMax", 0), action == "RestartJobSet"
        if policy is None or action == "FailJobSet":
            reason = "FailedJobs" if policy is None else "FailJobSetFailurePolicyAction"
            self.report("JobSet", jobset, ("Failed", True, reason), terminalState="Failed")
        elif counts and counted >= policy.get("maxRestarts", 0):
            self.report("JobSet", jobset, ("Failed", True, "ReachedMaxRestarts"), terminalState="Failed")
        else:
            restarts = status.get("restarts", 0) + 1
            self.report("JobSet", jobset, restarts=restarts, restartsCountTowardsMax=counted + counts)


def _may_start(jobset: Object, name: str, jobs: list[Object]) -> bool:
    def has_reached(job: Object, status: str) -> bool:
        ready = job["status"].get("ready", 0) >= job["spec"]["parallelism"]
        return bool(holds(job, "Complete")) or (status == "Ready" and ready)

    roles = {role["name"]: role for role in jobset["spec"]["replicatedJobs"]}
    return all(
        sum(labels(job)[ROLE] == need["name"] and has_reached(job, need["status"]) for job in jobs)
        == roles[need["name"]]["replicas"]
        for need in roles[name].get("dependsOn", ())
    )


def _applies(rule: Object, job: Object) -> bool:
    facts = {"onJobFailureReasons": holds(job, "Failed")["reason"], "targetReplicatedJobs": labels(job)[ROLE]}
    return all(not rule.get(key) or fact in rule[key] for key, fact in facts.items())


def _jobs(jobset: Object) -> Iterator[tuple[str, Object]]:
    meta = jobset["metadata"]
    jobs = [(role, index) for role in jobset["spec"]["replicatedJobs"] for index in range(role["replicas"])]
    for overall, (role, index) in enumerate(jobs):
        name = f"{meta['name']}-{role['name']}-{index}"
        facts = {
            "jobset-name": meta["name"],
            "jobset-uid": meta["uid"],
            "replicatedjob-name": role["name"],
            "replicatedjob-replicas": role["replicas"],
            "restart-attempt": jobset.get("status", {}).get("restarts", 0),
            "global-replicas": len(jobs),
            "job-index": index,
            "job-global-index": overall,
            "job-key": sha1(f"{meta['namespace']}/{name}".encode()).hexdigest(),
            "group-name": "default",
            "group-replicas": len(jobs),
            "job-group-index": overall,
        }
        marks = {JOBSET + key: str(value) for key, value in facts.items()}
        asked = meta.get("annotations", {}) | role["template"].get("metadata", {}).get("annotations", {})
        notes = marks | {key: value for key, value in asked.items() if key == EXCLUSIVE}
        job = marked(role["template"], marks, notes)
        yield name, job | {"spec": job["spec"] | {"template": marked(job["spec"]["template"], marks, notes)}}
