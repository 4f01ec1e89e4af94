"""Runs each test of nodes that the health controller orders, and kills it once it is not wanted."""

import asyncio
import hashlib

import structlog

from rackward.adapters.base.commands import for_nodes
from rackward.adapters.base.protocol import Backend, RefusedError, RunsTests
from rackward.adapters.base.validation import NodeTest
from rackward.adapters.base.waiting import Backoff
from rackward.adapters.signals.burn_in.judge import judge
from rackward.events.errors import RackwardError
from rackward.events.facts import ValidationFinished
from rackward.runtime.config.keys import ValidationTable
from rackward.runtime.log.follower import Log
from rackward.runtime.loops.source_reports import describe
from rackward.state.cluster import Changes, Cluster
from rackward.state.records import Validation
from rackward.state.validation import is_wanted

SOURCE = "validation"
SWEEP_DEADLINE = 30.0
# A request to start a test may reach the host after the request to kill it, so that is made once more.
SWEEP_AGAIN_AFTER = 5.0
_MAX_DETAIL = 1024

logger = structlog.get_logger()


def lasting_id(cluster_name: str, test: Validation) -> str:
    """Every process on a log gives the same. Another log numbers its tests alike, but at other times."""
    return hashlib.sha256(repr((cluster_name, test.id, test.at, test.nodes)).encode()).hexdigest()[:16]


def peer_bandwidths(cluster: Cluster, test: Validation) -> list[float]:
    """What the pool's other nodes last measured in tests of this size that they passed."""
    pool, own = cluster.pool_at(cluster.nodes[test.nodes[0]]), set(test.nodes)
    latest: dict[tuple[str, ...], float] = {}
    for node in cluster.nodes.values():
        if node.tests and node.rack and cluster.pool_at(node) is pool:
            alike = (t for t in reversed(node.tests) if t.result == "passed" and len(t.nodes) == len(own))
            if (last := next(alike, None)) and last.bandwidth and own.isdisjoint(last.nodes):
                latest[last.nodes] = last.bandwidth
    return list(latest.values())


