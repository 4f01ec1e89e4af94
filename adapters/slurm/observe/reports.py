"""What was read from Slurm, as facts."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from time import time, time_ns

from msgspec.structs import replace

from rackward.adapters.slurm.api.scontrol import SlurmJob, SlurmNode
from rackward.adapters.slurm.marks import checked_as, drained_by, released_pools, with_note
from rackward.adapters.slurm.observe.comment import has_signal, read_comment, read_ranks, read_swaps
from rackward.adapters.slurm.observe.dependents import Dependents
from rackward.adapters.slurm.observe.least_size import sizes_of
from rackward.adapters.slurm.observe.notes import note_for
from rackward.adapters.slurm.observe.observed import Observed
from rackward.adapters.slurm.observe.shares import has_whole_nodes, share_of, typical_node
from rackward.adapters.slurm.observe.standbys import Lineup, lineup_of, shape_of
from rackward.adapters.slurm.observe.terms import JobTerms, after_crash, with_launcher
from rackward.events import facts as f
from rackward.events.jobs import MAX_JOB_NODES, JobSpec, Kind, Terms, job_id
from rackward.state.borrowing import is_protected, lend_up_to, may_borrow
from rackward.state.cluster import Cluster
from rackward.state.hangs import stopped_for_hang
from rackward.state.records import Job
from rackward.state.validation import owes_test, proves_nodes

SOURCE = "slurm"
_RUN, _PHASE = 1 << 20, 1 << 16
_ADOPTED_WITHIN = 5.0
STUCK_AFTER = 60.0  # seconds for which a test that was ended may take to leave its nodes


def start_revision(job: SlurmJob) -> int:
    """The revision from which this run of the job is reported as running."""
    return job.restarts * _RUN + 2 * _PHASE


def revision(job: SlurmJob) -> int:
    """It follows from the job alone, so every adapter counts alike. A running job only shrinks or swaps."""
    if job.phase == "running" and shape_of(job):
        swaps = read_swaps(job.comment, job.restarts)
        note = read_ranks(job.comment, job.restarts)
        changes = note.count if note else len(swaps) + sum(map(bool, swaps.values()))
        return start_revision(job) + max(MAX_JOB_NODES - len(job.nodes), 0) + changes
    if job.phase == "running":
        return start_revision(job) + _PHASE - 1 - len(job.nodes)
    return job.restarts * _RUN + (3 if job.exited else 1) * _PHASE


def saved_and_left(job: SlurmJob) -> bool:
    """A job that exits on its checkpoint signal has stopped as it was told to. It has not ended.

    One that ran on until the order had lapsed has come to its own end, and so has one whose owner has
    forbidden a requeue since.
    """
    left = job.phase in ("finished", "failed") and job.ended_at <= job.mark.until
    return told_to_save(job) and left and job.requeues


def told_to_save(job: SlurmJob) -> bool:
    """Once the signal is sent, later edits of the comment do not matter."""
    return job.step == "signalled" or (job.step == "stopping" and has_signal(job.comment))


class Reporter:
    def __init__(self, qos_priority: Mapping[str, int], place: bool) -> None:
        self._qos_priority, self._place = qos_priority, place
        self._terms: dict[str, tuple[int, Terms]] = {}
        self.dependents = Dependents()
        self.echoes: dict[str, int] = {}  # generations of exited jobs, which Slurm lets nobody mark
        self.notes: dict[str, tuple[str, str]] = {}  # still to write, by the last reading: pool and text

    def id_of(self, cluster: Cluster, observed: Observed, job: SlurmJob) -> str:
        """One that its owner requeues after its end is a new job, as is one that gets an old id again."""
        count = 1
        while (known := cluster.jobs.get(job_id(job.name, str(count)))) and known.phase == "ended":
            # A reading that was under way when the exit was reported may still show the job as running.
            same_id = bool(known.observed.outcome) and not job.exited and known.observed.at < observed.began
            later = same_id or job.restarts > known.observed.revision // _RUN
            # One that Rackward cannot place is Slurm's once it no longer waits for Rackward.
            runs_again = not _awaits_placing(job) if known.outcome == "rejected" else later and known.settled
            if not runs_again and job_id(job.name, str(count + 1)) not in cluster.jobs:
                break
            count += 1
        return job_id(job.name, str(count))

    def full_report(self, cluster: Cluster, observed: Observed) -> list[f.Fact]:
        self.dependents.see(observed.jobs)
        released = {pool for node in observed.nodes.values() for pool in released_pools(node.comment)}
        facts, terms = (
            [*_node_facts(cluster, observed, released), *_dead_nodes(cluster, observed), *_stuck(observed)],
            JobTerms(cluster, observed, self.dependents),
        )
        ids, self.notes = set(), {}
        for job in observed.jobs.values():
            ids.add(name := self.id_of(cluster, observed, job))
            facts += self._job_facts(cluster, observed, terms, job, name)
        for known in cluster.jobs.values():  # a complete batch ends only the jobs that Slurm places
            gone = known.id not in ids and known.phase != "ended" and not known.exit
            if gone and known.spec.placed_by_rackward and known.observed.revision:
                facts.append(f.JobExited(known.id, known.intent.generation, known.observed.revision + 1))
        self._terms = {name: told for name, told in self._terms.items() if name in ids}
        self.echoes = {name: generation for name, generation in self.echoes.items() if name in ids}
        return [*facts, *map(f.BackendReleased, sorted(released)), f.SourceSynced(SOURCE)]

    def would_borrow(self, cluster: Cluster, observed: Observed, job: SlurmJob) -> bool:
        """For a job that the log does not have: whether it would be a borrower there."""
        if read_comment(job.comment) is None or not 0 < job.size <= MAX_JOB_NODES:
            return False
        terms = JobTerms(cluster, observed, self.dependents).of(job, None)
        spec = self._spec(cluster, observed, job, terms, None)[0]
        policy = cluster.settings.policy
        protected = is_protected(spec.slice or spec.nodes, policy)
        return spec.hosted and not protected and may_borrow(spec, terms, lend_up_to(policy))

    def report(self, cluster: Cluster, observed: Observed, job: SlurmJob, name: str) -> f.Fact | None:
        """None while the job is between two states."""
        generation = max(job.generation, self.echoes.get(name, 0))
        if job.phase == "completing" or saved_and_left(job):
            return None
        if job.phase == "pending":
            return f.JobStopped(name, generation, revision(job))
        if job.phase == "running":
            return f.AllocationSeen(name, generation, revision(job), _ranks(cluster, observed, job, name))
        return f.JobExited(name, generation, revision(job), job.phase)

    def _job_facts(
        self, cluster: Cluster, observed: Observed, all_terms: JobTerms, job: SlurmJob, name: str
    ) -> Iterator[f.Fact]:
        known = cluster.jobs.get(name)
        if known is not None and known.is_over:
            return
        if _crashed_unseen(cluster, observed, job, known):
            job = replace(job, phase="running", nodes=job.crashed_on)  # its exit follows, once it is adopted
        if job.phase in ("pending", "running") and 0 < job.size <= MAX_JOB_NODES:
            terms, lineup = all_terms.of(job, known), _lineup(cluster, observed, job, name)
            spec, note = self._spec(cluster, observed, job, terms, lineup)
            if shape_of(job) and not (known.spec if known else spec).partial:
                terms = with_launcher(terms, job, lineup)
            elsewhere = observed.rack_of.keys().isdisjoint(job.nodes) if job.nodes else terms.racks == ()
            left_alone = spec.partial or (spec.gpus and not (spec.managed or cluster.settings.rule_for(spec)))
            if known is None or known.phase != "ended":
                self._note(job, known, spec, terms, note, elsewhere)
            if known is None and (elsewhere or (left_alone and not job.nodes)):
                return
            if (known.spec if known else spec).placed_by_rackward:
                terms = all_terms.when_placed(terms, job)
            yield f.JobSubmitted(name, spec, terms, note)
            yield self._changed(name, known, terms)
        elif known and known.phase == "placed" and job.phase == "failed" and not saved_and_left(job):
            yield self._changed(name, known, after_crash(known.terms, self.dependents.released_by(job)))
        if report := self.report(cluster, observed, job, name):
            yield report
        elif known is not None:  # it is still there, as it was
            yield f.JobChanged(name, known.terms_revision, known.terms)

    def _note(
        self, job: SlurmJob, known: Job | None, spec: JobSpec, terms: Terms, misfit: str, elsewhere: bool
    ) -> None:
        in_force, why = known.spec if known else spec, ""
        if known is None and elsewhere:
            why = "it is outside Rackward's racks, so it is left alone"
        elif in_force.partial:
            why = misfit if spec.partial else "it was left alone when Rackward first saw it"
        text = note_for(job, in_force, why, terms.fixed_size)
        # A write to an array would split off one task after another, and one to a heterogeneous job
        # would replace the comments of all its components.
        if with_note(job.admin_comment, text) != job.admin_comment and not (job.unsplit or job.heterogeneous):
            self.notes[job.name] = (known.pool if known else spec.pool, text)

    def _changed(self, name: str, known: Job | None, terms: Terms) -> f.JobChanged:
        last = self._terms.get(name) or (known and (known.terms_revision, known.terms))
        if not last or not last[0] or last[1] != terms:
            # Slurm counts no such changes, and the clock rises across a restart.
            last = (max(last[0] + 1 if last else 1, time_ns() // 1000), terms)
        self._terms[name] = last
        return f.JobChanged(name, *last)

    def _spec(
        self, cluster: Cluster, observed: Observed, job: SlurmJob, terms: Terms, lineup: Lineup | None
    ) -> tuple[JobSpec, str]:
        opt_in, shape = read_comment(job.comment), shape_of(job)
        rack = observed.rack_of.get(job.nodes[0]) if job.nodes else next(iter(terms.racks or ()), "")
        pool = cluster.pool_of_rack.get(rack or "", "")
        labels = {"partition": job.partition, "account": job.account, "qos": job.qos, "user": job.user}
        labels = {key: value for key, value in labels.items() if value}
        spec_of = partial(JobSpec, name=job.name, pool=pool, labels=labels, time_limit=job.time_limit)
        misfit, node = "", typical_node(observed, job, rack or "")
        share = share_of(job, node) if node and not shape else None
        expected = (cluster.pools.get(pool) or cluster.settings).policy.gpus_per_node
        if node and share and node.gpus != expected:
            misfit = f"it shares a node of {node.gpus} GPUs, and gpus_per_node is {expected}"
        elif not share and (job.heterogeneous or not node or not has_whole_nodes(job, node)):
            misfit = "it has neither one rank on each of its whole nodes nor GPUs of a single node"
        elif opt_in and opt_in.standbys and not shape:
            misfit = "its comment has standby= and no slice="
        elif shape and (not lineup if job.nodes else job.size % (shape.slice + shape.standby)):
            misfit = f"its nodes are not whole segments of {shape.slice} ranks and {shape.standby} standbys"
        if misfit:
            note = f"{misfit}, so it is left alone" if opt_in else ""
            return spec_of(nodes=job.size, kind="foreign", partial=True), note
        placed = self._place and _awaits_placing(job) and not shape
        kind: Kind = "foreign" if opt_in is None else "placed" if placed else "hosted"
        ranks, least, full = sizes_of(job, lineup)
        words = {"slice": shape.slice if shape else job.segment or None, **(opt_in.spec if opt_in else {})}
        words |= {"min_nodes": least, "full_nodes": full}
        gpus, priority = share.gpus if share else None, self._qos_priority.get(job.qos, 0)
        spec = spec_of(nodes=ranks, gpus=gpus, kind=kind, priority=priority, **words)
        unknown = ", ".join(opt_in.ignored if opt_in else ())
        return spec, unknown and f"its comment has unknown words: {unknown}"


def _crashed_unseen(cluster: Cluster, observed: Observed, job: SlurmJob, known: Job | None) -> bool:
    """Whether it began and crashed between two readings. A verdict finds it only if the log has its nodes."""
    if not job.crashed_on or job.step or not job.requeues or shape_of(job):
        return False
    if known is None or not known.spec.managed:
        if read_comment(job.comment) is None:
            return False
    elif known.phase not in ("submitted", "queued") or known.exit is not None:
        return False
    seen = known.observed if known else None
    if seen and seen.revision >= start_revision(job) and observed.began > seen.at + _ADOPTED_WITHIN:
        return False
    nodes = [cluster.nodes[name] for name in job.crashed_on if name in cluster.nodes]
    if not nodes or time() > job.ended_at + cluster.pool_at(nodes[0]).policy.fault_window:
        return False
    # It must not seem to take nodes from a job that Rackward is starting there.
    meant = {other for node in nodes for other in (*node.jobs, node.planned_for) if other}
    return meant <= {known.id if known else ""}


def _awaits_placing(job: SlurmJob) -> bool:
    return job.step == "waiting" and not job.nodes


def _lineup(cluster: Cluster, observed: Observed, job: SlurmJob, name: str) -> Lineup | None:
    known, shape = cluster.jobs.get(name), shape_of(job)
    if shape is None or not job.nodes or (known is not None and known.spec.partial):
        return None
    return lineup_of(job, shape, observed.rack_of, _same_run(known, job))


def _same_run(known: Job | None, job: SlurmJob) -> Job | None:
    """The log's record, unless that is of an earlier run."""
    return known if known and known.observed.revision // _RUN == job.restarts else None


