"""One job under `rackward launch`, with its own nodes and network, and an owner who keeps it running."""

import asyncio
import math
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from chaos.relay import Relay
from launch_faults import checker, processes
from launch_faults.network import Network
from support import fork_server
from support.launching import send

PATIENCE = 60.0  # only a failing run waits this long
MOST_RACKS = 3
_SHAPES = [(2, 2), (3, 1)]  # racks, and the ranks of a slice. Each rack has one standby.
_NO_STANDBY = 75
_OVER = "has ended under another launcher"
_NEWS = {"takeovers": "taking the job over", "returns of nodes": "is a standby now"}  # only for the report
_HERE = Path(__file__).parent
_RANK = (sys.executable, "-P", str(_HERE / "rank.py"))


class FailedError(Exception):
    pass


async def until(condition, what, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            raise FailedError(f"gave up waiting for {what}")
        await asyncio.sleep(0.1)


@dataclass
class Launcher:
    name: str
    process: fork_server.Process
    relay: Relay | None  # to NATS
    output: Path
    killed: bool = False


class Job:
    def __init__(self, number, storm, rng):
        self.name, self.rng, self.lease, self._storm = f"job{number}", rng, storm.lease, storm
        self.home = storm.folder / self.name
        self.home.mkdir()
        self.has_server, self._warm, self._shrinks = number % 2 == 1, number % 3 == 2, number % 5 != 4
        racks, self._slice = _SHAPES[number // 2 % len(_SHAPES)]
        first = number * MOST_RACKS + 1
        self.nodes = [
            f"r{r:03}-n{n + 1:02}" for r in range(first, first + racks) for n in range(self._slice + 1)
        ]
        self.network = Network(self.home)
        self.launchers, self._started = [], 0
        self.ranks = []  # the node of each, when the job last settled
        self.struck_at = -math.inf  # when the last fault began
        self.acts, self.freezes, self.frozen = [], [], set()
        self.hits, self.seen = Counter(), Counter()
        self.excused = set()  # statuses with which the faults of this round may end the job
        (self.home / "acts").touch()
        self._read = 0

    def note(self, line):
        with (self.home / "faults.txt").open("a") as file:
            file.write(f"{time.monotonic():.3f} {line}\n")

    def _arguments(self, name, relay):
        via = shlex.join([sys.executable, "-IS", str(_HERE / "dial.py"), str(self.network.address), name])
        flags = {
            "hosts": ",".join(self.nodes),
            "via": f"{via} {{node}}",
            "slice": self._slice,
            "standby": 1,
            "lease": self.lease,
            "fault-window": self.lease,
            "name": self.name,
        }
        words = [f"--{flag}={value}" for flag, value in flags.items()]
        url = relay and relay.url.replace("//", f"//{self._storm.login}@")
        words += [f"--nats={url}" if relay else "--no-server", *["--warm"] * self._warm]
        words += ["--min-slices=1"] * self._shrinks
        return ["launch", *words, "--", *_RANK]

    async def _start_launcher(self):
        self._started += 1
        name, storm = f"launcher{self._started}", self._storm
        relay = await Relay(lambda: storm.port).listen() if self.has_server else None
        arguments, env = self._arguments(name, relay), storm.cli.env | {"TEST_SITE": str(self.home)}
        with (path := self.home / f"{name}.txt").open("w") as output:
            if storm.bug:
                command = [sys.executable, "-P", _HERE / "bugs.py", storm.bug, *arguments]
                process = subprocess.Popen(command, cwd=self.home, env=env, stdout=output, stderr=output)  # noqa: ASYNC220
            else:
                process = fork_server.start(arguments, self.home, env, output, output)
        self.launchers.append(Launcher(name, process, relay, path))
        self.note(f"{name} starts")

    async def _bury_launchers(self):
        for launcher in [each for each in self.launchers if each.process.poll() is not None]:
            self.launchers.remove(launcher)
            status, said = launcher.process.returncode, launcher.output.read_text()
            self.note(f"{launcher.name} has ended with {status}")
            if launcher.relay:
                await launcher.relay.close()
            self.seen.update({what: said.count(words) for what, words in _NEWS.items()})
            expected = launcher.killed or status in {_NO_STANDBY, *self.excused} or _OVER in said
            if "Traceback" in said or "refused the credentials" in said or not expected:
                raise FailedError(f"{launcher.name} has ended with {status}: {said[-600:]}")
            if launcher.killed and not self.has_server:  # the next one would not wait for them
                await self._no_rank_left()

    @property
    def launcher(self):
        """The one that runs the job, if any does."""
        alive = [each for each in self.launchers if each.process.poll() is None]
        return max(alive, key=lambda each: len(self.network.of(each.name)), default=None)

    def read_acts(self):
        with (self.home / "acts").open("rb") as file:
            file.seek(self._read)
            lines = file.read().split(b"\n")[:-1]
        self._read += sum(len(line) + 1 for line in lines)
        self.acts += (checker.Act.parse(line.decode()) for line in lines)
        return self.acts[-200:]

    async def settle(self):
        """Returns once every rank makes steps that a lease from before the last fault cannot explain.

        A job that has ended is started again, as by a requeue, and one with a server gets a backup.
        """
        since = max(time.monotonic(), self.struck_at + self.lease)
        while not (steps := checker.stepping(self.read_acts(), max(since, time.monotonic() - 1))):
            if time.monotonic() > since + PATIENCE:
                raise FailedError("the job makes no progress")
            await self._bury_launchers()
            if not self.launchers:
                await self._storm.return_nodes(self)
                self.seen["starts of a job"] += 1
                self.ranks = []
            while len(self.launchers) < 1 + self.has_server:
                await self._start_launcher()
            await asyncio.sleep(0.1)
        before, self.ranks = self.ranks, [step.node for step in steps]
        if before and len(before) != len(self.ranks):
            self.seen["shrinks" if len(self.ranks) < len(before) else "growths"] += 1
        if {*before} - {*self.ranks}:
            await self._storm.return_nodes(self)
        await self._bury_launchers()
        self.excused.clear()

    async def end(self):
        """As its owner would. Nothing may be left then."""
        for launcher in self.launchers:
            launcher.process.terminate()
        self.excused |= {128 + signal.SIGTERM, -signal.SIGTERM}  # a backup has no ranks to wait for
        await until(lambda: not self.launcher, "the launchers to end")
        await self._bury_launchers()
        await self._no_rank_left()
        for connection in self.network.connections:  # TCP's keepalive ends those that are half open
            connection.reset(tell_node=True)
        await self._none_left(lambda: processes.find(self.home))

    def rank_processes(self, node=None):
        found = processes.find(self.home, node)
        return [pid for pid in found if processes.command_of(pid).startswith(" ".join(_RANK))]

    async def _no_rank_left(self):
        await self._none_left(self.rank_processes)

    async def _none_left(self, find):
        try:
            await until(lambda: not find(), "processes to end", 10 * self.lease)
        except FailedError:
            raise FailedError(
                f"processes are left: {[processes.command_of(p)[:80] for p in find()]}"
            ) from None

    async def clear_up(self):
        send([each.process.pid for each in self.launchers if each.process.poll() is None], signal.SIGKILL)
        processes.kill(self.home)
        self.network.reap()
        for launcher in self.launchers:
            launcher.process.wait()
            if launcher.relay:
                await launcher.relay.close()
        self.read_acts()
