"""A job with a least size goes on without the slices that cannot be repaired now."""

from collections.abc import Sequence

from rackward.events import decisions as d
from rackward.events.reasons import because
from rackward.placement.plans import nodes_after
from rackward.placement.repair.round import Repair
from rackward.state.cluster import Cluster
from rackward.state.views import keeps_survivors


def goes_without(cluster: Cluster, repairs: Sequence[Repair]) -> list[Repair]:
    """Of one job's repairs, those whose slices it drops. A plan names ranks, so it must end first."""
    job, stuck = repairs[0].job, [repair for repair in repairs if repair.step == "degrade"]
    if not job.resizable or job.plans or any(repair.step == "reclaim" for repair in repairs):
        return []
    too_few = job.spec.nodes - len(stuck) * job.slice < job.least
    return [] if too_few or keeps_survivors(cluster, job) else stuck


def shrink(repairs: Sequence[Repair], dropped: Sequence[Repair]) -> d.JobResized:
    """It follows the job's other repairs."""
    job, last = repairs[0].job, dropped[-1]
    moves = (move for repair in repairs for move in (*repair.swaps, *repair.moves))
    left = nodes_after(job, moves, {job.start_of(repair.ranks[0]) for repair in dropped})
    why, cause = because("goes_without", why=last.reason.text, least=job.least), job.lost[last.ranks[-1]].ref
    return d.JobResized(job.id, len(job.nodes), left, cause=cause, reason=why, alternatives=last.alternatives)
