"""Undoes what Rackward has set for a pool, from the marks on Kubernetes alone."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from rackward.adapters.base.protocol import Mark
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.fences import mark_on, own_taints, set_taint, stays_barred
from rackward.adapters.kubernetes.act.gates import split_by_capacity, ungate_command, ungate_whole
from rackward.adapters.kubernetes.act.job_restart import finish_restart
from rackward.adapters.kubernetes.act.reconcile import finish_deletions
from rackward.adapters.kubernetes.act.surplus import restore, why_left_small
from rackward.adapters.kubernetes.act.tas_pause import paused_in, resume
from rackward.adapters.kubernetes.act.validation import end_tests
from rackward.adapters.kubernetes.api.objects import Node, Pod
from rackward.adapters.kubernetes.observe import validation
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.jobs import job_name
from rackward.events.settings import DEFAULT_POOL


def abandoned(observed: KubeView, chosen: Callable[[str], bool]) -> list[Pod]:
    """Pods of these gangs that were taken from their Jobs, and that nothing else would delete."""
    pods = (pod for name, own in observed.pods.leftovers.items() if chosen(name) for pod in own)
    return [pod for pod in pods if names.RETIRED in pod.metadata.labels]


def awaits_pods(gang: Gang) -> bool:
    """Whether its controller is about to create pods, which will have the gate."""
    resting = gang.ending or gang.suspended or gang.staged
    return gang.placer == "rackward" and gang.replaced and gang.missing > 0 and not resting


async def undo(
    cache: ClusterCache,
    observed: KubeView,
    pool: str,
    pool_of: Callable[[Gang], str],
    return_nodes: bool,
    now: float,
    patient: bool,
) -> bool:
    """Whether there was anything to undo. While `patient`, gangs wait for those that get back their size."""

    def lifted(node: Node) -> bool:
        mark = mark_on(node)
        return mark is not None and mark.pool in (pool, "") and (return_nodes or not stays_barred(node))

    tests = [pod for pod in observed.tests if validation.pool_of(pod) == pool]
    await end_tests(cache, observed, tests)
    ending = not all(validation.is_stuck(pod, now) for pod in tests)
    fenced = list(filter(lifted, observed.nodes.values()))
    await writes.for_each(fenced, lambda node: set_taint(cache, node, "", None))
    resized = [gang for gang in observed.gangs.values() if gang.lacks or gang.restoring]
    restoring = await restore(cache, observed, [gang for gang in resized if pool_of(gang) == pool], lifted)
    if restoring and patient:
        return True  # a gang that waits would take the nodes of one that is starting again
    records = [record for record in observed.records.values() if record.pool == pool and not record.restoring]
    unfinished = [record for record in records if record.replacing or record.begun > record.generation]
    for record in unfinished:
        if record.replacing:
            await finish_restart(cache, record)
        else:
            await writes.save(cache, replace(record, begun=record.generation, nodes=()))
    left = abandoned(
        observed, lambda name: name not in observed.gangs or pool_of(observed.gangs[name]) == pool
    )
    left = [pod for pod in left if pod.metadata.deletion_timestamp is None]
    await finish_deletions(cache, observed, left, now, hurry=True)
    paused = [quota for gang, quota in paused_in(observed) if pool_of(gang) == pool]
    await resume(cache, paused)
    gated = [gang for gang in observed.gated if pool_of(gang) == pool]
    ungated = await ungate_whole(cache, observed, gated, lifted)
    return bool(ungated or fenced or unfinished or left or ending or paused or restoring)


def _shrunk(observed: KubeView, gang: Gang) -> Mark:
    text = f"{gang.name}: its size of {gang.size} pods, where it asked for {gang.asked}"
    if why := why_left_small(observed, gang, lambda node: not stays_barred(node)):
        text += (
            f", since {why}. The others stay gated, and it completes only while Rackward or its watchdog "
            "runs. For its full size, release again once that has changed, or create it again"
        )
    else:
        text += ", by starting all its pods again"
    return Mark(observed.pool_of(gang), text, stays=bool(why), is_job=True)


def marks_in(observed: KubeView) -> Iterator[Mark]:
    for name, node in sorted(observed.nodes.items()):
        if mark := mark_on(node):
            keys = own_taints(node)
            what = f"taint {keys[0]} ({mark.why})" if keys else f"annotation {names.FENCE}"
            text = f"{name}: the {what}"
            if stays := stays_barred(node):
                text += f". To return it: kubectl taint node {name} {names.BARRED}-"
            yield Mark(mark.pool or DEFAULT_POOL, text, stays)
    for pod in observed.tests:
        if not pod.metadata.deletion_timestamp:
            text = f"{validation.node_of(pod)}: the pod {pod.metadata.name}, which tests it"
            yield Mark(validation.pool_of(pod), text)
    for record in observed.records.values():
        if record.replacing or record.restoring or record.begun > record.generation:
            yield Mark(record.pool, f"{job_name(record.job)}: an unfinished start, stop or move")
    for name, pods in observed.pods.leftovers.items():
        left = (p for p in pods if names.RETIRED in p.metadata.labels and not p.metadata.deletion_timestamp)
        if count := len(list(left)):
            pool = observed.pool_of(observed.gangs[name]) if name in observed.gangs else DEFAULT_POOL
            yield Mark(pool, f"{name}: {count} of its pods were replaced, and are yet to be deleted")
    for gang, quota in paused_in(observed):
        yield Mark(observed.pool_of(gang), f"{gang.name}: the deactivation of Workload {quota.metadata.name}")
    goes, held = split_by_capacity(observed, observed.gated, lambda node: not stays_barred(node))
    for gang in goes:
        yield Mark(observed.pool_of(gang), f"{gang.name}: the gate on {len(gang.gated)} of its pods")
    for gang in held:
        why = (
            "there is no room for them all" if gang.is_wanted else "its workload is ending or cannot be read"
        )
        text = f"{gang.name}: the gate on {len(gang.gated)} of its pods, since {why}"
        text += f". To let it start in part: {ungate_command(gang)}"
        yield Mark(observed.pool_of(gang), text, stays=True, is_job=True)
    yield from (_shrunk(observed, gang) for gang in observed.gangs.values() if gang.lacks and gang.is_wanted)
    named = {gang.name for gang in held}
    for gang in observed.gangs.values():
        if gang.ending or gang.name in named:
            continue
        written = any(map(has_gate, gang.templates))
        # Where a gang is known by its pods alone, their marks show a gate, which may have been injected.
        by_pods = not gang.has_workload or gang.kind.group_label
        if written or (by_pods and gang.placer == "rackward" and gang.replaced):
            gate = "the gate in its pod template" if written else "the gate, if that is in its pod template"
            text = f"{gang.name}: {gate}, so a pod that replaces one of its own waits"
            text += " until Rackward, its watchdog or another `rackward release` runs"
            yield Mark(observed.pool_of(gang), text, stays=True, is_job=True)
    if observed.guard and (
        pools := {record.pool for record in observed.records.values()} - observed.released
    ):
        yield Mark(min(pools), f"the admission policy {names.GUARD}")
