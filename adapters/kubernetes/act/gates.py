"""Removes the scheduling gate without pinning, but only from gangs that have room to start whole."""

import json
from collections.abc import Callable, Container

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.api.objects import Node, Pod
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.capacity import Capacity
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_live
from rackward.adapters.kubernetes.observe.sizes import outsized
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS

# A Job's comes last, since other kinds make their pods through Jobs.
_SELECTORS = ((names.GANG,), *(kind.selector for kind in reversed(KINDS) if kind.selector))


def _to_come(gang: Gang) -> list[Pod]:
    """A stand-in for each pod that its controller has yet to create."""
    if len(gang.roles) < 2 or not gang.missing:
        return gang.examples[-1:] * gang.missing
    there = {rank for rank, _ in gang.live} | gang.succeeded
    templates = (role.template for role in gang.roles for _ in range(role.count))
    return [
        template for rank, template in zip(range(gang.size), templates, strict=False) if rank not in there
    ]


def _has_begun(gang: Gang) -> bool:
    """If part of a gang runs already, gating the rest would only keep it incomplete."""
    pods = [pod for _, pod in gang.live] or list(filter(is_live, gang.followers))
    return not all(map(has_gate, pods))


def split_by_capacity(
    observed: KubeView, gated: list[Gang], opened: Callable[[Node], bool], pinned: Container[str] = ()
) -> tuple[list[Gang], list[Gang]]:
    """Those that may be ungated, and those that could not run whole.

    Gangs that have begun, or were `pinned` since the view, first get room for all their pods, made or not.
    """
    if not gated:
        return [], []
    room = Capacity(observed, opened)
    for pod in observed.every_pod:
        if is_live(pod) and not (pod.spec.node_name or pod.spec.scheduling_gates):
            room.take([pod])
    begun = {gang.name for gang in gated if gang.placer == "kueue"}
    promised = False  # whether some of the room that looks free is for pods that do not exist yet
    for gang in observed.gangs.values():
        if gang.is_wanted and (gang.name in begun or gang.name in pinned or _has_begun(gang)):
            begun.add(gang.name)
            for pod in gang.gated:
                room.take([pod])
            for pod in _to_come(gang) if gang.replaced else ():
                promised |= room.take([pod])
    goes, stays = list[Gang](), list[Gang]()
    for gang in sorted(gated, key=lambda gang: -gang.gated[0].spec.priority):
        pods = [*gang.gated, *_to_come(gang)]
        ready = gang.is_wanted and not (gang.restoring or outsized(observed, gang))
        may = ready and (gang.name in begun or room.take(pods) or (len(pods) == 1 and not promised))
        promised |= may and gang.name not in begun and gang.missing > 0
        (goes if may else stays).append(gang)
    return goes, stays


async def ungate_whole(
    cache: ClusterCache,
    observed: KubeView,
    gated: list[Gang],
    opened: Callable[[Node], bool],
    pinned: Container[str] = (),
) -> list[Gang]:
    """Returns those that had room. They keep their mark, so that Rackward repairs them after a resume."""
    goes, _ = split_by_capacity(observed, gated, opened, pinned)
    pods = [(pod, gang.name, None, gang.marks(pod)) for gang in goes for pod in gang.gated]
    await writes.for_each(pods, lambda each: writes.ungate(cache, *each))
    return goes


def ungate_command(gang: Gang) -> str:
    """What an operator runs to let it start in part. It needs no Rackward."""
    meta = gang.gated[0].metadata
    kubectl = f"kubectl -n {meta.namespace}"
    patch = json.dumps({"spec": {"schedulingGates": [{"name": names.GATE, "$patch": "delete"}]}})
    for keys in _SELECTORS:
        if all(key in meta.labels for key in keys):
            selector = ",".join(f"{key}={meta.labels[key]}" for key in keys)
            return f"{kubectl} get pods -l {selector} -o name | xargs {kubectl} patch -p '{patch}'"
    return f"{kubectl} patch pod {' '.join(pod.metadata.name for pod in gang.gated)} -p '{patch}'"
