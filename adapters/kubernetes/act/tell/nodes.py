"""Events on a Node as it leaves service and returns, whoever found the fault."""

import asyncio
import math

from rackward.adapters.base.protocol import Runtime
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.fences import own_taints
from rackward.adapters.kubernetes.act.tell.owners import LOOK_EVERY, REPEAT_EVERY, WRITES_A_LOOK
from rackward.adapters.kubernetes.act.tell.wording import without_source
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.feed import ChangeFeed
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.state.cluster import Cluster
from rackward.state.doubt import is_doubted
from rackward.state.records import Node

_AWAIT_TAINT = 5.0  # so that the Event follows it. In a paused pool none comes.
_OUT = {
    "failed": ("NodeFailed", "It has failed, and Rackward gives it no work"),
    "draining": ("NodeDraining", "It is draining, and Rackward gives it no new work"),
    "proving": ("NodeProving", "Rackward gives it no work until it has passed the site's test"),
}


def why_out(cluster: Cluster, node: Node, tainted: bool) -> tuple[str, str]:
    """The reason and the message of its Event."""
    reason, message = _OUT[node.health]
    message += f": {without_source(node.reason)}" if node.reason else ""
    if is_doubted(cluster, node):
        message += ". So many nodes failed at once that Rackward doubts it, and leaves its pods running"
    if cluster.pool_at(node).paused and not tainted:
        message += (
            ". Its pool is paused, so it gets no taint: Kubernetes may still use it until `rackward resume`"
        )
    return reason, message


class NodeEvents:
    def __init__(self, cache: ClusterCache, runtime: Runtime) -> None:
        self._cache, self._runtime = cache, runtime
        self._changed: dict[str, float] = {}  # by node, since when
        self._out: dict[str, tuple[str, float]] = {}  # by node: what was told, and when

    async def run(self) -> None:
        with ChangeFeed(self._cache, self._runtime) as feed:
            while True:
                await self.look(*await feed.next(0 if self._changed else math.inf))
                await asyncio.sleep(LOOK_EVERY)

    async def look(self, observed: KubeView, changed: Changed) -> None:
        """The feed brings up every node often enough to repeat an Event before it expires."""
        cluster, now = self._runtime.cluster, self._runtime.now()
        pools = observed.pools_written(cluster)
        for name in changed.nodes:
            if name in self._out or (name in cluster.nodes and cluster.nodes[name].health in _OUT):
                self._changed.setdefault(name, now)
        for name, since in list(self._changed.items())[:WRITES_A_LOOK]:
            node, seen = cluster.nodes.get(name), observed.nodes.get(name)
            del self._changed[name]
            if not (node and node.rack and seen) or cluster.pool_at(node).name not in pools:
                self._out.pop(name, None)
            elif node.health not in _OUT:
                await self._tell_return(node)
            elif (tainted := names.BARRED in own_taints(seen)) or now >= since + _AWAIT_TAINT:
                await self._tell_out(node, tainted, now)
            else:
                self._changed[name] = since

    async def _tell_out(self, node: Node, tainted: bool, now: float) -> None:
        reason, message = why_out(self._runtime.cluster, node, tainted)
        told = f"{node.name} {node.verdict_ref} {message}"
        if (last := self._out.get(node.name)) and last[0] == told and now <= last[1] + REPEAT_EVERY:
            return
        self._out[node.name] = (told, now)
        message += f". It has the taint {names.BARRED}" if tainted else ""
        # A process that takes over within the same half hour makes the same name, and so no second Event.
        once_for, warn = f"{told} {now // REPEAT_EVERY}", node.health != "proving"
        await writes.emit_node_event(self._cache, node.name, reason, message, once_for, warn)

    async def _tell_return(self, node: Node) -> None:
        if node.health == "healthy" and (last := self._out.pop(node.name, None)):
            message = "It is healthy again, and Rackward gives it work"
            await writes.emit_node_event(self._cache, node.name, "NodeReturned", message, last[0], warn=False)
