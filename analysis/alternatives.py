"""Why a decision's alternatives lost, worked out from the state just before its commit."""

from collections import Counter
from collections.abc import Iterator

from rackward.analysis.text import counted, host_list, listed
from rackward.events import decisions as d
from rackward.events.commit import Event
from rackward.events.jobs import job_name
from rackward.placement.fit import narrowed, usable
from rackward.placement.limits import consents, may_move, stop_cost, stops_left, why_not_stoppable
from rackward.state.cluster import Cluster
from rackward.state.queue import need_of
from rackward.state.records import Job, Node


def alternatives(cluster: Cluster, event: Event, now: float) -> list[str]:
    job = cluster.jobs.get(getattr(event, "job", ""))
    if job is None:
        return []
    if isinstance(event, d.JobPlaced) and event.reason.code == "fullest_racks" and job.pool:
        return [_racks(cluster, job, {cluster.nodes[name].rack for name in event.nodes})]
    if isinstance(event, d.NodeSwapped) and event.reason.code in ("idle_node", "standby"):
        room = cluster.rooms[job.pool].by_rack.get(event.rack)
        others = [name for name in (room.free if room else ()) if name != event.new]
        also = f"also idle there: {host_list(others)}" if others else "no other node was idle there"
        return [f"a swap comes before a reclaim or a move, since it stops nobody else; {also}"]
    if isinstance(event, d.PlanStarted) and event.purpose == "reclaim":
        rack = cluster.nodes[event.moves[0].nodes[0]].rack
        return [_no_swap(cluster, job, rack), *_other_borrowers(cluster, rack, event.stops, now)]
    if isinstance(event, d.PlanStarted) and event.purpose == "defrag":
        return [_racks(cluster, job, set()), *_not_moved(cluster, job, event.stops, now)]
    if isinstance(event, d.SliceMoved) and event.reason.code == "no_spare":
        return [*_not_in_rack(cluster, job, event.old_rack, now), _racks(cluster, job, {event.rack})]
    if isinstance(event, d.JobDegraded) and event.ranks[0] in job.lost:
        return [*_not_in_rack(cluster, job, job.lost[event.ranks[0]].rack, now), _racks(cluster, job, set())]
    return []


def _nodes(cluster: Cluster, rack: str) -> list[Node]:
    return [cluster.nodes[name] for name in cluster.racks[rack].nodes] if rack in cluster.racks else []


def census(cluster: Cluster, rack: str, job: Job | None = None) -> str:
    """What the rack's nodes are doing."""

    def use(node: Node) -> str:
        if node.health != "healthy":
            return node.health
        if not (user := node.user or node.promised):
            return "idle" if node.sound else "in doubt"
        return "its own" if job and user == job.id else "lent" if cluster.jobs[user].borrower else "in use"

    return listed(
        [f"{count} {what}" for what, count in Counter(map(use, _nodes(cluster, rack))).most_common()], 9
    )


def _no_swap(cluster: Cluster, job: Job, rack: str) -> str:
    return f"a swap lost: {rack} had too few idle nodes ({census(cluster, rack, job) or 'it was gone'})"


def _borrowers(cluster: Cluster, rack: str) -> list[Job]:
    jobs = cluster.in_order({node.job for node in _nodes(cluster, rack) if node.job and node.sound})
    return [job for job in jobs if job.borrower]


def _not_in_rack(cluster: Cluster, job: Job, rack: str, now: float) -> Iterator[str]:
    yield _no_swap(cluster, job, rack)
    pool, lent = cluster.pool_of(job), _borrowers(cluster, rack)
    if not job.protected:
        yield f"a reclaim lost: it is only for slices of {pool.policy.protect_from} or more"
    elif not lent:
        yield f"a reclaim lost: no spare of {rack} was lent"
    elif stops_left(pool, now) <= 0:
        yield "a reclaim lost: the pool had used up max_stops_per_hour"
    else:
        names = listed([each.name for each in lent])
        yield f"a reclaim lost: stopping {names} would not have completed the slice"


def _other_borrowers(cluster: Cluster, rack: str, stops: tuple[str, ...], now: float) -> Iterator[str]:
    taken = max(
        (cluster.jobs[name] for name in stops), key=lambda job: (job.spec.priority, stop_cost(cluster, job))
    )
    for other in _borrowers(cluster, rack):
        if other.id in stops:
            continue
        if not consents(other, cluster.pool_of(other), now):
            why = "it could not be stopped then"
        elif other.spec.priority > taken.spec.priority:
            why = f"its priority is higher than that of {taken.name}"
        elif stop_cost(cluster, other) > stop_cost(cluster, taken):
            why = f"stopping it costs more than stopping {taken.name}"
        else:
            why = f"stopping {taken.name} was enough"
        yield f"the borrower {other.name} stayed: {why}"


def _racks(cluster: Cluster, job: Job, chosen: set[str]) -> str:
    need, rooms = need_of(job), cluster.rooms[job.pool].by_rack
    room = {
        rack: usable(narrowed(each, need).shape, need) for rack, each in rooms.items() if rack not in chosen
    }
    able = sorted((rack for rack in room if room[rack] >= job.slice), key=lambda rack: (room[rack], rack))
    if able and chosen:
        first = "spares go to borrowers first, and then " if job.borrower else ""
        return f"{counted(len(able), 'other rack')} had room, such as {able[0]}; {first}the fullest rack wins"
    if able:
        return f"only {counted(len(able), 'rack')} had room for a slice of {job.slice}"
    best = max(room, key=room.__getitem__, default="")
    closest = f"; {best} came closest, with {max(room[best], 0)} that it may use" if best else ""
    return f"no {'other ' * bool(chosen)}rack had room for a slice of {job.slice}{closest}"


def _unmovable(cluster: Cluster, job: Job, other: Job, now: float) -> str:
    """Why a defrag for `job` may not stop `other`, or nothing."""
    pool = cluster.pool_of(other)
    if why := why_not_stoppable(other, pool):
        return why
    if other.spec.priority > job.spec.priority:
        return "of higher priority"
    return "" if may_move(other, pool, now) else "moved lately, or under way"


def immovables(cluster: Cluster, job: Job, now: float) -> str:
    """The running jobs of its pool that no defrag for it may stop, counted by the reason."""
    running = (other for other in cluster.jobs.values() if other.present and other.pool == job.pool)
    reasons = Counter(_unmovable(cluster, job, other, now) for other in running if other is not job)
    return listed([f"{count} {why}" for why, count in reasons.most_common() if why], 9)


def _not_moved(cluster: Cluster, job: Job, stops: tuple[str, ...], now: float) -> Iterator[str]:
    yield f"stopping {listed([job_name(name) for name in stops])} was the cheapest plan that the search found"
    if barred := immovables(cluster, job, now):
        yield f"jobs that it might not stop: {barred}"
