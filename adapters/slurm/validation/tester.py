"""Runs the site's test on Slurm. All that it knows of a test is in Slurm, so any process can carry on.

The job and its reservation have one name. The reservation is OVERLAP, so the job gets nodes that a fence
keeps from everybody else, and the fence stays as it is. It is not FLEX, so Slurm ends the job if it lapses.
"""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress

from rackward.adapters.base.protocol import RefusedError, Runtime
from rackward.adapters.base.validation import NodeTest, Ran
from rackward.adapters.slurm import marks
from rackward.adapters.slurm.act.release import is_released
from rackward.adapters.slurm.act.requeue import require_lease
from rackward.adapters.slurm.api import commands
from rackward.adapters.slurm.api.scontrol import read_nodes, read_reservations
from rackward.adapters.slurm.observe.observed import Observed
from rackward.adapters.slurm.start_times import as_date
from rackward.adapters.slurm.validation import jobs
from rackward.adapters.slurm.validation.folder import obstacle_in, output_file, read_output
from rackward.adapters.slurm.validation.jobs import Run
from rackward.adapters.slurm.validation.script import last_line, script_of
from rackward.adapters.slurm.watch.jobs import own_name
from rackward.files.hostlist import compress

_BY_SIGNAL = range(129, 160)  # a shell's status for a command that a signal has ended
_CUT_SHORT = "its output is cut short, as on a full file system"


