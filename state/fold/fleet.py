"""Folds the decisions about policy, racks and health."""

from bisect import insort

from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.events.settings import DEFAULT_POOL
from rackward.state.cluster import Cluster
from rackward.state.doubt import BREAKER_WINDOW, accusations, accuser, failed_in_burst, is_doubted
from rackward.state.fold.facts import give_up_intents
from rackward.state.fold.intent import classify, edit_job, edit_node, lose
from rackward.state.fold.risk import count_fault, excuse
from rackward.state.fold.validation import end_maintenance, leave_rack_test, void_proof
from rackward.state.records import Ended, Node, Pool, Rack, Testing, Window
from rackward.state.transitions import NODE_HEALTH, step_release
from rackward.state.validation import BY_TEST
from rackward.state.views import in_planned_downtime


def _pool_for(cluster: Cluster, rack: str, node: Node) -> str:
    """A rack that a clique has split off a provider's stays in that one's pool."""
    return cluster.pool_of_rack.get(rack) or cluster.pool_of_rack.get(node.listed_rack, DEFAULT_POOL)


def set_policy(cluster: Cluster, event: d.PolicySet, ref: str) -> None:
    if cluster.settings.validation is None and event.settings.validation is not None:
        cluster.ledger.validating_since = cluster.time
    settings = cluster.ledger.settings = event.settings
    cluster.ledger.policy_ref = ref
    before = dict(cluster.pools)
    cluster.pools.clear()
    for name, own in settings.all_pools.items():
        pool = cluster.pools[name] = before.get(name) or Pool(name, own.mode, own.policy)
        modes = (pool.mode, own.mode)
        if modes == ("enforce", "observe") and step_release(pool, "stop writing"):
            pool.return_nodes = False  # faulty nodes stay out of service
        elif modes == ("observe", "enforce") and not pool.paused:
            step_release(pool, "resume")
        pool.mode, pool.policy = own.mode, own.policy
        if settings.validation is None:
            pool.testing = Testing()
    cluster.pool_of_rack = settings.pool_of_rack
    for rack in cluster.racks.values():
        old = before[rack.pool]
        new = cluster.pools[_pool_for(cluster, rack.name, cluster.nodes[rack.nodes[0]])]
        # Redrawing pools must not end a pause that an operator set.
        if old.paused and not new.paused:
            new.paused, new.why_paused = True, old.why_paused
            if old.release and new.mode == "enforce":
                step_release(new, "stop writing")
        rack.pool = new.name
    for job in cluster.jobs.values():
        if first := next(filter(None, job.nodes), None):
            job.pool = cluster.pool_at(cluster.nodes[first]).name
        elif job.pool and job.pool not in cluster.pools:
            job.pool = DEFAULT_POOL
        classify(job, cluster.pool_of(job).policy)
    for plan in cluster.plans.values():
        plan.pool = cluster.jobs[plan.started.job].pool
    give_up_intents(cluster, ref)


def pause(cluster: Cluster, event: d.Paused, ref: str) -> None:
    for name in event.pools:
        pool = cluster.pools[name]
        pool.paused, pool.why_paused = True, event.reason.text
        if event.release and (pool.mode == "enforce" or pool.release):
            step_release(pool, "release")
            pool.return_nodes = event.return_nodes
    give_up_intents(cluster, ref)


def resume(cluster: Cluster, event: d.Resumed) -> None:
    for name in event.pools:
        pool = cluster.pools[name]
        pool.paused, pool.why_paused, pool.breaker, pool.faults = False, "", "", {}
        pool.burst_sources = ()
        pool.testing = Testing() if pool.testing.breaker else replace(pool.testing, rack_broken="")
        if pool.mode == "enforce":
            step_release(pool, "resume")
    cluster.changes.everything = True


def set_breaker(cluster: Cluster, event: d.BreakerTripped | d.BreakerReset, ref: str) -> None:
    pool = cluster.pools[event.pool]
    pool.breaker = ref if isinstance(event, d.BreakerTripped) else ""
    pool.burst_began, pool.burst_sources = cluster.time - BREAKER_WINDOW, ()
    for name in pool.faults:
        node = cluster.nodes[name]
        _doubt_source(cluster, node)
        if failed_in_burst(cluster, node):
            excuse(cluster, node, "burst", pool.burst_began)
    cluster.changes.pools.add(pool.name)
    # The fences say which faults are doubted.
    cluster.changes.racks.update(rack.name for rack in cluster.racks.values() if rack.pool == pool.name)


def _doubt_source(cluster: Cluster, node: Node) -> None:
    pool = cluster.pool_at(node)
    if is_doubted(cluster, node) and node.failed_by not in pool.burst_sources:
        pool.burst_sources += (node.failed_by,)


def set_incident(cluster: Cluster, event: d.IncidentOpened | d.IncidentClosed, ref: str) -> None:
    rack = cluster.racks[event.rack]
    rack.incident = ref if isinstance(event, d.IncidentOpened) else ""
    for name, at in rack.faults.items() if rack.incident else ():
        excuse(cluster, cluster.nodes[name], "rack", at)
    cluster.changes.racks.add(rack.name)


def set_reserve(cluster: Cluster, event: d.ReserveSet) -> None:
    pool = cluster.pools[event.pool]
    cluster.changes.racks.update({*pool.reserve} ^ {*event.racks})
    cluster.changes.pools.add(pool.name)
    pool.reserve = event.racks


