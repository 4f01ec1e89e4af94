"""One run: all contenders train side by side, and are dealt their faults one at a time."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import NamedTuple

from benchmarks.hangs.contenders import (
    KINDS,
    NOT_INSTALLED,
    PEERS,
    RANKS,
    STEP,
    Contender,
    Launch,
    Nvrx,
    Torchft,
    Torchrun,
)
from benchmarks.lab import LabError
from benchmarks.loopback import Nodes, nodes_in

FAULTS = 10
PERIOD = 60.0
FIRST_FAULT = 20.0  # after the start of `launch`
TRAINING = 540.0  # seconds of sleep in all steps, so that with its work and its faults it takes ten minutes
SHORTEST = 75.0
# Seconds into each minute. torchrun is the slowest to recover, and gets the longest turn.
TURNS = {"faulted": 0.0, Torchft.name: 10.0, Nvrx.name: 26.0, Torchrun.name: 36.0}
SETTLE = 2.0  # of training between a recovery and the next fault


class Usage(NamedTuple):
    at: float
    watched: float  # CPU seconds so far
    unwatched: float


@dataclass
class Run:
    faulted: Launch
    healthy: Launch
    unwatched: Launch
    peers: Sequence[Contender]
    faults: int
    usage: list[Usage] = field(default_factory=list)

    def play(self, shortened: bool) -> None:
        for peer in self.peers:
            with dropping(peer):
                if not peer.failure:
                    peer.start()
        self.healthy.start()
        self.unwatched.start()
        began = time.monotonic()
        self.faulted.start()
        self._note_usage()
        turns = [(number, one) for one in (self.faulted, *self.peers) for number in range(self.faults)]
        if not shortened:
            turns.sort(key=lambda turn: turn[0])
        for number, contender in turns:
            if contender.failure:
                continue
            due = began + FIRST_FAULT + number * PERIOD + TURNS[contender.name]
            time.sleep(SETTLE if shortened else max(SETTLE, due - time.monotonic()))
            with dropping(contender):
                contender.suffer(KINDS[number % len(KINDS)])
            self._note_usage()
        if self.faulted.failure:
            raise LabError(f"under launch, {self.faulted.failure}")
        for job in (self.healthy, self.unwatched, self.faulted):
            job.finish()

    def _note_usage(self) -> None:
        now = Usage(time.time(), self.healthy.nodes.cpu_seconds(), self.unwatched.nodes.cpu_seconds())
        if not any(note.kind == "end" for job in (self.healthy, self.unwatched) for note in job.notes[-9:]):
            self.usage.append(now)


@contextmanager
def prepared(folder: Path, config: Path, length: float) -> Iterator[Run]:
    faults = max(len(KINDS), round(FAULTS * length))
    steps = round(max(SHORTEST, TRAINING * length) / STEP)
    with ExitStack() as stack:

        def nodes(name: str) -> Nodes:
            return stack.enter_context(nodes_in(folder / name))

        def job(name: str, rack: int, size: int, watched: bool = True) -> Launch:
            hosts = [f"r{rack:03}-n{number + 1:02}" for number in range(size)]
            return Launch(nodes(name), name, hosts, config, steps, watched)

        # NVRx keeps a rank that was stuck.
        peers = (
            Torchft(nodes("torchft"), 1),
            Nvrx(nodes("nvrx"), ceil(faults * 2 / 3)),
            Torchrun(nodes("torchrun"), 1),
        )
        if not PEERS.is_dir():
            peers[0].failure = peers[1].failure = NOT_INSTALLED
        jobs = job("faulted", 1, RANKS + faults), job("healthy", 2, RANKS), job("unwatched", 3, RANKS, False)
        yield Run(*jobs, peers, faults)


@contextmanager
def dropping(contender: Contender) -> Iterator[None]:
    """One that fails is ended, so that it takes no CPU from the rest."""
    try:
        yield
    except LabError as error:
        contender.failure = str(error)
        print(f"  {contender.name} is out: {error}\n{contender.nodes.output[-2000:]}", file=sys.stderr)
        contender.nodes.stop()
