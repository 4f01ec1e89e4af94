"""The state as a backend is told it: an intent for each job, and a fence for each rack."""

from typing import Literal

from rackward.adapters.protocol import JobIntent, RackFence
from rackward.state.cluster import Cluster
from rackward.state.records import Job
from rackward.state.views import held_nodes


def intent_of(cluster: Cluster, job: Job) -> JobIntent:
    want: Literal["run", "stop", "queue", "end"] = "run"
    reason = job.reason
    if job.phase != "placed":
        want = "end" if job.phase == "ended" else "queue"
    elif job.stop is not None:
        want, reason = "stop", cluster.plans[job.stop.plans[0]].started.reason.text
    return JobIntent(
        job=job.id,
        pool=cluster.pool_of(job).name,
        generation=job.generation,
        want=want,
        spec=job.spec,
        slice=job.slice,
        nodes=tuple(job.nodes),
        due=job.stop.due if job.stop else 0.0,
        force=job.stop is not None and job.stop.force,
        restarted=job.restarted,
        basis=job.basis,
        reason=reason,
    )


def fence_of(cluster: Cluster, name: str) -> RackFence:
    rack = cluster.racks[name]
    pool = cluster.pools[rack.pool]
    room = cluster.rooms[pool.name].by_rack[name]
    held = dict.fromkeys(held_nodes(cluster, pool, name), pool.hold.job) if pool.hold else {}
    headroom, protected = room.headroom, bool(room.protected)
    if pool.hold is not None and held:
        waiting = cluster.jobs[pool.hold.job]
        headroom -= 0 if waiting.borrower else len(held)
        protected |= waiting.protected
    barred, lent = {}, []
    for node in (cluster.nodes[node] for node in rack.nodes):
        job = cluster.jobs.get(node.job)
        if node.health in ("failed", "draining", "suspect") or (rack.incident and not node.job):
            barred[node.name] = node.reason or f"{name} has an incident"
        elif node.promised:
            held[node.name] = node.promised
        elif job is not None and not (job.settled and job.seen and not job.lost and job.stop is None):
            held[node.name] = job.id  # its job is between runs, or about to be
        elif job is not None and job.borrower:
            lent.append(node.name)
    # Lent nodes first, so that the fence does not move when a borrower ends.
    lendable = [*lent, *(node for node in reversed(room.free) if node not in held)]
    spares = lendable[: max(len(lendable) - max(headroom, 0), 0)] if protected else []
    return RackFence(
        rack=name,
        pool=pool.name,
        spares=tuple(sorted(spares)),
        lend_up_to=pool.policy.spares if pool.policy.lend_spares else 0,
        held=held,
        barred=barred,
        lapse_after=pool.policy.fail_open_after,
    )
