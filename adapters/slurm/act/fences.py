"""Fences as Slurm reservations that expire by themselves, and verdicts as drains.

Each of them is FLEX, so a job that is attached to it runs on when it expires, and is not killed. Those of
spares and barred nodes are OVERLAP too, so that the site can reserve the same nodes. No job is ever attached
to these two, since it could then take nodes from any reservation.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.slurm import marks
from rackward.adapters.slurm.act.job_writes import update_job
from rackward.adapters.slurm.api.commands import run
from rackward.adapters.slurm.api.scontrol import SlurmNode
from rackward.adapters.slurm.observe.observed import Observed
from rackward.adapters.slurm.observe.reports import SOURCE
from rackward.events.jobs import job_name
from rackward.files.hostlist import compress
from rackward.state.fences import RackFence
from rackward.state.records import Node

_FLAGS = "FLEX,IGNORE_JOBS,NO_HOLD_JOBS_AFTER_END"


async def apply_fence(fence: RackFence, observed: Observed, known: Mapping[str, Node], proves: bool) -> None:
    """If Rackward `proves` nodes, it guards those that are down too, so that no resume skips a test."""
    for node in filter(None, map(known.get, fence.faulty)):
        await drain(node, observed, fence.pool)
    rack = filter(None, map(observed.nodes.get, observed.racks.get(fence.rack, ())))
    returning = [node for node in rack if is_drained_by_rackward(node) and node.name not in fence.faulty]
    await _reserve(fence, observed, fence.barred if proves else {node.name for node in returning})
    for returned in returning:
        await give_back(returned)


async def drain(node: Node, observed: Observed, pool: str) -> bool:
    """Drains a faulty node, unless only Slurm itself reports the fault. Returns whether it did."""
    listed = observed.nodes.get(node.name)
    ours = node.pinned or any(not signal.startswith(f"{SOURCE}:") for signal in node.signals)
    if listed is None or not ours or node.health not in ("failed", "draining"):
        return False
    if needed := _needs_drain(listed, node.health):
        why = marks.drain_reason(pool, node.health, node.reason)
        await run("scontrol", "update", f"NodeName={node.name}", "State=DRAIN", f"Reason={why}")
    return needed


def _needs_drain(node: SlurmNode, verdict: str) -> bool:
    outdated = bool(marks.drained_by(node.reason)) and marks.drained_as(node.reason) != verdict
    return not node.states & {"down", "fail"} and ("drain" not in node.states or outdated)


def is_drained_by_rackward(node: SlurmNode) -> bool:
    return bool(marks.drained_by(node.reason) and node.states & {"drain", "down"})


async def give_back(node: SlurmNode) -> None:
    await run("scontrol", "update", f"NodeName={node.name}", "State=RESUME")


async def delete_reservation(name: str, observed: Observed) -> None:
    for job in observed.jobs.values():
        if job.reservation == name and not job.exited:
            with suppress(RefusedError):  # it may have ended since; if not, the delete is refused
                await update_job(job, "Reservation=")
    await run("scontrol", "delete", f"ReservationName={name}")


class Reservations:
    """Rackward's own, other than windows and tests. A job can use only one, so each spans racks."""

    def __init__(self, pool: str, observed: Observed, lapse: float) -> None:
        self._observed, self._lapse = observed, lapse
        self.guard = marks.reservation_name(pool, "barred")
        self.spares = marks.reservation_name(pool, "spares")
        self.loan = marks.reservation_name(pool, "loan")  # spares, while a borrower is about to start on them
        self.now = {
            name: found.nodes
            for name, found in observed.reservations.items()
            if found.pool and not (marks.window_of(name) or marks.id_of_test(name))
        }

    def nodes(self, name: str) -> frozenset[str]:
        return self.now.get(name, frozenset())

    async def set(self, name: str, nodes: Collection[str], user: str = "root") -> None:
        settings = [f"ReservationName={name}", f"Nodes={compress(sorted(nodes))}"]
        settings.append(f"EndTime=now+{max(round(self._lapse), 1)}")
        found = self._observed.reservations.get(name)
        # One that has expired cannot be extended.
        if name in self.now and (not nodes or (found is not None and not found.active)):
            await delete_reservation(name, self._observed)
            del self.now[name]
            self._observed.reservations.pop(name, None)
        if not nodes:
            return
        overlap = ["OVERLAP"] if name in (self.guard, self.spares) else []
        if name in self.now:
            await run("scontrol", "update", *settings, *(f"Flags={flag}" for flag in overlap))
        else:
            flags = ",".join([_FLAGS, *overlap])
            await run("scontrol", "create", *settings, "StartTime=now", f"Users={user}", f"Flags={flags}")
        self.now[name] = frozenset(nodes)


async def _reserve(fence: RackFence, observed: Observed, even_if_down: Collection[str]) -> None:
    """Changes the rack's part of each reservation."""
    ours = Reservations(fence.pool, observed, fence.lapse_after)
    guard, own = ours.guard, _wanted(fence, observed, ours, even_if_down)
    owners = filter(None, (observed.jobs.get(job_name(owner)) for owner in fence.held.values()))
    users = {marks.job_reservation(fence.pool, job.name): job.user for job in owners}
    elsewhere = observed.rack_of.keys() - set(observed.racks.get(fence.rack, ()))
    target = {name: (ours.nodes(name) & elsewhere) | own.get(name, set()) for name in {*ours.now, *own}}
    others = sorted(target.keys() - {guard})
    # The guard covers a node on its way from one reservation to another, so that no rival gets in between.
    leaving = {node for name in others for node in ours.nodes(name) - target[name]}
    if passing := leaving & {node for nodes in own.values() for node in nodes}:
        await ours.set(guard, ours.nodes(guard) | passing)
    for name in others:
        if not ours.nodes(name) <= target[name]:
            await ours.set(name, ours.nodes(name) & target[name], users.get(name, "root"))
    for name in (*others, guard):
        if own.get(name) or ours.nodes(name) != target[name]:
            await ours.set(name, target[name], users.get(name, "root"))


def _wanted(
    fence: RackFence, observed: Observed, ours: Reservations, even_if_down: Collection[str]
) -> dict[str, set[str]]:
    # Slurm would refuse a reservation without OVERLAP that reached into one of the site's.
    soon = {node for found in observed.site_reservations(fence.lapse_after + 1) for node in found.nodes}
    down = {name for name in fence.barred if name in observed.nodes and "down" in observed.nodes[name].states}
    on_loan = set(fence.spares) & ours.nodes(ours.loan) - soon
    wanted = {
        ours.guard: set(fence.barred) - down.difference(even_if_down),
        ours.spares: set(fence.spares) - on_loan,
        ours.loan: on_loan,
    }
    for node, owner in fence.held.items():
        job = observed.jobs.get(job_name(owner))
        name = marks.job_reservation(fence.pool, job.name) if job and node not in soon else ours.guard
        wanted.setdefault(name, set()).add(node)
    sites = {node for found in observed.site_reservations() for node in found.nodes}
    return {name: (nodes & observed.nodes.keys()) - sites for name, nodes in wanted.items()}
