"""The rules that sort pods into gangs, by their workloads or their own labels.

`home_of` says which pods are looked at together, and `build` what they make. `pod_index.py` calls them only
for what has changed, so they may read nothing but their arguments. They may look up any workload: lookups
are noted, even those that find nothing, and a change of that workload has the rule asked again.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from rackward.adapters.base.opt_in import is_yes, node_count
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Owner, Pod
from rackward.adapters.kubernetes.observe.gangs import (
    Gang,
    has_gate,
    is_bound,
    is_live,
    is_over,
    is_pinned,
    opts_in,
)
from rackward.adapters.kubernetes.observe.pod_fit import gpus_in, requests_of, uses_gpus
from rackward.adapters.kubernetes.observe.workloads.blueprint import (
    PLAIN_PODS,
    Blueprint,
    Ending,
    WorkloadKind,
    number_on,
)
from rackward.adapters.kubernetes.observe.workloads.job import COMPLETION_INDEX
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS
from rackward.adapters.kubernetes.options import Options
from rackward.events.jobs import MAX_JOB_NODES, MAX_ROLES

_KNOWN_OWNERS = {(kind.group, kind.name) for kind in KINDS}
_NAME_LABELS = {kind.name_label: kind for kind in KINDS if kind.name_label}
_REPLACE_PODS = ("Job", "ReplicaSet", "ReplicationController", "StatefulSet")


class Home(NamedTuple):
    """The pods of one workload's group or of one label, or else one pod."""

    sort: Literal["workload", "label", "background", "retired", "preemptible", "orphan", "alone"]
    key: str  # the workload's uid, or NAMESPACE/NAME
    group: str = ""


class Workloads:
    def __init__(self) -> None:
        self._found: dict[Hashable, Blueprint] = {}
        self._lookups: set[Hashable] = set()

    def by_uid(self, uid: str) -> Blueprint | None:
        self._lookups.add(uid)
        return self._found.get(uid)

    def by_name(self, kind: WorkloadKind, namespace: str, name: str) -> Blueprint | None:
        self._lookups.add(key := (kind, namespace, name))
        return self._found.get(key)

    def swap(self, old: Blueprint | None, new: Blueprint | None) -> list[Hashable]:
        """Returns the lookups whose answer has changed."""
        before, after = (
            [each.meta.uid, (each.kind, each.meta.namespace, each.meta.name)] if each else []
            for each in (old, new)
        )
        for key in before:
            self._found.pop(key, None)
        self._found.update((key, new) for key in after if new)
        return [*before, *after]

    def take_lookups(self) -> set[Hashable]:
        lookups, self._lookups = self._lookups, set()
        return lookups


class SortedPods(Struct):
    gangs: list[Gang] = []
    leftovers: dict[str, list[Pod]] = {}  # by gang: pods that it has retired, or whose workload is gone
    preemptible: list[Pod] = []
    background: list[Pod] = []  # on a node, and not its GPUs' user
    unclaimed: list[Gang] = []  # these are no jobs


def _is_known(owner: Owner | None) -> bool:
    return owner is not None and (owner.api_version.partition("/")[0], owner.kind) in _KNOWN_OWNERS


