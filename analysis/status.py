"""The document that `status --json` prints.

It depends on the ledger alone, never on a clock or on the order of an index, so a replay and a restored
snapshot give the same bytes.
"""

from collections.abc import Callable, Collection

from msgspec import Struct

from rackward.analysis.advice import Advice, advice_of
from rackward.analysis.drift import Drift, drift_of
from rackward.analysis.explain.deadlines import deadline_of
from rackward.analysis.explain.growth import why_small
from rackward.analysis.explain.wait_reasons import Waiting
from rackward.analysis.measures.quality import Quality, quality_of
from rackward.analysis.text import time_if_any
from rackward.analysis.trust import quarantined_until, what_keeps_out, why_test_is_broken
from rackward.analysis.windows import WindowStatus, window_of
from rackward.events.decisions import Purpose
from rackward.events.jobs import Kind, Outcome, job_name
from rackward.events.roles import Roles, count_slices
from rackward.events.settings import Mode
from rackward.events.times import format_time
from rackward.events.validation import Occasion
from rackward.state.cluster import Cluster
from rackward.state.fences import fences_in, kept_spares
from rackward.state.records import Health, Job, Node, Plan, Pool, Rack, Skipped
from rackward.state.sharing import tenants
from rackward.state.views import JobState, health_of, held_nodes, host_name, is_spare, job_state, nodes_of

_ALWAYS_COUNTED = (
    *("submitted", "finished", "failed", "cancelled", "rejected"),
    *("swaps", "reclaims", "slice_moves", "defrag_moves", "shrinks", "growths", "skipped"),
)


class RemedyStatus(Struct):
    ordered_at: str
    running: bool


class NodeStatus(Struct, frozen=True):
    rack: str
    health: Health
    job: str | None
    shared_by: dict[str, int]  # the GPUs of each job that has only part of it
    spare: bool  # a repair could take it, though other jobs may too unless it is `kept`
    kept: bool
    lent: bool
    fenced: bool  # a spare that the host must keep for borrowers
    held_for: str | None  # by the pool's hold, or by a plan
    reason: str  # why it is out of service
    flagged: str  # the rack of its NVLink clique, where that is not its own
    remedy: RemedyStatus | None
    unusable: str  # why it gets no work although it is healthy
    quarantined_until: str | None


class JobStatus(Struct):
    state: JobState
    slice: int
    nodes: list[str | None]
    reason: str
    id: str
    kind: Kind
    pool: str
    priority: int
    outcome: Outcome | None
    size: int  # at present
    full_size: int
    least_size: int
    growth: str  # what it waits for, if it has shrunk
    gpus: int | None  # if it has only part of a node
    roles: Roles  # in rank order, if it names any. `slice` is then the largest.
    slice_sizes: list[int]  # each size that its slices have, the largest first
    restart_safe: bool
    submitted_at: str
    deadline: str | None  # when Rackward stops waiting for it; `reason` says what it does then
    avoided: list[str]  # nodes on which it hung or did not start, and that it is kept off
    external: bool  # `launch` started it on nodes that its user named, and no scheduler knows of it
    step: int | None  # the last that the log has
    saved_step: int | None
    unseen: str  # why its progress cannot be seen


class RackStatus(Struct):
    pool: str
    switch: str
    size: int
    healthy: int
    free: int
    spares: int
    fenced: int
    incident: bool
    refusal: str  # why the backend will not take its fence
    window: WindowStatus | None
    test_stuck: str  # why its nodes stay out after their test together, though none is to blame


class HoldStatus(Struct):
    job: str
    racks: dict[str, int]


class PoolStatus(Struct):
    mode: Mode
    paused: bool
    why_paused: str
    release: str
    breaker: bool
    hold: HoldStatus | None
    last_fact_at: str | None
    quality: Quality
    reserve: list[str]
    test_broken: str  # why nodes return without their own test, or else without that of their rack


class ValidationStatus(Struct):
    id: str
    nodes: tuple[str, ...]
    occasion: Occasion
    ordered_at: str


class PlanStatus(Struct):
    id: str
    purpose: Purpose
    job: str
    stops: list[str]
    requeues: list[str]
    started_at: str
    reason: str


class BackendStatus(Struct):
    name: str
    lost: bool
    why: str
    called: str  # by its users


class Status(Struct):
    seq: int
    at: str | None
    nodes: dict[str, NodeStatus]
    jobs: dict[str, JobStatus]
    queue: list[str]
    racks: dict[str, RackStatus]
    pools: dict[str, PoolStatus]
    plans: list[PlanStatus]
    tests: list[ValidationStatus]
    drift: list[Drift]
    advice: Advice
    backend: BackendStatus | None
    last_fact_at: str | None
    totals: dict[str, int]
    skipped: list[Skipped]


