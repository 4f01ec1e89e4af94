"""Removes the scheduling gate without pinning, but only from gangs that have room to start whole."""

import json
from collections.abc import Callable

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.api.objects import Node
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.capacity import Capacity
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_live
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.observe.workloads.kinds import KINDS

# A Job's comes last, since other kinds make their pods through Jobs.
_SELECTORS = ((names.GANG,), *(kind.selector for kind in reversed(KINDS) if kind.selector))


def split_by_capacity(
    observed: KubeView, gated: list[Gang], opened: Callable[[Node], bool]
) -> tuple[list[Gang], list[Gang]]:
    """Those that may be ungated, and those that could not run whole."""
    if not gated:
        return [], []
    room = Capacity(observed, opened)
    for pod in observed.every_pod:
        if is_live(pod) and not (pod.spec.node_name or pod.spec.scheduling_gates):
            room.take([pod])
    goes, stays = list[Gang](), list[Gang]()
    for gang in sorted(gated, key=lambda gang: -gang.gated[0].spec.priority):
        pods = [*gang.gated, *gang.examples[-1:] * gang.missing]
        # If part of a gang runs already, gating the rest would only keep it incomplete.
        begun = gang.placer == "kueue" or not all(has_gate(pod) for _, pod in gang.live)
        (goes if gang.is_wanted and (room.take(pods) or begun or len(pods) == 1) else stays).append(gang)
    return goes, stays


async def ungate_whole(
    cache: ClusterCache, observed: KubeView, gated: list[Gang], opened: Callable[[Node], bool]
) -> list[Gang]:
    """Returns those that had room. They keep their mark, so that Rackward repairs them after a resume."""
    goes, _ = split_by_capacity(observed, gated, opened)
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
