"""The same training under `launch`, torchft, NVRx and torchrun, and the faults that each is dealt."""

import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.hangs.clock import Note
from benchmarks.lab import LabError, wait_for
from benchmarks.loopback import EXAMPLES, PATIENCE, TORCHRUN, TUNED, Nodes, free_ports

RANKS = 3  # with two, either could be the odd one out
LIMIT = 3  # seconds, for every contender's time-outs
STEP = 0.25  # seconds of sleep in each step, which stand for the GPU's work
PROGRAMS = Path(__file__).with_name("programs")
PEERS = EXAMPLES.parent / "build" / "peers"
NOT_INSTALLED = "it is not installed; `make setup-peers` does that"

Kind = Literal["lost node", "frozen rank", "stuck rank"]
KINDS: tuple[Kind, ...] = ("lost node", "frozen rank", "stuck rank")


class Fault(NamedTuple):
    kind: Kind
    at: float
    victim: Note
    before: frozenset[int]  # the processes that trained
    after: frozenset[int]


class Contender(ABC):
    name: str
    least = RANKS  # that it may go on with
    recovers_in = 45.0  # or is out of the run

    def __init__(self, nodes: Nodes, spares: int) -> None:
        self.nodes, self.spares = nodes, spares
        self.faults: list[Fault] = []
        self.failure = ""
        self._notes: list[Note] = []
        self._read = 0
        (nodes.folder / "clock").touch()

    @abstractmethod
    def start(self) -> None:
        """Returns once it trains."""

    def refill(self, victim: Note) -> None:  # noqa: B027
        """After a recovery, readies the next spare."""

    @property
    def notes(self) -> list[Note]:
        with (self.nodes.folder / "clock").open("rb") as file:
            file.seek(self._read)
            lines = file.read().split(b"\n")[:-1]
        self._read += sum(len(line) + 1 for line in lines)
        self._notes += (Note.parse(line.decode()) for line in lines)
        return self._notes

    def ranks(self, since: float = 0.0) -> list[Note]:
        """The last step of each rank that has made one since then."""
        recent = self.notes[-20 * RANKS :]
        return list({n.rank: n for n in recent if n.kind == "step" and n.at > since}.values())

    def suffer(self, kind: Kind) -> None:
        """Returns once it trains again. The first node is spared, since the peers keep their store there."""
        ranks = sorted(self.ranks(), key=lambda note: note.rank)
        candidates = [note for note in ranks if note.node != self.first_node]
        victim, at = candidates[len(self.faults) % len(candidates)], time.time()
        if time.time() - victim.at > LIMIT:
            raise LabError(f"it had stopped training before a {kind}")
        match kind:
            case "lost node":
                self._lose(victim.node)
            case "frozen rank":
                self._freeze(victim.pid)
            case "stuck rank":
                (self.nodes.folder / f"stick-{victim.pid}").touch()
        reached = max(note.step for note in self.ranks())
        # The step under way can still finish, on some ranks or all.
        self._wait(
            lambda: sum(note.step > reached + 3 for note in self.ranks(at)) == RANKS,
            f"the recovery from a {kind}",
            self.recovers_in,
        )
        before, after = (frozenset(note.pid for note in notes) for notes in (ranks, self.ranks()))
        self.faults.append(Fault(kind, at, victim, before, after))
        self.refill(victim)

    @property
    def first_node(self) -> str:
        return "n0"

    def _lose(self, node: str) -> None:
        self.nodes.crash(node)

    def _freeze(self, pid: int) -> None:
        os.kill(pid, signal.SIGSTOP)

    def _wait_for_steps(self) -> None:
        self._wait(lambda: len(self.ranks()) == RANKS, "its start")

    def _wait_for_spare(self, kind: str, node: str) -> None:
        self._wait(lambda: any(n.kind == kind and n.node == node for n in self.notes), "its spare's start")

    def _wait(self, condition: Callable[[], object], what: str, patience: float = PATIENCE) -> None:
        def over() -> bool:
            return all(process.poll() is not None for process in self.nodes.started)

        wait_for(lambda: condition() or over(), what, patience, pause=0.2)
        if not condition():
            raise LabError(f"it ended before {what}: {self.nodes.output[-300:]!r}")


def environment_of(*paths: Path, **variables: object) -> list[str]:
    variables |= {"BENCH_LIMIT": LIMIT, "BENCH_RANKS": RANKS}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, (EXAMPLES, *paths)))
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


def program_of(name: str) -> list[str | Path]:
    return [PROGRAMS / f"under_{name}.py", f"--pause={STEP}"]


