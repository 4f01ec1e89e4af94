"""A batch Job. It is a gang if its pods all run at once, and unless it is Indexed Rackward ranks them."""

from typing import Any

import msgspec
from msgspec import field

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Meta, Part, Pod
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint, Role, WorkloadKind, number_on
from rackward.events.jobs import MAX_SECONDS

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
UID_LABELS = ("batch.kubernetes.io/controller-uid", "controller-uid")  # by which a Job finds its pods


class BatchJobSpec(Part, frozen=True, kw_only=True):
    parallelism: int = 1
    completions: int | None = None
    completion_mode: str = ""
    suspend: bool = False
    template: Pod = field(default_factory=Pod)

    @property
    def ranks(self) -> int:
        """0 where pods come and go, or cannot be told apart."""
        at_once = self.completions is not None and self.completions <= self.parallelism
        if self.completion_mode == "Indexed" and at_once:
            return self.completions or 0
        return int(self.parallelism == 1 and self.completions in (None, 1))


class Job(WorkloadKind, frozen=True):
    selector = ("batch.kubernetes.io/job-name",)
    adoption_labels = UID_LABELS
    restartable = True

    def read(self, meta: Meta, spec: dict[str, Any]) -> Blueprint:
        job = msgspec.convert(spec, BatchJobSpec)
        deadline = spec.get("activeDeadlineSeconds")
        limit = max(min(deadline, MAX_SECONDS), 0) if isinstance(deadline, int) else None
        at_once = job.parallelism if job.completions is None else job.completions
        loose = not job.ranks and job.completion_mode != "Indexed" and at_once <= job.parallelism
        roles = (Role("", at_once if loose else job.ranks, job.template),)
        rigid = "" if job.completion_mode == "Indexed" and job.ranks else "it is no Indexed Job of one gang"
        return Blueprint(self, meta, roles, suspended=job.suspend, time_limit=limit, loose=loose, rigid=rigid)

    def locate(self, pod: Pod, roles: dict[str, Role]) -> tuple[str, int | None]:
        index = number_on(pod, COMPLETION_INDEX)
        # With one rank there is nothing to give, unless the Job has shrunk to that.
        only = index is None and roles[""].count == 1 and names.INDEX not in pod.metadata.annotations
        return "", 0 if only else index


JOB = Job("Job", "batch/v1")
