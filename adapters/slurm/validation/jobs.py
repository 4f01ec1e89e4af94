"""Finds, submits and kills the jobs of tests."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import Struct

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.slurm.api import commands
from rackward.adapters.slurm.api.scontrol import Phase, SlurmJob, SlurmNode, phase_of, read_max_times
from rackward.adapters.slurm.marks import id_of_test
from rackward.events.groups import grouped
from rackward.files.hostlist import compress

CALLED_OFF = "called off by Rackward"
_IN_THE_WAY = frozenset(
    ("allocated", "mixed", "completing", "down", "drain", "fail", "not_responding", "no_respond", "unknown")
) | {"future", "invalid_reg", "reboot_requested", "reboot_issued", "powering_up", "powering_down"}
_FIELDS = ("JobID", "Name", "UserID", "Reservation", "State", "Reason", "Comment")
_FIGURES = ("StartTime", "EndTime", "exit_code")


class Run(Struct, frozen=True):
    """The job of a test."""

    job: str
    name: str
    state: str
    reason: str
    called_off: bool
    started_at: int  # in Unix time
    ended_at: int
    status: int
    signal: int

    @property
    def phase(self) -> Phase:
        return phase_of(self.state)

    @property
    def is_live(self) -> bool:
        return self.phase in ("pending", "running")

    @property
    def is_starting(self) -> bool:
        return self.phase == "pending" or self.state == "CONFIGURING" or self.reason == "Prolog"


def is_test(job: SlurmJob) -> bool:
    return _is_genuine(job.title, job.uid, job.reservation)


def _is_genuine(name: str, uid: int, reservation: str) -> bool:
    """Anybody can give a job the name. Only Rackward's user, root and SlurmUser get into the reservation."""
    return bool(id_of_test(name)) and (uid == os.geteuid() or reservation == name)


async def read_runs(*filters: str) -> list[Run]:
    """Oldest first."""
    rows = await commands.listing(("squeue", "--all", "--states=all", *filters), (*_FIELDS, *_FIGURES))
    runs = []
    for job, name, uid, reservation, state, reason, comment, started, ended, code in rows:
        if job.isdecimal() and uid.isdecimal() and _is_genuine(name, int(uid), reservation):
            status, _, signal = code.partition(":")
            figures = (int(text) if text.isdecimal() else 0 for text in (started, ended, status, signal))
            runs.append(Run(job, name, state, reason, comment == CALLED_OFF, *figures))
    return sorted(runs, key=lambda run: int(run.job))


async def kill(run: Run) -> None:
    """The script kills its own processes. Slurm would give those of its steps all of KillWait."""
    with suppress(RefusedError):  # it may have ended
        listed = await commands.listing(("squeue", "--steps", f"--jobs={run.job}"), ("StepID",))
        if steps := [step for (step,) in listed if step.partition(".")[2].isdecimal()]:
            # Slurm signals no step of a cancelled job, and without its steps the test would seem to fail.
            await commands.run("scontrol", "update", f"JobId={run.job}", f"Comment={CALLED_OFF}")
            await commands.run("scancel", "--signal=KILL", *steps)
    await commands.run("scancel", run.job)


def unavailable(nodes: Iterable[SlurmNode]) -> list[str]:
    """Those whose state keeps a test from starting, as in `n[1-2] COMPLETING`."""
    found = grouped(("+".join(sorted(node.states & _IN_THE_WAY)), node.name) for node in nodes)
    return [f"{compress(sorted(names))} {states.upper()}" for states, names in found.items() if states]


def shared_partitions(nodes: Iterable[SlurmNode]) -> list[str]:
    """Those that have all the nodes, and start jobs."""
    return sorted(set.intersection(*(node.partitions - node.stopped for node in nodes)))


async def time_limits(partitions: Iterable[str], timeout: float) -> dict[str, int]:
    """The minutes to ask of each. Rackward ends a test at its timeout, and Slurm's limit is the backstop."""
    wanted, most = math.ceil(timeout / 60) + 1, await read_max_times()
    return {name: min(wanted, (most.get(name) or 60 * wanted) // 60) for name in partitions}


async def submit(limits: dict[str, int], options: Sequence[str], script: str) -> None:
    """To all the partitions with the most time, so that Slurm finds one that admits the job.

    With EnforcePartLimits=ALL, one that does not admit it refuses for all, so each is then tried alone.
    """
    longest = max(limits.values())
    together = ",".join(name for name, minutes in limits.items() if minutes == longest)
    refusals = []
    for partition, minutes in sorted(({together: longest} | limits).items(), key=lambda each: -each[1]):
        try:
            await commands.submit(script, f"--partition={partition}", f"--time={minutes}", *options)
        except RefusedError as error:
            refusals.append(error)
        else:
            return
    raise refusals[0]
