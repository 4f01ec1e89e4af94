"""The observed state as facts. It keeps only its last reports, to tell when a job's revision must rise."""

from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.base.protocol import Runtime
from rackward.adapters.kubernetes.api.objects import Pod
from rackward.adapters.kubernetes.observe.admission_check import as_admitted
from rackward.adapters.kubernetes.observe.allowed_nodes import AllowedNodes
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.devices.node_devices import taint_signals
from rackward.adapters.kubernetes.observe.fleet import SOURCE, is_silent, rack_in, signals_of, switch_of
from rackward.adapters.kubernetes.observe.gangs import Gang, has_gate, is_bound, is_over
from rackward.adapters.kubernetes.observe.identity import after_rejection, identify, is_of
from rackward.adapters.kubernetes.observe.kueue import Quota, awaits_admission
from rackward.adapters.kubernetes.observe.kueue_topology import placer_is_open
from rackward.adapters.kubernetes.observe.records import Record
from rackward.adapters.kubernetes.observe.shares import share_of, shortage_on
from rackward.adapters.kubernetes.observe.tas_gangs import is_under_tas, rank_nodes
from rackward.adapters.kubernetes.observe.tas_terms import tas_spec
from rackward.adapters.kubernetes.observe.terms import TermsInput, spec_of, terms_of
from rackward.adapters.kubernetes.observe.validation import is_stuck, node_of, tests_on
from rackward.adapters.kubernetes.observe.view import KubeView, oldest_first
from rackward.adapters.kubernetes.options import Options
from rackward.events import facts as f
from rackward.events.jobs import Terms, job_name
from rackward.events.settings import DEFAULT_POOL

# A pod's workload may be about to be seen, or its controller about to delete the pod.
_STRAY_AFTER = 5.0

_Report = f.AllocationSeen | f.JobStopped | f.JobExited
_Outcome = Literal["", "finished", "failed", "cancelled"]


class _LastReport(Struct):
    revision: int = 0
    nodes: tuple[str | None, ...] = ()
    outcome: _Outcome = ""
    terms_revision: int = 0
    terms: Terms | None = None
    crowded: tuple[str, ...] = ()  # shared nodes that it has been given, and on which its pod does not fit


