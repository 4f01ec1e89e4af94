"""What was read from Slurm, as facts."""

import re
from collections.abc import Iterator, Mapping
from time import time_ns

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.slurm.comment import read_comment, read_swaps
from rackward.adapters.slurm.marks import checked_as, drained_by, released_pools, reserved_by
from rackward.adapters.slurm.reading import Reservation, SlurmJob, SlurmNode
from rackward.adapters.slurm.standbys import Lineup, has_lost_launcher, lineup_of, shape_of
from rackward.events import facts as f
from rackward.events.jobs import MAX_JOB_NODES, JobSpec, Kind, Terms, job_id
from rackward.events.settings import DEFAULT_POOL
from rackward.state.cluster import Cluster

SOURCE = "slurm"
_RUN, _PHASE = 1 << 20, 1 << 16
# Besides Resources, these are how Slurm says that nodes are taken, when some are down or reserved.
_LACKS_NODES = ("Resources", "Nodes required for job are DOWN", "ReqNodeNotAvail, May be reserved")
# Where enough nodes are idle but no block has them, 24.11 says Resources, and 26.05 one of these.
NO_BLOCK = ("No suitable topology unit", "Insufficient resources in topology unit", "Weight-based selection")


class Survey(Struct, frozen=True):
    racks: Mapping[str, tuple[str, ...]]
    switches: Mapping[str, str]
    rack_of: Mapping[str, str]
    nodes: Mapping[str, SlurmNode]
    reservations: dict[str, Reservation]
    jobs: Mapping[str, SlurmJob]
    began: float = 0.0


def start_revision(job: SlurmJob) -> int:
    """The revision from which this run of the job is reported as running."""
    return job.restarts * _RUN + 2 * _PHASE


def revision(job: SlurmJob) -> int:
    """It follows from the job alone, so every adapter counts alike. A running job only shrinks or swaps."""
    if job.phase == "running" and shape_of(job):
        swaps = read_swaps(job.comment, job.restarts)
        changes = len(swaps) + sum(map(bool, swaps.values()))
        return start_revision(job) + max(MAX_JOB_NODES - len(job.nodes), 0) + changes
    if job.phase == "running":
        return start_revision(job) + _PHASE - 1 - len(job.nodes)
    return job.restarts * _RUN + (3 if job.exited else 1) * _PHASE


def saved_and_left(job: SlurmJob) -> bool:
    """A job that exits on its checkpoint signal has stopped as it was told to. It has not ended.

    One that ran on until the order had lapsed has come to its own end.
    """
    told = job.step in ("stopping", "signalled") and job.phase in ("finished", "failed")
    told = told and job.ended_at <= job.mark.until
    return told and (opt_in := read_comment(job.comment)) is not None and "signal" in opt_in.spec


