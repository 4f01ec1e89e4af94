"""How a job, node or rack stands now, and what would change that."""

from collections import Counter
from collections.abc import Iterator
from math import gcd

from msgspec import Struct
from msgspec.structs import replace

from rackward.analysis.explain.alternatives import cause_in_words, jobs_in_words, uses_in_words
from rackward.analysis.explain.blockers import Blocking, restriction_of
from rackward.analysis.explain.deadlines import deadline_of
from rackward.analysis.explain.growth import ways_to_grow, why_small
from rackward.analysis.explain.slurm_reasons import slurm_says
from rackward.analysis.explain.stalls import progress_told
from rackward.analysis.explain.wait_reasons import Waiting
from rackward.analysis.pools import why_not_acting
from rackward.analysis.text import called, counted, host_list, jobs_listed, listed, to_the_second
from rackward.analysis.trust import ways_back, what_keeps_out
from rackward.controllers.defrag.stop_rules import bar_to_move
from rackward.events.alternatives import Code, by_cause
from rackward.events.roles import role_at, slice_sizes
from rackward.placement.room import slices_in, usable
from rackward.placement.stop_limits import with_detail
from rackward.state.borrowing import is_protected, lend_up_to, may_borrow
from rackward.state.cluster import Cluster
from rackward.state.doubt import runs_on
from rackward.state.faults import incident_ends
from rackward.state.fences import kept_spares
from rackward.state.index.queue import Need, need_of
from rackward.state.records import Job, Node, Pool, Rack
from rackward.state.risk import own_faults, risk
from rackward.state.sharing import jobs_on, tenants
from rackward.state.validation import awaits_rack_test
from rackward.state.views import health_of, host_name, is_spare, job_state, nodes_of, use_of


class Outlook(Struct, frozen=True):
    state: str
    summary: str
    # Of a job that waits: a `Cause`, or host, pause or observe.
    blocked_by: str | None
    would_change: list[str]


def of_job(cluster: Cluster, job: Job, now: float) -> Outlook:
    state = job_state(job)
    if job.phase == "ended":
        why = job.why.data.get("detail") if job.why and job.why.code == "exited" else job.reason
        ended = f"{called(job.id)} has ended as {job.outcome}"
        return Outlook(state, f"{ended}: {why}" if why else ended, None, [])
    if state == "running":
        nodes = nodes_of(job)
        racks = sorted({cluster.nodes[name].rack for name in nodes if name} - {""})
        summary = f"{called(job.id)} runs on {host_list(nodes)}, in {counted(len(racks), 'rack')}"
        if job.gpus:
            node = cluster.nodes[nodes[0] or ""]
            others = [other.name for other in tenants(cluster, node) if other is not job]
            summary = f"{called(job.id)} runs on {counted(job.gpus, 'GPU')} of {node.name}"
            summary += f", beside {jobs_listed(others, 8)}" if others else ""
        summary = "; ".join(
            filter(None, [summary, why_small(cluster, job, now), *progress_told(cluster, job)])
        )
        return Outlook(state, summary, None, [*ways_to_grow(cluster, job), *_at_a_fault(cluster, job, racks)])
    summary = f"{called(job.id)} is {state}: {Waiting(cluster).reason(job)}"
    if state != "queued":
        return Outlook(state, summary, None, list(_for_repair(cluster, job)))
    cause = _cause(cluster, job)
    return Outlook(state, summary, cause, list(_for_start(cluster, job, cause, now)))


def _cause(cluster: Cluster, job: Job) -> str:
    pool = cluster.pool_of(job)
    if not job.wants_nodes or not cluster.ready or job.not_before is not None or job.exit is not None:
        return "host"
    if job.phase == "submitted":
        return "nothing"
    if job.spec.placed_by_rackward and why_not_acting(cluster, pool):
        return "observe" if pool.mode == "observe" else "pause"
    if job.plans:
        return "fragmentation"
    cause = Blocking(cluster, pool).cause(job, need_of(job))
    return "host" if cause == "nothing" and job.spec.hosted else cause