class Launch(Contender):
    process: subprocess.Popen[bytes]

    def __init__(
        self, nodes: Nodes, name: str, hosts: Sequence[str], config: Path, steps: int, watched: bool = True
    ) -> None:
        super().__init__(nodes, len(hosts) - RANKS)
        self.name, self._hosts, self._config, self._steps = name, hosts, config, steps
        self._watched = watched

    @property
    def first_node(self) -> str:
        return self._hosts[0]

    def start(self) -> None:
        watching = f"--hang-after={LIMIT}s" if self._watched else "--progress=none"
        flags = ("--warm", f"--lease={LIMIT}", watching, f"--name={self.name}", "--")
        environment = environment_of() if self._watched else environment_of(BENCH_UNWATCHED=1)
        program = (*environment, sys.executable, *program_of("launch"), f"--steps={self._steps}")
        self.process = self.nodes.launch(
            RANKS, self.spares, *flags, *program, hosts=self._hosts, config=self._config
        )
        self._wait_for_steps()
        self._warm_next()

    def refill(self, victim: Note) -> None:
        self._warm_next()

    def _warm_next(self) -> None:
        """Waits for it, so that its imports slow down nobody's recovery."""
        for host in self._hosts[RANKS + len(self.faults) :][:1]:
            (self.nodes.folder / f"warm-{host}").touch()
            self._wait_for_spare("ready", host)

    def finish(self) -> None:
        wait_for(lambda: self.process.poll() is not None, f"the end of {self.name}", PATIENCE)
        if self.process.returncode:
            raise LabError(f"{self.name} exited with {self.process.returncode}: {self.nodes.output[-300:]!r}")


class Torchft(Contender):
    """A hot spare works through every step, so it has one at a time."""

    name = "torchft"
    late_by = 2 * STEP  # replicas ask for a quorum together, so this is enough to wait for one that is late

    def start(self) -> None:
        self._lighthouse = f"127.0.0.1:{free_ports()}"
        self.nodes.run(
            "lighthouse",
            *environment_of(PEERS),
            sys.executable,
            PEERS / "bin" / "torchft_lighthouse",
            *(f"--bind={self._lighthouse}", f"--min_replicas={self.least}", "--quorum_tick_ms=20"),
            *(f"--join_timeout_ms={1000 * self.late_by:.0f}", f"--heartbeat_timeout_ms={1000 * LIMIT}"),
        )
        for number in range(RANKS):
            self._replica(number)
        self._wait_for_steps()
        self._add_spare()

    def refill(self, victim: Note) -> None:
        self.nodes.crash(victim.node)  # torchft ends no process, and leaves that to whoever runs it
        self._add_spare()

    def _add_spare(self) -> None:
        number = RANKS + len(self.faults)
        self._replica(number)
        self._wait_for_spare("spare", f"n{number}")

    def _replica(self, number: int) -> None:
        lighthouse = f"http://{self._lighthouse}"
        environment = environment_of(PEERS, TORCHFT_LIGHTHOUSE=lighthouse, BENCH_LEAST=self.least)
        self.nodes.run(f"n{number}", *environment, sys.executable, *program_of("torchft"))


class Nvrx(Contender):
    name = "NVRx"

    def start(self) -> None:
        size = RANKS + self.spares
        group = {"WORLD_SIZE": size, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_ports()}
        for rank in range(size):
            environment = environment_of(PEERS, RANK=rank, **group)
            self.nodes.run(f"n{rank}", *environment, sys.executable, *program_of("nvrx"))
        self._wait_for_steps()


class Torchrun(Contender):
    """A new agent starts the moment that a node is lost.

    It cannot wait in the rendezvous: after a hang, four live agents push each other out of three places.
    """

    name = "torchrun"

    def start(self) -> None:
        self._endpoint = f"127.0.0.1:{free_ports()}"
        for number in range(RANKS):
            self._agent(number)
        self._wait_for_steps()

    def _lose(self, node: str) -> None:
        super()._lose(node)
        self._agent(RANKS + len(self.faults))

    def _freeze(self, pid: int) -> None:
        """A favour: at a restart, torch 2.13 gives TERM 30 s to work, whatever --shutdown-timeout says."""
        super()._freeze(pid)
        time.sleep(LIMIT)
        os.kill(pid, signal.SIGKILL)

    def _command(self) -> list[str | Path]:
        # With the shared store, torch 2.13's restarted workers fail to connect.
        return [*environment_of(TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1), TORCHRUN]

    def _agent(self, number: int) -> None:
        self.nodes.run(
            f"n{number}",
            *self._command(),
            f"--nnodes={self.least}:{RANKS}",
            *("--max-restarts=100", "--monitor-interval=0.1"),
            *("--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-id=bench"),
            f"--rdzv-endpoint={self._endpoint}",
            f"--rdzv-conf=is_host={int(number == 0)},join_timeout=3600,{TUNED}",
            *program_of("torchrun"),
        )
