"""Finds the signals that one failed switch has raised on many nodes."""

from collections.abc import Iterator

from rackward.events import decisions as d
from rackward.events.facts import Fabric
from rackward.events.groups import grouped
from rackward.events.reasons import because
from rackward.events.settings import Policy
from rackward.events.times import rough_duration
from rackward.state.cluster import Changes, Cluster
from rackward.state.faults import signals_in_force
from rackward.state.records import Node, Signal
from rackward.state.views import in_planned_downtime

Sign = tuple[Node, Signal]


def blame_switches(cluster: Cluster, changes: Changes, now: float) -> Iterator[d.SwitchBlamed]:
    changed = cluster.signalled if changes.everything else cluster.signalled & changes.nodes
    if not any(s.fabric and not s.switch for name in changed for s in cluster.nodes[name].signals.values()):
        return
    for (fabric, _), signs in grouped(_signs(cluster, now)).items():
        first = signs[0][0]
        policy = cluster.pool_at(first).policy
        for wave in _waves(signs, policy):
            incident = next((signal.switch for _, signal in wave if signal.switch), "")
            new = sorted({node.name for node, signal in wave if not signal.switch})
            if new and (incident or len(new) >= policy.incident_size):
                count, window = len({node.name for node, _ in wave}), rough_duration(policy.fault_window)
                why = because(f"{fabric}_switch", count=count, window=window, rack=first.rack)
                yield d.SwitchBlamed(fabric, tuple(new), incident, cause=wave[-1][1].ref, reason=why)


def _signs(cluster: Cluster, now: float) -> Iterator[tuple[tuple[Fabric, str], Sign]]:
    """Each by what one switch can reach: a rack for NVLink, and for the network the pool."""
    for node in map(cluster.nodes.__getitem__, sorted(cluster.signalled)):
        if node.rack and not in_planned_downtime(cluster, node, now):
            pool = cluster.pool_at(node)
            for _, signal in signals_in_force(node, pool.policy, lambda at: at <= now):
                if signal.fabric and signal.severity != "silent" and not signal.over:
                    yield (
                        (signal.fabric, node.rack if signal.fabric == "nvlink" else pool.name),
                        (node, signal),
                    )


def _waves(signs: list[Sign], policy: Policy) -> list[list[Sign]]:
    """Runs in which each sign came within `fault_window` of the one before."""
    waves: list[list[Sign]] = []
    for sign in sorted(signs, key=lambda sign: sign[1].since):
        if not waves or sign[1].since - waves[-1][-1][1].since > policy.fault_window:
            waves.append([])
        waves[-1].append(sign)
    return waves
