"""A JobSet, also one that a Kubeflow TrainJob owns. Each replicated Job is a role."""

from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Meta, Object, Part, Pod
from rackward.adapters.kubernetes.observe.workloads.blueprint import (
    Blueprint,
    Domain,
    Role,
    Tie,
    WorkloadKind,
    Wrapper,
    number_on,
)
from rackward.adapters.kubernetes.observe.workloads.job import COMPLETION_INDEX, BatchJobSpec
from rackward.events.jobs import Kin

JOBSET = "jobset.sigs.k8s.io/"
_EXCLUSIVE = f"alpha.{JOBSET}exclusive-topology"
_BY_SELECTOR = f"alpha.{JOBSET}node-selector"  # each Job selects nodes that were labelled for it beforehand
_JOB_LABEL = f"alpha.{JOBSET}namespaced-job"
# A leader's anti-affinity is to the pods of every other JobSet's Job, in any namespace. JobSet spares those
# of another priority, but that is not known while a JobSet restarts and has no pods.
_ANY = Kin(("JobSet",))
_ALONE = Kin(("JobSet",), "JobSet", f"the annotation {_EXCLUSIVE}")


class _JobTemplate(Object, frozen=True, kw_only=True):
    spec: BatchJobSpec = field(default_factory=BatchJobSpec)


class _ReplicatedJob(Part, frozen=True, kw_only=True):
    name: str = ""
    replicas: int = 1
    template: _JobTemplate = field(default_factory=_JobTemplate)
    depends_on: tuple[Any, ...] = ()


class _JobSetSpec(Part, frozen=True, kw_only=True):
    replicated_jobs: tuple[_ReplicatedJob, ...] = ()
    startup_policy: dict[str, Any] = field(default_factory=dict)
    suspend: bool = False


class JobSet(WorkloadKind, frozen=True):
    selector = (f"{JOBSET}jobset-name",)
    wrappers = (Wrapper("TrainJob", "trainer.kubeflow.org/v1alpha1"),)

    def read(self, meta: Meta, spec: dict[str, Any]) -> Blueprint:
        jobs = msgspec.convert(spec, _JobSetSpec)
        roles = tuple(_role_of(part, meta) for part in jobs.replicated_jobs)
        in_order = jobs.startup_policy.get("startupPolicyOrder") == "InOrder"
        staged = in_order or any(part.depends_on for part in jobs.replicated_jobs)
        # Under exclusive placement, the webhook refuses a Job's other pods until its first is bound.
        staged |= any(role.domain for role in roles)
        found = Blueprint(self, meta, roles, suspended=jobs.suspend, staged=staged, rigid="")
        return replace(found, rigid="a TrainJob tells each pod its numNodes") if found.chain[1:] else found

    def locate(self, pod: Pod, roles: dict[str, Role]) -> tuple[str, int]:
        name = pod.metadata.labels.get(f"{JOBSET}replicatedjob-name", "")
        first = (number_on(pod, f"{JOBSET}job-index") or 0) * (roles[name].each if name in roles else 0)
        return name, first + (number_on(pod, COMPLETION_INDEX) or 0)

    def follows(self, pod: Pod) -> Tie | None:
        label, index = pod.metadata.annotations.get(_EXCLUSIVE), number_on(pod, COMPLETION_INDEX)
        return Tie(label, index) if label and index else None


def _role_of(part: _ReplicatedJob, jobset: Meta) -> Role:
    job = part.template.spec
    role = Role(part.name, part.replicas * job.ranks, job.template, job.ranks, kin=_ANY)
    asking = [meta.annotations for meta in (jobset, part.template.metadata) if _EXCLUSIVE in meta.annotations]
    if not asking or (asking[-1][_EXCLUSIVE] == names.HOSTNAME and job.ranks == 1):  # a rank has its own node
        return role
    label = _JOB_LABEL if any(_BY_SELECTOR in each for each in asking) else asking[-1][_EXCLUSIVE]
    return replace(role, domain=Domain(label, job.ranks), kin=_ALONE)


JOB_SET = JobSet("JobSet", "jobset.x-k8s.io/v1alpha2")
