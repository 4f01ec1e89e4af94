"""Kubernetes' own workloads other than an Indexed Job, as a user would write them."""

from typing import Any

from support.kube_api import Object
from support.kube_objects import indexed_job, pod_template


def stateful_set(name: str, replicas: int, policy: str = "OrderedReady", **pod: Any) -> Object:
    """The keywords are those of `pod_template`."""
    made = replica_set(name, replicas, **pod) | {"kind": "StatefulSet"}
    made["spec"] |= {"serviceName": name, "podManagementPolicy": policy}
    return made


def replica_set(name: str, replicas: int, **pod: Any) -> Object:
    """What a Deployment makes its pods with."""
    template = pod_template(**pod)
    template["metadata"]["labels"]["app"] = name
    template["spec"]["restartPolicy"] = "Always"
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": name}, "spec": spec}


def plain_job(name: str, size: int, **pod: Any) -> Object:
    return indexed_job(name, size, spec={"completionMode": "NonIndexed", "backoffLimit": 6}, **pod)


def in_gang(gang: str, size: int | str | None, **pod: Any) -> dict[str, Any]:
    """The keywords of `pod_template` for a pod of a gang by label."""
    notes = {} if size is None else {"rackward.dev/nodes": str(size)}
    return pod | {"labels": {"rackward.dev/gang": gang}, "annotations": notes | pod.get("annotations", {})}
