"""A JobSet, also one that a Kubeflow TrainJob owns. Each replicated Job is a role."""

from typing import Any

import msgspec
from msgspec import field

from rackward.adapters.kubernetes.api.objects import Meta, Part, Pod
from rackward.adapters.kubernetes.observe.workloads.blueprint import (
    Blueprint,
    Role,
    WorkloadKind,
    Wrapper,
    number_on,
)
from rackward.adapters.kubernetes.observe.workloads.job import COMPLETION_INDEX, BatchJobSpec

JOBSET = "jobset.sigs.k8s.io/"


class _JobTemplate(Part, frozen=True, kw_only=True):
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
        parts = [(part, part.template.spec) for part in jobs.replicated_jobs]
        roles = (Role(part.name, part.replicas * job.ranks, job.template, job.ranks) for part, job in parts)
        in_order = jobs.startup_policy.get("startupPolicyOrder") == "InOrder"
        staged = in_order or any(part.depends_on for part, _ in parts)
        return Blueprint(self, meta, tuple(roles), suspended=jobs.suspend, staged=staged)

    def locate(self, pod: Pod, roles: dict[str, Role]) -> tuple[str, int]:
        name = pod.metadata.labels.get(f"{JOBSET}replicatedjob-name", "")
        first = (number_on(pod, f"{JOBSET}job-index") or 0) * (roles[name].each if name in roles else 0)
        return name, first + (number_on(pod, COMPLETION_INDEX) or 0)


JOB_SET = JobSet("JobSet", "jobset.x-k8s.io/v1alpha2")