def _for_start(cluster: Cluster, job: Job, cause: str, now: float) -> Iterator[str]:
    pool, need = cluster.pool_of(job), need_of(job)
    rooms, policy = cluster.rooms[pool.name], pool.policy
    if cause == "host":
        yield _from_host(cluster, job)
    elif cause in ("pause", "observe"):
        yield from _to_act(pool)
    elif cause == "restriction":
        yield f"more nodes that {restriction_of(cluster, job)} allows, or a job that allows more nodes"
    elif cause == "hold" and pool.hold is not None:
        holder = cluster.jobs[pool.hold.job]
        yield f"the start of {called(holder.id)}, or a priority above its {holder.spec.priority}"
    elif cause == "hardware":
        nodes = (cluster.nodes[name] for rack in rooms.by_rack for name in cluster.racks[rack].nodes)
        if out := [node.name for node in nodes if not node.usable]:
            yield f"the return of some of {host_list(sorted(out))}"
        if closed := sorted(rack for rack in rooms.by_rack if cluster.racks[rack].closed):
            yield f"the end of the maintenance or incident in {host_list(closed)}"
    elif cause == "capacity":
        short = need.nodes - rooms.free
        wanted = f"at least {counted(short, 'more node')}" if short > 0 else "nodes other than spares"
        wanted = f"{counted(job.gpus, 'GPU')} of a node that it may use" if job.gpus else wanted
        yield f"{wanted} coming free"
        if _could_borrow(job, pool):
            yield "submitting it as restart-safe, so that it may borrow spares"
    elif cause == "fragmentation" and not job.plans:
        if not policy.defrag:
            yield "turning `defrag` on"
        elif now < (at := job.queued_at + policy.defrag_after):
            yield f"a defrag, from {to_the_second(at)} if it is first in line"
        yield from _immovable_jobs(cluster, job, now)
    if cause not in ("fragmentation", "capacity", "hardware"):
        return
    if cause != "hardware" and (names := Blocking(cluster, pool).suspects_in_the_way(job, need)):
        health = cluster.nodes[names[0]].health
        yield f"the return of {host_list(names)}; `rackward explain {names[0]}` says why it is {health}"
    if due := Blocking(cluster, pool).gets_spares_at(job, need):
        yield f"the spares, which give way to it from {to_the_second(due)}"
    elif Blocking(cluster, pool).waits_for_spares(job, need):
        yield f"setting `spares` below {policy.spares}, since only idle spares are in its way"
    if job.retry.avoided:
        yield f"another try of {host_list(job.retry.avoided)}, from {to_the_second(job.retry.avoid_until)}"
    if size := _slice_with_room(cluster, job):
        yield f"a slice of {size}, for which there is room now"
    held = pool.hold is not None and pool.hold.job == job.id
    if cause != "hardware" and not held and now < (at := job.overdue_at(policy)):
        yield f"a hold, from {to_the_second(at)} if it is first in line"


def _could_borrow(job: Job, pool: Pool) -> bool:
    """Whether all that keeps it from the spares is that it is not restart-safe."""
    safe, most = replace(job.spec, restart_safe=True), lend_up_to(pool.policy)
    return not (job.spec.restart_safe or job.protected) and may_borrow(safe, job.terms, most)


def _slice_with_room(cluster: Cluster, job: Job) -> int:
    """The largest smaller slice with which it would start now, or 0."""
    pool, need = cluster.pool_of(job), need_of(job)
    if (
        job.plans
        or len(job.roles) > 1
        or job.spec.roles
        or need.restricted
        or (need.kin and need.kin.alone_in)
    ):
        return 0
    rooms = [room for room in cluster.rooms[pool.name].by_rack.values() if not room.repels(need.kin)]
    for size in (size for size in range(job.slice - 1, 0, -1) if gcd(job.spec.nodes, need.nodes) % size == 0):
        other = Need(need.nodes, size, need.borrower, is_protected(size, pool.policy), need.spread)
        if sum(slices_in(usable(each.shape, other), other) for each in rooms) >= other.slices:
            return size
    return 0


def owner_options(cluster: Cluster, job: Job) -> tuple[str, tuple[str, ...]]:
    """What blocks a job that waits, and the opt-in words by which its owner could shorten that."""
    cause, options = _cause(cluster, job), []
    if cause in ("fragmentation", "capacity", "hardware") and (size := _slice_with_room(cluster, job)):
        options.append(f"slice={size}")
    if cause == "capacity" and _could_borrow(job, cluster.pool_of(job)):
        options.append("restart-safe=true")
    return cause, tuple(options)


def _immovable_jobs(cluster: Cluster, job: Job, now: float) -> Iterator[str]:
    running = (other for other in cluster.jobs.values() if other.occupied and other.phase != "ended")
    others = (other for other in running if other.pool == job.pool and other is not job)
    barred = {
        other.id: with_detail(other, bar)
        for other in others
        if (bar := bar_to_move(cluster, other, job, now))
    }
    for group in by_cause(Code.not_moved, barred):
        why = cause_in_words(group.why, str(group.data.get("detail", "")), host_name(cluster))
        yield f"the end of {jobs_in_words(group)} ({why}), which no defrag may stop for it"


