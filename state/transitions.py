"""The life of a job, of a node and of a pool's release, each as one table. The fold follows these."""

from typing import Literal

from rackward.events import decisions as d
from rackward.state.records import Health, Phase, Pool, Release

# Only decisions change a job's phase. To enter one, even the same again, the job gives up its nodes, its
# hold and its part in any plan, and gets a new record of that phase. With "stays" it keeps them all.
JOB_LIFE: dict[Phase, dict[type[d.JobDecision] | Literal["opted out"], Phase | Literal["stays"]]] = {
    "submitted": {
        d.JobAdmitted: "queued",
        d.JobRejected: "ended",
        d.JobEnded: "ended",
    },
    "queued": {
        d.JobPlaced: "placed",
        d.JobAdopted: "placed",  # on the nodes that the host chose
        d.JobAdmitted: "queued",  # under new rules, or to another pool
        d.JobRequeued: "queued",  # its wait after a withdrawal is over, or the host has requeued it
        d.JobRejected: "ended",  # it can no longer fit
        d.JobEnded: "ended",
    },
    "placed": {
        d.RankLost: "stays",
        d.NodeSwapped: "stays",
        d.SliceMoved: "stays",
        d.JobResized: "stays",
        d.JobDegraded: "stays",
        d.JobRestarted: "stays",
        d.JobHung: "stays",
        d.StopOrdered: "stays",
        d.JobAdmitted: "stays",  # under new rules
        "opted out": "queued",  # admitted again, as a foreign job
        d.JobAdopted: "placed",  # the host has moved it
        d.JobRequeued: "queued",
        d.PlacementWithdrawn: "queued",
        d.JobEnded: "ended",
    },
    "ended": {},
}

# Any verdict may follow any other. A node that becomes "failed" costs its job that rank.
NODE_HEALTH: dict[type[d.Verdict], Health] = {
    d.NodeReturned: "healthy",
    d.NodeProved: "healthy",
    d.ProvingStarted: "proving",
    d.NodeQuarantined: "draining",
    d.NodeSuspected: "suspect",
    d.NodeSilenced: "unknown",
    d.NodeDrained: "draining",
    d.NodeFailed: "failed",
}

ReleaseTrigger = Literal[
    "release",  # an operator asks for one. Asked again, it is made again.
    "stop writing",  # the pool goes to observe mode, or takes over racks of a released pool
    "released",  # the backend has undone all that was set. Unasked, it tells of a release made without NATS.
    "resume",  # the pool is to act again
    "resumed",  # the backend has removed the release's marker
]

POOL_RELEASE: dict[Release, dict[ReleaseTrigger, Release]] = {
    "": {"release": "asked", "stop writing": "asked", "released": "done"},
    "asked": {"release": "asked", "released": "done"},
    "done": {"release": "asked", "released": "done", "resume": "lifting"},
    "lifting": {"release": "asked", "resumed": ""},
}


def next_phase(phase: Phase, event: d.JobDecision) -> Phase | Literal["stays"] | None:
    """None if the table has no such step. The fold then leaves the job as it is, and a check reports it."""
    if phase == "placed" and isinstance(event, d.JobAdmitted) and event.kind == "foreign":
        return JOB_LIFE[phase]["opted out"]
    return JOB_LIFE[phase].get(type(event))


def step_release(pool: Pool, trigger: ReleaseTrigger) -> bool:
    """Takes that step if the table has it, and says whether it has."""
    steps = POOL_RELEASE[pool.release]
    pool.release = steps.get(trigger, pool.release)
    return trigger in steps
