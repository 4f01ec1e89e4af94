"""Fences as Slurm reservations that expire by themselves, and verdicts as drains.

Each of them is FLEX, so a job that is attached to it runs on when it expires, and is not killed.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

from rackward.adapters.protocol import RackFence, RefusedError
from rackward.adapters.slurm.commands import run
from rackward.adapters.slurm.job_steps import job_reservation, update_job
from rackward.adapters.slurm.marks import drain_reason, drained_as, drained_by, reservation_name, window_of
from rackward.adapters.slurm.reading import SlurmNode
from rackward.adapters.slurm.reports import Survey
from rackward.events.jobs import job_name
from rackward.files.hostlist import compress

_FLAGS = "FLEX,IGNORE_JOBS,NO_HOLD_JOBS_AFTER_END"


def spares_reservation(pool: str) -> str:
    return reservation_name(pool, "spares")


async def apply_fence(fence: RackFence, survey: Survey, verdicts: Mapping[str, tuple[str, str]]) -> None:
    """`verdicts` has the verdict and reason of the rack's nodes that Rackward has taken out of service."""
    await _drain(fence, survey, verdicts)
    await _Reservations(fence, survey).apply()


async def _drain(fence: RackFence, survey: Survey, verdicts: Mapping[str, tuple[str, str]]) -> None:
    for node in filter(None, map(survey.nodes.get, survey.racks.get(fence.rack, ()))):
        if node.name in verdicts and _needs_drain(node, verdicts[node.name][0]):
            why = drain_reason(fence.pool, *verdicts[node.name])
            await run("scontrol", "update", f"NodeName={node.name}", "State=DRAIN", f"Reason={why}")
        elif node.name not in fence.barred:
            await give_back(node)


def _needs_drain(node: SlurmNode, verdict: str) -> bool:
    outdated = bool(drained_by(node.reason)) and drained_as(node.reason) != verdict
    return not node.states & {"down", "fail"} and ("drain" not in node.states or outdated)


async def give_back(node: SlurmNode) -> None:
    """Puts the node back in service, if it was Rackward that took it out."""
    if drained_by(node.reason) and node.states & {"drain", "down"}:
        await run("scontrol", "update", f"NodeName={node.name}", "State=RESUME")


async def delete_reservation(name: str, survey: Survey) -> None:
    for job in survey.jobs.values():
        if job.reservation == name and not job.exited:
            with suppress(RefusedError):  # it may have ended since; if not, the delete is refused
                await update_job(job, "Reservation=")
    await run("scontrol", "delete", f"ReservationName={name}")


class _Reservations:
    """A job can use one reservation only, so each spans racks, and a fence changes its own part."""

    def __init__(self, fence: RackFence, survey: Survey) -> None:
        self._fence, self._survey = fence, survey
        self._guard = reservation_name(fence.pool, "barred")
        self._now = {
            name: found.nodes
            for name, found in survey.reservations.items()
            if found.pool and not window_of(name)
        }
        self._users: dict[str, str] = {}

    def _wanted(self) -> dict[str, set[str]]:
        fence, survey = self._fence, self._survey
        out = {name for name in fence.barred if name in survey.nodes and survey.nodes[name].states & {"down"}}
        wanted = {self._guard: set(fence.barred) - out, spares_reservation(fence.pool): set(fence.spares)}
        for node, owner in fence.held.items():
            job = survey.jobs.get(job_name(owner))
            name = job_reservation(fence.pool, job.name) if job else self._guard
            wanted.setdefault(name, set()).add(node)
            if job is not None:
                self._users[name] = job.user
        sites = {
            node
            for found in survey.reservations.values()
            if found.active and not found.pool
            for node in found.nodes
        }
        return {name: (nodes & survey.nodes.keys()) - sites for name, nodes in wanted.items()}

    async def apply(self) -> None:
        survey, guard, own = self._survey, self._guard, self._wanted()
        elsewhere = survey.rack_of.keys() - set(survey.racks.get(self._fence.rack, ()))
        target = {
            name: (self._now.get(name, frozenset()) & elsewhere) | own.get(name, set())
            for name in {*self._now, *own}
        }
        others = sorted(target.keys() - {guard})
        # Only the guard may overlap: a job attached to one that does could take nodes from any reservation.
        # It covers a node on its way from one reservation to another, so that no rival gets in between.
        leaving = {node for name in others for node in self._now.get(name, frozenset()) - target[name]}
        if passing := leaving & {node for nodes in own.values() for node in nodes}:
            await self._set(guard, self._now.get(guard, frozenset()) | passing)
        for name in others:
            if name in self._now and not self._now[name] <= target[name]:
                await self._set(name, self._now[name] & target[name])
        for name in (*others, guard):
            if own.get(name) or self._now.get(name, frozenset()) != target[name]:
                await self._set(name, target[name])

    async def _set(self, name: str, nodes: Collection[str]) -> None:
        settings = [f"ReservationName={name}", f"Nodes={compress(sorted(nodes))}"]
        settings.append(f"EndTime=now+{max(round(self._fence.lapse_after), 1)}")
        if not nodes:
            await delete_reservation(name, self._survey)
            del self._now[name]
            return
        if (
            name in self._now
            and name in self._survey.reservations
            and not self._survey.reservations[name].active
        ):
            await delete_reservation(name, self._survey)  # one that has expired cannot be extended
            del self._now[name], self._survey.reservations[name]
        if name in self._now:
            await run("scontrol", "update", *settings)
        else:
            flags = f"{_FLAGS},OVERLAP" if name == self._guard else _FLAGS
            user = self._users.get(name, "root")
            await run("scontrol", "create", *settings, "StartTime=now", f"Users={user}", f"Flags={flags}")
        self._now[name] = frozenset(nodes)
