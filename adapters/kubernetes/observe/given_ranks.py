"""Indexes for pods that have none of their own. A pod keeps its index, so its replacement gets that one."""

from collections.abc import Collection, Iterable, Mapping

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.gangs import has_gate, is_leaving, is_live
from rackward.adapters.kubernetes.observe.workloads.blueprint import number_on


def give_indexes(
    pods: Iterable[Pod], count: int, before: Mapping[str, int], taken: Collection[int] = ()
) -> dict[str, int]:
    """By uid, for the pods of one role. A pod for which none below `count` is left is not in the result.

    `before` is the last result, which serves for pods that Rackward has not marked.
    """
    used, given = set(taken), dict[str, int]()
    wishes = [(pod, _own_index(pod, count, before)) for pod in sorted(pods, key=_age)]
    for gated in (False, True):  # a pod that has a node never loses its index to one that has none
        own = [(pod.metadata.uid, wish) for pod, wish in wishes if _counts(pod) and has_gate(pod) == gated]
        for uid, wish in own:
            if wish is not None and wish not in used:
                used.add(given.setdefault(uid, wish))
        free = (index for index in range(count) if index not in used)
        given.update(zip([uid for uid, _ in own if uid not in given], free, strict=False))
        used.update(given.values())
    # A pod that is going may still be on its node, so it shares the index with its replacement.
    free = (index for index in range(count) if index not in used)
    for pod, wish in wishes:
        if not _counts(pod) and (index := next(free, None) if wish is None else wish) is not None:
            given[pod.metadata.uid] = index
    return given


def _counts(pod: Pod) -> bool:
    """Its controller does not replace a pod that has succeeded."""
    return is_live(pod) or (pod.status.phase == "Succeeded" and not is_leaving(pod))


def _age(pod: Pod) -> tuple[str, str]:
    return pod.metadata.created, pod.metadata.name


def _own_index(pod: Pod, count: int, before: Mapping[str, int]) -> int | None:
    marked = None if has_gate(pod) else number_on(pod, names.INDEX)
    return next((n for n in (marked, before.get(pod.metadata.uid)) if n is not None and n < count), None)
