"""What needs a person now. The console lists it, and notifications use the same words.

It depends on the state and the time alone, so every process gives the same ids. Names and reasons are users'
text, as they are: whoever shows an item must escape it.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from msgspec import Struct

from rackward.analysis.advice import would
from rackward.analysis.attention_kinds import KINDS, Kind
from rackward.analysis.explain.stalls import hang_told, why_stalled
from rackward.analysis.explain.wait_reasons import Waiting
from rackward.analysis.pools import why_not_acting
from rackward.analysis.text import (
    as_sentence,
    called,
    counted,
    full_stop,
    host_list,
    jobs_listed,
    opening,
    to_the_second,
)
from rackward.analysis.trust import is_stuck, quarantined_until, what_keeps_out, why_test_is_broken
from rackward.events.decisions import RemedyAbandoned
from rackward.events.facts import RemedyFinished
from rackward.events.reasons import PLAYERS, because
from rackward.events.times import rough_duration
from rackward.state import hangs
from rackward.state.cluster import Changes, Cluster
from rackward.state.doubt import BREAKER_WINDOW, is_doubted, runs_on
from rackward.state.faults import incident_ends
from rackward.state.records import Ended, Job, Node, Pool, Rack
from rackward.state.validation import BY_TEST
from rackward.state.views import host_name, in_planned_downtime, jobs_in

SILENT_AFTER = 300.0
DEGRADED_AFTER = 600.0
STALLED_AFTER = 900.0  # a stall that is not taken for a hang, or that nothing has ended
DOWN_AFTER = 3600.0
HANG_SHOWN_FOR = 3600.0
LOSS_SHOWN_FOR = 86_400.0  # unless a job of that name is submitted again

_OWNER_LABELS = ("user", "account", "namespace")
_PLAYED = {because("operator", who=who, note="").text for who in PLAYERS}
_SILENCE_CHECKS = {"slurm": "`scontrol ping`", "kubernetes": "`kubectl get --raw /readyz`"}


class Item(Struct, frozen=True, kw_only=True):
    kind: Kind
    id: str  # the same for as long as it lasts, and another if it comes again
    since: float
    subject: str  # the name of the job, node, rack, pool or backend
    title: str  # with no full stop. The next four are whole sentences.
    happened: str
    affects: str
    done: str  # what Rackward did, or in observe mode would have done
    todo: str
    command: str  # quoted for a shell. It only reads, since it is pasted without a thought.
    link: str  # a fragment of the console's address


class Finding(NamedTuple):
    """An item without its words, which cost far more than finding it. Good until the next fold."""

    id: str
    item: Callable[[], Item]


def attention(cluster: Cluster, now: float, *, at_once: bool = False) -> list[Item]:
    """The gravest kind first, and then the newest.

    A notification waits, in case the trouble passes. `at_once` is for someone who is looking already: it
    does not wait to list a silent backend, or a job that is down with no repair under way.
    """
    items = (finding.item() for finding in findings(cluster, now, at_once=at_once))
    return sorted(items, key=lambda item: (KINDS.index(item.kind), -item.since, item.id))


def findings(
    cluster: Cluster, now: float, changes: Changes | None = None, *, at_once: bool = False
) -> Iterator[Finding]:
    """With `changes`, only of the racks, jobs and nodes that those have touched."""
    racks: Iterable[str] = cluster.incidents
    jobs: Iterable[str] = cluster.jobs
    nodes: Iterable[str] = cluster.nodes
    if changes is not None and not changes.everything:
        racks, nodes = changes.racks & cluster.incidents, changes.nodes
        jobs = (job for job in changes.jobs if job in cluster.jobs)
    yield from map(_told, _of_backend(cluster, now, 0.0 if at_once else SILENT_AFTER))
    for pool in cluster.pools.values():
        yield from map(_told, _of_pool(cluster, pool))
    for rack in map(cluster.racks.__getitem__, racks):
        yield Finding(_id("rack_incident", rack.name, rack.incident), partial(_incident, cluster, rack))
    waiting = Waiting(cluster)
    for job in map(cluster.jobs.__getitem__, jobs):
        if type(job.state) is Ended:
            if job.state.outcome == "failed" and _is_lost(cluster, job, job.state, now):
                yield Finding(_id("job_lost", job.id), partial(_loss, cluster, job, job.state))
            continue
        if job.training.stall or job.training.hang:
            yield from map(_told, _of_hangs(cluster, job, now))
        since = short_since(job)
        if since is None or runs_on(cluster, job):
            continue
        if (long := now >= since + DEGRADED_AFTER) or (at_once and _has_no_repair(cluster, job)):
            tell = partial(_degradation, cluster, job, since, waiting, long)
            yield Finding(_id("job_degraded", job.id, since), tell)
    for node in map(cluster.nodes.__getitem__, nodes):
        if node.health != "healthy" and node.rack and (kind := _trouble_of(cluster, node, now)):
            since = max(node.out_since, node.failed_at or 0.0) if kind == "test_failed" else node.out_since
            yield Finding(_id(kind, node.name, since), partial(_node_item, cluster, node, kind, since))


def failed_remedies(cluster: Cluster, events: Iterable[object]) -> Iterator[Finding]:
    """Of a commit that has just been folded. The state does not keep how a remedy ended."""
    for event in events:
        if isinstance(event, RemedyFinished) and not event.succeeded:
            why = event.detail
        elif isinstance(event, RemedyAbandoned) and event.reason.code == "remedy_overdue":
            why = event.reason.text
        else:
            continue
        node = cluster.nodes[event.node]
        tried = node.rack and node.remedied and not node.remedy
        if tried and _trouble_of(cluster, node, cluster.time, at_once=True) == "node_down":
            tell = partial(_node_item, cluster, node, "node_down", node.out_since, why or "it gave no reason")
            yield Finding(_id("node_down", node.name, node.out_since), tell)


def _told(item: Item) -> Finding:
    return Finding(item.id, lambda: item)


def _id(kind: Kind, *parts: str | float) -> str:
    """In characters that are safe in a header, a path and any markup."""
    texts = (quote(part, safe="") if isinstance(part, str) else str(round(part * 1000)) for part in parts)
    return ":".join([kind, *texts])


def _link(view: str, name: str) -> str:
    return f"#/{view}/{quote(name, safe='')}"


def _command(words: str, name: str) -> str:
    return f"rackward {words} {'-- ' if name.startswith('-') else ''}{shlex.quote(name)}"


def _of_backend(cluster: Cluster, now: float, delay: float) -> Iterator[Item]:
    source = cluster.ledger.source
    if source is None or not source.lost or now < source.since + delay:
        return
    host, check = host_name(cluster), _SILENCE_CHECKS.get(source.name)
    yield Item(
        kind="backend_silent",
        id=_id("backend_silent", source.since),
        since=source.since,
        subject=source.name,
        title=as_sentence(f"{host} does not answer").removesuffix("."),
        happened=as_sentence(
            f"{host} has not answered since {to_the_second(source.since)}{source.why and f': {source.why}'}"
        ),
        affects="The whole cluster: no fault is seen, and nothing is placed or repaired.",
        done="Rackward has stopped no job. It keeps asking, and carries on once it gets an answer.",
        todo=f"{f'Try {check}. If that works, look' if check else 'Look'} for an expired credential or a "
        "lost right on Rackward's machine.",
        command="rackward doctor",
        link="#/",
    )


def _resume(pool: Pool) -> str:
    return f"`rackward resume {shlex.quote(f'--pool={pool.name}')}`"


def _of_pool(cluster: Cluster, pool: Pool) -> Iterator[Item]:
    if pool.breaker:
        leaves = "would leave" if pool.mode == "observe" else "leaves"
        left = [job.name for job in cluster.in_order(cluster.broken) if job.pool == pool.name]
        yield Item(
            kind="breaker_tripped",
            id=_id("breaker_tripped", pool.name, pool.breaker),
            since=pool.burst_began + BREAKER_WINDOW,
            subject=pool.name,
            title=f"The breaker of pool {pool.name} has tripped",
            happened=f"Many nodes failed within five minutes, and {cluster.failed[pool.name]:,} of "
            f"{cluster.size[pool.name]:,} are failed. Suspect the network, power or a broken health check.",
            affects=f"Pool {pool.name}{f', with {jobs_listed(left)}' if left else ''}.",
            done=f"Rackward doubts those verdicts, and {leaves} the jobs that still run on those nodes.",
            todo="If the nodes are sound, return them with `rackward node return`. If they are faulty, "
            f"{_resume(pool)} stops every job on them.",
            command="rackward status",
            link="#/incidents",
        )
    if why := why_test_is_broken(pool):
        testing = pool.testing
        yield Item(
            kind="test_broken",
            id=_id("test_broken", pool.name, testing.broken_at),
            since=testing.broken_at,
            subject=pool.name,
            title=f"The {'node' if testing.breaker else 'rack'} test of pool {pool.name} is broken",
            happened=as_sentence(why),
            affects=f"Pool {pool.name}: {'nodes' if testing.breaker else 'racks'} return without that test.",
            done="Rackward has stopped believing the test, and counts its failures against no node.",
            todo=f"Run the test by hand on an idle node, and fix it. Only then run {_resume(pool)}.",
            command="rackward status",
            link="#/incidents",
        )


def _incident(cluster: Cluster, rack: Rack) -> Item:
    pool, failed = cluster.pools[rack.pool], sorted(rack.faults)
    hit = (job for job in cluster.in_order(cluster.broken) if rack.name in _racks_of_losses(job))
    jobs = list(dict.fromkeys(job.name for job in (*hit, *jobs_in(cluster, rack.name))))
    until = f"until {to_the_second(incident_ends(cluster, rack))}, or longer if more nodes fail"
    if pool.acts:
        done = f"Rackward gives the rack no new work {until}, and repairs its jobs in other racks."
    else:
        done = _instead(cluster, pool, f"would give the rack no new work {until}")
    return Item(
        kind="rack_incident",
        id=_id("rack_incident", rack.name, rack.incident),
        since=min(rack.faults.values()),
        subject=rack.name,
        title=f"Rack {rack.name} has an incident",
        happened=f"{counted(len(failed), 'node')} of {rack.name} failed together: {host_list(failed)}.",
        affects=f"Rack {rack.name}, with {jobs_listed(jobs) or 'no job'}.",
        done=done,
        todo="Have its power, cooling and NVLink switches checked. "
        f"`{_command('rack drain', rack.name)}` keeps it out meanwhile, and takes its jobs off it.",
        command=_command("explain", rack.name),
        link=_link("rack", rack.name),
    )


def _racks_of_losses(job: Job) -> set[str]:
    return {loss.rack for loss in job.lost.values()}


def _instead(cluster: Cluster, pool: Pool, would_do: str) -> str:
    why = f"it only observes pool {pool.name}" if pool.mode == "observe" else why_not_acting(cluster, pool)
    return f"Rackward has changed nothing, since {why}. It {would_do}."


def _advice(cluster: Cluster, job: Job, since: float) -> str:
    """What Rackward last advised for the job, if that was since then."""
    own = (event for at, event in reversed(cluster.ledger.advice) if event.job == job.id and at >= since)
    return next((would(event, cluster) for event in own), "")


def _job_item(job: Job, kind: Kind, since: float, *, title: str, happened: str, done: str, todo: str) -> Item:
    owners = [f"{key} {job.spec.labels[key]}" for key in _OWNER_LABELS if job.spec.labels.get(key)]
    name = opening(called(job.id))
    return Item(
        kind=kind,
        id=_id(kind, job.id) if kind == "job_lost" else _id(kind, job.id, since),
        since=since,
        subject=job.name,
        title=f"{name} {title}",
        happened=as_sentence(happened),
        affects=f"{name} ({', '.join([counted(job.spec.nodes, 'node'), *owners])}).",
        done=done,
        todo=todo,
        command=_command("explain", job.name),
        link=_link("job", job.id),
    )


def _is_lost(cluster: Cluster, job: Job, ended: Ended, now: float) -> bool:
    """One that fails by itself is its owner's business."""
    code = job.why.code if job.why else ""
    if not (ended.faulty or code in ("hangs_on", "launcher_silent")) or now >= ended.at + LOSS_SHOWN_FOR:
        return False
    return all(cluster.jobs[other].submitted_at <= ended.at for other in cluster.names.get(job.name, ()))


