"""What becomes of the pods that a shrunken gang does without, when it finishes or its pool is released."""

import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rackward.adapters.base.opt_in import is_yes
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.pins import pin
from rackward.adapters.kubernetes.api.objects import Node, Pod
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.capacity import Capacity
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_live
from rackward.adapters.kubernetes.observe.pod_fit import as_written, refusal_of, requests_of
from rackward.adapters.kubernetes.observe.records import Record
from rackward.adapters.kubernetes.observe.sizes import outsized, record_of, why_fixed
from rackward.adapters.kubernetes.observe.terms import spec_of
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.groups import grouped

_LONGEST_GRACE = 30  # a release has a minute


def not_needed(gang: Gang) -> list[Pod]:
    """Once all its ranks have succeeded, these would keep its workload from completing."""
    done = gang.lacks and len(gang.succeeded) == gang.size
    return [pod for pod in gang.surplus if is_live(pod) and has_gate(pod)] if done else []


async def complete(cache: ClusterCache, gang: Gang) -> None:
    why = f"It never ran, since the workload finished with {gang.size} of its {gang.asked} pods"
    await writes.for_each(not_needed(gang), lambda pod: writes.succeed(cache, pod, "NotNeeded", why))


async def restore(
    cache: ClusterCache, observed: KubeView, gangs: Sequence[Gang], opened: Callable[[Node], bool]
) -> bool:
    """A step of a release towards their full sizes, for one gang at a time. Whether there was one to take."""
    for gang in sorted(gangs, key=lambda each: not each.restoring):
        if not (gang.restoring or gang.lacks) or (record := record_of(observed, gang)) is None:
            continue
        if gang.restoring:
            await _start_again(cache, observed, gang, record)
        elif not_needed(gang):
            await complete(cache, gang)
        elif not why_left_small(observed, gang, opened):
            nodes = (*record.nodes, *_added_nodes(observed, gang, record, opened))
            await writes.save(cache, replace(record, nodes=nodes, restoring=True))
            message = f"Its pool is released, so it starts again with all its {gang.asked} pods"
            await writes.emit_event(cache, gang, "Resized", message, f"{record.job} {record.begun} released")
        else:
            continue
        return True
    return False


def why_left_small(observed: KubeView, gang: Gang, opened: Callable[[Node], bool]) -> str:
    """Why a release does not start a shrunken gang again at its full size."""
    record = record_of(observed, gang)
    if record is None or not record.nodes or not gang.is_wanted:
        return "it is being changed"
    if not is_yes(gang.annotations.get(f"{names.PREFIX}restart-safe", "")):
        return "it is not restart-safe"
    if _grace(gang, gang.examples[0]) > _LONGEST_GRACE:
        return f"it may take longer to save than the {_LONGEST_GRACE} s that a release can wait"
    if obstacle := why_fixed(observed, gang, None):
        return obstacle
    if any(pod.spec.resource_claims or _vies(pod, gang) for pod in observed.unschedulable):
        return "pending pods might take its nodes if it started again"
    own, spec = [observed.nodes.get(name or "") for name in record.nodes], as_written(gang.examples[0])
    if not all(node and not refusal_of(node, spec, names.TAINTS if opened(node) else ()) for node in own):
        return "one of its nodes would not take it back"
    return (
        "" if _added_nodes(observed, gang, record, opened) else "the racks have no room for its other slices"
    )


def _vies(pod: Pod, gang: Gang) -> bool:
    """Whether both ask for one extended resource, such as GPUs."""
    return any("/" in name for name in requests_of(pod.spec) & requests_of(gang.examples[0].spec))


def _added_nodes(observed: KubeView, gang: Gang, record: Record, opened: Callable[[Node], bool]) -> list[str]:
    """For all that it lacks, each slice in one rack, or else none."""
    room, pod, size = Capacity(observed, opened), gang.examples[0], record.slice or gang.lacks
    taken = {name for each in observed.records.values() for name in each.nodes}
    free = (n for n in sorted(observed.rack_of) if n not in taken and room.fits(pod, observed.nodes[n]))
    racks = sorted(grouped((observed.rack_of[name], name) for name in free).values(), key=len)
    nodes = [name for rack in racks for name in rack[: len(rack) - len(rack) % size]]
    return nodes[: gang.lacks] if len(nodes) >= gang.lacks else []


async def _start_again(cache: ClusterCache, observed: KubeView, gang: Gang, record: Record) -> None:
    if gang.is_wanted and (old := outsized(observed, gang)):
        await replace_pods(cache, gang, old)
    elif not (gang.is_wanted and gang.missing):
        await pin_restored(cache, observed, gang)
        await writes.save(cache, replace(record, restoring=False))


async def pin_restored(cache: ClusterCache, observed: KubeView, gang: Gang) -> None:
    """To the nodes that a release has chosen for it."""
    if gang.is_wanted and (record := record_of(observed, gang)) and not outsized(observed, gang):
        await pin(cache, observed, gang, record.nodes)


def _grace(gang: Gang, pod: Pod) -> int:
    return max(math.ceil(spec_of(gang)[0].checkpoint_time or pod.spec.termination_grace_period_seconds), 1)


async def replace_pods(cache: ClusterCache, gang: Gang, pods: Sequence[Pod]) -> None:
    """With the time to save that their owner asked for."""
    if not (there := [pod for pod in pods if pod.metadata.deletion_timestamp is None]):
        return
    grace = _grace(gang, there[0])
    # All first: a rank that crashes on losing a peer would count against the Job's backoffLimit.
    await writes.for_each(there, lambda pod: writes.retire(cache, pod, gang.name))
    await writes.for_each(there, lambda pod: writes.delete_pod(cache, pod, grace))