def status_of(cluster: Cluster) -> Status:
    fences = (fence for fence in fences_in(cluster, cluster.pools) if not cluster.racks[fence.rack].refusal)
    fenced = {node for fence in fences for node in fence.spares}
    ledger, waiting, jobs = cluster.ledger, Waiting(cluster), jobs_by_name(cluster)
    keys = {job.id: name for name, job in jobs.items()}
    racks = [cluster.racks[name] for name in sorted(cluster.racks)]

    def key(job: str) -> str | None:
        return keys.get(job) or job_name(job) or None

    nodes = {name: node for rack in racks for name, node in nodes_in(cluster, rack, key, fenced).items()}
    queued = sorted(
        (job for job in jobs.values() if job_state(job) == "queued"), key=lambda job: job.place_in_queue
    )
    last_fact_at = time_if_any(ledger.last_fact_at)
    source = ledger.source
    return Status(
        seq=ledger.seq,
        at=format_time(ledger.time) if ledger.seq else None,
        nodes=nodes,
        jobs={name: _job(cluster, job, waiting) for name, job in jobs.items()},
        queue=[keys[job.id] for job in queued],
        racks={rack.name: _rack(cluster, rack, nodes) for rack in racks},
        pools={name: _pool(cluster, cluster.pools[name], last_fact_at) for name in sorted(cluster.pools)},
        plans=[_plan(plan) for plan in cluster.plans.values()],
        tests=[
            ValidationStatus(test.id, test.nodes, test.occasion, format_time(test.at))
            for test in ledger.tests.values()
        ],
        drift=drift_of(cluster),
        advice=advice_of(cluster),
        backend=BackendStatus(source.name, source.lost, source.why, host_name(cluster)) if source else None,
        last_fact_at=last_fact_at,
        totals=dict.fromkeys(_ALWAYS_COUNTED, 0) | dict(sorted(ledger.totals.items())),
        skipped=list(ledger.skipped),
    )


def jobs_by_name(cluster: Cluster) -> dict[str, Job]:
    """For each name the live job, or else the last to end, in order of arrival.

    A host may run two jobs of one name. The earlier is then listed under its id, so that none is hidden.
    """
    chosen = {job.name: job for job in map(cluster.jobs.__getitem__, cluster.ledger.ended)}
    live = [job for job in cluster.jobs.values() if job.phase != "ended"]
    for job in sorted(live, key=lambda job: (job.phase != "submitted", job.order)):
        earlier = chosen.get(job.name)
        if earlier is not None and earlier.phase in ("queued", "placed"):
            chosen[earlier.id] = earlier
        chosen[job.name] = job
    return dict(sorted(chosen.items(), key=lambda item: item[1].order))


def nodes_in(
    cluster: Cluster, rack: Rack, key: Callable[[str], str | None], fenced: Collection[str]
) -> dict[str, NodeStatus]:
    """`key` gives what to call the job of an id, and None for no id."""
    pool = cluster.pools[rack.pool]
    held = dict.fromkeys(held_nodes(cluster, pool, rack.name), pool.hold.job) if pool.hold else {}
    kept = kept_spares(cluster, rack.name)

    def status(node: Node) -> NodeStatus:
        health, user, spare = health_of(cluster, node), _user(cluster, node), is_spare(cluster, node)
        standby = user in cluster.jobs and node.name in cluster.jobs[user].terms.standbys
        return NodeStatus(
            rack=rack.name,
            health=health,
            job=key(user),
            shared_by={key(job.id) or "": job.gpus for job in _sharers(cluster, node)},
            spare=spare,
            kept=node.name in kept or (standby and health == "healthy"),
            lent=spare and bool(user) and not standby and cluster.jobs[user].borrower,
            fenced=node.name in fenced,
            held_for=key(node.planned_for or held.get(node.name, "")),
            reason=_why_out(cluster, node, health, rack),
            flagged=node.flagged,
            remedy=RemedyStatus(format_time(node.remedy.at), bool(node.remedy.runner))
            if node.remedy
            else None,
            unusable=_unusable(cluster, node) if health == "healthy" else "",
            quarantined_until=time_if_any(quarantined_until(cluster, node)),
        )

    statuses = {}
    # By job. Most of a large fleet's nodes have the same status as their neighbours.
    shared: dict[str, NodeStatus] = {}
    for name in rack.nodes:
        node = cluster.nodes[name]
        user = node.tenant
        marked = node.signals or node.reason or node.flagged or node.remedy or node.planned_for
        job = cluster.jobs.get(user)
        picked = name in fenced or name in kept or name in held
        picked = picked or bool(job and (job.terms.standbys or job.spec.gpus))
        if marked or picked or node.health != "healthy" or not node.listed_rack:
            statuses[name] = status(node)
        else:
            statuses[name] = shared.get(user) or shared.setdefault(user, status(node))
    return statuses