def _loss(cluster: Cluster, job: Job, ended: Ended) -> Item:
    code = job.why.code if job.why else ""
    pool, happened, todo = cluster.pool_of(job), job.reason, "Have its owner submit it again."
    if ended.faulty:
        why = cluster.nodes[ended.faulty[0]].reason
        fault = f"the fault of {host_list(ended.faulty)}{why and f' ({why})'}"
        happened = f"it ended as failed at {to_the_second(ended.at)}, with {fault}"
    if code == "hangs_on":
        done = "Rackward has ended it, since restarts no longer help."
        todo = "Have its owner read the evidence of its hangs, and submit it again."
    elif code == "launcher_silent":
        done = "Rackward has taken it for ended, since only its launcher could restart it."
    elif not pool.acts and (advice := _advice(cluster, job, job.run.started_at)):
        done = _instead(cluster, pool, advice)
    else:
        done = full_stop(f"Rackward did not restart it: {_why_not_restarted(cluster, job)}")
    return _job_item(job, "job_lost", ended.at, title="is lost", happened=happened, done=done, todo=todo)


def _why_not_restarted(cluster: Cluster, job: Job) -> str:
    if not job.spec.managed:
        return "it has not opted in"
    if job.terms.repair == "none":
        return job.terms.protection or f"{host_name(cluster)} would not start it again"
    if job.terms.repair == "rank" and not job.spec.restart_safe:
        return "it is not restart-safe"
    return why_not_acting(cluster, cluster.pool_of(job)) or "it could not be repaired in time"


