"""The steps by which the fold changes a job's intent, and where the job may be."""

from collections.abc import Iterable, Sequence

from rackward.events.jobs import shared_gpus
from rackward.events.settings import Policy
from rackward.state.borrowing import is_protected, lend_up_to, may_borrow
from rackward.state.cluster import Cluster
from rackward.state.records import Intent, Job, Loss, Node, Placed, Pool, Retry

AVOID_FOR = 3600.0


def edit_node(cluster: Cluster, name: str) -> Node:
    """The node's record, which a report may need before the node itself is reported."""
    cluster.changes.nodes.add(name)
    node = cluster.nodes.get(name)
    if node is None:
        node = cluster.nodes[name] = Node(name)
    return node


def edit_job(cluster: Cluster, job: str) -> Job:
    cluster.changes.jobs.add(job)
    return cluster.jobs[job]


def classify(job: Job, policy: Policy) -> None:
    managed = job.spec.managed and job.phase != "submitted"
    if job.spec.gpus or job.gpus:
        job.gpus = shared_gpus(job.spec, policy.gpus_per_node)
        job.share = job.gpus / policy.gpus_per_node or 1.0
    job.protected = managed and not job.no_spares and is_protected(job.slice, policy)
    job.borrower = managed and not job.protected and may_borrow(job.spec, job.terms, lend_up_to(policy))


def avoid(cluster: Cluster, job: Job, names: tuple[str, ...], attempts: int) -> None:
    job.retry = Retry(attempts, names, cluster.time + AVOID_FOR if names else 0.0)


def expire_avoided(cluster: Cluster, job: Job) -> None:
    """Nodes that did not take the job are tried again after a while."""
    if job.retry.avoided and cluster.time >= job.retry.avoid_until:
        job.retry = Retry(job.retry.attempts)


def occupy(cluster: Cluster, job: Job, names: Iterable[str | None]) -> None:
    occupied, nodes, seq, touched = job.occupied, cluster.nodes, cluster.ledger.seq, cluster.changes.nodes
    for name in names:
        if name and name not in occupied:
            occupied[name] = None
            touched.add(name)
            node = nodes.get(name) or edit_node(cluster, name)
            node.occupants[job.id], node.test_asked = seq, ""


def occupy_only(cluster: Cluster, job: Job, names: Sequence[str | None]) -> None:
    if names and job.terms.standbys:
        names = [*names, *job.terms.standbys]
    names = names or job.kept
    occupied, nodes, job_id = job.occupied, cluster.nodes, job.id
    if left := occupied.keys() - names:
        cluster.changes.nodes |= left
        for name in left:
            del occupied[name], nodes[name].occupants[job_id]
    if len(occupied) < len(names):
        occupy(cluster, job, names)


def raise_generation(cluster: Cluster, job: Job) -> None:
    """The backend has something new to do. Until it says that it has, the job may be on old or new nodes."""
    if not job.spec.takes_intents or not cluster.pool_of(job).writes:
        return
    job.intent = Intent(job.intent.generation + 1, cluster.time, job.observed.revision, job.intent.restarted)
    job.run.short_since = None
    if job.exit is not None and job.exit.outcome == "requeued":
        job.exit = None
    placed = job.state
    if type(placed) is Placed and placed.stop is None:
        occupy(cluster, job, placed.nodes)


def assign(cluster: Cluster, job: Job, first: int, names: Sequence[str]) -> None:
    """Gives the ranks from `first` on these nodes."""
    placed = job.placement
    old = placed.nodes[first : first + len(names)]
    placed.nodes[first : first + len(names)] = names
    # Within one plan, another slice of the job may have been given an old node already.
    if any(old):
        _unassign(cluster, job, set(old).difference(placed.nodes))
    nodes = cluster.nodes
    cluster.changes.nodes.update(names)
    for name in names:
        node = nodes.get(name) or edit_node(cluster, name)
        if not (job.gpus and node.job and cluster.jobs[node.job].gpus):
            node.job, node.sharers = job.id, ()
        elif job.id not in node.jobs:
            node.sharers += (job.id,)
    if placed.lost:
        _touch_racks_of_losses(cluster, placed)
        for rank in range(first, first + len(names)):
            placed.lost.pop(rank, None)
    _end_degradation(job)


