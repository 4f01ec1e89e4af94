"""A StatefulSet. Its pods are ranked by their ordinals."""

from typing import Any

import msgspec
from msgspec import field

from rackward.adapters.kubernetes.api.objects import Meta, Part, Pod
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint, Role, WorkloadKind


class _Ordinals(Part, frozen=True, kw_only=True):
    start: int = 0


class _Spec(Part, frozen=True, kw_only=True):
    replicas: int = 1
    pod_management_policy: str = ""
    ordinals: _Ordinals = field(default_factory=_Ordinals)
    template: Pod = field(default_factory=Pod)


class StatefulSet(WorkloadKind, frozen=True):
    selector = ()  # its pods have only the labels that their owner chose
    sizes_labelled_gang = True
    scaled_to_cancel = True  # the right to delete would reach every database of the cluster

    def read(self, meta: Meta, spec: dict[str, Any]) -> Blueprint:
        own = msgspec.convert(spec, _Spec)
        staged = own.pod_management_policy != "Parallel"  # a pod is created once those before it are ready
        return Blueprint(
            self,
            meta,
            # With no replicas it keeps a rank, so that its last pods are still known as one gang's.
            (Role("", own.replicas or 1, own.template, first=own.ordinals.start),),
            staged=staged,
            groups=("",) if own.replicas else (),
            loose=True,
            rigid="its podManagementPolicy is not Parallel" if staged else "",
        )

    def locate(self, pod: Pod, roles: dict[str, Role]) -> tuple[str, int]:
        """The controller too takes the ordinal from the name."""
        role, ordinal = roles[""], pod.metadata.name.rpartition("-")[2]
        index = int(ordinal) - role.first if ordinal.isdecimal() else -1
        return "", index if index >= 0 else role.count


STATEFUL_SET = StatefulSet("StatefulSet", "apps/v1")