def _of_hangs(cluster: Cluster, job: Job, now: float) -> Iterator[Item]:
    hang = job.training.hang
    if job.training.stall is not None:
        yield from _of_stall(cluster, job, now)
    if hang is not None and now < hang.at + HANG_SHOWN_FOR:
        stopping = hangs.stopped_for_hang(job) is not None
        if stopping and hang.restarts > hangs.MAX_RESTARTS and cluster.pool_of(job).acts:
            return  # it is about to be ended, and is then told as lost
        if hang.event.by_launcher:
            done = "Its launcher has restarted it."
        else:
            done = "Rackward is restarting it." if stopping else "Rackward has restarted it."
        todo = "Have its owner read the evidence, in case the cause is in the job itself."
        told = hang_told(hang)
        yield _job_item(job, "job_hung", hang.at, title="has hung", happened=told, done=done, todo=todo)


def _degradation(cluster: Cluster, job: Job, since: float, waiting: Waiting, long: bool) -> Item:
    pool, why = cluster.pool_of(job), waiting.reason(job)
    if job.phase == "queued":
        done = "Rackward has put it first in line."
    elif not pool.acts:
        done = _instead(cluster, pool, _advice(cluster, job, since) or "would try to repair it")
    elif job.terms.repair == "none":
        done = "Rackward leaves it as it is."
    else:
        done = "Rackward repairs it as soon as it can."
    if job.phase == "queued":  # the state no longer has the time of the fault
        state = "back in the queue" if long else "down"
        happened = f"it had already lost nodes when it was requeued at {to_the_second(since)}"
        happened += "" if job.reason in why else f" ({job.reason})"
        happened += why and f". It waits: {why}"
    else:
        state, happened = "degraded", f"it has not run whole since {to_the_second(since)}{why and f': {why}'}"
    title = f"has been {state} for over {rough_duration(DEGRADED_AFTER)}" if long else f"is {state}"
    todo = _how_to_repair(pool, job)
    return _job_item(job, "job_degraded", since, title=title, happened=happened, done=done, todo=todo)


