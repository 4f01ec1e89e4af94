"""The jobs of Kubeflow's training operator and MPI operator. Each replica type is a role."""

from typing import Any

import msgspec
from msgspec import field

from rackward.adapters.kubernetes.api.objects import Kind, Meta, Part, Pod
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint, Role, WorkloadKind, number_on

KUBEFLOW = "training.kubeflow.org/"
REPLICA_TYPE = f"{KUBEFLOW}replica-type"
_FIRST_ROLES = ("launcher", "chief", "master")  # Kubeflow gives these the first ranks
_RESTARTS = ("OnFailure", "Always", "ExitCode")
# For each kind, its default, and those under which it outlives the deletion of a pod.
_RESTART_POLICIES: dict[str, tuple[str, tuple[str, ...]]] = {
    "PyTorchJob": ("OnFailure", _RESTARTS),
    "PaddleJob": ("OnFailure", _RESTARTS),
    "JAXJob": ("Never", _RESTARTS),
    "XGBoostJob": ("Never", ("ExitCode",)),
    "MPIJob": ("Never", ("ExitCode",)),
    "TFJob": ("Never", ()),
}


class _Replicas(Part, frozen=True, kw_only=True):
    replicas: int = 1
    restart_policy: str = ""
    template: Pod = field(default_factory=Pod)


class KubeflowJob(WorkloadKind, frozen=True):
    selector = (f"{KUBEFLOW}job-name",)
    role_label = REPLICA_TYPE

    def read(self, meta: Meta, spec: dict[str, Any]) -> Blueprint:
        roles = [Role(name.lower(), part.replicas, part.template) for name, part in _replicas(spec).items()]
        roles.sort(key=lambda role: (role.name not in _FIRST_ROLES, role.name))
        suspended = msgspec.convert(spec.get("runPolicy", {}), dict[str, Any]).get("suspend") is True
        staged = spec.get("launcherCreationPolicy") == "WaitForWorkersReady"
        return Blueprint(
            self, meta, tuple(roles), suspended=suspended, staged=staged, fragile=_fragility(self, spec)
        )

    def locate(self, pod: Pod, roles: dict[str, Role]) -> tuple[str, int]:
        labels, index = pod.metadata.labels, number_on(pod, f"{KUBEFLOW}replica-index") or 0
        name = labels.get(REPLICA_TYPE) or labels.get(f"{KUBEFLOW}job-role", "")
        if self.name == "MPIJob":  # with runLauncherAsWorker, the label is one above the name
            suffix = pod.metadata.name.rpartition("-worker-")[2]
            index = int(suffix) if suffix.isdigit() else 0
        return name.lower(), index


KUBEFLOW_JOBS = (
    *(KubeflowJob(name, "kubeflow.org/v1") for name in _RESTART_POLICIES),
    KubeflowJob("MPIJob", "kubeflow.org/v2beta1"),
)


def _replicas(spec: dict[str, Any]) -> dict[str, _Replicas]:
    listed: Any = next((value for key, value in spec.items() if key.endswith("ReplicaSpecs")), {})
    return msgspec.convert(listed, dict[str, _Replicas])


def _fragility(kind: Kind, spec: dict[str, Any]) -> str:
    """The training operator, as of 1.9.4, counts a running pod that is being deleted as failed."""
    if spec.get("runPolicy", {}).get("backoffLimit") == 0:
        return f"this {kind.name}'s backoffLimit is 0, so it would fail for good"
    if kind.api_version != "kubeflow.org/v1":
        return ""  # the MPI operator creates a worker again, and its launcher tries again
    default, survivable = _RESTART_POLICIES[kind.name]
    if not survivable:
        return f"Kubeflow fails a {kind.name} for good when one of its pods is deleted"
    for role, part in _replicas(spec).items():
        if (policy := part.restart_policy or default) not in survivable:
            return (
                f"the restartPolicy of its {role} is {policy}, so Kubeflow would fail it for good when a pod "
                f"is deleted; set it to {survivable[0]}"
            )
    return ""
