"""When and why spares give way to a waiting job, and the nodes opened to one that its host places."""

from collections.abc import Iterator, Mapping, Sequence

from rackward.events import decisions as d
from rackward.events.groups import grouped
from rackward.events.reasons import Reason, because
from rackward.events.times import rough_duration
from rackward.placement.draft import Draft
from rackward.placement.room import pressing, usable
from rackward.state.cluster import Cluster
from rackward.state.index.queue import Need
from rackward.state.records import Job, Pool

Opened = Mapping[str, tuple[tuple[str, ...], Reason]]  # by job


def ask_for_spares(draft: Draft, job: Job, need: Need, now: float) -> tuple[Need | None, float | None]:
    """For a job that does not fit beside the spares: the need with which it fits now, or when it will."""
    if draft.rooms.free < need.nodes and not need.gpus:
        return None, None
    due = job.overdue_at(draft.policy)
    later = pressing(need, job, draft.policy, max(now, due))
    if later is need or not draft.fits(later):
        return None, None
    at_once = pressing(need, job, draft.policy, now)
    return (at_once, None) if at_once.overdue or draft.fits(at_once) else (None, due)


def take_opened(draft: Draft, job: Job, need: Need) -> tuple[str, ...]:
    """The nodes that are open to the job, if it may still have them. Its host may be starting it there."""
    nodes = draft.pool.opened.get(job.id, ())
    by_rack = grouped((draft.cluster.nodes[name].rack, name) for name in nodes)
    for rack, names in by_rack.items():
        room = draft.room(rack, need) if rack in draft.rooms.by_rack else None
        if room is None or not {*names} <= {*room.free} or usable(room.shape, need) < len(names):
            return ()
    if len(nodes) != need.nodes or need.parts:
        return ()
    for rack, names in by_rack.items():
        draft.take(rack, names, need)
    return nodes


def why_given(draft: Draft, job: Job, need: Need, nodes: Sequence[str], now: float) -> Reason:
    """For a job that has just taken `nodes` from the draft, and did not fit beside the spares."""
    rooms = (draft.rooms.by_rack[rack] for rack in sorted({draft.cluster.nodes[n].rack for n in nodes}))
    racks = ", ".join(room.rack for room in rooms if room.protected and room.headroom < 0)
    if not need.overdue:
        return because("spares_outranked", racks=racks, priority=job.spec.priority)
    if job.at_front:
        return because(
            "spares_after_fault" if job.run.started_at or job.why else "spares_after_resize", racks=racks
        )
    return because("spares_after_wait", racks=racks, waited=rough_duration(now - job.queued_at))


def open_spares(cluster: Cluster, pool: Pool, opened: Opened) -> Iterator[d.SparesOpened]:
    """What makes the pool's open spares these."""
    for job in pool.opened:
        if job not in opened:
            why = because("spares_closed") if pool.acts else because("not_acting", pool=pool.name)
            yield d.SparesOpened(job, pool.name, (), cause=cluster.jobs[job].ref, reason=why)
    for job, (nodes, why) in opened.items():
        if nodes != pool.opened.get(job):
            yield d.SparesOpened(job, pool.name, nodes, cause=cluster.jobs[job].ref, reason=why)