def rack_node(cluster: Cluster, name: str, rack: str, switch: str, ref: str) -> None:
    """Puts the node in `rack`, or with none takes it out of the fleet."""
    node = edit_node(cluster, name)
    if node.rack != rack:
        if node.rack:
            lose(cluster, node, ref)
            leave_rack_test(cluster, node)
            cluster.changes.racks.add(node.rack)
            cluster.racks[node.rack].nodes.remove(name)
            if not cluster.racks[node.rack].nodes and (window := cluster.racks.pop(node.rack).window):
                cluster.ledger.windows_of_absent_racks[node.rack] = window
        if rack:
            pool = _pool_for(cluster, rack, node)
            if rack not in cluster.racks:
                window = cluster.ledger.windows_of_absent_racks.pop(rack, None)
                cluster.racks[rack] = Rack(rack, pool, window=window)
            insort(cluster.racks[rack].nodes, name)
    node.rack, node.switch = rack, switch
    by_clique = node.misplaced or node.seen_rack
    if node.clique_wins and node.clique and by_clique and rack not in ("", node.seen_rack):
        node.seen_rack, node.misplaced = rack, "" if by_clique == rack else by_clique
    cluster.changes.fleet = True
    if rack:
        cluster.racks[rack].switch = switch


def set_window(
    cluster: Cluster, event: d.MaintenanceSet | d.MaintenanceOpened | d.MaintenanceEnded, ref: str
) -> None:
    if isinstance(event, d.MaintenanceEnded) and event.rack in cluster.ledger.windows_of_absent_racks:
        del cluster.ledger.windows_of_absent_racks[event.rack]
        return
    rack = cluster.racks[event.rack]
    if isinstance(event, d.MaintenanceSet):
        rack.window = Window(event.opens, ref, rack.in_maintenance and event.opens <= cluster.time)
    elif isinstance(event, d.MaintenanceEnded):
        if rack.in_maintenance:
            end_maintenance(cluster, rack, ref)
        rack.window = None
    elif rack.window is not None:
        rack.window.open = True
    cluster.changes.racks.add(rack.name)
    cluster.changes.nodes.update(rack.nodes)


def judge(cluster: Cluster, event: d.Verdict, ref: str) -> None:
    node = edit_node(cluster, event.node)
    health, was_failed = NODE_HEALTH[type(event)], node.health == "failed"
    if isinstance(event, d.NodeFailed) and not was_failed:
        _fail(cluster, node, ref, event)
    if health in ("healthy", "proving"):
        node.remedied, node.pardoned = False, health == "proving"
    elif health in ("failed", "draining"):
        void_proof(cluster, node)
    if health == "healthy":
        node.unproved = node.faulted = node.condemned = False
        leave_rack_test(cluster, node)
    elif node.health == "healthy":
        node.out_since = cluster.time
    if node.pinned and not event.pinned:
        node.failures = ()
    node.health, node.pinned, node.verdict_ref = health, event.pinned, ref
    node.evict = isinstance(event, d.NodeDrained) and event.evict
    if event.reason.code != "stands_alone":  # which says why the fault is believed, and not what it is
        node.reason = "" if health == "healthy" else event.reason.text
    if isinstance(event, d.NodeFailed):
        node.confirmed |= event.confirmed
        _doubt_source(cluster, node)
    count_fault(cluster, node, event, ref, was_failed)
    node.quarantined = isinstance(event, d.NodeQuarantined)
    node.recurred = event.reason.code == "recurrence" or (node.recurred and event.pinned == "failed")


def _fail(cluster: Cluster, node: Node, ref: str, event: d.NodeFailed) -> None:
    now, pool = cluster.time, cluster.pool_at(node)
    for job in node.jobs:
        cluster.jobs[job].placement.fault_at = now
    crashed = cluster.jobs.get(node.taken_from)
    if crashed is not None and crashed.exit and any(loss.node == node.name for loss in crashed.lost.values()):
        edit_job(cluster, crashed.id).placement.fault_at = now
    _explain_failures(cluster, node, now - pool.policy.fault_window)
    lose(cluster, node, ref)
    node.checked, node.confirmed, node.failed_at = False, False, None
    if in_planned_downtime(cluster, node, now):
        return  # it counts toward no recurrence, incident or breaker
    if event.by_test:
        node.failed_at, node.failed_by, node.confirmed = now, BY_TEST, True
        node.condemned |= node.name not in pool.testing.failed  # by its rack's test, which others passed
        return
    node.failed_at, node.failed_by = now, accuser(node, event.by_operator)
    if not (event.by_operator or any(signal.switch for _, signal in accusations(node))):
        node.failures = (*(at for at in node.failures if at > now - pool.policy.recurrence_window), now)
    if node.rack:
        rack = cluster.racks[node.rack]
        since = now - pool.policy.fault_window
        rack.faults = {name: at for name, at in rack.faults.items() if at >= since} | {node.name: now}
        pool.faults.pop(node.name, None)
        pool.faults[node.name] = now
        while pool.faults[oldest := next(iter(pool.faults))] < now - BREAKER_WINDOW:
            del pool.faults[oldest]


def _explain_failures(cluster: Cluster, node: Node, since: float) -> None:
    """A job that nothing would restart ends as soon as it crashes, which can be ahead of the verdict."""
    for name in reversed(cluster.ledger.ended):
        ended = cluster.jobs[name].state
        if type(ended) is not Ended or ended.at < since:
            return
        if node.name in ended.nodes and node.name not in ended.faulty:
            ended.faulty += (node.name,)
            edit_job(cluster, name)
