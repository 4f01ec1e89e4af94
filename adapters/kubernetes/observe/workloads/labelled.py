"""Pods that are a gang by their label. Whatever owns them, their annotations say how many they are."""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from rackward.adapters.base.opt_in import node_count
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_leaving, is_live
from rackward.adapters.kubernetes.observe.given_ranks import give_indexes
from rackward.adapters.kubernetes.observe.workloads.blueprint import PLAIN_PODS, Ending, number_on
from rackward.adapters.kubernetes.observe.workloads.job import COMPLETION_INDEX

Stray = tuple[Pod, str]  # with what keeps it from running

_INDEXES = (COMPLETION_INDEX, "apps.kubernetes.io/pod-index")
_REPLACE_PODS = ("Job", "ReplicaSet", "ReplicationController", "StatefulSet")


def size_asked(pod: Pod) -> int:
    """0 if it does not say."""
    return node_count(pod.metadata.annotations.get(names.NODES, "").strip())


def of_pod(pod: Pod) -> Gang:
    meta = pod.metadata
    gang = Gang(PLAIN_PODS, meta, name=f"{meta.namespace}/{meta.name}", size=1, pods=[(0, pod)])
    return replace(gang, fragile=_fragility([pod]), ending=_ending([pod]))


def of_label(
    name: str, pods: list[Pod], uses_gpus: Callable[[Pod], bool], before: Mapping[str, int]
) -> tuple[Gang, list[Stray]]:
    """The gang, which may have no ranks yet, and the pods that have no place in it."""
    pods = sorted(pods, key=lambda pod: (pod.metadata.created, pod.metadata.name))
    sizes = {size_asked(pod) for pod in list(filter(is_live, pods)) or pods}
    meta, size = replace(pods[0].metadata, annotations={}), max(*sizes, 1)
    gang = Gang(PLAIN_PODS, meta, name=name, size=size, recurs=True, fragile=_fragility(pods))
    unranked, strays = _add_ranked(gang, pods, uses_gpus)
    given = give_indexes(unranked, size, before, {rank for rank, _ in gang.live})
    gang.pods.extend((given[pod.metadata.uid], pod) for pod in unranked if pod.metadata.uid in given)
    extra = [pod for pod in unranked if pod.metadata.uid not in given]
    problem = next((why for pod, why in strays if is_live(pod) and gang.missing), "")
    if len(sizes) > 1 or 0 in sizes:
        problem = f"its annotation {names.NODES}: set it on each pod to the number of pods in the gang"
    if sizes == {0}:  # there is one thing to correct, so it is one job
        gang.followers.extend(extra)
    else:
        has = f"has its {size} pod{'s' * (size > 1)} already"
        full = f"the size of the gang {name}, which {has}: raise {names.NODES} on them all"
        strays += ((pod, full) for pod in extra)
    if not gang.pods:
        strays += ((pod, f"the gang {name}, which has no pod with GPUs yet") for pod in gang.followers)
    return replace(gang, given=given, problem=problem, ending=_ending(pod for _, pod in gang.pods)), strays


def _add_ranked(
    gang: Gang, pods: list[Pod], uses_gpus: Callable[[Pod], bool]
) -> tuple[list[Pod], list[Stray]]:
    """Returns the pods that have no rank of their own, and those that have a wrong one."""
    unranked, wrong, taken = list[Pod](), list[Stray](), dict[int, str]()
    owners = {owner.name for pod in filter(uses_gpus, pods) if (owner := pod.metadata.controller)}
    indexes = _INDEXES if len(owners) < 2 else ()  # those of two workloads would both start at 0
    for pod in sorted(pods, key=has_gate):
        meta = pod.metadata
        given = names.INDEX in meta.annotations
        written = not given and (names.RANK in meta.annotations or names.RANK in meta.labels)
        rank = None if given else number_on(pod, names.RANK, *indexes)
        if rank is not None and rank < gang.size and not (rank in taken and is_live(pod)):
            gang.pods.append((rank, pod))
            taken |= {rank: meta.name} if is_live(pod) else {}
        elif not uses_gpus(pod):
            gang.followers.append(pod)
        elif rank is None and not written:
            unranked.append(pod)
        elif written:
            fix = (
                f"{taken[rank]} has that rank, so use another"
                if rank in taken
                else f"use 0 to {gang.size - 1}"
            )
            wrong.append((pod, f"the annotation {names.RANK} of {meta.name}: {fix} or leave it out"))
        else:
            wrong.append((pod, f"the index of {meta.name}, which is taken or not below its {names.NODES}"))
    return unranked, wrong


def _fragility(pods: list[Pod]) -> str:
    for pod in pods:
        if (owner := pod.metadata.controller) is None:
            return "its pods have no controller that would create them again"
        if owner.kind not in _REPLACE_PODS:
            return f"Rackward cannot tell that its {owner.kind[:60]} would create a pod again"
    return ""


def _ending(pods: Iterable[Pod]) -> Ending:
    """With no workload to say so, a gang has ended when all its pods have. A deleted pod has not failed."""
    phases = {"" if is_leaving(pod) and pod.status.phase == "Failed" else pod.status.phase for pod in pods}
    if phases and phases <= {"Succeeded", "Failed"}:
        return "failed" if "Failed" in phases else "finished"
    return ""
