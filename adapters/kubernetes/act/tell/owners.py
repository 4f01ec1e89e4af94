"""Keeps each gang's Events and pod condition true. It has a task of its own, so no repair waits for it."""

import asyncio
import heapq
import math
from collections.abc import Mapping, Sequence

import structlog
from msgspec import Struct

from rackward.adapters.base.protocol import JobIntent, Notice, Runtime
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.tell import pod_condition
from rackward.adapters.kubernetes.act.tell.pod_condition import BLOCKING, Edit, edits_for
from rackward.adapters.kubernetes.act.tell.released import ReleasedOwners
from rackward.adapters.kubernetes.act.tell.wording import Said, of_intent, of_notice
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.names import MIN_NODES
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.feed import ChangeFeed
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.reports import Reporter
from rackward.adapters.kubernetes.observe.terms import ignored_annotations, uneven_slices
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.jobs import job_name
from rackward.state.records import Job
from rackward.state.views import job_state

LOOK_EVERY = 1.0
WRITES_A_LOOK = 50
REPEAT_EVERY = 1800.0  # the API server drops an Event after an hour
_PATIENCE = 5.0  # one namespace's slow webhook must not hold up the conditions of the others for long
_PAUSE_AFTER_ERROR = 60.0
_REPAIR_LASTS = 120.0  # a restart on the same nodes so soon after a repair is a part of it

logger = structlog.get_logger()


class _Told(Struct):
    """What is remembered of a gang's job."""

    job: str
    notice: Notice | None = None
    at: float = 0.0  # of the notice's last Event
    repair: Said | None = None  # that no pod tells of yet
    repaired: tuple[Said, float] | None = None  # the last intent that moved ranks, and when
    checked: bool = False  # for uneven slices, and annotations that were not understood
    fixed_size: str = ""  # as last told
    had: dict[int, str] = {}  # the last node of each rank. The record has none from the rank's loss.

    def note(self, nodes: Sequence[str | None]) -> None:
        self.had |= {rank: name for rank, name in enumerate(nodes) if name}


def is_so(reason: str, job: Job) -> bool:
    """Whether what was said with this reason still holds. One that tells of the past always does."""
    if reason == "Stuck":
        return job.phase != "ended" and (bool(job.intent.refusal) or job.not_before is not None)
    return reason not in BLOCKING or job_state(job) == {"Waiting": "queued"}.get(reason, reason.lower())


