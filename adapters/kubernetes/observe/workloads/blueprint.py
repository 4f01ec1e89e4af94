"""What a workload asks for, in the same terms for every kind."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.base.opt_in import node_count
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Condition, Kind, Meta, Owner, Pod
from rackward.adapters.kubernetes.observe.workloads.serving import Serving
from rackward.events.groups import grouped
from rackward.events.jobs import Kin

Ending = Literal["", "finished", "failed"]
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("Complete", "Completed", "Succeeded", "SuccessCriteriaMet"), "finished"),
    **dict.fromkeys(("Failed", "FailureTarget"), "failed"),
}


class Domain(Struct, frozen=True):
    """A controller keeps pods on nodes that have one value of this label."""

    label: str
    pods: int = 0  # in each domain. 0 is all those of the gang's roles that have this.


class Tie(Struct, frozen=True):
    """A controller gave a pod a selector for this label, with the value of its leader's node."""

    label: str
    behind: int  # by how many indexes it follows that leader


class Role(Struct, frozen=True):
    name: str
    count: int
    template: Pod
    each: int = 1  # pods for each of a JobSet's Jobs
    first: int = 0  # its pods' lowest index, where that is not 0
    gangs: int = 1  # how many like it the workload asks for, where `split` makes them
    domain: Domain | None = None
    kin: Kin | None = None


class Blueprint(Struct, frozen=True):
    kind: "WorkloadKind"
    meta: Meta
    roles: tuple[Role, ...] = ()  # in rank order; none if its pods have no ranks
    ending: Ending = ""
    suspended: bool = False
    staged: bool = False  # some pods are created only once others run
    groups: tuple[str, ...] = ("",)  # each is a gang with these roles
    group_roles: dict[str, tuple[Role, ...]] = {}  # of those groups that have other roles
    time_limit: int | None = None
    ends_at: float | None = None
    serving: Serving | None = None  # where its gangs are the replicas of a service
    fragile: str = ""  # why it would fail for good if a pod were deleted
    rigid: str = "Rackward cannot run this kind of workload with fewer pods"  # "" if its last ones can wait
    fewest: int = 0  # pods with which its controller lets the program run
    loose: bool = False  # its pods may have nothing to do with each other, as those that share nodes do not
    deleted: bool = False  # its pods are still to go
    unreadable: str = ""  # why

    @property
    def chain(self) -> list[tuple[Kind, Owner]]:
        """What its user created, and then the workload itself if that is another object."""
        kind, meta, above = self.kind, self.meta, self.meta.controller
        own = Owner(api_version=kind.api_version, kind=kind.name, name=meta.name, uid=meta.uid)
        wrappers = [(each, above) for each in kind.wrappers if above and is_of_kind(above, each)]
        return [*wrappers, (kind, own)]

    def of_group(self, group: str) -> "Blueprint":
        return replace(self, roles=self.group_roles.get(group, self.roles), group_roles={})

    def by_slice(self) -> dict[int | str, list[Role]]:
        """The roles that share slices, by the size that their templates ask for. 0 is none.

        Those whose controller dictates their slices are apart from the others, under a name.
        """
        if not any(role.domain for role in self.roles):
            return dict(self._by_size_asked().items())
        free = replace(self, roles=tuple(role for role in self.roles if not role.domain))._by_size_asked()
        keys: dict[str, int | str] = {role.name: size for size, part in free.items() for role in part}
        keys |= {role.name: role.name if role.domain.pods else "" for role in self.roles if role.domain}
        return grouped((keys[role.name], role) for role in self.roles)

    def _by_size_asked(self) -> dict[int, list[Role]]:
        asked = (role.template.metadata.annotations.get(f"{names.PREFIX}slice", "") for role in self.roles)
        parts = grouped(zip((node_count(text.strip()) for text in asked), self.roles, strict=True))
        # A leader with no size of its own shares its workers' slices, where that comes out even.
        if len(parts) == 2 and 0 in parts and not sum(role.count for role in self.roles) % max(parts):
            return {max(parts): list(self.roles)}
        return parts


Share = tuple[Blueprint, list[Pod]]  # what one gang is made from


