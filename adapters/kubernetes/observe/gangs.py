"""A gang: the pods that are one Rackward job, by rank."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Literal

import msgspec
from msgspec import field
from msgspec.structs import replace

from rackward.adapters.base.opt_in import is_yes
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Condition, Pod, PodSpec
from rackward.adapters.kubernetes.observe.fleet import RACK_LABELS
from rackward.adapters.kubernetes.observe.kueue_topology import KUEUE as KUEUE
from rackward.adapters.kubernetes.observe.kueue_topology import kueue_places
from rackward.adapters.kubernetes.observe.pod_fit import as_written
from rackward.adapters.kubernetes.observe.workloads.blueprint import PLAIN_PODS, Blueprint, WorkloadKind


def is_over(pod: Pod) -> bool:
    return pod.status.phase in ("Succeeded", "Failed")


def is_leaving(pod: Pod) -> bool:
    return pod.metadata.deletion_timestamp is not None or names.RETIRED in pod.metadata.labels


def is_live(pod: Pod) -> bool:
    return not is_over(pod) and not is_leaving(pod)


def is_bound(pod: Pod) -> bool:
    """One that is being deleted still has its node."""
    return bool(pod.spec.node_name) and not is_over(pod)


def has_gate(pod: Pod) -> bool:
    return any(gate.name == names.GATE for gate in pod.spec.scheduling_gates)


def is_pinned(pod: Pod) -> bool:
    return names.PINNED in pod.metadata.annotations and names.HOSTNAME in pod.spec.node_selector


def unschedulable(pod: Pod) -> Condition | None:
    """The condition in which kube-scheduler says why it could not bind the pod."""
    if pod.spec.node_name or pod.spec.scheduling_gates or is_leaving(pod):
        return None
    tried = (each for each in pod.status.conditions if (each.type, each.status) == ("PodScheduled", "False"))
    return next((each for each in tried if each.reason != "SchedulingGated"), None)


def opts_in(pod: Pod) -> bool:
    """The gate counts without the label, or the pod would wait for ever."""
    return is_yes(pod.metadata.labels.get(names.MANAGED, "")) or has_gate(pod)


class Gang(Blueprint, frozen=True, kw_only=True, dict=True):
    """A blueprint with its pods. Its roles are those with GPUs. With no workload, `meta` is a pod's."""

    name: str  # NAMESPACE/NAME
    size: int
    pods: list[tuple[int, Pod]] = field(default_factory=list)  # with their ranks, live or not
    followers: list[Pod] = field(default_factory=list)  # of roles with no GPUs, for kube-scheduler
    given: dict[str, int] = field(default_factory=dict)  # the indexes that Rackward gave its pods, by uid
    recurs: bool = False  # no uid tells this gang from a later one of its name
    partial: bool = False  # other pods may share its nodes
    unclaimed: bool = False  # a gated pod whose workload is gone, is not seen, or has no rank for it
    rack_label: str = ""  # the site's, which may be none of the usual ones
    problem: str = ""  # why it cannot be placed
    gpuless: Blueprint | None = None  # the workload of this one pod, if that has no GPUs at all
    at_check: bool = False  # it wants nodes now, and Kueue admits it once it has them
    lacks: int = 0  # the ranks that it does without, and that `size` and `roles` leave out
    surplus: list[Pod] = field(default_factory=list)  # the pods of those
    restoring: bool = False  # as its record says

    @property
    def asked(self) -> int:
        return self.size + self.lacks

    @cached_property
    def tells_size(self) -> bool:
        """Whether its pods are told how many they are."""
        if self.rigid:
            return False
        told = (names.SIZE in pod.metadata.annotations for _, pod in self.pods)
        return bool(self.lacks) or names.MIN_NODES in self.annotations or any(told)

    @property
    def has_workload(self) -> bool:
        return self.kind != PLAIN_PODS

    @property
    def is_stray(self) -> bool:
        """Whether it is one gated pod that has no place in any gang."""
        return bool(self.problem) and not (self.has_workload or self.recurs)

    def marks(self, pod: Pod) -> dict[str, str]:
        """The annotations by which a pod keeps the index that Rackward gave it, or reads its rank or size."""
        if (index := self.given.get(pod.metadata.uid)) is None:
            return {names.SIZE: str(self.size)} if self.tells_size else {}
        return {names.INDEX: str(index), names.RANK: str(self._rank_of[pod.metadata.uid])}

    @cached_property
    def _rank_of(self) -> dict[str, int]:
        return {pod.metadata.uid: rank for rank, pod in self.pods}

    @property
    def mismarked(self) -> list[Pod]:
        """Those that were ungated without their marks, or whose rank a resize has changed."""
        started = (pod for _, pod in (self.live if self.given else ()) if not has_gate(pod))
        return [pod for pod in started if not self.marks(pod).items() <= pod.metadata.annotations.items()]

    @property
    def templates(self) -> list[Pod]:
        return [role.template for role in self.roles]

    @property
    def is_wanted(self) -> bool:
        """Pods that are about to be deleted would only preempt others if they were ungated."""
        deleted = self.has_workload and self.meta.deletion_timestamp
        return not (self.ending or self.suspended or self.unclaimed or deleted)

    @property
    def replaced(self) -> bool:
        """Whether a controller replaces a pod that is deleted, and the workload goes on."""
        return not self.fragile

    @property
    def started(self) -> bool:
        return any(pod.spec.node_name for _, pod in self.live)

    @property
    def namespace(self) -> str:
        return self.meta.namespace

    @property
    def live(self) -> Iterator[tuple[int, Pod]]:
        return ((rank, pod) for rank, pod in self.pods if is_live(pod))

    @property
    def succeeded(self) -> set[int]:
        return {rank for rank, pod in self.pods if pod.status.phase == "Succeeded" and not is_leaving(pod)}

    @property
    def missing(self) -> int:
        """How many ranks have no pod yet."""
        return self.size - len({rank for rank, _ in self.live} | self.succeeded)

    @property
    def gated(self) -> list[Pod]:
        pods = (*(pod for _, pod in self.pods), *self.followers)
        return [pod for pod in pods if has_gate(pod) and is_live(pod)]

    @property
    def forerunners(self) -> list[Pod]:
        """Gated pods with no GPUs that run before any rank exists, such as initializers. They hold no node.

        A group's leader is none, since it starts with its workers.
        """
        first = self.staged and self.is_wanted and not (self.pods or self.kind.group_label)
        return self.gated if first else []

    @property
    def examples(self) -> list[Pod]:
        """Pods where there are any, since admission adds to what a template says."""
        return [pod for _, pod in self.live] or [pod for _, pod in self.pods] or self.templates

    @cached_property
    def shapes(self) -> dict[bytes, PodSpec]:
        return _shapes(self.examples, self.kind)

    def shapes_of(self, ranks: range) -> dict[bytes, PodSpec]:
        """Those of these ranks. Their templates stand in for pods that come only once others run."""
        if ranks not in self._shapes_by_ranks:
            own = [pod for rank, pod in self.pods if rank in ranks]
            starts = accumulate((role.count for role in self.roles), initial=0)
            templates = [
                role.template
                for first, role in zip(starts, self.roles, strict=False)
                if first < ranks.stop and ranks.start < first + role.count
            ]
            self._shapes_by_ranks[ranks] = _shapes([*filter(is_live, own)] or own or templates, self.kind)
        return self._shapes_by_ranks[ranks]

    @cached_property
    def _shapes_by_ranks(self) -> dict[range, dict[bytes, PodSpec]]:
        return {}

    @property
    def other_domain(self) -> str:
        """The node label of domains that its controller keeps its pods in, if those are not racks."""
        labels = (role.domain.label for role in self.roles if role.domain)
        return next((label for label in labels if label != self.rack_label and label not in RACK_LABELS), "")

    @property
    def placer(self) -> Literal["rackward", "kueue", "kube-scheduler"]:
        pods = (*self.templates, *(pod for _, pod in self.pods))
        if any(map(kueue_places, pods)):
            return "kueue"
        ours = any(has_gate(pod) or names.PINNED in pod.metadata.annotations for pod in pods)
        # Where the gate is injected, a leader with no GPUs may be the only pod that shows it yet.
        ours |= self.staged and not self.pods and any(map(has_gate, self.followers))
        return "rackward" if ours and not self.other_domain else "kube-scheduler"

    @property
    def managed(self) -> bool:
        return self.placer == "rackward" or any(map(opts_in, self.examples))

    @property
    def annotations(self) -> dict[str, str]:
        return self.annotations_of(self.templates or self.examples[:1])

    @property
    def pools(self) -> list[str]:
        """Those that its templates name. More than one is a mistake."""
        each = (self.annotations_of([pod]) for pod in self.templates or self.examples[:1])
        return sorted({own.get(names.POOL, "").strip() for own in each} - {""})

    def annotations_of(self, pods: list[Pod]) -> dict[str, str]:
        """The workload's, overridden by those of these pods, the first one's last."""
        merged = dict(self.meta.annotations)
        for pod in reversed(pods):
            merged |= pod.metadata.annotations
        return merged


def _shapes(pods: list[Pod], kind: WorkloadKind) -> dict[bytes, PodSpec]:
    """Their different specs, by their encoding. A gang may have thousands, alike within owner and role."""
    kinds = {}
    for pod in pods:
        owner, role, tie = (
            pod.metadata.controller,
            pod.metadata.labels.get(kind.role_label),
            kind.follows(pod),
        )
        kinds[owner.uid if owner else id(pod), role, tie.label if tie else ""] = pod
    specs = (_untied(as_written(pod), label) for (*_, label), pod in kinds.items())
    return {msgspec.json.encode(spec): spec for spec in specs}


def _untied(spec: PodSpec, label: str) -> PodSpec:
    """A selector for its leader's rack does not limit the gang: the next pod gets the next leader's."""
    return replace(spec, node_selector={key: v for key, v in spec.node_selector.items() if key != label})
