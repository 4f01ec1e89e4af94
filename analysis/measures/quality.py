"""How well each pool's jobs sit in its racks, whoever placed them."""

from collections.abc import Iterator

from msgspec import Struct

from rackward.analysis.drift import Split, splits_seen
from rackward.analysis.explain.blockers import Blocking
from rackward.analysis.text import counted, host_list, jobs_listed
from rackward.placement.room import pressing
from rackward.state.cluster import Cluster
from rackward.state.index.queue import need_of
from rackward.state.records import Pool
from rackward.state.views import is_spare

_RACKS_WIDTH = 36


class Quality(Struct):
    split_slices: list[Split]
    racks_without_spare: list[str]  # of those with a protected slice
    blocked_by_fragmentation: list[str]  # in queue order


def quality_of(cluster: Cluster, pool: Pool) -> Quality:
    running = cluster.in_order(
        job.id for job in cluster.jobs.values() if job.observed.nodes and job.pool == pool.name
    )
    splits = [split for job in running for split in splits_seen(cluster, job)]
    if cluster.ledger.silent:  # nobody knows which nodes are healthy
        return Quality(splits, [], [])
    return Quality(splits, _without_spare(cluster, pool), _fragmented(cluster, pool))


def warnings_of(quality: Quality) -> Iterator[str]:
    if splits := quality.split_slices:
        jobs = list(dict.fromkeys(split.job for split in splits))
        yield f"{counted(len(splits), 'slice')} split over racks: {jobs_listed(jobs)}"
    if racks := quality.racks_without_spare:
        which = host_list(racks, _RACKS_WIDTH)
        yield f"{counted(len(racks), 'rack')} with a protected slice and no spare: {which}"
    if blocked := quality.blocked_by_fragmentation:
        yield f"{counted(len(blocked), 'job')} blocked only by fragmentation: {jobs_listed(blocked)}"


def _without_spare(cluster: Cluster, pool: Pool) -> list[str]:
    return [
        rack
        for rack, room in sorted(cluster.rooms[pool.name].by_rack.items())
        if room.protected
        and not room.free
        and not any(is_spare(cluster, cluster.nodes[name]) for name in cluster.racks[rack].nodes)
    ]


def _fragmented(cluster: Cluster, pool: Pool) -> list[str]:
    waiting = [cluster.jobs[job] for job, name in cluster.queued_in.items() if name == pool.name]
    if not waiting:
        return []
    waiting.sort(key=lambda job: job.place_in_queue)
    blocking = Blocking(cluster, pool)
    needs = [pressing(need_of(job), job, pool.policy, cluster.time) for job in waiting]
    blocked = {need for need in set(needs) if blocking.only_fragmented(need)}
    return [job.name for job, need in zip(waiting, needs, strict=True) if need in blocked]
