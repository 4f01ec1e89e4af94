"""The hangs benchmark's contenders, as jobs that may lose a slice of one node and take it back."""

import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Literal

from benchmarks.hangs import contenders as hangs
from benchmarks.hangs.clock import Note, advances
from benchmarks.hangs.contenders import LIMIT, RANKS, STEP, environment_of, program_of
from benchmarks.resizes.delay import delay

STEADY = 8  # steps in a row at the right size, which end a change
VICTIM = 1  # a rank in the middle, which leaves a hole
ENDLESS = 10**6  # steps

# In a crash all of a node's processes end at once. In a shutdown, those that watch the rank outlive it.
Loss = Literal["crash", "shutdown"]


class Resizing(hangs.Contender):
    """It starts with a warm spare. Each change returns the seconds that it has cost."""

    least = RANKS - 1
    losses: tuple[Loss, ...] = ("crash",)  # those that it can tell apart
    grows = True
    from_peers = True  # whether `make setup-peers` installs it
    plays_once = False  # as it is far from the best, and would make the run long

    def settle(self) -> None:
        self._wait_for_size(RANKS, time.time(), "steady training")

    def swap(self, loss: Loss) -> float:
        return self._change(lambda: self._remove(loss), RANKS, "the swap")

    def shrink(self, loss: Loss) -> float:
        return self._change(lambda: self._remove(loss), self.least, "the shrink")

    def grow(self) -> float:
        return self._change(self._bring_back, RANKS, "the growth")

    def _change(self, cause: Callable[[], None], size: int, what: str) -> float:
        """It comes in the middle of a step, so that every contender has the same work to do again."""
        last = advances(self.notes)[-1].step
        self._wait(lambda: advances(self.notes)[-1].step > last, "a step", self.recovers_in)
        time.sleep((advances(self.notes)[-1].at + STEP / 2 - time.time()) % STEP)
        at = time.time()
        cause()
        self._wait_for_size(size, at, what)
        return delay(self.notes, at)

    def _wait_for_size(self, size: int, since: float, what: str) -> None:
        def steady() -> bool:
            ranks = Counter(note.step for note in self.notes if note.kind == "step" and note.at > since)
            newest = max(ranks, default=0)  # some of its ranks may be yet to note it
            return all(ranks[step] == size for step in range(newest - STEADY, newest))

        self._wait(steady, what, 2 * self.recovers_in)

    def _remove(self, loss: Loss) -> None:
        """The first node is spared, since the peers keep their store there."""
        others = (note for note in self.ranks() if note.node != self.first_node)
        victim = min(others, key=lambda note: (note.rank != VICTIM, note.rank))
        if loss == "crash":
            self.nodes.crash(victim.node)
        else:
            self._shut_down(victim)

    def _shut_down(self, victim: Note) -> None:
        os.kill(victim.pid, signal.SIGKILL)

    def _bring_back(self) -> None:
        """A node on which nothing runs yet."""
        raise NotImplementedError


class Launch(Resizing):
    """Only the victim's rack has a standby. With one elsewhere the slice would move, and not be lost."""

    name, losses, from_peers = "launch", ("crash", "shutdown"), False
    _standby = f"n{RANKS}"

    def start(self) -> None:
        hosts, topology = [f"n{number}" for number in range(RANKS + 1)], self.nodes.folder / "topology.conf"
        racks = [
            f"{node},{self._standby}" if rank == VICTIM else node for rank, node in enumerate(hosts[:-1])
        ]
        topology.write_text("".join(f"BlockName=r{at} Nodes={nodes}\n" for at, nodes in enumerate(racks)))
        (self.nodes.folder / f"warm-{self._standby}").touch()
        flags = ("--warm", f"--lease={LIMIT}", f"--min-slices={self.least}", f"--topology={topology}", "--")
        # With checkpoints it would grow at the next one, which would only make the run longer.
        program = (*program_of("launch"), f"--steps={ENDLESS}", f"--save-every={ENDLESS}")
        self.nodes.launch(1, 1, *flags, *environment_of(), sys.executable, *program, hosts=hosts)
        self._wait_for_steps()
        self._wait_for_spare("ready", self._standby)

    def _shut_down(self, victim: Note) -> None:
        self.nodes.shut_down(victim.node)

    def _bring_back(self) -> None:
        (self.nodes.folder / f"{self._standby}.down").unlink()


class Torchft(Resizing, hangs.Torchft):
    late_by = STEP  # it waits for a quorum while it computes, so this much is free

    def _bring_back(self) -> None:
        self._replica(RANKS + 1)


class Nvrx(Resizing, hangs.Nvrx):
    """Its restart within the process takes in no process that was not there at the start."""

    losses, grows, plays_once = ("crash", "shutdown"), False, True


class Torchrun(Resizing, hangs.Torchrun):
    from_peers, plays_once = False, True

    def start(self) -> None:
        super().start()
        self._agent(RANKS)  # it waits in the rendezvous

    def _bring_back(self) -> None:
        self._agent(RANKS + 1)


CONTENDERS: tuple[type[Resizing], ...] = (Launch, Torchft, Nvrx, Torchrun)
