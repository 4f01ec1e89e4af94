"""A gang that Kueue's topology-aware scheduling places: where it stands, and what Rackward can do for it.

Kueue replaces a node once it has a taint that the gang does not tolerate, and no pod of the gang runs there.
It looks for another a second later, once. If there is none, or a second node fails, it evicts the gang.
"""

import re
from typing import Literal

from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.api.objects import PodSpec, Taint
from rackward.adapters.kubernetes.observe.gangs import Gang, is_bound, is_leaving
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.kueue_topology import KUEUE
from rackward.adapters.kubernetes.observe.pod_fit import as_written, tolerates

Standing = Literal[
    "admitted",
    "paused",  # Rackward has deactivated its Workload
    "returning",  # evicted for a node's failure or by Rackward, and in Kueue's queue
    "out",  # by the word of Kueue or of its owner, as after a preemption
]

_TAINT_VALUE = re.compile(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII)


def standing_of(quota: Quota | None) -> Standing:
    if quota is None:
        return "out"
    if quota.spec.active is False:
        return "paused" if quota.paused_for else "out"
    if (evicted := quota.evicted_for) is not None:
        return "returning" if evicted in ("NodeFailures", "Deactivated") else "out"
    return "admitted" if quota.is_held else "out"


def is_under_tas(gang: Gang, quota: Quota | None) -> bool:
    """Where only the queue asks for TAS, Kueue takes its marks off the template of a gang that it evicts."""
    if gang.placer == "kueue" or quota is None:
        return gang.placer == "kueue"
    returning = standing_of(quota) == "returning" and gang.placer != "rackward"
    return returning or bool(quota.paused_for) or quota.evicted_for == "NodeFailures"


def pod_specs(gang: Gang) -> list[PodSpec]:
    """As Kueue judges them: from templates, since it never sees what is added to a pod."""
    pods = (*(gang.templates or gang.examples), *gang.followers)
    return [replace(as_written(pod), tolerations=pod.spec.tolerations) for pod in pods]


def own_taint_value(gang: Gang) -> str:
    """A value of the taint `held` that all its pods tolerate, by which nodes are kept for it alone."""
    specs = pod_specs(gang)
    named = (each.value for spec in specs[:1] for each in spec.tolerations if each.key == names.HELD)
    for value in (*named, "true"):
        taint = Taint(key=names.HELD, value=value, effect="NoSchedule")
        usable = value != names.IDLE and _TAINT_VALUE.fullmatch(value)
        if specs and usable and all(tolerates(spec.tolerations, taint) for spec in specs):
            return value
    return ""


def asks_only_for_slices(gang: Gang) -> bool:
    """Kueue 0.19.2 then finds no level at which to look for one node, and evicts the gang instead."""
    return any(
        any(key.startswith(f"{KUEUE}podset-slice-required-topology") for key in asked)
        and not any(f"{KUEUE}podset-{how}-topology" in asked for how in ("required", "preferred"))
        for asked in (pod.metadata.annotations for pod in gang.templates)
    )


def rank_nodes(gang: Gang, quota: Quota | None) -> tuple[str | None, ...]:
    """A rank has lost its node as soon as its pod is deleted, since Kueue does not wait for the end."""
    if (standing := standing_of(quota)) == "returning":
        return ()  # Kueue counts its nodes as free, so the core must hold them now
    admitted = standing == "admitted" and not gang.suspended
    nodes: list[str | None] = [None] * gang.size
    for rank, pod in sorted(gang.pods, key=lambda each: each[1].metadata.created):
        holds = is_bound(pod) or (admitted and pod.status.phase == "Succeeded")
        if holds and not (admitted and is_leaving(pod)) and pod.spec.node_name not in nodes:
            nodes[rank] = pod.spec.node_name or None
    return tuple(nodes) if any(nodes) or admitted else ()
