"""Keeps the cluster's indexes true to its records. Spares and loans are derived here; none is stored."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from rackward.events.jobs import NO_ROOM_FOR_STANDBYS, Kin
from rackward.state.cluster import Changes, Cluster
from rackward.state.index.queue import need_of
from rackward.state.index.rooms import Room, Seat
from rackward.state.records import Job, Node, Rack, StopHistory
from rackward.state.risk import NO_RISK, risk_level
from rackward.state.sharing import gpus_left, main_tenant, tenants


def refresh(cluster: Cluster, changes: Changes) -> None:
    """Brings the indexes up to date, and adds to `changes` the racks and pools that this reaches."""
    if changes.everything:
        changes.jobs.update(cluster.jobs)
        changes.nodes.update(cluster.nodes)
        changes.racks.update(cluster.racks)
        changes.pools.update(cluster.pools)
    for job in changes.jobs:
        if job in cluster.jobs:
            _index_job(cluster, cluster.jobs[job], changes)
    for node in changes.nodes:
        _index_node(cluster, cluster.nodes[node], changes)
    for rack in changes.racks:
        _index_rack(cluster, rack, changes)


def index(cluster: Cluster) -> None:
    """Builds the indexes of a cluster that has none yet."""
    changes = Changes()
    for job in cluster.jobs.values():
        _index_job(cluster, job, changes)
    for node in cluster.nodes.values():
        # Nearly every node is in no index, and a command on a large fleet should not wait to learn that.
        marked = node.signals or node.pinned or node.remedy or node.flagged or node.misplaced or node.evict
        moving = node.rack != node.seen_rack or node.switch != node.seen_switch
        shared = len(node.occupants) > (node.job in node.occupants)
        if marked or moving or shared or node.test_asked or node.health != "healthy":
            _index_node(cluster, node, changes)
    for rack in cluster.racks:
        _index_rack(cluster, rack, changes)


def _set_member(members: set[str], name: str, belongs: object) -> None:
    if belongs:
        members.add(name)
    elif name in members:
        members.remove(name)
        if not members:
            members.clear()  # an emptied set keeps its large table, and stays slow to iterate


def _index_job(cluster: Cluster, job: Job, changes: Changes) -> None:
    phase = job.phase
    live = phase in ("queued", "placed")
    _set_member(cluster.submitted, job.id, phase == "submitted")
    _set_member(cluster.unsettled, job.id, not job.settled)
    waits_out = job.not_before is not None or (job.retry.avoided and phase == "queued")
    short = phase == "placed" and None in job.observed.nodes
    timed = waits_out or short or (job.spec.external and job.observed.launch)
    _set_member(cluster.watched, job.id, live and (job.exit or job.observed.elsewhere or timed))
    _set_member(cluster.moved, job.id, phase == "placed" and job.stop_history != StopHistory())
    _set_member(cluster.broken, job.id, job.lost)
    _set_member(cluster.shrunk, job.id, phase == "placed" and job.spec.full_nodes)
    _set_member(cluster.to_size, job.id, job.kept or (job.terms.requeues and _seeks_other_size(job)))
    training = job.training
    _set_member(cluster.stepping, job.id, training.step is not None and job.observed.nodes)
    hangs = training.stall or training.mended or (job.stop and not job.stop.plans)
    _set_member(cluster.stalled, job.id, hangs and phase == "placed")
    launcher = phase == "placed" and job.terms.launcher
    _set_member(cluster.launched, job.id, launcher == "lost" or (launcher and job.lost))
    _set_member(cluster.names.setdefault(job.name, set()), job.id, live)
    if not cluster.names[job.name]:
        del cluster.names[job.name]
    if job.terms.service or job.id in cluster.service_of:
        _index_replica(cluster, job)
    if phase == "placed" and not job.protected:
        cluster.priorities[job.id] = job.spec.priority
    else:
        cluster.priorities.pop(job.id, None)
    if (pool := cluster.queued_in.pop(job.id, None)) is not None:
        cluster.queues[pool].discard(job.id)
        changes.pools.add(pool)
    if phase == "queued" and _waits(job):
        cluster.queues[job.pool].add(job, need_of(job))
        cluster.queued_in[job.id] = job.pool
    if job.pool:
        changes.pools.add(job.pool)


def _index_replica(cluster: Cluster, job: Job) -> None:
    if before := cluster.service_of.pop(job.id, ""):
        cluster.services[before].remove(job.id)
        if not cluster.services[before]:
            del cluster.services[before]
    if job.terms.service and job.phase == "placed":
        cluster.service_of[job.id] = name = job.terms.service.name
        cluster.services.setdefault(name, set()).add(job.id)


def _seeks_other_size(job: Job) -> bool:
    if job.phase == "queued":
        return job.resizes_by_requeue and job.terms.blocked_by in ("resources", NO_ROOM_FOR_STANDBYS)
    return job.resizes_by_requeue and bool(job.nodes and job.terms.launcher and job.spec.full_nodes)


def _waits(job: Job) -> bool:
    """Whether a queued job is in line for nodes now."""
    if job.plans or job.exit or job.observed.elsewhere or job.not_before is not None or job.kept:
        return False
    return job.wants_nodes and (job.spec.placed_by_rackward or job.settled)


def _index_node(cluster: Cluster, node: Node, changes: Changes) -> None:
    name = node.name
    _set_member(cluster.unracked, name, (node.rack, node.switch) != (node.seen_rack, node.seen_switch))
    _set_member(cluster.signalled, name, node.signals or node.health != (node.pinned or "healthy"))
    _set_member(cluster.remedies, name, node.remedy)
    _set_member(cluster.to_test, name, node.health == "proving" or node.test_asked)
    _set_member(cluster.to_flag, name, node.flagged != node.misplaced or node.may_change_rack)
    _set_member(cluster.evicting, name, node.evict and node.job)
    _set_member(cluster.contested, name, node.contested)
    if node.rack:
        changes.racks.add(node.rack)


def _index_rack(cluster: Cluster, name: str, changes: Changes) -> None:
    rack = cluster.racks.get(name)
    if name in cluster.rack_counts:
        pool, size, failed = cluster.rack_counts.pop(name)
        cluster.size[pool] -= size
        cluster.failed[pool] -= failed
        if rack is None or rack.pool != pool:
            cluster.rooms[pool].drop(name)
            changes.pools.add(pool)
    _set_member(cluster.incidents, name, rack and rack.incident)
    _set_member(cluster.windows, name, rack and rack.window)
    if rack is not None:
        room, failed = _survey(cluster, rack)
        cluster.rooms[rack.pool].put(room)
        cluster.rack_counts[name] = (rack.pool, len(rack.nodes), failed)
        cluster.size[rack.pool] += len(rack.nodes)
        cluster.failed[rack.pool] += failed
        changes.pools.add(rack.pool)


def _survey(cluster: Cluster, rack: Rack) -> tuple[Room, int]:
    """The rack's room, and how many of its nodes are failed."""
    nodes, jobs = cluster.nodes, cluster.jobs
    free, seats, risks = [], [], []
    healthy = failed = not_lent = protected = 0
    guarded: dict[str, int] = {}  # the nodes here of each job with protected slices
    kin: list[Kin] = []
    for name in rack.nodes:
        node = nodes[name]
        if node.health == "failed":
            failed += 1
            continue
        usable = node.usable
        healthy += usable
        if node.faults and usable and (level := risk_level(node.faults)) > NO_RISK:
            risks.append((name, level))
        tenant = node.job or node.tenant or node.planned_for
        if not tenant:
            if usable:
                free.append(name)
            continue
        # A plan can complete or be abandoned, so its nodes count as whichever job binds the rack more.
        job = jobs[tenant]
        if job.terms.kin or job.terms.roles or node.sharers or node.planned_for:
            kin += _kin_on(cluster, node)
        if job.gpus or node.sharers:
            job = main_tenant(cluster, node) or job
            if usable and not node.plan and (left := gpus_left(cluster, node, tenants(cluster, node))) > 0:
                seats.append(Seat(rack.name, name, left, job.borrower))
        next_job = jobs[node.planned_for] if node.planned_for else job
        if not (job.borrower and next_job.borrower) and name not in job.terms.standbys:
            not_lent += 1
            protected += job.protected or next_job.protected
            if job.protected:
                guarded[job.id] = guarded.get(job.id, 0) + 1
            if next_job is not job and next_job.protected:
                guarded[next_job.id] = guarded.get(next_job.id, 0) + 1
    policy = cluster.pools[rack.pool].policy
    size = max(policy.rack_size, len(rack.nodes))
    room = Room(
        rack.name, rack.switch, tuple(free), size - policy.spares - not_lent, protected, healthy, size
    )
    if kin:
        room = replace(room, kin=frozenset(Counter(kin).items()))
    if risks and policy.prefer_reliable:
        room = replace(room, risks=tuple(risks))
        room = replace(room, free=tuple(room.by_risk(free)))
    if rack.name in cluster.pools[rack.pool].reserve:
        room = replace(room, reserved=True)
    if seats and not rack.out_of_service:
        room = replace(room, kept_seats=tuple(seats)) if rack.closed else replace(room, seats=tuple(seats))
    if guarded:
        spanned = any(_spans_racks(jobs[job], rack.name, count) for job, count in guarded.items())
        room = replace(room, spanned=spanned, priority=max(jobs[job].spec.priority for job in guarded))
    if rack.closed:
        room = replace(room, free=(), healthy=0, kept=() if rack.out_of_service else room.free)
    return room, 0 if rack.in_maintenance else failed


def _kin_on(cluster: Cluster, node: Node) -> Iterator[Kin]:
    """Where a job is still leaving the node, or yet to get it, any of its roles may be the one."""
    for name in filter(None, dict.fromkeys((node.tenant, *node.sharers, node.planned_for))):
        job = cluster.jobs[name]
        if job.terms.kin:
            yield job.terms.kin
        elif own := {role.kin for role in job.terms.roles if role.kin}:
            yield from filter(None, [job.kin_at(job.nodes.index(node.name))] if name in node.jobs else own)


def _spans_racks(job: Job, rack: str, nodes_here: int) -> bool:
    """One slice that its host has scattered does not count, or it could keep the spares of every rack."""
    if job.spec.nodes <= job.slice:
        return False
    return job.spec.nodes > nodes_here + sum(loss.rack == rack for loss in job.lost.values())