def rearrange(cluster: Cluster, job: Job, names: Sequence[str | None]) -> None:
    """Gives the job these nodes and no others. A rank with none stays lost, and a hold has done its work."""
    placed, old = job.placement, set(job.nodes)
    _touch_racks_of_losses(cluster, placed)
    _unassign(cluster, job, old.difference(names))
    placed.nodes, placed.unconfirmed = list(names), []
    placed.lost = {r: loss for r, loss in placed.lost.items() if r < len(names) and names[r] is None}
    for name in names:
        if name and name not in old:
            edit_node(cluster, name).job = job.id
    _end_degradation(job)
    _drop_hold(cluster, job)


def _end_degradation(job: Job) -> None:
    placed = job.placement
    placed.degraded_ranks = tuple(rank for rank in placed.degraded_ranks if rank in placed.lost)
    if not placed.lost:
        placed.degraded_at, job.why = None, None


def _drop_hold(cluster: Cluster, job: Job) -> None:
    pool = cluster.pool_of(job)
    if pool.hold is not None and pool.hold.job == job.id:
        cluster.changes.racks.update(pool.hold.all_racks)
        pool.hold = None


def _touch_racks_of_losses(cluster: Cluster, placed: Placed) -> None:
    """Whether a rack's job spans racks depends on the ranks that it has lost there."""
    cluster.changes.racks.update(loss.rack for loss in placed.lost.values())


def _unassign(cluster: Cluster, job: Job, names: Iterable[str | None]) -> None:
    nodes, touched = cluster.nodes, cluster.changes.nodes
    for name in names:
        if name and ((node := nodes[name]).job == job.id or job.id in node.sharers):
            touched.add(name)
            if node.sharers:
                rest = tuple(other for other in node.jobs if other != job.id)
                node.job, node.sharers = rest[0], rest[1:]
            else:
                node.job = ""


def vacate(cluster: Cluster, job: Job) -> None:
    """The job is about to leave its phase, and gives up its nodes, its hold and its part in any plan."""
    plans, placed = job.plans, job.state
    if type(placed) is Placed:
        _unassign(cluster, job, placed.nodes)
        _touch_racks_of_losses(cluster, placed)
        if placed.stop:
            plans = [*{*plans, *placed.stop.plans}]
    for plan in plans:
        cluster.plans[plan].dropped.append(job.id)
    job.advised = []
    _drop_hold(cluster, job)
    if job.id in (pool := cluster.pool_of(job)).opened:
        open_nodes(cluster, pool, job.id, ())
    elif type(placed) is Placed:
        job.given_spares = False


def open_nodes(cluster: Cluster, pool: Pool, job: str, names: tuple[str, ...]) -> None:
    """From now on these nodes, and no others, are kept for the host to start the job on."""
    cluster.changes.nodes.update(pool.opened.pop(job, ()), names)
    cluster.changes.pools.add(pool.name)
    if names:
        pool.opened[job] = names


def lose(cluster: Cluster, node: Node, ref: str) -> None:
    """Every job that is meant to be on `node` has lost that rank."""
    for job in node.jobs:
        lose_rank(cluster, edit_job(cluster, job), node, ref)


def lose_rank(cluster: Cluster, job: Job, node: Node, ref: str) -> None:
    expire_avoided(cluster, job)
    rank = job.nodes.index(node.name)
    job.nodes[rank] = None
    job.lost[rank] = Loss(node.name, node.rack, cluster.time, ref)
    job.placement.taken_off = (*job.placement.taken_off[-3:], node.name)
    if rank in job.placement.unconfirmed:
        job.placement.unconfirmed.remove(rank)
    _unassign(cluster, job, [node.name])
    if job.exit is not None:
        node.taken_from = job.id
        cluster.changes.nodes.update(filter(None, job.nodes))
