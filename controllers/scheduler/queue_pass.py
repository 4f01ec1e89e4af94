"""One pass over a pool's queue: who starts now, who is first blocked, and what is held for whom."""

from collections.abc import Iterable, Sequence
from math import inf, nextafter

from msgspec import Struct

from rackward.controllers.scheduler.growth import most_that_fits
from rackward.controllers.scheduler.holds import Kept, claim, flap_ends, keep_hold
from rackward.controllers.scheduler.spares import ask_for_spares, take_opened, why_given
from rackward.events.alternatives import Alternative, Code, ruled_out
from rackward.events.reasons import Reason
from rackward.placement.draft import Draft
from rackward.placement.fit import fits_hardware
from rackward.placement.partners import awaits_partners, first_replicas, joint_need, shared_out
from rackward.placement.queue_order import QueueOrder
from rackward.placement.room import pressing
from rackward.placement.services import apart, racks_of_others
from rackward.state.cluster import Cluster
from rackward.state.index.queue import Need, Queue, need_of
from rackward.state.records import Hold, Job


class QueuePass(Struct):
    hold: Hold | None
    placed: list[tuple[Job, tuple[str, ...]]] = []
    ruled_out: dict[str, list[Alternative]] = {}  # by placed job
    kept: Kept | None = None  # how the hold was chosen
    on_spares: dict[str, Reason] = {}  # why spares gave way, by placed job
    opened: dict[str, tuple[tuple[str, ...], Reason]] = {}  # the same for the host's jobs, with their nodes
    wake: float | None = None

    def wake_at(self, at: float | None) -> None:
        if at is not None and (self.wake is None or at < self.wake):
            self.wake = at