class PodSorter:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._sizes: dict[Home, int] = {}  # of all the roles of each workload's group, as last built

    def homes_of(self, workload: Blueprint) -> list[Home]:
        """Those that are built before they have pods."""
        groups = () if _is_known(workload.meta.controller) else workload.groups
        return [Home("workload", workload.meta.uid, group) for group in groups]

    def home_of(self, pod: Pod, workloads: Workloads) -> Home:
        meta = pod.metadata
        owners, own = meta.owner_references, f"{meta.namespace}/{meta.name}"
        if owners and owners[0].kind == "DaemonSet" and pod.spec.node_name:  # most pods, so they go first
            return Home("background", own)
        if names.RETIRED in meta.labels:
            return Home("retired", own)
        if not opts_in(pod) and self._is_preemptible(pod):
            return Home("preemptible", own)
        if meta.labels.get(names.GANG):
            return Home("label", f"{meta.namespace}/{meta.labels[names.GANG]}")
        if (blueprint := _workload_of(pod, workloads)) is not None:
            label = blueprint.kind.group_label
            return Home("workload", blueprint.meta.uid, label and meta.labels.get(label, "0"))
        orphan = _is_known(meta.controller) or any(label in meta.labels for label in _NAME_LABELS)
        return Home("orphan" if orphan else "alone", own)

    def build(self, home: Home, pods: list[Pod], workloads: Workloads, gpus: int) -> SortedPods:
        """`gpus` is how many a whole node has."""
        self._gpus, self._sorted = gpus, SortedPods()
        match home.sort:
            case "workload":
                workload = workloads.by_uid(home.key)
                assert workload
                self._add_workload(home, workload, pods)
            case "label":
                self._sorted.gangs.append(self._of_label(home.key, pods))
            case "background":
                self._sorted.background += pods
            case "retired":
                self._left_over(*pods)
            case "preemptible":
                self._sorted.preemptible += (pod for pod in pods if self._uses_gpus(pod) and not is_over(pod))
            case "orphan":
                self._of_missing_workload(*pods)
            case "alone":
                self._alone(*pods)
        return self._sorted

    def forget(self, home: Home) -> None:
        self._sizes.pop(home, None)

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
            found.unclaimed += built.unclaimed
            for name, left in built.leftovers.items():
                found.leftovers.setdefault(name, []).extend(left)
        return found

    def _uses_gpus(self, pod: Pod) -> bool:
        owner = pod.metadata.controller
        daemon = owner is not None and owner.kind == "DaemonSet"
        return not daemon and uses_gpus(pod.spec, self._options.gpu_resources)

    def _is_preemptible(self, pod: Pod) -> bool:
        marked = is_yes(pod.metadata.labels.get(names.PREEMPTIBLE, ""))
        return marked or pod.spec.priority < self._options.preemptible_below

    def _left_over(self, pod: Pod) -> None:
        name = f"{pod.metadata.namespace}/{pod.metadata.annotations.get(names.PINNED, '')}"
        self._sorted.leftovers.setdefault(name, []).append(pod)

    def _of_missing_workload(self, pod: Pod) -> None:
        """The workload is being deleted or has no rank for it any more, or the watch has yet to show it."""
        if names.PINNED in pod.metadata.annotations:
            self._left_over(pod)
        elif has_gate(pod):
            self._sorted.unclaimed.append(replace(_of_pod(pod), unclaimed=True))
        elif pod.spec.node_name:
            self._alone(pod)

    def _alone(self, pod: Pod) -> None:
        meta = pod.metadata
        if has_gate(pod) or names.PINNED in meta.annotations or (pod.spec.node_name and self._uses_gpus(pod)):
            self._sorted.gangs.append(replace(_of_pod(pod), partial=not self._is_whole([pod])))
        elif is_bound(pod):
            self._sorted.background.append(pod)

    def _is_whole(self, pods: Iterable[Pod]) -> bool:
        """A pod that opted in by the gate alone has only its pin to show for that."""
        resources = self._options.gpu_resources
        others = (pod for pod in pods if not (opts_in(pod) or is_pinned(pod)))
        return all(gpus_in(requests_of(pod.spec), resources) >= max(self._gpus, 1) for pod in others)

    def _add_workload(self, home: Home, workload: Blueprint, pods: list[Pod]) -> None:
        blueprint = workload.kind.as_made(workload, pods, self._sizes.get(home))
        size = self._sizes[home] = sum(role.count for role in blueprint.roles)
        ranked = tuple(role for role in blueprint.roles if self._uses_gpus(role.template))
        opted = any(opts_in(role.template) for role in ranked) or any(map(opts_in, pods))
        if not ranked or not (opted or self._is_whole(role.template for role in ranked)):
            for pod in pods:
                self._alone(pod)
            return
        gang, firsts = _without_pods(replace(blueprint, roles=ranked), home.group)
        roles = {role.name: role for role in blueprint.roles}
        for pod in pods:
            name, index = workload.kind.locate(pod, roles)
            # A leader can have another size than its group, and still be its leader.
            resized = name != blueprint.roles[0].name and workload.kind.made_for_other_size(pod, size)
            if resized or (name in roles and index >= roles[name].count):
                self._of_missing_workload(pod)
            elif name not in firsts:
                (self._alone if self._uses_gpus(pod) else gang.followers.append)(pod)
            elif firsts[name] + index < gang.size:
                gang.pods.append((firsts[name] + index, pod))
        self._sorted.gangs.append(gang)
        self._sorted.background += filter(is_bound, gang.followers)

    def _of_label(self, name: str, pods: list[Pod]) -> Gang:
        pods.sort(key=lambda pod: (pod.metadata.created, pod.metadata.name))
        current = list(filter(is_live, pods)) or pods
        sizes = {node_count(pod.metadata.annotations.get(names.NODES, "").strip()) for pod in current}
        meta, problems = replace(pods[0].metadata, annotations={}), []
        gang = Gang(PLAIN_PODS, meta, name=name, size=max(*sizes, 1), recurs=True, fragile=_fragility(pods))
        if len(sizes) > 1 or 0 in sizes:
            problems.append(f"its annotation {names.NODES}, which must be the same number on each pod")
        for pod in pods:
            rank = number_on(pod, names.RANK, COMPLETION_INDEX, "apps.kubernetes.io/pod-index")
            if rank is not None and rank < gang.size:
                gang.pods.append((rank, pod))
            else:
                gang.followers.append(pod)
                if self._uses_gpus(pod) and not is_over(pod):
                    problems.append(f"{names.RANK} of {pod.metadata.name}: use 0 to {gang.size - 1}")
        ranks = [rank for rank, _ in gang.live]
        if len(set(ranks)) < len(ranks):
            problems.append(f"its annotation {names.RANK}, which two pods share")
        return replace(gang, problem=next(iter(problems), ""), ending=_ending(pod for _, pod in gang.pods))


