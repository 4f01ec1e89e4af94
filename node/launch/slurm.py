"""The launcher inside a Slurm allocation: its nodes, `srun`, their states in Slurm, and the requeue."""

import asyncio
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.rank_layout import arrange, by_rack
from rackward.adapters.slurm.api.commands import listing, run
from rackward.adapters.slurm.api.scontrol import expand, read_racks
from rackward.adapters.slurm.marks import checked_as, drained_as, read_mark
from rackward.adapters.slurm.observe.comment import (
    MAX_LENGTH,
    MAX_NOTES,
    RanksNote,
    read_comment,
    with_ranks,
    with_swaps,
)
from rackward.adapters.slurm.observe.standbys import as_runs
from rackward.events.errors import UnreachableError
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import RankTable, Verdict

_POLL = 10.0
_RETRY = 2.0
# Rackward's requeue skips Slurm's own two-minute wait, so it gets the chance to come first.
_LEAVE_TO_RACKWARD = 10.0
_SRUN = ("srun", "--no-kill", "--overlap", "--quiet", "--mpi=none", "--nodes=1", "--ntasks=1", "--export=ALL")


def srun(node: str) -> list[str]:
    return [*_SRUN, "--ntasks-per-node=1", f"--nodelist={node}", "/bin/sh", "-c"]


@dataclass(frozen=True)
class Allocation:
    job: str
    restarts: int
    nodes: tuple[str, ...]
    rack_of: dict[str, str]
    comment: str
    task: str = ""  # in an array, where the bare id of the last task would mean every task

    @property
    def name(self) -> str:
        return self.task or self.job

    async def refresh(self, table: RankTable) -> None:
        """Slurm's node states are verdicts too, so a job needs no rights on NATS."""
        with suppress(RefusedError):
            command = ("sinfo", "--all", "--Node", f"--nodes={','.join(self.nodes)}")
            rows = await listing(command, ("NodeList", "StateComplete", "Reason"))
            table.judge("slurm", {name: found for name, *row in rows if (found := _verdict(*row))})

    async def poll(self, table: RankTable) -> None:
        while True:
            await asyncio.sleep(_POLL)
            await self.refresh(table)

    async def report(self, table: RankTable) -> None:
        # The note is also how Rackward knows to leave the job's output to its launcher.
        opt_in, warned, count = read_comment(self.comment), False, 0
        may_shrink = bool(opt_in and opt_in.standbys and table.shape.least)

        def news() -> tuple[dict[str, str], list[str]]:
            return dict(table.swaps), list(table.ranks) if may_shrink else []

        told = None if opt_in and opt_in.spec.get("progress") else (dict[str, str](), list[str]())
        while True:
            while news() == told:
                await table.beyond(table.revision)
            await asyncio.sleep(0)  # swaps that are made together are told together
            try:
                comment, now = await _read_field(self.job, "Comment"), news()
                if may_shrink:
                    comment = self.with_lineup(comment, table, count := min(count + 1, MAX_NOTES))
                else:
                    comment = with_swaps(comment, self.restarts, table.swaps)
                if len(comment.encode()) > MAX_LENGTH:
                    tell("the job's comment has no room for more swaps, so Rackward will requeue the job")
                else:
                    await run("scontrol", "update", f"JobId={self.name}", f"Comment={comment}")
                told = now
            except RefusedError as error:
                if not warned:
                    tell(f"could not note the swap in the job's comment, where Rackward reads it: {error}")
                warned = True
                await asyncio.sleep(_RETRY)

    def with_lineup(self, comment: str, table: RankTable, count: int) -> str:
        """A rack with no rank left takes no room in it, however many nodes that has lost."""
        shape, rack_of = table.shape, table.rack_of
        start = arrange(by_rack(self.nodes, rack_of), shape.slice, shape.standby).ranks
        runs, in_use = as_runs(table.ranks, start), {rack_of[node] for node in table.ranks}
        note = RanksNote(count, shape.least or shape.full, len(table.ranks), shape.full, runs)
        left = {node: "" for node in table.away if rack_of[node] in in_use}
        return with_swaps(with_ranks(comment, self.restarts, note), self.restarts, left)

    async def is_being_moved(self) -> bool:
        """Whether it was Rackward that asked the job to save."""
        with suppress(RefusedError):
            mark = read_mark(await _read_field(self.job, "admin_comment"))
            return mark.step in ("stopping", "signalled") and mark.step_restarts == self.restarts
        return False

    async def requeue(self, watched: bool) -> None:
        """Slurm then ends this process."""
        await asyncio.sleep(_LEAVE_TO_RACKWARD if watched else 0)
        try:
            await self._keep_output()
            await run("scontrol", "requeue", "Incomplete", self.name)  # not if it was cancelled meanwhile
        except (RefusedError, OSError) as error:
            tell(f"the job is not requeued: {error}")

    async def _keep_output(self) -> None:
        """Slurm empties a job's files when it starts again, unless it was told to append."""
        shown, mode = await run("scontrol", "show", "job", self.name), os.environ.get("SLURM_OPEN_MODE")
        if mode == "a" or re.search(r"^ +Requeue=0 ", shown, re.MULTILINE):
            return
        if not mode and re.search(r"JobFileAppend *= (1|Yes)", await run("scontrol", "show", "config")):
            return
        _set_aside(re.findall(r"^ +Std(?:Out|Err)=(/.*)$", shown, re.MULTILINE), f".run{self.restarts}")


def _set_aside(names: list[str], suffix: str) -> None:
    files = set(map(Path, names))
    if not all(file.exists() for file in files):  # scontrol does not fill in every pattern, such as %N
        files |= {Path(f"/proc/self/fd/{number}").resolve() for number in (1, 2)}
    for file in sorted(filter(Path.is_file, files)):
        tell(f"this run's output is kept in {file}{suffix}")
        file.rename(f"{file}{suffix}")


async def _read_field(job: str, name: str) -> str:
    rows = await listing(("squeue", f"--jobs={job}"), ("JobID", name))
    return next((value for number, value in rows if number == job), "")


def _verdict(state: str, reason: str) -> Verdict | None:
    states = set(state.lower().replace("*", "+not_responding").split("+"))
    severity = (
        ("fatal" if drained_as(reason) == "failed" else checked_as(reason)) if "drain" in states else None
    )
    if "down" in states or severity == "fatal":
        return Verdict("failed", reason)
    if "fail" in states or severity == "drain":
        return Verdict("draining", reason)
    return Verdict("unusable", reason) if states & {"drain", "not_responding"} else None


async def find_allocation() -> Allocation | None:
    job, listed = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
    if not job or not listed:
        return None
    try:
        comment = await _read_field(job, "Comment")
    except RefusedError as error:
        raise UnreachableError(f"cannot read job {job}: {error}") from None
    racks: dict[str, tuple[str, ...]] = {}
    with suppress(RefusedError):  # with no topology, nodes in a row are a rack
        racks = (await read_racks()).racks
    rack_of = {node: rack for rack, nodes in racks.items() for node in nodes}
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    restarts, task = int(os.environ.get("SLURM_RESTART_COUNT", "0")), f"{array}_{index}" if array else ""
    return Allocation(job, restarts, expand(listed), rack_of, comment, task)
