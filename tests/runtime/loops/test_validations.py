"""The runner between the real controllers and a scripted tester. On a virtual clock."""

import asyncio
import functools
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from injection.hostile_log import Connection, Store, StoredLog
from injection.virtual_time import VirtualLoop
from injection.weather import Weather
from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.validation import Ran
from rackward.adapters.emulated.backend import Options, open_backend
from rackward.events import facts as f
from rackward.events.jobs import JobSpec
from rackward.events.settings import Settings
from rackward.runtime.config.keys import ValidationTable
from rackward.runtime.log.follower import until
from rackward.runtime.loops import validations
from rackward.runtime.service import PARTS, serving

NODE = "r001-n03"
TABLE = ValidationTable(command=("one", "{node}"), rack_command=("many",), spares_every=0)
FLOORS = replace(TABLE, min_bandwidth=1, rack_min_bandwidth=2)


class Scripted:
    """Like a scheduler's, its tests go on until they are ended."""

    def __init__(self):
        self.started, self.on_host, self.sweeps, self.refusals = [], set(), 0, 0
        self.answers = asyncio.Queue()

    async def run(self, test):
        self.started.append(test)
        self.on_host.add(test.id)
        if isinstance(answer := await self.answers.get(), Exception):
            raise answer
        return answer

    async def end_all_but(self, wanted):
        self.sweeps += 1
        if self.refusals:
            self.refusals -= 1
            raise OSError("down")
        self.on_host &= set(wanted)


@pytest.fixture(autouse=True)
def judged_in_place(monkeypatch):
    """Virtual time would run on while a thread works."""

    async def in_place(function, *arguments, **options):
        return function(*arguments, **options)

    monkeypatch.setattr(asyncio, "to_thread", in_place)


def virtual(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(*arguments, **options))

    return run


def new_store():
    store = Store(Weather(0), lambda _: None)
    store.weather.stormy = False
    return store


@asynccontextmanager
async def served(tester, table=TABLE, mode="enforce", store=None):
    def backend(log):
        opened = open_backend(Options(racks=1), log)
        del opened.tester
        if tester:
            opened.tester = tester
        return opened

    log = StoredLog(Connection(store or new_store()))
    await log.load()
    settings = Settings(mode=mode, validation=TABLE.settings)
    async with (
        asyncio.timeout(600),
        serving(log, settings, PARTS, "emulated", backend, alone=True, validation=table),
    ):
        await asyncio.sleep(1)
        yield log


async def ask(log, *facts):
    await log.report("cli", facts)
    await asyncio.sleep(1)


async def ended(log, node=NODE):
    await until(log, lambda: log.cluster.nodes[node].tests)
    return log.cluster.nodes[node].tests[-1]


@virtual
async def test_a_test_is_run_reported_and_then_removed():
    async with served(tester := Scripted()) as log:
        await ask(log, f.ValidationRequested(NODE))
        [test] = tester.started
        assert (test.command, test.nodes, test.rack, test.timeout) == (("one", NODE), (NODE,), "r001", 1800)
        tester.answers.put_nowait(Ran(0))
        assert (await ended(log)).result == "passed"
        await asyncio.sleep(1)
        assert not tester.on_host and len(tester.started) == 1


@pytest.mark.parametrize("refusals", [0, 3])
@virtual
async def test_a_test_is_ended_when_a_job_takes_its_node_however_often_that_fails(refusals):
    async with served(tester := Scripted()) as log:
        await ask(log, f.ValidationRequested("r001-n01"))
        tester.refusals = refusals
        await ask(log, f.JobSubmitted("j", JobSpec(name="j", nodes=18, slice=1)))
        assert log.cluster.nodes["r001-n01"].job == "j" and bool(tester.on_host) == bool(refusals)
        await asyncio.sleep(10)
        assert not tester.on_host and not log.cluster.nodes["r001-n01"].tests


