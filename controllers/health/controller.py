"""The health controller: verdicts, remedies, tests, maintenance windows, incidents and the breaker."""

from collections.abc import Iterator

from msgspec.structs import replace

from rackward.controllers.health import breaker
from rackward.controllers.health.comeback import Comeback
from rackward.controllers.health.proving.orders import Prover
from rackward.controllers.health.remedies import order_remedies
from rackward.controllers.health.switches import blame_switches
from rackward.controllers.health.verdicts import by_operator, by_signals, ended_signals, is_new
from rackward.controllers.health.windows import answer_windows, open_windows
from rackward.events import decisions as d
from rackward.events.facts import VerdictRequested
from rackward.events.reasons import because
from rackward.events.settings import DEFAULT_POOL
from rackward.events.times import rough_duration
from rackward.placement.outcome import Outcome
from rackward.state.cluster import Changes, Cluster
from rackward.state.doubt import is_doubted
from rackward.state.faults import incident_ends, incident_size, is_new_fault
from rackward.state.records import Node
from rackward.state.views import in_planned_downtime


class Health:
    def __init__(self) -> None:
        self._prover = Prover()

    def decide(self, cluster: Cluster, changes: Changes, now: float) -> Outcome:
        outcome = Outcome()
        _notice_silence(cluster, outcome)
        # Windows first, so that what goes down in one is never counted as a fault.
        for step in (answer_windows, open_windows):
            if not outcome.groups:
                step(cluster, now, outcome)
        if not outcome.groups:  # before verdicts, so that no node stays out for what a switch did
            outcome.add_each(blame_switches(cluster, changes, now))
        if outcome.groups:
            return outcome
        verdicts = _answer_operators(cluster, now) or _judge_signals(cluster, changes, now, outcome)
        tripped = [pool for pool in cluster.pools.values() if pool.breaker]
        if verdicts:
            for pool in tripped:
                verdicts = breaker.confirm_apart(cluster, pool, verdicts, now)
            _add_verdicts(cluster, verdicts, now, outcome)
        else:
            _close_incidents(cluster, now, outcome)
            for pool in tripped:
                confirmed = [*breaker.confirm_afresh(cluster, pool, now, outcome)]
                outcome.add_each(confirmed or breaker.reset(cluster, pool))
            order_remedies(cluster, changes, now, outcome)
            if not outcome.groups:
                self._prover.decide(cluster, changes, now, outcome)
        return outcome


def _notice_silence(cluster: Cluster, outcome: Outcome) -> None:
    source = cluster.ledger.source
    if source is None or source.lost == cluster.ledger.silent:
        return
    if source.lost:
        why = because("source_lost", source=source.name, detail=source.why)
        outcome.add(d.SilenceNoticed(cause=source.ref, reason=why))
    else:
        outcome.add(d.SilenceEnded(cause=source.ref, reason=because("source_synced", source=source.name)))


def _answer_operators(cluster: Cluster, now: float) -> list[d.Decision]:
    answers: list[d.Decision] = []
    judged: set[str] = set()
    comeback = Comeback(cluster, now, Outcome())
    for ref, asked in cluster.inbox.items():
        request = asked.request
        if not isinstance(request, VerdictRequested):
            continue
        node = cluster.nodes.get(request.node)
        # Answers keep log order, so one that must wait holds back the rest.
        unknown_yet = request.node in cluster.unracked or (
            cluster.ledger.source is None and not (node and node.rack)
        )
        if request.node in judged or unknown_yet:
            break
        judged.add(request.node)
        pool = cluster.pool_at(node) if node else cluster.pools[DEFAULT_POOL]
        if node and request.verdict == "fail" and is_doubted(cluster, node):
            node = replace(node, pinned="")  # so that saying it again is news
        answers += by_operator(node, request, ref, asked.by, pool.policy, now, comeback)
    return answers


def _judge_signals(cluster: Cluster, changes: Changes, now: float, outcome: Outcome) -> list[d.Decision]:
    verdicts: list[d.Decision] = []
    comeback = Comeback(cluster, now, outcome)
    for name in sorted(cluster.signalled if changes.everything else cluster.signalled & changes.nodes):
        node = cluster.nodes[name]
        policy = cluster.pool_at(node).policy
        if dropped := [*ended_signals(node, policy, now, outcome)]:
            verdicts += dropped
        elif node.rack and node.pinned != "failed":
            verdict = by_signals(
                node, node.pinned, policy, now, outcome, in_planned_downtime(cluster, node, now)
            )
            if is_new(node, verdict := comeback.review(node, verdict)):
                verdicts.append(verdict)
    return verdicts


def _add_verdicts(cluster: Cluster, verdicts: list[d.Decision], now: float, outcome: Outcome) -> None:
    """A rack's faults go in one group with its incident, after the breaker, so no repair gets in between."""
    by_rack: dict[str, list[d.Decision]] = {}
    faults: dict[str, list[d.NodeFailed]] = {}
    for verdict in verdicts:
        node = cluster.nodes[verdict.node] if isinstance(verdict, d.Verdict | d.SignalDropped) else Node("")
        by_rack.setdefault(node.rack, []).append(verdict)
        if isinstance(verdict, d.NodeFailed) and is_new_fault(cluster, node, now):
            faults.setdefault(node.rack, []).append(verdict)
    for pool in cluster.pools.values() if faults else ():
        racks = (rack for rack in faults if cluster.racks[rack].pool == pool.name)
        own = [fault for rack in racks for fault in faults[rack]]
        outcome.add(*breaker.trip(cluster, pool, own, now))
    for name, events in by_rack.items():
        outcome.add(*events, *(_open_incident(cluster, name, faults[name], now) if name in faults else ()))


def _open_incident(
    cluster: Cluster, name: str, faults: list[d.NodeFailed], now: float
) -> Iterator[d.Decision]:
    rack = cluster.racks[name]
    if not rack.incident and (count := incident_size(cluster, name, [fault.node for fault in faults], now)):
        window = rough_duration(cluster.pools[rack.pool].policy.fault_window)
        yield d.IncidentOpened(
            name, cause=faults[-1].cause, reason=because("incident", count=count, window=window)
        )
        yield from _void_swaps(cluster, name, faults)


def _void_swaps(cluster: Cluster, rack: str, faults: list[d.NodeFailed]) -> Iterator[d.Decision]:
    """A swap that the backend has yet to make would put a rank on a node that is likely to fail next."""
    failing, why = {fault.node for fault in faults}, because("rack_incident", rack=rack)
    for name in cluster.racks[rack].nodes:
        for job in map(cluster.jobs.__getitem__, () if name in failing else cluster.nodes[name].jobs):
            if (rank := job.nodes.index(name)) in job.placement.unconfirmed:
                yield d.RankLost(job.id, rank, name, cause=faults[-1].cause, reason=why)


def _close_incidents(cluster: Cluster, now: float, outcome: Outcome) -> None:
    for name in sorted(cluster.incidents):
        rack = cluster.racks[name]
        window = cluster.pools[rack.pool].policy.fault_window
        if outcome.due(incident_ends(cluster, rack), now):
            why = because("incident_over", window=rough_duration(window))
            outcome.add(d.IncidentClosed(name, cause=rack.incident, reason=why))
