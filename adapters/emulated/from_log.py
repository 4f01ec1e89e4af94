"""How the emulated host learns what a real one would see for itself, and remembers it across a restart.

`submit --hosted`, `cancel`, `node fail` and `node hang` reach it only through the log, its only disk.
"""

from math import inf

from msgspec.structs import replace

from rackward.adapters.emulated.host import Host
from rackward.adapters.emulated.memos import hung_node
from rackward.adapters.emulated.workload import Workload
from rackward.events.facts import CancelRequested
from rackward.state.cluster import Changes, Cluster
from rackward.state.doubt import runs_on
from rackward.state.fences import fence_of
from rackward.state.records import Job


def follow_log(host: Host, cluster: Cluster, changes: Changes, now: float) -> None:
    fleet = host.fleet
    if changes.everything:
        fleet.pool_of_rack = dict(cluster.pool_of_rack)
        fleet.restart_times = {name: pool.policy.restart_time for name, pool in cluster.pools.items()}
        fleet.gpus_per_node = {name: pool.policy.gpus_per_node for name, pool in cluster.pools.items()}
    fleet.acting_pools = {name for name, pool in cluster.pools.items() if pool.acts}
    # An operator's verdict is the fault itself here.
    judged = [
        name for name in changes.nodes if (cluster.nodes[name].pinned == "failed") != (name in fleet.down)
    ]
    for name in sorted(judged):
        if name not in fleet.down:
            fleet.break_node(name, now)
        elif name not in fleet.signals:
            fleet.mend_node(name, now)
    if fleet.memos != cluster.ledger.memos:
        _play_hangs(host, cluster, now)
    _report_ended_ranks(host, cluster, now)
    for job in cluster.in_order(job for job in changes.jobs if job in cluster.jobs):
        known = fleet.jobs.get(job.id)
        if known is None and job.phase == "queued" and job.spec.comes_from_host:
            host.submit(job.id, job.spec, job.roles, job.pool)
        elif known is not None and job.phase == "ended" and job.settled and known.state != "on_nodes":
            host.waiting.pop(job.id, None)
            del fleet.jobs[job.id]
        elif known is not None and job.pool:
            known.pool = job.pool
    for asked in cluster.inbox.values():
        if isinstance(asked.request, CancelRequested):
            known = fleet.jobs.get(asked.request.job)
            if known is not None and not known.spec.placed_by_rackward and known.state != "exited":
                fleet.exit(known, "cancelled", now)


def _play_hangs(host: Host, cluster: Cluster, now: float) -> None:
    fleet = host.fleet
    played, fleet.memos = fleet.memos, dict(cluster.ledger.memos)
    for key, figures in fleet.memos.items():
        if figures != played.get(key) and (node := hung_node(key)):
            seconds = figures.get("seconds")
            for job in fleet.on_node.get(node, ()):
                fleet.freeze(job, node, now, seconds if isinstance(seconds, int | float) else inf)


def _report_ended_ranks(host: Host, cluster: Cluster, now: float) -> None:
    """A job that is left on nodes that really are down loses its processes there, as on a real host."""
    fleet = host.fleet
    if not any(pool.breaker for pool in cluster.pools.values()):
        return  # its repair takes it off them
    for job in cluster.in_order(cluster.broken):
        work = fleet.jobs.get(job.id)
        left = cluster.pool_of(job).acts and job.terms.repair != "none" and runs_on(cluster, job)
        if left and work and not work.saving and not fleet.down.isdisjoint(work.nodes):
            fleet.put_on(work, [None if node in fleet.down else node for node in work.nodes], now)
            fleet.tell(work, now)


def restore(host: Host, cluster: Cluster, now: float) -> None:
    """Puts every job where the host last reported it."""
    fleet = host.fleet
    follow_log(host, cluster, Changes(everything=True), now)
    fleet.down = {node.name for node in cluster.nodes.values() if node.pinned == "failed"}
    host.released = {pool.name for pool in cluster.pools.values() if pool.release in ("done", "lifting")}
    # Until they are sent again, the fences are what the log implies.
    for rack in cluster.racks.values():
        if cluster.pools[rack.pool].writes and not (fence := fence_of(cluster, rack.name)).empty:
            host.fences[rack.name] = fence
    for job in cluster.in_order(cluster.jobs):
        over = (job.phase == "ended" and job.settled) or job.spec.external
        is_known = job.observed.revision or not job.spec.placed_by_rackward
        if is_known and not over and job.phase != "submitted":
            _restore_job(host, job, now)
    fleet.changed = True


def _restore_job(host: Host, job: Job, now: float) -> None:
    fleet = host.fleet
    work = fleet.jobs[job.id] = Workload(job.id, job.spec, job.roles, job.pool, "held")
    work.terms, work.terms_revision = replace(job.terms, repair=host.repair), job.terms_revision
    work.generation, work.revision = job.observed.generation, job.observed.revision
    progress, work.has_run = job.observed.progress or {}, job.observed.progress is not None
    work.done, work.saved = progress.get("done", 0.0), progress.get("saved", 0.0)
    if job.exit is not None and job.exit.outcome != "requeued":
        work.state, work.outcome = "exited", job.exit.outcome
    elif job.observed.nodes:
        # A job may have left a node, unreported, that another was since seen on. It is moved off it anyway.
        work.nodes = tuple(
            name if name and fleet.has_room(work, name) else None for name in job.observed.nodes
        )
        work.state = "on_nodes"
        fleet.enter(work)
        work.run_began = job.run.started_at
        if None not in work.nodes:
            fleet.proceed(work, since := job.observed.at + progress.get("warm_up", 0.0))
            # To report its first step again would say that it had gone back.
            work.told_step = job.training.step if job.training.step_at > since else None
        if not fleet.is_whole(work):
            at = min((loss.at for loss in job.lost.values()), default=job.placement.fault_at or now)
            work.stall(at)
            for node in fleet.down.intersection(work.nodes) or [""]:
                fleet.lose_rank(work, node, at)
        elif stall := job.training.stall:
            culprit = stall.report.evidence and stall.report.evidence.culprit
            fleet.freeze(work, culprit.node if culprit else "", stall.since)
    elif not job.spec.placed_by_rackward and (job.phase == "queued" or job.exit is not None):
        work.state, host.waiting[job.id] = "pending", work
