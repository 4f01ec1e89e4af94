"""The free nodes that a launch outside any scheduler may make standbys, and how it alone gets each.

It names the node as a standby in the log, which keeps every later decision off it. It uses the node only
once the log has shown for a while that no other job came first, and gives way whenever one has.
"""

import asyncio
from collections.abc import Callable, Iterator

from rackward.adapters.registry import CLOUDS
from rackward.files.hostlist import is_plain_host
from rackward.node.launch.rank_table import RankTable, Verdict
from rackward.state.cluster import Cluster
from rackward.state.records import Node
from rackward.state.views import held_nodes

# Slurm and Kubernetes know nothing of such a job, and would start their own work on its nodes.
_ONLY_SCHEDULER = (*CLOUDS, "emulated")
_SETTLE = 3.0  # for a decision that was on its way when the node was named
_AWAITED = Verdict("unusable", "the server has yet to show that it is this job's")


class FreeNodes:
    def __init__(self, table: RankTable, view: Callable[[], tuple[Cluster, str] | None]) -> None:
        """`view` gives the cluster and the job's id, while the log is in reach and has the job."""
        self._table, self._view = table, view
        self._now = asyncio.get_running_loop().time
        self._seen_at: dict[str, float | None] = {}  # by claimed standby: since when the log has shown that
        self._verdicts: dict[str, Verdict] = {}
        self._in_fleet: set[str] = set()  # own nodes that the server could give to another job

    def offers(self) -> tuple[list[str], bool]:
        """With whether the job may also grow onto them. It has no place in the queue, so it comes last."""
        if (view := self._view()) is None:
            return [], False
        (cluster, job), table = view, self._table
        source = cluster.ledger.source
        if source is None or source.lost or source.name not in _ONLY_SCHEDULER:
            return [], False
        has = {*table.nodes, *table.listed}
        own = [cluster.nodes[name] for name in table.listed if name in cluster.nodes]
        racks = {node.rack: table.rack_of[node.name] for node in own if node.rack}
        offers = [
            name
            for rack in sorted(racks)
            for name in _free_in(cluster, rack, job)
            if table.rack_of.get(name) == racks[rack] and name not in has and is_plain_host(name)
        ]
        queues = (cluster.queues.get(cluster.racks[rack].pool) for rack in racks)
        return offers, not any(queue and queue.members.keys() - {job} for queue in queues)

    def claim(self, node: str) -> None:
        """Before it becomes a standby."""
        if node in self._in_fleet or node not in self._table.listed:  # an own node is free while it is away
            self._seen_at[node] = None
            self._judge(self._verdicts | {node: _AWAITED})

    def awaits(self, node: str) -> bool:
        return self._table.verdict(node) == _AWAITED

    def review(self) -> None:
        table, view = self._table, self._view()
        self._seen_at = {node: at for node, at in self._seen_at.items() if node in table.standbys}
        if view is None:
            self._judge({node: each for node, each in self._verdicts.items() if node in table.standbys})
            return
        (cluster, job), verdicts = view, dict[str, Verdict]()
        unseen = table.listed - self._in_fleet
        self._in_fleet.update(name for name in unseen if name in cluster.nodes and cluster.nodes[name].rack)
        for name in table.away:
            if (node := cluster.nodes.get(name)) and node.rack and (why := _why_not_back(cluster, node, job)):
                verdicts[name] = Verdict("unusable", why)
        for name in table.standbys:
            if (node := cluster.nodes.get(name)) is None:
                continue
            if any(not self._surrounds(cluster, other) for other in _rivals(node, job)):
                verdicts[name] = Verdict("failed", "another job has it")
            elif name in self._seen_at:
                if self._seen_at[name] is None and job in node.occupants:
                    self._seen_at[name] = self._now()
                if (at := self._seen_at[name]) is None or self._now() < at + _SETTLE:
                    verdicts[name] = _AWAITED
        self._judge(verdicts)

    def _surrounds(self, cluster: Cluster, other: str) -> bool:
        """Whether that job is the allocation in which the owner runs this one."""
        return all(node in cluster.jobs[other].occupied for node in self._table.ranks)

    def _judge(self, verdicts: dict[str, Verdict]) -> None:
        self._verdicts = verdicts
        self._table.judge("claims", verdicts)


def _rivals(node: Node, job: str) -> set[str]:
    """The jobs that it is given to or planned for, and one that was on it first."""
    first = min(node.occupants, key=node.occupants.__getitem__, default=job)
    return {first, *node.jobs, node.planned_for} - {job, ""}


def _why_not_back(cluster: Cluster, node: Node, job: str) -> str:
    if _rivals(node, job):
        return "another job has it"
    if node.test:
        return "it is being tested"
    held = held_nodes(cluster, cluster.pool_at(node), node.rack)
    return "it is held for a waiting job" if node.name in held else ""


def _free_in(cluster: Cluster, rack: str, job: str) -> Iterator[str]:
    """Not those that are held for a waiting job, nor the spares of another job's slices."""
    pool = cluster.pools[cluster.racks[rack].pool]
    if not pool.acts or (room := cluster.rooms[pool.name].by_rack.get(rack)) is None:
        return
    held = held_nodes(cluster, pool, rack)
    free = [name for name in room.free if name not in held and not cluster.nodes[name].test]
    tenants = {cluster.nodes[name].tenant for name in cluster.racks[rack].nodes} - {job, ""}
    shared = room.reserved or any(cluster.jobs[other].protected for other in tenants)
    yield from free[: max(len(free) - pool.policy.spares, 0)] if shared else free
