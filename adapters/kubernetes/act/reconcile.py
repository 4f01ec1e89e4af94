"""Reconciles a gang's pods with its intent: deletes, evicts or pins them, one step at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from textwrap import shorten
from typing import Literal

from rackward.adapters.base.protocol import JobIntent, RefusedError
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.pins import awaited_nodes, closed_nodes, pin
from rackward.adapters.kubernetes.act.validation import end_tests
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.exclusive import anchors, left_behind
from rackward.adapters.kubernetes.observe.fleet import is_silent
from rackward.adapters.kubernetes.observe.gangs import (
    Gang,
    has_gate,
    is_leaving,
    is_live,
    is_over,
    unschedulable,
)
from rackward.adapters.kubernetes.observe.shares import shortage_on
from rackward.adapters.kubernetes.observe.sizes import outsized
from rackward.adapters.kubernetes.observe.validation import tests_on
from rackward.adapters.kubernetes.observe.view import KubeView

Result = Literal["done", "waiting"]

# A kubelet that has not confirmed a deletion this long after its grace period is not waited for.
_STUCK_AFTER = 5.0
_BRIEF_GRACE = 1
_LONGEST_REFUSAL = 300  # the log cuts a longer one, wherever that falls


async def finish_deletions(
    cache: ClusterCache, observed: KubeView, pods: Sequence[Pod], now: float, hurry: bool
) -> None:
    """Makes sure that terminating pods go, also where their node is dead."""

    async def push(pod: Pod) -> None:
        meta, node = pod.metadata, pod.spec.node_name
        grace, until = meta.deletion_grace_period_seconds, meta.deletion_timestamp
        stuck = until is not None and now > datetime.fromisoformat(until).timestamp() + _STUCK_AFTER
        if grace != 0 and (stuck or not node or is_silent(observed.nodes.get(node))):
            await writes.delete_pod(cache, pod, 0)
        elif hurry and (grace is None or grace > _BRIEF_GRACE):
            await writes.delete_pod(cache, pod, _BRIEF_GRACE)

    await writes.for_each(pods, push)


@dataclass
class GangReconciler:
    cache: ClusterCache
    observed: KubeView
    gang: Gang
    intent: JobIntent
    now: float
    hurry: bool  # its pods get no grace

    @cached_property
    def _leaving(self) -> list[Pod]:
        """A pod that is deleted at once can linger for a finalizer, with nothing of it running."""
        gang = self.gang
        pods = (
            *(pod for _, pod in gang.pods),
            *gang.surplus,
            *self.observed.pods.leftovers.get(gang.name, ()),
        )
        leaving = (pod for pod in pods if is_leaving(pod) and not is_over(pod))
        return [pod for pod in leaving if pod.metadata.deletion_grace_period_seconds != 0]

    async def take(self, overdue: bool) -> Result:
        """Once `overdue`, it does not wait for pods to be created."""
        if self.intent.want == "run" and not self.gang.suspended:
            return await self._run(overdue)
        if self.intent.want == "end":
            return await self._end()
        started = [pod for _, pod in self.gang.live if not has_gate(pod)]
        if self.gang.suspended:  # its controller deletes them, with the grace that their owner chose
            await finish_deletions(self.cache, self.observed, self._leaving, self.now, hurry=False)
            return "waiting" if started or self._leaving else "done"
        if not self.gang.replaced:
            return "done"  # they would be lost for good, so they stay and the core adopts them
        started += (pod for pod in anchors(self.gang) if not has_gate(pod))  # it would keep their rack
        if self.intent.want == "stop" and None not in self.intent.nodes:
            return await self._evict(started)
        return await self._remove(started, self._leaving)

    async def _remove(self, pods: Sequence[Pod], leaving: Sequence[Pod]) -> Result:
        """For the job's own repair, which a disruption budget is not there to prevent."""

        async def remove(pod: Pod) -> None:
            await writes.retire(self.cache, pod, self.gang.name)
            silent = is_silent(self.observed.nodes.get(pod.spec.node_name))
            own = self.intent.spec.checkpoint_time or pod.spec.termination_grace_period_seconds
            grace = _BRIEF_GRACE if self.hurry else max(math.ceil(own), _BRIEF_GRACE)
            await writes.delete_pod(self.cache, pod, 0 if silent else grace)

        await writes.for_each(pods, remove)
        await finish_deletions(self.cache, self.observed, leaving, self.now, hurry=self.hurry)
        return "waiting" if pods or leaving else "done"

    async def _evict(self, pods: list[Pod]) -> Result:
        cache, intent = self.cache, self.intent
        grace = _BRIEF_GRACE if intent.force else max(math.ceil(intent.due - self.now), _BRIEF_GRACE)
        evicted = [pod for pod in self._leaving if pod.metadata.deletion_timestamp is not None]
        retired = [pod for pod in self._leaving if pod.metadata.deletion_timestamp is None]
        if pods and not self._leaving:
            # Eviction does not ask the budget for a pod that is pending.
            if budget := self.observed.budget_against([pod for pod in pods if pod.status.phase == "Running"]):
                raise RefusedError(f"the disruption budget {budget} does not let all its pods stop")
            await writes.evict(cache, pods[0], grace, dry_run=True)  # a webhook may have a say too

        async def stop(pod: Pod) -> None:
            if not intent.force:
                await writes.retire(cache, pod, self.gang.name)
            await writes.evict(cache, pod, grace)

        if intent.force:  # a rank that crashes on losing a peer would count against the Job's backoffLimit
            await writes.for_each(pods, lambda pod: writes.retire(cache, pod, self.gang.name))
        await writes.for_each([*retired, *pods], stop)
        await finish_deletions(cache, self.observed, evicted, self.now, hurry=intent.force)
        return "waiting" if pods or self._leaving else "done"

    async def _end(self) -> Result:
        gang = self.gang
        if gang.kind.scaled_to_cancel:
            await writes.scale_to_zero(
                self.cache, gang.kind.path(gang.namespace, gang.meta.name), gang.meta.uid
            )
            return "waiting"
        if gang.has_workload and (doomed := gang.kind.cancels(gang)):
            for kind, each in doomed:
                await writes.delete_workload(self.cache, kind.path(gang.namespace, each.name), each.uid)
            return "waiting"
        # Where a controller makes more pods, they are another job.
        pods = [*(pod for _, pod in gang.live), *anchors(gang)]
        return await self._remove(
            [pod for pod in pods if not (gang.replaced and gang.recurs and has_gate(pod))], self._leaving
        )

    def _is_for(self, pod: Pod, name: str | None) -> bool:
        if pod.spec.node_name or name is None:
            return pod.spec.node_name == name
        node = self.observed.nodes.get(name)
        hostname = node.metadata.labels.get(names.HOSTNAME, name) if node else name
        return pod.spec.node_selector.get(names.HOSTNAME) == hostname

    async def _run(self, overdue: bool) -> Result:
        gang, nodes = self.gang, self.intent.nodes
        if len(nodes) != gang.size:
            raise RefusedError(f"it has {gang.size} ranks, and {len(nodes)} nodes")
        await end_tests(self.cache, self.observed, tests_on(self.observed.tests, nodes))
        live = sorted(gang.live, key=lambda each: each[0])
        misplaced = [pod for rank, pod in live if not has_gate(pod) and not self._is_for(pod, nodes[rank])]
        misplaced += left_behind(gang, nodes, self.observed.nodes)
        # A program reads its size as it starts, so a resize starts every rank again.
        resized = {
            id(pod): pod for pod in (*outsized(self.observed, gang), *gang.surplus) if not has_gate(pod)
        }
        misplaced = [
            *(pod for pod in misplaced if id(pod) not in resized),
            *filter(is_live, resized.values()),
        ]
        if misplaced and not gang.replaced:
            raise RefusedError(f"Rackward does not delete pod {misplaced[0].metadata.name}: {gang.fragile}")
        # No rank is started while its old pod may still write. A pod that another has deleted keeps its
        # grace, unless its rank is to move.
        moving = {id(pod) for rank, pod in gang.pods if not self._is_for(pod, nodes[rank])}
        moving |= {id(pod) for pod in self._leaving if names.RETIRED in pod.metadata.labels}
        moving |= resized.keys()
        ours = [pod for pod in self._leaving if id(pod) in moving]
        others = [pod for pod in self._leaving if id(pod) not in moving]
        await finish_deletions(self.cache, self.observed, others, self.now, hurry=False)
        if resized:  # a rank that crashes on losing a peer would count against the Job's backoffLimit
            await writes.for_each(misplaced, lambda pod: writes.retire(self.cache, pod, gang.name))
        if await self._remove(misplaced, ours) == "waiting" or (others and not gang.started):
            return "waiting"
        if None in nodes:
            return "done"
        if closed := closed_nodes(self.observed, gang, nodes):
            if any(names.BARRED not in why for why in closed.values()):
                raise _refusal(closed)
            return "waiting"  # for the fence to follow a node's return
        if self.intent.spec.gpus and (short := shortage_on(self.observed, gang, nodes[0])):
            raise _refusal({nodes[0] or "": f"has too little {short} left"})
        if gang.at_check:
            return "done"  # it keeps these nodes, and Upkeep pins its pods once Kueue has admitted it
        await pin(self.cache, self.observed, gang, nodes)
        behind = {pod.spec.node_name for pod in others}
        bound = all(pod.spec.node_name or (overdue and nodes[rank] in behind) for rank, pod in live)
        return "done" if bound and (not gang.missing or gang.staged or overdue) else "waiting"


def why_unbound(observed: KubeView, gang: Gang, intent: JobIntent) -> RefusedError | None:
    """Why its pods are not bound, and on which nodes."""
    nodes = intent.nodes
    if intent.want != "run" or len(nodes) != gang.size:
        return None
    if closed := closed_nodes(observed, gang, nodes) or awaited_nodes(observed, gang, nodes):
        return _refusal(closed)
    unbound = [(rank, pod, why) for rank, pod in gang.live if (why := unschedulable(pod))]
    if not unbound:
        return None
    _, pod, why = unbound[0]
    refusing = sorted(filter(None, (nodes[rank] for rank, _, _ in unbound)))
    message = f"kube-scheduler does not bind {pod.metadata.name}: {why.message}"
    return RefusedError(shorten(message, _LONGEST_REFUSAL).rstrip("."), refusing)


def _refusal(closed: Mapping[str, str]) -> RefusedError:
    return RefusedError(f"{min(closed)} {closed[min(closed)]}", sorted(closed))
