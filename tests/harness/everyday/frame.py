"""One seed: its acts, the two runs, and what counts as Rackward's doing."""

import random
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from everyday.sidecar import Sidecar

SCHEDULERS = ("slurm", "kubernetes")


@dataclass(frozen=True)
class Act:
    """One thing that somebody does. Jobs go by the seed's own names, which are the same in both runs."""

    verb: str
    subject: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)
    pause: float = 0.0  # seconds until the next act

    def __str__(self) -> str:
        details = [key if value is True else f"{key}={value}" for key, value in self.details.items()]
        return " ".join(filter(None, [self.verb, self.subject, *details, f"(then {self.pause:g} s)"]))


@dataclass(frozen=True)
class Finding:
    check: str  # such as "lost" or "held"
    subject: str  # a job, by the seed's name for it, or a node
    text: str

    def __str__(self) -> str:
        return f"{self.check}: {self.text}"


@dataclass
class Run:
    findings: list[Finding]
    diary: list[str] = field(default_factory=list)  # what each act came to, with its time
    summary: str = ""  # what happened, in counts, so that a run in which nothing did is seen as such
    missed: frozenset[str] = frozenset()  # the kinds of workload of which none ran whole


class Scheduler(Protocol):
    """What the package `everyday.NAME` offers."""

    def draw(self, rng: random.Random, count: int) -> Sequence[Act]:
        """At least so many acts, from `rng` alone."""

    def play(self, acts: Sequence[Act], folder: Path, rackward: Sidecar | None) -> Run:
        """Plays them on a cluster of its own, and checks it. `folder` is for evidence."""


@dataclass
class Result:
    scheduler: str
    seed: int
    count: int
    acts: Sequence[Act]
    enforced: Run
    alone: Run
    folder: Path

    @property
    def findings(self) -> list[Finding]:
        """Those that the scheduler does not bring about by itself."""
        anyway = {(finding.check, finding.subject) for finding in self.alone.findings}
        return [one for one in self.enforced.findings if (one.check, one.subject) not in anyway]

    def report(self) -> str:
        verdict = "FAILED" if self.findings else "passed"
        lines = [
            f"{self.scheduler} seed {self.seed} {verdict}, {len(self.acts)} acts: {self.enforced.summary}"
        ]
        lines += [f"  {finding}" for finding in self.findings]
        lines += [f"  without Rackward, {finding}" for finding in self.alone.findings]
        if self.findings:
            lines += ["The acts:", *(f"  {line}" for line in self.enforced.diary or self.acts)]
            again = f"{self.scheduler} --seeds {self.seed} --acts {self.count}"
            lines += [f"The evidence is in {self.folder}. To repeat it: make everyday ARGS='{again}'"]
        return "\n".join(lines)


def draw(scheduler: str, seed: int, count: int) -> Sequence[Act]:
    return _package(scheduler).draw(random.Random(seed), count)


def play_seed(
    scheduler: str, seed: int, count: int, nats_binary: Path, checkout: Path | None = None, keep: bool = False
) -> Result:
    """Plays both runs side by side. The folder is kept if the seed fails."""
    play, acts = _package(scheduler).play, draw(scheduler, seed, count)
    folder = Path(tempfile.mkdtemp(prefix=f"everyday-{scheduler}-{seed}-"))
    for name in ("enforced", "alone", "rackward"):
        (folder / name).mkdir()
    with Sidecar(folder / "rackward", nats_binary, checkout) as rackward, ThreadPoolExecutor() as threads:
        enforced = threads.submit(play, acts, folder / "enforced", rackward)
        alone = threads.submit(play, acts, folder / "alone", None)
        result = Result(scheduler, seed, count, acts, enforced.result(), alone.result(), folder)
        result.enforced.findings += [Finding("crashed", "", crash) for crash in rackward.crashes()]
        if result.findings or keep:
            rackward.save_log()
    if not (result.findings or keep):
        shutil.rmtree(folder)
    return result


def _package(scheduler: str) -> Scheduler:
    return import_module(f"everyday.{scheduler}")