class Owners:
    """After a restart it remembers nothing, and keeps the conditions that it finds while they hold."""

    def __init__(self, cache: ClusterCache, reporter: Reporter, runtime: Runtime) -> None:
        self._cache, self._reporter, self._runtime = cache, reporter, runtime
        self._released = ReleasedOwners(cache)
        self._told: dict[str, _Told] = {}  # by gang
        self._owed: dict[str, int] = {}  # by gang, the urgency of its next edit
        self._refused: dict[str, float] = {}  # by gang, until when its pods are left alone

    async def tell(self, observed: KubeView, notice: Notice) -> None:
        gang, known = self._reporter.gang_of(observed, notice.job), self._runtime.cluster.jobs.get(notice.job)
        if gang is None or known is None:
            return
        told = self._of(notice.job)
        told.notice, told.at = notice if notice.topic else None, self._runtime.now()
        self._cache.mark([gang.name])
        if notice.topic and self._is_written(observed, known):
            reason, message, _ = of_notice(notice, known, gang, observed.quotas.of(gang))
            warn = notice.topic != "waiting"
            await writes.emit_event(self._cache, gang, reason, message, f"{notice.job} {told.at}", warn)

    def begin(
        self, observed: KubeView, gang: Gang, intent: JobIntent, before: Sequence[str | None]
    ) -> Said | None:
        """What to say of an intent, if anything. If it moves ranks, their pods say so once the gang runs."""
        told = self._of(intent.job)
        left = [name or told.had.get(rank) for rank, name in enumerate(before)]
        said = of_intent(intent, left, observed.rack_of, self._runtime.cluster)
        told.note(before)
        told.note(intent.nodes)
        now = self._runtime.now()
        if said.reason == "Resumed" and told.repaired and now < told.repaired[1] + _REPAIR_LASTS:
            told.repair = told.repaired[0]
            return None
        if said.ranks and not (gang.replaced or gang.gated):  # no pod will come to the new nodes
            return None
        told.repair, told.repaired = (said, (said, now)) if said.ranks else (None, None)
        return said

    def repaired(self, job: str, said: Said) -> None:
        """For a repair whose nodes another has chosen. Its pods say so once the gang runs."""
        self._of(job).repair = said

    def note_nodes(self, job: str, nodes: Sequence[str | None]) -> None:
        self._of(job).note(nodes)

    def last_nodes(self, job: str) -> Mapping[int, str]:
        """By rank, also for one that has lost its node since."""
        return self._of(job).had

    async def tell_released(self, observed: KubeView, pool: str) -> None:
        gangs = [gang for gang in observed.gangs.values() if self._reporter.pool_of(observed, gang) == pool]
        await pod_condition.withdraw(self._cache, gangs)
        await self.tell_still_gated(observed, [gang for gang in gangs if gang.gated])

    async def tell_still_gated(self, observed: KubeView, gangs: Sequence[Gang]) -> None:
        """For all the gangs that have no room in the released pools."""
        pooled = ((gang, self._reporter.pool_of(observed, gang)) for gang in gangs)
        await self._released.tell(pooled, int(self._runtime.now() // REPEAT_EVERY))

    async def run(self) -> None:
        with ChangeFeed(self._cache, self._runtime) as feed:
            while True:
                observed, changed = await feed.next(0 if self._owed else math.inf)
                for name in changed.gangs:
                    self._plan(observed, name)
                await self._write(feed)
                observed, left = await self._cache.observe(), WRITES_A_LOOK
                for name in changed.gangs:
                    if left:
                        left -= await self._remind(observed, name)
                    else:
                        feed.again(name, LOOK_EVERY)
                await asyncio.sleep(LOOK_EVERY)

    def _of(self, job: str) -> _Told:
        if (told := self._told.get(name := job_name(job))) is None or told.job != job:
            told = self._told[name] = _Told(job)
        return told

    def _is_written(self, observed: KubeView, known: Job) -> bool:
        cluster = self._runtime.cluster
        pools = observed.pools_written(cluster)
        if known.outcome == "rejected":  # it has no pool, unless it names one
            return known.spec.pool in pools if known.spec.pool in cluster.pools else bool(pools)
        return cluster.pool_of(known).name in pools

    def _plan(self, observed: KubeView, name: str) -> list[Edit]:
        cluster, gang, edits = self._runtime.cluster, observed.gangs.get(name), list[Edit]()
        known = cluster.jobs.get(self._reporter.job_of(observed, name))
        if gang is None or known is None or not self._is_written(observed, known):
            if gang is None:
                self._told.pop(name, None)
                self._refused.pop(name, None)
            elif cluster.pools[self._reporter.pool_of(observed, gang)].mode == "enforce":
                edits = edits_for(gang, None)  # a write that was under way may have outlasted a release
        else:
            told = self._of(known.id)
            if known.settled and (known.terms.host_chooses or not told.had):  # `begin` has not seen these
                told.note([known.node_at(rank) for rank in range(len(known.nodes))])
            said = self._to_say(observed, known, told)
            edits = edits_for(gang, said, lambda reason: is_so(reason, known))
            if not edits and said is told.repair:
                told.repair = None
        if edits:
            self._owed[name] = edits[0].urgency
        else:
            self._owed.pop(name, None)
        return edits

    def _to_say(self, observed: KubeView, known: Job, told: _Told) -> Said | None:
        notice, gang = told.notice, observed.gangs[job_name(known.id)]
        reason = notice.topic.capitalize() if notice else ""
        if notice and reason in BLOCKING and is_so(reason, known):
            return of_notice(notice, known, gang, observed.quotas.of(gang))
        if job_state(known) != "running":
            return None
        return told.repair or (of_notice(notice, known, gang, None) if notice and reason == "Hung" else None)

    async def _write(self, feed: ChangeFeed) -> None:
        """One write at a time. A gang is planned afresh when its turn comes, since that may be much later."""
        left = WRITES_A_LOOK
        for name in heapq.nsmallest(WRITES_A_LOOK, self._owed, key=self._owed.__getitem__):
            edits = self._plan(await self._cache.observe(), name)
            if len(edits) > left and left < WRITES_A_LOOK:
                return
            self._owed.pop(name, None)
            if (pause := self._refused.get(name, 0) - self._runtime.now()) > 0:
                feed.again(name, pause)
                continue
            self._refused.pop(name, None)
            try:
                for edit in edits[:left]:  # each brings the gang up again
                    left -= 1
                    async with asyncio.timeout(_PATIENCE):
                        await pod_condition.make(self._cache, edit)
            except (ApiError, TimeoutError) as error:
                logger.warning("could not change the condition of a pod", gang=name, why=repr(error))
                self._refused[name] = self._runtime.now() + _PAUSE_AFTER_ERROR
                feed.again(name, _PAUSE_AFTER_ERROR)

    async def _remind(self, observed: KubeView, name: str) -> bool:
        """Whether it has repeated a notice that still holds, or named annotations that have no effect."""
        told, gang = self._told.get(name), observed.gangs.get(name)
        known = told and self._runtime.cluster.jobs.get(told.job)
        if not (told and gang and known) or known.phase == "submitted":
            return False
        if not self._is_written(observed, known):
            return False
        if not told.checked:
            told.checked = True
            if known.spec.managed and (uneven := uneven_slices(known.as_submitted or known.spec)):
                await writes.emit_event(
                    self._cache, gang, "UnevenSlices", f"Its {uneven}", told.job, warn=True
                )
            if known.spec.managed and (ignored := ignored_annotations(gang)):
                message = f"Rackward ignores {', '.join(ignored)}"
                await writes.emit_event(self._cache, gang, "AnnotationIgnored", message, told.job, warn=True)
                return True
        fixed, told.fixed_size = told.fixed_size, known.terms.fixed_size
        if told.fixed_size not in ("", fixed) and known.spec.managed and not gang.succeeded:
            message = f"Rackward does not resize it, in spite of {MIN_NODES}: {told.fixed_size}"
            await writes.emit_event(
                self._cache, gang, "FixedSize", message, f"{told.job} {message}", warn=True
            )
            return True
        old = self._runtime.now() > told.at + REPEAT_EVERY  # the feed brings up every gang often enough
        if old and told.notice and is_so(told.notice.topic.capitalize(), known):
            await self.tell(observed, told.notice)
            return True
        return False
