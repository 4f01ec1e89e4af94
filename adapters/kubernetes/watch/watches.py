"""Keeps a watch on each gang that has asked for one, and says what it sees."""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Mapping

from rackward.adapters.base.protocol import Runtime
from rackward.adapters.base.watching import JobWatch
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.api.pod_log import PodLog
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.watch.evidence import EvidenceCollector
from rackward.adapters.kubernetes.watch.ranks import Rank, printing_ranks, running_ranks, why_not_read
from rackward.events.errors import InputError
from rackward.events.facts import ProgressFact
from rackward.events.progress import Activity, Evidence
from rackward.progress.formats import Formats, known_formats
from rackward.progress.lines import LineReader, Mark
from rackward.state.records import Job

LOOK_EVERY = 0.5
MAX_LOGS = 1024
_MAX_MARKS = 1024  # between two looks; the oldest go


class GangWatch:
    def __init__(self, job: Job, cache: ClusterCache, runtime: Runtime, collector: EvidenceCollector) -> None:
        self.job, self._cache, self._runtime, self._collector = job.id, cache, runtime, collector
        self._watch = JobWatch(job.id, job.spec.hang_after, self._collect, runtime.now())
        self._gang: Gang | None = None  # None while its silence means nothing
        self._ranks: list[Rank] = []
        self._refusal, self._under_way = "", True  # it may have started long before the first look
        self._marks = deque[Mark](maxlen=_MAX_MARKS)
        self.logs: dict[Rank, PodLog] = {}

    def look(self, gang: Gang, room: int) -> list[ProgressFact]:
        """`room` is how many more logs may be followed."""
        now, options, facts = self._runtime.now(), self._cache.options, list[ProgressFact]()
        if gang is not self._gang:
            ranks = running_ranks(gang, options)
            refusal = why_not_read(gang, options) if ranks else ""
            if (ranks, refusal) != (self._ranks, self._refusal):
                facts += self.close()
                facts += self._watch.restart(now) if ranks else []
                if self._under_way:
                    self._watch.excuse(now)  # the time to its next step is not that of a start
            self._gang, self._ranks, self._refusal = gang, ranks, refusal
        self._under_way = False
        if not self._ranks:
            return facts
        if not self.logs and not self._refusal and len(printing := printing_ranks(gang)) <= room:
            try:
                formats = known_formats(self._runtime.cluster.settings.progress)
                self.logs = {self._ranks[n]: self._follow(self._ranks[n], formats) for n in printing}
            except InputError as error:
                self._refusal = str(error)
        if why := self._obstacle():
            self._watch.cannot_read(why)
        else:
            self._pass_marks()
        return facts + self._watch.due(now)

    def close(self) -> list[ProgressFact]:
        """Until the next `look`."""
        if self._marks:
            self._pass_marks()
        for log in self.logs.values():
            log.close()
        self._gang, self._ranks, self.logs = None, [], {}
        return self._watch.close(self._runtime.now())

    def _follow(self, rank: Rank, formats: Formats) -> PodLog:
        reader = LineReader(formats)
        return PodLog(
            self._cache.api,
            rank.path,
            rank.container,
            on_output=lambda data: self._marks.extend(reader.feed(data)),
            on_gap=lambda: self._watch.excuse(self._runtime.now()),
        )

    def _obstacle(self) -> str:
        if not self.logs:
            return (
                self._refusal
                or f"Rackward follows {MAX_LOGS:,} logs already. It is watched once there is room"
            )
        return next((_unreadable(rank, log.error) for rank, log in self.logs.items() if log.error), "")

    async def _collect(self, activity: Activity) -> Evidence:
        """No stall is acted on without this, so here a stream that has died unnoticed is found out."""
        gang, cluster = self._gang, self._runtime.cluster
        assert gang
        await self._confirm_silence()
        pools = (await self._cache.observe()).pools_written(cluster)
        acts = cluster.pool_of(cluster.jobs[self.job]).name in pools
        if not acts or gang.namespace not in self._cache.options.evidence_namespaces:
            return Evidence()
        evidence = await self._collector.collect(gang, self._ranks, activity)
        await self._confirm_silence()
        return evidence

    async def _confirm_silence(self) -> None:
        """If the logs have a step after all, the watch cancels the task that has called this."""
        await asyncio.gather(*(log.read_to_end() for log in self.logs.values()))
        self._pass_marks()
        await asyncio.sleep(0)

    def _pass_marks(self) -> None:
        self._watch.read(list(self._marks), self._runtime.now())
        self._marks.clear()


def _unreadable(rank: Rank, error: ApiError) -> str:
    """It quotes no answer, which could hold output, and stays the same from one try to the next."""
    *_, namespace, _, pod = rank.path.split("/")
    if error.status == 403:
        return (
            f"Rackward lacks the right to get pods/log in {namespace}. "
            "An administrator can add the namespace to the chart's progress.namespaces"
        )
    return f"the log of pod {pod} on {rank.node} cannot be read. Try `kubectl -n {namespace} logs {pod}`"


class Watches:
    def __init__(self, cache: ClusterCache, runtime: Runtime) -> None:
        self._cache, self._runtime = cache, runtime
        self._collector = EvidenceCollector(cache)
        self._watches: dict[str, GangWatch] = {}  # by gang
        self._gangs: dict[str, Gang] = {}
        self._all_at, self._logs = 0.0, 0

    def __bool__(self) -> bool:
        return bool(self._watches)

    def look(self, changed: Collection[str], gangs: Mapping[str, Gang]) -> list[ProgressFact]:
        """Call it every `LOOK_EVERY` while there are any, and send the facts before the jobs' reports.

        `gangs` are those of the `changed` names that exist, by job.
        """
        known, facts = self._runtime.cluster.jobs, list[ProgressFact]()
        jobs = (known[job] for job in gangs if job in known)
        wanted = {gangs[job.id].name: job for job in jobs if job.spec.progress and job.phase != "ended"}
        for name in changed:
            if (watch := self._watches.get(name)) and (name not in wanted or wanted[name].id != watch.job):
                self._logs -= len(watch.logs)
                facts += watch.close()
                del self._watches[name], self._gangs[name]
        for name, job in wanted.items():
            self._gangs[name] = gangs[job.id]
            if name not in self._watches:
                self._watches[name] = GangWatch(job, self._cache, self._runtime, self._collector)
        if everyone := time.monotonic() >= self._all_at:
            self._all_at = time.monotonic() + LOOK_EVERY * 0.9  # the caller's timer must not come too early
        for name in self._watches if everyone else wanted:
            watch = self._watches[name]
            self._logs -= len(watch.logs)
            steady = (now := known.get(watch.job)) and now.settled and not now.stop
            facts += watch.look(self._gangs[name], MAX_LOGS - self._logs) if steady else watch.close()
            self._logs += len(watch.logs)
        return facts

    def close(self) -> None:
        while self._watches:
            self._watches.popitem()[1].close()
