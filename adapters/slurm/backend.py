"""Slurm behind the backend protocol."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from itertools import islice
from typing import Annotated
from weakref import WeakValueDictionary

import structlog
from msgspec import Meta, Struct
from msgspec.structs import replace

from rackward.adapters.base.checkup import Check, enforces
from rackward.adapters.base.protocol import JobIntent, Mark, Notice, RefusedError, ReleasedError, Runtime
from rackward.adapters.base.standalone import Standalone
from rackward.adapters.base.waiting import Backoff
from rackward.adapters.slurm.act import release
from rackward.adapters.slurm.act.fences import apply_fence
from rackward.adapters.slurm.act.job_writes import keep_waiting, restore_dependencies, update_job
from rackward.adapters.slurm.act.requeue import JobReconciler, require_lease
from rackward.adapters.slurm.act.reservation_jobs import Attachments
from rackward.adapters.slurm.act.upkeep import upkeep_for
from rackward.adapters.slurm.act.windows import Window
from rackward.adapters.slurm.api import commands, scontrol
from rackward.adapters.slurm.api.config import read_config
from rackward.adapters.slurm.api.scontrol import SlurmJob
from rackward.adapters.slurm.checks import check_slurm
from rackward.adapters.slurm.marks import notified_by, with_note, with_notice
from rackward.adapters.slurm.observe.boots import new_boots
from rackward.adapters.slurm.observe.dependents import Dependents
from rackward.adapters.slurm.observe.observed import Observed
from rackward.adapters.slurm.observe.reports import Reporter
from rackward.adapters.slurm.observe.standbys import shape_of
from rackward.adapters.slurm.sizes import is_resized
from rackward.adapters.slurm.start_times import is_deferred
from rackward.adapters.slurm.validation.checks import check_testing
from rackward.adapters.slurm.validation.jobs import is_test
from rackward.adapters.slurm.validation.tester import SlurmTester
from rackward.adapters.slurm.watch.jobs import Watches
from rackward.events.facts import Fact, JobExited
from rackward.events.jobs import Priority, Seconds, job_name
from rackward.events.settings import Settings, about
from rackward.state.cluster import Cluster
from rackward.state.fences import RackFence
from rackward.state.records import Job

logger = structlog.get_logger()

TOPOLOGY_EVERY = 60.0
# A poll that took T is followed by a pause of this many T, so a busy slurmctld is asked less often.
PAUSE_FACTOR = 4
# One call follows a job this long, since the runtime's back-off would add seconds to a repair.
FOLLOW_FOR = 25.0
MAX_STEPS = 200
RELEASE_ROUNDS = 10
NOTES_AT_ONCE = 10  # after each poll, which they hold up
RESTARTS_WITHIN = 8.0  # a release keeps the nodes of a requeued job this long for it
# Fences that wait for their turn share one reading of the jobs and nodes, until it is this old.
SHARE_FOR = 1.0


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    poll: Annotated[
        Seconds, about("The pause between readings, or four times as long as a slow one took.")
    ] = 2.0
    qos_priority: Annotated[
        dict[str, Priority],
        about(
            "The priority of each QOS, such as `{ high = 10 }`. Any other has 0. "
            "Slurm's own priority grows with age, so it gives no right to stop other jobs."
        ),
    ] = {}
    place: Annotated[
        bool, about("Hold-and-pin: Rackward chooses the nodes of jobs that the submit filter keeps waiting.")
    ] = False
    test_output: Annotated[
        str,
        Meta(pattern=r"^(/[^\\\x00]*)?$"),
        about(
            "The folder for the output of `[validation]` tests, as an absolute path that is the same on the "
            "nodes. It must belong to Rackward's user, and nobody else may write to it."
        ),
    ] = ""
    test_options: Annotated[
        tuple[str, ...], about('More options of `sbatch` for those tests, such as `["--account=ops"]`.')
    ] = ()


class Slurm:
    def __init__(self, options: Options, runtime: Runtime) -> None:
        self._options, self._runtime = options, runtime
        self._reporter = Reporter(options.qos_priority, options.place)
        self._version: tuple[int, int] | None = None
        self._topology: Observed | None = None  # a reading of the racks and the config alone
        self._left_out: list[str] = []
        self._unsplit: set[str] = set()
        self._writing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._fenced: dict[str, tuple[RackFence, float]] = {}  # by pool: its last fence, and when that lapses
        self._reserving = asyncio.Lock()
        self._shared: tuple[Observed, float] | None = None  # and when it was complete
        self._wakeup = asyncio.Event()
        self._resumes = 0
        self._watches = Watches(runtime)
        self.tester = SlurmTester(
            runtime,
            lambda: self._observe_since(runtime.now()),
            self._lapse,
            poll=options.poll,
            folder=options.test_output,
            options=options.test_options,
        )

    async def watch(self) -> AsyncGenerator[Sequence[Fact], None]:
        try:
            async with aclosing(self._poll()) as batches:
                async for batch in batches:
                    yield batch
        except Exception:
            self._watches.excuse()  # and they keep what they have learned for the next call
            raise
        except BaseException:
            self._watches.close()
            raise

    async def _poll(self) -> AsyncGenerator[Sequence[Fact], None]:
        runtime = self._runtime
        while True:
            resumes = self._resumes
            observed = await self.observe()
            if resumes != self._resumes:
                continue  # it may show the marker that has just been removed, which would release again
            took = runtime.now() - observed.began
            self._unsplit = {job.name for job in observed.jobs.values() if job.unsplit}
            boots = await new_boots(runtime.cluster, observed, runtime.now())
            progress = self._watches.facts(self._by_id(observed))
            yield [*boots, *progress, *self._reporter.full_report(runtime.cluster, observed)]
            if runtime.in_charge():
                await self._attach(observed)
                await self._keep_up(observed)
                await self._write_notes(observed)
            pause = max(self._options.poll, PAUSE_FACTOR * took, 0.1)
            await runtime.wait(self._wakeup, runtime.now() + pause)

    async def reconcile(self, intent: JobIntent | RackFence) -> Sequence[Fact]:
        if isinstance(intent, JobIntent):
            return await self._follow(intent)
        asked = self._runtime.now()
        await asyncio.sleep(0)  # so that fences which are sent together are all asked for before the reading
        async with self._reserving:
            observed = self._unless_released(intent.pool, await self._observe_since(asked))
            require_lease(self._runtime)
            window = Window(intent, observed, self._restarting(intent), self._runtime.now())
            await window.grow()
            cluster = self._runtime.cluster
            await apply_fence(intent, observed, cluster.nodes, cluster.settings.validation is not None)
            await self._keep_parked(intent, observed)
            await window.shrink()
        if intent.held and cluster.settings.validation:
            with suppress(RefusedError):  # the fence is in place, and the next one tries again
                await self.tester.give_way(intent.held)
        if not intent.empty:
            self._fenced[intent.pool] = (intent, self._runtime.now() + intent.lapse_after)
            self._wakeup.set()
        return ()

    async def tell(self, notice: Notice) -> None:
        name = job_name(notice.job)
        if not _is_slurm_job(notice.job):
            return
        if name in self._unsplit:  # a write would split off one task after another
            raise RefusedError(f"job {name} is still part of its array")
        async with self._lock(name):
            observed = self._unless_released(notice.pool, await self.observe(name))
            job = observed.jobs.get(name)
            if job is None or job.exited or (notice.topic == "protected" and shape_of(job)):
                return  # and one with standbys has no need of what it is protected from
            if (comment := with_notice(job.admin_comment, notice.pool, notice.text)) != job.admin_comment:
                await update_job(job, f"AdminComment={comment}")

    async def release(self, pool: str, return_nodes: bool) -> None:
        self._fenced.pop(pool, None)
        await release.set_marker(await self.observe(), pool, True)
        # Read back until nothing is left: an adapter may have had a call under way, or a reading to share.
        await asyncio.sleep(SHARE_FOR)
        for _ in range(RELEASE_ROUNDS):
            busy = await self.tester.release(pool)
            observed = await self.observe()

            def pool_of(job: SlurmJob, observed: Observed = observed) -> str:
                """The submit filter knows no pools, so its mark names the default one."""
                known = self._known(observed, job) if job.step == "waiting" else None
                return known.pool if known else ""

            busy |= await release.undo_nodes(observed, self._runtime.cluster, pool, return_nodes)
            busy |= await release.undo_reservations(observed, pool, keep_for_jobs=True)
            busy |= await release.undo_jobs(observed, pool, pool_of, self._read_jobs)
            if not busy and not await release.undo_reservations(await self._restarted(observed, pool), pool):
                return
        raise RefusedError("some reservations, drains or job changes are still to be undone")

    async def _restarted(self, observed: Observed, pool: str) -> Observed:
        """A reading from when the requeued jobs have started on their reserved nodes, or have had time to."""
        deadline = self._runtime.now() + RESTARTS_WITHIN
        while self._runtime.now() < deadline and any(
            release.is_about_to_start(job, observed, pool) for job in observed.jobs.values()
        ):
            await asyncio.sleep(0.3)
            observed = await self.observe()
        return observed

    async def resume(self, pool: str) -> None:
        await release.set_marker(await self.observe(), pool, False)
        self._resumes, self._shared = self._resumes + 1, None

    async def observe(self, only: str = "") -> Observed:
        """One whole reading, or an error. `only` names the one job to read."""
        began = self._runtime.now()
        self._version = self._version or await commands.version()
        if self._topology is None or self._runtime.now() > self._topology.began + TOPOLOGY_EVERY:
            config, topology = await read_config(), await scontrol.read_racks()
            racks, switches = topology.racks, topology.switches
            if topology.notes != self._left_out:
                self._left_out = topology.notes
                for note in topology.notes:
                    logger.warning("part of Slurm's topology is not used", detail=note)
            rack_of = {node: rack for rack, names in racks.items() for node in names}
            self._topology = Observed(racks, switches, rack_of, {}, {}, {}, self._runtime.now(), config)
        # Jobs first: a fault that ended one is then in the same reading as its end.
        jobs = await scontrol.read_jobs(self._version, only)
        tests = tuple(jobs.pop(name) for name, job in list(jobs.items()) if is_test(job))
        nodes, reservations = await scontrol.read_nodes(), await scontrol.read_reservations()
        return replace(
            self._topology, nodes=nodes, reservations=reservations, jobs=jobs, tests=tests, began=began
        )

    async def _read_jobs(self, only: str) -> dict[str, SlurmJob]:
        jobs = await scontrol.read_jobs(self._version or commands.OLDEST, only)
        return {name: job for name, job in jobs.items() if not is_test(job)}

    async def _observe_since(self, asked: float) -> Observed:
        """A reading begun after `asked`. Reservations span racks, so each fence reads those for itself."""
        if self._shared is not None:
            observed, complete = self._shared
            if observed.began >= asked and self._runtime.now() < complete + SHARE_FOR:
                return replace(observed, reservations=await scontrol.read_reservations())
        observed = await self.observe()
        self._shared = (observed, self._runtime.now())
        return observed

    async def _read_dependents(self) -> Dependents:
        self._reporter.dependents.see(await self._read_jobs(""))
        return self._reporter.dependents

    def _lock(self, job: str) -> asyncio.Lock:
        """To hold from reading a job to writing it, since each write replaces the whole AdminComment."""
        return self._writing.setdefault(job, asyncio.Lock())

    @asynccontextmanager
    async def _reread(self, name: str) -> AsyncIterator[SlurmJob | None]:
        """For a write that can wait for the next reading. None if the job is gone, or is being written."""
        if self._lock(name).locked():
            yield None
        else:
            async with self._lock(name):
                yield (await self._read_jobs(name)).get(name)

    def _known(self, observed: Observed, job: SlurmJob) -> Job | None:
        return self._runtime.cluster.jobs.get(self._reporter.id_of(self._runtime.cluster, observed, job))

    def _by_id(self, observed: Observed) -> dict[str, SlurmJob]:
        """The jobs that the log has asked to be watched."""
        cluster = self._runtime.cluster
        names = {job_name(job.id) for job in cluster.jobs.values() if job.spec.progress}
        jobs = filter(None, map(observed.jobs.get, sorted(names)))
        return {self._reporter.id_of(cluster, observed, job): job for job in jobs}

    async def _keep_parked(self, fence: RackFence, observed: Observed) -> None:
        for name in dict.fromkeys(map(job_name, fence.held.values())):
            if _is_parked(observed.jobs.get(name)):
                # It is read again: it may have been sent meanwhile, or been given a start time by its owner.
                async with self._reread(name) as job:
                    if job and _is_parked(job):
                        await keep_waiting(job, observed.config, fence.lapse_after)

    async def _keep_up(self, observed: Observed) -> None:
        """What jobs need that no intent asks for."""
        cluster = self._runtime.cluster
        for job in observed.jobs.values():
            marked = job.step or notified_by(job.admin_comment) or is_resized(job)
            known = self._known(observed, job) if marked else None
            if known is None or not cluster.pool_of(known).writes or self._lock(job.name).locked():
                continue
            await restore_dependencies(job, self._reporter.dependents)
            due = upkeep_for(cluster, known, job, observed.config)
            if due and not release.is_released(observed, known.pool):
                with suppress(RefusedError):  # the job may have moved on, and the next reading shows how
                    async with self._reread(job.name) as fresh:
                        if fresh and (action := upkeep_for(cluster, known, fresh, observed.config)):
                            require_lease(self._runtime)
                            await action()

    async def _write_notes(self, observed: Observed) -> None:
        """Also on jobs that the log does not have, which get no notices."""
        pools = self._runtime.cluster.pools
        open_to = {
            name for name, pool in pools.items() if pool.writes and not release.is_released(observed, name)
        }
        due = (
            (name, text)
            for name, (pool, text) in self._reporter.notes.items()
            if (pool in open_to if pool in pools else open_to and len(open_to) == len(pools))
            and not self._lock(name).locked()
        )
        for name, text in list(islice(due, NOTES_AT_ONCE)):
            with suppress(RefusedError):  # it may have ended
                async with self._reread(name) as job:
                    if job and not job.exited:
                        require_lease(self._runtime)
                        await update_job(job, f"AdminComment={with_note(job.admin_comment, text)}")

    def _unless_released(self, pool: str, observed: Observed) -> Observed:
        if release.is_released(observed, pool):
            self._fenced.pop(pool, None)
            raise ReleasedError(pool)
        return observed

    async def _follow(self, intent: JobIntent) -> Sequence[Fact]:
        runtime, name = self._runtime, job_name(intent.job)
        gone = [JobExited(intent.job, intent.generation, intent.basis + 1, "cancelled")]
        if not _is_slurm_job(intent.job):
            return gone
        deadline, backoff = runtime.now() + FOLLOW_FOR, Backoff(0.05, 0.8)
        steps = JobReconciler(intent, runtime, self._lapse(intent.pool), self._read_dependents)
        if intent.want == "run" and runtime.cluster.settings.validation and not self._is_outdated(intent):
            require_lease(runtime)
            await self.tester.give_way(intent.nodes)  # or the test would pass for another's job there
        for _ in range(MAX_STEPS):
            async with self._lock(name):
                observed = self._unless_released(intent.pool, await self.observe(name))
                if (job := observed.jobs.get(name)) is None:
                    return gone
                # The call may have waited for its turn, or for Slurm, while the log moved on.
                superseded = intent.generation > job.generation and self._is_outdated(intent)
                result = "done" if superseded else await steps.take(job, observed)
            if result == "moot":
                self._reporter.echoes[intent.job] = intent.generation
            if result not in ("again", "soon") or runtime.now() > deadline or self._is_outdated(intent):
                report = self._reporter.report(runtime.cluster, observed, job, intent.job)
                return [report] if report else []
            if result == "soon":
                await runtime.wait(asyncio.Event(), runtime.now() + backoff.pause())
        raise RefusedError(f"scontrol accepts the changes to job {name}, but they do not take effect")

    def _is_outdated(self, intent: JobIntent) -> bool:
        known = self._runtime.cluster.jobs.get(intent.job)
        return known is not None and (known.intent.generation > intent.generation or known.settled)

    def _lapse(self, pool: str) -> float:
        if pool in self._fenced:
            return self._fenced[pool][0].lapse_after
        own = self._runtime.cluster.pools.get(pool)
        return (own.policy if own else self._runtime.cluster.settings.policy).fail_open_after

    def _restarting(self, fence: RackFence) -> list[str]:
        """The held nodes, less those of a job that only waits for them."""
        jobs = self._runtime.cluster.jobs
        return [node for node, job in fence.held.items() if job not in jobs or jobs[job].phase == "placed"]

    async def _attach(self, observed: Observed) -> None:
        """The upkeep of fences that are in force. In observe mode there are none, so nothing is written."""
        cluster = self._runtime.cluster
        for pool, (fence, lapses_at) in list(self._fenced.items()):
            acts = pool not in cluster.pools or cluster.pools[pool].acts or cluster.ledger.settings is None
            if self._runtime.now() >= lapses_at or release.is_released(observed, pool):
                del self._fenced[pool]
                continue

            def borrows(job: SlurmJob, most: int = fence.lend_up_to if acts else 0) -> bool:
                # With a range of nodes, it could take more spares than a borrower may have.
                if not max(job.size, job.max_size) <= most or shape_of(job):
                    return False
                if (known := self._known(observed, job)) is None:
                    return self._reporter.would_borrow(cluster, observed, job)
                return known.borrower and known.spec.hosted and (known.phase == "queued" or bool(job.nodes))

            def has_hold(job: SlurmJob) -> bool:
                # Nodes that a plan keeps for it are not its own until the plan is complete.
                known = self._known(observed, job)
                return known is None or (known.phase == "queued" and not known.plans)

            if Attachments(pool, observed, fence.lapse_after, borrows, has_hold).due:
                async with self._reserving:  # a fence may have changed the reservations since the reading
                    fresh = replace(observed, reservations=await scontrol.read_reservations())
                    left = self._fenced.get(pool, (fence, 0.0))[1] - self._runtime.now()
                    if left > 0:
                        with suppress(RefusedError):  # the next reading shows how far it came
                            await Attachments(pool, fresh, left, borrows, has_hold).apply(self._reread)


def _is_parked(job: SlurmJob | None) -> bool:
    return job is not None and job.step == "parked" and is_deferred(job)


def _is_slurm_job(job: str) -> bool:
    """Slurm has no job that came from `rackward submit`."""
    return job.rpartition("#")[2].isdigit() and job_name(job).replace("_", "", 1).isdigit()


async def list_marks(options: Options) -> list[Mark]:
    return list(release.marks_on(await Slurm(options, Standalone(Cluster())).observe()))


async def check_setup(options: Options, settings: Settings) -> Sequence[Check]:
    checks = await check_slurm(settings, options.place)
    if settings.validation and enforces(settings) and all(check.result != "failed" for check in checks):
        checks += await check_testing(settings.validation.timeout, options.test_output, options.test_options)
    return checks


open_backend = Slurm
