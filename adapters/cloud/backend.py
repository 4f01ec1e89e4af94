"""A cloud fleet behind the backend protocol. Nothing else places work there, so a fence has nothing to do."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterator, Sequence

import structlog

from rackward.adapters.base.protocol import JobIntent, Mark, Notice, RefusedError, ReleasedError, Runtime
from rackward.adapters.base.shell_tester import ShellTester
from rackward.adapters.base.waiting import wait_at_most
from rackward.adapters.cloud.jobs import Jobs
from rackward.adapters.cloud.listing import Listings, boot_of, facts_of
from rackward.adapters.cloud.provider import CloudOptions, Instance, Provider, Trouble
from rackward.adapters.cloud.tags import ASSIGNMENT, JOB, POOL, Tags, release_marker, slug, tags_for
from rackward.events import facts as f
from rackward.events.groups import grouped
from rackward.files.hostlist import compress
from rackward.state.cluster import Changes
from rackward.state.fences import RackFence
from rackward.state.records import Node

_FOLLOW_FOR = 30.0
_TAG_PATIENCE = 5.0  # then a job goes on without its tags, which follow
_FAILURES_IN_A_ROW = 3  # of listings, before the provider counts as silent
_RETRY = 2.0
_MARKED = 3  # instances, so that the marker of a release outlasts one

logger = structlog.get_logger()


class Cloud:
    def __init__(self, kind: str, provider: Provider, options: CloudOptions, runtime: Runtime) -> None:
        self._kind, self._poll, self._runtime = kind, max(options.poll, 0.1), runtime
        logged = [self._as_logged(node) for node in runtime.cluster.nodes.values() if node.listed_rack]
        self._listings, self._tags = Listings(provider, logged), Tags(provider)
        self._jobs = Jobs(runtime, options.launcher_timeout)
        self.tester = ShellTester(options.via_words)
        self._racks = {each.name: each.rack for each in logged}
        self._listed, self._listing = False, asyncio.Lock()
        self._asked: set[str] = set()  # pools for which intents have come
        self._complaint = ""

    def _as_logged(self, node: Node) -> Instance:
        own = {name: signal for name, signal in node.signals.items() if name.startswith(f"{self._kind}:")}
        troubles = (Trouble(name.partition(":")[2], s.severity, s.detail, s.due) for name, s in own.items())
        return Instance(name=node.name, rack=node.listed_rack, troubles=tuple(troubles))

    async def _list(self) -> None:
        async with self._listing:
            began = asyncio.get_running_loop().time()
            await self._listings.refresh()
            self._tags.take_in(self._listings.instances.values(), began)
            self._listed = True

    async def watch(self) -> AsyncGenerator[Sequence[f.Fact], None]:
        runtime, wakeup, listed, tags_stale = self._runtime, asyncio.Event(), asyncio.Event(), asyncio.Event()
        await self._list()
        self._jobs.reopen()
        tasks = [
            asyncio.create_task(self._keep_listing(listed, wakeup)),
            asyncio.create_task(self._keep_tagging(tags_stale)),
        ]
        touched = Changes()

        def notice(changes: Changes) -> None:
            if changes.jobs:
                touched.jobs |= changes.jobs
                wakeup.set()

        listening = runtime.listen(notice)
        for task in tasks:
            task.add_done_callback(lambda _: wakeup.set())
        listed.set()
        try:
            while not any(task.done() for task in tasks):
                whole, jobs, touched.jobs = listed.is_set(), touched.jobs, set()
                listed.clear()
                looked_at = list(self._jobs.all() if whole else jobs)
                # Terms go first, so that a job which has lost its launcher is not placed again.
                terms = [fact for job in looked_at for fact in self._jobs.new_terms(job)]
                left = [
                    job for job in looked_at if self._jobs.notice_exit(job) or self._jobs.notice_silence(job)
                ]
                if whole or left or terms:
                    tags_stale.set()
                    reports = (report for job in left for report in self._jobs.report(job))
                    yield [*terms, *(self._full_report() if whole else reports)]
                else:
                    await runtime.wait(wakeup, None)
            next(task for task in tasks if task.done()).result()
        finally:
            listening.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_listing(self, listed: asyncio.Event, wakeup: asyncio.Event) -> None:
        failures = 0
        while True:
            await asyncio.sleep(min(self._poll, _RETRY) if failures else self._poll)
            try:
                await self._list()
            except RefusedError:
                if (failures := failures + 1) >= _FAILURES_IN_A_ROW:
                    raise
            else:
                failures = 0
                listed.set()
                wakeup.set()

    def _full_report(self) -> list[f.Fact]:
        released = (name for name in self._runtime.cluster.pools if self._is_released(name))
        reports = (report for job in self._jobs.all() for report in self._jobs.report(job))
        return [*self._fleet(), *reports, *map(f.BackendReleased, released), f.SourceSynced(self._kind)]

    def _fleet(self) -> Iterator[f.Fact]:
        instances, known = self._listings.instances, self._runtime.cluster.nodes
        # A stopped instance has no topology. With none ever, nothing says that it shares NVLink with another.
        self._racks = {name: each.rack or self._racks.get(name, name) for name, each in instances.items()}
        for name, instance in instances.items():
            switch = next(iter(instance.switches), known[name].seen_switch if name in known else "")
            yield f.NodeSeen(name, self._racks[name], switch, rough=True)
            yield from facts_of(name, self._kind, instance)
            yield from boot_of(known.get(name), instance, self._runtime.now())
            if self._listings.is_missing(name):
                yield f.SignalRaised(name, f"{self._kind}:unlisted", "silent", "the cloud did not list it")

    def _is_released(self, pool: str) -> bool:
        marker = release_marker(pool)
        return any(marker in tags for tags in self._tags.on.values())

    def _writes_to(self, pool: str) -> bool:
        cluster = self._runtime.cluster
        if cluster.ledger.settings is None:
            return pool in self._asked and not self._is_released(pool)
        return pool in cluster.pools and cluster.pools[pool].writes and not self._is_released(pool)

    async def _keep_tagging(self, tags_stale: asyncio.Event) -> None:
        while True:
            await tags_stale.wait()
            tags_stale.clear()
            await self._retag(self._tags.on.keys())

    async def _retag(self, names: Collection[str]) -> None:
        pools = [pool for pool in {*self._runtime.cluster.pools, *self._asked} if self._writes_to(pool)]
        ours = set(map(slug, pools))
        wanted: dict[str, dict[str, str | None]] = {
            name: dict.fromkeys(ASSIGNMENT) for name in names if self._tags.on.get(name, {}).get(POOL) in ours
        }
        for job in self._jobs.all() if pools else ():
            standing = self._jobs.standing(job)
            for rank, name in enumerate(standing.nodes if standing.pool in pools else ()):
                if name is not None and name in names:
                    wanted[name] = {**tags_for(job, standing.pool, rank)}
        stale = (name for name, tags in wanted.items() if self._tags.lacks(name, tags))
        try:
            await self._tags.write({n: wanted[n] for n in stale if not self._listings.is_missing(n)})
        except RefusedError as error:
            if str(error) != self._complaint:
                logger.warning(
                    "could not tag an instance; trying again after the next listing", why=str(error)
                )
            self._complaint = str(error)

    async def reconcile(self, intent: JobIntent | RackFence) -> Sequence[f.Fact]:
        if not self._listed:
            await self._list()
        if self._is_released(intent.pool):
            raise ReleasedError(intent.pool)
        if isinstance(intent, RackFence):
            return ()
        self._asked.add(intent.pool)
        runtime, wakeup, before = self._runtime, asyncio.Event(), self._jobs.standing(intent.job).nodes
        with runtime.listen(lambda changes: wakeup.set() if intent.job in changes.jobs else None):
            deadline = runtime.now() + _FOLLOW_FOR
            while (until := self._jobs.carry_out(intent)) is not None:
                outdated = runtime.cluster.jobs[intent.job].intent.generation > intent.generation
                if outdated or runtime.now() >= deadline:
                    return ()
                await runtime.wait(wakeup, min(until, deadline))
        await wait_at_most(_TAG_PATIENCE, self._retag({name for name in (*before, *intent.nodes) if name}))
        return [*self._jobs.new_terms(intent.job), *self._jobs.report(intent.job)]

    async def tell(self, notice: Notice) -> None:
        """A job's launcher reads the same from the log, and prints it."""

    async def release(self, pool: str, return_nodes: bool) -> None:
        """No scheduler is there to give a faulty instance work, so none has to be kept out."""
        await self._list()
        if not self._is_released(pool):
            present = sorted(name for name in self._tags.on if not self._listings.is_missing(name))
            await self._tags.write({name: {release_marker(pool): "true"} for name in present[:_MARKED]})
        assigned = [name for name, tags in self._tags.on.items() if tags.get(POOL) == slug(pool)]
        await self._tags.write({name: dict.fromkeys(ASSIGNMENT) for name in assigned})

    async def resume(self, pool: str) -> None:
        await self._list()
        await self._tags.write({name: {release_marker(pool): None} for name in self._tags.on})


async def marks_on(provider: Provider) -> list[Mark]:
    """The tags that a release removes, by job."""
    ours = [each for each in await asyncio.to_thread(provider.instances) if POOL in each.tags]
    tagged = grouped(((each.tags[POOL], each.tags.get(JOB, "")), each.name) for each in ours)
    return [
        Mark(pool, f"the tags of job {job} on {compress(sorted(names))}")
        for (pool, job), names in sorted(tagged.items())
    ]
