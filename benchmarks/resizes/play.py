"""The rounds. Contenders train one at a time, each in a new job, so that none takes CPU from another."""

import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.hangs.contenders import NOT_INSTALLED, PEERS
from benchmarks.hangs.play import dropping
from benchmarks.loopback import nodes_in
from benchmarks.resizes.contenders import CONTENDERS, Loss, Resizing

GROWTH = "growth"
CHANGES = (
    *(f"{what} after a {loss}" for loss in ("crash", "shutdown") for what in ("swap", "shrink")),
    GROWTH,
)


@dataclass
class Record:
    lost: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by change
    failures: list[str] = field(default_factory=list)


def play(rounds: int) -> dict[str, Record]:
    records = {kind.name: Record() for kind in CONTENDERS}
    for number in range(rounds):
        for kind in CONTENDERS:
            if kind.from_peers and not PEERS.is_dir():
                records[kind.name].failures = [NOT_INSTALLED]
            elif not (kind.plays_once and number):
                for loss in kind.losses:
                    _play_job(kind, loss, records[kind.name])
    return records


def _play_job(kind: type[Resizing], loss: Loss, record: Record) -> None:
    def note(change: str, seconds: float) -> None:
        print(f"  {kind.name}, {change}: {seconds:.2f} s", file=sys.stderr)
        record.lost[change].append(seconds)

    with tempfile.TemporaryDirectory() as folder, nodes_in(Path(folder)) as nodes:
        job = kind(nodes, spares=1)
        with dropping(job):
            job.start()
            job.settle()
            for what, change in (("swap", job.swap), ("shrink", job.shrink)):
                note(f"{what} after a {loss}", change(loss))
            if job.grows:
                note(GROWTH, job.grow())
        if job.failure:
            record.failures.append(job.failure)
    if kind.losses == ("crash",):
        for what in ("swap", "shrink"):
            record.lost[f"{what} after a shutdown"] = record.lost[f"{what} after a crash"]
