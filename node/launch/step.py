"""One run of the command on one node, as the launcher knows it."""

import asyncio
import base64
import binascii
import math
import os
import random
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Protocol

from rackward.adapters.base.waiting import wait_at_most
from rackward.node.launch import supervisor
from rackward.node.launch.connection import TURNED_AWAY, ask, kill, spawn
from rackward.node.launch.output import STDERR, STDOUT, Relay
from rackward.node.launch.slurm import srun
from rackward.node.launch.tenure import Tenure
from rackward.progress.probe import PROBE_SECONDS, probe_script

_DRIFT = 0.001  # the most by which a node's clock runs slower than this one
_DRAIN = 2.0
_QUIET = 5.0  # with no heartbeat. Alone that proves nothing, but it does while the job stalls.
_HELD_UP = 0.5
_PROBE_TIMEOUT = 10.0
_PROBE_PAUSES = (0.05, 0.15)


@dataclass(frozen=True)
class Work:
    """What all steps of a job share."""

    command: Sequence[str]
    via: Sequence[str] | None  # the command that runs a shell line on {node}, if not `srun`
    lease: float
    exports: Mapping[str, str]  # sent on standard input, where `ps` sees none
    labelled: bool
    master_address: str  # where the ranks meet, with {node} for that of rank 0
    master_port: int
    fleet: str = ""  # where Rackward gives out the nodes, a step first ends any other's on its node
    tenure: Tenure | None = None  # where another launcher may take over

    def reach(self, node: str) -> list[str]:
        return srun(node) if self.via is None else [word.replace("{node}", node) for word in self.via]


class Listener(Protocol):
    def printed(self, step: "Step", stream: int, data: bytes) -> None: ...
    def told(self, step: "Step", line: str) -> None: ...


class StallDetector:
    """Notices that this process was stopped, as with a suspended job. Silence in that time proves nothing."""

    def __init__(self, lease: float) -> None:
        self._loop, self._gap = asyncio.get_running_loop(), min(lease, _QUIET) / 2
        self._at, self._woke_at = self._loop.time(), -math.inf
        self._tick()

    def _tick(self) -> None:
        self.woke_at()
        self._loop.call_later(self._gap / 4, self._tick)

    def woke_at(self) -> float:
        before, self._at = self._at, self._loop.time()
        if self._at > before + self._gap:
            self._woke_at = self._at
        return self._woke_at


