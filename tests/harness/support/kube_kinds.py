"""Where the objects of Kubernetes and its add-ons are, and the marks that they carry."""

from support.kube_api import Object

KUEUE = "kueue.x-k8s.io/"
JOBSET = "jobset.sigs.k8s.io/"
LWS = "leaderworkerset.sigs.k8s.io/"
RAY = "ray.io/"
KUBEFLOW = "training.kubeflow.org/"
_KUEUES_OWN = ("ClusterQueue", "ResourceFlavor", "WorkloadPriorityClass", "AdmissionCheck", "Topology")
CLUSTER_WIDE = ("Node", "PriorityClass", *_KUEUES_OWN)
CUSTOM = {
    "kueue": ("Workload", "LocalQueue", *_KUEUES_OWN),
    "jobset": ("JobSet",),
    "lws": ("LeaderWorkerSet",),
    "kuberay": ("RayService", "RayJob", "RayCluster"),
    "trainer": ("TrainJob", "TrainingRuntime"),
    "training-operator": ("PyTorchJob", "MPIJob"),
}
VERSIONS = {
    "Pod": "v1",
    "Node": "v1",
    "Event": "v1",
    "Job": "batch/v1",
    "StatefulSet": "apps/v1",
    "Deployment": "apps/v1",
    "PodDisruptionBudget": "policy/v1",
    "PriorityClass": "scheduling.k8s.io/v1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "PyTorchJob": "kubeflow.org/v1",
    "MPIJob": "kubeflow.org/v2beta1",
    **dict.fromkeys(CUSTOM["kuberay"], "ray.io/v1"),
    **dict.fromkeys(CUSTOM["trainer"], "trainer.kubeflow.org/v1alpha1"),
    **dict.fromkeys(CUSTOM["kueue"], "kueue.x-k8s.io/v1beta2"),
}


def plural(kind: str) -> str:
    if kind.endswith("y"):
        return f"{kind.lower()[:-1]}ies"
    return kind.lower() + ("es" if kind.endswith("s") else "s")


def url(kind: str, name: str = "", namespace: str = "default") -> str:
    """With an empty namespace, that of all namespaces."""
    root = "/api/v1" if VERSIONS[kind] == "v1" else f"/apis/{VERSIONS[kind]}"
    scope = namespace and kind not in CLUSTER_WIDE and f"namespaces/{namespace}"
    return "/".join(filter(None, (root, scope, plural(kind), name)))


def url_of(kind: str, thing: Object) -> str:
    return url(kind, thing["metadata"]["name"], thing["metadata"].get("namespace", "default"))


def make(kind: str, name: str, **fields: object) -> Object:
    return {"apiVersion": VERSIONS[kind], "kind": kind, "metadata": {"name": name}, **fields}


def labels(thing: Object) -> dict[str, str]:
    return thing.get("metadata", {}).get("labels") or {}


def holds(thing: Object, kind: str) -> Object | None:
    """The condition of this type, if it is true."""
    conditions = thing.get("status", {}).get("conditions") or ()
    return next((one for one in conditions if one["type"] == kind and one["status"] == "True"), None)


def is_going(thing: Object) -> bool:
    return "deletionTimestamp" in thing["metadata"]
