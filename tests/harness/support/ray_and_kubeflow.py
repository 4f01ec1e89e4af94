"""Ray's and Kubeflow's objects as their users write them."""

from typing import Any

from support.kube_api import Object
from support.kube_kinds import make
from support.kube_objects import pod_template
from support.stand_ins.kubeflow import STEP


def worker_group(name: str, replicas: int, hosts: int = 1, **pod: Any) -> Object:
    """The keywords are those of `pod_template`."""
    return {"groupName": name, "replicas": replicas, "numOfHosts": hosts, "template": pod_template(**pod)}


def ray_spec(*groups: Object, head_gpus: int = 0, **more: object) -> Object:
    """The head has the gate too, as where one template is copied for all."""
    return {
        "headGroupSpec": {"template": pod_template(gpus=head_gpus)},
        "workerGroupSpecs": list(groups),
    } | more


def elastic_job(name: str, workers: int, least: int, **pod: Any) -> Object:
    roles = {"Worker": {"replicas": workers, "template": pod_template(**pod)}}
    spec = {"elasticPolicy": {"minReplicas": least, "maxReplicas": 64}, "pytorchReplicaSpecs": roles}
    return make("PyTorchJob", name, spec=spec)


def training_runtime(name: str, template: Object, initializer: Object | None = None) -> Object:
    def role(title: str, step: str, pods: Object) -> Object:
        return {"name": title, "template": {"metadata": {"labels": {STEP: step}}, "spec": {"template": pods}}}

    roles = [role("node", "trainer", template)]
    if initializer:
        roles[0]["dependsOn"] = [{"name": "dataset-initializer", "status": "Complete"}]
        roles.insert(0, role("dataset-initializer", "dataset-initializer", initializer))
    spec = {"mlPolicy": {"numNodes": 1}, "template": {"spec": {"replicatedJobs": roles}}}
    return make("TrainingRuntime", name, spec=spec)


def train_job(name: str, runtime: str, nodes: int, **more: object) -> Object:
    spec = {"runtimeRef": {"kind": "TrainingRuntime", "name": runtime}, "trainer": {"numNodes": nodes}}
    return make("TrainJob", name, spec=spec | more)