class WorkloadKind(Kind, frozen=True):
    """All that Rackward knows of a kind. Each answer must agree with the source of the kind's controller.

    A workload that another watched kind controls, such as a JobSet's Job, is a part of that one, and its pods
    are given to that one's `locate`. A workload that one of its `wrappers` controls is still the gang.
    """

    selector: ClassVar[tuple[str, ...]]  # the labels by which `kubectl` finds the pods of one gang
    name_label: ClassVar[str] = ""  # names a pod's workload, where its owner references do not
    group_label: ClassVar[str] = ""  # names a pod's group, where each group is a gang
    role_label: ClassVar[str] = ""  # names a pod's role, where one owner makes pods from several templates
    # Kinds that create one of this kind, and would create it again. They get its Events, and are cancelled.
    wrappers: ClassVar[tuple["Wrapper", ...]] = ()
    # Without these labels a pod is replaced at once, and is not counted as failed.
    adoption_labels: ClassVar[tuple[str, ...]] = ()
    has_helpers: ClassVar[bool] = False  # its pods with no GPUs serve several gangs, and wait for none
    restartable: ClassVar[bool] = False  # `restart_failed` can create one again
    sizes_labelled_gang: ClassVar[bool] = False  # if its pods alone are a gang by label, it is that gang
    scaled_to_cancel: ClassVar[bool] = False  # to no replicas, and not deleted

    def read(self, meta: Meta, spec: dict[str, Any]) -> Blueprint:
        """It may raise `msgspec.ValidationError`."""
        raise NotImplementedError

    def ending(self, status: dict[str, Any]) -> Ending:
        """It may raise `msgspec.ValidationError`."""
        conditions = msgspec.convert(status.get("conditions") or (), tuple[Condition, ...])
        return next(filter(None, (_ENDINGS.get(c.type) for c in conditions if c.status == "True")), "")

    def serving(self, spec: dict[str, Any], status: dict[str, Any]) -> Serving | None:
        """For a kind whose gangs are the replicas of a service. It may raise `msgspec.ValidationError`."""
        return None

    def group_of(self, pod: Pod) -> str:
        """The gang of its workload that the pod is in. "" is the whole workload."""
        return self.group_label and pod.metadata.labels.get(self.group_label, "0")

    def split(
        self, workload: Blueprint, group: str, pods: list[Pod], before: Mapping[str, list[Pod]]
    ) -> dict[str, Share]:
        """A group's gangs by name, where no pod can tell its own. `before` has the pods that each had."""
        return {group: (workload.of_group(group), pods)}

    def locate(self, pod: Pod, roles: dict[str, Role]) -> tuple[str, int | None]:
        """The name of the pod's role, and its index within it, which is too high once the role has shrunk.

        Where the index is None, Rackward gives the pod a free one.
        """
        raise NotImplementedError

    def as_made(self, blueprint: Blueprint, pods: list[Pod], size_before: int | None) -> Blueprint:
        """What one gang's pods were made from, where a change of the workload reaches them only later."""
        return blueprint

    def made_for_other_size(self, pod: Pod, size: int) -> bool:
        return False

    def follows(self, pod: Pod) -> Tie | None:
        return None

    def anchored_by(self, pod: Pod) -> str:
        """The node label whose value a pod with no GPUs must share with the gang's first rank."""
        return ""

    def cancels(self, blueprint: Blueprint) -> list[tuple[Kind, Owner]]:
        """What to delete, from the top, to cancel one of its gangs. With nothing, its pods are deleted."""
        return [(kind, owner) for kind, owner in blueprint.chain if kind in self.deleted_to_cancel]

    @property
    def deleted_to_cancel(self) -> tuple[Kind, ...]:
        """Where each group is a gang, to cancel one must not end the others, so only its pods are deleted."""
        return () if self.group_label or self.scaled_to_cancel else (*self.wrappers, self)


class Wrapper(WorkloadKind, frozen=True):
    """It has no pods of its own. The workload that it creates takes its annotations, and ends as it did."""

    selector = ()

    def read(self, meta: Meta, spec: dict[str, Any]) -> Blueprint:
        return Blueprint(self, meta, groups=())

    @property
    def deleted_to_cancel(self) -> tuple[Kind, ...]:
        return ()  # the kind that it wraps says so


PLAIN_PODS = WorkloadKind("Pod", "v1")  # stands in for the workload of pods that have none


def is_of_kind(owner: Owner, kind: Kind) -> bool:
    return (owner.api_version.partition("/")[0], owner.kind) == (kind.group, kind.name)


def number_on(pod: Pod, *keys: str) -> int | None:
    """From the first of these labels or annotations that the pod has."""
    meta = pod.metadata
    texts = ((meta.labels.get(key) or meta.annotations.get(key, "")).strip() for key in keys)
    text = next(filter(None, texts), "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
