"""Starts the pods that were added to a running gang, beside those of their slices."""

from collections import Counter
from collections.abc import Mapping

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.fences import own_taints
from rackward.adapters.kubernetes.act.pins import pin
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_pinned, unschedulable
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.roles import slices_of
from rackward.files.messages import first_few
from rackward.state.cluster import Cluster
from rackward.state.records import Job


def stuck_pods(gang: Gang) -> list[Pod]:
    """Those that kube-scheduler does not bind to the node that they were pinned to."""
    return [pod for _, pod in gang.live if is_pinned(pod) and unschedulable(pod)] if gang.replaced else []


async def replace_stuck(
    cache: ClusterCache, observed: KubeView, cluster: Cluster, gang: Gang, stuck: list[Pod]
) -> None:
    """Where the node was taken first, or failed. A pin cannot be undone, but the pod has never run."""
    for pod in stuck:
        if (node := cluster.nodes.get(_node_of(observed, pod))) is None or not node.free:
            await writes.retire(cache, pod, gang.name)
            await writes.delete_pod(cache, pod, 0)


async def grow(cache: ClusterCache, observed: KubeView, cluster: Cluster, job: Job, gang: Gang) -> None:
    """A pod for whose slice no rack has room is left to kube-scheduler."""
    there = {rank: name for rank, pod in gang.live if not has_gate(pod) and (name := _node_of(observed, pod))}
    idle = _idle_nodes(observed, cluster, job, {*there.values()})
    nodes = choose_nodes(job, there, idle, observed.rack_of, cluster.pool_of(job).policy.spares)
    homeless = [pod for rank, pod in gang.live if has_gate(pod) and nodes[rank] is None]
    if message := why_partly_placed(gang):
        await writes.emit_event(cache, gang, "NotPlaced", message, job.id, warn=True)
    else:
        where = "No rack has room for some of its slices, so kube-scheduler places their pods"
        where = where if homeless else "The added pods go to the racks of their slices"
        message = f"It now has {gang.size} pods, and Rackward stops none that run. {where}"
        await writes.emit_event(cache, gang, "Resized", message, f"{job.id} {where}", warn=bool(homeless))
    await pin(cache, observed, gang, nodes)
    loose = [*homeless, *(pod for pod in gang.followers if gang.problem and pod in gang.gated)]
    await writes.for_each(loose, lambda pod: writes.ungate(cache, pod, gang.name, marks=gang.marks(pod)))


def why_partly_placed(gang: Gang) -> str:
    """Names the templates that lack the gate which others have. Where it is injected, only pods show it."""
    gated = {rank for rank, pod in gang.pods if has_gate(pod) or names.PINNED in pod.metadata.annotations}
    started, first, bare = {rank for rank, _ in gang.live} - gated, 0, []
    for role in gang.roles:
        ranks, first = range(first, first + role.count), first + role.count
        if not has_gate(role.template) and gated.isdisjoint(ranks) and not started.isdisjoint(ranks):
            bare.append(role.name)
    if len(bare) in (0, len(gang.roles)):
        return ""
    which = f"template {bare[0]} has" if len(bare) == 1 else f"templates {first_few(bare)} have"
    return (
        f"Its {which} GPUs and no gate, so kube-scheduler places those pods, in any rack. "
        f"Create it again with the scheduling gate {names.GATE} on each template with GPUs"
    )


def choose_nodes(
    job: Job, there: Mapping[int, str], idle: Mapping[str, list[str]], rack_of: Mapping[str, str], spares: int
) -> list[str | None]:
    """For the ranks that are not `there`. A new slice gets a rack of the gang's, or else the fullest."""
    nodes: list[str | None] = [None] * job.spec.nodes
    taken, used = set[str](), {rack_of.get(name, "") for name in there.values()}
    slices = [[rank for rank in ranks if rank not in there] for ranks in slices_of(job.roles, len(nodes))]
    for wanted in sorted(filter(None, slices), key=lambda ranks: len(ranks) == len(job.ranks_of(ranks[0]))):
        peers = Counter(rack_of.get(there[rank], "") for rank in job.ranks_of(wanted[0]) if rank in there)
        limits, choices = job.limits_at(wanted[0]), []
        for rack in [peers.most_common(1)[0][0]] if peers else idle:
            left = [name for name in idle.get(rack, ()) if name not in taken]
            suited = [name for name in left if limits.allows(rack, name) and name not in job.excluded]
            if min(len(suited), len(left) - spares * (not job.no_spares)) >= len(wanted):
                choices.append(((rack in used) == job.spec.spread, len(left), rack, suited))
        if choices:
            *_, rack, suited = min(choices)
            used.add(rack)
            for rank, name in zip(wanted, suited, strict=False):
                nodes[rank] = name
                taken.add(name)
    return nodes


def _node_of(observed: KubeView, pod: Pod) -> str:
    name = pod.spec.node_name or pod.spec.node_selector.get(names.HOSTNAME, "")
    if not name or name in observed.nodes:
        return name
    return next(
        (n for n, node in observed.nodes.items() if node.metadata.labels.get(names.HOSTNAME) == name), ""
    )


def _idle_nodes(observed: KubeView, cluster: Cluster, job: Job, own: set[str]) -> dict[str, list[str]]:
    """By rack, with the spares. Those that are held for a gang that waits are left out."""
    racks = cluster.racks.keys() if job.terms.racks is None else cluster.racks.keys() & job.terms.racks
    open_racks = (
        rack for name in racks if (rack := cluster.racks[name]).pool == job.pool and not rack.closed
    )
    idle = {}
    for rack in open_racks:
        free = (name for name in rack.nodes if cluster.nodes[name].free and name in observed.nodes)
        taints = {name: {*own_taints(observed.nodes[name])} for name in free if name not in own}
        idle[rack.name] = sorted(
            (n for n in taints if taints[n] <= {names.SPARE}), key=lambda n: bool(taints[n])
        )
    return idle
