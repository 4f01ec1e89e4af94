"""What a submitted job becomes under the rules and workload classes, or why it can never run."""

from collections.abc import Iterator
from itertools import repeat

from msgspec.structs import replace

from rackward.controllers.scheduler.cuts import cut_by_size, ever_smaller_cuts, largest_divisor
from rackward.events.decisions import JobAdmitted, JobRejected
from rackward.events.jobs import JobSpec, Kin
from rackward.events.reasons import Reason, because
from rackward.events.roles import Role, Roles, one_role, slice_sum
from rackward.events.settings import CLASS_SETS, DEFAULT_POOL, NAMED_CLASSES, Policy, Settings
from rackward.placement.fit import room_when_empty
from rackward.state.borrowing import largest_slice
from rackward.state.cluster import Cluster
from rackward.state.fold.intent import classify
from rackward.state.index.queue import need_of
from rackward.state.records import Job, Pool, Queued
from rackward.state.sharing import keeps_gpus_apart
from rackward.state.views import host_name

_BY_SIZE = ("slice_by_size", "fewest_racks")


def under_rules(settings: Settings, spec: JobSpec) -> JobSpec:
    if (rule := settings.rule_for(spec)) is None:
        return spec
    return replace(
        spec,
        kind=spec.kind if spec.managed else "hosted",
        priority=spec.priority if rule.priority is None else rule.priority,
        restart_safe=spec.restart_safe if rule.restart_safe is None else rule.restart_safe,
    )


def admit(cluster: Cluster, job: Job) -> tuple[JobAdmitted | JobRejected, Job]:
    """The answer to a submission, and the job as it then is. The host's jobs are never rejected."""
    spec = under_rules(cluster.settings, job.spec)
    if spec.pool and spec.pool not in cluster.pools and spec.placed_by_rackward:
        why = because("unknown_pool", pool=spec.pool, pools=", ".join(cluster.pools))
        if "," in spec.pool:
            why = because("several_pools", pool=spec.pool)
        return JobRejected(job.id, cause=job.ref, reason=why), job
    tried = [_try(cluster, pool, job, spec) for pool in _pools(cluster, spec)]
    valid = [outcome for outcome in tried if outcome[2] is None] or tried
    valid.sort(key=lambda outcome: outcome[1].code.startswith("cut_to_fit"))
    with_room = (outcome for outcome in valid if len(valid) == 1 or _has_room(cluster, outcome[0]))
    admitted, reason, fault = next(with_room, valid[0])
    if admitted.gpus and not keeps_gpus_apart(cluster):
        fault = because("no_gpu_sharing", host=host_name(cluster))
    if fault is not None and spec.placed_by_rackward:
        return JobRejected(job.id, cause=job.ref, reason=fault), job
    event = JobAdmitted(
        job.id,
        admitted.pool,
        spec.kind,
        admitted.slice,
        spec.priority,
        spec.restart_safe,
        admitted.roles if spec.roles or len(admitted.roles) > 1 else (),
        admitted.no_spares,
        cause=job.ref,
        reason=reason,
    )
    return event, admitted


def admit_again(cluster: Cluster, job: Job) -> JobAdmitted | None:
    """A host's job under rules that came after it, if they change it and nothing is under way for it."""
    if job.spec.placed_by_rackward or job.admitted_under in ("", cluster.ledger.policy_ref):
        return None
    under_way = not job.settled or job.stop or job.plans or job.placement.degraded_at is not None
    if job.phase == "ended" or under_way:
        return None
    spec = replace((job.as_submitted or job.spec).resized(job.spec.nodes), pool=job.pool)
    event, admitted = admit(cluster, replace(job, spec=spec, ref=cluster.ledger.policy_ref))
    assert isinstance(event, JobAdmitted)
    now = (job.spec.kind, job.roles, job.spec.priority, job.spec.restart_safe)
    return None if (event.kind, admitted.roles, event.priority, event.restart_safe) == now else event


def _pools(cluster: Cluster, spec: JobSpec) -> list[Pool]:
    """The pools to try: the one named, or else those with racks, the default first."""
    if spec.pool in cluster.pools:
        return [cluster.pools[spec.pool]]
    pools = [pool for pool in cluster.pools.values() if cluster.size[pool.name]]
    if spec.placed_by_rackward:
        pools.sort(key=lambda pool: pool.mode != "enforce")  # nothing is placed where Rackward only observes
    return pools or [cluster.pools[DEFAULT_POOL]]