class Reporter:
    def __init__(self, qos_priority: Mapping[str, int], place: bool) -> None:
        self._qos_priority, self._place = qos_priority, place
        self._terms: dict[str, tuple[int, Terms]] = {}
        self._allowed: dict[tuple[str, str], tuple[tuple[str, ...] | None, frozenset[str]]] = {}
        self.echoes: dict[str, int] = {}  # generations of exited jobs, which Slurm lets nobody mark

    def id_of(self, cluster: Cluster, survey: Survey, job: SlurmJob) -> str:
        """One that its owner requeues after its end is a new job, as is one that gets an old id again."""
        count = 1
        while (known := cluster.jobs.get(job_id(job.name, str(count)))) and known.phase == "ended":
            # A reading that was under way when the exit was reported may still show the job as running.
            same_id = bool(known.seen_exit) and not job.exited and known.seen_at < survey.began
            later = same_id or job.restarts > known.revision // _RUN
            runs_again = later and known.settled and known.outcome != "rejected"
            if not runs_again and job_id(job.name, str(count + 1)) not in cluster.jobs:
                break
            count += 1
        return job_id(job.name, str(count))

    def full_report(self, cluster: Cluster, survey: Survey) -> list[f.Fact]:
        self._allowed = {}
        facts = [*_node_facts(survey)]
        ids = set()
        for job in survey.jobs.values():
            ids.add(name := self.id_of(cluster, survey, job))
            facts += self._job_facts(cluster, survey, job, name)
        for known in cluster.jobs.values():  # a complete batch ends only the host's own jobs
            if (
                known.spec.kind == "placed"
                and known.revision
                and known.phase != "ended"
                and known.id not in ids
            ):
                facts += [] if known.exit else [f.JobExited(known.id, known.generation, known.revision + 1)]
        self._terms = {name: told for name, told in self._terms.items() if name in ids}
        self.echoes = {name: generation for name, generation in self.echoes.items() if name in ids}
        pools = {pool for node in survey.nodes.values() for pool in released_pools(node.comment)}
        return [*facts, *map(f.BackendReleased, sorted(pools)), f.SourceSynced(SOURCE)]

    def unplaced(self, cluster: Cluster, survey: Survey, pool: str) -> list[SlurmJob]:
        """The pool's jobs that hold-and-pin keeps held. One that has run as a hosted job is its owner's."""
        jobs = []
        for job in survey.jobs.values():
            if self._place and job.held and not job.restarts:
                known = cluster.jobs.get(self.id_of(cluster, survey, job))
                terms = self._terms_of(survey, job)
                spec = known.spec if known else self._spec(cluster, survey, job, terms, None)[0]
                if spec.kind == "placed" and ((known.pool if known else spec.pool) or DEFAULT_POOL) == pool:
                    jobs.append(job)
        return jobs

    def report(self, cluster: Cluster, survey: Survey, job: SlurmJob, name: str) -> f.Fact | None:
        """None while the job is between two states."""
        generation = max(job.generation, self.echoes.get(name, 0))
        if job.phase == "completing" or saved_and_left(job):
            return None
        if job.phase == "pending":
            return f.JobStopped(name, generation, revision(job))
        if job.phase == "running":
            return f.AllocationSeen(name, generation, revision(job), _ranks(cluster, survey, job, name))
        return f.JobExited(name, generation, revision(job), job.phase)

    def _job_facts(self, cluster: Cluster, survey: Survey, job: SlurmJob, name: str) -> Iterator[f.Fact]:
        known = cluster.jobs.get(name)
        if known is not None and known.is_over:
            return
        if job.phase in ("pending", "running") and 0 < job.size <= MAX_JOB_NODES:
            terms, lineup = self._terms_of(survey, job), _lineup(cluster, survey, job, name)
            spec, note = self._spec(cluster, survey, job, terms, lineup)
            if shape_of(job) and not (known.spec if known else spec).partial:
                terms = _with_launcher(terms, job, lineup)
            elsewhere = survey.rack_of.keys().isdisjoint(job.nodes) if job.nodes else terms.racks == ()
            if known is None and (elsewhere or (spec.partial and not job.nodes)):
                return
            if (known.spec if known else spec).kind == "placed":  # its hold waits for Rackward
                terms = replace(terms, blocked_by="")
            yield f.JobSubmitted(name, spec, terms, note)
            last = self._terms.get(name) or (known and (known.terms_revision, known.terms))
            if not last or not last[0] or last[1] != terms:
                # Slurm counts no such changes, and the clock rises across a restart.
                last = (max(last[0] + 1 if last else 1, time_ns() // 1000), terms)
            self._terms[name] = last
            yield f.JobChanged(name, *last)
        if report := self.report(cluster, survey, job, name):
            yield report
        elif known is not None:  # it is still there, as it was
            yield f.JobChanged(name, known.terms_revision, known.terms)

    def _spec(
        self, cluster: Cluster, survey: Survey, job: SlurmJob, terms: Terms, lineup: Lineup | None
    ) -> tuple[JobSpec, str]:
        opt_in, shape = read_comment(job.comment), shape_of(job)
        rack = survey.rack_of.get(job.nodes[0]) if job.nodes else next(iter(terms.racks or ()), "")
        pool = cluster.pool_of_rack.get(rack or "", "")
        labels = {"partition": job.partition, "account": job.account, "qos": job.qos, "user": job.user}
        labels = {key: value for key, value in labels.items() if value}
        misfit = ""
        if job.heterogeneous or not _has_whole_nodes(survey, job):
            misfit = "it does not run one rank on each of its whole nodes"
        elif opt_in and opt_in.standbys and not shape:
            misfit = "its comment has standby= and no slice="
        elif shape and (not lineup if job.nodes else job.size % (shape.slice + shape.standby)):
            misfit = f"its nodes are not whole segments of {shape.slice} ranks and {shape.standby} standbys"
        if misfit:
            note = f"{misfit}, so it is left alone" if opt_in else ""
            return JobSpec(
                name=job.name,
                nodes=job.size,
                kind="foreign",
                partial=True,
                pool=pool,
                labels=labels,
                time_limit=job.time_limit,
            ), note
        placed = self._place and job.held and not shape
        kind: Kind = "foreign" if opt_in is None else "placed" if placed else "hosted"
        ranks = len(lineup.ranks) if lineup else shape.ranks_in(job.size) if shape else job.size
        words = {
            "slice": shape.slice if shape else job.segment or None,
            "time_limit": job.time_limit,
            **(opt_in.spec if opt_in else {}),
        }
        priority = self._qos_priority.get(job.qos, 0)
        spec = JobSpec(
            name=job.name, nodes=ranks, kind=kind, pool=pool, labels=labels, priority=priority, **words
        )
        return (
            spec,
            f"its comment has unknown words: {', '.join(opt_in.ignored)}"
            if opt_in and opt_in.ignored
            else "",
        )

    def _terms_of(self, survey: Survey, job: SlurmJob) -> Terms:
        key = (job.partition, job.constraint)
        if key not in self._allowed:
            self._allowed[key] = _allowed(survey, *key)
        racks, excluded = self._allowed[key]
        own_choice = job.required or (job.reservation and not reserved_by(job.reservation))
        movable = job.requeues and not own_choice and _is_plain(job.constraint)
        blocked_by = ""
        if job.phase == "pending":
            on_ours = job.reason == "Reservation" and reserved_by(job.reservation)
            lacks_nodes = job.reason.startswith(_LACKS_NODES + NO_BLOCK) or on_ours
            blocked_by = "resources" if lacks_nodes and not own_choice and _is_plain(job.constraint) else ""
            untried = job.reason == "None"
            blocked_by = blocked_by or f"Slurm's {'next pass' if untried else job.reason.split(',')[0][:60]}"
        return Terms(
            racks=racks,
            excluded=tuple(sorted(excluded.union(job.excluded))),
            stoppable=not job.suspended,
            repair="requeue" if movable else "none",
            blocked_by=blocked_by,
        )


def _lineup(cluster: Cluster, survey: Survey, job: SlurmJob, name: str) -> Lineup | None:
    known, shape = cluster.jobs.get(name), shape_of(job)
    if shape is None or not job.nodes or (known is not None and known.spec.partial):
        return None
    same_run = known is not None and known.revision // _RUN == job.restarts
    return lineup_of(job, shape, survey.rack_of, known if same_run else None)


def _with_launcher(terms: Terms, job: SlurmJob, lineup: Lineup | None) -> Terms:
    """Holds and defrag count ranks, and would clear too few nodes for a job that has standbys too."""
    return replace(
        terms,
        repair="none",
        stoppable=False,
        standbys=lineup.standbys if lineup else (),
        launcher="lost" if has_lost_launcher(job) else "present",
        requeues=job.requeues,
        blocked_by="room for its standbys" if terms.blocked_by == "resources" else terms.blocked_by,
    )


def _is_plain(constraint: str) -> bool:
    """Counts, brackets and mixed operators bind nodes to each other, which only Slurm can judge."""
    return bool(re.fullmatch(r"[\w.&,-]*|[\w.|-]*", constraint))


def _allowed(
    survey: Survey, partitions: str, constraint: str
) -> tuple[tuple[str, ...] | None, frozenset[str]]:
    """The racks in which the job may have nodes (None for all), and the nodes there that it may not."""
    wanted = set(re.split(r"[&,|]", constraint)) - {""} if _is_plain(constraint) else set()

    def suits(name: str) -> bool:
        node = survey.nodes.get(name)
        if node is None or node.partitions.isdisjoint(partitions.split(",")):
            return False
        return (
            not wanted.isdisjoint(node.features) if "|" in constraint and wanted else wanted <= node.features
        )

    unsuited = {rack: [name for name in nodes if not suits(name)] for rack, nodes in survey.racks.items()}
    racks = tuple(rack for rack, nodes in survey.racks.items() if len(unsuited[rack]) < len(nodes))
    excluded = frozenset(name for rack in racks for name in unsuited[rack])
    return (None if len(racks) == len(survey.racks) else racks), excluded


def _has_whole_nodes(survey: Survey, job: SlurmJob) -> bool:
    """With all of a node's GPUs or all of its CPUs, a job leaves no room there for other GPU work."""
    names = job.nodes or survey.rack_of
    node = next((survey.nodes[name] for name in names if name in survey.nodes), None)
    if node is None:
        return False
    if job.gpus_a_node and not job.exclusive:
        return job.gpus_a_node >= node.gpus
    if job.nodes:
        return job.cpus >= node.cpus * job.size or job.gpus_a_node >= node.gpus > 0
    return job.exclusive or job.cpus >= node.cpus * job.size


def _ranks(cluster: Cluster, survey: Survey, job: SlurmJob, name: str) -> tuple[str | None, ...]:
    if lineup := _lineup(cluster, survey, job, name):
        return lineup.ranks
    known = cluster.jobs.get(name)
    if known is not None and len(job.nodes) < len(known.seen) and known.revision // _RUN == job.restarts:
        # With --no-kill, Slurm takes a down node from the job and lets it run on. It has lost that rank.
        gone = [survey.nodes.get(node) for node in known.seen if node and node not in job.nodes]
        if all(node is None or "down" in node.states for node in gone):
            return tuple(node if node in job.nodes else None for node in known.seen)
    # Slurm lists nodes by name, and names can alternate between racks.
    first = {rack: at for at, rack in enumerate(dict.fromkeys(map(survey.rack_of.get, job.nodes)))}
    return tuple(sorted(job.nodes, key=lambda node: first[survey.rack_of.get(node)]))


def _node_facts(survey: Survey) -> Iterator[f.Fact]:
    sites = [r for r in survey.reservations.values() if r.active and not r.pool]
    reserved = {name: reservation.name for reservation in sites for name in reservation.nodes}
    for job in filter(shape_of, survey.jobs.values()):
        # Slurm lets nobody else use them, even once they are mended.
        for name in read_swaps(job.comment, job.restarts).keys() & job.nodes:
            reserved.setdefault(name, f"job {job.name} has swapped it off, and keeps it until its end")
    for rack, names in survey.racks.items():
        for name in names:
            yield f.NodeSeen(name, rack, survey.switches.get(rack, ""))
            for signal, severity, detail in _signals(survey.nodes.get(name), reserved.get(name, "")):
                yield f.SignalRaised(name, f"{SOURCE}:{signal}", severity, detail[:200])


def _signals(node: SlurmNode | None, reservation: str) -> Iterator[tuple[str, f.Severity, str]]:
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
    if "drain" in states and theirs:
        yield "drain", checked_as(node.reason) or "cordon", node.reason
    if any(state.startswith("reboot") for state in states):
        yield "reboot", "cordon", ""
    if reservation:
        yield "reserved", "cordon", reservation