def _why_out(cluster: Cluster, node: Node, health: Health, rack: Rack) -> str:
    if health == node.health:
        then = "it returns after a clean check" if node.awaits_check else what_keeps_out(cluster, node)
        return node.reason + (then and f"; {then}")
    if rack.in_maintenance:
        return f"{rack.name} is in maintenance, until `rackward rack resume`"
    return f"{host_name(cluster)} does not answer"


def _unusable(cluster: Cluster, node: Node) -> str:
    if node.flagged:
        return f"its NVLink clique is that of {node.flagged}, not of {node.rack}"
    if not node.listed_rack:
        return f"{host_name(cluster)} does not list it"
    if node.signals and all(signal.link for signal in node.signals.values()):
        return "its links are not up yet, within boot_grace of its boot"
    return "its remedy has yet to end" if node.remedy else ""


def _user(cluster: Cluster, node: Node) -> str:
    """A job has lost its rank on a failed node, though the backend may not have said so yet."""
    if node.health == "failed" and not node.job:
        return next((job for job in node.occupants if node.name in nodes_of(cluster.jobs[job])), "")
    return node.tenant


def _sharers(cluster: Cluster, node: Node) -> list[Job]:
    """As in `_user`, a job that has lost its rank on a failed node is no longer on it."""
    jobs = [job for job in tenants(cluster, node) if job.gpus] if node.tenant else []
    return [job for job in jobs if node.health != "failed" or node.name in nodes_of(job)]


def _job(cluster: Cluster, job: Job, waiting: Waiting) -> JobStatus:
    spec, admitted, deadline = job.spec, bool(job.pool), deadline_of(cluster, job)
    return JobStatus(
        state=job_state(job),
        slice=job.slice if admitted else spec.slice or job.slice,
        nodes=nodes_of(job),
        reason=waiting.reason(job),
        id=job.id,
        kind=spec.kind,
        external=spec.external,
        pool=job.pool or spec.pool,
        priority=spec.priority,
        outcome=job.outcome,
        size=spec.nodes,
        full_size=spec.asked,
        least_size=job.least,
        growth=why_small(cluster, job, cluster.time),
        gpus=job.gpus or None,
        roles=job.roles if admitted and spec.roles else (),
        slice_sizes=[size for size, _ in count_slices(job.roles)] if admitted else [],
        restart_safe=spec.restart_safe,
        submitted_at=format_time(job.submitted_at),
        deadline=None if deadline is None else format_time(deadline.at),
        avoided=list(job.retry.avoided),
        step=job.training.step,
        saved_step=job.training.saved_step,
        unseen=job.training.unseen,
    )


def _rack(cluster: Cluster, rack: Rack, nodes: dict[str, NodeStatus]) -> RackStatus:
    own, room = [nodes[name] for name in rack.nodes], cluster.rooms[rack.pool].by_rack[rack.name]
    return RackStatus(
        pool=rack.pool,
        switch=rack.switch,
        size=len(own),
        healthy=sum(node.health == "healthy" for node in own),
        free=0 if cluster.ledger.silent else len(room.free or room.kept),
        spares=sum(node.spare for node in own),
        fenced=sum(node.fenced for node in own),
        incident=bool(rack.incident),
        refusal=rack.refusal,
        window=window_of(cluster, rack),
        test_stuck=rack.test.stuck if rack.test else "",
    )


def _pool(cluster: Cluster, pool: Pool, last_fact_at: str | None) -> PoolStatus:
    hold = HoldStatus(job_name(pool.hold.job), dict(pool.hold.racks)) if pool.hold else None
    quality = quality_of(cluster, pool)
    state = pool.mode, pool.paused, pool.why_paused, pool.release, bool(pool.breaker)
    broken = why_test_is_broken(pool)
    return PoolStatus(*state, hold, last_fact_at, quality, list(pool.reserve), broken)


def _plan(plan: Plan) -> PlanStatus:
    started = plan.started
    return PlanStatus(
        id=started.plan,
        purpose=started.purpose,
        job=job_name(started.job),
        stops=[job_name(job) for job in started.stops],
        requeues=[job_name(job) for job in started.requeues],
        started_at=format_time(plan.at),
        reason=started.reason.text,
    )
