"""KubeRay 1.7: a RayCluster's pods, and the clusters of a RayJob and a RayService. Ray itself does not run.

A cluster with the label `UNINDEXED` is run as with the feature gate `RayMultiHostIndexing` off, which is the
default before 1.6. A RayJob ends as its submitter does. A RayService has no upgrades.
"""

import secrets
from itertools import count, islice
from typing import ClassVar

from support.kube_api import Object
from support.kube_kinds import RAY, holds, is_going, labels, url_of
from support.kube_objects import is_running, pod_template
from support.stand_ins.controller import Controller, marked, tried_again

UNINDEXED = "lab.rackward.dev/unindexed"
GROUP, HOST = f"{RAY}group", f"{RAY}replica-host-index"
REPLICA, NUMBER = f"{RAY}worker-group-replica-name", f"{RAY}worker-group-replica-index"


def _suffix() -> str:
    return secrets.token_hex(3)[:5]


def _is_over(pod: Object) -> bool:
    return pod["status"]["phase"] in ("Failed", "Succeeded")


def _wanted(group: Object) -> int:
    asked = min(group.get("replicas", 0), group.get("maxReplicas", 2**31 - 1))
    return 0 if group.get("suspend") else max(asked, group.get("minReplicas", 0))


class KubeRay(Controller):
    follows = ("RayCluster", "RayJob", "RayService", "Pod", "Job")
    admits: ClassVar = {}

    def reconcile(self) -> None:
        steps = {"RayService": self._serve_on, "RayJob": self._run, "RayCluster": self._keep}
        for kind, step in steps.items():
            for one in self.seen[kind]:
                if not is_going(one):
                    with tried_again():
                        step(one)

    def _add_cluster(self, kind: str, owner: Object, spec: Object) -> None:
        meta = owner["metadata"]
        origin = {f"{RAY}originated-from-cr-name": meta["name"], f"{RAY}originated-from-crd": kind}
        marks = {"labels": labels(owner) | origin, "annotations": meta.get("annotations", {})}
        self.create("RayCluster", f"{meta['name']}-{_suffix()}", (kind, owner), spec, **marks)

    def _serve_on(self, service: Object) -> None:
        if not self.seen.owned("RayCluster", service):
            self._add_cluster("RayService", service, service["spec"]["rayClusterConfig"])

    def _run(self, job: Object) -> None:
        spec, state = job["spec"], job.get("status", {}).get("jobDeploymentStatus")
        clusters, submitters = self.seen.owned("RayCluster", job), self.seen.owned("Job", job)
        if state in ("Complete", "Failed"):
            self._remove("RayCluster", clusters if spec.get("shutdownAfterJobFinishes") else [])
        elif spec.get("suspend"):
            self._remove("RayCluster", clusters)
            self._remove("Job", submitters)
            self.report("RayJob", job, jobDeploymentStatus="Suspended")
        elif not clusters:
            self._add_cluster("RayJob", job, spec["rayClusterSpec"])
            self.report("RayJob", job, jobDeploymentStatus="Initializing")
        elif submitters:
            ends = (end for end in ("Complete", "Failed") if holds(submitters[0], end))
            self.report("RayJob", job, jobDeploymentStatus=next(ends, "Running"))
        elif clusters[0].get("status", {}).get("state") == "ready":
            template = spec.get("submitterPodTemplate") or pod_template(managed=False, gpus=0)
            submitter = {"backoffLimit": spec.get("submitterConfig", {}).get("backoffLimit", 2)}
            self.create("Job", job["metadata"]["name"], ("RayJob", job), submitter | {"template": template})

    def _remove(self, kind: str, things: list[Object]) -> None:
        for one in things:
            if not is_going(one):
                self.api.delete(url_of(kind, one), propagationPolicy="Background")

    def _keep(self, cluster: Object) -> None:
        """As in KubeRay, a pod that is terminating still counts."""
        spec, pods = cluster["spec"], self.seen.owned("Pod", cluster)
        if spec.get("suspend"):
            self._remove("Pod", pods)
            return
        heads = [pod for pod in pods if labels(pod)[f"{RAY}node-type"] == "head"]
        self._remove("Pod", list(filter(_is_over, heads)))
        if not heads:
            self._add_pod(cluster, spec["headGroupSpec"] | {"groupName": "headgroup"}, "head", {})
        groups = spec.get("workerGroupSpecs", [])
        for group in groups:
            own = [pod for pod in pods if labels(pod)[GROUP] == group["groupName"]]
            if group.get("suspend"):
                self._remove("Pod", own)
            else:
                self._scale(cluster, group, own)
        size = 1 + sum(_wanted(group) * group.get("numOfHosts", 1) for group in groups)
        if len(pods) == size and all(map(is_running, pods)):
            self.report("RayCluster", cluster, state="ready")

    def _scale(self, cluster: Object, group: Object, pods: list[Object]) -> None:
        indexed, hosts = UNINDEXED not in labels(cluster), group.get("numOfHosts", 1)
        # What is created and deleted as one: a replica, or without the index a pod.
        size, wanted = (hosts, _wanted(group)) if indexed else (1, _wanted(group) * hosts)
        units: dict[str, list[Object]] = {}
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"]):
            units.setdefault(labels(pod).get(REPLICA, pod["metadata"]["name"]), []).append(pod)
        named = group.get("scaleStrategy", {}).get("workersToDelete", ())
        for unit in units.values():
            if len(unit) < size or any(_is_over(pod) or pod["metadata"]["name"] in named for pod in unit):
                self._remove("Pod", unit)
                return
        if not cluster["spec"].get("enableInTreeAutoscaling"):
            for unit in list(units.values())[: max(len(units) - wanted, 0)]:
                self._remove("Pod", unit)
        taken = {labels(pod).get(NUMBER) for pod in pods}
        for number in islice((str(n) for n in count() if str(n) not in taken), max(wanted - len(units), 0)):
            name = f"{group['groupName']}-{_suffix()}"
            for host in range(size):
                marks = {NUMBER: number} if indexed else {}
                marks |= {REPLICA: name, HOST: str(host)} if size > 1 else {}
                self._add_pod(cluster, group, "worker", marks)

    def _add_pod(self, cluster: Object, group: Object, role: str, marks: Object) -> None:
        name = cluster["metadata"]["name"]
        marks = marks | {f"{RAY}cluster": name, f"{RAY}node-type": role, GROUP: group["groupName"]}
        pod = marked(group["template"], marks | {f"{RAY}is-ray-node": "yes"}, {})
        stem = f"{name}-head" if role == "head" else f"{name}-{group['groupName']}-worker"
        self.create("Pod", f"{stem}-{_suffix()}", ("RayCluster", cluster), pod["spec"], **pod["metadata"])
