"""The guarantees as checks on each decision. They read the records, and use none of the placement code."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from rackward.events import decisions as d
from rackward.events.commit import Entry, Event, type_name
from rackward.events.groups import grouped
from rackward.events.jobs import Terms, job_name, shared_gpus
from rackward.events.progress import hang_reason
from rackward.state.borrowing import lend_up_to, may_borrow
from rackward.state.cluster import Changes, Cluster
from rackward.state.fold.entries import fold
from rackward.state.records import Job, Phase
from rackward.state.transitions import next_phase

Finding = tuple[str, str]
Grant = tuple[Event, str, int, tuple[str, ...]]  # to a job, from this rank on


class Violation(Struct, frozen=True):
    seq: int
    guarantee: str
    detail: str

    def __str__(self) -> str:
        return f"sequence {self.seq} breaks {self.guarantee}: {self.detail}"


def fold_checked(cluster: Cluster, entry: Entry) -> tuple[Changes, list[Violation]]:
    """Folds `entry`, and says which guarantees it breaks. Progress is about the future, and not checked."""
    if not entry.decision:
        return fold(cluster, entry), []
    events = entry.commit.events
    plans = {name: plan.started for name, plan in cluster.plans.items()}
    plans |= {event.plan: event for event in events if isinstance(event, d.PlanStarted)}
    given = [(event, *grant) for event in events if (grant := _grant(event)) and grant[0] in cluster.jobs]
    nodes = [cluster.nodes[name] for *_, names in given for name in names if name in cluster.nodes]
    owners = [(node.name, job) for node in nodes for job in node.jobs]
    found = [finding for _, job, _, names in given for finding in _usable(cluster, entry, job, names)]
    found += _in_order(cluster, events)
    for event, job, first, names in given:
        found += _minimal(cluster.jobs[job], event, first, names)
    for event in events:
        if isinstance(event, d.JobResized) and event.job in cluster.jobs and not event.by_host:
            found += _resize(cluster, entry, event, given)
        elif isinstance(event, d.StopOrdered) and event.job in cluster.jobs:
            found += _stop(cluster, entry, cluster.jobs[event.job], plans.get(event.plan))
        elif isinstance(event, d.JobHung) and event.job in cluster.jobs:
            found += _hang(cluster, entry, cluster.jobs[event.job], event)
    changes = fold(cluster, entry)
    owners += [(name, job) for _, job, _, names in given for name in names]
    found += _exclusive(cluster, owners, entry.commit.seen)
    for event, job, first, names in given:
        # A simulation's naive baseline makes no such promise.
        scattered = isinstance(event, d.JobPlaced) and event.reason.code == "scattered"
        if not scattered and not _stays_split(cluster, cluster.jobs[job], event):
            found += _local(cluster, cluster.jobs[job], first, len(names))
    return changes, [Violation(entry.seq, *finding) for finding in dict.fromkeys(found)]


def _in_order(cluster: Cluster, events: Sequence[Event]) -> Iterator[Finding]:
    """Decisions that `JOB_LIFE` has no step for. The fold passes over them."""
    phases: dict[str, Phase] = {}
    for event in events:
        if isinstance(event, d.JobDecision) and event.job in cluster.jobs:
            phase = phases.get(event.job, cluster.jobs[event.job].phase)
            after = next_phase(phase, event)
            if after is None:
                yield "Life cycle", f"{type_name(event)} comes for {job_name(event.job)}, which is {phase}"
            elif after != "stays":
                phases[event.job] = after


def _grant(event: Event) -> tuple[str, int, tuple[str, ...]] | None:
    """The job, first rank and nodes, if the event gives out nodes."""
    match event:
        case d.JobPlaced():
            return event.job, 0, event.nodes
        case d.NodeSwapped() if not event.by_launcher:  # that one only records what was done
            return event.job, event.rank, (event.new,)
        case d.SliceMoved():
            return event.job, event.rank, event.nodes
        case d.JobResized() if not event.by_host and len(event.nodes) > event.was:
            return event.job, event.was, tuple(filter(None, event.nodes[event.was :]))
    return None


def _usable(cluster: Cluster, entry: Entry, job: str, names: tuple[str, ...]) -> Iterator[Finding]:
    for name in names:
        node = cluster.nodes.get(name)
        if node is None or not node.rack or cluster.ledger.silent or node.health != "healthy":
            health = node.health if node and node.health != "healthy" else "unknown"
            yield "Healthy", f"{job_name(job)} is given {name}, which is {health}"
            continue
        if cluster.racks[node.rack].in_maintenance:
            yield "Healthy", f"{job_name(job)} is given {name}, whose rack is in maintenance"
        # What was reported after the writer last looked is drift, not a broken promise.
        for other, since in node.occupants.items():
            whole = cluster.pool_at(node).policy.gpus_per_node
            share = all(shared_gpus(cluster.jobs[each].spec, whole) for each in (job, other))
            if other != job and since <= entry.commit.seen and not share:
                yield "Exclusive", f"{job_name(job)} is given {name} while {job_name(other)} is on it"


def _minimal(job: Job, event: Event, first: int, names: tuple[str, ...]) -> Iterator[Finding]:
    if isinstance(event, d.JobPlaced):
        if len(set(names)) != len(names) or not _is_a_size(job, len(names)):
            yield "Whole", f"{job.name} needs {job.spec.nodes} nodes and is given {len(set(names))}"
    elif isinstance(event, d.JobResized):
        return
    elif isinstance(event, d.SliceMoved) and range(first, first + len(names)) != job.ranks_of(first):
        yield "Minimal repair", f"ranks {first} to {first + len(names) - 1} of {job.name} are not one slice"
    elif job.stop is None and isinstance(event, d.NodeSwapped) and first not in job.lost:
        yield "Minimal repair", f"rank {first} of {job.name} is swapped though it has its node"
    elif job.stop is None and not any(job.start_of(rank) == job.start_of(first) for rank in job.lost):
        yield "Minimal repair", f"rank {first} of {job.name} is moved though its slice is whole and running"


def _is_a_size(job: Job, nodes: int) -> bool:
    spec = job.spec
    return nodes == spec.asked or (
        (spec.min_nodes or spec.asked) <= nodes < spec.asked and not nodes % job.slice
    )


def _resize(cluster: Cluster, entry: Entry, event: d.JobResized, given: Sequence[Grant]) -> Iterator[Finding]:
    job = cluster.jobs[event.job]
    if not _is_a_size(job, len(event.nodes)) or event.was != len(job.nodes):
        yield "Whole", f"{job.name} cannot go from {event.was} to {len(event.nodes)} nodes"
    before = list(job.nodes)
    for _, other, first, names in given:
        if other == job.id:
            before[first : first + len(names)] = names
    old, new = (
        Counter(tuple(ranks[at : at + job.slice]) for at in range(0, len(ranks), job.slice))
        for ranks in (before, event.nodes)
    )
    if new - old:
        yield "Local", f"a resize of {job.name} mixes its slices"
    for dropped in (names for names in old - new if None not in names):
        nodes = [cluster.nodes[name] for name in dropped if name]
        if all(node.health == "healthy" and node.rack not in cluster.windows for node in nodes):
            yield "Minimal repair", f"{job.name} goes without a slice that is whole"
        elif job.stop is None and not job.terms.carries_on and entry.commit.seen >= entry.seq - 1:
            yield "Consent", f"{job.name} goes without a running slice, and has not saved"


def _stop(cluster: Cluster, entry: Entry, job: Job, plan: d.PlanStarted | None) -> Iterator[Finding]:
    if plan is None or job.id not in plan.stops or plan.job not in cluster.jobs:
        yield "Purpose", f"{job.name} is stopped for no plan"
        return
    if job.stop is not None:
        return  # judged when it was first ordered
    owner = cluster.jobs[plan.job]
    if not _completes(cluster, entry, owner, plan):
        yield "Purpose", f"{job.name} is stopped for a plan that neither starts nor repairs {owner.name}"
    if job is owner and plan.purpose != "drain":
        return
    if not job.spec.restart_safe or not job.spec.managed:
        yield "Consent", f"{job.name} is stopped, and is not restart-safe"
    if job.spec.interactive and not cluster.pool_of(job).policy.move_interactive:
        yield "Consent", f"{job.name} is stopped, and is interactive"
    if plan.purpose == "defrag" and job.spec.priority > owner.spec.priority:
        yield "Consent", f"{job.name} is stopped for {owner.name}, whose priority is lower"
    # Its backend's terms are left out: they can change while it stops.
    offers = not job.protected and may_borrow(job.spec, Terms(), lend_up_to(cluster.pool_of(job).policy))
    if plan.purpose == "reclaim" and not offers:
        yield "Consent", f"{job.name} is reclaimed, and is no borrower"


def _hang(cluster: Cluster, entry: Entry, job: Job, event: d.JobHung) -> Iterator[Finding]:
    if event.blame and event.culprit is None:
        yield "Purpose", f"a node is blamed for the hang of {job.name}, which has no culprit"
    if event.by_launcher:
        return
    if not job.spec.managed or not cluster.pool_of(job).acts or job.stop is not None or job.lost:
        yield "Consent", f"{job.name} is stopped for a hang, though it is to be left alone"
    if entry.commit.seen < entry.seq - 1:
        return  # the facts that the writer had not seen may have changed the rest
    stall, has_saved = job.training.stall, job.training.saved_step is not None
    if not (
        stall and hang_reason(stall.report.passed, stall.report.evidence, job.spec.restart_safe, has_saved)
    ):
        yield "Consent", f"{job.name} is stopped for a hang, and no report shows one"
    if not job.terms.allows_stop:
        yield "Consent", f"{job.name} is stopped for a hang, and would not come back"


def _completes(cluster: Cluster, entry: Entry, owner: Job, plan: d.PlanStarted) -> bool:
    def ranks(moves: tuple[d.Move, ...]) -> set[int]:
        return {rank for move in moves if move.job == owner.id for rank in move.ranks}

    own = ranks(plan.moves).union(*map(owner.ranks_of, plan.drops))
    if owner.phase != "placed":
        return _is_a_size(owner, len(own))
    filled = own.union(*(ranks(cluster.plans[other].started.moves) for other in owner.plans))
    filled |= {e.rank for e in entry.commit.events if isinstance(e, d.NodeSwapped) and e.job == owner.id}
    slices = {owner.start_of(rank) for rank in own}
    return bool(own) and all(rank in filled for rank in owner.lost if owner.start_of(rank) in slices)


def _exclusive(cluster: Cluster, owners: list[tuple[str, str]], seen: int) -> Iterator[Finding]:
    """No GPU serves two jobs, and a job of whole nodes shares with none."""
    jobs = {job for _, job in owners if job in cluster.jobs}
    given = {name for name, _ in owners}
    users = grouped((name, job) for job in cluster.in_order(jobs) for name in job.nodes if name in given)
    for name, own in users.items():
        if not all(job.gpus for job in own):
            yield from (("Exclusive", f"{name} serves both {own[0].name} and {job.name}") for job in own[1:])
            continue
        node = cluster.nodes[name]
        known = {job.id for job in own} | {job for job, since in node.occupants.items() if since <= seen}
        asked = sum(cluster.jobs[job].gpus for job in known)
        if asked > (has := cluster.pool_at(node).policy.gpus_per_node):
            yield "Exclusive", f"the jobs on {name} need {asked} GPUs, and it has {has}"


def _stays_split(cluster: Cluster, job: Job, event: Event) -> bool:
    """Whether a swap adds no rack to a slice that the host has split, and that may not be stopped."""
    if not isinstance(event, d.NodeSwapped) or not job.nodes:
        return False
    if job.terms.host_chooses:  # a stop would not mend it
        return event.rack == cluster.nodes[event.old].rack
    if job.terms.stoppable:
        return False
    others = (rank for rank in job.ranks_of(job.start_of(event.rank)) if rank != event.rank)
    return event.rack in cluster.racks_of(job, others)


def _local(cluster: Cluster, job: Job, first: int, count: int) -> Iterator[Finding]:
    start = job.start_of(first)
    while start < first + count and (ranks := job.ranks_of(start)).stop <= len(job.nodes):
        racks = cluster.racks_of(job, ranks)
        if len(racks) > 1:
            yield "Local", f"the slice of {job.name} from rank {start} lies in {' and '.join(racks)}"
        start = ranks.stop
