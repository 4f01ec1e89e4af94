"""Tells owners, where they already look, what `status` says of their jobs."""

import asyncio
import re
from collections.abc import Iterable
from itertools import islice

import structlog
from msgspec.structs import replace

from rackward.adapters.base.protocol import Backend, Notice, RefusedError, ReleasedError
from rackward.analysis.explain.outlook import owner_options
from rackward.analysis.explain.stalls import hang_told, unseen_told
from rackward.analysis.explain.wait_reasons import Waiting
from rackward.runtime.log.follower import Log
from rackward.runtime.loops.backend_calls import CALL_DEADLINE
from rackward.runtime.loops.freshness import Freshness
from rackward.runtime.loops.source_reports import describe
from rackward.state.cluster import Changes, Cluster
from rackward.state.hangs import recent_hang
from rackward.state.records import Job
from rackward.state.views import job_state

LOOK_EVERY = 2.0
REWORD_EVERY = 60.0  # a notice has figures that keep changing, and each is a write to the backend
LOOKS_AT_ONCE = 500
WRITES_AT_ONCE = 50
_FIGURE = re.compile(r"(?<!\S)\d[\d,.:]*( \w+)?")  # with the next word, which is its unit or agrees with it

logger = structlog.get_logger()


def notice_of(cluster: Cluster, job: Job, waiting: Waiting) -> Notice:
    pool, state = cluster.pool_of(job).name, job_state(job)
    if state == "rejected":
        return Notice(job.id, pool, "rejected", f"Rackward cannot place it: {job.reason}")
    if job.phase in ("submitted", "ended"):
        return Notice(job.id, pool, "")
    if state == "degraded":
        cause = "pause" if cluster.pool_of(job).paused else ""
        return Notice(job.id, pool, "degraded", waiting.reason(job), cause=cause)
    if state == "stalled":
        return Notice(job.id, pool, "stalled", waiting.reason(job))
    if job.intent.refusal or job.not_before is not None:
        return Notice(job.id, pool, "stuck", waiting.reason(job))
    if state == "queued" and job.spec.placed_by_rackward:
        return Notice(job.id, pool, "waiting", waiting.reason(job))
    if job.training.unseen and state == "running":
        return Notice(job.id, pool, "unwatched", unseen_told(job))
    if hang := recent_hang(cluster, job):
        return Notice(job.id, pool, "hung", hang_told(hang))
    if job.terms.protection and (job.spec.restart_safe or job.terms.repair == "none"):
        what = "repair it, move it" if job.terms.repair == "none" else "stop it for other jobs"
        text = f"Rackward will not {what} or lend it spares: {job.terms.protection}"
        return Notice(job.id, pool, "protected", text)
    return Notice(job.id, pool, "")


class Notices:
    """Which to send. One must hold at two looks in a row, so that a job's passing states cost no write."""

    def __init__(self) -> None:
        self._sent: dict[str, tuple[Notice, float]] = {}
        self._to_see: dict[str, str | None] = {}  # jobs, each with its topic at the last look
        self._pools: set[str] = set()  # those that were written to, at the last look
        self._paused: set[str] = set()

    def look_at(self, jobs: Iterable[str]) -> None:
        for job in jobs:
            self._to_see.setdefault(job, None)

    def notice(self, cluster: Cluster, changes: Changes) -> None:
        """A release takes back what was told, even if it is over before the next look."""
        self.look_at(changes.jobs)
        if changes.pools and (ended := self._pools - _written(cluster)):
            self._pools -= ended
            self._sent = {job: sent for job, sent in self._sent.items() if sent[0].pool not in ended}

    def due(self, cluster: Cluster, now: float) -> list[Notice]:
        waiting, due = Waiting(cluster), list[Notice]()
        before, self._pools = self._pools, _written(cluster)
        if self._pools - before:  # no job changes when its pool is resumed, or begins to enforce
            self.look_at(cluster.jobs)
        before, self._paused = self._paused, {name for name, pool in cluster.pools.items() if pool.paused}
        if self._paused != before:
            self.look_at(self._sent)
        self.look_at(name for name, (_, at) in self._sent.items() if now >= at + REWORD_EVERY)
        for name in list(islice(self._to_see, LOOKS_AT_ONCE)):
            last_topic, job = self._to_see.pop(name), cluster.jobs.get(name)
            if job is None or not _is_ours(cluster, job):
                self._sent.pop(name, None)
            elif self._is_due(notice := notice_of(cluster, job, waiting), now):
                if notice.topic == last_topic and len(due) < WRITES_AT_ONCE:
                    due.append(_with_options(cluster, job, notice))
                else:
                    self._to_see[name] = notice.topic
        return due

    def sent(self, notice: Notice, now: float) -> None:
        self._sent[notice.job] = notice, now
        if not notice.topic:
            del self._sent[notice.job]

    def _is_due(self, notice: Notice, now: float) -> bool:
        if notice.job not in self._sent:
            return bool(notice.topic)
        told, at = self._sent[notice.job]
        if (told.pool, told.topic, told.text) == (notice.pool, notice.topic, notice.text):
            self.sent(notice, now)
            return False
        same_cause = told.topic == notice.topic and _FIGURE.sub("", told.text) == _FIGURE.sub("", notice.text)
        return not same_cause or now >= at + REWORD_EVERY


def _written(cluster: Cluster) -> set[str]:
    return {name for name, pool in cluster.pools.items() if pool.writes}


def _with_options(cluster: Cluster, job: Job, notice: Notice) -> Notice:
    """These take a look at every rack, so they are worked out only for a notice that is sent."""
    if notice.topic != "waiting":
        return notice
    cause, options = owner_options(cluster, job)
    return replace(notice, cause=cause, options=options)


def _is_ours(cluster: Cluster, job: Job) -> bool:
    if not job.spec.takes_intents:
        return False
    if job.outcome == "rejected":  # it has no pool
        return bool(_written(cluster))
    return cluster.pool_of(job).writes


async def tell_owners_forever(log: Log, name: str, backend: Backend, freshness: Freshness) -> None:
    notices = Notices()
    with log.listen(lambda changes: notices.notice(log.cluster, changes)):
        while True:
            await asyncio.sleep(LOOK_EVERY)
            for notice in notices.due(log.cluster, log.now()) if freshness.current else ():
                try:
                    async with asyncio.timeout(CALL_DEADLINE):
                        await backend.tell(notice)
                except ReleasedError:
                    continue
                except Exception as error:
                    notices.look_at([notice.job])
                    if not isinstance(error, RefusedError):
                        logger.warning("a job's owner could not be told", backend=name, why=describe(error))
                else:
                    notices.sent(notice, log.now())