def pass_over_queue(
    draft: Draft, arrivals: Sequence[Job], now: float, reviewed_at: float = -inf
) -> QueuePass:
    """Places what fits, in queue order. `arrivals` are being admitted in the same commit, or are to grow.

    `reviewed_at` is when the pool's hold was last weighed against other racks.
    """
    cluster, pool = draft.cluster, draft.pool
    queue, fresh = cluster.queues[pool.name], Queue()
    arrived = {job.id: job for job in arrivals}
    for job in arrivals:
        fresh.add(job, need_of(job))
    teams: dict[str, list[Job]] = {}  # the jobs that start at once, by the one whose turn it is
    begun: dict[str, str] = {}  # the services with partners that have started in this pass, by which replica

    def in_full(job: Job, asked: Need) -> Need | None:
        """With the needs of the partners that it awaits, or None while one of those is not in line."""
        if asked.partner and asked.partner not in begun and awaits_partners(cluster, job):
            others = first_replicas(cluster, job, [queue, fresh], arrivals)
            if not all(others.values()) or not begun.keys().isdisjoint(others):
                return None
            teams[job.id] = [job, *filter(None, others.values())]
            asked = joint_need(teams[job.id])
        return draft.seen_as(asked)

    hold = pool.hold
    owner = queue.members.get(hold.job) or fresh.members.get(hold.job) if hold else None
    if hold and owner:
        held_for = in_full(arrived.get(hold.job) or cluster.jobs[hold.job], owner[0])
        owner = (held_for, owner[1]) if held_for else None
    stands = (
        hold and owner and (fits_hardware(cluster, pool, owner[0]) or flap_ends(draft, owner[0], hold, now))
    )
    result = QueuePass(hold if stands else None)
    claimed = blocked = False

    def hold_for(job: str, need: Need) -> None:
        nonlocal claimed
        held = result.hold if result.hold and result.hold.job == job else None
        holder = arrived.get(job) or cluster.jobs[job]
        need = pressing(need, holder, pool.policy, now)
        result.kept = keep_hold(draft, holder, need, held, now, reviewed_at)
        result.hold, claimed = result.kept.hold, True
        claim(draft, result.hold, need)
        if pool.policy.spares:
            draft.guard(result.hold.racks)

    def started(job: Job, need: Need, nodes: tuple[str, ...]) -> None:
        if need.protected and pool.policy.spares:
            draft.guard({cluster.nodes[name].rack for name in nodes})
        order.continue_alike()
        if team := teams.get(job.id):
            result.placed[-1:] = shared_out(team, nodes)
            result.ruled_out.update({other.id: [] for other in team[1:]})
        for each in team or [job]:
            if each.terms.service and each.terms.starts_with:
                begun.setdefault(each.terms.service.name, each.id)
        if result.hold and any(result.hold.job == each.id for each in team or [job]):
            result.hold = None

    def start_on_spares(job: Job, strict: Need, lost: list[Alternative]) -> bool:
        need, due = ask_for_spares(draft, job, strict, now)
        result.wake_at(due)
        if need is None:
            return False
        nodes = take_opened(draft, job, need) or draft.place(need, lost)
        why = why_given(draft, job, need, nodes, now)
        if need.hosted:
            result.opened[job.id] = (nodes, why)
        else:
            result.placed.append((job, nodes))
            result.ruled_out[job.id], result.on_spares[job.id] = lost, why
        started(job, need, nodes)
        return True

    def place_apart(job: Job, need: Need, lost: list[Alternative]) -> tuple[str, ...] | None:
        own = (
            apart(cluster, need, racks_of_others(cluster, job, result.placed)) if job.terms.service else None
        )
        if own is None or not draft.fits(own):
            return None
        nodes = draft.place(own, lost)
        rack = cluster.nodes[min(own.excluded - need.excluded or own.excluded)].rack
        lost.append(ruled_out(Code.replicas, [rack]))
        return nodes

    def end_of(job: str) -> float:
        limit = (arrived.get(job) or cluster.jobs[job]).spec.time_limit
        return inf if limit is None else now + limit

    def look_for_shorter(need: Need, than: float) -> None:
        """Of the jobs alike, only one that ends sooner could still start, in a rack that has yet to close."""
        bound = too_late[need] = min(than, too_late.get(need, last_chance))
        if bound > now:
            order.continue_alike(lambda job: end_of(job) < bound)

    closing = cluster.windows & draft.rooms.by_rack.keys()
    opens = (window.opens for rack in closing if (window := cluster.racks[rack].window))
    last_chance = nextafter(max(opens, default=-inf), inf)
    too_late: dict[Need, float] = {}
    order = QueueOrder([queue, fresh])
    for waiting, asked in order:
        job = arrived.get(waiting[1]) or cluster.jobs[waiting[1]]
        if begun.get(asked.partner) == job.id:
            order.continue_alike()
            continue
        teams.pop(job.id, None)
        if (need := in_full(job, asked)) is None:
            continue
        if not claimed and result.hold and owner and waiting > owner[1]:
            hold_for(result.hold.job, owner[0])
        ends = end_of(job.id) if cluster.windows and not need.hosted else inf
        lost: list[Alternative] = []
        in_time = open_until(cluster, closing, ends) if ends < last_chance else []
        nodes = _place_before_windows(draft, need, in_time, lost) if in_time else None
        if nodes or draft.fits(need):
            if not need.hosted:  # the host starts its own jobs
                need = need if nodes or job.id in teams else most_that_fits(draft, job, need)
                nodes = nodes or place_apart(job, need, lost) or draft.place(need, lost)
                result.placed.append((job, nodes))
                result.ruled_out[job.id] = lost
                started(job, need, nodes)
            continue
        with draft.reopened(in_time):
            if start_on_spares(job, need, lost):
                continue
        if cluster.windows and not need.hosted:
            look_for_shorter(need, ends)
        if not blocked and not claimed and fits_hardware(cluster, pool, need):
            blocked = True
            due = job.overdue_at(pool.policy)
            if now < due:
                result.wake_at(due)
            else:
                hold_for(job.id, need)
    # A job keeps its hold until one that is ahead of it has waited `hold_after`.
    if not claimed and result.hold and owner:
        hold_for(result.hold.job, owner[0])
    return result


def open_until(cluster: Cluster, racks: Iterable[str], ends: float) -> list[str]:
    """Of these racks, those whose window does not open before `ends`."""
    windows = ((name, cluster.racks[name].window) for name in sorted(racks))
    return [name for name, window in windows if window and not window.open and ends <= window.opens]


def _place_before_windows(
    draft: Draft, need: Need, racks: list[str], ruled_out: list[Alternative]
) -> tuple[str, ...] | None:
    """Places a job also in these racks, which close only after its time limit ends."""
    with draft.reopened(racks):
        return draft.place(need, ruled_out) if draft.fits(need) else None