@virtual
async def test_the_next_process_ends_strays_and_finds_the_test_under_its_old_id():
    tester, store = Scripted(), new_store()
    async with served(tester, store=store) as log:
        await ask(log, f.ValidationRequested(NODE))
    tester.on_host.add("stray")
    async with served(tester, store=store):
        first, second = tester.started
        assert first == second and tester.on_host == {first.id}


@virtual
async def test_another_log_gives_its_tests_other_ids():
    tester, names = Scripted(), []
    for _ in range(2):
        async with served(tester) as log:
            await ask(log, f.ValidationRequested(NODE))
            names += log.cluster.ledger.tests
    assert names[0] == names[1] and tester.started[0].id != tester.started[1].id


@virtual
async def test_a_stall_restarts_no_test():
    async with served(tester := Scripted()) as log:
        await ask(log, f.ValidationRequested(NODE))
        asyncio.get_running_loop()._clock.now += 60
        await asyncio.sleep(20)
        assert len(tester.started) == 1 and tester.on_host


@virtual
async def test_speed_does_not_run_out_a_tests_time():
    async with served(tester := Scripted()) as log:
        pacing = asyncio.create_task(log.clock.pace(10**6))
        await ask(log, f.ValidationRequested(NODE))
        await asyncio.sleep(100)
        tester.answers.put_nowait(Ran(0))
        assert (await ended(log)).result == "passed"
        pacing.cancel()


@virtual
async def test_a_backend_that_is_only_observed_is_not_touched():
    async with served(tester := Scripted(), mode="observe") as log:
        await ask(log, f.VerdictRequested(NODE, "fail"), f.VerdictRequested(NODE, "return"))
        assert not tester.sweeps and not tester.started


@pytest.mark.parametrize(
    ("answer", "table", "detail"),
    [
        (RefusedError("no partition"), TABLE, "no partition"),
        (ValueError("secret-word"), TABLE, "the backend's tester raised ValueError"),
        (Ran(0), None, "not run: the process that has the backend has no [validation] command"),
        (None, TABLE, "not run: this backend cannot run tests"),
    ],
)
@virtual
async def test_a_test_that_cannot_run_is_inconclusive(answer, table, detail):
    (tester := Scripted()).answers.put_nowait(answer)
    async with served(answer and tester, table) as log:
        await ask(log, f.ValidationRequested(NODE))
        test = await ended(log)
        assert (test.result, test.detail, log.cluster.nodes[NODE].health) == (
            "inconclusive",
            detail,
            "healthy",
        )


@virtual
async def test_a_rack_and_its_nodes_are_each_judged_by_their_own_command_floor_and_peers(monkeypatch):
    seen, real = [], validations.judge

    def judge(ran, *, nodes, min_bandwidth, peers):
        seen.append((nodes, min_bandwidth, sorted(peers)))
        return type(real(ran, nodes=nodes))("passed", bandwidth=100.0 + len(seen))

    monkeypatch.setattr(validations, "judge", judge)
    async with served(tester := Scripted(), FLOORS) as log:
        await ask(log, f.MaintenanceRequested("r001"))
        await ask(log, f.RackResumeRequested("r001"))
        for _ in range(4):
            tester.answers.put_nowait(Ran(0))
            await asyncio.sleep(1)
    assert [test.command[0] for test in tester.started[:2]] == ["many", "one"]
    assert seen == [(18, 2, []), (1, 1, []), (1, 1, [102]), (1, 1, [102, 103])]


@pytest.mark.parametrize("output", ["", "hello\n"])
@pytest.mark.parametrize(
    ("requests", "floor"),
    [
        ([f.ValidationRequested(NODE)], "`min_bandwidth`"),
        ([f.MaintenanceRequested("r001"), f.RackResumeRequested("r001")], "`rack_min_bandwidth`"),
    ],
)
@virtual
async def test_with_a_floor_a_test_that_measures_nothing_is_inconclusive(output, requests, floor):
    (tester := Scripted()).answers.put_nowait(Ran(0, output))
    async with served(tester, FLOORS) as log:
        for request in requests:
            await ask(log, request)
        test = await ended(log)
        assert test.result == "inconclusive" and floor in test.detail