class SlurmTester:
    def __init__(
        self,
        runtime: Runtime,
        observe: Callable[[], Awaitable[Observed]],
        lapse_of: Callable[[str], float],
        *,
        poll: float,
        folder: str,
        options: Sequence[str],
    ) -> None:
        self._runtime, self._observe, self._lapse_of = runtime, observe, lapse_of
        self._poll, self._folder, self._options = max(poll, 0.1), folder, options

    async def run(self, test: NodeTest) -> Ran:
        name = marks.name_of_test(test.pool, test.id)
        try:
            if not await jobs.read_runs("--me", f"--name={name}"):
                await self._start(test, name)
            ran = await self._wait(test, name)
        except RefusedError:
            await self._clear(name)
            raise
        await self._clear(name)
        return ran

    async def end_all_but(self, wanted: Collection[str]) -> None:
        cluster = self._runtime.cluster
        pools = cluster.pools if cluster.ledger.settings else {}

        def unwanted(name: str) -> bool:
            pool = pools.get(marks.reserved_by(name))  # another Rackward may enforce what this one observes
            return marks.id_of_test(name) not in wanted and (pool is None or pool.mode == "enforce")

        await self._end(filter(unwanted, await _names()))

    async def release(self, pool: str) -> bool:
        """Whether there was anything to do."""
        names = [name for name in await _names() if marks.reserved_by(name) == pool]
        await self._end(names)
        return bool(names)

    async def give_way(self, nodes: Collection[str | None]) -> None:
        """Once this returns, a reading of Slurm shows no test on these nodes."""
        tests = (found for found in (await read_reservations()).values() if marks.id_of_test(found.name))
        await self._end(found.name for found in tests if not found.nodes.isdisjoint(nodes))

    async def _start(self, test: NodeTest, name: str) -> None:
        if self._folder and (obstacle := await obstacle_in(self._folder)):
            raise RefusedError(obstacle)
        observed, where = await self._observe(), compress(sorted(test.nodes))
        if is_released(observed, test.pool):
            raise RefusedError(f"pool {test.pool} is released")
        nodes = list(filter(None, map(observed.nodes.get, test.nodes)))
        if len(nodes) < len(test.nodes) or not (partitions := jobs.shared_partitions(nodes)):
            raise RefusedError(f"no partition that is up has {where}")
        for found in observed.site_reservations(test.timeout):
            if not found.nodes.isdisjoint(test.nodes):
                raise RefusedError(f"the test of {where} would reach into the reservation {found.name}")
        limits = await jobs.time_limits(partitions, test.timeout)
        require_lease(self._runtime)
        if name in observed.reservations:  # of a process that died before it submitted, so it may have lapsed
            await _delete(name)
        await commands.run(
            *("scontrol", "create", f"ReservationName={name}", f"Nodes={where}", "StartTime=now"),
            *(self._end_time(test), f"Users={own_name()}", "Flags=OVERLAP,IGNORE_JOBS"),
        )
        gpus = min(node.gpus for node in nodes)
        output = output_file(self._folder, test).replace("%", "%%") if self._folder else os.devnull
        # If Rackward dies, a job that never starts leaves the queue by itself.
        deadline = time.time() + test.start_timeout + 60 * max(limits.values()) + 60
        options = [
            *("--mem=0", "--chdir=/", "--propagate=NONE", *([f"--gres=gpu:{gpus}"] if gpus else [])),
            *self._options,
            *(f"--job-name={name}", f"--reservation={name}", f"--nodelist={where}", f"--nodes={len(nodes)}"),
            *("--exclusive", "--no-requeue", "--export=NIL", f"--deadline={as_date(int(deadline))}"),
            *(f"--output={output}", "--open-mode=truncate"),
        ]
        await jobs.submit(limits, options, script_of(test))

    def _end_time(self, test: NodeTest) -> str:
        return f"EndTime=now+{math.ceil(max(self._lapse_of(test.pool), 3 * self._poll, 3))}"

    async def _wait(self, test: NodeTest, name: str) -> Ran:
        began, renew_at = time.time(), 0.0
        while True:
            try:
                runs = await jobs.read_runs("--me", f"--name={name}")
            except RefusedError:  # a test runs on while slurmctld is away
                if time.time() > began + test.start_timeout + test.timeout:
                    raise
            else:
                if not runs:
                    raise RefusedError("Slurm no longer lists the test's job")
                if runs[0].is_starting and runs[0].is_live and time.time() > began + test.start_timeout:
                    raise RefusedError(await _why_not_started(test, runs[0]))
                if ran := await self._outcome(test, runs[0]):
                    return ran
            if time.time() >= renew_at and self._runtime.in_charge():
                with suppress(RefusedError):
                    await commands.run("scontrol", "update", f"ReservationName={name}", self._end_time(test))
                    renew_at = time.time() + self._lapse_of(test.pool) / 3
            await asyncio.sleep(self._poll)

    async def _outcome(self, test: NodeTest, run: Run) -> Ran | None:
        """None while it is open."""
        if run.is_starting and run.is_live:
            return None
        # Slurm's times are whole seconds. A job that a hung GPU keeps COMPLETING has timed out too.
        took = (int(time.time()) if run.is_live else run.ended_at) - run.started_at
        by_itself_or_rackward = ("RUNNING", "COMPLETING", "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        if run.state in by_itself_or_rackward and run.started_at and took > math.ceil(test.timeout):
            return Ran(None, *await self._output(test, must_be_whole=False))
        if run.state in ("RUNNING", "COMPLETING", "STAGE_OUT", "SIGNALING"):
            return None
        if run.called_off:
            raise RefusedError(f"job {run.job} was {jobs.CALLED_OFF}")
        if run.state not in ("COMPLETED", "FAILED"):
            raise RefusedError(f"Slurm has the test's job {run.job} as {run.state}")
        if run.signal or (run.state == "FAILED" and not run.status):
            raise RefusedError(
                f"job {run.job} was killed, or Slurm could not launch it or open its output "
                f"(ExitCode={run.status}:{run.signal})"
            )
        output, unread = await self._output(test, must_be_whole=True)
        if run.status and unread == _CUT_SHORT:  # such as a TaskProlog that fails
            raise RefusedError(f"job {run.job} exited with status {run.status} before the test's end")
        return Ran(128 - run.status if run.status in _BY_SIGNAL else run.status, output, unread)

    async def _output(self, test: NodeTest, must_be_whole: bool) -> tuple[str, str]:
        """The output, and why it could not be read."""
        if not self._folder:
            return "", "there is no test_output under [backend]"
        path = output_file(self._folder, test)
        try:
            text = await read_output(path)
        except OSError as error:
            return "", f"{path}: {error.strerror}. The nodes and Rackward must share test_output"
        before, found, after = text.rpartition(f"\n{last_line(test)}\n")
        return ("", _CUT_SHORT) if must_be_whole and not found else (before + after, "")

    async def _clear(self, name: str) -> None:
        if self._runtime.in_charge():
            with suppress(RefusedError):  # `end_all_but` follows
                await self._end([name])

    async def _end(self, names: Iterable[str]) -> None:
        for name in names:
            for run in await jobs.read_runs(f"--name={name}"):
                if run.is_live:
                    await jobs.kill(run)
            await _delete(name)


async def _why_not_started(test: NodeTest, run: Run) -> str:
    """Slurm's reason, such as Resources, need not name the node that holds up the job."""
    found = []
    with suppress(RefusedError):
        if run.phase == "pending":  # or else the job itself has the nodes
            found = jobs.unavailable(filter(None, map((await read_nodes()).get, test.nodes)))
    held_up = f": Slurm has {', '.join(found)}" if found else ""
    return f"job {run.job} did not start in time ({run.reason}){held_up}"


async def _names() -> set[str]:
    """Of all tests that have left anything. A job that waits can outlast its reservation."""
    reserved = set(filter(marks.id_of_test, await read_reservations()))
    return reserved | {run.name for run in await jobs.read_runs("--me") if run.is_live}


async def _delete(reservation: str) -> None:
    try:
        await commands.run("scontrol", "delete", f"ReservationName={reservation}")
    except RefusedError:
        if reservation in await read_reservations():
            raise