def _how_to_repair(pool: Pool, job: Job) -> str:
    if not job.spec.managed or (job.terms.repair == "none" and job.phase != "queued"):
        return "Have its owner submit it again, since Rackward will not repair it."
    steps = [f"set pool {pool.name} to enforce mode"] * (pool.mode == "observe")
    if pool.paused or pool.release in ("asked", "done"):
        steps.append(f"run {_resume(pool)}{', which also resets the breaker' * bool(pool.breaker)}")
    if steps:
        return f"To let Rackward repair it, {' and '.join(steps)}. Otherwise repair it by hand."
    return "Return a sound node, or make room for it. If nothing will repair it, have it submitted again."


def _has_no_repair(cluster: Cluster, job: Job) -> bool:
    """Of a job that is not whole: none is under way, and none is about to be decided."""
    if job.plans or job.stop is not None:
        return False
    if job.phase == "queued":
        return True
    if not job.lost:  # its new nodes are starting
        return False
    if job.terms.launcher:
        return job.terms.launcher == "lost" or job.placement.degraded_at is not None
    return (
        job.placement.degraded_at is not None or job.terms.repair == "none" or not cluster.pool_of(job).acts
    )


def short_since(job: Job) -> float | None:
    if job.lost:
        return min(loss.at for loss in job.lost.values())
    if job.phase == "queued":  # a fault has sent it back
        return job.queued_at if job.at_front and job.why and not job.observed.nodes else None
    return job.run.short_since if job.run.was_whole and job.spec.managed else None


