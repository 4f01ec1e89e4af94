"""Fences as taints. An annotation beside each says whose it is, and when the watchdog may lift it."""

import math
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.tas_fences import TasFences
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.api.objects import Node, Taint
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.fleet import NATIVE_SIGNALS
from rackward.adapters.kubernetes.observe.tables import Links
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.jobs import job_name
from rackward.events.times import format_time
from rackward.state.cluster import Cluster
from rackward.state.fences import RackFence
from rackward.state.views import stays_out

# By node, key and the job that it is held for: what `TasFences` made of the taint.
Fitted = dict[tuple[str, str, str], str | None]

_TRIES = 5
_FRESH = 0.75  # a mark with this share of its life left is not written again


class Mark(Struct, frozen=True, omit_defaults=True):
    pool: str = ""
    rack: str = ""
    until: int = 0  # 0: it does not lapse
    why: str = ""
    closes_at: float | None = None  # when the maintenance window of its rack opens
    faulty: bool = False  # it neither lapses nor goes with a release
    idle: bool = False  # held for a gang that waits, so a pod of higher priority may have it
    proving: bool = False  # barred only until it has passed the site's test
    value: str = ""  # of a `held` taint that only one gang tolerates


def mark_on(node: Node) -> Mark | None:
    """A taint of Rackward's with no readable mark belongs to no pool, and has lapsed."""
    with suppress(KeyError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(node.metadata.annotations[names.FENCE], type=Mark)
    return Mark(until=1) if own_taints(node) or names.FENCE in node.metadata.annotations else None


def own_taints(node: Node) -> list[str]:
    return [taint.key for taint in node.spec.taints if taint.key in names.TAINTS]


def stays_barred(node: Node) -> bool:
    """An operator who takes the taint off has returned the node."""
    return (mark := mark_on(node)) is not None and mark.faulty and names.BARRED in own_taints(node)


class RackNodes:
    """Finds the nodes that are in a rack or have its mark, so that a fence does not go through all nodes."""

    def __init__(self) -> None:
        self._observed: KubeView | None = None
        self._racks = Links[str, str]()

    def of(self, rack: str, observed: KubeView) -> set[str]:
        changed, self._observed = observed.changes_since(self._observed), observed
        if changed.everything:
            self._racks = Links()
        for name in observed.nodes if changed.everything else changed.nodes:
            node = observed.nodes.get(name)
            mark = mark_on(node) if node and names.FENCE in node.metadata.annotations else None
            self._racks.link(name, {observed.rack_of.get(name, ""), mark.rack if mark else ""} - {""})
        return self._racks.of(rack)


def _needs_taint(cluster: Cluster, name: str) -> bool:
    """Not if Kubernetes keeps pods off it by itself: `kubectl uncordon` must be enough to end a cordon."""
    if (node := cluster.nodes.get(name)) is None or node.pinned:
        return True
    signals = {key for key, signal in node.signals.items() if signal.severity != "watch"}
    return not signals or not signals <= NATIVE_SIGNALS


async def bar_faulty(cache: ClusterCache, observed: KubeView, cluster: Cluster, pool: str) -> None:
    """Before a release, since a pause or an outage may have kept a verdict from its fence."""
    for name, node in cluster.nodes.items():
        ours = node.rack and cluster.racks[node.rack].pool == pool and cluster.pools[pool].mode == "enforce"
        lacks = name in observed.nodes and not stays_barred(observed.nodes[name])
        if ours and lacks and stays_out(cluster, node) and _needs_taint(cluster, name):
            mark = Mark(pool, node.rack, why=node.reason[:300], faulty=True)
            await set_taint(cache, observed.nodes[name], names.BARRED, mark)


async def apply_fence(
    cache: ClusterCache, tas: TasFences, fence: RackFence, now: float, racks: RackNodes
) -> Fitted:
    observed, cluster, fitted = tas.observed, tas.cluster, Fitted()
    own = racks.of(fence.rack, observed)
    wanted = {
        **dict.fromkeys(fence.spares, (names.SPARE, "a spare of its rack")),
        **{name: (names.HELD, f"held for {job_name(job)}") for name, job in fence.held.items()},
        **{name: (names.BARRED, why[:300]) for name, why in fence.barred.items()},
    }
    until = math.ceil(now + fence.lapse_after) if fence.lapse_after else 0
    if fence.closes_at is not None:
        # Until the window opens, the pods that Rackward pins must still get in.
        key, until = names.HELD if now < fence.closes_at else names.BARRED, 0
        closed = (key, f"maintenance from {format_time(fence.closes_at)[:19]}Z")
        rack = (name for name in own if observed.rack_of.get(name) == fence.rack)
        wanted |= {name: closed for name in (*rack, *wanted) if name not in fence.barred}
    changes: list[tuple[Node, str, Mark | None]] = []
    for name in sorted(name for name in {*wanted, *own} if name in observed.nodes):
        node = observed.nodes[name]
        mark = mark_on(node) if name in wanted or names.FENCE in node.metadata.annotations else None
        if name in wanted:
            key, why = wanted[name]
            faulty = name in fence.faulty and _needs_taint(cluster, name)
            holder = cluster.jobs.get(fence.held.get(name, ""))
            idle = holder is not None and holder.phase == "queued" and fence.closes_at is None
            ends = 0 if faulty else until
            value: str | None = ""
            if key != names.BARRED or name in fence.barred:
                about = (name, key, holder.id if holder else "")
                value = fitted[about] = tas.value_for(*about)
            key = "" if value is None else key
            new = Mark(
                fence.pool,
                fence.rack,
                ends,
                why,
                fence.closes_at,
                faulty,
                idle,
                name in fence.proving,
                value or "",
            )
            same = mark is not None and replace(mark, until=ends) == new
            fresh = (
                mark is not None and (now + _FRESH * fence.lapse_after if ends else 0) <= mark.until <= ends
            )
            if not (same and fresh and own_taints(node) == [key] * bool(key)):
                changes.append((node, key, new))
        elif mark is not None and mark.rack == fence.rack:
            changes.append((node, "", None))
    await writes.for_each(changes, lambda change: set_taint(cache, *change))
    return fitted


async def set_taint(cache: ClusterCache, node: Node, key: str, mark: Mark | None) -> None:
    """With no `key`, it lifts the taint. That, or a new key for the same mark, yields to a newer mark."""
    path, before = f"/api/v1/nodes/{node.metadata.name}", mark_on(node)
    for tries_left in reversed(range(_TRIES)):
        taints = [taint for taint in node.spec.taints if taint.key not in names.TAINTS]
        value = names.IDLE if mark and mark.idle else names.PROVING if mark and mark.proving else "true"
        value = mark.value if mark and mark.value and key == names.HELD else value
        taints += [Taint(key=key, value=value, effect="NoSchedule")] if key else []
        text = None if mark is None else msgspec.json.encode(mark).decode()
        # The patch replaces the list of taints, so it must not pass over another's change.
        meta = {"resourceVersion": node.metadata.resource_version, "annotations": {names.FENCE: text}}
        patch = {"metadata": meta, "spec": {"taints": taints}}
        try:
            if reply := await cache.api.call_unless([404], "PATCH", path, patch):
                cache.wrote(cache.nodes, reply)
            return
        except ApiError as error:
            if error.status != 409 or not tries_left:
                raise
        node = await cache.newer_than(cache.nodes, node) or node
        if (not key or mark == before) and mark_on(node) != before:
            return
