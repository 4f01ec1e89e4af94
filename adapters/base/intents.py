"""The state of a job, as a backend is told it."""

from typing import Literal

from rackward.adapters.base.protocol import JobIntent
from rackward.state.cluster import Cluster
from rackward.state.doubt import kept_ranks
from rackward.state.hangs import stopped_for_hang
from rackward.state.records import Job


def intent_of(cluster: Cluster, job: Job) -> JobIntent:
    want: Literal["run", "stop", "queue", "end"] = "run"
    reason = job.reason
    if job.phase != "placed":
        want = "end" if job.phase == "ended" else "queue"
    elif hang := stopped_for_hang(job):
        want, reason = "stop", f"stopped for a hang: {hang.event.reason.text}"
    elif job.stop is not None:
        want, reason = "stop", f"stopped: {cluster.plans[job.stop.plans[0]].started.reason.text}"
    elif failed := [name for name in job.occupied if cluster.nodes[name].health == "failed"]:
        which = ", ".join(failed[:4])
        reason = f"{which} failed" if job.lost else f"restarted because {which} failed"
    elif job.intent.restarted == job.intent.generation:
        reason = "restarted, since it crashed with a fault on one of its nodes"
    nodes = [*job.nodes, *job.kept]
    for rank, name in kept_ranks(cluster, job).items():
        nodes[rank] = name
    return JobIntent(
        job=job.id,
        pool=cluster.pool_of(job).name,
        generation=job.intent.generation,
        want=want,
        spec=job.spec,
        roles=job.roles,
        nodes=tuple(nodes),
        due=job.stop.due if job.stop else 0.0,
        force=job.stop is not None and job.stop.force,
        restarted=job.intent.restarted,
        basis=job.intent.basis,
        reason=reason,
    )
