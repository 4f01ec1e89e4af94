"""What the owners write. Without Rackward they leave out its label and its gate."""

from collections.abc import Mapping
from typing import Any

from everyday.kubernetes.acts import SLICE
from support import dra_objects, kube_builtins, kueue_tas, ray_and_kubeflow, workloads
from support.controllers import queued
from support.kube_api import Object
from support.kube_kinds import JOBSET, LWS, make
from support.kube_objects import CLIQUE, indexed_job, pod_template

WORK = "example.org/work"  # on every pod: the seed's name for its workload
AIDE = "example.org/aide"  # on a pod with no GPUs, which is no rank: Ray's head, or a RayJob's submitter
PICKED = "example.org/picked"  # the node label that a picky job asks for
CLAIMS = {1: "one-gpu", 4: "four-gpus"}  # the ResourceClaimTemplates
PRIORITIES = {"": 0, "low": 10, "high": 100, "urgent": 1000}
KINDS = {
    "job": "Job",
    "jobset": "JobSet",
    "lws": "LeaderWorkerSet",
    "pod": "Pod",
    "sts": "StatefulSet",
    "deployment": "Deployment",
    "raycluster": "RayCluster",
    "rayjob": "RayJob",
    "trainjob": "TrainJob",
    "pytorchjob": "PyTorchJob",
}
_STURDY = {
    "backoffLimit": 6,
    "podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]},
}
_RESTARTS = {"failurePolicy": {"maxRestarts": 50}}

Asked = Mapping[str, Any]


def manifests(kind: str, name: str, asked: Asked, managed: bool) -> list[Object]:
    """The workload is the last."""
    priority, size, queue = asked.get("priority", ""), asked.get("size", 1), asked.get("queue")
    pod_spec = {"priorityClassName": priority} if priority and not queue else {}
    pod_spec |= {"nodeSelector": {PICKED: "true"}} if asked.get("picky") else {}
    pod_spec |= dra_objects.claiming(CLAIMS[asked.get("gpus", 4)])["pod_spec"] if asked.get("claims") else {}
    pod = {"managed": managed, "restart_safe": asked.get("safe", False), "labels": {WORK: name}}
    pod |= {"pod_spec": pod_spec, "slice": size if asked.get("oversliced") else min(size, SLICE)}
    pod |= {"slice": None} if asked.get("exclusive") else {}
    *first, thing = _BUILDERS[kind](name, asked, pod)
    return [*first, queued(thing, queue, priority) if queue else thing]


def budget(name: str) -> Object:
    """Lets none of the workload's pods be evicted."""
    spec = {"minAvailable": 99, "selector": {"matchLabels": {WORK: name}}}
    return make("PodDisruptionBudget", name, spec=spec)


def _pod(name: str, asked: Asked, pod: Object) -> list[Object]:
    template = pod_template(managed=False, gpus=asked["gpus"], labels=pod["labels"], pod_spec=pod["pod_spec"])
    return [workloads.pod(name, template)]


def _job(name: str, asked: Asked, pod: Object) -> list[Object]:
    if asked.get("queue") == kueue_tas.QUEUE:
        tolerant = {"pod_spec": {"tolerations": list(kueue_tas.own_taint(name))}}
        return [kueue_tas.tas_job(name, asked["size"], spec=_STURDY, **pod | tolerant)]
    return [indexed_job(name, asked["size"], spec={} if asked.get("fragile") else _STURDY, **pod)]


def _jobset(name: str, asked: Asked, pod: Object) -> list[Object]:
    roles = {"w": (2, asked["size"] // 2, pod_template(**pod))}
    if asked.get("roles"):
        sizes = {"prefill": SLICE, "decode": asked["size"] - SLICE}
        roles = {role: (1, size, pod_template(**pod | {"slice": size})) for role, size in sizes.items()}
    thing = workloads.jobset(name, roles)
    thing["spec"] |= _RESTARTS
    return [_apart(thing, asked, f"alpha.{JOBSET}")]


def _leader_worker_set(name: str, asked: Asked, pod: Object) -> list[Object]:
    thing = workloads.leader_worker_set(name, asked["groups"], asked["size"], pod_template(**pod))
    if asked.get("whole"):
        thing["spec"]["leaderWorkerTemplate"]["restartPolicy"] = "RecreateGroupOnPodRestart"
    return [_apart(thing, asked, LWS)]


def _apart(thing: Object, asked: Asked, prefix: str) -> Object:
    if asked.get("exclusive"):
        thing["metadata"]["annotations"] = {f"{prefix}exclusive-topology": CLIQUE}
    return thing


def _stateful_set(name: str, asked: Asked, pod: Object) -> list[Object]:
    policy = "OrderedReady" if asked.get("ordered") else "Parallel"
    return [kube_builtins.stateful_set(name, asked["size"], policy, **pod)]


def _deployment(name: str, asked: Asked, pod: Object) -> list[Object]:
    """Its pods are a gang by label, and have no ranks of their own."""
    marks = kube_builtins.in_gang(name, asked["size"], **pod)
    marks["labels"] |= pod["labels"]
    return [kube_builtins.replica_set(name, asked["size"], **marks) | {"kind": "Deployment"}]


def _aide(pod: Object) -> Object:
    return pod_template(managed=pod["managed"], gpus=0, labels=pod["labels"] | {AIDE: "true"})


def _ray_spec(asked: Asked, pod: Object) -> Object:
    workers = ray_and_kubeflow.worker_group("gpu", asked["groups"], asked["size"], **pod)
    return ray_and_kubeflow.ray_spec(workers, headGroupSpec={"template": _aide(pod)})


def _ray_cluster(name: str, asked: Asked, pod: Object) -> list[Object]:
    return [make("RayCluster", name, spec=_ray_spec(asked, pod))]


def _ray_job(name: str, asked: Asked, pod: Object) -> list[Object]:
    spec = {"rayClusterSpec": _ray_spec(asked, pod), "shutdownAfterJobFinishes": True}
    spec |= {"submitterPodTemplate": _aide(pod), "submitterConfig": {"backoffLimit": 6}}
    return [make("RayJob", name, spec=spec)]


def _train_job(name: str, asked: Asked, pod: Object) -> list[Object]:
    runtime = ray_and_kubeflow.training_runtime(name, pod_template(**pod))
    jobset = runtime["spec"]["template"]["spec"]
    jobset |= _RESTARTS
    jobset["replicatedJobs"][0]["template"]["spec"]["backoffLimit"] = 0
    return [runtime, ray_and_kubeflow.train_job(name, name, asked["size"])]


def _pytorch_job(name: str, asked: Asked, pod: Object) -> list[Object]:
    if asked.get("elastic"):
        return [ray_and_kubeflow.elastic_job(name, asked["size"], 1, **pod)]
    return [workloads.pytorch_job(name, asked["size"] - 1, pod_template(**pod))]


_BUILDERS = {
    "Pod": _pod,
    "Job": _job,
    "JobSet": _jobset,
    "LeaderWorkerSet": _leader_worker_set,
    "StatefulSet": _stateful_set,
    "Deployment": _deployment,
    "RayCluster": _ray_cluster,
    "RayJob": _ray_job,
    "TrainJob": _train_job,
    "PyTorchJob": _pytorch_job,
}
