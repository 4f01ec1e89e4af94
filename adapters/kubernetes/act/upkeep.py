"""Writes between intents: the heartbeat, pins for replaced pods, and the cleanup of records."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

import structlog
from msgspec.structs import replace

from rackward.adapters.base.driver import RENEWALS
from rackward.adapters.base.protocol import Runtime
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.fences import mark_on, own_taints, set_taint
from rackward.adapters.kubernetes.act.gates import ungate_whole
from rackward.adapters.kubernetes.act.growth import grow, replace_stuck, stuck_pods
from rackward.adapters.kubernetes.act.job_restart import finish_restart
from rackward.adapters.kubernetes.act.pins import pin
from rackward.adapters.kubernetes.act.reconcile import finish_deletions
from rackward.adapters.kubernetes.act.surplus import complete, not_needed, replace_pods
from rackward.adapters.kubernetes.act.tell.owners import Owners
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.exclusive import why_not_placed
from rackward.adapters.kubernetes.observe.feed import ChangeFeed
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.reports import Reporter
from rackward.adapters.kubernetes.observe.sizes import outsized
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.jobs import job_name
from rackward.state.records import Job
from rackward.state.validity import rival_on

_NO_GPUS = (
    "Its pods request no GPUs, so Rackward removes their gate, holds no node for them and ignores any slice. "
    "kube-scheduler places them. To have them placed as a gang, request GPUs"
)
_LOOK_EVERY = 1.0
_PAUSE_AFTER_ERROR = 2.0

logger = structlog.get_logger()


@dataclass
class Upkeep:
    cache: ClusterCache
    reporter: Reporter
    runtime: Runtime
    owners: Owners
    busy: set[str]  # the jobs for which a call is under way
    log_is_behind: Callable[[], bool]  # while it is, no pod is touched
    _due: set[str] = field(default_factory=set)  # gangs to look at
    _closing: dict[str, float] = field(default_factory=dict)  # when the window of a node's rack opens

    async def run(self) -> None:
        with ChangeFeed(self.cache, self.runtime) as feed:
            while True:
                observed, changed = await feed.next(_LOOK_EVERY)
                self._due |= changed.gangs
                failed = False
                for write in self._writes_due(observed, changed, feed):
                    try:
                        await write
                    except ApiError as error:
                        logger.warning("a write to Kubernetes failed", why=str(error))
                        failed = True
                        if not error.status:
                            break  # what was observed will be out of date by the time that the server answers
                if failed:
                    await asyncio.sleep(_PAUSE_AFTER_ERROR)

    def _writes_due(
        self, observed: KubeView, changed: Changed, feed: ChangeFeed
    ) -> Iterator[Awaitable[object]]:
        cache, cluster, now = self.cache, self.runtime.cluster, self.runtime.now()
        pools = observed.pools_written(cluster)
        for name in changed.nodes:
            self._closing.pop(name, None)
            node = observed.nodes.get(name)
            mark = mark_on(node) if node and names.BARRED not in own_taints(node) else None
            if mark and mark.pool in pools and mark.closes_at is not None:
                self._closing[name] = mark.closes_at
        # Pods that are created after a release still have the gate of their template.
        if released := observed.released & {n for n, pool in cluster.pools.items() if pool.mode == "enforce"}:
            yield from self._after_release(observed, changed, feed, released)
        if not pools:
            self._due = set()  # all come again once a pool is written to
            return
        lapse = min(cluster.pools[name].policy.fail_open_after for name in pools)
        if lapse and (observed.alive_until or 0) < now + lapse * (1 - 1 / RENEWALS):
            yield writes.set_data(cache, names.HEARTBEAT, {"until": str(math.ceil(now + lapse))})
        if due := [observed.nodes[name] for name, at in self._closing.items() if at <= now]:
            yield writes.for_each(due, lambda node: set_taint(cache, node, names.BARRED, mark_on(node)))
        if self.log_is_behind():
            return
        while self._due:
            name = self._due.pop()
            # A write may fail, or wait for a node or a grace period, and a call may end with no change.
            if any(job_name(job) == name for job in self.busy):
                feed.again(name, _LOOK_EVERY)
            for write in self._for_name(observed, name, pools):
                feed.again(name, _LOOK_EVERY)
                yield write
        self._due = set()  # one that once held every gang is slow to pop from

    def _after_release(
        self, observed: KubeView, changed: Changed, feed: ChangeFeed, pools: frozenset[str]
    ) -> Iterator[Awaitable[object]]:
        # Any pod that ends may make room, so the gangs that wait are tried on their timers.
        if any((gang := observed.gangs.get(name)) and gang.gated for name in changed.gangs):
            gated = [gang for gang in observed.gated if self.reporter.pool_of(observed, gang) in pools]
            for gang in gated:
                feed.again(gang.name, _LOOK_EVERY)
            if gated and not any(gang.restoring for gang in observed.gangs.values()):
                yield self._ungate_or_tell(observed, gated)
        for name in changed.gangs:
            gang = observed.gangs.get(name)
            if gang and not_needed(gang) and self.reporter.pool_of(observed, gang) in pools:
                feed.again(name, _LOOK_EVERY)
                yield complete(self.cache, gang)
            for job, record in observed.records_of.get(name, {}).items():
                if record.pool in pools and (known := self.runtime.cluster.jobs.get(job)) and known.is_over:
                    feed.again(name, _LOOK_EVERY)
                    yield writes.forget(self.cache, job)

    async def _ungate_or_tell(self, observed: KubeView, gated: list[Gang]) -> None:
        went = {gang.name for gang in await ungate_whole(self.cache, observed, gated, lambda _: False)}
        await self.owners.tell_still_gated(observed, [gang for gang in gated if gang.name not in went])

    def _for_name(self, observed: KubeView, name: str, pools: set[str]) -> Iterator[Awaitable[object]]:
        cache, cluster = self.cache, self.runtime.cluster
        current = self.reporter.job_of(observed, name)
        known, gang = cluster.jobs.get(current), self.reporter.gang_of(observed, current)
        if gang and known and known.settled and cluster.pool_of(known).name in pools:
            yield from self._for_gang(observed, known, gang)
        if gang and not_needed(gang) and self.reporter.pool_of(observed, gang) in pools:
            yield complete(cache, gang)
        if gang and (first := gang.forerunners) and self.reporter.pool_of(observed, gang) in pools:
            if workload := gang.gpuless:
                name_there = f"{gang.namespace}/{workload.meta.name}"
                whole = replace(gang, kind=workload.kind, meta=workload.meta, name=name_there)
                yield writes.emit_event(cache, whole, "NotPlaced", _NO_GPUS, workload.meta.uid, warn=True)
            yield writes.for_each(first, lambda pod: writes.ungate(cache, pod))
        left = [pod for pod in observed.pods.leftovers.get(name, ()) if names.RETIRED in pod.metadata.labels]
        saving = outsized(observed, gang) if gang else ()  # these keep their grace
        left = [pod for pod in left if pod not in saving or pod.metadata.deletion_timestamp is None]
        if left and name not in map(job_name, (*self.busy, *cluster.unsettled)):
            yield finish_deletions(cache, observed, left, self.runtime.now(), hurry=True)
        for job, record in observed.records_of.get(name, {}).items():
            known = cluster.jobs.get(job)
            if record.pool not in pools or job in self.busy or (known is not None and not known.settled):
                continue
            if record.replacing:
                yield finish_restart(cache, record)
            elif (known.phase == "ended") if known else (job != current or (gang and gang.ending)):
                yield writes.forget(cache, job)

    def _for_gang(self, observed: KubeView, known: Job, gang: Gang) -> Iterator[Awaitable[None]]:
        cache, cluster, job = self.cache, self.runtime.cluster, known.id
        if job in self.busy or gang.ending:
            return
        steady = known.stop is None and known.exit is None and not known.observed.elsewhere
        if steady and gang.placer == "rackward" and known.phase in ("placed", "queued"):
            # An adoption and a suspension come with no intent, and the watchdog has only the record to go by.
            record = self.reporter.record(observed, job)
            nodes = () if gang.suspended else tuple(known.nodes)
            if (record.nodes != nodes or record.restoring) and record.begun <= record.generation:
                size = known.slice if known.spec.min_nodes else 0
                record = replace(record, pool=known.pool, nodes=nodes, slice=size, restoring=False)
                yield writes.save(cache, record)
                return
            if len(nodes) == gang.size and known.terms.stoppable and (old := outsized(observed, gang)):
                yield replace_pods(cache, gang, old)  # its owner has scaled it
                return
        if gang.placer == "rackward" and (mismarked := gang.mismarked):
            yield writes.for_each(mismarked, lambda pod: writes.annotate(cache, pod, gang.marks(pod)))
        if (stuck := stuck_pods(gang)) and self.reporter.runs_unplaced(observed, job, gang):
            yield replace_stuck(cache, observed, cluster, gang, stuck)
        if gang.suspended or not (gated := gang.gated):
            return
        if gang.placer == "kueue":
            yield writes.for_each(gated, lambda pod: writes.ungate(cache, pod))
        elif gang.other_domain:
            message = (
                f"kube-scheduler places it, and Rackward does not repair it: {why_not_placed(gang)}. "
                f"For racks, name {observed.rack_label}"
            )
            yield writes.emit_event(cache, gang, "NotPlaced", message, job, warn=True)
            yield writes.for_each(gated, lambda pod: writes.ungate(cache, pod))
        elif self.reporter.runs_unplaced(observed, job, gang):
            if known.phase != "submitted":  # its slices are not known yet
                yield grow(cache, observed, cluster, known, gang)
        elif known.outcome == "rejected" and not gang.at_check:  # or else the check says so
            if (quota := observed.quotas.of(gang)) is not None and quota.is_held:
                yield writes.deactivate(cache, quota)
        elif known.phase == "placed" and steady and len(known.nodes) == gang.size:
            # A pod that its controller has replaced goes where its rank is, unless other work has that node.
            homes = [None if not n or rival_on(cluster, n, known) else n for n in known.nodes]
            yield pin(cache, observed, gang, homes)
