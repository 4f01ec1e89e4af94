"""The observed state as facts. It keeps only its last reports, to tell when a job's revision must rise."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.base.protocol import Runtime
from rackward.adapters.kubernetes.api.objects import Node, Pod
from rackward.adapters.kubernetes.observe.allowed_nodes import AllowedNodes
from rackward.adapters.kubernetes.observe.fleet import SOURCE, is_silent, rack_in, signals_of, switch_of
from rackward.adapters.kubernetes.observe.gangs import Gang, is_bound, is_over
from rackward.adapters.kubernetes.observe.identity import after_rejection, identify, is_of
from rackward.adapters.kubernetes.observe.kueue import awaits_admission
from rackward.adapters.kubernetes.observe.records import Record
from rackward.adapters.kubernetes.observe.shares import share_of, shortage_on
from rackward.adapters.kubernetes.observe.terms import TermsInput, spec_of, terms_of
from rackward.adapters.kubernetes.observe.validation import is_stuck, node_of, tests_on
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.options import Options
from rackward.events import facts as f
from rackward.events.jobs import Terms, job_name
from rackward.events.settings import DEFAULT_POOL

_Report = f.AllocationSeen | f.JobStopped | f.JobExited
_Outcome = Literal["", "finished", "failed", "cancelled"]


class _LastReport(Struct):
    revision: int = 0
    nodes: tuple[str | None, ...] = ()
    outcome: _Outcome = ""
    terms_revision: int = 0
    terms: Terms | None = None
    terms_from: object = None  # all that `terms` were worked out from
    found: tuple[str | None, ...] = ()  # where its pods are
    found_from: object = None
    crowded: tuple[str, ...] = ()  # shared nodes that it has been given, and on which its pod does not fit


class Reporter:
    def __init__(self, options: Options, runtime: Runtime) -> None:
        self._options, self._runtime = options, runtime
        self._allowed_nodes = AllowedNodes(options)
        self._reported: dict[str, _LastReport] = {}
        self._node_facts: dict[str, tuple[Node, list[f.Fact]]] = {}
        self._jobs: tuple[KubeView, dict[str, Gang]] | None = None

    def forget(self) -> None:
        """Another process may have reported in the meantime."""
        for job in self._reported.keys() & self._runtime.cluster.jobs.keys():
            said, known = self._reported[job], self._runtime.cluster.jobs[job]
            if known.observed.revision > said.revision or known.terms_revision > said.terms_revision:
                del self._reported[job]

    def jobs(self, observed: KubeView) -> dict[str, Gang]:
        """The gangs, by their ids."""
        if self._jobs is None or self._jobs[0] is not observed:
            cluster, recorded = self._runtime.cluster, dict[str, list[str]]()
            for job in (*observed.records, *self._reported):
                recorded.setdefault(job_name(job), []).append(job)
            found = {}
            for name, gang in observed.gangs.items():
                known = (*recorded.get(name, ()), *sorted(cluster.names.get(name, ())))
                still = (job for job in known if gang.ending or not self._is_spent(job))
                job = identify(gang, still, self._is_spent)
                if (last := cluster.jobs.get(job)) and last.outcome == "rejected":
                    job = after_rejection(job, last.spec, spec_of(gang)[0])
                found[job] = gang
            self._jobs = (observed, found)
        return self._jobs[1]

    def _is_spent(self, job: str) -> bool:
        known, said = self._runtime.cluster.jobs.get(job), self._reported.get(job)
        if known is not None and known.phase == "ended" and known.outcome != "rejected":
            return known.settled
        return said is not None and said.outcome in ("finished", "cancelled")

    def record(self, observed: KubeView, job: str) -> Record:
        record, cluster = observed.records.get(job, Record(job)), self._runtime.cluster
        known = cluster.jobs.get(job)
        # The record is from a log that is gone, and this log counts generations from zero.
        if cluster.ledger.settings is not None and record.begun > (known.intent.generation if known else 0):
            return replace(record, generation=0, begun=0, restarted=0)
        return record

    def pool_of(self, observed: KubeView, gang: Gang) -> str:
        cluster = self._runtime.cluster
        known = cluster.find(gang.name)
        pool = known.pool if known and known.pool else observed.pool_of(gang)
        return pool if pool in cluster.pools else DEFAULT_POOL

    def runs_unplaced(self, observed: KubeView, job: str, gang: Gang) -> bool:
        """Whether it has pods on nodes without a placement, as a Job has that was scaled up.

        Placing it would mean deleting them, so kube-scheduler gets the rest, and the core adopts it.
        """
        record, known = self.record(observed, job), self._runtime.cluster.jobs.get(job)
        placed = known is not None and (known.phase == "placed" or not known.settled)
        told = bool(record.nodes) or record.begun > record.generation
        return not placed and not told and gang.started and gang.placer == "rackward"

    def full_report(self, observed: KubeView) -> list[f.Fact]:
        cluster, jobs = self._runtime.cluster, self.jobs(observed)
        facts = list(self._fleet(observed))
        live = (job for ids in cluster.names.values() for job in ids)
        # Those that are gone go first, since a new job may have the name of one.
        for job in dict.fromkeys((*self._reported, *observed.records, *live, *cluster.submitted)):
            external = job in cluster.jobs and cluster.jobs[job].spec.external
            if job not in jobs and not external and not self._is_forgotten(job):
                facts += filter(None, [self.report(observed, job)])
        for job, gang in jobs.items():
            known = job in self._reported or job in observed.records or job in cluster.jobs
            # A release hands a rejected gang to kube-scheduler too, and its nodes must not count as idle.
            ungated = job in cluster.jobs and cluster.jobs[job].outcome == "rejected" and gang.started
            if not ungated and (
                self._is_forgotten(job) or not (known or self._touches_fleet(gang, observed))
            ):
                continue
            terms = self.terms(observed, job, gang)
            if job not in cluster.jobs:
                spec, note = spec_of(gang, observed.quotas.of(gang))
                gpus, why = share_of(gang, self._allowed_nodes, observed, self._options)
                note = "; ".join(filter(None, (note, why)))
                facts.append(f.JobSubmitted(job, replace(spec, gpus=gpus), terms.terms, note))
            facts += filter(None, [terms, self.report(observed, job)])
        facts += (f.BackendReleased(pool) for pool in sorted(observed.released))
        return [*facts, f.SourceSynced(SOURCE)]

    def _is_forgotten(self, job: str) -> bool:
        """Whether the job is over and the log knows it, so that nothing more is reported."""
        cluster, said = self._runtime.cluster, self._reported.get(job)
        known = cluster.jobs.get(job)
        if known is None:
            over = cluster.ledger.settings is not None and said is not None and bool(said.outcome)
        else:
            over = known.is_over
        if over:
            self._reported.pop(job, None)
        return over

    def _touches_fleet(self, gang: Gang, observed: KubeView) -> bool:
        """A workload is reported only if it runs on the fleet's nodes, or may come to."""
        if awaits_admission(gang) and observed.quotas.of(gang) is None:
            return False  # its priority is not known yet
        places = [pod.spec.node_name for _, pod in gang.pods if not is_over(pod)]
        touches = any(not name or name in observed.rack_of for name in places)
        return not gang.ending and (touches or (bool(gang.problem) and gang.managed))

    def _fleet(self, observed: KubeView) -> Iterator[f.Fact]:
        before, self._node_facts = self._node_facts, {}
        for name, rack in observed.rack_of.items():
            node, last = observed.nodes[name], before.get(name)
            if last is None or last[0] is not node:
                signals = signals_of(node, self._options, bool(rack_in(node, observed.rack_label)))
                last = (node, [*signals])
            self._node_facts[name] = last
            yield f.NodeSeen(name, rack, switch_of(node))
            yield from last[1]
        tests, now = tests_on(observed.tests, observed.rack_of), self._runtime.now()
        for name in sorted({node_of(pod) for pod in tests if is_stuck(pod, now)}):
            yield f.SignalRaised(
                name, f"{SOURCE}:test", "cordon", "the pod of its test is deleted, but does not end"
            )

    def _last(self, job: str) -> _LastReport:
        if job not in self._reported:
            said = self._reported[job] = _LastReport()
            if known := self._runtime.cluster.jobs.get(job):
                seen = known.observed
                said.revision, said.nodes, said.outcome = seen.revision, seen.nodes, seen.outcome
                said.terms_revision, said.terms = known.terms_revision, known.terms
        return self._reported[job]

    def _after(self, revision: int) -> int:
        """The time keeps revisions rising across a restart, even for reports that the log has yet to get."""
        return max(revision + 1, int(self._runtime.now() * 1000))

    def terms(self, observed: KubeView, job: str, gang: Gang) -> f.JobChanged:
        cluster, said = self._runtime.cluster, self._last(job)
        pool = cluster.pool_of(cluster.jobs[job]) if job in cluster.jobs else cluster.pools[DEFAULT_POOL]
        advised = cluster.ledger.settings is not None and pool.mode == "observe"
        unplaced = self.runs_unplaced(observed, job, gang)
        submitted = (known.as_submitted or known.spec) if (known := cluster.jobs.get(job)) else None
        roles = (submitted or spec_of(gang)[0]).roles if len(gang.roles) > 1 else ()
        allowed = self._allowed_nodes.of(gang, roles, observed) if not gang.partial else None
        record = self.record(observed, job)
        if allowed and submitted and submitted.gpus:
            tried = sorted({*said.crowded, *filter(None, record.nodes)})
            said.crowded = tuple(name for name in tried if shortage_on(observed, gang, name))
            if said.crowded:
                why = allowed.restriction or "other pods' requests"
                allowed = replace(allowed, excluded=(*allowed.excluded, *said.crowded), restriction=why)
        given = TermsInput(record, allowed, observed.quotas.of(gang), advised, unplaced, submitted)
        sources = (gang, observed.budgets, given)
        if said.terms is not None and said.terms_from == sources:
            return f.JobChanged(job, said.terms_revision, said.terms)
        terms, said.terms_from = terms_of(gang, observed, given, self._options), sources
        if terms != said.terms or not said.terms_revision:
            said.terms, said.terms_revision = terms, self._after(said.terms_revision)
        return f.JobChanged(job, said.terms_revision, terms)

    def cancelled(self, job: str, generation: int) -> f.JobExited:
        """Pods that come after this are another job's."""
        said, self._jobs = self._last(job), None
        said.revision, said.nodes, said.outcome = self._after(said.revision), (), "cancelled"
        return f.JobExited(job, generation, said.revision, "cancelled")

    def report(self, observed: KubeView, job: str) -> _Report | None:
        """None while there is nothing to say, as in the midst of an intent."""
        gang, record, said = self.jobs(observed).get(job), self.record(observed, job), self._last(job)
        known = self._runtime.cluster.jobs.get(job)
        outcome = _outcome(observed, job, gang, said)
        busy = record.begun > record.generation and not (known and known.settled)
        if record.replacing or (not outcome and (gang is None or busy)):
            return None
        if said.found_from != (gang, record):
            said.found, said.found_from = _nodes(gang, record) if gang else (), (gang, record)
        nodes = () if outcome else said.found
        if not (nodes or outcome or said.revision or record.generation):
            return None
        if (nodes, outcome) != (said.nodes, said.outcome) or not said.revision:
            said.revision, said.nodes, said.outcome = self._after(said.revision), nodes, outcome
        head = (job, record.generation, said.revision)
        if outcome:
            return f.JobExited(*head, outcome)
        return f.AllocationSeen(*head, nodes) if nodes else f.JobStopped(*head)