def _from_host(cluster: Cluster, job: Job) -> str:
    host = host_name(cluster)
    if not cluster.ready:
        return f"an answer from {host}; `rackward doctor` says why there is none"
    if deadline := deadline_of(cluster, job):
        return f"the end of Rackward's wait, at {to_the_second(deadline.at)}"
    if said := slurm_says(job.terms.blocked_by, job.name):
        return said[1]
    if job.terms.blocked_by in ("", "resources"):
        return f"{host} starting it"
    return f"the end of what blocks it in {host}: {job.terms.blocked_by}"


def _to_act(pool: Pool) -> Iterator[str]:
    if pool.mode == "observe":
        yield f"enforce mode for pool {pool.name}, set with `rackward policy apply`"
    if pool.paused or (pool.release and pool.mode == "enforce"):
        yield "`rackward resume`"


def _for_repair(cluster: Cluster, job: Job) -> Iterator[str]:
    """Of a job that has nodes, and does not run."""
    host, pool, deadline = host_name(cluster), cluster.pool_of(job), deadline_of(cluster, job)
    if job.plans or job.stop:
        return
    if job.lost:
        yield from _for_lost_ranks(cluster, job)
    elif job.exit is not None:
        if deadline and pool.acts:
            yield "`rackward node fail NODE`, if one of its nodes is to blame"
    elif job_state(job) == "stalled":
        yield "its next step"
        if job.spec.managed and job.terms.repair != "none":
            yield from [] if pool.acts else _to_act(pool)
            yield "`rackward node fail NODE`, if one of its nodes is to blame"
    elif job_state(job) == "suspended":
        yield (
            f"`scontrol resume {job.name}`, by an administrator" if host == "Slurm" else f"{host} resuming it"
        )
    else:
        yield f"{host} starting all its ranks"
    if deadline:
        yield f"the end of Rackward's wait, at {to_the_second(deadline.at)}"


def _for_lost_ranks(cluster: Cluster, job: Job) -> Iterator[str]:
    racks = host_list(sorted({loss.rack for loss in job.lost.values()}))
    lost = host_list(loss.node for loss in job.lost.values())
    if job.terms.launcher:
        yield f"its launcher starting the rank on a standby in {racks}"
    elif job.terms.not_running == "suspended":
        yield "resuming the job, after which it is repaired"
    elif job.terms.repair == "none":
        yield f"the return of {lost}, or its owner submitting it again"
    elif halts := list(_to_act(cluster.pool_of(job))):
        yield from (*halts, f"the return of {lost}")
    elif runs_on(cluster, job):
        at = Waiting(cluster).doubt_ends(job)
        yield "`rackward resume`" if at is None else f"no more nodes failing by {to_the_second(at)}"
        yield from (f"`rackward node fail {lost}`", f"the return of {lost}")
        yield "the end of one of its processes"
    else:
        yield f"the return of {lost}, or another node of {racks}"
        sizes = slice_sizes(tuple(role_at(job.roles, rank)[1] for rank in job.lost))
        yield f"room for a slice of {sizes} in another rack"


def _at_a_fault(cluster: Cluster, job: Job, racks: list[str]) -> Iterator[str]:
    fault, protection = "a fault on one of its nodes", job.terms.protection and f": {job.terms.protection}"
    if not job.spec.managed or (job.terms.repair == "none" and not job.terms.standbys):
        yield f"{fault}, which Rackward would leave to {host_name(cluster)}{protection}"
        return
    if job.terms.standbys:
        near = [
            name for name in job.terms.standbys if name in cluster.nodes and cluster.nodes[name].rack in racks
        ]
        covered = {cluster.nodes[name].rack for name in near}
        if near:
            where = fault if covered.issuperset(racks) else f"{fault} in {host_list(sorted(covered))}"
            yield f"{where}, which its launcher would repair with a standby ({host_list(near)})"
        if bare := [rack for rack in racks if rack not in covered]:
            yield f"{fault} in {host_list(bare)}, where its launcher has no standby"
        return
    if halt := why_not_acting(cluster, cluster.pool_of(job)):
        yield f"{fault}, which Rackward would not repair: {halt}"
        return
    nodes = {rack: [cluster.nodes[name] for name in cluster.racks[rack].nodes] for rack in racks}
    if job.gpus:
        yield "a fault on its node, after which it would get free GPUs of another, or wait for them"
        racks = []
    bare = [rack for rack in racks if not any(node.free or is_spare(cluster, node) for node in nodes[rack])]
    if bare:
        last = "be left out" if job.resizable and job.least < job.spec.nodes else "wait"
        yield f"a fault in {host_list(bare)}, which has no spare, so that slice would move or {last}"
    if len(bare) < len(racks):
        where = "elsewhere" if bare else "on one of its nodes"
        how = ", after a requeue" if job.terms.repair == "requeue" else ""
        yield f"a fault {where}, which a node of the same rack would repair{how}"
    if job.borrower and any(is_spare(cluster, cluster.nodes[name]) for name in job.nodes if name):
        yield "a fault of another job in its rack, whose spares it has borrowed"


