"""The jobs of Kubeflow's training operator and MPI operator. Each replica type is a role."""

from typing import Any

import msgspec
from msgspec import field

from rackward.adapters.kubernetes.api.objects import Kind, Meta, Part, Pod
from rackward.adapters.kubernetes.observe.workloads.blueprint import (
    Blueprint,
    Role,
    WorkloadKind,
    number_on,
)
from rackward.events.jobs import MAX_SECONDS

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
    replicas: int | None = None
    restart_policy: str = ""
    template: Pod = field(default_factory=Pod)


class _RunPolicy(Part, frozen=True, kw_only=True):
    suspend: bool | None = None
    backoff_limit: int | None = None
    active_deadline_seconds: int | None = None


class _ElasticPolicy(Part, frozen=True, kw_only=True):
    min_replicas: int | None = None


class _JobSpec(Part, frozen=True, kw_only=True):
    run_policy: _RunPolicy = field(default_factory=_RunPolicy)
    elastic_policy: _ElasticPolicy | None = None
    launcher_creation_policy: str = ""
    enable_dynamic_worker: bool = False


class KubeflowJob(WorkloadKind, frozen=True):
    selector = (f"{KUBEFLOW}job-name",)
    role_label = REPLICA_TYPE

    def read(self, meta: Meta, spec: dict[str, Any]) -> Blueprint:
        job, parts, roles = msgspec.convert(spec, _JobSpec), _replicas(spec), []
        for title, part in parts.items():
            default = int((self.name, title) != ("MPIJob", "Worker"))
            roles.append(
                Role(title.lower(), default if part.replicas is None else part.replicas, part.template)
            )
        roles.sort(key=lambda role: (role.name not in _FIRST_ROLES, role.name))
        deadline = job.run_policy.active_deadline_seconds
        fewest = (job.elastic_policy.min_replicas or 0) if job.elastic_policy else 0
        return Blueprint(
            self,
            meta,
            tuple(roles),
            suspended=bool(job.run_policy.suspend),
            staged=job.launcher_creation_policy == "WaitForWorkersReady",
            time_limit=None if deadline is None else max(min(deadline, MAX_SECONDS), 0),
            fragile=_fragility(self, job, parts),
            rigid=_rigidity(self, job, parts, fewest),
            fewest=fewest,
        )

    def locate(self, pod: Pod, roles: dict[str, Role]) -> tuple[str, int]:
        labels, index = pod.metadata.labels, number_on(pod, f"{KUBEFLOW}replica-index") or 0
        name = labels.get(REPLICA_TYPE) or labels.get(f"{KUBEFLOW}job-role", "")
        if self.name == "MPIJob":  # with runLauncherAsWorker, the label is one above the name
            suffix = pod.metadata.name.rpartition("-worker-")[2]
            index = int(suffix) if suffix.isdecimal() else 0
        return name.lower(), index


KUBEFLOW_JOBS = (
    *(KubeflowJob(name, "kubeflow.org/v1") for name in _RESTART_POLICIES),
    KubeflowJob("MPIJob", "kubeflow.org/v2beta1"),
)


def _replicas(spec: dict[str, Any]) -> dict[str, _Replicas]:
    listed: Any = next((value for key, value in spec.items() if key.endswith("ReplicaSpecs")), {})
    return msgspec.convert(listed, dict[str, _Replicas])


def _rigidity(kind: Kind, job: _JobSpec, roles: dict[str, _Replicas], fewest: int) -> str:
    """With `minReplicas`, the operator gives torchrun a range of sizes, and else the whole size."""
    if kind.name != "PyTorchJob" or not fewest or list(roles) != ["Worker"]:
        return "it is no PyTorchJob with only workers and an elasticPolicy.minReplicas"
    return "" if job.run_policy.backoff_limit is None else "a resize might count against its backoffLimit"


def _fragility(kind: Kind, job: _JobSpec, roles: dict[str, _Replicas]) -> str:
    """The training operator, as of 1.9.4, counts a running pod that is being deleted as failed."""
    if job.run_policy.backoff_limit == 0:
        return f"this {kind.name}'s backoffLimit is 0, so it would fail for good"
    if kind.api_version != "kubeflow.org/v1":
        return ""  # the MPI operator creates a worker again, and its launcher tries again
    default, survivable = _RESTART_POLICIES[kind.name]
    if job.enable_dynamic_worker and list(roles) == ["Worker"]:
        return ""  # a TFJob then goes on without a worker
    if not survivable:
        return f"Kubeflow fails a {kind.name} for good when one of its pods is deleted"
    for role, part in roles.items():
        if (policy := part.restart_policy or default) not in survivable:
            return (
                f"the restartPolicy of its {role} is {policy}, so Kubeflow would fail it for good when a pod "
                f"is deleted; set it to {survivable[0]}"
            )
    return ""