class Validations:
    """It runs under the backend's lease, and keeps nothing that matters: the orders are in the log."""

    def __init__(self, log: Log, backend: Backend, table: ValidationTable | None) -> None:
        self._log, self._backend, self._table = log, backend, table
        self._wakeup = asyncio.Event()
        self._running: dict[str, asyncio.Task[None]] = {}
        self._sweep_at: float | None = 0.0
        self._sweep_again = False
        self._backoff, self._failure = Backoff(), ""
        self._has_tested = False

    async def run(self, heard: asyncio.Event) -> None:
        """It begins once the backend is `heard`, since the state may be old until then."""
        log = self._log
        await heard.wait()
        with log.listen(self._notice), log.clock.working():
            async with asyncio.TaskGroup() as group:
                while True:
                    self._wakeup.clear()
                    await self._in_charge()
                    wanted = self._wanted()
                    self._call_off(self._running.keys() - wanted.keys())
                    sweep_at = self._sweep_at if self._may_sweep() else None
                    if sweep_at is not None and sweep_at <= log.now():
                        await self._sweep(set(wanted))  # no test starts meanwhile, or this could kill it
                        continue
                    for name in wanted.keys() - self._running.keys():
                        self._running[name] = group.create_task(self._carry_out(name, wanted[name]))
                        self._has_tested = True
                    await asyncio.sleep(0)  # the tests count as work before this rests
                    await log.wait(self._wakeup, sweep_at)

    async def _in_charge(self) -> None:
        """A process that has lost the lease neither ends its successor's tests nor reports on them."""
        while not self._log.in_charge():  # noqa: ASYNC110 (the lease has no event)
            await asyncio.sleep(0.2)

    def _notice(self, changes: Changes) -> None:
        if self._running or self._log.cluster.ledger.tests or changes.everything:
            self._wakeup.set()

    def _wanted(self) -> dict[str, Validation]:
        cluster, name = self._log.cluster, self._log.stream.cluster
        tests = cluster.ledger.tests.values()
        return {lasting_id(name, t): t for t in tests if t.report is None and is_wanted(cluster, t)}

    def _call_off(self, names: set[str]) -> None:
        for name in names:
            self._running.pop(name).cancel()
            self._sweep_at, self._sweep_again = 0.0, True

    def _may_sweep(self) -> bool:
        """A backend that is only observed gets no write, and one that never tests needs no right to."""
        cluster = self._log.cluster
        tests = self._table or cluster.settings.validation or cluster.ledger.validating_since
        return self._has_tested or bool(tests and any(p.mode == "enforce" for p in cluster.pools.values()))

    async def _sweep(self, wanted: set[str]) -> None:
        await asyncio.sleep(0)  # those that were called off hear of it first
        try:
            if isinstance(self._backend, RunsTests):
                async with asyncio.timeout(SWEEP_DEADLINE):
                    await self._backend.tester.end_all_but(wanted)
        except Exception as error:
            if (why := _why(error)) != self._failure:
                logger.warning("could not end the tests that are not wanted; trying again", why=why)
            self._sweep_at, self._failure = self._log.now() + self._backoff.pause(), why
            return
        self._sweep_at = self._log.now() + SWEEP_AGAIN_AFTER if self._sweep_again else None
        self._sweep_again, self._failure = False, ""
        self._backoff.reset()

    async def _carry_out(self, name: str, test: Validation) -> None:
        with self._log.clock.working():  # a test takes real time, whatever `--speed` says
            try:
                report = await self._attempt(name, test)
            except Exception as error:
                report = ValidationFinished(test.id, "inconclusive", _why(error))
            await self._in_charge()
            if report.result != "passed":
                logger.warning(
                    "a test did not pass", node=test.nodes[0], result=report.result, why=report.detail
                )
            await self._log.report(SOURCE, [report])

    async def _attempt(self, name: str, test: Validation) -> ValidationFinished:
        cluster, table = self._log.cluster, self._table or ValidationTable()
        together = test.occasion == "rack" or len(test.nodes) > 1
        if not (command := table.rack_command if together else table.command):
            key = "rack_command" if together else "command"
            raise RefusedError(f"not run: the process that has the backend has no [validation] {key}")
        if not isinstance(self._backend, RunsTests):
            raise RefusedError("not run: this backend cannot run tests")
        first = cluster.nodes[test.nodes[0]]
        pool = cluster.pool_at(first)
        ran = await self._backend.tester.run(
            NodeTest(
                id=name,
                pool=pool.name,
                rack=first.rack,
                nodes=test.nodes,
                command=for_nodes(command, *test.nodes),
                timeout=(cluster.settings.validation or table).timeout,
                start_timeout=pool.policy.start_timeout,
            )
        )
        least = table.rack_min_bandwidth if together else table.min_bandwidth
        peers = peer_bandwidths(cluster, test)
        found = await asyncio.to_thread(judge, ran, nodes=len(test.nodes), min_bandwidth=least, peers=peers)
        # A figure outside the event's range would make a commit that no process can read.
        bandwidth = found.bandwidth if 0 <= found.bandwidth <= 1e9 else 0.0
        if found.result == "passed" and least and not bandwidth:
            floor = "rack_min_bandwidth" if together else "min_bandwidth"
            why = f"its output has no bandwidth that Rackward can read, so `{floor}` was not checked"
            return ValidationFinished(test.id, "inconclusive", why)
        return ValidationFinished(test.id, found.result, found.detail[:_MAX_DETAIL], bandwidth)


def _why(error: Exception) -> str:
    """The text of any other error was not written for the log, and may quote the command."""
    if isinstance(error, RefusedError | RackwardError):
        return describe(error)
    return f"the backend's tester raised {type(error).__name__}"