def _ranks(cluster: Cluster, observed: Observed, job: SlurmJob, name: str) -> tuple[str | None, ...]:
    if lineup := _lineup(cluster, observed, job, name):
        return lineup.ranks
    known = _same_run(cluster.jobs.get(name), job)
    if known and len(job.nodes) < len(known.observed.nodes):
        # With --no-kill, Slurm takes a down node from the job and lets it run on. It has lost that rank.
        gone = [observed.nodes.get(node) for node in known.observed.nodes if node and node not in job.nodes]
        if all(node is None or "down" in node.states for node in gone):
            return tuple(node if node in job.nodes else None for node in known.observed.nodes)
    # Slurm lists nodes by name, and names can alternate between racks.
    shares = Counter(map(observed.rack_of.get, job.nodes))
    unequal = name in cluster.jobs and len(cluster.jobs[name].roles) > 1  # its larger slices come first
    first = {rack: at for at, (rack, _) in enumerate(shares.most_common() if unequal else shares.items())}
    return tuple(sorted(job.nodes, key=lambda node: first[observed.rack_of.get(node)]))


def _node_facts(cluster: Cluster, observed: Observed, released: Collection[str]) -> Iterator[f.Fact]:
    reserved = {name: found.name for found in observed.site_reservations() for name in found.nodes}
    for job in filter(shape_of, observed.jobs.values()):
        # Slurm lets nobody else use them, even once they are repaired.
        for name in read_swaps(job.comment, job.restarts).keys() & job.nodes:
            reserved.setdefault(name, f"job {job.name} has replaced it with a standby, and still holds it")
    for rack, names in observed.racks.items():
        for name in names:
            yield f.NodeSeen(name, rack, observed.switches.get(rack, ""))
            node, reservation = observed.nodes.get(name), reserved.get(name, "")
            for signal, severity, detail in _signals(node, reservation, released):
                if signal != "not-responding" or not _awaits_test(cluster, name):
                    yield f.SignalRaised(name, f"{SOURCE}:{signal}", severity, detail[:200])


