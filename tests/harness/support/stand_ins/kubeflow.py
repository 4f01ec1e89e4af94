"""Kubeflow's trainer 2.3 for TrainJobs, its training operator 1.9.4 for PyTorchJobs, and MPI operator 0.8."""

import copy
from typing import ClassVar

from support.kube_api import Object
from support.kube_kinds import KUBEFLOW, holds, is_going, labels, url_of
from support.kube_objects import is_running
from support.stand_ins.controller import Controller, marked, tried_again

STEP = "trainer.kubeflow.org/trainjob-ancestor-step"


class Trainer(Controller):
    """A TrainJob's own annotations do not reach its JobSet. Of a runtime patch, only the metadata counts."""

    follows = ("TrainJob", "TrainingRuntime", "JobSet")
    admits: ClassVar = {}

    def reconcile(self) -> None:
        for job in self.seen["TrainJob"]:
            if not (is_going(job) or holds(job, "Complete") or holds(job, "Failed")):
                with tried_again():
                    self._keep(job)

    def _keep(self, job: Object) -> None:
        suspend = bool(job["spec"].get("suspend"))
        for jobset in self.seen.owned("JobSet", job):
            if bool(jobset["spec"].get("suspend")) != suspend:
                self.update("JobSet", jobset, spec=jobset["spec"] | {"suspend": suspend})
            ends = {"Completed": "Complete", "Failed": "Failed"}
            self.report(
                "TrainJob", job, *((own, True, end) for end, own in ends.items() if holds(jobset, end))
            )
            return
        name, namespace = job["spec"]["runtimeRef"]["name"], job["metadata"]["namespace"]
        if runtime := self.seen.named("TrainingRuntime", name, namespace):
            jobset = copy.deepcopy(runtime["spec"]["template"])
            for patch in job["spec"].get("runtimePatches", ()):
                more = patch["trainingRuntimeSpec"]["template"]
                jobset = marked(jobset, labels(more), more["metadata"].get("annotations", {}))
            nodes = job["spec"].get("trainer", {}).get("numNodes", runtime["spec"]["mlPolicy"]["numNodes"])
            for role in jobset["spec"]["replicatedJobs"]:
                if labels(role["template"]).get(STEP) == "trainer":
                    role["template"]["spec"] |= {"parallelism": nodes, "completions": nodes}
            spec, meta = jobset["spec"] | {"suspend": suspend}, jobset.get("metadata", {})
            self.create("JobSet", job["metadata"]["name"], ("TrainJob", job), spec, **meta)


class TrainingOperator(Controller):
    """Both operators name a pod after its index, so a replacement comes only once the old pod has gone."""

    follows = ("PyTorchJob", "MPIJob", "Pod", "Job")
    admits: ClassVar = {}

    def reconcile(self) -> None:
        for kind, keep in (("PyTorchJob", self._keep_pytorch), ("MPIJob", self._keep_mpi)):
            for job in self.seen[kind]:
                if not (is_going(job) or holds(job, "Succeeded") or holds(job, "Failed")):
                    with tried_again():
                        keep(job)

    def _keep_pytorch(self, job: Object) -> None:
        roles, pods = job["spec"]["pytorchReplicaSpecs"], self.seen.owned("Pod", job)
        for title, role in roles.items():
            name, policy = title.lower(), role.get("restartPolicy", "OnFailure")
            own = [pod for pod in pods if labels(pod)[f"{KUBEFLOW}replica-type"] == name]
            phases = [pod["status"]["phase"] for pod in own]
            # A running pod that is being deleted counts as failed.
            lost = "Failed" in phases or phases.count("Running") > sum(map(is_running, own))
            enough = 1 if "elasticPolicy" in job["spec"] else role["replicas"]
            if lost and policy == "Never" and not _is_suspended(job):
                self.report("PyTorchJob", job, ("Failed", True, "PyTorchJobFailed"))
                return
            if (title == "Master" or "Master" not in roles) and phases.count("Succeeded") >= enough:
                self.report("PyTorchJob", job, ("Succeeded", True, "PyTorchJobSucceeded"))
                return
            self._remove([pod for pod in own if pod["status"]["phase"] == "Failed"])
            marks = {f"{KUBEFLOW}replica-type": name, f"{KUBEFLOW}operator-name": "pytorchjob-controller"}
            self._scale(("PyTorchJob", job), name, role | {"restartPolicy": policy}, own, marks)

    def _keep_mpi(self, job: Object) -> None:
        """Its launcher is a Job that is not Indexed, and the MPIJob ends as that does."""
        roles, name = job["spec"]["mpiReplicaSpecs"], job["metadata"]["name"]
        marks = {f"{KUBEFLOW}operator-name": "mpi-operator", f"{KUBEFLOW}job-name": name}
        workers, pods = {"restartPolicy": "Never"} | roles["Worker"], self.seen.owned("Pod", job)
        self._scale(("MPIJob", job), "worker", workers, pods, marks | {f"{KUBEFLOW}job-role": "worker"})
        for launcher in self.seen.owned("Job", job):
            ends = {"Complete": "Succeeded", "Failed": "Failed"}
            self.report(
                "MPIJob", job, *((own, True, end) for end, own in ends.items() if holds(launcher, end))
            )
            return
        template = marked(roles["Launcher"]["template"], marks | {f"{KUBEFLOW}job-role": "launcher"}, {})
        spec = {"podReplacementPolicy": "Failed", "template": template}
        self.create("Job", f"{name}-launcher", ("MPIJob", job), spec, labels={"app": name})

    def _scale(
        self, owner: tuple[str, Object], name: str, role: Object, pods: list[Object], marks: Object
    ) -> None:
        job, size = owner[1]["metadata"]["name"], 0 if _is_suspended(owner[1]) else role["replicas"]
        present = {int(labels(pod)[f"{KUBEFLOW}replica-index"]): pod for pod in pods}
        self._remove([pod for index, pod in present.items() if index >= size])
        for index in sorted(set(range(size)) - present.keys()):
            own = marks | {f"{KUBEFLOW}job-name": job, f"{KUBEFLOW}replica-index": str(index)}
            pod = marked(role["template"], own, {})
            spec = pod["spec"] | {"restartPolicy": role["restartPolicy"]}
            self.create("Pod", f"{job}-{name}-{index}", owner, spec, **pod["metadata"])

    def _remove(self, pods: list[Object]) -> None:
        for pod in pods:
            if not is_going(pod):
                self.api.delete(url_of("Pod", pod), preconditions={"uid": pod["metadata"]["uid"]})


def _is_suspended(job: Object) -> bool:
    return bool(job["spec"].get("runPolicy", {}).get("suspend"))
