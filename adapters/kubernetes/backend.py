"""Kubernetes behind the backend protocol."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import aclosing, closing
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from rackward.adapters.base.protocol import JobIntent, Mark, Notice, RefusedError, ReleasedError, Runtime
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.act.admission_policy import AdmissionPolicy, lift_guard
from rackward.adapters.kubernetes.act.check_answers import CheckAnswers
from rackward.adapters.kubernetes.act.fence_keeper import FenceKeeper
from rackward.adapters.kubernetes.act.fences import bar_faulty
from rackward.adapters.kubernetes.act.job_restart import begin_restart, drop_copy, finish_restart
from rackward.adapters.kubernetes.act.reconcile import GangReconciler, Result, finish_deletions, why_unbound
from rackward.adapters.kubernetes.act.release import awaits_pods, marks_in, undo
from rackward.adapters.kubernetes.act.surge import Surges
from rackward.adapters.kubernetes.act.tas_repair import TasRepairs
from rackward.adapters.kubernetes.act.tell.nodes import NodeEvents
from rackward.adapters.kubernetes.act.tell.owners import Owners
from rackward.adapters.kubernetes.act.upkeep import Upkeep
from rackward.adapters.kubernetes.act.validation import PodTester
from rackward.adapters.kubernetes.act.watchdog import lift_lapsing
from rackward.adapters.kubernetes.checks import check_setup
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.conditions import rules_in
from rackward.adapters.kubernetes.observe.feed import ChangeFeed
from rackward.adapters.kubernetes.observe.fleet import RACK_LABELS
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.records import Record
from rackward.adapters.kubernetes.observe.reports import Reporter
from rackward.adapters.kubernetes.observe.tas_gangs import is_under_tas
from rackward.adapters.kubernetes.observe.terms import can_restart
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.options import Options
from rackward.adapters.kubernetes.watch.watches import LOOK_EVERY, Watches
from rackward.events.facts import Fact, JobExited
from rackward.events.jobs import job_name
from rackward.state.fences import RackFence
from rackward.state.views import has_fault

__all__ = ["Options", "check_setup", "lift_lapsing", "list_marks", "open_backend"]

# One call follows a job this long, since the runtime's back-off would add seconds to a repair.
_FOLLOW_FOR = 5.0
_LOOK_EVERY = 1.0
_AWAIT_CONTROLLER = 30.0
_RELEASE_FOR = 60.0
_AWAIT_FULL_SIZES = 40.0  # one workload must not hold up the release of all the others
_AWAIT_PODS = 10.0  # that replace those just stopped; a quota may keep them from ever coming


class Kubernetes:
    def __init__(self, options: Options, runtime: Runtime) -> None:
        self._options, self._runtime = options, runtime
        self._cache, self._reporter = ClusterCache(options), Reporter(options, runtime)
        self._owners = Owners(self._cache, self._reporter, runtime)
        self._node_events = NodeEvents(self._cache, runtime)
        self._answers = CheckAnswers(self._cache, self._reporter, runtime)
        self._surges = Surges(self._cache, runtime)
        self._fences = FenceKeeper(self._cache, self._reporter, runtime)
        self._tas = TasRepairs(self._cache, runtime, self._fences.refit, self._owners)
        self.tester = PodTester(self._cache, runtime)
        rules_in(options.rules)  # a file that cannot be read is refused at the start
        nodes = runtime.cluster.nodes.values()
        self._cache.known_racks = {node.name: node.listed_rack for node in nodes if node.listed_rack}
        self._busy: set[str] = set()
        self._gaps_reported: int | None = None  # the view's, as of the last report; None if nobody watches

    def _tasks(self) -> list[Callable[[], Coroutine[None, None, None]]]:
        """What runs for as long as the backend is watched. `observe/feed.py` shows how to write one."""
        cache, reporter, runtime = self._cache, self._reporter, self._runtime
        return [
            Upkeep(cache, reporter, runtime, self._owners, self._busy, self._log_is_behind).run,
            self._surges.run,
            AdmissionPolicy(cache, reporter, runtime).run,
            self._fences.run,
            self._owners.run,
            self._node_events.run,
            *[self._answers.run] * self._options.admission_check,
        ]

    async def watch(self) -> AsyncGenerator[Sequence[Fact], None]:
        self._gaps_reported = -1
        async with self._cache as cache:
            self._reporter.forget()
            tasks = [asyncio.create_task(run()) for run in self._tasks()]
            for task in tasks:
                task.add_done_callback(lambda _: cache.mark(()))  # which ends the wait below
            try:
                async with aclosing(self._reports(tasks)) as reports:
                    async for facts in reports:
                        yield facts
            except (GeneratorExit, asyncio.CancelledError):
                self._gaps_reported = None
                raise
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _reports(self, tasks: list[asyncio.Task[None]]) -> AsyncGenerator[Sequence[Fact], None]:
        cache, reporter, within = self._cache, self._reporter, 0.0
        with ChangeFeed(cache, self._runtime) as feed, closing(Watches(cache, self._runtime)) as watches:
            while not any(task.done() for task in tasks):
                observed, changed = await feed.next(within)
                if not observed.rack_of:
                    labels = self._options.rack_label or ", ".join(RACK_LABELS)
                    raise RefusedError(f"no node has a rack label: set rack_label. Tried {labels}")
                gaps, jobs = cache.gaps, reporter.jobs(observed, changed.gangs)
                facts = [*watches.look(changed.gangs, jobs), *reporter.report_of(observed, changed)]
                for name in filter(reporter.is_unsure, changed.gangs):
                    feed.again(name, _LOOK_EVERY)
                if facts:
                    yield facts
                self._gaps_reported = gaps
                # With no change, a gang may stall, and the pod of a test may come to count as stuck.
                within = LOOK_EVERY if watches or observed.tests else math.inf
        next(task for task in tasks if task.done()).result()

    async def reconcile(self, intent: JobIntent | RackFence) -> Sequence[Fact]:
        async with self._cache:
            if isinstance(intent, RackFence):
                await self._observe_unless_released(intent.pool)
                await self._fences.apply(intent)
                return ()
            self._busy.add(intent.job)
            try:
                return await self._follow(intent)
            finally:
                self._busy.discard(intent.job)

    async def tell(self, notice: Notice) -> None:
        self._answers.hear(notice)
        async with self._cache:
            observed = await self._observe_unless_released(notice.pool)
            await self._owners.tell(observed, notice)

    async def release(self, pool: str, return_nodes: bool) -> None:
        async with self._cache as cache:
            if pool not in (await cache.observe()).released:
                await writes.set_data(cache, names.RELEASED, {pool: datetime.now(UTC).isoformat()})
                if not return_nodes:
                    await bar_faulty(cache, await cache.observe(), self._runtime.cluster, pool)
            await self._surges.release(pool)
            await lift_guard(cache, await cache.observe())
            # Read back until nothing is left: an adapter may have had a call under way.
            began = self._runtime.now()
            while (now := self._runtime.now()) < began + _RELEASE_FOR:
                observed = await cache.observe()
                pool_of = partial(self._reporter.pool_of, observed)
                coming = any(awaits_pods(gang) and pool_of(gang) == pool for gang in observed.gangs.values())
                patient = now < began + _AWAIT_FULL_SIZES
                if not await undo(cache, observed, pool, pool_of, return_nodes, now, patient) and not (
                    coming and now < began + _AWAIT_PODS
                ):
                    return await self._owners.tell_released(observed, pool)
                await cache.change_from(observed, _LOOK_EVERY)
        raise RefusedError("some taints, gates or pods are still to be removed")

    async def resume(self, pool: str) -> None:
        async with self._cache as cache:
            if pool in (await cache.observe()).released:
                await writes.set_data(cache, names.RELEASED, {pool: None})

    def _log_is_behind(self) -> bool:
        """Whether the log still lacks what changed during a gap in the watches."""
        return self._gaps_reported not in (None, self._cache.gaps)

    async def _observe_unless_released(self, pool: str) -> KubeView:
        observed = await self._cache.observe()
        if pool in observed.released:
            raise ReleasedError(pool)
        return observed

    async def _follow(self, intent: JobIntent) -> Sequence[Fact]:
        cache, runtime, job = self._cache, self._runtime, intent.job
        deadline, gaps = runtime.now() + _FOLLOW_FOR, cache.gaps
        while True:
            observed = await self._observe_unless_released(intent.pool)
            # What was missed in a gap may void the intent. If it does not, the runtime asks again.
            if self._log_is_behind() or (self._gaps_reported is not None and cache.gaps != gaps):
                return ()
            record, gang = self._reporter.record(observed, job), self._reporter.gang_of(observed, job)
            if max(record.generation + 1, record.begun) > intent.generation:
                # The terms say whether pods that are bound also run.
                terms = self._reporter.terms(observed, job, gang) if gang else None
                return list(filter(None, [terms, self._reporter.report(observed, job)]))
            known = runtime.cluster.jobs.get(job)
            if known is not None and known.intent.generation > intent.generation:
                return ()
            if await self._step(observed, gang, record, intent) == "done":
                record = self._reporter.record(await cache.observe(), job)
                record = replace(record, pool=intent.pool, begun=intent.generation)
                await writes.save(cache, replace(record, generation=intent.generation))
                if intent.want == "end" and gang is not None and not gang.ending:
                    return [self._reporter.cancelled(job, intent.generation)]
                continue
            known = runtime.cluster.jobs.get(job)
            if known is not None and (known.intent.generation > intent.generation or known.settled):
                return ()
            if runtime.now() > deadline:
                if gang and gang.placer != "kueue" and (refusal := why_unbound(observed, gang, intent)):
                    raise refusal
                return ()
            await cache.change_from(observed, _LOOK_EVERY)

    async def _step(self, observed: KubeView, gang: Gang | None, record: Record, intent: JobIntent) -> Result:
        cache, job, now = self._cache, intent.job, self._runtime.now()
        if record.replacing and intent.want == "end" and gang is None:
            await drop_copy(cache, job)
            await writes.save(cache, replace(record, replacing=""))
            return "waiting"
        if record.replacing:
            await finish_restart(cache, record)
            return "waiting"
        if gang is None:
            name = job_name(job)
            leaving = [] if name in observed.gangs else observed.pods.leftovers.get(name, [])
            await finish_deletions(cache, observed, leaving, now, hurry=False)
            return "done" if isinstance(self._reporter.report(observed, job), JobExited) else "waiting"
        if gang.ending:
            anew = intent.restarted > max(record.generation, record.restarted) and intent.want != "end"
            if not (anew and gang.ending == "failed" and can_restart(gang, self._options)):
                return "done"
            await begin_restart(cache, gang, replace(record, pool=intent.pool, restarted=intent.restarted))
            await writes.emit_event(
                cache, gang, "Restarted", "It failed with a node's fault, so Rackward creates it again", job
            )
            return "waiting"
        if is_under_tas(gang, observed.quotas.of(gang)) and intent.want != "end":
            return await self._tas.step(observed, gang, record, intent, self._is_overdue(job, now))
        if self._started_by_others(observed, gang, record, intent):
            return "done"
        if intent.want == "stop" and gang.serving:
            if record.nodes and await self._surges.comes_first(gang, intent):
                return "waiting"
            intent = self._surges.without_lead_time(intent)
        if record.begun < intent.generation:
            nodes = intent.nodes if intent.want == "run" and not gang.suspended else ()
            begun = replace(record, pool=intent.pool, begun=intent.generation, nodes=nodes, restoring=False)
            if intent.spec.min_nodes and nodes:
                if len(nodes) != gang.size and gang.succeeded:
                    raise RefusedError("some of its ranks have finished, so it keeps its size")
                begun = replace(begun, slice=intent.roles[0].slice)
            due = [writes.save(cache, begun)]
            if said := self._owners.begin(observed, gang, intent, record.nodes):
                due += [writes.emit_event(cache, gang, said.reason, said.message, f"{job} {begun.begun}")]
            await asyncio.gather(*due)
            if begun.slice and nodes and len(nodes) != gang.size:
                return "waiting"  # the next view has the gang at its new size
        # The pods of a job that has lost a peer to a fault cannot save.
        known = self._runtime.cluster.jobs.get(job)
        hurry = intent.want == "end" or known is None or has_fault(self._runtime.cluster, known)
        steps = GangReconciler(cache, observed, gang, intent, now, hurry)
        return await steps.take(self._is_overdue(job, now))

    def _is_overdue(self, job: str, now: float) -> bool:
        """A back-off or a quota must not run an intent into its deadline. Upkeep pins late pods."""
        cluster = self._runtime.cluster
        if (known := cluster.jobs.get(job)) is None or known.settled:
            return False
        return now > known.intent.at + min(cluster.pool_of(known).policy.start_timeout / 3, _AWAIT_CONTROLLER)

    def _started_by_others(self, observed: KubeView, gang: Gang, record: Record, intent: JobIntent) -> bool:
        """Whether someone else has ungated it since the intent was decided. Rackward then leaves it there."""
        free = {
            pod.spec.node_name for _, pod in gang.live if names.HOSTNAME not in pod.spec.node_selector
        } - {""}
        if intent.want == "end" or not free:
            return False
        # Nothing is reported in the midst of an intent, so the revision cannot tell of these.
        if (known := self._runtime.cluster.jobs.get(intent.job)) and not free.issubset(known.observed.nodes):
            return True
        if record.nodes or record.begun == intent.generation:
            return False
        report = self._reporter.report(observed, intent.job)
        return report is not None and report.revision > intent.basis


async def list_marks(options: Options) -> list[Mark]:
    async with ClusterCache(options) as cache:
        return list(marks_in(await cache.observe()))


open_backend = Kubernetes