class Reporter:
    def __init__(self, options: Options, runtime: Runtime) -> None:
        self._options, self._runtime = options, runtime
        self._allowed_nodes = AllowedNodes(options)
        self._reported: dict[str, dict[str, _LastReport]] = {}  # by gang and job
        self._raised: dict[str, set[str]] = {}  # the signals of each node that has any
        self._allowed_revision = 0
        self._crowded: set[str] = set()  # gangs that wait for a shared node, so that any pod may matter
        self._stray_since: dict[str, float] = {}  # by name

    def forget(self) -> None:
        """Another process may have reported in the meantime."""
        for job, known in self._runtime.cluster.jobs.items():
            said = self._said(job)
            if said and (
                known.observed.revision > said.revision or known.terms_revision > said.terms_revision
            ):
                self._drop(job)

    def job_of(self, observed: KubeView, name: str) -> str:
        """The id of the gang of that name, if there is one."""
        if (gang := observed.gangs.get(name)) is None:
            return ""
        still = (job for job in self._ids_of(observed, name) if gang.ending or not self._is_spent(job))
        job = identify(gang, still, self._is_spent)
        if (last := self._runtime.cluster.jobs.get(job)) and last.outcome == "rejected":
            job = after_rejection(job, last.spec, spec_of(gang)[0])
        return job

    def gang_of(self, observed: KubeView, job: str) -> Gang | None:
        is_current = self.job_of(observed, name := job_name(job)) == job
        return self._to_place(observed, job, observed.gangs[name]) if job and is_current else None

    def _to_place(self, observed: KubeView, job: str, gang: Gang) -> Gang:
        if not self._options.admission_check:
            return gang
        return as_admitted(
            gang, observed.quotas.of(gang), observed.checks, self._runtime.cluster.jobs.get(job)
        )

    def jobs(self, observed: KubeView, names: Iterable[str] | None = None) -> dict[str, Gang]:
        """The gangs of these names, or else all, by their ids. The oldest is first."""
        gangs = observed.gangs.values() if names is None else filter(None, map(observed.gangs.get, names))
        jobs = ((self.job_of(observed, gang.name), gang) for gang in oldest_first(gangs))
        return {job: self._to_place(observed, job, gang) for job, gang in jobs}

    def _ids_of(self, observed: KubeView, name: str) -> list[str]:
        recorded, live = observed.records_of.get(name, ()), self._runtime.cluster.names.get(name, ())
        return [*sorted(recorded), *self._reported.get(name, ()), *sorted(live)]

    def _said(self, job: str) -> _LastReport | None:
        return self._reported.get(job_name(job), {}).get(job)

    def _drop(self, job: str) -> None:
        own = self._reported.get(name := job_name(job), {})
        if own.pop(job, None) and not own:
            del self._reported[name]

    def _is_spent(self, job: str) -> bool:
        known, said = self._runtime.cluster.jobs.get(job), self._said(job)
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

        Placing it would mean deleting them, so the rest are started beside them, and the core adopts it.
        """
        record, known = self.record(observed, job), self._runtime.cluster.jobs.get(job)
        placed = known is not None and (known.phase == "placed" or not known.settled)
        told = bool(record.nodes) or record.begun > record.generation
        return not placed and not told and gang.started and gang.placer == "rackward"

    def full_report(self, observed: KubeView) -> list[f.Fact]:
        cluster = self._runtime.cluster
        self._allowed_nodes.refresh(observed)
        self._allowed_revision, self._raised = self._allowed_nodes.revision, {}
        names = {*observed.gangs, *observed.records_of, *self._reported, *cluster.names}
        return [
            *self._fleet(observed, observed.rack_of),
            *self._gangs(observed, names, cluster.submitted),
            *map(f.BackendReleased, sorted(observed.released)),
            f.SourceSynced(SOURCE),
        ]

    def report_of(self, observed: KubeView, changed: Changed) -> list[f.Fact]:
        """All that a full report would add to the reports so far."""
        if changed.everything:
            return self.full_report(observed)
        self._allowed_nodes.refresh(observed)
        names = changed.gangs | self._crowded
        if self._allowed_revision != self._allowed_nodes.revision:
            self._allowed_revision = self._allowed_nodes.revision
            names.update(observed.gangs)
        nodes = {*changed.nodes, *(node_of(pod) for pod in observed.tests if pod.metadata.deletion_timestamp)}
        fleet = self._fleet(observed, sorted(name for name in nodes if name in observed.rack_of))
        return [*fleet, *self._gangs(observed, names)]

    def _gangs(self, observed: KubeView, names: set[str], submitted: Iterable[str] = ()) -> list[f.Fact]:
        cluster, jobs, facts = self._runtime.cluster, self.jobs(observed, names), list[f.Fact]()
        self._crowded -= names
        for name in names:
            since = self._stray_since.pop(name, self._runtime.now())
            if (gang := observed.gangs.get(name)) and gang.is_stray:
                self._stray_since[name] = since
        earlier = (job for name in sorted(names) for job in self._ids_of(observed, name))
        # Those that are gone go first, since a new job may have the name of one.
        for job in dict.fromkeys((*earlier, *submitted)):
            external = job in cluster.jobs and cluster.jobs[job].spec.external
            if job not in jobs and not external and not self._is_forgotten(job):
                facts += filter(None, [self.report(observed, job) or self._last_terms(job)])
        for job, gang in jobs.items():
            known = self._said(job) or job in observed.records or job in cluster.jobs
            # A release hands a rejected gang to kube-scheduler too, and its nodes must not count as idle.
            ungated = job in cluster.jobs and cluster.jobs[job].outcome == "rejected" and gang.started
            if not ungated and (
                self._is_forgotten(job) or not (known or self._touches_fleet(gang, observed))
            ):
                continue
            terms = self.terms(observed, job, gang)
            if job not in cluster.jobs:
                spec, note = spec_of(gang, observed.quotas.of(gang))
                if gang.placer == "kueue":
                    spec = tas_spec(spec, gang, observed, self._options)
                gpus, why = share_of(gang, self._allowed_nodes, observed, self._options)
                note = "; ".join(filter(None, (note, why)))
                facts.append(f.JobSubmitted(job, replace(spec, gpus=gpus), terms.terms, note))
            facts += filter(None, [terms, self.report(observed, job)])
        return facts

    def _last_terms(self, job: str) -> f.JobChanged | None:
        """For a job whose pods are still leaving, since a full report that left it out would end it."""
        said = self._last(job)
        return f.JobChanged(job, said.terms_revision, said.terms) if said.terms else None

    def _is_forgotten(self, job: str) -> bool:
        """Whether the job is over and the log knows it, so that nothing more is reported."""
        cluster, said = self._runtime.cluster, self._said(job)
        known = cluster.jobs.get(job)
        if known is None:
            over = cluster.ledger.settings is not None and said is not None and bool(said.outcome)
        else:
            over = known.is_over
        if over:
            self._drop(job)
        return over

    def is_unsure(self, name: str) -> bool:
        """Whether it is a pod that has no gang, and that may not have been reported for that reason."""
        return name in self._stray_since and name not in self._reported

    def _touches_fleet(self, gang: Gang, observed: KubeView) -> bool:
        """A workload is reported only if it runs on the fleet's nodes, or may come to."""
        if gang.is_stray and self._runtime.now() < self._stray_since[gang.name] + _STRAY_AFTER:
            return False
        if awaits_admission(gang) and observed.quotas.of(gang) is None:
            return False  # its priority is not known yet
        if not gang.at_check and any(placer_is_open(pod) for _, pod in gang.live):
            return False
        places = [pod.spec.node_name for _, pod in gang.pods if not is_over(pod)]
        touches = gang.at_check or any(not name or name in observed.rack_of for name in places)
        # Its ranks may be created only once a pod with no GPUs has run.
        touches = touches or (any(map(has_gate, gang.followers)) and not gang.forerunners)
        return not gang.ending and (touches or (bool(gang.problem) and gang.managed))

    def _fleet(self, observed: KubeView, names: Collection[str]) -> Iterator[f.Fact]:
        now = self._runtime.now()
        stuck = {node_of(pod) for pod in tests_on(observed.tests, names) if is_stuck(pod, now)}
        for name in names:
            node = observed.nodes[name]
            signals = list(signals_of(node, self._options, bool(rack_in(node, observed.rack_label))))
            if devices := observed.devices.get(name):
                signals += taint_signals(name, devices, self._options)
            if name in stuck:
                why = "the pod of its test is deleted, but does not end"
                signals.append(f.SignalRaised(name, f"{SOURCE}:test", "cordon", why))
            before, raised = self._raised.pop(name, set()), {each.signal for each in signals}
            if raised:
                self._raised[name] = raised
            yield f.NodeSeen(name, observed.rack_of[name], switch_of(node))
            yield from signals
            yield from (f.SignalCleared(name, signal) for signal in sorted(before - raised))

    def _last(self, job: str) -> _LastReport:
        if (said := self._said(job)) is None:
            said = self._reported.setdefault(job_name(job), {})[job] = _LastReport()
            if known := self._runtime.cluster.jobs.get(job):
                seen = known.observed
                said.revision, said.nodes, said.outcome = seen.revision, seen.nodes, seen.outcome
                said.terms_revision, said.terms = known.terms_revision, known.terms
        return said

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
            if tried and gang.gated:
                self._crowded.add(gang.name)
            said.crowded = tuple(name for name in tried if shortage_on(observed, gang, name))
            if said.crowded:
                why = allowed.restriction or "other pods' requests"
                allowed = replace(allowed, excluded=(*allowed.excluded, *said.crowded), restriction=why)
        given = TermsInput(record, allowed, observed.quotas.of(gang), advised, unplaced, submitted)
        terms = terms_of(gang, observed, given, self._options)
        if terms != said.terms or not said.terms_revision:
            said.terms, said.terms_revision = terms, self._after(said.terms_revision)
        return f.JobChanged(job, said.terms_revision, terms)

    def cancelled(self, job: str, generation: int) -> f.JobExited:
        """Pods that come after this are another job's."""
        said = self._last(job)
        said.revision, said.nodes, said.outcome = self._after(said.revision), (), "cancelled"
        return f.JobExited(job, generation, said.revision, "cancelled")

    def report(self, observed: KubeView, job: str) -> _Report | None:
        """None while there is nothing to say, as in the midst of an intent."""
        gang, record, said = self.gang_of(observed, job), self.record(observed, job), self._last(job)
        known = self._runtime.cluster.jobs.get(job)
        outcome = _outcome(observed, job, gang, said)
        busy = record.begun > record.generation and not (known and known.settled)
        if record.replacing or (not outcome and (gang is None or busy or record.restoring)):
            return None
        nodes = _nodes(gang, record, observed.quotas.of(gang)) if gang and not outcome else ()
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
    if said.outcome == "finished":
        return "finished"
    return next((ending for uid, ending in observed.endings.items() if is_of(job, uid)), "cancelled")


def _nodes(gang: Gang, record: Record, quota: Quota | None) -> tuple[str | None, ...]:
    if is_under_tas(gang, quota):
        return rank_nodes(gang, quota)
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