def _holds_node(observed: KubeView, pod: Pod) -> bool:
    return is_bound(pod) and not is_silent(observed.nodes.get(pod.spec.node_name))


def _outcome(observed: KubeView, job: str, gang: Gang | None, said: _LastReport) -> _Outcome:
    """A job has exited only once its pods have left their nodes."""
    name = job_name(job)
    if gang is not None:
        return "" if gang.ending and any(_holds_node(observed, pod) for _, pod in gang.pods) else gang.ending
    leaving = any(_holds_node(observed, pod) for pod in observed.pods.leftovers.get(name, ()))
    if leaving and name not in observed.gangs and not said.outcome:
        return ""
    finished = said.outcome == "finished" or any(is_of(job, uid) for uid in observed.finished)
    return "finished" if finished else "cancelled"


def _nodes(gang: Gang, record: Record) -> tuple[str | None, ...]:
    nodes: list[str | None] = [None] * gang.size
    done = gang.succeeded
    # Of a rank's pods the newest counts.
    for rank, pod in sorted(gang.pods, key=lambda each: each[1].metadata.created):
        if rank in done:
            nodes[rank] = record.nodes[rank] if len(record.nodes) == gang.size else pod.spec.node_name or None
        elif is_bound(pod):
            nodes[rank] = pod.spec.node_name
    first = {name: rank for rank, name in reversed(list(enumerate(nodes)))}
    # Between a pod and its replacement the job keeps its nodes, so the core must not take it for stopped.
    keeps = record.nodes and None not in record.nodes and not gang.suspended
    busy = any(name and rank not in done for rank, name in enumerate(nodes))
    return (
        tuple(name if first[name] == rank else None for rank, name in enumerate(nodes))
        if busy or keeps
        else ()
    )