def _of_stall(cluster: Cluster, job: Job, now: float) -> Iterator[Item]:
    """Only one that Rackward leaves as it is. Otherwise the hang is told, once it is decided."""
    stall, noticed = job.training.stall, cluster.ledger.silences[job.id].noticed
    assert stall is not None
    hung, obstacle = hangs.why_hung(job, stall) is not None, hangs.obstacle(cluster, job, stall, now)
    if not (hung and obstacle in ("foreign", "protected", "not_acting")) and now < noticed + STALLED_AFTER:
        return
    if hung and obstacle == "not_acting":
        done = _instead(cluster, cluster.pool_of(job), "would stop the job and restart it")
    else:
        done = "Rackward has not restarted it."
    yield _job_item(
        job,
        "job_hung",
        noticed,
        title="has hung" if hung else "may have hung",
        happened="; ".join(why_stalled(cluster, job)),
        done=done,
        todo="Ask its owner whether it should be this silent, and restart it if not.",
    )


def _node_item(cluster: Cluster, node: Node, kind: Kind, since: float, remedy_failed: str = "") -> Item:
    pool, tried = cluster.pool_at(node), node.remedied and not node.remedy
    if kind == "node_quarantined":
        until = quarantined_until(cluster, node)
        title, lasts = "is kept out", f"until {to_the_second(until)}" if until else "until it is returned"
        todo = "Send its history to the vendor. Once it is repaired, `rackward node return` brings it back."
    elif kind == "test_failed":
        title, lasts = "has failed its test", "until it is returned"
        todo = "Have it repaired. `rackward node return` then tests it again."
    elif node.health == "proving":
        title, lasts = "cannot pass its test", "until it passes"
        todo = "Fix what keeps its test from passing, or skip that with `rackward node return --untested`."
    else:
        title, lasts = f"has been out for over {rough_duration(DOWN_AFTER)}", "until its signals clear"
        lasts = "until a check of its GPUs passes" if node.awaits_check else lasts
        lasts = "until it is returned" if node.pinned else lasts
        title = "is still out after its remedy" if remedy_failed or _outlasts_remedy(node) else title
        todo = "Have it rebooted or repaired."
    keeps = f"keep it out of service {lasts}"
    remedy = " Its remedy has not brought it back." if tried else ""
    remedy = full_stop(f" Its remedy failed: {remedy_failed}") if remedy_failed else remedy
    jobs = jobs_listed(job.name for job in cluster.in_order({*node.jobs, *node.occupants}))
    more = what_keeps_out(cluster, node) if node.health == "proving" else ""
    return Item(
        kind=kind,
        id=_id(kind, node.name, since),
        since=since,
        subject=node.name,
        title=f"Node {node.name} {title}",
        happened=full_stop(f"It has been out since {to_the_second(node.out_since)}: {more or node.reason}"),
        affects=f"Rack {node.rack} has one node less for jobs and spares.{jobs and f' Still on it: {jobs}.'}",
        done=f"Rackward will {keeps}.{remedy}" if pool.writes else _instead(cluster, pool, f"would {keeps}"),
        todo=todo,
        command=_command("node history", node.name),
        link=_link("node", node.name),
    )


def _trouble_of(cluster: Cluster, node: Node, now: float, at_once: bool = False) -> Kind | None:
    """None for a node that an operator has taken out, or that may well come back by itself."""
    if node.quarantined or node.recurred:
        return "node_quarantined"
    if node.pinned and _failed_its_test(node):
        return "test_failed"
    # A faults file fails nodes by the same request as an operator.
    played = node.health == "failed" and node.reason in _PLAYED
    if (node.pinned and not played) or in_planned_downtime(cluster, node, now):
        return None
    if is_stuck(cluster, node):
        return "node_down"
    down = (node.health == "failed" or node.evict) and node.due is None and not is_doubted(cluster, node)
    due = at_once or now >= node.out_since + DOWN_AFTER or _outlasts_remedy(node)
    return "node_down" if down and due else None


def _outlasts_remedy(node: Node) -> bool:
    """A remedy that succeeds ends the latched signals that it found."""
    left = (each for each in node.signals.values() if each.latched and not each.over)
    return node.remedied and not node.remedy and any(each.since <= node.out_since for each in left)


def _failed_its_test(node: Node) -> bool:
    if node.health == "failed":
        return node.failed_by == BY_TEST and node.failed_at is not None
    # It is only drained if the host had started a job on it meanwhile.
    return bool(node.tests) and (node.tests[-1].result, node.tests[-1].at) == ("failed", node.out_since)