def _try(cluster: Cluster, pool: Pool, job: Job, spec: JobSpec) -> tuple[Job, Reason, Reason | None]:
    policy = pool.policy
    asked, reason = choose_slices(cluster.settings, policy, spec)
    kins = (role.kin for role in job.terms.roles) if job.terms.roles else repeat(job.terms.kin)
    each = zip(asked, _alone(spec), kins, strict=False)
    faults = (_bad_slice(policy, role, kin) for role, own, kin in each if own.slice)
    fault = reason if reason.code == "unknown_class" else next(filter(None, faults), None)
    roles = tuple(replace(role, slice=largest_divisor(role.nodes, role.slice)) for role in asked)
    queued = replace(
        job, spec=spec, state=Queued(front=job.at_front), pool=pool.name, queued_at=job.submitted_at
    )
    admitted = _cut_as(queued, roles, policy)
    if admitted.no_spares and spec.managed:
        reason = because("no_spares", slice=admitted.slice, rack_size=policy.rack_size)
    fault = fault or _never_fits(cluster, admitted)
    if fault and _may_recut(cluster, pool, spec):
        return _cut_to_fit(cluster, pool, admitted) or (admitted, reason, fault)
    return admitted, reason, fault


def _cut_as(job: Job, roles: Roles, policy: Policy, no_spares: bool = False) -> Job:
    too_large = max(role.slice for role in roles) > largest_slice(policy)
    job = replace(job, roles=roles, no_spares=no_spares or too_large)
    classify(job, policy)
    return job


def _may_recut(cluster: Cluster, pool: Pool, spec: JobSpec) -> bool:
    """Whether nothing but its size gave the job its slices, and the pool has that many nodes."""
    if spec.roles or spec.min_nodes or not spec.placed_by_rackward or spec.nodes > cluster.size[pool.name]:
        return False
    return choose_slices(cluster.settings, pool.policy, spec)[1].code in _BY_SIZE


def _cut_to_fit(cluster: Cluster, pool: Pool, job: Job) -> tuple[Job, Reason, None] | None:
    """The host would run a job that its nodes can hold, so it gives up spares and then larger slices."""
    for roles in (job.roles, *ever_smaller_cuts(job.spec.nodes, pool.policy.rack_size)):
        for no_spares in (False, True):
            cut = _cut_as(job, roles, pool.policy, no_spares)
            if _never_fits(cluster, cut) is None:
                code = "cut_to_fit_no_spares" if cut.no_spares else "cut_to_fit"
                return cut, because(code, pool=pool.name), None
    return None


def _alone(spec: JobSpec) -> list[JobSpec]:
    """Each role as a job of its own."""
    own = (replace(spec, nodes=role.nodes, slice=role.slice or spec.slice, roles=()) for role in spec.roles)
    return list(own) or [spec]


def choose_slices(settings: Settings, policy: Policy, spec: JobSpec) -> tuple[Roles, Reason]:
    """The job's roles, each with the slice that it would get as a job of its own. One may be unfit."""
    if not spec.roles:
        # Where the host places a job, nothing says which of its ranks the larger slices would have.
        return _choose_cut(settings, policy, spec, alike=not spec.placed_by_rackward or bool(spec.min_nodes))
    cuts, reasons = zip(
        *(_choose_cut(settings, policy, own, alike=True) for own in _alone(spec)), strict=True
    )
    roles = tuple(
        Role(role.name, role.nodes, cut[0].slice) for role, cut in zip(spec.roles, cuts, strict=True)
    )
    unknown = next((reason for reason in reasons if reason.code == "unknown_class"), None)
    alike = all(reason == reasons[0] for reason in reasons)
    return roles, unknown or (reasons[0] if alike else because("slices_of_roles"))


def _choose_cut(settings: Settings, policy: Policy, spec: JobSpec, alike: bool) -> tuple[Roles, Reason]:
    def up_to(limit: int) -> Roles:
        return one_role(spec.nodes, largest_divisor(spec.nodes, min(limit, policy.max_slice)))

    if spec.slice is not None:
        return one_role(spec.nodes, spec.slice), because("slice_asked")
    classes = (*settings.classes, *CLASS_SETS[policy.class_set], *NAMED_CLASSES)
    if spec.workload_class:
        chosen = next((c for c in classes if c.name.casefold() == spec.workload_class.casefold()), None)
        if chosen is None:
            names = ", ".join(dict.fromkeys(c.name for c in classes))
            return up_to(spec.nodes), because("unknown_class", name=spec.workload_class, classes=names)
    elif (rule := settings.rule_for(spec)) is not None and rule.slice is not None:
        return up_to(rule.slice), because("slice_of_rule")
    else:
        chosen = next((c for c in classes if c.from_nodes and spec.nodes >= c.from_nodes), None)
        if chosen is None:
            cut = cut_by_size(spec.nodes, policy, alike)
            return cut, because("slice_by_size" if cut == up_to(spec.nodes) else "fewest_racks")
    return up_to(chosen.slice), because("slice_of_class", name=chosen.name)


