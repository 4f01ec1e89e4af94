"""Ungates a gang's pods onto their ranks' nodes. That cannot be undone, so only where the node takes them."""

from collections.abc import Sequence

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.devices.compute_domain import LABEL
from rackward.adapters.kubernetes.observe.devices.fit import device_refusal, in_other_domain
from rackward.adapters.kubernetes.observe.exclusive import selector_for
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_leaving
from rackward.adapters.kubernetes.observe.kueue import has_kueues_gate
from rackward.adapters.kubernetes.observe.pod_fit import as_written, refusal_of
from rackward.adapters.kubernetes.observe.validation import node_of, tests_on
from rackward.adapters.kubernetes.observe.view import KubeView


def closed_nodes(observed: KubeView, gang: Gang, nodes: Sequence[str | None]) -> dict[str, str]:
    """The nodes of ranks that have yet to start which would not take them, and why."""
    live, closed = dict(gang.live), {}
    there = {rank for rank, pod in live.items() if pod.spec.node_name} | gang.succeeded
    for rank, name in enumerate(nodes):
        if rank not in there and name and (node := observed.nodes.get(name)):
            specs = [as_written(live[rank])] if rank in live else gang.shapes.values()
            refusals = [
                refusal_of(node, spec, (names.SPARE, names.HELD)) or device_refusal(observed, spec, node)
                for spec in specs
            ]
            if refusals and all(refusals):
                closed[name] = refusals[0]
    return closed


def awaited_nodes(observed: KubeView, gang: Gang, nodes: Sequence[str | None]) -> dict[str, str]:
    """Those at whose gate a rank waits for another ComputeDomain to leave, and why."""
    gated = ((pod, observed.nodes.get(nodes[rank] or "")) for rank, pod in gang.live if has_gate(pod))
    return {
        node.metadata.name: f"still has the label {LABEL} of another ComputeDomain"
        for pod, node in gated
        if node and in_other_domain(pod.spec, node)
    }


async def pin(cache: ClusterCache, observed: KubeView, gang: Gang, nodes: Sequence[str | None]) -> None:
    """Ungates, in rank order, the gated pods of those ranks that have a node which takes them."""
    if gang.at_check:
        return
    started = {rank for rank, pod in gang.live if not has_gate(pod)}
    # A pin is for good, and Kueue may yet give the pod another flavor, or none.
    gated = {rank: pod for rank, pod in gang.live if rank not in started and not has_kueues_gate(pod)}
    # Beside a test that is still ending, a pod would only go into kube-scheduler's back-off.
    closed = {*closed_nodes(observed, gang, nodes), *map(node_of, tests_on(observed.tests, nodes))}
    ready = [
        (gated[rank], observed.nodes[name])
        for rank in sorted(gated)
        if (name := nodes[rank]) in observed.nodes and name and name not in closed
    ]
    await writes.evict_preemptible(cache, observed, {node.metadata.name for _, node in ready})
    ready = [(pod, node) for pod, node in ready if not in_other_domain(pod.spec, node)]
    await writes.for_each(
        ready, lambda each: writes.ungate(cache, each[0], gang.name, each[1], gang.marks(each[0]))
    )
    followers = [pod for pod in gang.followers if has_gate(pod) and not is_leaving(pod) and not gang.problem]
    first = observed.nodes.get(next(iter(nodes), None) or "")
    free = [(pod, within) for pod in followers if (within := selector_for(gang, pod, first)) is not None]
    await writes.for_each(free, lambda each: writes.ungate(cache, each[0], within=each[1]))
