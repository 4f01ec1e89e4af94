"""The rules that sort pods into gangs, by their workloads or their own labels.

`home_of` says which pods are looked at together, and `build` what they make. `pod_index.py` calls them only
for what has changed, so they may read nothing but their arguments. They may look up any workload: lookups
are noted, even those that find nothing, and a change of that workload has the rule asked again.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.base.opt_in import is_yes, node_count
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.gangs import (
    Gang,
    has_gate,
    is_bound,
    is_live,
    is_over,
    is_pinned,
    opts_in,
)
from rackward.adapters.kubernetes.observe.known_workloads import Workloads, is_part, labelled_gang
from rackward.adapters.kubernetes.observe.pod_fit import gpus_of, uses_gpus
from rackward.adapters.kubernetes.observe.workload_gang import of_workload
from rackward.adapters.kubernetes.observe.workloads.blueprint import Blueprint
from rackward.adapters.kubernetes.observe.workloads.kinds import kind_of
from rackward.adapters.kubernetes.observe.workloads.labelled import of_label, of_pod, size_asked
from rackward.adapters.kubernetes.options import Options

_SLICE = f"{names.PREFIX}slice"
# These make no sense for a lone pod.
_TOGETHER = {_SLICE, names.MIN_NODES, f"{names.PREFIX}class", f"{names.PREFIX}spread"}


class Home(NamedTuple):
    """The pods of one workload's group or of one label, or else one pod."""

    sort: Literal["workload", "label", "background", "retired", "preemptible", "orphan", "alone"]
    key: str  # the workload's uid, or NAMESPACE/NAME
    group: str = ""


class SortedPods(Struct):
    gangs: list[Gang] = []
    leftovers: dict[str, list[Pod]] = {}  # by gang: pods that it has retired, or whose workload is gone
    preemptible: list[Pod] = []
    background: list[Pod] = []  # on a node, and not its GPUs' user


class _Memory(Struct):
    """Of a home's last build."""

    sizes: dict[str, int] = {}  # of all the roles of each of its gangs
    pods: dict[str, list[Pod]] = {}  # of each of its gangs
    given: dict[str, int] = {}  # the indexes of pods that have none of their own, by uid