def _awaits_test(cluster: Cluster, name: str) -> bool:
    """Slurm shows any node that is resumed as not responding until it registers. Its test will tell."""
    node = cluster.nodes.get(name)
    if node is None or not node.rack or node.health not in ("failed", "draining", "proving"):
        return False
    return proves_nodes(cluster, cluster.pool_at(node)) and owes_test(cluster, node)


def _stuck(observed: Observed) -> Iterator[f.Fact]:
    """Nodes that an ended test does not leave. Slurm would start no test of a group with one of them.

    While a test has its reservation, its result is still awaited, and a slow epilog is no fault.
    """
    for job in observed.tests:
        if job.title not in observed.reservations and time() > job.ended_at + STUCK_AFTER:
            detail = f"job {job.name}, an earlier test, is still COMPLETING on it"
            for name in filter(observed.rack_of.get, job.completing_on):
                yield f.SignalRaised(name, f"{SOURCE}:completing", "watch", detail)


def _dead_nodes(cluster: Cluster, observed: Observed) -> Iterator[f.Fact]:
    """Nodes that held up a hung job, and do not answer slurmctld either.

    The job would stay COMPLETING there until SlurmdTimeout. A failed node is set down, which frees it.
    """
    signal = f"{SOURCE}:dead"
    hangs = filter(None, (stopped_for_hang(cluster.jobs[job]) for job in cluster.stalled))
    culprits = {each.node for hang in hangs if (each := hang.event.culprit) and each.sign == "unreachable"}
    for name, node in observed.nodes.items():
        known = cluster.nodes.get(name) if node.states & {"not_responding", "no_respond"} else None
        if known and (name in culprits or signal in known.signals):
            yield f.SignalRaised(name, signal, "fatal", "its job has hung, and it does not answer Slurm")


def _signals(
    node: SlurmNode | None, reservation: str, released: Collection[str] = ()
) -> Iterator[tuple[str, f.Severity, str]]:
    if node is None:
        yield "unlisted", "silent", "it is in no partition"
        return
    states, theirs = node.states, not drained_by(node.reason)
    if "down" in states and theirs:
        yield "down", "fatal", node.reason
    if states & {"not_responding", "no_respond", "unknown", "future", "invalid_reg"}:
        yield "not-responding", "silent", ""
    if "fail" in states:
        yield "failing", "drain", node.reason
    # What a release has left out of service is an ordinary drain, until Rackward may write again.
    if ("drain" in states and theirs) or (states & {"drain", "down"} and drained_by(node.reason) in released):
        yield "drain", checked_as(node.reason) or "cordon", node.reason
    if any(state.startswith("reboot") for state in states):
        yield "reboot", "cordon", ""
    if reservation:
        yield "reserved", "cordon", reservation