class Step:
    def __init__(
        self,
        work: Work,
        stalls: StallDetector,
        node: str,
        label: str,
        changed: Callable[[], None],
        listener: Listener | None,
        token: str = "",
    ) -> None:
        """With `token`, it is one that an earlier launcher has started."""
        self._stalls, self._listener = stalls, listener
        self._work, self._changed, self.node, self.label = work, changed, node, label
        self._token, self._now = token or secrets.token_hex(8), asyncio.get_running_loop().time
        self._process: asyncio.subprocess.Process | None = None
        self._task: asyncio.Task[None] | None = None
        self._relays = [
            Relay(outlet, self._token, self._hear, self._prefix, partial(self._read, stream))
            for stream, outlet in enumerate((STDOUT, STDERR))
        ]
        self._probes, self._found, self._probed = 0, list[str](), asyncio.Event()
        self._woke_at, self._stopped = -math.inf, False
        self._ended = asyncio.Event()  # its supervisor has said so, or its connection has closed
        self._lead = -math.inf  # the node's uptime is at least this far ahead of the clock here
        self.up = False
        self.heard_at = self._beat_at = self._now()
        self.said_at = -math.inf  # when its latest sign of life was sent
        self.status: int | None = None  # of the command itself
        self.killed = False  # by its watchdog, for a closed connection or a silent launcher
        self.saved = False
        self.asked_until: float | None = None  # the launcher has asked it to save, and it may exit by then
        self.knows_of_save = False  # it was signalled, or has confirmed
        self.left = False  # it has exited because of that, so it has neither finished nor failed
        self._gone = False  # its supervisor or a sweep has confirmed that nothing is left
        self._swept = False  # a sweep was tried
        self.lingered = False  # the last sweep still found a process, as one that is stuck in a driver

    async def start(self, variables: Mapping[str, str], state: str) -> None:
        """The supervisor then waits for `go`."""
        work = self._work
        seat = work.fleet and sha256(f"{work.fleet} {self.node}".encode()).hexdigest()[:16]
        keeper = work.tenure.keeper if work.tenure else None
        words = supervisor.supervised(self._token, work.lease, work.command, keeper.tick if keeper else None)
        words = keeper.start(self.node, self._token, words) if keeper else words
        await self._connect(supervisor.command_line(words, variables, os.getcwd(), seat))
        if work.exports:
            self.send(f"export {supervisor.assignments(work.exports)}")
        self.send(f"state {state}")

    async def attach(self) -> None:
        assert self._work.tenure
        self.up = True
        await self._connect(self._work.tenure.keeper.attach(self.node, self._token))
        self.send("ping")

    def stand_for_absent(self, reached: bool, ended: tuple[int, bool] | None) -> None:
        """For a step of an earlier launcher that is no longer running. `ended` has its status and `left`."""
        self.up, self._gone, self.heard_at, self._beat_at = True, True, -math.inf, -math.inf
        if ended:
            self.status, self.left = ended
        if ended or reached:
            self.killed = not ended
            self._ended.set()

    async def _connect(self, line: str) -> None:
        self._process = await spawn([*self._work.reach(self.node), line])
        self._task = asyncio.create_task(self._follow(self._process))

    def go(self) -> None:
        self.heard_at = self._beat_at = self._now()
        self.send("go")

    def send(self, line: str) -> None:
        if self._work.tenure and self._work.tenure.lost:
            return
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(os.fsencode(f"{line}\n"))

    @property
    def dialled(self) -> bool:
        """Until then, what is sent is lost."""
        return self._process is not None

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    @property
    def broken(self) -> bool:
        """It has ended, and not by the command's own doing."""
        return not self.running and (self.status is None or self.killed)

    @property
    def unreachable(self) -> bool:
        """Its connection broke, and a new one did not reach its node."""
        return self.broken and self._swept and not self._gone

    @property
    def finished(self) -> bool:
        return self.status == 0 and not self.left

    def is_silent(self) -> bool:
        return self.running and self._now() > max(self.heard_at, self._stalls.woke_at()) + self._work.lease

    def is_quiet(self) -> bool:
        return self.up and self.running and self._now() > max(self.heard_at, self._stalls.woke_at()) + _QUIET

    def is_held_up(self) -> bool:
        """Whether nobody takes its output, or its node has just been suspended."""
        now = self._now()
        return now < self._woke_at + _HELD_UP or any(now > r.blocked_since + _HELD_UP for r in self._relays)

    async def probe(self) -> bytes | None:
        """How its processes stand. None if the node has gone quiet, and empty if it only has no answer."""
        self._probes, self._found, self._probed = self._probes + 1, [], asyncio.Event()
        script = base64.b64encode(probe_script(f"RACKWARD_STEP={self._token}").encode()).decode()
        if self.up:
            self.send(f"probe {self._probes} {script}")
        until = self._now() + PROBE_SECONDS + _QUIET
        while self.up and self.running and not self.is_quiet() and self._now() < until:
            if await wait_at_most(_HELD_UP, self._probed.wait()):
                with suppress(binascii.Error):
                    return base64.b64decode("".join(self._found))
                break
        return None if self.is_quiet() else b""

    async def fence(self) -> None:
        """Returns once the command cannot be running.

        A connection that has closed, and a new one that is refused, prove nothing: a firewall, a jump host
        or a signal to the client does the same, and the node sees none of it.
        """
        if self._work.tenure and self._work.tenure.lost:
            self.abandon()
            return
        self.hang_up()
        # With no heartbeat after this, the watchdog on a node that is cut off ends it by then.
        dead_by = self._beat_at + supervisor.dead_after(self._work.lease)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(dead_by):
                await self._ended.wait()
                if self.up and not self._gone and not self._swept:
                    await self.sweep()
                if self.up and not self._gone:
                    await asyncio.sleep(dead_by - self._now())
        if self.status is None:
            self.abandon()

    def hang_up(self) -> None:
        """A step that another launcher may take over ends only if it is told to."""
        self.send("closed")
        if self._process and self._process.stdin:
            self._process.stdin.close()

    async def sweep(self) -> bool:
        """Whether a new connection reaches the node. If so, nothing of this step is left there."""
        self._swept, patience = True, min(_PROBE_TIMEOUT, self._work.lease)
        pauses, until = iter(_PROBE_PAUSES), self._now() + patience
        line, tenure = supervisor.sweep_line(self._token), self._work.tenure
        line = tenure.keeper.sweep(self.node, self._token) if tenure else line
        while not (tenure and tenure.lost):
            try:
                async with asyncio.timeout(patience):
                    said, complaint = await ask([*self._work.reach(self.node), line])
            except TimeoutError:
                return False
            if tenure and tenure.is_refused_in(said):
                return False
            if self._token.encode() in said:
                self._gone, self.lingered = True, f"{self._token} left".encode() in said
                return True
            if not self.up and TURNED_AWAY in complaint and self._now() < until:
                await asyncio.sleep(random.uniform(0.1, 1.0))  # out of step with the other ranks
            elif pause := next(pauses, None):
                await asyncio.sleep(pause)
            else:
                break
        return False

    async def drained(self) -> None:
        """Returns once its output has been passed on."""
        if self._task is not None:
            await self._task

    async def dispose(self) -> None:
        """asyncio complains of a child that is reaped after its loop has closed."""
        self.abandon()
        until = self._now() + _DRAIN
        while self._process and self._process.returncode is None and self._now() < until:  # noqa: ASYNC110
            await asyncio.sleep(0.005)

    def abandon(self) -> None:
        if self._process is not None:
            self.hang_up()
            kill(self._process)
        self._ended.set()

    def _prefix(self) -> str:
        return f"{self.label}: " if self._work.labelled else ""

    def _read(self, stream: int, data: bytes) -> None:
        if self._listener:
            self._listener.printed(self, stream, data)

    def _hear(self, message: str) -> None:
        verb, _, rest = message.partition(" ")
        if verb == "deposed":
            if self._work.tenure:
                self._work.tenure.lose()
        elif verb == "told":
            if self._listener:
                self._listener.told(self, rest)
        elif verb == "found":
            number, _, part = rest.partition(" ")
            if int(number) == self._probes and part:
                self._found.append(part)
            elif int(number) == self._probes:
                self._probed.set()
        else:
            self._hear_supervisor(verb, rest)

    def _hear_supervisor(self, verb: str, rest: str) -> None:
        before, self.heard_at = self.heard_at, self._now()
        self._lead -= _DRIFT * (self.heard_at - before)
        if verb == "alive" and rest:
            self._lead = max(self._lead, float(rest) - self.heard_at)
            self.said_at = max(self.said_at, float(rest) - self._lead)
        if verb in ("alive", "woke"):
            self._beat(woke=verb == "woke")
            if self.up:
                return
        self.up = True
        self.saved |= verb == "saved"
        self.knows_of_save |= self.saved
        self.killed |= verb == "killed"
        if verb == "exit":
            self.status, self._gone = int(rest), True
            self.left = (
                self.knows_of_save and self.asked_until is not None and self.heard_at <= self.asked_until
            )
            self._ended.set()
            if not self._work.tenure:  # else its node keeps the status until it is told not to
                self.hang_up()
        self._changed()

    def _beat(self, woke: bool) -> None:
        """Only ever in answer, so that a node which is not heard does not hear either."""
        if not self._process or not self._process.stdin or self._process.stdin.is_closing():
            return
        self._beat_at, tenure = self.heard_at, self._work.tenure
        dated = min(self.heard_at, tenure.held_at) if tenure else self.heard_at
        if dated + self._lead > -math.inf:
            self.send(f"beat {int((dated + self._lead) * 100)}")
        if woke:
            self._woke_at, self._stopped = self.heard_at, True
        if self._stopped and dated >= self.heard_at - self._work.lease / 2:
            self._stopped = False
            self.send("resume")

    async def _follow(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout and process.stderr
        streams = (process.stdout, process.stderr)
        relays = [asyncio.create_task(r.run(stream)) for r, stream in zip(self._relays, streams, strict=True)]
        # Not `process.wait()`: that also waits for the pipes, which a local supervisor may hold open.
        while process.returncode is None and not all(relay.done() for relay in relays):
            await asyncio.wait(relays, timeout=0.2)
            if any(relay.blocked for relay in self._relays) and self.up:
                self._hear("alive")  # its signs of life are behind output that nobody is reading
        if process.stdin:
            process.stdin.close()
        while (await asyncio.wait(relays, timeout=_DRAIN))[1] and any(
            relay.blocked for relay in self._relays
        ):
            pass
        for relay in relays:
            relay.cancel()
        self._ended.set()
        self._changed()