def of_node(cluster: Cluster, node: Node, now: float) -> Outlook:
    if not node.rack:
        return Outlook(
            "unknown", f"{node.name} is not in the fleet", None, [f"{host_name(cluster)} listing it"]
        )
    health = health_of(cluster, node)
    jobs = [cluster.jobs[job] for job in jobs_on(cluster, node)]
    use = listed([called(job.id) + (f" ({counted(job.gpus, 'GPU')})" if job.gpus else "") for job in jobs], 8)
    spare = node.name in kept_spares(cluster, node.rack)
    role = "a spare" + (use and f", used by {use}") if spare else use and f"used by {use}"
    role, why = role or ("idle" if node.free else ""), node.reason and f": {node.reason}"
    summary = f"{node.name} of {node.rack} is {health}{role and ' and '}{role}{why}"
    if health == "proving":
        summary += f"; {what_keeps_out(cluster, node)}"
    elif health == "healthy" and own_faults(node):
        summary += f"; its faults give it a risk of {risk(node, now):.2f} (see `rackward node history`)"
    if (rack := cluster.racks[node.rack]).out_of_service and health != "proving":
        summary += f"; {rack.name} is out of service for {'an incident' if rack.incident else 'maintenance'}"
    return Outlook(health, summary, None, list(_for_service(cluster, node)))


def _for_service(cluster: Cluster, node: Node) -> Iterator[str]:
    policy = cluster.pool_at(node).policy
    for name, signal in node.signals.items():
        if signal.severity == "flaky" and node.health == "suspect":
            yield f"{name} lasting until {to_the_second(signal.since + policy.debounce)}, which fails it"
        if signal.latched and signal.severity == "watch":
            yield f"{name} not coming again before {to_the_second(signal.since + policy.watch_for)}"
        elif signal.latched:
            yield f"a reboot, a remedy or `rackward node return`, any of which ends {name}"
        else:
            yield f"the end of {name}"
    if node.pinned:
        yield f"`rackward node return {node.name}`, without which it stays {node.pinned}"
    elif node.awaits_check:
        yield f"a clean check by {listed(node.checkers)}, or `rackward node return {node.name}`"
    if node.health == "proving" and not node.test:
        yield from _to_act(cluster.pool_at(node))
    yield from ways_back(cluster, node)
    if node.flagged:
        yield f"a topology that has it in {node.flagged}, as its NVLink clique says"
    if (rack := cluster.racks[node.rack]).incident:
        closes = to_the_second(incident_ends(cluster, rack))
        yield f"no new fault in {rack.name} until {closes}, which closes its incident"
    if rack.window is not None:
        yield f"`rackward rack resume {node.rack}`"


def of_rack(cluster: Cluster, rack: Rack) -> Outlook:
    nodes = [cluster.nodes[name] for name in rack.nodes]
    jobs = [job.name for job in cluster.in_order({job for node in nodes for job in jobs_on(cluster, node)})]
    spares, changes = len(kept_spares(cluster, rack.name)), []
    state = "incident" if rack.incident else "maintenance" if rack.window else "in service"
    if rack.incident:
        closes = incident_ends(cluster, rack)
        changes.append(f"no new fault until {to_the_second(closes)}, which closes its incident")
    if rack.window is not None:
        changes.append(
            f"`rackward rack resume {rack.name}`, which ends its window of {to_the_second(rack.window.opens)}"
        )
    if waiting := next(
        (node for node in nodes if awaits_rack_test(cluster, node) and node.health == "proving"), None
    ):
        state = "proving" if state == "in service" else state
        changes.append(f"a pass of its nodes' test together: {what_keeps_out(cluster, waiting)}")
    if out := [node.name for node in nodes if not node.usable]:
        changes.append(f"the return of {host_list(out)}")
    uses = uses_in_words(Counter(use_of(cluster, node) for node in nodes))
    summary = f"{rack.name} of pool {rack.pool} has {uses}, with {counted(spares, 'spare')}"
    return Outlook(state, summary + (f"; it runs {jobs_listed(jobs, 8)}" if jobs else ""), None, changes)