def _workload_of(pod: Pod, workloads: Workloads) -> Blueprint | None:
    meta = pod.metadata
    for label, kind in _NAME_LABELS.items():
        if label in meta.labels:
            return workloads.by_name(kind, meta.namespace, meta.labels[label])
    found = workloads.by_uid(meta.controller.uid) if meta.controller else None
    if found is not None and (above := found.meta.controller) and _is_known(above):
        found = workloads.by_uid(above.uid)
    # An owner reference is its writer's claim, and must not put a pod in another namespace's gang.
    return found if found is not None and found.meta.namespace == meta.namespace else None


def _without_pods(blueprint: Blueprint, group: str) -> tuple[Gang, dict[str, int]]:
    """A workload's gang, and the first rank of each role. Roles that share slices have adjacent ranks."""
    parts, firsts, size, problem = blueprint.by_slice(), {}, 0, ""
    roles = tuple(role for part in parts.values() for role in part)
    for role in roles:
        firsts[role.name], size = size, size + role.count
    if size > MAX_JOB_NODES:
        size, problem = MAX_JOB_NODES, f"its size, which is above {MAX_JOB_NODES:,}"
    elif len(parts) > MAX_ROLES:
        problem = f"its roles, which ask for more than {MAX_ROLES} sizes of slice"
    name = f"{blueprint.meta.namespace}/{blueprint.meta.name}{group and '-'}{group}"
    gang = Gang(**asdict(blueprint), name=name, size=size, recurs=bool(group), problem=problem)
    return replace(gang, roles=roles), firsts


def _of_pod(pod: Pod) -> Gang:
    meta = pod.metadata
    gang = Gang(PLAIN_PODS, meta, name=f"{meta.namespace}/{meta.name}", size=1, pods=[(0, pod)])
    return replace(gang, fragile=_fragility([pod]), ending=_ending([pod]))


def _fragility(pods: list[Pod]) -> str:
    for pod in pods:
        if (owner := pod.metadata.controller) is None:
            return "its pods have no controller that would create them again"
        if owner.kind not in _REPLACE_PODS:
            return f"Rackward cannot tell that its {owner.kind[:60]} would create a pod again"
    return ""


def _ending(pods: Iterable[Pod]) -> Ending:
    """With no workload to say so, a gang has ended when all its pods have."""
    phases = {pod.status.phase for pod in pods}
    if phases and phases <= {"Succeeded", "Failed"}:
        return "failed" if "Failed" in phases else "finished"
    return ""
