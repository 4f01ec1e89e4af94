"""One run from one seed: a storm, then calm, in which the fleet must come right and leave nothing behind."""

import asyncio

from msgspec.structs import replace

from injection.checker import BrokenError, Checker, require
from injection.hostile_host import Adapter, HostileHost
from injection.hostile_log import Connection, Store, StoredLog
from injection.hostile_test import TABLE, HostileTest, ProofChecker
from injection.mishaps import Mishaps
from injection.virtual_time import VirtualLoop
from injection.weather import Weather
from rackward.adapters.emulated.fleet import Fleet
from rackward.adapters.emulated.host import Host
from rackward.adapters.emulated.physics import Physics
from rackward.events import facts as f
from rackward.events.settings import Policy, Settings
from rackward.files.topology import emulated_topology
from rackward.runtime.service import PARTS, serving

# Racks of six fill within a few jobs, so a short run reaches reclaims, moves and defrag.
POLICY = Policy(rack_size=6, max_slice=4, protect_from=3, incident_size=3, breaker=0.5, restart_time=30)
MISHAPS = 45
TIME_TO_RECOVER = 4 * 3600
LAYOUTS = [
    [PARTS],
    [PARTS],
    [PARTS, PARTS[:-1]],
    [("topology", "health", "defrag"), ("scheduler",), ("hotswap",), ("backend",)],
    [(part,) for part in PARTS],
]


class Process:
    def __init__(self, run, parts):
        self.run, self.parts, self.life, self.log = run, parts, None, None

    def kill(self):
        if self.life is not None:
            self.life.cancel()

    def step(self):
        if self.run.weather.strikes("crash"):
            self.kill()

    async def live(self):
        run = self.run
        log = StoredLog(Connection(run.store, self.step))
        await log.load()
        self.log = log
        adapter = Adapter(run.machine, self.step)
        adapter.tester = run.test
        async with serving(
            log, run.settings, self.parts, "emulated", lambda _: adapter, alone=True, validation=run.table
        ):
            await asyncio.Event().wait()

    async def supervise(self):
        weather = self.run.weather
        while True:
            self.life = asyncio.create_task(self.live())
            await asyncio.wait([self.life])
            if not self.life.cancelled():
                self.life.result()
            if self.log is not None and self.log.cluster.seq and weather.random.random() < 0.3:
                await self.log.save()
            await asyncio.sleep(weather.random.choice([0.1, 1, 5, 40, 40, 1000]) if weather.stormy else 1)


class Run:
    def __init__(self, seed, watch=None):
        self.weather = weather = Weather(seed)
        random = weather.random
        fleet = Fleet(emulated_topology(random.choice([2, 3, 4]), POLICY.rack_size).racks, {})
        fleet.physics = Physics(restart_time=POLICY.restart_time)
        host = Host(
            fleet, random.choice([0, 1, 10]), random.choice([0, 0.3]), random.choice(["rank", "requeue"])
        )
        host.random = random
        policy = replace(POLICY, reserve_racks=int(seed % 10 == 9))
        self.settings = Settings(mode="observe" if random.random() < 0.1 else "enforce", policy=policy)
        self.test, self.table = HostileTest(seed, weather, fleet), TABLE if seed % 4 == 3 else None
        self.settings = replace(self.settings, validation=self.table and self.table.settings)
        self.has_least_sizes = seed % 3 == 1
        self.checker = Checker(host, ProofChecker(self.test))
        self.machine = HostileHost(host, weather, lambda intent: self.judge(self.checker.intent, intent))
        self.store = Store(weather, self.stored)
        self.processes = [Process(self, parts) for parts in random.choice(LAYOUTS)]
        self.watch, self.asking, self.failure = watch, set(), None
        self.failed = asyncio.Event()  # broken controllers can write for ever, with no time passing

    def stored(self, message):
        if self.watch is not None:
            self.watch(message)
        self.judge(self.checker.message, message)

    def judge(self, check, subject):
        """The runtime would swallow a failure raised inside one of its calls."""
        try:
            check(subject)
        except BrokenError as error:
            self.failure = self.failure or error
            self.failed.set()

    def ask(self, *facts):
        task = asyncio.create_task(StoredLog(Connection(self.store)).append("user", facts))
        self.asking.add(task)
        task.add_done_callback(self.asking.discard)

    async def play(self):
        tasks = [
            asyncio.create_task(work)
            for work in (self.machine.run(), self.failed.wait(), *(p.supervise() for p in self.processes))
        ]
        tasks.append(asyncio.create_task(self.story()))
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if self.failure is not None:
            raise self.failure
        done.pop().result()

    async def story(self):
        weather, host, mishaps = self.weather, self.machine.host, Mishaps(self)
        for _ in range(MISHAPS):
            mishaps.happen()
            await asyncio.sleep(weather.random.choice([0, 0.5, 5, 20, 60, 150]))
            if self.failure is not None:
                return
        weather.stormy, host.refuse = False, 0.0
        self.machine.silent_until = self.store.down_until = 0.0
        for node in sorted(host.fleet.down):
            host.fleet.mend_node(node, weather.now())
        self.machine.stirred.set()
        await asyncio.sleep(1100)  # until every late message has come, and every process is back
        returns = [f.VerdictRequested(node, "return") for node in mishaps.nodes]
        opened = [f.RackResumeRequested(rack) for rack in host.fleet.racks if self.table]
        self.ask(f.PolicyRequested(self.settings), f.ResumeRequested(), *returns, *opened)
        await self.expect_none(self.checker.unrest, "Progress")
        if self.settings.mode == "observe":
            require(host.writes == 0, "Hands off", f"observe mode wrote {host.writes} times")
        for job in mishaps.jobs:
            if job not in self.checker.ended:
                mishaps.cancel(job)
        self.machine.stirred.set()
        await self.expect_none(self.checker.leftovers, "Nothing left over")

    async def expect_none(self, problems, guarantee):
        deadline = self.weather.now() + TIME_TO_RECOVER
        while self.failure is None:
            await asyncio.sleep(60)
            found = list(problems())
            if not found:
                return
            require(self.weather.now() < deadline, guarantee, "; ".join(found))


def run_seed(seed, watch=None):
    """Raises if the run breaks a rule. Otherwise returns its log."""

    async def play():
        run = Run(seed, watch)
        await run.play()
        return run.store.messages

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(play())