class PodSorter:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._memories: dict[Home, _Memory] = {}

    def homes_of(self, workload: Blueprint) -> list[Home]:
        """Those that are built before they have pods."""
        if gang := labelled_gang(workload):
            return [Home("label", gang)]
        return [
            Home("workload", workload.meta.uid, g) for g in (() if is_part(workload) else workload.groups)
        ]

    def home_of(self, pod: Pod, workloads: Workloads) -> Home:
        meta = pod.metadata
        owners, own = meta.owner_references, f"{meta.namespace}/{meta.name}"
        if owners and owners[0].kind == "DaemonSet" and pod.spec.node_name:  # most pods, so they go first
            return Home("background", own)
        if names.RETIRED in meta.labels:
            return Home("retired", own)
        if not opts_in(pod) and self._is_preemptible(pod):
            return Home("preemptible", own)
        label, kind = meta.labels.get(names.GANG), kind_of(meta.controller)
        found = workloads.of(pod) if not label or (kind and kind.sizes_labelled_gang) else None
        if isinstance(found, tuple):
            return Home("orphan", own)
        if label and not (found and found.deleted):
            return Home("label", f"{meta.namespace}/{label}")
        return Home("workload", found.meta.uid, found.kind.group_of(pod)) if found else Home("alone", own)

    def build(self, home: Home, pods: list[Pod], workloads: Workloads, gpus: int) -> SortedPods:
        """`gpus` is how many a whole node has."""
        self._gpus, self._sorted = gpus, SortedPods()
        self._before, self._now = self._memories.pop(home, _Memory()), _Memory()
        match home.sort:
            case "workload":
                workload = workloads.by_uid(home.key)
                assert workload
                self._add_workload(workloads.wrapped(workload), home.group, pods)
            case "label":
                self._add_labelled(home.key, pods, workloads.by_label(home.key))
            case "background":
                self._sorted.background += pods
            case "retired":
                self._left_over(pods[0])
            case "preemptible":
                self._sorted.preemptible += (pod for pod in pods if self._uses_gpus(pod) and not is_over(pod))
            case "orphan":
                self._add_orphan(pods[0], workloads)
            case "alone":
                self._alone(*pods)
        if self._now.sizes or self._now.given:
            self._memories[home] = self._now
        return self._sorted

    def forget(self, home: Home) -> None:
        self._memories.pop(home, None)

    def sort(self, pods: Iterable[Pod], blueprints: Sequence[Blueprint], gpus: int) -> SortedPods:
        """All at once."""
        workloads, found = Workloads(), SortedPods()
        homes: dict[Home, list[Pod]] = {home: [] for each in blueprints for home in self.homes_of(each)}
        for blueprint in blueprints:
            workloads.swap(None, blueprint)
        for pod in pods:
            homes.setdefault(self.home_of(pod, workloads), []).append(pod)
        for home, own in homes.items():
            built = self.build(home, own, workloads, gpus)
            found.gangs += built.gangs
            found.preemptible += built.preemptible
            found.background += built.background
            for name, left in built.leftovers.items():
                found.leftovers.setdefault(name, []).extend(left)
        return found

    def _uses_gpus(self, pod: Pod) -> bool:
        return not pod.is_daemon and uses_gpus(pod.spec, self._options.gpu_resources)

    def _is_preemptible(self, pod: Pod) -> bool:
        marked = is_yes(pod.metadata.labels.get(names.PREEMPTIBLE, ""))
        return marked or pod.spec.priority < self._options.preemptible_below

    def _left_over(self, pod: Pod, gang: str = "") -> None:
        meta = pod.metadata
        pinned = meta.annotations.get(names.PINNED, meta.labels.get(names.GANG, ""))
        name = f"{meta.namespace}/{pinned}" if pinned or not gang else gang
        self._sorted.leftovers.setdefault(name, []).append(pod)

    def _stray(self, pod: Pod, why: str, unclaimed: bool = False) -> None:
        """A pod with no place in any gang. A gated one is a job that waits, so that its owner is told."""
        if has_gate(pod):
            self._sorted.gangs += [replace(of_pod(pod), problem=why[:500], unclaimed=unclaimed)] * is_live(
                pod
            )
        elif names.PINNED in pod.metadata.annotations and (unclaimed or not is_live(pod)):
            self._left_over(pod)
        else:
            self._alone(pod)

    def _add_orphan(self, pod: Pod, workloads: Workloads) -> None:
        missing = workloads.of(pod)
        assert isinstance(missing, tuple)
        kind, name = missing
        why = (
            f"its {kind.name} {name[:253]}, which Rackward does not find: if it exists, give Rackward "
            f"the rights to list and watch {kind.plural}.{kind.group}, and if not, delete this pod"
        )
        self._stray(pod, why, unclaimed=True)

    def _alone(self, pod: Pod) -> None:
        meta = pod.metadata
        nodes = max(size_asked(pod), node_count(meta.annotations.get(_SLICE, "").strip()))
        if has_gate(pod) and nodes > 1 and self._uses_gpus(pod):
            owner = f"of its {meta.controller.kind[:60]} " if meta.controller else ""
            why = (
                f"the lack of a gang: it asks for {nodes} nodes, but Rackward cannot tell which pods "
                f"{owner}run with it; give them the label {names.GANG} and the annotation {names.NODES}"
            )
            self._stray(pod, why)
        elif (
            has_gate(pod) or names.PINNED in meta.annotations or (pod.spec.node_name and self._uses_gpus(pod))
        ):
            self._sorted.gangs.append(replace(of_pod(pod), partial=not self._is_whole([pod])))
        elif is_bound(pod):
            self._sorted.background.append(pod)

    def _is_whole(self, pods: Iterable[Pod]) -> bool:
        """A pod that opted in by the gate alone has only its pin to show for that."""
        resources = self._options.gpu_resources
        others = (pod for pod in pods if not (opts_in(pod) or is_pinned(pod)))
        return all(gpus_of(pod.spec, resources) >= max(self._gpus, 1) for pod in others)

    def _is_gang(self, blueprint: Blueprint, pods: list[Pod]) -> bool:
        templates = [role.template for role in blueprint.roles if self._uses_gpus(role.template)]
        if not templates:
            return False
        asked = blueprint.meta.annotations | templates[0].metadata.annotations
        if not any(map(opts_in, (*templates, *pods))):
            return self._is_whole(templates)
        together = asked.keys() & _TOGETHER or asked.get(names.NODES, "").strip() not in ("", "1")
        return not blueprint.loose or bool(together or labelled_gang(blueprint))

    def _add_workload(self, workload: Blueprint, group: str, pods: list[Pod], name: str = "") -> None:
        for part, (share, own) in workload.kind.split(workload, group, pods, self._before.pods).items():
            blueprint = workload.kind.as_made(share, own, self._before.sizes.get(part))
            self._now.sizes[part], self._now.pods[part] = sum(role.count for role in blueprint.roles), own
            if self._is_gang(blueprint, own):
                self._add_gang(blueprint, part, own, name)
            else:
                for pod in own:
                    self._add_without_gang(blueprint, pod)

    def _add_without_gang(self, blueprint: Blueprint, pod: Pod) -> None:
        kinds = (blueprint.kind, kind_of(blueprint.meta.controller))
        if has_gate(pod) and (why := _why_void(blueprint)):
            self._stray(pod, why, unclaimed=blueprint.deleted)
        elif any(kind and kind.has_helpers for kind in kinds) and not self._uses_gpus(pod):
            if has_gate(pod):
                self._add(replace(of_pod(pod), pods=[], followers=[pod], staged=True))
            elif is_bound(pod):
                self._sorted.background.append(pod)
        elif has_gate(pod) and self._lacks_gpus(blueprint, pod):
            self._add(replace(of_pod(pod), pods=[], followers=[pod], staged=True, gpuless=blueprint))
        else:
            self._alone(pod)

    def _lacks_gpus(self, blueprint: Blueprint, pod: Pod) -> bool:
        """A claim that cannot be read yet may turn out to be for GPUs, and a gate cannot be put back."""
        pods = (pod, *(role.template for role in blueprint.roles))
        return not any(self._uses_gpus(each) or each.spec.resource_claims for each in pods)

    def _add_gang(self, blueprint: Blueprint, group: str, pods: list[Pod], name: str) -> None:
        gang, outdated, others = of_workload(blueprint, group, pods, self._uses_gpus, self._before.given)
        self._now.given |= gang.given
        if blueprint.deleted or not (blueprint.groups or group):
            # Its job ends once these have left their nodes.
            for pod in pods:
                if has_gate(pod):
                    self._stray(pod, _why_void(blueprint), unclaimed=True)
                else:
                    self._left_over(pod, gang.name)
            return
        workload = f"{blueprint.kind.name} {blueprint.meta.name}"
        for pod in outdated:
            self._stray(
                pod, f"its {workload}, which has no rank for it: scale that up, or delete this pod", True
            )
        for pod in others:
            self._alone(pod)
        self._add(replace(gang, name=name or gang.name, rack_label=self._options.rack_label))

    def _add_labelled(self, name: str, pods: list[Pod], owners: list[Blueprint]) -> None:
        if len(owners) == 1 and _is_sole_owner(owners[0], pods):
            self._add_workload(owners[0], "", pods, name)
        elif pods:
            gang, strays = of_label(name, pods, self._uses_gpus, self._before.given)
            self._now.given = gang.given
            if gang.pods:
                self._add(replace(gang, staged=any(owner.staged for owner in owners)))
            for pod, why in strays:
                self._stray(pod, why)

    def _add(self, gang: Gang) -> None:
        self._sorted.gangs.append(gang)
        self._sorted.background += filter(is_bound, gang.followers)


def _is_sole_owner(workload: Blueprint, pods: list[Pod]) -> bool:
    """One whose template says which rank it is, is a part of a larger gang."""
    owners = {owner.uid if (owner := pod.metadata.controller) else "" for pod in pods}
    return owners <= {workload.meta.uid} and names.RANK not in workload.roles[0].template.metadata.annotations


def _why_void(blueprint: Blueprint) -> str:
    """Why none of its gated pods may start."""
    workload = f"its {blueprint.kind.name} {blueprint.meta.name}"
    if blueprint.deleted:
        return f"{workload}, which is deleted: delete this pod too"
    if blueprint.unreadable:
        return f"{workload}, which Rackward cannot read: {blueprint.unreadable}"
    return "" if blueprint.groups or blueprint.kind.group_label else f"{workload}, which is scaled to 0"
