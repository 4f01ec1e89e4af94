"""Deals the pods of a Ray worker group to numbered replicas, each of which is a gang.

KubeRay's own numbers would not do. Without its feature gate `RayMultiHostIndexing` there are none. With it,
a replica that is created again gets the lowest free number, and would lose the nodes that are kept for it.
"""

from collections.abc import Mapping, Sequence
from itertools import count, islice

from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.gangs import has_gate, is_live
from rackward.adapters.kubernetes.observe.workloads.blueprint import number_on
from rackward.events.groups import grouped

REPLICA_NAME = "ray.io/worker-group-replica-name"  # only with `numOfHosts` above 1
REPLICA_INDEX = "ray.io/worker-group-replica-index"
HOST_INDEX = "ray.io/replica-host-index"


def deal(
    pods: Sequence[Pod], size: int, wanted: int, pinned: Mapping[str, int], before: Mapping[int, list[Pod]]
) -> dict[int, list[Pod]]:
    """`pinned` has the replica for which each pod was ungated, by uid, and `before` is the last deal.

    Up to `wanted` replicas are there even with no pods, as they are while KubeRay creates them again.
    """
    was_in = {pod.metadata.uid: number for number, own in before.items() for pod in own} | dict(pinned)
    by_age = sorted(pods, key=lambda pod: (pod.metadata.created, pod.metadata.name))
    bundles = grouped((pod.metadata.labels.get(REPLICA_NAME) or pod.metadata.uid, pod) for pod in by_age)
    table = _Table(size, {number: [] for number in before})
    newcomers = []
    for bundle in bundles.values():
        # Gated pods that belong to no replica of KubeRay's are alike, and go where one is missing.
        settled = [pod for pod in bundle if size == 1 or _is_named(pod) or not has_gate(pod)]
        uids = sorted((pod.metadata.uid for pod in settled), key=lambda uid: uid not in pinned)
        if uids and uids[0] in was_in:
            table.add(was_in[uids[0]], bundle)
        else:
            newcomers.append(bundle)
    others = []
    for bundle in newcomers:
        own = number_on(bundle[0], REPLICA_INDEX) if size == 1 or _is_named(bundle[0]) else None
        if own is not None and own in before and not table.live[own]:
            table.add(own, bundle)
        else:
            others.append((bundle, own))
    for bundle, own in others:
        table.add(table.room_for(bundle, own), bundle)
    return table.with_vacancies(wanted)


def _is_named(pod: Pod) -> bool:
    return REPLICA_NAME in pod.metadata.labels


class _Table:
    def __init__(self, size: int, pods: dict[int, list[Pod]]) -> None:
        self._size, self._pods = size, pods
        self.live = dict.fromkeys(pods, 0)
        self._vacant = iter(sorted(pods))
        self._short: dict[int, None] = {}  # replicas that single pods may join, in order
        self._unused = (number for number in count() if number not in self._pods)

    def add(self, number: int, bundle: list[Pod]) -> None:
        self._pods.setdefault(number, []).extend(bundle)
        self.live[number] = self.live.get(number, 0) + sum(map(is_live, bundle))
        if 0 < self.live[number] < self._size and not _is_named(bundle[0]):
            self._short[number] = None
        else:
            self._short.pop(number, None)

    def room_for(self, bundle: list[Pod], own: int | None) -> int:
        if self._short and not _is_named(bundle[0]):
            return next(iter(self._short))
        for number in self._vacant:
            if not self.live[number]:
                return number
        return own if own is not None and own not in self._pods else next(self._unused)

    def with_vacancies(self, wanted: int) -> dict[int, list[Pod]]:
        # One whose pods are still leaving may be the one that was scaled away.
        vacant = sorted((n for n in self._pods if not self.live[n]), key=lambda n: (bool(self._pods[n]), n))
        lacking = max(wanted - (len(self._pods) - len(vacant)), 0)
        kept = {*vacant[:lacking], *islice(self._unused, max(lacking - len(vacant), 0))}
        return {n: self._pods.get(n, []) for n in sorted(kept | {n for n, own in self._pods.items() if own})}