def _bad_slice(policy: Policy, role: Role, kin: Kin | None) -> Reason | None:
    nodes, size = role.nodes, role.slice
    if kin and kin.alone_in:  # the host dictates the slice, so `max_slice` could only keep it from running
        why = because(
            "larger_than_rack", rule=kin.rule, slice=size, rack_size=policy.rack_size, role=role.name
        )
        return why if size > policy.rack_size else None
    instead = largest_divisor(nodes, min(size, policy.max_slice))
    if size > policy.max_slice:
        left = max(policy.rack_size - size, 0)
        cost = "no rack can take it" if size > policy.rack_size else f"fault number {left + 1} there stops it"
        rounded = max(nodes // size, 1) * policy.max_slice
        ask = f"a slice of {instead}"
        if instead != policy.max_slice:
            ask = f"{rounded} nodes in slices of {policy.max_slice}, or for {ask}"
        return because(
            "slice_too_large",
            slice=size,
            max_slice=policy.max_slice,
            left=left,
            rack_size=policy.rack_size,
            cost=cost,
            instead=ask,
            role=role.name,
        )
    if nodes % size:
        return because("not_a_multiple", nodes=nodes, slice=size, instead=instead, role=role.name)
    return None


def answer_misfits(cluster: Cluster) -> Iterator[JobAdmitted | JobRejected]:
    """Moves or rejects the waiting jobs that no longer fit, as after a change of racks or settings."""
    for pool in cluster.pools:
        for need, line in sorted(cluster.queues[pool].lines.items(), key=lambda item: item[1][0]):
            if need.hosted or _has_room(cluster, cluster.jobs[line[0][1]]):
                continue
            for job in (cluster.jobs[name] for _, name in line):
                if moved := _move_to_pool(cluster, job):
                    yield moved
                elif why := _never_fits(cluster, job):
                    yield _recut(cluster, job) or JobRejected(job.id, cause=job.ref, reason=why)


def _recut(cluster: Cluster, job: Job) -> JobAdmitted | None:
    if not _may_recut(cluster, cluster.pool_of(job), job.spec):
        return None
    event, _ = admit(cluster, replace(job, spec=replace(job.spec, pool=job.pool)))
    return event if isinstance(event, JobAdmitted) else None


def _move_to_pool(cluster: Cluster, job: Job) -> JobAdmitted | None:
    """For a waiting job that names no pool, and whose own has no room for it even when empty."""
    if job.spec.pool or not job.settled or len(cluster.pools) == 1:
        return None
    event, admitted = admit(cluster, job)
    if isinstance(event, JobRejected) or event.pool == job.pool or not _has_room(cluster, admitted):
        return None
    if not cluster.pools[event.pool].acts:
        return None
    return replace(event, reason=because("other_pool", pool=event.pool))


def _has_room(cluster: Cluster, job: Job) -> bool:
    """Whether the nodes that its backend allows it would take the job, were they idle and healthy."""
    need = need_of(job.avoiding(()))
    return room_when_empty(cluster, cluster.pool_of(job), need, healthy_only=False) >= need.slices


def _never_fits(cluster: Cluster, job: Job) -> Reason | None:
    """Why the job would not fit its pool even when that is empty and healthy.

    What its backend allows it does not count, since labels, taints and partitions change.
    """
    need = need_of(job).anywhere()
    pool = cluster.pool_of(job)
    room = room_when_empty(cluster, pool, need, healthy_only=False)
    if room >= need.slices or job.terms.awaits_nodes:
        return None
    if not (job.spec.slice or job.spec.roles) and need.nodes > (size := cluster.size[pool.name]):
        return because("too_few_nodes", nodes=need.nodes, pool=job.pool, size=size)
    spread = ", each in its own rack" if need.spread else ""
    words = {"spread": spread, "pool": job.pool}
    if room_when_empty(cluster, pool, replace(need, protected=False), healthy_only=False) >= need.slices:
        words["detail"] = f"each rack of this job must keep {pool.policy.spares} of its nodes spare"
    if need.mixed_roles:
        code = "roles_never_fit" if job.spec.roles else "slices_never_fit"
        return because(code, slices=slice_sum(job.roles), **words)
    return because("never_fits", slices=need.slices, slice=need.slice, room=room, **words)
