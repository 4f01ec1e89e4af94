"""Keeps each node's faults, and which of them were not its own."""

from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.events.facts import GRAVE
from rackward.state.cluster import Cluster
from rackward.state.doubt import is_doubted, source_of
from rackward.state.fold.intent import edit_node
from rackward.state.records import Fault, Node, Shared
from rackward.state.views import in_planned_downtime

KEPT_FAULTS = 32


def count_fault(cluster: Cluster, node: Node, event: d.Verdict, ref: str, was_failed: bool) -> None:
    """A node has one fault for each time that it goes out of service, whatever verdicts follow."""
    now = cluster.time
    if isinstance(event, d.NodeFailed):
        if event.confirmed and not event.by_test and node.faulted and node.faults[-1].shared == "burst":
            node.faults = (*node.faults[:-1], replace(node.faults[-1], shared=""))
        is_fault = not was_failed
    else:
        is_fault = isinstance(event, d.NodeDrained) and _drains_for_a_fault(cluster, node)
    if not is_fault or (node.faulted and not node.quarantined) or in_planned_downtime(cluster, node, now):
        return
    shared = _switch(node)
    if not shared and isinstance(event, d.NodeFailed) and node.rack and not event.by_test:
        shared = "rack" if cluster.racks[node.rack].incident else "burst" if is_doubted(cluster, node) else ""
    node.faults, node.faulted = (*node.faults[1 - KEPT_FAULTS :], Fault(now, ref, node.reason, shared)), True


def _drains_for_a_fault(cluster: Cluster, node: Node) -> bool:
    """Slurm and Kubernetes have nodes emptied for upgrades too, and a provider for its maintenance."""
    host = cluster.ledger.source.name if cluster.ledger.source else ""
    return any(
        signal.severity == "drain" and signal.due is None and (signal.latched or source_of(name) != host)
        for name, signal in node.signals.items()
    )


def _switch(node: Node) -> Shared:
    grave = (each for each in node.signals.values() if each.severity in GRAVE)
    return next((each.fabric for each in grave if each.switch and each.fabric), "")


def excuse(cluster: Cluster, node: Node, shared: Shared, since: float = 0.0) -> None:
    """The node's latest fault was part of something larger. A switch says more than a rack or a burst."""
    last = node.faults[-1] if node.faults else None
    if last and last.at >= since and (not last.shared or shared in ("nvlink", "network")):
        edit_node(cluster, node.name).faults = (*node.faults[:-1], replace(last, shared=shared))


def blame_switch(cluster: Cluster, event: d.SwitchBlamed, ref: str) -> None:
    for node in (edit_node(cluster, name) for name in event.nodes):
        own = {name: each for name, each in node.signals.items() if each.fabric == event.fabric}
        for name, signal in own.items():
            node.signals[name] = replace(signal, switch=signal.switch or event.incident or ref)
        if grave := [signal.since for signal in own.values() if signal.severity in GRAVE]:
            since = min(grave)
            excuse(cluster, node, event.fabric, since)
            node.failures = tuple(at for at in node.failures if at < since)
